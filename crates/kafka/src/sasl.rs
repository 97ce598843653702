//! SASL: PLAIN, SCRAM-SHA-256 and SCRAM-SHA-512.

use std::sync::Arc;

use anabranch_api::internal::Verifier;
use anabranch_api::v1::ScramMechanism;
use anabranch_cluster::security::scram;
use anabranch_cluster::{Caller, Proof};
use anabranch_gateway::admission::{Admission, Authenticator, Link};
use base64::prelude::*;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    ApiKey, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};

use crate::apis::{Api, Request, Serve, api, encode};
use crate::call::{Call, text};
use crate::errors::Fault;
use crate::output::Output;
use crate::shape::Shape::{Blob, Text};

pub(crate) const APIS: &[Api] = &[
    api!(SaslHandshake, SaslHandshakeRequest, 0..=1, &[Text], serve: Serve::Sasl),
    api!(SaslAuthenticate, SaslAuthenticateRequest, 0..=2, &[Blob], serve: Serve::Sasl),
];

const MECHANISMS: [(&str, Option<ScramMechanism>); 3] = [
    ("PLAIN", None),
    ("SCRAM-SHA-256", Some(ScramMechanism::Sha256)),
    ("SCRAM-SHA-512", Some(ScramMechanism::Sha512)),
];

/// What the client is to send next.
enum Awaited {
    Password,
    ScramFirst(ScramMechanism),
    ScramFinal(Box<Challenge>),
}

struct Challenge {
    user: String,
    verifier: Verifier,
    proof: Proof,
    /// What the client must repeat: the header of its first message, encoded, and both nonces.
    binding: String,
    nonce: String,
    /// The two messages so far, as both sides sign them.
    exchange: String,
}

/// Why an exchange failed.
enum Failure {
    WrongPassword(anabranch_api::Error),
    Other(&'static str),
}

const MALFORMED: Failure = Failure::Other("authentication failed: the SASL message is malformed");
const IMPERSONATION: Failure = Failure::Other("authentication failed: a user cannot act as another");

pub(crate) struct Sasl {
    admission: Arc<Admission>,
    link: Arc<Link>,
    awaited: Option<Awaited>,
    /// After version 0 of the handshake, tokens come with no request around them.
    is_bare: bool,
}

impl Sasl {
    pub(crate) fn new(admission: Arc<Admission>, link: Arc<Link>) -> Self {
        Self { admission, link, awaited: None, is_bare: false }
    }

    pub(crate) fn awaits_bare_token(&self) -> bool {
        self.is_bare && self.awaited.is_some()
    }

    pub(crate) async fn take_bare_token(
        &mut self,
        call: &mut Call,
        token: &[u8],
        output: &mut Output,
    ) -> Result<(), Fault> {
        output.push_token(&self.step(&mut call.caller, token).await?);
        output.flush().await
    }

    /// A failure is answered, and then ends the connection.
    pub(crate) async fn serve(
        &mut self,
        call: &mut Call,
        request: Request,
        output: &mut Output,
    ) -> Result<(), Fault> {
        let header = request.header;
        let (body, outcome) = if request.api.key == ApiKey::SaslHandshake {
            let (response, outcome) = self.handshake(&request.decode()?, call.version);
            (encode(&response, call.version)?, outcome)
        } else {
            let (response, outcome) = self.authenticate(&mut call.caller, &request.decode()?).await;
            (encode(&response, call.version)?, outcome)
        };
        output.push_bytes(header, body)?;
        output.flush().await.and(outcome)
    }

    fn handshake(
        &mut self,
        request: &SaslHandshakeRequest,
        version: i16,
    ) -> (SaslHandshakeResponse, Result<(), Fault>) {
        let response = SaslHandshakeResponse::default();
        if self.admission.authenticator.is_none() {
            let fault = Fault::Refused("it began SASL, and this broker runs without --auth".to_owned());
            return (response.with_error_code(ResponseError::IllegalSaslState.code()), Err(fault));
        }
        let response = response.with_mechanisms(MECHANISMS.map(|(name, _)| name.into()).into());
        let Some((_, scram)) = MECHANISMS.iter().find(|(name, _)| request.mechanism == **name) else {
            let fault =
                Fault::Refused("its SASL mechanism is not PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512".to_owned());
            return (response.with_error_code(ResponseError::UnsupportedSaslMechanism.code()), Err(fault));
        };
        self.awaited = Some(scram.map_or(Awaited::Password, Awaited::ScramFirst));
        self.is_bare = version == 0;
        (response, Ok(()))
    }

    async fn authenticate(
        &mut self,
        caller: &mut Caller,
        request: &SaslAuthenticateRequest,
    ) -> (SaslAuthenticateResponse, Result<(), Fault>) {
        let response = SaslAuthenticateResponse::default().with_error_message(None);
        let code = match self.awaited {
            Some(_) => ResponseError::SaslAuthenticationFailed,
            None => ResponseError::IllegalSaslState,
        };
        match self.step(caller, &request.auth_bytes).await {
            Ok(token) => (response.with_auth_bytes(token.into()), Ok(())),
            Err(failure) => {
                let message = match &failure {
                    Failure::WrongPassword(error) => error.message(),
                    Failure::Other(message) => message,
                };
                (
                    response.with_error_code(code.code()).with_error_message(Some(text(message))),
                    Err(failure.into()),
                )
            }
        }
    }

