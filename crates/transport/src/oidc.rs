//! Calls to an OpenID Connect provider: its discovery document, its keys and its token endpoint.

use std::time::Duration;

use anabranch_api::{Error, ErrorCode, Result};
pub use reqwest::Url;
use reqwest::header::{ACCEPT, CONTENT_TYPE};
use reqwest::{RequestBuilder, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::web::{self, cause, parse_url};

/// A token travels in a header, and HTTP/2 peers allow 16 KiB for all of those.
pub const MAX_TOKEN_BYTES: usize = 12 << 10;
const MAX_RESPONSE_BYTES: usize = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(5);

/// The parts of a discovery document that are used (OpenID Connect Discovery 1.0, section 3).
#[derive(Debug, Deserialize)]
struct Discovery {
    issuer: String,
    jwks_uri: Option<String>,
    token_endpoint: Option<String>,
    authorization_endpoint: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub enum Endpoint {
    KeySet,
    Token,
    Authorization,
}

/// A client as the provider knows it.
#[derive(Clone)]
pub struct Application {
    pub id: String,
    /// Absent for a public client.
    pub secret: Option<String>,
}

impl std::fmt::Debug for Application {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Application").field("id", &self.id).finish_non_exhaustive()
    }
}

/// A token endpoint's answer (RFC 6749, section 5.1).
#[derive(Deserialize)]
pub struct Grant {
    pub access_token: String,
    pub refresh_token: Option<String>,
    /// Some providers give it as a string.
    #[serde(default)]
    expires_in: serde_json::Value,
}

impl Grant {
    /// A provider that does not say is asked again after a few minutes, or when a broker says that it is time.
    pub fn lifetime(&self) -> Duration {
        let seconds = self.expires_in.as_u64().or_else(|| self.expires_in.as_str()?.parse().ok());
        Duration::from_secs(seconds.unwrap_or(300).clamp(1, u32::MAX.into()))
    }
}

impl std::fmt::Debug for Grant {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Grant").finish_non_exhaustive()
    }
}

/// A token endpoint's refusal (RFC 6749, section 5.2).
#[derive(Deserialize)]
struct Refusal {
    error: String,
    error_description: Option<String>,
}

/// It follows no redirect, and takes a proxy from `HTTPS_PROXY` and the like.
#[derive(Clone, Debug)]
pub struct Provider {
    authorities: Vec<u8>,
}

impl Provider {
    /// It trusts the certificates in `authorities`, which is PEM, or those of the system if that is empty.
    pub fn new(authorities: &[u8]) -> Self {
        Self { authorities: authorities.to_vec() }
    }

    /// Looks an endpoint up in the issuer's discovery document.
    pub async fn discover(&self, issuer: &str, endpoint: Endpoint) -> Result<Url> {
        let url = parse_url(&format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/')))?;
        let found: Discovery = self.get(&url).await?;
        if found.issuer != issuer {
            return Err(misconfigured(
                &url,
                format_args!("it calls its issuer {:?}, not {issuer:?}", found.issuer),
            ));
        }
        let (name, given) = match endpoint {
            Endpoint::KeySet => ("jwks_uri", found.jwks_uri),
            Endpoint::Token => ("token_endpoint", found.token_endpoint),
            Endpoint::Authorization => ("authorization_endpoint", found.authorization_endpoint),
        };
        match given.and_then(|given| parse_url(&given).ok()) {
            None => Err(misconfigured(&url, format_args!("it gives no {name}"))),
            Some(given) if url.scheme() == "https" && given.scheme() != "https" => {
                Err(misconfigured(&url, format_args!("its {name} has no TLS")))
            }
            Some(given) => Ok(given),
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, url: &Url) -> Result<T> {
        let (status, body) = send(url, self.client(url)?.get(url.clone())).await?;
        parse(url, status, &body)
    }

    /// Asks for a token. The error is retriable unless the provider has refused.
    pub async fn request_token(
        &self,
        url: &Url,
        client: &Application,
        form: &[(&str, &str)],
    ) -> Result<Grant> {
        let mut request = self.client(url)?.post(url.clone());
        let mut form = form.to_vec();
        let encode = |text: &str| String::from_iter(form_urlencoded::byte_serialize(text.as_bytes()));
        match &client.secret {
            Some(secret) => request = request.basic_auth(encode(&client.id), Some(encode(secret))),
            None => form.push(("client_id", &client.id)),
        }
        let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
        let request = request.header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(form);

        let (status, body) = send(url, request).await?;
        if matches!(status, StatusCode::BAD_REQUEST | StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
            && let Ok(Refusal { error, error_description }) = serde_json::from_slice(&body)
        {
            let why = error_description.map_or_else(|| error.clone(), |more| format!("{error}: {more}"));
            let message = format!("the provider at {url} gives the client {:?} no token: {why:?}", client.id);
            return Err(Error::new(ErrorCode::Unauthenticated, message));
        }
        parse(url, status, &body)
    }

    /// Calls are minutes apart, so each gets a connection of its own.
    fn client(&self, url: &Url) -> Result<reqwest::Client> {
        web::client(url, &self.authorities, TIMEOUT)
    }
}

async fn send(url: &Url, request: RequestBuilder) -> Result<(StatusCode, Vec<u8>)> {
    let failed = |error: reqwest::Error| unavailable(url, cause(&error));
    let mut response = request.header(ACCEPT, "application/json").send().await.map_err(failed)?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(failed)? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_RESPONSE_BYTES {
            return Err(unavailable(url, format_args!("its answer has over {MAX_RESPONSE_BYTES} bytes")));
        }
    }
    Ok((response.status(), body))
}

/// No error quotes the body, which may hold a token.
fn parse<T: DeserializeOwned>(url: &Url, status: StatusCode, body: &[u8]) -> Result<T> {
    if !status.is_success() {
        return Err(unavailable(url, format_args!("it answered with HTTP {status}")));
    }
    serde_json::from_slice(body)
        .map_err(|_| unavailable(url, "its answer is not the JSON that is expected there"))
}

fn unavailable(url: &Url, why: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::Unavailable, format!("cannot ask the provider at {url}: {why}"))
}

fn misconfigured(url: &Url, why: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::Unauthenticated, format!("cannot use the provider at {url}: {why}"))
}
