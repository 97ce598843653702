//! A client's settings, and its first contact with the cluster.

use std::sync::Arc;
use std::time::Duration;

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_transport::CLIENT_ID_HEADER;
use anabranch_transport::tls::Connector;
use base64::prelude::*;
use tonic::metadata::{AsciiMetadataValue, MetadataMap};

use crate::scram::Scram;
use crate::tokens::Tokens;
use crate::{Client, ClientCredentials, ScramMechanism, Tls};

pub(crate) const AUTHORIZATION_HEADER: &str = "authorization";

/// Settings for a [`Client`]. Start from [`Client::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    bootstrap_servers: String,
    client_id: String,
    connect_timeout: Duration,
    request_timeout: Duration,
    relay: bool,
    tls: Option<Tls>,
    is_between_services: bool,
    /// It is marked as sensitive, so `Debug` does not show it.
    authorization: Option<AsciiMetadataValue>,
    scram: Option<Scram>,
    client_credentials: Option<ClientCredentials>,
}

#[derive(Debug)]
pub(crate) struct Settings {
    pub(crate) seeds: Vec<String>,
    pub(crate) request_timeout: Duration,
    pub(crate) relay: bool,
    pub(crate) tls: Option<Connector>,
    /// Present only without TLS.
    pub(crate) scram: Option<Scram>,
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
            tls: None,
            is_between_services: false,
            authorization: None,
            scram: None,
            client_credentials: None,
        }
    }

    /// The label under which this program shows in a group's description.
    pub fn client_id(mut self, client_id: impl Into<String>) -> Self {
        self.client_id = client_id.into();
        self
    }

    /// How long [`connect`](Self::connect) keeps trying, beyond the time to look a host up. The default is 3 seconds.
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

    /// Connects over TLS. The default is plaintext.
    pub fn tls(mut self, tls: Tls) -> Self {
        self.tls = Some(tls);
        self
    }

    /// Makes every call as this user. The password goes with each call, so use it with [`tls`](Self::tls).
    pub fn credentials(mut self, user: impl AsRef<str>, password: impl AsRef<str>) -> Self {
        self.authorization = Some(authorization(user.as_ref(), password.as_ref()));
        self.scram = None;
        self.client_credentials = None;
        self
    }

    /// Makes every call with a token from an OIDC provider, and renews it in time. Open streams go on across that.
    /// The token goes with each call, so use it with [`tls`](Self::tls).
    pub fn client_credentials(self, credentials: ClientCredentials) -> Self {
        Self { client_credentials: Some(credentials), authorization: None, scram: None, ..self }
    }

    /// Makes every call as this user, and never sends the password in clear. Without [`tls`](Self::tls), each
    /// connection logs in with SCRAM. With it, this is the same as [`credentials`](Self::credentials).
    pub fn scram_credentials(
        self,
        mechanism: ScramMechanism,
        user: impl AsRef<str>,
        password: impl AsRef<str>,
    ) -> Self {
        let scram =
            Scram { mechanism, user: user.as_ref().to_owned(), password: password.as_ref().to_owned() };
        Self { scram: Some(scram), ..self.credentials(user, password) }
    }

    /// For a server's own client, whose brokers are internal ports.
    #[doc(hidden)]
    pub fn between_services(mut self) -> Self {
        self.is_between_services = true;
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
        seeds.iter().try_for_each(|seed| anabranch_transport::endpoint(seed).map(drop))?;

        let label = self.client_id.as_bytes().try_into();
        let label = label
            .map_err(|_| invalid(format!("the client id {:?} has a control character", self.client_id)))?;
        let mut headers = MetadataMap::new();
        headers.insert(CLIENT_ID_HEADER, label);
        let services = anabranch_transport::SERVICE_TLS.get().filter(|_| self.is_between_services).cloned();
        let tls = self.tls.as_ref().map(Tls::connector).transpose()?.or(services);
        let scram = self.scram.filter(|_| tls.is_none());
        if let Some(authorization) = self.authorization.filter(|_| scram.is_none()) {
            headers.insert(AUTHORIZATION_HEADER, authorization);
        }
        let Self { client_id, request_timeout, relay, .. } = self;
        let mut client =
            Client::new(Settings { seeds, request_timeout, relay, tls, scram }, &client_id, headers);
        client.tokens = self.client_credentials.map(|credentials| Arc::new(Tokens::new(credentials)));
        Ok(client)
    }
}

pub(crate) fn authorization(user: &str, password: &str) -> AsciiMetadataValue {
    let header = format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")));
    let mut header: AsciiMetadataValue = header.parse().expect("base64 is ASCII");
    header.set_sensitive(true);
    header
}
