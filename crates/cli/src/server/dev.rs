//! `anabranch dev`: the three services in one process, still over gRPC and with the same code.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anabranch_api::{ErrorCode, Result};
use anabranch_client::{Client, NewTopic};
use anabranch_cluster::names;
use anabranch_node::{Access, LocalCluster, Published};
use anabranch_server::Pages;
use anabranch_server::tls::Tls;
use futures_util::future::try_join_all;
use tracing::level_filters::LevelFilter;

use super::addresses::{ClientListeners, parse_address, parse_advertised};
use super::http_port::HttpPort;
use super::oidc::ConsoleAddress;
use super::process::{Logging, Process, serve};
use super::security::ClientAccess;
use super::services::{DiskLimit, advertised};
use super::{console, invalid, registry};
use crate::client::{OidcClient, note};
use crate::restore;

#[derive(Debug, clap::Args)]
pub(crate) struct Dev {
    /// Where to keep the data
    #[arg(long, env = "ANABRANCH_DATA_DIR", value_name = "DIR", default_value = "anabranch-data")]
    data_dir: PathBuf,

    /// Keep the data in a temporary directory instead, and delete it on stopping
    #[arg(long, env = "ANABRANCH_EPHEMERAL", conflicts_with = "data_dir")]
    ephemeral: bool,

    #[command(flatten)]
    listeners: ClientListeners,

    /// The unnamed listener's port is published on the clients' machine, as by `docker run -p`: advertise it as
    /// localhost, unless --advertise is given. If it is published under another number, `GET /advertise` on it has
    /// the request's own address advertised
    #[arg(long, env = "ANABRANCH_PUBLISHED")]
    published: bool,

    /// Where to serve the console, the schema registry at /registry, /healthz, /readyz and /metrics
    #[arg(long, env = "ANABRANCH_HTTP_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:9080")]
    #[arg(value_parser = parse_address)]
    http_listen: String,

    #[command(flatten)]
    http: HttpPort,

    /// How many brokers to run. Each further one listens on the next port
    #[arg(long, env = "ANABRANCH_BROKERS", value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=100))]
    brokers: u16,

    /// Create this topic unless it exists; repeat it for several
    #[arg(long = "topic", env = "ANABRANCH_TOPIC", value_name = "NAME:PARTITIONS", value_delimiter = ',')]
    #[arg(value_parser = parse_topic)]
    topics: Vec<(String, i32)>,

    /// Start from the last restore point in this bucket. The data directory must be new
    #[arg(long, value_name = "URL")]
    restore_from: Option<String>,

    /// The empty prefix under which the restored cluster writes. By default, one beside the old
    #[arg(long, value_name = "URL", requires = "restore_from")]
    restore_to: Option<String>,

    #[command(flatten)]
    disk: DiskLimit,

    #[command(flatten)]
    logging: Logging,

    #[command(flatten)]
    access: ClientAccess,

    #[command(flatten, next_help_heading = "Single sign-on for the console")]
    console_client: OidcClient,

    #[command(flatten)]
    console_address: ConsoleAddress,
}

fn parse_topic(text: &str) -> Result<(String, i32)> {
    let parts = text
        .rsplit_once(':')
        .and_then(|(name, count)| Some((name, count.parse().ok().filter(|count| *count > 0)?)));
    let (name, partitions) = parts.ok_or_else(|| invalid("expected NAME:PARTITIONS, such as orders:3"))?;
    names::check_topic(name).map(|()| (name.to_owned(), partitions))
}

impl Dev {
    pub(super) fn run(mut self) -> Result<()> {
        self.http.allowed_host.extend(self.console_address.host());
        self.logging.start(LevelFilter::WARN);
        let temporary =
            self.ephemeral.then(|| tempfile::Builder::new().prefix("anabranch-").tempdir()).transpose();
        let temporary =
            temporary.map_err(|error| invalid(format!("cannot create a temporary directory: {error}")))?;
        let dir = temporary.as_ref().map_or(self.data_dir.as_path(), tempfile::TempDir::path);
        serve(
            Some(&self.http_listen),
            self.http.tls()?,
            self.http.check([&self.http_listen]),
            async |process| self.start(process, dir).await,
        )
    }

