//! Logs a plaintext connection in with SCRAM (RFC 5802), so that the password never crosses the network.
//!
//! A broker's port also speaks Kafka's protocol. Each connection begins with that protocol's SASL exchange, and then goes
//! on in HTTP/2 as the user that it has proved to be.

use std::io;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use anabranch_api::{Error, ErrorCode, Result};
use base64::prelude::*;
use ring::{digest, hmac, pbkdf2};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic::transport::Channel;

use crate::ScramMechanism;
use crate::routing::unique_id;

/// Each API's key and version.
const SASL_HANDSHAKE: [i16; 2] = [17, 1];
const SASL_AUTHENTICATE: [i16; 2] = [36, 0];
const MAX_RESPONSE_BYTES: u32 = 16 << 10;
/// Kafka's range. With fewer, an impostor could guess the password cheaply from our proof.
const ITERATIONS: RangeInclusive<u32> = 4096..=16_384;

/// A user, and how it proves its password.
#[derive(Clone)]
pub struct Scram {
    pub mechanism: ScramMechanism,
    pub user: String,
    pub password: String,
}

impl std::fmt::Debug for Scram {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Scram")
            .field("mechanism", &self.mechanism)
            .field("user", &self.user)
            .finish_non_exhaustive()
    }
}

/// The client's last message, and what the server must answer to it.
#[derive(Debug, PartialEq)]
struct Proof {
    message: String,
    expected_answer: String,
}

/// Carries SASL's tokens to a server and back.
pub trait Exchange: Send {
    fn exchange(&mut self, token: String) -> impl Future<Output = Result<String>> + Send;
}

impl Exchange for TcpStream {
    async fn exchange(&mut self, token: String) -> Result<String> {
        let request = [&(token.len() as i32).to_be_bytes(), token.as_bytes()].concat();
        let response = call(self, SASL_AUTHENTICATE, &request).await?;
        read_token(&response).unwrap_or_else(|| Err(refused("its answer to SASL is malformed")))
    }
}

impl Scram {
    /// A channel that logs in each time that it connects.
    pub(crate) fn channel(&self, address: &str) -> Result<Channel> {
        let scram = self.clone();
        let endpoint = anabranch_transport::endpoint(address)?;
        Ok(anabranch_transport::channel_with(&endpoint, move |socket, _| scram.clone().log_in(socket)))
    }

