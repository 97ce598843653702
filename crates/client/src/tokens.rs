//! Fetches a client's tokens from an OIDC provider, and renews them before they expire.

use std::sync::{Arc, Weak};
use std::time::Duration;

use anabranch_api::v1::DescribeCallerRequest;
use anabranch_api::v1::security_service_client::SecurityServiceClient;
use anabranch_api::{Error, ErrorCode, Result, message};
use anabranch_transport::oidc::{Application, Endpoint, Grant, MAX_TOKEN_BYTES, Provider, Url};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, OnceCell};
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};
use tonic::metadata::AsciiMetadataValue;

use crate::Client;
use crate::builder::AUTHORIZATION_HEADER;
use crate::connections::Shared;
use crate::routing::{QUICK_CALL_TIMEOUT, RetryLog};

/// How much of a token's lifetime passes before it is renewed. The rest is for riding out an outage of the provider.
const RENEW_AFTER: f32 = 0.6;
const MIN_FETCH_INTERVAL: Duration = Duration::from_millis(500);
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// If a token was fetched because the last was refused, and is refused within this time too, the refusal is final.
const SECOND_CHANCE: Duration = Duration::from_secs(10);

/// How a program gets its tokens, by OAuth's client credentials grant. Give it to
/// [`ClientBuilder::client_credentials`](crate::ClientBuilder::client_credentials).
///
/// ```no_run
/// use anabranch_client::{Client, ClientCredentials, Tls};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let secret = std::env::var("CLIENT_SECRET")?;
/// let client = Client::builder("broker.example:9092")
///     .tls(Tls::new())
///     .client_credentials(ClientCredentials::at_issuer("https://login.example/realms/acme", "billing", secret))
///     .connect()
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientCredentials {
    url: String,
    is_issuer: bool,
    application: Application,
    parameters: Vec<(&'static str, String)>,
    authorities: Vec<u8>,
}

impl ClientCredentials {
    /// For the token endpoint that this issuer's discovery document names.
    pub fn at_issuer(
        issuer: impl Into<String>,
        client_id: impl Into<String>,
        secret: impl Into<String>,
    ) -> Self {
        Self { is_issuer: true, ..Self::at_token_endpoint(issuer, client_id, secret) }
    }

    /// For this token endpoint, as with Kafka's `sasl.oauthbearer.token.endpoint.url`.
    pub fn at_token_endpoint(
        url: impl Into<String>,
        client_id: impl Into<String>,
        secret: impl Into<String>,
    ) -> Self {
        Self {
            url: url.into(),
            is_issuer: false,
            application: Application { id: client_id.into(), secret: Some(secret.into()) },
            parameters: vec![("grant_type", "client_credentials".to_owned())],
            authorities: Vec::new(),
        }
    }

    /// The scopes to ask for, with spaces between.
    pub fn scope(mut self, scope: impl Into<String>) -> Self {
        self.parameters.push(("scope", scope.into()));
        self
    }

    /// The audience to ask for, which some providers need.
    pub fn audience(mut self, audience: impl Into<String>) -> Self {
        self.parameters.push(("audience", audience.into()));
        self
    }

    /// Trusts these certificates for the provider, in place of the system's.
    pub fn trust_pem(mut self, certificates: impl Into<Vec<u8>>) -> Self {
        self.authorities = certificates.into();
        self
    }

    async fn into_source(self) -> Result<Source> {
        let Self { url, is_issuer, application, parameters, authorities } = self;
        let provider = Provider::new(&authorities);
        let given = anabranch_transport::web::parse_url(&url)
            .map_err(|error| error.context("the provider's address"))?;
        let url = if is_issuer { provider.discover(&url, Endpoint::Token).await? } else { given };
        Ok(Source { provider, url, application, parameters })
    }
}

/// The request that gets the next token.
#[derive(Clone)]
struct Source {
    provider: Provider,
    url: Url,
    application: Application,
    parameters: Vec<(&'static str, String)>,
}

impl Source {
    async fn fetch(&mut self) -> Result<Held> {
        let form: Vec<_> = self.parameters.iter().map(|(name, value)| (*name, value.as_str())).collect();
        let grant = self.provider.request_token(&self.url, &self.application, &form).await?;
        // A refresh token may be good only once.
        let old = self.parameters.iter_mut().find(|(name, _)| *name == "refresh_token");
        if let Some(((_, old), new)) = old.zip(grant.refresh_token.as_ref()) {
            old.clone_from(new);
        }
        Held::new(&grant)
    }
}

/// The token in hand.
#[derive(Debug)]
struct Held {
    header: AsciiMetadataValue,
    fetched_at: Instant,
    lifetime: Duration,
    follows_refusal: bool,
    /// Why the last try to replace it failed.
    failure: Option<Error>,
}

impl Held {
    fn new(grant: &Grant) -> Result<Self> {
        let header = bearer(&grant.access_token)?;
        Ok(Self {
            header,
            fetched_at: Instant::now(),
            lifetime: grant.lifetime(),
            follows_refusal: false,
            failure: None,
        })
    }
}

/// It is marked as sensitive, so `Debug` does not show it.
pub(crate) fn bearer(token: &str) -> Result<AsciiMetadataValue> {
    let header = format!("Bearer {}", token.trim()).parse().ok().filter(|_| token.len() <= MAX_TOKEN_BYTES);
    let mut header: AsciiMetadataValue = header.ok_or_else(|| {
        let message = format!("a token is one line of at most {MAX_TOKEN_BYTES} bytes, and this is not");
        Error::new(ErrorCode::Unauthenticated, message)
    })?;
    header.set_sensitive(true);
    Ok(header)
}

/// A client's tokens, which its clones share.
#[derive(Debug)]
pub(crate) struct Tokens {
    /// Absent if the first token was given.
    credentials: Option<ClientCredentials>,
    renewal: OnceCell<Renewal>,
}

/// The task that renews, which ends when this is dropped.
#[derive(Debug)]
struct Renewal {
    state: Arc<State>,
    task: AbortHandle,
}

#[derive(Debug)]
struct State {
    held: Mutex<Held>,
    refused: Notify,
}

impl Tokens {
    pub(crate) fn new(credentials: ClientCredentials) -> Self {
        Self { credentials: Some(credentials), renewal: OnceCell::new() }
    }

    /// Fetches the first token, unless that is done.
    pub(crate) async fn start(&self, shared: &Arc<Shared>) -> Result<()> {
        let Some(credentials) = &self.credentials else { return Ok(()) };
        let start = async || {
            let mut source = credentials.clone().into_source().await?;
            Ok(Renewal::start(source.fetch().await?, source, shared))
        };
        self.renewal.get_or_try_init(start).await.map(drop)
    }

    pub(crate) fn header(&self) -> Option<AsciiMetadataValue> {
        Some(self.renewal.get()?.state.held.lock().header.clone())
    }

    /// What a broker's refusal of a call that began at `began` means. A token can be refused before its time, as when
    /// its key is withdrawn, so any refusal is worth one new token.
    fn judge(&self, refusal: Error, began: Instant) -> Error {
        let Some(Renewal { state, .. }) = self.renewal.get() else { return refusal };
        let held = state.held.lock();
        let retry = |message: String| Error::new(ErrorCode::TokenExpired, message);
        if held.fetched_at > began {
            return retry(refusal.to_string());
        }
        if held.follows_refusal && held.fetched_at.elapsed() < SECOND_CHANCE && held.failure.is_none() {
            return refusal;
        }
        state.refused.notify_waiters();
        match &held.failure {
            None => retry(refusal.to_string()),
            Some(failure) if failure.is_retriable() => retry(format!("{refusal}, and {failure}")),
            Some(failure) => Error::new(ErrorCode::Unauthenticated, format!("{refusal}, and {failure}")),
        }
    }
}

impl Renewal {
    fn start(first: Held, source: Source, shared: &Arc<Shared>) -> Self {
        let state = Arc::new(State { held: Mutex::new(first), refused: Notify::new() });
        let task = tokio::spawn(keep_fresh(state.clone(), source, Arc::downgrade(shared))).abort_handle();
        Self { state, task }
    }
}

impl Drop for Renewal {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn keep_fresh(state: Arc<State>, mut source: Source, shared: Weak<Shared>) {
    let mut retry_log = RetryLog::default();
    let mut wait = state.held.lock().lifetime.mul_f32(RENEW_AFTER);
    let mut retry_interval = Duration::ZERO;
    loop {
        let pause = sleep(MIN_FETCH_INTERVAL.max(retry_interval));
        let follows_refusal = timeout(wait, state.refused.notified()).await.is_ok();
        pause.await;
        match source.fetch().await {
            Ok(held) => {
                retry_log.clear();
                retry_interval = Duration::ZERO;
                wait = held.lifetime.mul_f32(RENEW_AFTER);
                let header = held.header.clone();
                *state.held.lock() = Held { follows_refusal, ..held };
                if let Some(shared) = shared.upgrade() {
                    tokio::spawn(renew_streams(shared, header));
                }
            }
            Err(error) => {
                retry_log.report(&error);
                retry_interval = (2 * retry_interval).clamp(MIN_FETCH_INTERVAL, MAX_RETRY_INTERVAL);
                wait = Duration::ZERO;
                let is_spent = !error.is_retriable()
                    && source.parameters.iter().any(|(name, _)| *name == "refresh_token");
                state.held.lock().failure = Some(error);
                if is_spent {
                    return;
                }
            }
        }
    }
}

/// Shows the new token on each connection, which keeps its streams going. One that misses it is opened again.
async fn renew_streams(shared: Arc<Shared>, header: AsciiMetadataValue) {
    let channels = shared.addresses.lock().channels();
    let calls = channels.into_iter().map(|channel| {
        let mut request = tonic::Request::new(message!(DescribeCallerRequest {}));
        request.metadata_mut().insert(AUTHORIZATION_HEADER, header.clone());
        timeout(QUICK_CALL_TIMEOUT, async move {
            SecurityServiceClient::new(channel).describe_caller(request).await
        })
    });
    join_all(calls).await;
}

impl Client {
    /// A client that shares these connections, and makes its calls with this token until that expires.
    pub fn with_token(&self, token: impl AsRef<str>) -> Result<Self> {
        Ok(self.with_authorization(bearer(token.as_ref())?))
    }

    /// As [`with_token`](Self::with_token), for a person's login. It goes on by the grant's refresh token, if it has one.
    #[doc(hidden)]
    pub fn with_grant(
        &self,
        grant: Grant,
        provider: Provider,
        url: Url,
        application: Application,
    ) -> Result<Self> {
        let mut client = self.with_token(&grant.access_token)?;
        let first = Held::new(&grant)?;
        if let Some(refresh_token) = grant.refresh_token {
            let parameters =
                vec![("grant_type", "refresh_token".to_owned()), ("refresh_token", refresh_token)];
            let renewal =
                Renewal::start(first, Source { provider, url, application, parameters }, &self.shared);
            client.tokens = Some(Arc::new(Tokens { credentials: None, renewal: renewal.into() }));
        }
        Ok(client)
    }

    /// Makes a broker's refusal of our token retriable exactly if another token can be had.
    pub(crate) fn judge(&self, error: Error, began: Instant) -> Error {
        match (error.code(), &self.tokens) {
            (ErrorCode::TokenExpired | ErrorCode::Unauthenticated, Some(tokens)) => {
                tokens.judge(error, began)
            }
            (ErrorCode::TokenExpired, None) => Error::new(ErrorCode::Unauthenticated, error.message()),
            _ => error,
        }
    }
}
