//! The flags and start-up of the three services, each in a process of its own.

use std::path::PathBuf;

use anabranch_api::{NodeId, Result};
use anabranch_broker::{DEFAULT_MIN_FREE_BYTES, Storage};
use anabranch_node::Listener;
use anabranch_server::bind;
use tokio::net::TcpListener;
use tracing::level_filters::LevelFilter;

use super::addresses::{ClientListeners, default_advertised, parse_address, parse_advertised};
use super::http_port::HttpPort;
use super::invalid;
use super::process::{Logging, Process, serve};
use super::rack::Rack;
use super::security::{ClientAccess, InternalTls};

#[derive(Debug, clap::Args)]
struct Common {
    /// Where the other services connect. Keep it away from clients
    #[arg(long, env = "ANABRANCH_INTERNAL_LISTEN", value_name = "ADDR", value_parser = parse_address)]
    internal_listen: String,

    /// The address that the other services are told to use [default: --internal-listen, with this machine's name for 0.0.0.0]
    #[arg(long, env = "ANABRANCH_INTERNAL_ADVERTISE", value_name = "HOST:PORT", value_parser = parse_advertised)]
    internal_advertise: Option<String>,

    /// Where to serve /healthz, /readyz and /metrics [default: nowhere]
    #[arg(long, env = "ANABRANCH_HTTP_LISTEN", value_name = "ADDR", value_parser = parse_address)]
    http_listen: Option<String>,

    #[command(flatten)]
    http: HttpPort,

    #[command(flatten)]
    logging: Logging,

    #[command(flatten)]
    tls: InternalTls,
}

impl Common {
    /// Runs one service. `start` gets the internal socket and its advertised address, and returns what else the
    /// ready line should say.
    fn serve(
        self,
        name: &str,
        start: impl AsyncFnOnce(&mut Process, TcpListener, String) -> Result<String>,
    ) -> Result<()> {
        self.logging.start(LevelFilter::INFO);
        let own_addresses =
            [self.http_listen.as_ref(), Some(&self.internal_listen), self.internal_advertise.as_ref()];
        let is_expected_host = self.http.check(own_addresses.into_iter().flatten());
        serve(self.http_listen.as_deref(), self.http.tls()?, is_expected_host, async |process| {
            let socket = bind(&self.internal_listen, "--internal-listen").await?;
            self.tls.start(Some(&socket))?;
            let address = self
                .internal_advertise
                .map_or_else(|| default_advertised(&self.internal_listen, &socket), Ok)?;
            let details = start(process, socket, address.clone()).await?;
            let http =
                process.http_address.as_ref().map(|address| format!(" http={address}")).unwrap_or_default();
            Ok(format!("anabranch {name} is ready:{details} internal={address}{http}"))
        })
    }
}

#[derive(Debug, clap::Args)]
struct MetadataAddresses {
    /// The internal addresses of the metadata nodes
    #[arg(
        long,
        env = "ANABRANCH_METADATA",
        value_name = "HOST:PORT,...",
        value_delimiter = ',',
        required = true
    )]
    #[arg(value_parser = parse_address)]
    metadata: Vec<String>,
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub(super) struct DiskLimit {
    /// Refuse clients' writes once the disk has less than this free
    #[arg(long, env = "ANABRANCH_MIN_FREE_BYTES", value_name = "BYTES", default_value_t = DEFAULT_MIN_FREE_BYTES)]
    pub(super) min_free_bytes: u64,
}

fn parse_id(text: &str) -> Result<NodeId> {
    let text = text.trim();
    // The pods of a StatefulSet have their numbers at the ends of their names.
    let named = text.rsplit_once('-').filter(|_| text.starts_with(|first: char| first.is_ascii_alphabetic()));
    let id = named.map_or(text, |(_, number)| number).parse().ok().filter(|id| *id >= 0);
    id.map(NodeId).ok_or_else(|| {
        invalid(format!(
            "an id is a whole number from 0 to {}, or a name that ends in one, such as broker-2",
            i32::MAX
        ))
    })
}

fn parse_peer(text: &str) -> Result<(NodeId, String)> {
    let (id, address) = text.split_once('=').ok_or_else(|| invalid("expected ID=HOST:PORT"))?;
    Ok((parse_id(id)?, parse_address(address)?))
}

