//! Certificates and keys, from PEM, from Java's stores, or from the text of a property.

use std::path::Path;

use anabranch_server::tls::stores::{self, Passwords};

use super::failure::{Context, Result, fail};
use super::properties::Properties;
use super::text_file;

/// Makes plain PEM of a keystore or a truststore.
pub(super) type ToPem = fn(&[u8], &Passwords) -> anabranch_api::Result<Vec<u8>>;

pub(super) fn store_passwords(properties: &mut Properties) -> Result<Passwords> {
    Ok(Passwords {
        keystore: properties.word("ssl.keystore.password")?,
        key: properties.word("ssl.key.password")?,
        truststore: properties.word("ssl.truststore.password")?,
    })
}

/// The passwords in a properties file. It may hold anything else, as a Kafka broker's does.
pub(crate) fn store_passwords_in(path: Option<&Path>) -> Result<Passwords> {
    store_passwords(&mut Properties::load(path, &[])?)
}

pub(super) fn from_file(path: &Path, to_pem: ToPem, passwords: &Passwords) -> Result<Vec<u8>> {
    let mut file = text_file::read_bytes(path)?;
    if !stores::is_store(&file) {
        let text = text_file::decode(&file);
        if !text.contains("-----BEGIN ") {
            return fail(format!("{} is not PEM, nor a PKCS12 or JKS store", path.display()));
        }
        file = text.into_bytes();
    }
    to_pem(&file, passwords).context(path.display())
}

/// A properties file joins a value's lines into one.
pub(super) fn with_line_breaks(pem: &str) -> String {
    let parts = pem.split("-----").enumerate();
    let lines = parts.map(|(place, part)| match place % 2 {
        0 => part.split_whitespace().collect::<Vec<_>>().join("\n"),
        _ => format!("-----{part}-----"),
    });
    lines.collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_on_one_line_gets_its_breaks_back() {
        let pem = with_line_breaks("-----BEGIN CERTIFICATE----- AA BB -----END CERTIFICATE-----");
        assert_eq!(pem, "\n-----BEGIN CERTIFICATE-----\nAA\nBB\n-----END CERTIFICATE-----\n");
    }
}
