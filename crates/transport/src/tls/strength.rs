//! Says why a certificate's key or signature is not taken, and what to do about it.

use super::certificate::Certificate;
use super::der;

const RSA: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x01\x01";
const ELLIPTIC_CURVE: &[u8] = b"\x2a\x86\x48\xce\x3d\x02\x01";
const P_256: &[u8] = b"\x2a\x86\x48\xce\x3d\x03\x01\x07";
const P_384: &[u8] = b"\x2b\x81\x04\x00\x22";
const ED25519: &[u8] = b"\x2b\x65\x70";
const WEAK_SIGNATURES: [(&[u8], &str); 3] = [
    (b"\x2a\x86\x48\x86\xf7\x0d\x01\x01\x04", "MD5"),
    (b"\x2a\x86\x48\x86\xf7\x0d\x01\x01\x05", "SHA-1"),
    (b"\x2a\x86\x48\xce\x3d\x04\x01", "SHA-1"),
];
const MIN_RSA_BITS: usize = 2048;
const NEW_KEY: &str = "issue it again with a key of RSA 2048 or more, P-256, P-384 or Ed25519";
pub(super) const NEW_SIGNATURE: &str = "have it signed again with SHA-256";

/// What is wrong with its key, to follow the words "the certificate". A malformed key is left for webpki to report.
pub(super) fn key_fault(certificate: &Certificate<'_>) -> Option<String> {
    let [algorithm, key] = certificate.public_key().parts()?;
    let algorithm = der::elements(algorithm.content)?;
    match (algorithm.first()?.content, algorithm.get(1).map(|parameters| parameters.content)) {
        (RSA, _) => {
            // A bit string begins with its count of unused bits.
            let [modulus, _] = der::only(key.content.get(1..)?)?.parts()?;
            let bits = 8 * modulus.content.iter().skip_while(|byte| **byte == 0).count();
            (bits < MIN_RSA_BITS)
                .then(|| format!("has an RSA key of {bits} bits, which is too weak; {NEW_KEY}"))
        }
        (ELLIPTIC_CURVE, Some(P_256 | P_384)) | (ED25519, _) => None,
        (ELLIPTIC_CURVE, _) => Some(format!("has a key on a curve that is not supported; {NEW_KEY}")),
        _ => Some(format!("has a kind of key that is not supported; {NEW_KEY}")),
    }
}

/// As [`key_fault`], for its key or its signature. Nothing rests on the signature of one that signed itself.
pub(super) fn fault(certificate: &Certificate<'_>) -> Option<String> {
    key_fault(certificate).or_else(|| {
        let algorithm = der::elements(certificate.algorithm.content)?.first()?.content;
        let (_, hash) = WEAK_SIGNATURES.iter().find(|(oid, _)| *oid == algorithm)?;
        let is_self_signed = certificate.issuer() == certificate.subject();
        (!is_self_signed).then(|| format!("is signed with {hash}, which is too weak; {NEW_SIGNATURE}"))
    })
}
