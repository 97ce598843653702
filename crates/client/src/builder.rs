//! A client's settings, and its first contact with the cluster.

use std::time::Duration;

use anabranch_api::transport::{self, CLIENT_ID_HEADER};
use anabranch_api::{Error, ErrorCode, Result};
use tonic::metadata::MetadataMap;

use crate::Client;

/// Settings for a [`Client`]. Start from [`Client::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    bootstrap_servers: String,
    client_id: String,
    connect_timeout: Duration,
    request_timeout: Duration,
    relay: bool,
}

#[derive(Debug)]
pub(crate) struct Settings {
    pub(crate) seeds: Vec<String>,
    pub(crate) request_timeout: Duration,
    pub(crate) relay: bool,
}

/// Longer timeouts are cut to this, so that adding one to the present never overflows.
pub(crate) const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

impl ClientBuilder {
    pub(crate) fn new(bootstrap_servers: String) -> Self {
        Self {
            bootstrap_servers,
            client_id: "anabranch-rust".to_owned(),
            connect_timeout: Duration::from_secs(3),
            request_timeout: Duration::from_secs(30),
            relay: false,
        }
    }

    /// The label under which this program shows in a group's description.
    pub fn client_id(mut self, client_id: impl Into<String>) -> Self {
        self.client_id = client_id.into();
        self
    }

    /// How long [`connect`](Self::connect) keeps trying. The default is 3 seconds.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout.min(LONGEST_TIMEOUT);
        self
    }

    /// How long one call may take, retries included. The default is 30 seconds.
    pub fn request_timeout(mut self, timeout: Duration) -> Self {
        self.request_timeout = timeout.min(LONGEST_TIMEOUT);
        self
    }

    /// When a broker's advertised address cannot be reached, log a warning and have a bootstrap server relay
    /// its records. That works through a single port-forward, at the cost of a hop. It is off by default.
    pub fn relay_when_unreachable(mut self, relay: bool) -> Self {
        self.relay = relay;
        self
    }

    /// Returns as soon as one of the bootstrap servers answers.
    pub async fn connect(self) -> Result<Client> {
        let timeout = self.connect_timeout;
        let client = self.build_unconnected()?;
        client.find_a_broker(timeout).await?;
        Ok(client)
    }

    /// A client that first makes contact when it is used.
    #[doc(hidden)]
    pub fn build_unconnected(self) -> Result<Client> {
        let invalid = |message| Error::new(ErrorCode::InvalidRequest, message);
        let seeds = self.bootstrap_servers.split(',').map(str::trim).filter(|seed| !seed.is_empty());
        let seeds: Vec<_> = seeds.map(str::to_owned).collect();
        if seeds.is_empty() {
            return Err(invalid("the list of bootstrap servers is empty".to_owned()));
        }
        seeds.iter().try_for_each(|seed| transport::endpoint(seed).map(drop))?;

        let label = self.client_id.as_bytes().try_into();
        let label = label
            .map_err(|_| invalid(format!("the client id {:?} has a control character", self.client_id)))?;
        let mut headers = MetadataMap::new();
        headers.insert(CLIENT_ID_HEADER, label);
        let Self { client_id, request_timeout, relay, .. } = self;
        Ok(Client::new(Settings { seeds, request_timeout, relay }, &client_id, headers))
    }
}
