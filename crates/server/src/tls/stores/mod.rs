//! Turns Java's keystores and truststores, and encrypted keys, into plain PEM. A file's first bytes tell its format.

mod jks;
mod pkcs12;
#[cfg(test)]
mod tests;

use anabranch_api::{Error, Result};
use anabranch_transport::tls::failed;
use pem::Pem;

/// Kafka's `ssl.keystore.password`, `ssl.key.password` and `ssl.truststore.password`.
#[derive(Clone, Default)]
pub struct Passwords {
    pub keystore: Option<String>,
    /// Without it, a key has its store's password.
    pub key: Option<String>,
    pub truststore: Option<String>,
}

impl std::fmt::Debug for Passwords {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Passwords").finish_non_exhaustive()
    }
}

/// A password, and the setting that it comes from.
#[derive(Clone, Copy)]
struct Password<'a> {
    text: Option<&'a str>,
    setting: &'static str,
}

impl Password<'_> {
    fn refusal(self) -> Error {
        failed(match self.text {
            Some(_) => format!("{} is wrong, or the file is damaged", self.setting),
            None => format!("it needs a password; set {}", self.setting),
        })
    }
}

/// All in DER.
#[derive(Default)]
struct Contents {
    trusted: Vec<Vec<u8>>,
    identities: Vec<Identity>,
}

struct Identity {
    alias: String,
    chain: Vec<Vec<u8>>,
    /// Absent if it was not asked for.
    key: Option<Vec<u8>>,
}

enum Format {
    Jks,
    Jceks,
    Pkcs12,
}

fn format_of(file: &[u8]) -> Option<Format> {
    match file {
        [0xfe, 0xed, 0xfe, 0xed, ..] => Some(Format::Jks),
        [0xce, 0xce, 0xce, 0xce, ..] => Some(Format::Jceks),
        [0x30, 0x80..=0x84, ..] => Some(Format::Pkcs12),
        _ => None,
    }
}

/// Whether a file is a store, and not text.
pub fn is_store(file: &[u8]) -> bool {
    format_of(file).is_some()
}

fn read(format: Format, file: &[u8], store: Password<'_>, key: Option<Password<'_>>) -> Result<Contents> {
    match format {
        Format::Jks => jks::read(file, store, key),
        Format::Pkcs12 => pkcs12::read(file, store),
        Format::Jceks => Err(failed("JCEKS is not supported; convert it with `keytool -importkeystore`")),
    }
}

/// The certificates to trust. As in Java, those include the certificate of any key in the store.
pub fn truststore_to_pem(file: &[u8], passwords: &Passwords) -> Result<Vec<u8>> {
    let Some(format) = format_of(file) else { return Ok(file.to_vec()) };
    let password = Password { text: passwords.truststore.as_deref(), setting: "ssl.truststore.password" };
    let Contents { mut trusted, identities } = read(format, file, password, None)?;
    trusted.extend(identities.into_iter().filter_map(|identity| identity.chain.into_iter().next()));
    if trusted.is_empty() {
        return Err(failed("the store holds no certificate"));
    }
    Ok(encode(trusted, None))
}

/// The chain and the key, or as much of them as a PEM file has.
pub fn keystore_to_pem(file: &[u8], passwords: &Passwords) -> Result<Vec<u8>> {
    let store = Password { text: passwords.keystore.as_deref(), setting: "ssl.keystore.password" };
    let own = Password { text: passwords.key.as_deref(), setting: "ssl.key.password" };
    let key = if own.text.is_none() && store.text.is_some() { store } else { own };
    let Some(format) = format_of(file) else { return decrypt_pem(file, key) };
    let mut identities = read(format, file, store, Some(key))?.identities;
    if identities.len() > 1 {
        let aliases: Vec<_> = identities.iter().map(|identity| identity.alias.as_str()).collect();
        return Err(failed(format!(
            "the store holds the keys {aliases:?}; copy one to a store of its own with `keytool -importkeystore -srcalias`"
        )));
    }
    let identity =
        identities.pop().ok_or_else(|| failed("the store holds no private key with a certificate"))?;
    Ok(encode(identity.chain, identity.key))
}

/// Puts the decrypted key before the file's own text. What is malformed is left for the reader of PEM to report.
fn decrypt_pem(file: &[u8], password: Password<'_>) -> Result<Vec<u8>> {
    let sections = pem::parse_many(file).unwrap_or_default();
    let Some(encrypted) = sections.iter().find(|section| section.tag() == "ENCRYPTED PRIVATE KEY") else {
        return Ok(file.to_vec());
    };
    let key = pkcs12::decrypt_key(encrypted.contents(), password)?;
    Ok([&encode(Vec::new(), Some(key)), file].concat())
}

fn encode(certificates: Vec<Vec<u8>>, key: Option<Vec<u8>>) -> Vec<u8> {
    let certificates = certificates.into_iter().map(|der| Pem::new("CERTIFICATE", der));
    let sections: Vec<_> = certificates.chain(key.map(|der| Pem::new("PRIVATE KEY", der))).collect();
    pem::encode_many(&sections).into_bytes()
}
