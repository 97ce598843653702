//! The client: its connections, and calls that any broker can take.

mod fencing;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anabranch_api::v1::admin_service_client::AdminServiceClient;
use anabranch_api::v1::{Broker, DescribeClusterRequest, DescribeClusterResponse};
use anabranch_api::{Error, ErrorCode, Result, message};
use anabranch_transport::{Backoff, CLUSTER_ID_HEADER};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout, timeout_at};
use tonic::metadata::{AsciiMetadataValue, MetadataMap};
use tonic::transport::Channel;
use tonic::{Extensions, Request, Response, Status};

use crate::ClientBuilder;
use crate::builder::{AUTHORIZATION_HEADER, Settings, authorization};
use crate::tokens::Tokens;

/// How long one broker gets to answer before another is tried.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(15);

/// A handle on a cluster. Clones are cheap, and share their connections.
#[derive(Clone, Debug)]
pub struct Client {
    pub(crate) shared: Arc<Shared>,
    client_id: Arc<str>,
    headers: Arc<MetadataMap>,
    pub(crate) tokens: Option<Arc<Tokens>>,
}

#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) settings: Settings,
    pub(crate) addresses: Mutex<Addresses>,
    /// The cluster that answered first. Every later call is for that one alone.
    cluster_id: OnceLock<AsciiMetadataValue>,
}

#[derive(Debug, Default)]
pub(crate) struct Addresses {
    /// Keyed by address and by whether it carries records, which would hold up the calls queued behind them.
    channels: HashMap<(String, bool), Channel>,
    /// Where calls go until it stops answering.
    current: String,
    doubted_at: Option<Instant>,
    advertised: Vec<String>,
    /// The bootstrap servers that a broker has ever advertised.
    advertised_seeds: HashSet<String>,
    /// Advertised addresses that were reached by relay instead.
    pub(crate) relayed: HashSet<String>,
}

impl Addresses {
    pub(crate) fn channels(&self) -> Vec<Channel> {
        self.channels.values().cloned().collect()
    }
}

impl Client {
    /// Connects with the default settings. `bootstrap_servers` is one or more `HOST:PORT`, with commas between.
    pub async fn connect(bootstrap_servers: impl Into<String>) -> Result<Self> {
        Self::builder(bootstrap_servers).connect().await
    }

    /// Settings for a client. `bootstrap_servers` is one or more `HOST:PORT`, with commas between.
    pub fn builder(bootstrap_servers: impl Into<String>) -> ClientBuilder {
        ClientBuilder::new(bootstrap_servers.into())
    }

    /// The label that this client gives itself.
    pub fn client_id(&self) -> &str {
        &self.client_id
    }

    /// How long one call may take, retries included.
    pub fn request_timeout(&self) -> Duration {
        self.shared.settings.request_timeout
    }

    pub(crate) fn new(settings: Settings, client_id: &str, headers: MetadataMap) -> Self {
        let addresses = Mutex::new(Addresses { current: settings.seeds[0].clone(), ..Addresses::default() });
        Self {
            shared: Arc::new(Shared { settings, addresses, cluster_id: OnceLock::new() }),
            client_id: client_id.into(),
            headers: Arc::new(headers),
            tokens: None,
        }
    }

    /// A client that shares these connections, and makes its calls as another user. It makes no call itself:
    /// [`describe_caller`](Self::describe_caller) tells whether the password is right.
    #[must_use]
    pub fn with_credentials(&self, user: impl AsRef<str>, password: impl AsRef<str>) -> Self {
        self.with_authorization(authorization(user.as_ref(), password.as_ref()))
    }

    pub(crate) fn with_authorization(&self, header: AsciiMetadataValue) -> Self {
        let mut headers = (*self.headers).clone();
        headers.insert(AUTHORIZATION_HEADER, header);
        self.on_behalf_of(&self.client_id, headers)
    }

