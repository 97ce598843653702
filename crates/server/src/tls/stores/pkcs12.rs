//! PKCS #12 stores (RFC 7292), and the encrypted keys of PKCS #8.

use anabranch_api::Result;
use anabranch_transport::tls::der::{OCTET_STRING, OID, SEQUENCE, encode};
use anabranch_transport::tls::failed;
use p12_keystore::error::Error;
use p12_keystore::{KeyStore, KeyStoreEntry, Pkcs12Archive, Pkcs12ImportPolicy};

use super::{Contents, Identity, Password};

pub(super) fn read(file: &[u8], password: Password<'_>) -> Result<Contents> {
    let open = |policy| {
        KeyStore::from_pkcs12(file, password.text.unwrap_or_default(), policy).map_err(|error| match error {
            Error::MacError(_) => password.refusal(),
            error => failed(format!("it is not PEM, and cannot be read as a PKCS12 store: {error}")),
        })
    };
    let mut store = open(Pkcs12ImportPolicy::Strict)?;
    // Only Java marks certificates as trusted. `openssl pkcs12 -nokeys` does not.
    if store.entries_len() == 0 {
        store = open(Pkcs12ImportPolicy::Raw)?;
    }
    let mut contents = Contents::default();
    for (alias, entry) in store.entries() {
        match entry {
            KeyStoreEntry::Certificate(certificate) => contents.trusted.push(certificate.as_der().to_vec()),
            KeyStoreEntry::PrivateKeyChain(entry) if !entry.certs().is_empty() => {
                contents.identities.push(Identity {
                    alias: alias.clone(),
                    chain: entry.certs().iter().map(|certificate| certificate.as_der().to_vec()).collect(),
                    key: Some(entry.key().as_der().to_vec()),
                })
            }
            _ => {}
        }
    }
    Ok(contents)
}

/// Kafka's documentation encrypts keys with a cipher of PKCS #12, which libraries for PKCS #8 lack. So the key is read as the
/// only item of a store.
pub(super) fn decrypt_key(encrypted: &[u8], password: Password<'_>) -> Result<Vec<u8>> {
    const DATA: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x07\x01";
    const SHROUDED_KEY_BAG: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x0a\x01\x02";
    const VERSION_3: &[u8] = &[2, 1, 3];
    const EXPLICIT_0: u8 = 0xa0;
    let typed = |oid, value: &[u8]| encode(SEQUENCE, &[&encode(OID, &[oid]), &encode(EXPLICIT_0, &[value])]);
    let list_of = |item: &[u8]| typed(DATA, &encode(OCTET_STRING, &[&encode(SEQUENCE, &[item])]));
    let store = encode(SEQUENCE, &[VERSION_3, &list_of(&list_of(&typed(SHROUDED_KEY_BAG, encrypted)))]);
    match Pkcs12Archive::from_pkcs12(&store, password.text.unwrap_or_default()) {
        Ok(archive) => {
            archive.keys.first().map(|bag| bag.key.as_der().to_vec()).ok_or_else(|| password.refusal())
        }
        Err(Error::UnsupportedEncryptionScheme) => Err(failed(
            "its key's cipher is not supported; encrypt it again with `openssl pkcs8 -topk8 -v2 aes256`",
        )),
        Err(_) => Err(password.refusal()),
    }
}
