//! Java's own format of store.

use anabranch_api::Result;
use anabranch_transport::tls::failed;
use jks::common::{PRIVATE_KEY_TAG, TRUSTED_CERT_TAG, WHITENER_MESSAGE};
use jks::decoder::Decoder;
use jks::{KeyStoreError, keyprotector};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA1_OUTPUT_LEN, digest};

use super::{Contents, Identity, Password};

/// As in Java, trusted certificates can be read with no password. Keys are decrypted only if `key` is given.
pub(super) fn read(file: &[u8], store: Password<'_>, key: Option<Password<'_>>) -> Result<Contents> {
    // The library allocates by the counts in a key's entry, and checks the digest only afterwards.
    if store.text.is_some_and(|password| !is_intact(file, password)) {
        return Err(store.refusal());
    }
    let damaged = |error: KeyStoreError| failed(format!("the JKS store is damaged: {error}"));
    let mut rest = file;
    let mut decoder = Decoder::new(&mut rest);
    let _magic = decoder.read_u32().map_err(damaged)?;
    let version = decoder.read_u32().map_err(damaged)?;
    let mut contents = Contents::default();
    for _ in 0..decoder.read_u32().map_err(damaged)? {
        let tag = decoder.read_u32().map_err(damaged)?;
        let alias = decoder.read_string().map_err(damaged)?;
        match tag {
            TRUSTED_CERT_TAG => {
                let entry = decoder.read_trusted_certificate_entry(version).map_err(damaged)?;
                contents.trusted.push(entry.certificate.content);
            }
            PRIVATE_KEY_TAG if store.text.is_none() => return Err(store.refusal()),
            PRIVATE_KEY_TAG => {
                let entry = decoder.read_private_key_entry(version).map_err(damaged)?;
                let key = key.map(|password| decrypt(&entry.private_key, password)).transpose()?;
                let chain =
                    entry.certificate_chain.into_iter().map(|certificate| certificate.content).collect();
                contents.identities.push(Identity { alias, chain, key });
            }
            _ => return Err(damaged(KeyStoreError::UnknownEntryTag(tag))),
        }
    }
    Ok(contents)
}

fn is_intact(file: &[u8], password: &str) -> bool {
    let Some((body, stored)) = file.split_last_chunk::<SHA1_OUTPUT_LEN>() else { return false };
    digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&utf16(password), WHITENER_MESSAGE, body].concat()).as_ref() == stored
}

fn decrypt(encrypted: &[u8], password: Password<'_>) -> Result<Vec<u8>> {
    let decrypted =
        keyprotector::decrypt(encrypted, &utf16(password.text.unwrap_or_default()), <[u8]>::to_vec);
    decrypted.map_err(|_| failed("its key has another password than the one given; check ssl.key.password"))
}

/// The library's own conversion is right only for ASCII.
fn utf16(password: &str) -> Vec<u8> {
    password.encode_utf16().flat_map(u16::to_be_bytes).collect()
}
