//! A client of a mirror's source, in Kafka's protocol. Every error is `MirrorSourceFailed`, and names the broker.

mod apis;
pub(crate) mod catalog;
mod connection;
pub(crate) mod groups;
pub(crate) mod share_groups;

use std::collections::BTreeMap;

use anabranch_api::v1::MirrorSource;
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_client::Tls;
use anabranch_cluster::image::Mirror;
use anabranch_transport::tls::Connector;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{MetadataRequest, TopicName};
use parking_lot::Mutex;

use self::apis::Api;
pub(crate) use self::apis::FETCH_BY_ID;
pub(crate) use self::connection::Connection;

/// How many calls are made at once, and so how many idle connections to one broker are kept.
pub(crate) const CALLS_AT_ONCE: usize = 4;

#[derive(Debug)]
pub(crate) struct Source {
    settings: MirrorSource,
    /// Empty while a new mirror's source is tried.
    cluster_id: String,
    tls: Result<Option<Connector>>,
    /// Where to ask what any broker can answer. The one that answered last is first.
    addresses: Mutex<Vec<String>>,
    idle: Mutex<BTreeMap<String, Vec<Connection>>>,
}

impl Source {
    pub(crate) fn of(mirror: &Mirror) -> Self {
        Self::new(mirror.info.source.clone().unwrap_or_default(), mirror.info.source_cluster_id.clone())
    }

    fn new(settings: MirrorSource, cluster_id: String) -> Self {
        Self {
            cluster_id,
            tls: settings.tls.as_ref().map(|tls| Tls::from_message(tls).connector()).transpose(),
            addresses: Mutex::new(bootstrap_servers(&settings).collect()),
            idle: Mutex::default(),
            settings,
        }
    }

    pub(crate) fn is_that_of(&self, mirror: &Mirror) -> bool {
        mirror.info.source.as_ref() == Some(&self.settings)
            && mirror.info.source_cluster_id == self.cluster_id
    }

    pub(crate) fn cluster_id(&self) -> &str {
        &self.cluster_id
    }

    /// Checks what needs no connection.
    pub(crate) fn check_settings(&self) -> Result<()> {
        let addresses = self.addresses.lock();
        if addresses.is_empty() {
            return Err(Error::new(ErrorCode::InvalidRequest, "a mirror needs the address of its source"));
        }
        addresses.iter().try_for_each(|address| anabranch_transport::endpoint(address).map(drop))?;
        let unusable = |error: &Error| {
            Error::new(ErrorCode::InvalidRequest, format!("the source's TLS settings: {error}"))
        };
        self.tls.as_ref().map(drop).map_err(unusable)
    }

    /// A new connection, to a broker that has shown itself to be of the right cluster.
    pub(crate) async fn connect(&self, address: &str) -> Result<Connection> {
        let connect = async {
            let tls = self.tls.as_ref().map_err(Error::clone)?.as_ref();
            let login = self.settings.login.as_ref();
            let mut connection = Connection::open(address, tls, login).await?;
            connection.version::<MetadataRequest>()?;
            let advice = if login.is_some() { "" } else { "; if it needs SASL, set security.protocol" };
            let described = connection.call(&MetadataRequest::default().with_topics(Some(Vec::new()))).await;
            let found =
                described.map_err(|error| failed(format!("{error}{advice}")))?.cluster_id.unwrap_or_default();
            if !self.cluster_id.is_empty() && *found != self.cluster_id {
                return Err(failed(format!(
                    "it is of cluster {:?}, and the mirror is of {:?}",
                    &*found, self.cluster_id
                )));
            }
            Ok(connection)
        };
        connect.await.map_err(|error| at(address, &error))
    }

    /// Makes a request of one broker. It must be safe to repeat.
    pub(crate) async fn call<A: Api>(&self, address: &str, request: &A) -> Result<A::Response> {
        let idle = self.idle.lock().get_mut(address).and_then(Vec::pop);
        // The broker may have closed it meanwhile, and then the others too.
        if let Some(mut connection) = idle {
            match connection.call(request).await {
                Ok(response) => {
                    self.keep(address, connection);
                    return Ok(response);
                }
                Err(_) => drop(self.idle.lock().remove(address)),
            }
        }
        let mut connection = self.connect(address).await?;
        let response = connection.call(request).await.map_err(|error| at(address, &error))?;
        self.keep(address, connection);
        Ok(response)
    }

    /// Whether a broker answers, and says that it does not serve this request.
    async fn lacks<A: Api>(&self, address: &str) -> bool {
        self.connect(address).await.is_ok_and(|connection| connection.version::<A>().is_err())
    }

    fn keep(&self, address: &str, connection: Connection) {
        let mut idle = self.idle.lock();
        let kept = idle.entry(address.to_owned()).or_default();
        if kept.len() < CALLS_AT_ONCE {
            kept.push(connection);
        }
    }

    /// Makes a request of whichever broker answers.
    pub(crate) async fn call_any<A: Api>(&self, request: &A) -> Result<A::Response> {
        let addresses = self.addresses.lock().clone();
        let mut first_failure = None;
        for address in addresses {
            match self.call(&address, request).await {
                Ok(response) => {
                    self.prefer(&address);
                    return Ok(response);
                }
                Err(error) => _ = first_failure.get_or_insert(error),
            }
        }
        Err(first_failure.unwrap_or_else(|| failed("the source has no address")))
    }

    fn prefer(&self, address: &str) {
        self.addresses.lock().sort_by_key(|known| known != address);
    }

    /// Adds the source's present brokers to the bootstrap servers, in place of those that it had before.
    fn learn(&self, brokers: &BTreeMap<i32, String>) {
        let all: Vec<_> = bootstrap_servers(&self.settings).chain(brokers.values().cloned()).collect();
        let mut addresses = self.addresses.lock();
        addresses.retain(|known| all.contains(known));
        for address in &all {
            if !addresses.contains(address) {
                addresses.push(address.clone());
            }
        }
        self.idle.lock().retain(|address, _| all.contains(address));
    }
}

fn bootstrap_servers(settings: &MirrorSource) -> impl Iterator<Item = String> {
    settings
        .bootstrap_servers
        .split(',')
        .map(str::trim)
        .filter(|address| !address.is_empty())
        .map(str::to_owned)
}

fn address_of(host: &str, port: i32) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

pub(crate) fn topic_name(name: &str) -> TopicName {
    TopicName(name.to_owned().into())
}

pub(crate) fn failed(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::MirrorSourceFailed, message)
}

/// Names the broker in an error from a connection to it.
pub(crate) fn at(address: &str, error: &Error) -> Error {
    failed(format!("the source at {address}: {error}"))
}

/// As in `NotLeaderOrFollower`.
fn name_of(code: i16) -> String {
    ResponseError::try_from_code(code).map_or_else(|| "no error".to_owned(), |error| format!("{error:?}"))
}

/// An error code as a result. `right` is the one that the request needs on `resource`, which is as in `topic "orders"`.
pub(crate) fn check(code: i16, right: &str, resource: impl std::fmt::Display) -> Result<()> {
    use ResponseError::{ClusterAuthorizationFailed, GroupAuthorizationFailed, TopicAuthorizationFailed};
    match ResponseError::try_from_code(code) {
        None => Ok(()),
        Some(TopicAuthorizationFailed | GroupAuthorizationFailed | ClusterAuthorizationFailed) => {
            Err(failed(format!("the mirror's user lacks {right} on {resource} at the source")))
        }
        Some(_) => Err(failed(format!("the source answers {} for {resource}", name_of(code)))),
    }
}