    /// The same connections under another label, with these headers on every request in place of our own.
    #[doc(hidden)]
    #[must_use]
    pub fn on_behalf_of(&self, client_id: &str, headers: MetadataMap) -> Self {
        Self {
            shared: self.shared.clone(),
            client_id: client_id.into(),
            headers: Arc::new(headers),
            tokens: None,
        }
    }

    /// A request with this client's headers.
    #[doc(hidden)]
    pub fn request<T>(&self, message: T) -> Request<T> {
        let mut headers = (*self.headers).clone();
        if let Some(cluster_id) = self.shared.cluster_id.get() {
            headers.insert(CLUSTER_ID_HEADER, cluster_id.clone());
        }
        if let Some(token) = self.tokens.as_deref().and_then(Tokens::header) {
            headers.insert(AUTHORIZATION_HEADER, token);
        }
        Request::from_parts(headers, Extensions::default(), message)
    }

    pub(crate) fn channel(&self, address: &str, bulk: bool) -> Result<Channel> {
        let channels = &mut self.shared.addresses.lock().channels;
        let key = (address.to_owned(), bulk);
        if let Some(channel) = channels.get(&key) {
            return Ok(channel.clone());
        }
        let Settings { scram, tls, .. } = &self.shared.settings;
        let channel = match scram {
            Some(scram) => scram.channel(address)?,
            None => anabranch_transport::channel_over(address, tls.as_ref())?,
        };
        channels.insert(key, channel.clone());
        Ok(channel)
    }

    /// Where the next call goes.
    #[doc(hidden)]
    pub fn current_address(&self) -> String {
        self.shared.addresses.lock().current.clone()
    }

    /// Notes the live brokers, to fall back on, and lets go of connections to any others.
    pub(crate) fn learn(&self, brokers: &[Broker]) {
        let Addresses { channels, current, advertised, advertised_seeds, .. } =
            &mut *self.shared.addresses.lock();
        *advertised = brokers.iter().map(|broker| broker.address.clone()).collect();
        let seeds = &self.shared.settings.seeds;
        advertised_seeds.extend(seeds.iter().filter(|seed| advertised.contains(seed)).cloned());
        channels.retain(|(address, _), _| {
            address == current || seeds.contains(address) || advertised.contains(address)
        });
    }

    /// Ties a client that was built unconnected to the cluster that answers, unless it is tied already.
    #[doc(hidden)]
    pub async fn make_contact(&self) -> Result<()> {
        if self.shared.cluster_id.get().is_some() {
            return Ok(());
        }
        self.find_a_broker(self.request_timeout()).await
    }

    /// Asks every bootstrap server at once, so that a dead one costs nothing.
    pub(crate) async fn find_a_broker(&self, time_limit: Duration) -> Result<()> {
        if let Some(tokens) = &self.tokens {
            tokens.start(&self.shared).await?;
        }
        let mut probes = FuturesUnordered::new();
        for seed in &self.shared.settings.seeds {
            probes.push(async move { (seed, self.probe(seed, time_limit).await) });
        }
        let mut failures = Vec::new();
        let mut refusal = None;
        while let Some((seed, outcome)) = probes.next().await {
            match outcome {
                Ok(cluster) => {
                    if let Ok(cluster_id) = cluster.cluster_id.parse() {
                        self.shared.cluster_id.get_or_init(|| cluster_id);
                    }
                    self.shared.addresses.lock().current.clone_from(seed);
                    self.learn(&cluster.brokers);
                    return Ok(());
                }
                Err(error) if error.code() == ErrorCode::Unauthenticated => {
                    return Err(error.context(format_args!("the broker at {seed}")));
                }
                Err(error) if matches!(error.code(), ErrorCode::TlsFailed | ErrorCode::TokenExpired) => {
                    refusal = Some(error.context(format_args!("the broker at {seed}")));
                }
                Err(error) => failures.push(format!("{seed} ({error})")),
            }
        }
        let message = format!("no broker answers at {}; is one running there?", failures.join(" or "));
        Err(refusal.unwrap_or_else(|| Error::new(ErrorCode::Unavailable, message)))
    }