    fn algorithms(&self) -> (&'static str, hmac::Algorithm, pbkdf2::Algorithm) {
        match self.mechanism {
            ScramMechanism::Sha512 => ("SCRAM-SHA-512", hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
            _ => ("SCRAM-SHA-256", hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
        }
    }

    async fn log_in(self, mut socket: TcpStream) -> Result<TcpStream> {
        let name = self.mechanism_name();
        let mechanism = [&(name.len() as i16).to_be_bytes(), name.as_bytes()].concat();
        if !call(&mut socket, SASL_HANDSHAKE, &mechanism).await?.starts_with(&[0, 0]) {
            return Err(refused(format!("it does not offer {name}; does it run with --auth?")));
        }
        self.authenticate(&mut socket).await.map(|()| socket)
    }

    pub fn mechanism_name(&self) -> &'static str {
        self.algorithms().0
    }

    /// Proves the password to a server that has agreed to the mechanism, and checks that the server knows it too.
    pub async fn authenticate(self, server: &mut impl Exchange) -> Result<()> {
        let nonce = unique_id();
        let first = format!("n={},r={nonce}", self.user.replace('=', "=3D").replace(',', "=2C"));
        let challenge = server.exchange(format!("n,,{first}")).await?;
        let proof = tokio::task::spawn_blocking(move || self.prove(&first, &nonce, &challenge)).await;
        let proof = proof.ok().flatten().ok_or_else(|| refused("its SCRAM challenge is not valid"))?;
        if server.exchange(proof.message).await? != proof.expected_answer {
            return Err(refused("it does not know the user's password, so it may be an impostor"));
        }
        Ok(())
    }

    /// Answers `r=NONCE,s=SALT,i=ITERATIONS`, unless that is not valid. It blocks for milliseconds.
    fn prove(&self, first: &str, own_nonce: &str, challenge: &str) -> Option<Proof> {
        let mut fields = challenge.split(',');
        let mut field = |prefix| fields.next()?.strip_prefix(prefix);
        let nonce = field("r=").filter(|nonce| nonce.starts_with(own_nonce))?;
        let salt = BASE64_STANDARD.decode(field("s=")?).ok()?;
        let iterations = field("i=")?.parse().ok().filter(|count| ITERATIONS.contains(count))?;

        let (_, mac, derivation) = self.algorithms();
        let sign = |key: &[u8], message: &[u8]| hmac::sign(&hmac::Key::new(mac, key), message);
        let mut salted = vec![0; mac.digest_algorithm().output_len()];
        pbkdf2::derive(
            derivation,
            NonZeroU32::new(iterations)?,
            &salt,
            self.password.as_bytes(),
            &mut salted,
        );
        let client_key = sign(&salted, b"Client Key");
        let stored_key = digest::digest(mac.digest_algorithm(), client_key.as_ref());

        // `biws` is the first message's header, `n,,`, in base64.
        let unproved = format!("c=biws,r={nonce}");
        let exchange = format!("{first},{challenge},{unproved}");
        let signature = sign(stored_key.as_ref(), exchange.as_bytes());
        let proof: Vec<u8> = client_key.as_ref().iter().zip(signature.as_ref()).map(|(a, b)| a ^ b).collect();
        let server_signature = sign(sign(&salted, b"Server Key").as_ref(), exchange.as_bytes());
        Some(Proof {
            message: format!("{unproved},p={}", BASE64_STANDARD.encode(proof)),
            expected_answer: format!("v={}", BASE64_STANDARD.encode(server_signature)),
        })
    }
}

/// Reads an error code, a nullable message, and the token.
fn read_token(response: &[u8]) -> Option<Result<String>> {
    let (error_code, rest) = response.split_first_chunk::<2>()?;
    let (message_len, rest) = rest.split_first_chunk()?;
    let (message, rest) = rest.split_at_checked(i16::from_be_bytes(*message_len).max(0) as usize)?;
    if *error_code != [0, 0] {
        return Some(Err(refused(String::from_utf8_lossy(message))));
    }
    let (_token_len, token) = rest.split_first_chunk::<4>()?;
    Some(Ok(str::from_utf8(token).ok()?.to_owned()))
}

/// Makes a request in Kafka's protocol, and returns the response's body.
async fn call(socket: &mut TcpStream, [key, version]: [i16; 2], body: &[u8]) -> Result<Vec<u8>> {
    const CORRELATION_ID: [u8; 4] = [0; 4];
    const NO_CLIENT_ID: [u8; 2] = (-1_i16).to_be_bytes();
    let request =
        [&key.to_be_bytes()[..], &version.to_be_bytes(), &CORRELATION_ID, &NO_CLIENT_ID, body].concat();
    socket
        .write_all(&[&(request.len() as i32).to_be_bytes()[..], &request].concat())
        .await
        .map_err(broken)?;

    let hung_up = |_| Error::new(ErrorCode::Unavailable, "it hung up on SASL, as a port that needs TLS does");
    let size = socket.read_u32().await.map_err(hung_up)?;
    if !(CORRELATION_ID.len() as u32..=MAX_RESPONSE_BYTES).contains(&size) {
        return Err(refused("its answer to SASL is malformed"));
    }
    let mut response = vec![0; size as usize];
    socket.read_exact(&mut response).await.map_err(broken)?;
    Ok(response.split_off(CORRELATION_ID.len()))
}

fn broken(error: io::Error) -> Error {
    Error::new(ErrorCode::Unavailable, error.to_string())
}

fn refused(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::Unauthenticated, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWN_NONCE: &str = "rOprNGfwEbeRWgbNEkqO";
    const NONCE: &str = "rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";

    fn prove(nonce: &str, iterations: u32) -> Option<Proof> {
        let scram =
            Scram { mechanism: ScramMechanism::Sha256, user: "user".into(), password: "pencil".into() };
        let challenge = format!("r={nonce},s=W22ZaJ0SNY7soEsUEjb6gQ==,i={iterations}");
        scram.prove(&format!("n=user,r={OWN_NONCE}"), OWN_NONCE, &challenge)
    }

    #[test]
    fn the_proof_is_that_of_the_example_in_rfc_7677() {
        let proof = prove(NONCE, 4096).unwrap();
        assert_eq!(proof.message, format!("c=biws,r={NONCE},p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ="));
        assert_eq!(proof.expected_answer, "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
    }

    #[test]
    fn a_weak_or_replayed_challenge_gets_no_proof() {
        assert_eq!(prove(NONCE, 1), None);
        assert_eq!(prove("another nonce", 4096), None);
    }
}
