//! Certificates for tests, made when they are needed so that no key is ever committed.

use std::fs;
use std::path::Path;

use anabranch_transport::tls::der::{self, SEQUENCE};
use p12_keystore::{KeyStore, KeyStoreEntry, PrivateKey, PrivateKeyChain};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    SigningKey,
};
use tempfile::TempDir;

/// The files of a certificate and its key.
#[derive(Clone, Debug)]
pub struct Issued {
    pub certificate: String,
    pub key: String,
}

/// An authority, whose files and those that it issues go when it is dropped.
#[derive(Debug)]
pub struct Authority {
    /// The file of its own certificate.
    pub certificate: String,
    issuer: Issuer<'static, KeyPair>,
    dir: TempDir,
}

fn named(name: &str, hosts: &[&str]) -> CertificateParams {
    let hosts: Vec<_> = hosts.iter().map(|host| (*host).to_owned()).collect();
    let mut params = CertificateParams::new(hosts).expect("the hosts are names or addresses");
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

fn save(dir: &Path, name: &str, pem: &str) -> String {
    let path = dir.join(name);
    fs::write(&path, pem).expect("a certificate can be written");
    path.to_string_lossy().into_owned()
}

/// The DER in a PEM file.
fn load(path: &str) -> Vec<u8> {
    pem::parse(fs::read(path).expect("it was saved")).expect("it is PEM").into_contents()
}

impl Issued {
    pub fn to_pkcs12(&self, password: &str) -> Vec<u8> {
        let certificate = p12_keystore::Certificate::from_der(&load(&self.certificate)).expect("it is X.509");
        let key = PrivateKey::from_der(&load(&self.key)).expect("it is PKCS #8");
        let mut store = KeyStore::new();
        store.add_entry(
            "own",
            KeyStoreEntry::PrivateKeyChain(PrivateKeyChain::new("own", key, [certificate])),
        );
        store
            .writer(password)
            .encryption_iterations(1)
            .mac_iterations(1)
            .write()
            .expect("a store can be made")
    }
}

impl Authority {
    pub fn new(name: &str) -> Self {
        let dir = TempDir::new().expect("a directory can be made");
        let key = KeyPair::generate().expect("a key");
        let mut params = named(name, &[]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let certificate = save(dir.path(), "ca.pem", &params.self_signed(&key).expect("it can sign").pem());
        Self { certificate, issuer: Issuer::new(params, key), dir }
    }

    /// A certificate for loopback, with the subject `CN=name`.
    pub fn issue(&self, name: &str) -> Issued {
        self.issue_for(name, &["localhost", "127.0.0.1"])
    }

    pub fn issue_for(&self, name: &str, hosts: &[&str]) -> Issued {
        self.sign(name, named(name, hosts))
    }

    pub fn issue_expired(&self, name: &str) -> Issued {
        let mut params = named(name, &["localhost", "127.0.0.1"]);
        params.not_after = rcgen::date_time_ymd(2020, 1, 1);
        self.sign(name, params)
    }

    /// A certificate with no extensions, so that only its common name can name a host.
    pub fn issue_version_1(&self, name: &str) -> Issued {
        const BIT_STRING: u8 = 0x03;
        let issued = self.issue(name);
        let ordinary = load(&issued.certificate);
        let [signed, algorithm, _] =
            der::only(&ordinary).and_then(|whole| whole.parts()).expect("it is X.509");
        let fields = signed.parts::<8>().expect("it has a version and extensions").map(|field| field.encoded);
        let signed = der::encode(SEQUENCE, &fields[1..7]);
        let signature = self.issuer.key().sign(&signed).expect("the authority can sign");
        let signature = der::encode(BIT_STRING, &[&[0], &signature]);
        let certificate = der::encode(SEQUENCE, &[&signed, algorithm.encoded, &signature]);
        save(
            self.dir.path(),
            &format!("{name}.pem"),
            &pem::encode(&pem::Pem::new("CERTIFICATE", certificate)),
        );
        issued
    }

    /// A truststore of its own certificate.
    pub fn to_jks(&self, password: &str) -> Vec<u8> {
        let certificate = jks::Certificate { cert_type: "X.509".into(), content: load(&self.certificate) };
        let entry = jks::TrustedCertificateEntry { creation_time: std::time::UNIX_EPOCH, certificate };
        let mut store = jks::KeyStore::new();
        let mut file = Vec::new();
        store.set_trusted_certificate_entry("ca", entry).expect("the entry is whole");
        store.store(&mut file, password.as_bytes()).expect("a store can be made");
        file
    }

    fn sign(&self, name: &str, mut params: CertificateParams) -> Issued {
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate().expect("a key can be made");
        let certificate = params.signed_by(&key, &self.issuer).expect("the authority can sign");
        Issued {
            certificate: save(self.dir.path(), &format!("{name}.pem"), &certificate.pem()),
            key: save(self.dir.path(), &format!("{name}.key"), &key.serialize_pem()),
        }
    }
}
