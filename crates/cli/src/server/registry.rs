//! `anabranch registry`, and the registry that `dev` serves.

use std::net::SocketAddr;
use std::time::Duration;

use anabranch_api::{ErrorCode, Result, SCHEMAS_TOPIC};
use anabranch_client::Client;
use anabranch_client::routing::RetryLog;
use anabranch_console::Router;
use anabranch_registry::Config;
use anabranch_server::Running;
use tracing::level_filters::LevelFilter;

use super::addresses::parse_address;
use super::http_port::HttpPort;
use super::process::{Logging, serve};
use crate::client::Common;

const CLIENT_ID: &str = "anabranch-registry";
/// Where `dev` serves it on its HTTP port.
pub(super) const DEV_PATH: &str = "/registry";
/// Every producer and consumer may keep one open.
const MAX_CONNECTIONS: usize = 4096;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const REFUSED_RETRY_INTERVAL: Duration = Duration::from_secs(60);
const BROKER_REFRESH_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Debug, clap::Args)]
#[command(mut_arg("output", |flag| flag.hide(true)))]
pub(crate) struct Registry {
    /// Where to serve the REST API, /healthz, /readyz and /metrics
    #[arg(long, env = "ANABRANCH_HTTP_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:8081")]
    #[arg(value_parser = parse_address)]
    http_listen: String,

    #[command(flatten)]
    http: HttpPort,

    #[command(flatten)]
    logging: Logging,

    #[command(flatten)]
    connection: Common,
}

impl Registry {
    /// It is ready whether or not the cluster is, since its answers say what is wrong.
    pub(super) fn run(self) -> Result<()> {
        self.logging.start(LevelFilter::INFO);
        let (client, callers) = self.connection.for_service(CLIENT_ID)?;
        serve(
            Some(&self.http_listen),
            self.http.tls()?,
            self.http.check([&self.http_listen]),
            async |process| {
                let http = process.http_address.clone().unwrap_or_default();
                if !self.http.has_tls()
                    && http.parse::<SocketAddr>().is_ok_and(|one| !one.ip().to_canonical().is_loopback())
                {
                    tracing::warn!(
                        "the registry listens beyond loopback on {http} in plain HTTP, so passwords cross the network as \
                     they are, and without --auth on the brokers whoever reaches it may change any schema; see \
                     --http-tls-cert"
                    );
                }
                let allowed_hosts = self.http.allowed_host;
                process.pages.allow_connections(MAX_CONNECTIONS);
                process.pages.set(anabranch_registry::routes(Config {
                    client: client.clone(),
                    callers: Some(callers),
                    allowed_hosts,
                }));
                let start = async |shutdown| {
                    let mut running = Running::new(shutdown);
                    running.spawn_until_shutdown(follow_cluster(client));
                    Ok(running)
                };
                process.services.start(start).await?;
                Ok(format!("anabranch registry is ready: http={http}"))
            },
        )
    }
}

/// It logs what is missing: the cluster, or a user or a right that whoever sets it up may create later.
async fn wait_for_topic(client: &Client) {
    let mut retry_log = RetryLog::default();
    loop {
        let read = async {
            client.make_contact().await?;
            client.read_schema_entries(i64::MAX).await
        };
        let Err(error) = read.await else { return tracing::info!("the registry can read its topic") };
        if matches!(error.code(), ErrorCode::Unauthenticated | ErrorCode::TopicNotAuthorized) {
            tracing::warn!(
                "the registry needs a --user with Read and Write on the topic {SCHEMAS_TOPIC}: {error}"
            );
        } else {
            retry_log.report(&error);
        }
        // Each failed login goes to the audit trail.
        tokio::time::sleep(if error.is_retriable() { RETRY_INTERVAL } else { REFUSED_RETRY_INTERVAL }).await;
    }
}

/// Keeps the list of brokers fresh, so that no request depends on a bootstrap server.
async fn follow_cluster(client: Client) -> Result<()> {
    wait_for_topic(&client).await;
    loop {
        // The next request says what is wrong.
        let _ = client.describe_cluster().await;
        tokio::time::sleep(BROKER_REFRESH_INTERVAL).await;
    }
}

/// `own` is a client of the internal ports, and `callers` one of a client port.
pub(super) fn in_process(own: &Client, callers: Client, http: &HttpPort) -> Router {
    let allowed_hosts = http.allowed_host.clone();
    anabranch_registry::routes(Config { client: own.clone(), callers: Some(callers), allowed_hosts })
}