    async fn start(&self, process: &mut Process, dir: &Path) -> Result<String> {
        let has_data = |id: &u16| LocalCluster::broker_dir(dir, (*id).into()).exists();
        if let Some(last) = (self.brokers + 1..).take_while(has_data).last() {
            return Err(invalid(format!(
                "{} holds the data of {last} brokers; give --brokers {last}",
                dir.display()
            )));
        }
        let access = Access { follows_own_flag: true, ..self.access.load()? };
        if self.access.auth {
            // Or any user of this machine could go round it, by the internal ports.
            Tls::ephemeral()?.use_between_services();
        }
        // Every port first, so that a refusal leaves no files behind.
        let mut listeners = try_join_all((0..self.brokers).map(|step| self.listeners.bind(step))).await?;
        let published = self.published_ports();
        if self.published {
            listeners
                .iter_mut()
                .flatten()
                .try_for_each(|listener| self.listeners.publish(listener, &published))?;
        }
        let clients = listeners.iter().map(|listeners| advertised(listeners)).collect::<Vec<_>>();
        if let Some(from) = &self.restore_from {
            let to = self.restore_to.as_deref().map(str::parse).transpose()?;
            let (id, data_dir) = LocalCluster::metadata_node(dir);
            let placed = restore::place(&from.parse()?, to.as_ref(), None, &data_dir, id).await?;
            note(format_args!(
                "Starting from {placed}. Retention and mirrors wait for `anabranch cluster finish-restore`."
            ));
        }
        // A visitor who comes before the cluster is up waits for it, as any client does.
        let provider = &self.access.tokens.provider;
        let single_sign_on =
            self.console_address.single_sign_on(provider, &self.console_client, self.http.has_tls())?;
        let loopback = if self.access.requires_certificates() {
            None
        } else {
            Some(console::add_loopback(&mut listeners).await?)
        };
        let registry = Pages::default();
        process.pages.set(match &loopback {
            Some(loopback) => console::in_process(&self.http, &self.access, single_sign_on, loopback)
                .nest_service(registry::DEV_PATH, registry.once_set()),
            None => anabranch_console::refusal(
                "This cluster admits only clients with certificates, so `dev` serves no console and no registry. Run \
                 `anabranch console` or `anabranch registry` with --tls-client-cert.\n",
            ),
        });

        let cluster = LocalCluster { dir, listeners, access, min_free_bytes: self.disk.min_free_bytes };
        let client = cluster.start(&mut process.services).await?;
        if let Some(loopback) = loopback {
            registry.set(registry::in_process(&client, loopback.client, &self.http));
        }
        self.create_topics(&client).await?;
        published.set_ready();
        console::warn_if_exposed(process, &self.http);

        let http = process.http_address.as_deref().unwrap_or_default();
        let ready = format!(
            "anabranch dev is ready: clients={} http={http} data={}",
            clients.join(","),
            dir.display()
        );
        Ok(if std::io::stdout().is_terminal() {
            let scheme = if self.http.has_tls() { "https" } else { "http" };
            format!(
                "{ready}\n\nThe console is at {scheme}://{http}, and the schema registry at {scheme}://{http}/registry\n{}",
                self.suggestion(&clients[0])
            )
        } else {
            ready
        })
    }

    fn published_ports(&self) -> Published {
        let is_expected_host = self.http.check([]);
        let authenticates = self.access.auth;
        Published::new(move |address| {
            if authenticates {
                return Err("with --auth only --advertise says where clients send their passwords".to_owned());
            }
            parse_advertised(address).map_err(|error| error.message().to_owned())?;
            let unknown = "use localhost or an IP address, or start the server with --allowed-host NAME";
            if is_expected_host(address) { Ok(()) } else { Err(unknown.to_owned()) }
        })
    }

    async fn create_topics(&self, client: &Client) -> Result<()> {
        for (name, partitions) in &self.topics {
            match client.create_topic(NewTopic::new(name).partitions(*partitions)).await {
                Err(error) if error.code() == ErrorCode::TopicExists => {
                    let found = client.describe_topic(name).await?.partitions.len();
                    if found != *partitions as usize {
                        tracing::warn!("topic {name} exists with {found} partitions, and is left as it is");
                    }
                }
                created => drop(created.map_err(|error| error.context(format_args!("--topic {name}")))?),
            }
        }
        Ok(())
    }

    fn suggestion(&self, clients: &str) -> String {
        let program = std::env::args_os()
            .next()
            .map_or_else(|| "anabranch".into(), |name| name.to_string_lossy().into_owned());
        let topic = self.topics.first().map_or("greetings", |(name, _)| name);
        let server = if clients == "localhost:9092" {
            String::new()
        } else {
            format!(" --bootstrap-server {clients}")
        } + &self.access.client_flags();
        format!(
            "\nIn another terminal, try:\n  echo hello | {program} produce --topic {topic}{server}\n  \
             {program} consume --topic {topic} --from-beginning{server}\n"
        )
    }
}
