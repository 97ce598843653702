//! Lets `jsonwebtoken` check signatures with ring. Only public-key algorithms are taken, so a provider's public key
//! can never pass for a shared secret.

use jsonwebtoken::crypto::{CryptoProvider, JwtVerifier, KeyUtils};
use jsonwebtoken::errors::{ErrorKind, Result};
use jsonwebtoken::{Algorithm, DecodingKey, DecodingKeyKind};
use ring::signature::{self as ring_signature, RsaParameters, RsaPublicKeyComponents, UnparsedPublicKey};

pub(super) const SUPPORTED: &str = "RS256, RS384, RS512, PS256, PS384, PS512, ES256, ES384 or EdDSA";

static PROVIDER: CryptoProvider = CryptoProvider {
    signer_factory: |_, _| Err(ErrorKind::InvalidAlgorithm.into()),
    verifier_factory: verifier,
    key_utils: KeyUtils::new_unimplemented(),
};

/// It may be called more than once.
pub(super) fn install() {
    let _ = PROVIDER.install_default();
}

enum PublicKey {
    Rsa(&'static RsaParameters, RsaPublicKeyComponents<Vec<u8>>),
    Point(UnparsedPublicKey<Vec<u8>>),
}

struct Verifier {
    algorithm: Algorithm,
    key: PublicKey,
}

fn verifier(algorithm: &Algorithm, key: &DecodingKey) -> Result<Box<dyn JwtVerifier>> {
    let rsa = |parameters| match key.kind() {
        DecodingKeyKind::RsaModulusExponent { n, e } => {
            // Some providers leave the sign byte of a Java BigInteger in front.
            let n = n.iter().copied().skip_while(|byte| *byte == 0).collect();
            Some(PublicKey::Rsa(parameters, RsaPublicKeyComponents { n, e: e.clone() }))
        }
        DecodingKeyKind::SecretOrDer(_) => None,
    };
    let point =
        |curve| Some(PublicKey::Point(UnparsedPublicKey::new(curve, key.try_get_as_bytes().ok()?.to_vec())));
    let public_key = match algorithm {
        _ if algorithm.family() != key.family() => None,
        Algorithm::RS256 => rsa(&ring_signature::RSA_PKCS1_2048_8192_SHA256),
        Algorithm::RS384 => rsa(&ring_signature::RSA_PKCS1_2048_8192_SHA384),
        Algorithm::RS512 => rsa(&ring_signature::RSA_PKCS1_2048_8192_SHA512),
        Algorithm::PS256 => rsa(&ring_signature::RSA_PSS_2048_8192_SHA256),
        Algorithm::PS384 => rsa(&ring_signature::RSA_PSS_2048_8192_SHA384),
        Algorithm::PS512 => rsa(&ring_signature::RSA_PSS_2048_8192_SHA512),
        Algorithm::ES256 => point(&ring_signature::ECDSA_P256_SHA256_FIXED),
        Algorithm::ES384 => point(&ring_signature::ECDSA_P384_SHA384_FIXED),
        Algorithm::EdDSA => point(&ring_signature::ED25519),
        _ => None,
    };
    Ok(Box::new(Verifier { algorithm: *algorithm, key: public_key.ok_or(ErrorKind::InvalidAlgorithm)? }))
}

impl signature::Verifier<Vec<u8>> for Verifier {
    fn verify(&self, message: &[u8], signature: &Vec<u8>) -> std::result::Result<(), signature::Error> {
        let verified = match &self.key {
            PublicKey::Rsa(parameters, key) => key.verify(parameters, message, signature),
            PublicKey::Point(key) => key.verify(message, signature),
        };
        verified.map_err(|_| signature::Error::new())
    }
}

impl JwtVerifier for Verifier {
    fn algorithm(&self) -> Algorithm {
        self.algorithm
    }
}