#[derive(Debug, clap::Args)]
pub(crate) struct Metadata {
    /// This node's id among --peers
    #[arg(long, env = "ANABRANCH_ID", value_name = "N", value_parser = parse_id)]
    id: NodeId,

    /// Where the Raft log and its snapshots are kept
    #[arg(long, env = "ANABRANCH_DATA_DIR", value_name = "DIR")]
    data_dir: PathBuf,

    /// All 1, 3 or 5 metadata nodes, this one included
    #[arg(
        long,
        env = "ANABRANCH_PEERS",
        value_name = "ID=HOST:PORT,...",
        value_delimiter = ',',
        required = true
    )]
    #[arg(value_parser = parse_peer)]
    peers: Vec<(NodeId, String)>,

    /// Create no topic until this many brokers have registered
    #[arg(long, env = "ANABRANCH_MIN_BROKERS", value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    min_brokers: u16,

    #[command(flatten)]
    common: Common,
}

impl Metadata {
    pub(super) fn run(self) -> Result<()> {
        let mut config =
            anabranch_metadata::Config::new(self.id, self.data_dir, self.peers.iter().cloned().collect());
        config.min_brokers = self.min_brokers.into();
        if config.peers.len() < self.peers.len() {
            return Err(invalid("--peers names an id twice"));
        }
        self.common.serve(&format!("metadata {}", self.id), async |process, socket, _| {
            process.services.start(|shutdown| anabranch_metadata::start(config, socket, shutdown)).await?;
            Ok(String::new())
        })
    }
}

#[derive(Debug, clap::Args)]
pub(crate) struct Broker {
    /// This broker's id, which no other broker of the cluster has
    #[arg(long, env = "ANABRANCH_ID", value_name = "N", value_parser = parse_id)]
    id: NodeId,

    /// Where its partitions are kept
    #[arg(long, env = "ANABRANCH_DATA_DIR", value_name = "DIR")]
    data_dir: PathBuf,

    #[command(flatten)]
    rack: Rack,

    #[command(flatten)]
    cluster: MetadataAddresses,

    #[command(flatten)]
    listeners: ClientListeners,

    #[command(flatten)]
    disk: DiskLimit,

    #[command(flatten)]
    common: Common,

    #[command(flatten)]
    access: ClientAccess,
}

/// The addresses that clients are told to use, for a ready line.
pub(super) fn advertised(listeners: &[Listener]) -> String {
    listeners.iter().map(|listener| listener.advertised.as_str()).collect::<Vec<_>>().join(",")
}

impl Broker {
    pub(super) fn run(self) -> Result<()> {
        self.common.serve(
            &format!("broker {}", self.id),
            async |process, internal_socket, internal_address| {
                let access = self.access.load()?;
                let listeners = self.listeners.bind(0).await?;
                let clients = advertised(&listeners);
                let storage = Storage::open(self.id, self.data_dir, self.disk.min_free_bytes).await?;
                let config = anabranch_node::BrokerConfig {
                    metadata: self.cluster.metadata,
                    internal_socket,
                    internal_address,
                    listeners,
                    rack: self.rack.find().await,
                    access,
                };
                process
                    .services
                    .start(|shutdown| anabranch_node::start_broker(storage, config, shutdown))
                    .await?;
                Ok(format!(" clients={clients}"))
            },
        )
    }
}

#[derive(Debug, clap::Args)]
pub(crate) struct Coordinator {
    /// This coordinator's id [default: one that the cluster gives it]
    #[arg(long, env = "ANABRANCH_ID", value_name = "N", value_parser = parse_id)]
    id: Option<NodeId>,

    /// How long an empty group of Kafka's classic protocol waits for more members before its first rebalance
    #[arg(long, env = "ANABRANCH_INITIAL_REBALANCE_DELAY_MS", value_name = "MS", default_value_t = 3000)]
    initial_rebalance_delay_ms: u32,

    #[command(flatten)]
    cluster: MetadataAddresses,

    #[command(flatten)]
    common: Common,
}

impl Coordinator {
    pub(super) fn run(self) -> Result<()> {
        self.common.serve("coordinator", async |process, socket, internal_address| {
            let config = anabranch_coordinator::Config {
                id: self.id,
                metadata: self.cluster.metadata,
                internal_address,
                initial_rebalance_delay_ms: self.initial_rebalance_delay_ms,
            };
            process.services.start(|shutdown| anabranch_coordinator::start(config, socket, shutdown)).await?;
            Ok(String::new())
        })
    }
}
