//! A provider's signing keys (RFC 7517), and the tokens that have passed with them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::OidcSettings;
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_transport::oidc::{Endpoint, MAX_TOKEN_BYTES, Provider};
use anabranch_transport::web::parse_url;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Header};
use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::Instant;

use super::signatures;
use super::token::{Token, refused};

/// However many tokens name unknown keys, the provider gets this long between fetches.
pub(super) const MIN_FETCH_INTERVAL: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// So also how long a key still counts after it is withdrawn.
pub(super) const REFRESH_INTERVAL: Duration = Duration::from_secs(60);
const MAX_REMEMBERED: usize = 10_000;

pub(super) struct KeySet {
    pub(super) settings: Arc<OidcSettings>,
    /// Those of the last fetch that succeeded.
    keys: Mutex<Arc<Keys>>,
    /// Held during a fetch, so that all who wait share it.
    last_fetch: tokio::sync::Mutex<Option<Fetch>>,
}

#[derive(Default)]
struct Keys {
    keys: Vec<(Option<String>, DecodingKey)>,
    /// By the token's hash. gRPC sends it with every call.
    passed: Mutex<HashMap<Vec<u8>, Arc<Token>>>,
}

/// The last one that was finished.
struct Fetch {
    began: Instant,
    /// Or when a later one began that was cancelled.
    ended: Instant,
    outcome: Result<()>,
}

/// Each key is parsed apart, since one of an unknown kind must not spoil the others.
#[derive(Deserialize)]
struct Document {
    keys: Vec<Value>,
}

impl KeySet {
    pub(super) fn new(settings: Arc<OidcSettings>) -> Self {
        signatures::install();
        Self { settings, keys: Mutex::default(), last_fetch: tokio::sync::Mutex::default() }
    }

    /// It waits for the provider only if no key that is known has signed the token.
    pub(super) async fn verify(&self, token: &str) -> Result<Arc<Token>> {
        if token.len() > MAX_TOKEN_BYTES {
            return Err(refused(format!(
                "a token may have at most {MAX_TOKEN_BYTES} bytes, and this has {}",
                token.len()
            )));
        }
        let arrived = Instant::now();
        let hash = digest(&SHA256, token.as_bytes()).as_ref().to_vec();
        let mut keys = self.keys.lock().clone();
        if let Some(passed) = keys.passed.lock().get(&hash) {
            return Ok(passed.clone());
        }
        let header = read_header(token)?;
        if !keys.have_signed(token, &header) {
            if header.kid.is_none() || keys.with_id(&header).next().is_none() {
                self.fetch_since(arrived).await?;
                keys = self.keys.lock().clone();
            }
            if keys.with_id(&header).next().is_none() {
                return Err(refused("the token names a key that the provider does not have"));
            }
            if !keys.have_signed(token, &header) {
                return Err(refused("the token's signature is wrong"));
            }
        }
        let claims = jsonwebtoken::dangerous::insecure_decode_claims(token);
        let claims = claims.map_err(|_| refused("the token's claims are not JSON"))?;
        let token = Arc::new(Token::from_claims(&claims, &self.settings)?);
        let mut passed = keys.passed.lock();
        if passed.len() >= MAX_REMEMBERED {
            passed.clear();
        }
        passed.insert(hash, token.clone());
        Ok(token)
    }

    pub(super) async fn refresh_if_due(&self) {
        let is_due = self.last_fetch.lock().await.as_ref().is_none_or(|last| {
            last.began.elapsed() >= if last.outcome.is_ok() { REFRESH_INTERVAL } else { RETRY_INTERVAL }
        });
        if is_due {
            let _ = self.fetch_since(Instant::now()).await;
        }
    }

    /// The outcome of a fetch that began at `since` or later. A token whose key is new waits for that, and is not
    /// refused because a flood of forged ones came just before it.
    async fn fetch_since(&self, since: Instant) -> Result<()> {
        let mut last_fetch = self.last_fetch.lock().await;
        if let Some(last) = &*last_fetch {
            if last.began >= since || last.outcome.is_err() && last.ended >= since {
                return last.outcome.clone();
            }
            tokio::time::sleep_until(last.ended + MIN_FETCH_INTERVAL).await;
        }
        let had_failed = last_fetch.as_ref().is_some_and(|last| last.outcome.is_err());
        // A client that hangs up cancels this, and must not get the next fetch any sooner by that.
        let began = Instant::now();
        last_fetch.iter_mut().for_each(|last| last.ended = began);
        let outcome = match self.fetch().await {
            Ok(keys) => {
                *self.keys.lock() = Arc::new(keys);
                Ok(())
            }
            Err(error) => {
                if !had_failed {
                    tracing::warn!("only the signing keys that are known count for now: {error}");
                }
                Err(Error::new(ErrorCode::Unavailable, format!("the token's key is unknown, and {error}")))
            }
        };
        *last_fetch = Some(Fetch { began, ended: Instant::now(), outcome: outcome.clone() });
        outcome
    }

    async fn fetch(&self) -> Result<Keys> {
        let provider = Provider::new(&self.settings.authorities);
        let url = match self.settings.jwks_url.as_str() {
            "" => provider.discover(&self.settings.issuer, Endpoint::KeySet).await?,
            given => parse_url(given)?,
        };
        let document: Document = provider.get(&url).await?;
        Ok(Keys { keys: document.keys.into_iter().filter_map(signing_key).collect(), ..Keys::default() })
    }
}

impl Keys {
    /// All of them, if the token names none.
    fn with_id<'a>(&'a self, header: &'a Header) -> impl Iterator<Item = &'a DecodingKey> {
        self.keys.iter().filter(|(id, _)| header.kid.is_none() || *id == header.kid).map(|(_, key)| key)
    }

    fn have_signed(&self, token: &str, header: &Header) -> bool {
        let Some((message, signature)) = token.rsplit_once('.') else { return false };
        self.with_id(header).any(|key| {
            jsonwebtoken::crypto::verify(signature, message.as_bytes(), key, header.alg).unwrap_or(false)
        })
    }
}

fn read_header(token: &str) -> Result<Header> {
    let header =
        jsonwebtoken::decode_header(token).ok().filter(|header| header.alg.family() != AlgorithmFamily::Hmac);
    header.ok_or_else(|| {
        refused(format!("the token is not a JWT that is signed with {}", signatures::SUPPORTED))
    })
}

fn signing_key(key: Value) -> Option<(Option<String>, DecodingKey)> {
    if key.get("use").is_some_and(|purpose| purpose != "sig") {
        return None;
    }
    let key: Jwk = serde_json::from_value(key).ok()?;
    Some((key.common.key_id.clone(), DecodingKey::from_jwk(&key).ok()?))
}
