//! Java writes an elliptic-curve private key without its public key, which RFC 5915 allows and ring does not.

use rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer};

use super::certificate::Certificate;
use super::der::{self, OCTET_STRING, SEQUENCE, encode};

const PUBLIC_KEY: u8 = 0xa1;

/// The key with the certificate's public key in it, if it is such a key. ring then checks that the two belong together.
pub(super) fn completed(key: &PrivateKeyDer<'_>, own: &Certificate<'_>) -> Option<PrivateKeyDer<'static>> {
    let PrivateKeyDer::Pkcs8(key) = key else { return None };
    let [pkcs8_version, algorithm, wrapped] = der::only(key.secret_pkcs8_der())?.parts()?;
    let [version, secret] = der::only(wrapped.content).filter(|inner| inner.tag() == SEQUENCE)?.parts()?;
    let [_, public_key] = own.public_key().parts()?;

    let inner =
        encode(SEQUENCE, &[version.encoded, secret.encoded, &encode(PUBLIC_KEY, &[public_key.encoded])]);
    let whole =
        encode(SEQUENCE, &[pkcs8_version.encoded, algorithm.encoded, &encode(OCTET_STRING, &[&inner])]);
    Some(PrivatePkcs8KeyDer::from(whole).into())
}
