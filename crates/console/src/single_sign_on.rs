//! Logging in through an OIDC provider, by the authorization code flow with PKCE (RFC 7636).
//!
//! The console believes nothing in a token. It shows the access token to a broker, which says whose it is.

use std::sync::Arc;

use anabranch_client::{CallerDescription, Client};
use anabranch_transport::oidc::{Application, Endpoint, Provider, Url};
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{AppendHeaders, IntoResponse, Redirect};
use base64::prelude::*;
use ring::digest::{SHA256, digest};
use tokio::sync::{OnceCell, Semaphore};
use uuid::Uuid;

use crate::guard::text;
use crate::page::{Answer, Failure};
use crate::params::Params;
use crate::{Console, cookies, login};

pub(crate) const CALLBACK: &str = "/login/callback";
/// It holds the PKCE verifier and the page to go on to, so nothing is kept here for a stranger.
const ATTEMPT_COOKIE: &str = "anabranch-login";
/// A cookie has room for 4 KiB.
const MAX_NEXT_BYTES: usize = 2048;
/// Anybody can have the console call the provider, so few may at once.
const MAX_CALLS: usize = 4;

#[derive(Debug)]
pub struct SingleSignOn {
    pub issuer: String,
    pub provider: Provider,
    /// The console as the provider knows it.
    pub application: Application,
    pub scope: String,
    /// The audience to ask for, which some providers need.
    pub audience: Option<String>,
    /// Where browsers reach the console. Without it, that is read from each request.
    pub public_url: Option<Url>,
    /// Whether the console's own port speaks TLS.
    pub has_tls: bool,
}

#[derive(Debug)]
pub(crate) struct Flow {
    settings: SingleSignOn,
    /// For authorization, and for tokens.
    endpoints: OnceCell<(Url, Url)>,
    calls: Semaphore,
}

impl Flow {
    pub(crate) fn new(settings: SingleSignOn) -> Self {
        Self { settings, endpoints: OnceCell::new(), calls: Semaphore::new(MAX_CALLS) }
    }

    fn of(console: &Console) -> Result<&Self, Failure> {
        let missing = || {
            Failure::new(
                StatusCode::NOT_FOUND,
                "This console has no provider. Start it with --oidc-client-id.",
            )
        };
        console.single_sign_on.as_ref().ok_or_else(missing)
    }

    async fn endpoints(&self) -> anabranch_client::Result<&(Url, Url)> {
        let SingleSignOn { issuer, provider, .. } = &self.settings;
        let discover = |endpoint| provider.discover(issuer, endpoint);
        let both = async || Ok((discover(Endpoint::Authorization).await?, discover(Endpoint::Token).await?));
        self.endpoints.get_or_try_init(both).await
    }

    /// The guard has checked the `Host`, and the provider takes only the addresses that were registered with it.
    fn redirect_uri(&self, headers: &HeaderMap) -> String {
        let origin = match &self.settings.public_url {
            Some(url) => url.origin().ascii_serialization(),
            None => {
                let scheme = if self.settings.has_tls { "https" } else { "http" };
                format!("{scheme}://{}", text(headers, "host").unwrap_or_default())
            }
        };
        origin + CALLBACK
    }

    fn is_https(&self, headers: &HeaderMap) -> bool {
        self.redirect_uri(headers).starts_with("https:")
    }

    /// Trades the provider's code for a client that acts as the visitor.
    async fn redeem(
        &self,
        client: &Client,
        headers: &HeaderMap,
        code: &str,
        verifier: &str,
    ) -> anabranch_client::Result<(Client, CallerDescription)> {
        let SingleSignOn { provider, application, .. } = &self.settings;
        let turn = self.calls.acquire().await;
        let (_, url) = self.endpoints().await?;
        let form = [
            ("grant_type", "authorization_code"),
            ("code", code),
            ("code_verifier", verifier),
            ("redirect_uri", &self.redirect_uri(headers)),
        ];
        let grant = provider.request_token(url, application, &form).await?;
        drop(turn);
        let client = client.with_grant(grant, provider.clone(), url.clone(), application.clone())?;
        let caller = login::describe_caller(&client).await?;
        Ok((client, caller))
    }
}

/// The challenge also serves as the `state`, since only the browser that has the verifier can match it.
fn challenge(verifier: &str) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, verifier.as_bytes()))
}

/// Sends the browser to the provider.
pub(crate) async fn begin(State(console): State<Arc<Console>>, headers: HeaderMap, params: Params) -> Answer {
    let flow = Flow::of(&console)?;
    let next = Some(params.text("next")).filter(|next| next.len() <= MAX_NEXT_BYTES).unwrap_or_default();
    let mut url = match flow.endpoints().await {
        Ok((url, _)) => url.clone(),
        Err(error) => return login::page(&console, "", next).refuse(error.into()),
    };
    let verifier = format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple());
    let challenge = challenge(&verifier);
    let SingleSignOn { application, scope, audience, .. } = &flow.settings;
    url.query_pairs_mut()
        .append_pair("response_type", "code")
        .append_pair("client_id", &application.id)
        .append_pair("redirect_uri", &flow.redirect_uri(&headers))
        .append_pair("scope", scope)
        .append_pair("state", &challenge)
        .append_pair("code_challenge", &challenge)
        .append_pair("code_challenge_method", "S256")
        .extend_pairs(audience.iter().map(|audience| ("audience", audience)));
    let attempt = format!("{verifier}.{}", BASE64_URL_SAFE_NO_PAD.encode(next));
    let cookie = cookies::set(&headers, ATTEMPT_COOKIE, &attempt, flow.is_https(&headers));
    Ok(([cookie], Redirect::to(url.as_str())).into_response())
}

/// Where the provider sends the browser back to.
pub(crate) async fn finish(
    State(console): State<Arc<Console>>,
    headers: HeaderMap,
    params: Params,
) -> Answer {
    let flow = Flow::of(&console)?;
    let attempt = cookies::find(&headers, ATTEMPT_COOKIE).and_then(|attempt| attempt.split_once('.'));
    let Some((verifier, next)) = attempt.filter(|(verifier, _)| params.is("state", &challenge(verifier)))
    else {
        let why = "This login did not begin in this browser at this address, or another has begun since. Try again.";
        return login::page(&console, "", "").refuse(Failure::new(StatusCode::BAD_REQUEST, why));
    };
    let next = String::from_utf8_lossy(&BASE64_URL_SAFE_NO_PAD.decode(next).unwrap_or_default()).into_owned();
    let refuse = |failure| login::page(&console, "", &next).refuse(failure);
    if let Some(error) = params.get("error") {
        let why = params.get("error_description").unwrap_or(error);
        return refuse(Failure::new(
            StatusCode::UNAUTHORIZED,
            format!("The provider refused the login: {why}"),
        ));
    }
    match flow.redeem(&console.client, &headers, params.text("code"), verifier).await {
        Ok((client, caller)) if caller.authenticated => {
            let is_https = flow.is_https(&headers);
            let response = console.open_session(&headers, client, caller, is_https, &next);
            let spent = AppendHeaders([cookies::set(&headers, ATTEMPT_COOKIE, "", is_https)]);
            Ok((spent, response).into_response())
        }
        Ok(_) => Ok(Redirect::to("/").into_response()),
        Err(error) => refuse(error.into()),
    }
}
