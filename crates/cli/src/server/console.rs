//! `anabranch console`, and the console that `dev` serves.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use anabranch_api::{ErrorCode, Result};
use anabranch_client::Client;
use anabranch_console::{Config, Router, SingleSignOn};
use anabranch_node::Listener;
use anabranch_server::{Running, bind};
use tracing::level_filters::LevelFilter;

use super::addresses::{local_address, parse_address};
use super::http_port::HttpPort;
use super::oidc::ConsoleAddress;
use super::process::{Logging, Process, serve};
use super::security::ClientAccess;
use crate::client::{Common, RegistryFlags};

const CLIENT_ID: &str = "anabranch-console";
/// No `--listen` can have this name, because of its dot.
const LISTENER: &str = "dev.console";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const LOGIN_LIFETIME_MS: u64 = 12 * 3600 * 1000;
const BROKER_REFRESH_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Debug, clap::Args)]
#[command(mut_arg("user", |flag| flag.hide(true)), mut_arg("password_file", |flag| flag.hide(true)))]
#[command(mut_arg("output", |flag| flag.hide(true)))]
pub(crate) struct Console {
    /// Where to serve the console, /healthz, /readyz and /metrics
    #[arg(long, env = "ANABRANCH_HTTP_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:9080")]
    #[arg(value_parser = parse_address)]
    http_listen: String,

    /// How long a login lasts at most
    #[arg(long, env = "ANABRANCH_LOGIN_LIFETIME_MS", value_name = "MS", default_value_t = LOGIN_LIFETIME_MS)]
    #[arg(value_parser = clap::value_parser!(u64).range(1000..=365 * 24 * 3600 * 1000))]
    login_lifetime_ms: u64,

    #[command(flatten)]
    http: HttpPort,

    #[command(flatten)]
    address: ConsoleAddress,

    #[command(flatten)]
    logging: Logging,

    #[command(flatten)]
    registry: RegistryFlags,

    #[command(flatten)]
    connection: Common,
}

impl Console {
    /// It is ready whether or not the cluster is, since its pages are what says that the cluster is down.
    pub(super) fn run(mut self) -> Result<()> {
        self.logging.start(LevelFilter::INFO);
        self.http.allowed_host.extend(self.address.host());
        let (provider, oidc_client) = self.connection.oidc();
        let single_sign_on = self.address.single_sign_on(provider, oidc_client, self.http.has_tls())?;
        let registry = self.registry.rest_client()?;
        let client = self.connection.for_visitors(CLIENT_ID)?;
        serve(
            Some(&self.http_listen),
            self.http.tls()?,
            self.http.check([&self.http_listen]),
            async |process| {
                warn_if_exposed(process, &self.http);
                let allowed_hosts = self.http.allowed_host;
                let public_addresses = HashMap::new();
                process.pages.set(anabranch_console::routes(Config {
                    client: client.clone(),
                    allowed_hosts,
                    needs_login: false,
                    single_sign_on,
                    login_lifetime: Duration::from_millis(self.login_lifetime_ms),
                    public_addresses,
                    registry,
                }));
                let start = async |shutdown| {
                    let mut running = Running::new(shutdown);
                    running.spawn_until_shutdown(follow_brokers(client));
                    Ok(running)
                };
                process.services.start(start).await?;
                let http = process.http_address.as_deref().unwrap_or_default();
                Ok(format!("anabranch console is ready: http={http}"))
            },
        )
    }
}

/// Keeps the client's list of brokers fresh, so that the first visitor does not depend on a bootstrap server. A cluster
/// that authenticates names its brokers only to a client with a user or a certificate.
async fn follow_brokers(client: Client) -> Result<()> {
    let mut known = 0;
    loop {
        let described = async {
            client.make_contact().await?;
            client.describe_cluster().await
        };
        match described.await {
            Ok(cluster) if cluster.brokers.len() != known => {
                known = cluster.brokers.len();
                tracing::info!(brokers = known, "the console has found the cluster");
            }
            Err(error) if error.code() == ErrorCode::Unauthenticated => return Ok(()),
            // The pages say what is wrong.
            _ => {}
        }
        tokio::time::sleep(BROKER_REFRESH_INTERVAL).await;
    }
}

pub(super) fn warn_if_exposed(process: &Process, http: &HttpPort) {
    let address = process.http_address.as_ref().and_then(|address| address.parse::<SocketAddr>().ok());
    let Some(address) = address.filter(|address| !address.ip().to_canonical().is_loopback()) else { return };
    if !http.has_tls() {
        tracing::warn!(
            "the console listens beyond loopback on {address} in plain HTTP, so passwords cross the network as \
             they are, and without --auth on the brokers whoever reaches it may do anything; see --http-tls-cert"
        );
    }
}

/// A way to the brokers of `dev` for those who come by its HTTP port.
pub(super) struct Loopback {
    pub(super) client: Client,
    /// What each loopback address stands for.
    public_addresses: HashMap<String, String>,
}

/// Adds a listener on loopback to each broker's, since the addresses that the others advertise may be out of this
/// process's reach, and their certificate's authority unknown to it.
pub(super) async fn add_loopback(listeners: &mut [Vec<Listener>]) -> Result<Loopback> {
    let mut public_addresses = HashMap::new();
    for listeners in listeners {
        let socket = bind("127.0.0.1:0", "loopback address").await?;
        let advertised = local_address(&socket)?.to_string();
        public_addresses.insert(advertised.clone(), super::services::advertised(listeners));
        listeners.push(Listener {
            name: LISTENER.into(),
            advertised,
            sockets: vec![socket],
            skips_tls: true,
            published: None,
        });
    }
    let addresses = Vec::from_iter(public_addresses.keys().cloned());
    let client = Client::builder(addresses.join(",")).client_id(CLIENT_ID).request_timeout(REQUEST_TIMEOUT);
    Ok(Loopback { client: client.build_unconnected()?, public_addresses })
}

/// The console of `dev`.
pub(super) fn in_process(
    http: &HttpPort,
    access: &ClientAccess,
    single_sign_on: Option<SingleSignOn>,
    loopback: &Loopback,
) -> Router {
    anabranch_console::routes(Config {
        client: loopback.client.clone(),
        allowed_hosts: http.allowed_host.clone(),
        needs_login: access.auth,
        single_sign_on,
        login_lifetime: Duration::from_millis(LOGIN_LIFETIME_MS),
        public_addresses: loopback.public_addresses.clone(),
        registry: None,
    })
}
