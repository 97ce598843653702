//! SASL: PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 and OAUTHBEARER. A client may authenticate again at any time (KIP-368).

use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::Verifier;
use anabranch_api::v1::ScramMechanism;
use anabranch_api::{Error, ErrorCode};
use anabranch_cluster::security::scram;
use anabranch_cluster::{Caller, Proof};
use anabranch_gateway::admission::{Admission, Link};
use anabranch_server::authentication::{Authenticator, Expiry, Login};
use base64::prelude::*;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    ApiKey, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use tokio::time::Instant;

use crate::apis::{Api, Request, Serve, api, encode};
use crate::call::{Call, text};
use crate::errors::Fault;
use crate::output::Output;
use crate::shape::Shape::{Blob, Text};

pub(crate) const APIS: &[Api] = &[
    api!(SaslHandshake, SaslHandshakeRequest, 0..=1, &[Text], serve: Serve::Sasl),
    api!(SaslAuthenticate, SaslAuthenticateRequest, 0..=2, &[Blob], serve: Serve::Sasl),
];

const MECHANISMS: [(&str, Awaited); 4] = [
    ("PLAIN", Awaited::Password),
    ("SCRAM-SHA-256", Awaited::ScramFirst(ScramMechanism::Sha256)),
    ("SCRAM-SHA-512", Awaited::ScramFirst(ScramMechanism::Sha512)),
    ("OAUTHBEARER", Awaited::BearerToken),
];

/// What the client is to send next.
enum Awaited {
    Password,
    ScramFirst(ScramMechanism),
    ScramFinal(Box<Challenge>),
    BearerToken,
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
    /// The authenticator has logged it.
    Refused(Error),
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
    /// That of the token with which it authenticated last.
    expiry: Option<Expiry>,
}

impl Sasl {
    pub(crate) fn new(admission: Arc<Admission>, link: Arc<Link>) -> Self {
        Self { admission, link, awaited: None, is_bare: false, expiry: None }
    }

    /// How long it may go on without authenticating again.
    pub(crate) fn time_left(&self) -> Duration {
        self.expiry.map_or(Duration::MAX, |expiry| expiry.deadline - Instant::now())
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
            let (response, outcome) = self.authenticate(&mut call.caller, &request.decode()?).await?;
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
        let Some(authenticator) = &self.admission.authenticator else {
            let fault = Fault::Refused("it began SASL, and this broker runs without --auth".to_owned());
            return (response.with_error_code(ResponseError::IllegalSaslState.code()), Err(fault));
        };
        let is_enabled = |(_, first): &(_, Awaited)| {
            !matches!(first, Awaited::BearerToken) || authenticator.takes_tokens()
        };
        let enabled = || MECHANISMS.into_iter().filter(is_enabled);
        let names: Vec<_> = enabled().map(|(name, _)| name).collect();
        let response = response.with_mechanisms(names.iter().map(|name| (*name).into()).collect());
        self.awaited = enabled().find(|(name, _)| request.mechanism == **name).map(|(_, first)| first);
        if self.awaited.is_none() {
            let fault = Fault::Refused(format!("its SASL mechanism is none of {}", names.join(", ")));
            return (response.with_error_code(ResponseError::UnsupportedSaslMechanism.code()), Err(fault));
        }
        self.is_bare = version == 0;
        (response, Ok(()))
    }

    async fn authenticate(
        &mut self,
        caller: &mut Caller,
        request: &SaslAuthenticateRequest,
    ) -> Result<(SaslAuthenticateResponse, Result<(), Fault>), Fault> {
        let response = SaslAuthenticateResponse::default().with_error_message(None);
        let code = match self.awaited {
            Some(_) => ResponseError::SaslAuthenticationFailed,
            None => ResponseError::IllegalSaslState,
        };
        let failure = match self.step(caller, &request.auth_bytes).await {
            Ok(token) => {
                let lifetime_ms = self.expiry.map_or(0, |expiry| expiry.lifetime.as_millis() as i64);
                return Ok((
                    response.with_auth_bytes(token.into()).with_session_lifetime_ms(lifetime_ms),
                    Ok(()),
                ));
            }
            Err(failure) => failure,
        };
        let message = match &failure {
            // Clients give up on a refusal, and try again after a close. The provider may be back by then.
            Failure::Refused(error) if error.code() == ErrorCode::Unavailable => return Err(failure.into()),
            Failure::Refused(error) => text(error.message()),
            Failure::Other(message) => text(message),
        };
        Ok((response.with_error_code(code.code()).with_error_message(Some(message)), Err(failure.into())))
    }

    /// Takes the client's token and returns ours. At the last, `caller` becomes the user.
    async fn step(&mut self, caller: &mut Caller, token: &[u8]) -> Result<Vec<u8>, Failure> {
        let state = self.admission.authenticator.as_ref().zip(self.awaited.take());
        let (authenticator, awaited) =
            state.ok_or(Failure::Other("SaslAuthenticate must follow a SaslHandshake"))?;
        let token = str::from_utf8(token).or(Err(MALFORMED))?;
        let (login, answer) = match awaited {
            Awaited::Password => {
                (plain(authenticator, &self.link, caller, token).await?.into(), String::new())
            }
            Awaited::ScramFirst(mechanism) => {
                let (challenge, answer) = scram_first(authenticator, mechanism, token)?;
                self.awaited = Some(Awaited::ScramFinal(Box::new(challenge)));
                return Ok(answer.into());
            }
            Awaited::ScramFinal(challenge) => {
                let (user, answer) = scram_final(authenticator, caller, &challenge, token).await?;
                (user.into(), answer)
            }
            Awaited::BearerToken => (oauth_bearer(authenticator, caller, token).await?, String::new()),
        };
        let has_logged_in = matches!(caller.proof, Proof::Password { .. } | Proof::Token);
        if has_logged_in && caller.principal != login.caller.principal {
            return Err(Failure::Other("authentication failed: a connection cannot change its user"));
        }
        *caller = login.caller;
        self.expiry = login.expiry;
        self.link.set_authenticated();
        Ok(answer.into())
    }
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Refused(_) => Self::LoginRefused,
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
        .log_in(&link.guessing, caller.clone(), user, password.as_bytes())
        .await
        .map_err(Failure::Refused)
}

/// Reads `n,[a=USER],^Aauth=Bearer TOKEN^A^A` (RFC 7628). Extensions prove nothing, and are passed over.
async fn oauth_bearer(
    authenticator: &Authenticator,
    caller: &Caller,
    message: &str,
) -> Result<Login, Failure> {
    let mut fields = message.split('\x01');
    let ["n" | "y", acting_as, ""] = fields.next().unwrap_or_default().split(',').collect::<Vec<_>>()[..]
    else {
        return Err(MALFORMED);
    };
    let credential = fields.find_map(|field| field.strip_prefix("auth=")?.split_once(' '));
    let (_, token) =
        credential.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("Bearer")).ok_or(MALFORMED)?;
    let login =
        authenticator.log_in_with_token(caller.clone(), token.trim()).await.map_err(Failure::Refused)?;
    if !acting_as.is_empty()
        && acting_as.strip_prefix("a=").map(unescape).as_deref() != Some(login.caller.user())
    {
        return Err(IMPERSONATION);
    }
    Ok(login)
}

/// A `saslname` of RFC 5802.
fn unescape(name: &str) -> String {
    name.replace("=2C", ",").replace("=3D", "=")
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
    let user = unescape(name);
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
        None => Err(Failure::Refused(authenticator.refuse(caller, &challenge.user).await)),
    }
}
