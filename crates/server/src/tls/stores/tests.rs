use std::time::SystemTime;

use anabranch_transport::tls::{self, der};
use p12_keystore::{KeyStore, KeyStoreEntry, PrivateKey, PrivateKeyChain};

use super::*;

/// A key with its certificate, and another certificate to trust.
struct Material {
    own: Vec<u8>,
    key: Vec<u8>,
    trusted: Vec<u8>,
}

impl Material {
    fn new() -> Self {
        let make = || rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        let own = make();
        Self {
            own: own.cert.der().to_vec(),
            key: own.signing_key.serialize_der(),
            trusted: make().cert.der().to_vec(),
        }
    }

    fn pkcs12(&self, key_aliases: &[&str]) -> Vec<u8> {
        let certificate = |der| p12_keystore::Certificate::from_der(der).unwrap();
        let mut store = KeyStore::new();
        store.add_entry("ca", KeyStoreEntry::Certificate(certificate(&self.trusted)));
        for alias in key_aliases {
            let chain = PrivateKeyChain::new(
                *alias,
                PrivateKey::from_der(&self.key).unwrap(),
                [certificate(&self.own)],
            );
            store.add_entry(alias, KeyStoreEntry::PrivateKeyChain(chain));
        }
        store.writer("of-store").encryption_iterations(1).mac_iterations(1).write().unwrap()
    }

    fn jks(&self, key_aliases: &[&str]) -> Vec<u8> {
        let certificate =
            |der: &[u8]| ::jks::Certificate { cert_type: "X.509".into(), content: der.to_vec() };
        let creation_time = SystemTime::UNIX_EPOCH;
        let mut store = ::jks::KeyStore::new();
        let trusted =
            ::jks::TrustedCertificateEntry { creation_time, certificate: certificate(&self.trusted) };
        store.set_trusted_certificate_entry("ca", trusted).unwrap();
        for alias in key_aliases {
            let certificate_chain = vec![certificate(&self.own)];
            let entry =
                ::jks::PrivateKeyEntry { creation_time, private_key: self.key.clone(), certificate_chain };
            store.set_private_key_entry(alias, entry, b"of-key").unwrap();
        }
        let mut file = Vec::new();
        store.store(&mut file, b"of-store").unwrap();
        file
    }
}

fn passwords(store: &str, key: &str) -> Passwords {
    let given = |text: &str| Some(text.to_owned()).filter(|text| !text.is_empty());
    Passwords { keystore: given(store), key: given(key), truststore: given(store) }
}

fn certificates(pem: &[u8]) -> Vec<Vec<u8>> {
    tls::certificates(pem).unwrap().iter().map(|certificate| certificate.to_vec()).collect()
}

#[track_caller]
fn refused(outcome: Result<Vec<u8>>, cause: &str) {
    let error = outcome.unwrap_err();
    assert!(error.message().contains(cause), "{error}");
}

#[test]
fn either_kind_of_store_gives_its_identity_and_what_it_trusts() {
    let material = Material::new();
    let right = passwords("of-store", "of-key");
    for write in [Material::pkcs12, Material::jks] {
        let file = write(&material, &["own"]);
        let identity = keystore_to_pem(&file, &right).unwrap();
        assert_eq!(certificates(&identity), [&material.own[..]]);
        assert_eq!(tls::private_key(&identity).unwrap().secret_der(), material.key);
        assert_eq!(
            certificates(&truststore_to_pem(&file, &right).unwrap()),
            [&material.trusted[..], &material.own]
        );

        refused(keystore_to_pem(&file, &passwords("other", "")), "ssl.keystore.password is wrong");
        refused(keystore_to_pem(&file, &passwords("", "")), "set ssl.keystore.password");
        refused(truststore_to_pem(&file, &passwords("other", "")), "ssl.truststore.password is wrong");
        refused(keystore_to_pem(&write(&material, &[]), &right), "no private key");
        refused(keystore_to_pem(&write(&material, &["a", "b"]), &right), "-srcalias");
        assert!((4..file.len()).all(|len| keystore_to_pem(&file[..len], &right).is_err()));
    }
}

#[test]
fn a_jks_store_needs_no_password_for_trust_and_its_key_may_have_its_own() {
    let material = Material::new();
    let trusted = truststore_to_pem(&material.jks(&[]), &Passwords::default()).unwrap();
    assert_eq!(certificates(&trusted), [&material.trusted[..]]);
    refused(keystore_to_pem(&material.jks(&["own"]), &passwords("of-store", "")), "check ssl.key.password");
}

#[test]
fn an_encrypted_key_in_pem_is_decrypted_and_its_certificates_are_kept() {
    use pkcs5::der::Encode;

    let material = Material::new();
    let scheme =
        pkcs5::pbes2::Parameters::generate_pbkdf2_sha256_aes256cbc(1, b"some salt", [7; 16]).unwrap();
    let data = der::encode(der::OCTET_STRING, &[&scheme.encrypt("of-key", &material.key).unwrap()]);
    let info = der::encode(der::SEQUENCE, &[&pkcs5::EncryptionScheme::from(scheme).to_der().unwrap(), &data]);
    let file =
        pem::encode_many(&[Pem::new("ENCRYPTED PRIVATE KEY", info), Pem::new("CERTIFICATE", &*material.own)]);

    let identity = keystore_to_pem(file.as_bytes(), &passwords("", "of-key")).unwrap();
    assert_eq!(certificates(&identity), [&material.own[..]]);
    assert_eq!(tls::private_key(&identity).unwrap().secret_der(), material.key);
    refused(keystore_to_pem(file.as_bytes(), &passwords("", "other")), "ssl.key.password is wrong");
    refused(keystore_to_pem(file.as_bytes(), &passwords("", "")), "set ssl.key.password");
}
