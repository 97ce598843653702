//! The arithmetic of SCRAM (RFC 5802): making a verifier, and checking a proof or a password against one.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use anabranch_api::Result;
use anabranch_api::internal::Verifier;
use anabranch_api::v1::ScramMechanism;
use ring::rand::{SecureRandom, SystemRandom};
use ring::{digest, hmac, pbkdf2};

use super::invalid;

pub const MECHANISMS: [ScramMechanism; 2] = [ScramMechanism::Sha256, ScramMechanism::Sha512];
/// Kafka's range. Its clients refuse anything outside it.
const ITERATIONS: RangeInclusive<u32> = 4096..=16_384;
const MAX_SALT_BYTES: usize = 256;
const MAX_PASSWORD_BYTES: usize = 1024;

/// Known to this process alone.
static PEPPER: LazyLock<hmac::Key> = LazyLock::new(|| hmac::Key::new(hmac::HMAC_SHA256, &random::<32>()));

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the system has randomness");
    bytes
}

fn algorithms(mechanism: ScramMechanism) -> (hmac::Algorithm, pbkdf2::Algorithm) {
    match mechanism {
        ScramMechanism::Sha512 => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
        _ => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
    }
}

fn sign(mechanism: ScramMechanism, key: &[u8], message: &[u8]) -> hmac::Tag {
    hmac::sign(&hmac::Key::new(algorithms(mechanism).0, key), message)
}

fn hash(mechanism: ScramMechanism, bytes: &[u8]) -> digest::Digest {
    digest::digest(algorithms(mechanism).0.digest_algorithm(), bytes)
}

fn key_bytes(mechanism: ScramMechanism) -> usize {
    algorithms(mechanism).0.digest_algorithm().output_len()
}

/// Compares in a time that tells nothing of where they differ.
fn same(a: &[u8], b: &[u8]) -> bool {
    hmac::verify(&PEPPER, a, hmac::sign(&PEPPER, b).as_ref()).is_ok()
}

/// It takes milliseconds, by design.
fn salted(mechanism: ScramMechanism, password: &[u8], salt: &[u8], iterations: u32) -> Vec<u8> {
    let mut salted = vec![0; key_bytes(mechanism)];
    let iterations = NonZeroU32::new(iterations);
    pbkdf2::derive(
        algorithms(mechanism).1,
        iterations.unwrap_or(NonZeroU32::MIN),
        salt,
        password,
        &mut salted,
    );
    salted
}

/// A verifier for each mechanism, with fresh salts. It blocks for milliseconds.
pub fn verifiers_of(password: &str) -> Result<Vec<Verifier>> {
    if !(1..=MAX_PASSWORD_BYTES).contains(&password.len()) || password.contains('\0') {
        return Err(invalid(format!("a password has from 1 to {MAX_PASSWORD_BYTES} bytes, and no NUL")));
    }
    let verifier = |mechanism| {
        let salt = random::<24>();
        let iterations = *ITERATIONS.start();
        verifier_of_salted(
            mechanism,
            &salted(mechanism, password.as_bytes(), &salt, iterations),
            &salt,
            iterations,
        )
    };
    MECHANISMS.into_iter().map(verifier).collect()
}

/// For a client that has salted the password itself.
pub fn verifier_of_salted(
    mechanism: ScramMechanism,
    salted: &[u8],
    salt: &[u8],
    iterations: u32,
) -> Result<Verifier> {
    if !ITERATIONS.contains(&iterations) {
        let (min, max) = ITERATIONS.into_inner();
        return Err(invalid(format!("a credential has from {min} to {max} iterations")));
    }
    if !(1..=MAX_SALT_BYTES).contains(&salt.len()) || salted.len() != key_bytes(mechanism) {
        return Err(invalid("the salt or the salted password has a length that does not fit the mechanism"));
    }
    Ok(Verifier {
        mechanism: mechanism.into(),
        iterations,
        salt: salt.to_vec().into(),
        stored_key: stored_key(mechanism, salted).as_ref().to_vec().into(),
        server_key: sign(mechanism, salted, b"Server Key").as_ref().to_vec().into(),
    })
}

fn stored_key(mechanism: ScramMechanism, salted: &[u8]) -> digest::Digest {
    hash(mechanism, sign(mechanism, salted, b"Client Key").as_ref())
}

/// Stands in for a user that does not exist, so that a stranger sees the same exchange. Nothing passes it.
pub fn decoy(mechanism: ScramMechanism, user: &str) -> Verifier {
    let salt = hmac::sign(&PEPPER, &[b"salt", &[mechanism as u8][..], user.as_bytes()].concat());
    Verifier {
        mechanism: mechanism.into(),
        iterations: *ITERATIONS.start(),
        salt: salt.as_ref()[..24].to_vec().into(),
        ..Verifier::default()
    }
}

/// It blocks for milliseconds.
pub fn is_password(verifier: &Verifier, password: &[u8]) -> bool {
    let salted = salted(verifier.mechanism(), password, &verifier.salt, verifier.iterations);
    same(stored_key(verifier.mechanism(), &salted).as_ref(), &verifier.stored_key)
}

/// Stands for a password together with the verifier that it passed, and means nothing outside this process.
pub fn fingerprint(verifier: &Verifier, password: &[u8]) -> Vec<u8> {
    let key = hmac::sign(&PEPPER, &[&verifier.stored_key[..], &verifier.salt].concat());
    sign(ScramMechanism::Sha256, key.as_ref(), password).as_ref().to_vec()
}

/// The server's signature of the exchange, if the client's proof of it is right.
pub fn check_proof(verifier: &Verifier, exchange: &[u8], proof: &[u8]) -> Option<Vec<u8>> {
    let mechanism = verifier.mechanism();
    let signature = sign(mechanism, &verifier.stored_key, exchange);
    let client_key: Vec<u8> = signature.as_ref().iter().zip(proof).map(|(a, b)| a ^ b).collect();
    (proof.len() == key_bytes(mechanism) && same(hash(mechanism, &client_key).as_ref(), &verifier.stored_key))
        .then(|| sign(mechanism, &verifier.server_key, exchange).as_ref().to_vec())
}

#[cfg(test)]
mod tests {
    use base64::prelude::*;

    use super::*;

    #[test]
    fn the_example_of_rfc_7677_passes() {
        let decode = |text| BASE64_STANDARD.decode(text).unwrap();
        let mechanism = ScramMechanism::Sha256;
        let salt = decode("W22ZaJ0SNY7soEsUEjb6gQ==");
        let verifier =
            verifier_of_salted(mechanism, &salted(mechanism, b"pencil", &salt, 4096), &salt, 4096).unwrap();
        let nonce = "rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
        let exchange = format!(
            "n=user,r=rOprNGfwEbeRWgbNEkqO,r={nonce},s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096,c=biws,r={nonce}"
        );
        let proof = decode("dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=");
        let signature = check_proof(&verifier, exchange.as_bytes(), &proof);
        assert_eq!(signature, Some(decode("6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=")));
        assert_eq!(check_proof(&verifier, b"another exchange", &proof), None);
        assert_eq!(check_proof(&decoy(mechanism, "user"), exchange.as_bytes(), &proof), None);
        assert!(is_password(&verifier, b"pencil") && !is_password(&verifier, b"pen"));
    }
}