    async fn probe(&self, seed: &str, time_limit: Duration) -> Result<DescribeClusterResponse> {
        // The time that a slow resolver takes to answer is not the broker's. A name that is missing may yet appear.
        let started_at = Instant::now();
        let looked_up = anabranch_transport::look_up(seed).await;
        let deadline = if looked_up.is_ok() { Instant::now() } else { started_at } + time_limit;
        let mut stub = AdminServiceClient::new(self.channel(seed, false)?);
        let mut backoff = Backoff::default();
        let mut failure = looked_up.err().unwrap_or_else(|| Error::new(ErrorCode::TimedOut, "timed out"));
        let attempts = async {
            loop {
                let began = Instant::now();
                match stub
                    .describe_cluster(self.request(message!(DescribeClusterRequest {})))
                    .await
                    .map_err(|status| self.judge(status.into(), began))
                {
                    Err(error) if error.is_retriable() => failure = error,
                    outcome => return outcome.map(Response::into_inner),
                }
                backoff.wait().await;
            }
        };
        timeout_at(deadline, attempts).await.unwrap_or(Err(failure))
    }

    /// One try at the current broker. If that one cannot be reached, the next call goes to another.
    #[doc(hidden)]
    pub async fn call_once<T, F>(&self, time_limit: Duration, call: impl FnOnce(Channel) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let address = self.current_address();
        let began = Instant::now();
        let answer = timeout(time_limit, call(self.channel(&address, false)?));
        let error = tokio::select! {
            biased;
            answer = answer => match answer {
                Ok(Ok(response)) => return Ok(response.into_inner()),
                Ok(Err(status)) => self.judge(status.into(), began),
                Err(_) => Error::new(ErrorCode::TimedOut, format!("no answer within {time_limit:.1?}")),
            },
            error = self.until_fenced(&address) => error,
        };
        if !matches!(error.code(), ErrorCode::Unavailable | ErrorCode::TimedOut) {
            return Err(error);
        }
        self.move_on_from(&address);
        Err(error.context(format_args!("the broker at {address}")))
    }

    /// Calls any broker, and retries what is retriable until the request timeout.
    #[doc(hidden)]
    pub async fn call<T, F>(&self, call: impl Fn(Channel) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        self.retrying(|time_limit| self.call_once(time_limit, &call)).await
    }

    /// Repeats `attempt`, which is given the time that it may take, until it succeeds or cannot.
    pub(crate) async fn retrying<T, F>(&self, attempt: impl Fn(Duration) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let deadline = Instant::now() + self.request_timeout();
        let mut backoff = Backoff::default();
        loop {
            let outcome = attempt(ATTEMPT_TIMEOUT.min(deadline - Instant::now())).await;
            let pause = backoff.next_pause();
            // Another try needs time to be answered, or its timeout would hide this failure's cause.
            let time_left = Instant::now() + 2 * pause < deadline;
            match outcome {
                Err(error) if error.is_retriable() && time_left => {
                    self.doubt_current();
                    tokio::time::sleep(pause).await;
                }
                outcome => return outcome,
            }
        }
    }

    fn move_on_from(&self, failed: &str) {
        let Addresses { current, advertised, relayed, .. } = &mut *self.shared.addresses.lock();
        if current == failed {
            let seeds = &self.shared.settings.seeds;
            let others =
                advertised.iter().filter(|address| !seeds.contains(address) && !relayed.contains(*address));
            let mut candidates: Vec<_> = seeds.iter().chain(others).collect();
            candidates.sort_unstable();
            current.clone_from(
                candidates.iter().find(|address| address.as_str() > failed).unwrap_or(&candidates[0]),
            );
        }
    }
}