    /// Takes the client's token and returns ours. At the last, `caller` becomes the user.
    async fn step(&mut self, caller: &mut Caller, token: &[u8]) -> Result<Vec<u8>, Failure> {
        let state = self.admission.authenticator.as_ref().zip(self.awaited.take());
        let (authenticator, awaited) =
            state.ok_or(Failure::Other("SaslAuthenticate must follow a SaslHandshake"))?;
        let token = str::from_utf8(token).or(Err(MALFORMED))?;
        let (user, answer) = match awaited {
            Awaited::Password => (plain(authenticator, &self.link, caller, token).await?, String::new()),
            Awaited::ScramFirst(mechanism) => {
                let (challenge, answer) = scram_first(authenticator, mechanism, token)?;
                self.awaited = Some(Awaited::ScramFinal(Box::new(challenge)));
                return Ok(answer.into());
            }
            Awaited::ScramFinal(challenge) => scram_final(authenticator, caller, &challenge, token).await?,
        };
        if matches!(caller.proof, Proof::Password { .. }) && caller.principal != user.principal {
            return Err(Failure::Other("authentication failed: a connection cannot change its user"));
        }
        *caller = user;
        self.link.set_authenticated();
        Ok(answer.into())
    }
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::WrongPassword(_) => Self::WrongPassword,
            Failure::Other(message) => Self::Refused(message.to_owned()),
        }
    }
}

async fn plain(
    authenticator: &Authenticator,
    link: &Link,
    caller: &Caller,
    token: &str,
) -> Result<Caller, Failure> {
    let [acting_as, user, password] = token.splitn(3, '\0').collect::<Vec<_>>()[..] else {
        return Err(MALFORMED);
    };
    if !acting_as.is_empty() && acting_as != user {
        return Err(IMPERSONATION);
    }
    authenticator
        .log_in(link, caller.clone(), user, password.as_bytes())
        .await
        .map_err(Failure::WrongPassword)
}

/// Reads `n,[a=USER],n=USER,r=NONCE`, and any extensions after it.
fn scram_first(
    authenticator: &Authenticator,
    mechanism: ScramMechanism,
    token: &str,
) -> Result<(Challenge, String), Failure> {
    let ["n" | "y", acting_as, bare] = token.splitn(3, ',').collect::<Vec<_>>()[..] else {
        return Err(MALFORMED);
    };
    let mut fields = bare.split(',');
    let mut field = |prefix| fields.next().and_then(|field| field.strip_prefix(prefix)).ok_or(MALFORMED);
    let name = field("n=")?;
    let client_nonce = field("r=")?;
    if !acting_as.is_empty() && acting_as.strip_prefix("a=") != Some(name) {
        return Err(IMPERSONATION);
    }
    let user = name.replace("=2C", ",").replace("=3D", "=");
    let (verifier, proof) = authenticator.verifier(&user, Some(mechanism));
    let nonce = format!("{client_nonce}{:032x}", u128::from_be_bytes(scram::random()));
    let answer = format!("r={nonce},s={},i={}", BASE64_STANDARD.encode(&verifier.salt), verifier.iterations);
    let binding = BASE64_STANDARD.encode(&token[..token.len() - bare.len()]);
    Ok((Challenge { user, verifier, proof, binding, nonce, exchange: format!("{bare},{answer}") }, answer))
}

/// Reads `c=BINDING,r=NONCE,p=PROOF`.
async fn scram_final(
    authenticator: &Authenticator,
    caller: &Caller,
    challenge: &Challenge,
    token: &str,
) -> Result<(Caller, String), Failure> {
    let (signed, proof) = token.rsplit_once(",p=").ok_or(MALFORMED)?;
    let mut fields = signed.split(',');
    let mut field = |prefix| fields.next().and_then(|field| field.strip_prefix(prefix)).ok_or(MALFORMED);
    // librdkafka before 2.6.1 puts its own nonce in front again.
    if field("c=")? != challenge.binding || !field("r=")?.ends_with(&challenge.nonce) {
        return Err(MALFORMED);
    }
    let exchange = format!("{},{signed}", challenge.exchange);
    let proof = BASE64_STANDARD.decode(proof).or(Err(MALFORMED))?;
    match scram::check_proof(&challenge.verifier, exchange.as_bytes(), &proof) {
        Some(signature) => Ok((
            caller.clone().proved(&challenge.user, challenge.proof),
            format!("v={}", BASE64_STANDARD.encode(signature)),
        )),
        None => Err(Failure::WrongPassword(authenticator.refuse(caller, &challenge.user).await)),
    }
}
