//! The flags that every client command has, and the connection that they describe.

use std::path::PathBuf;
use std::time::Duration;

use anabranch_client::{Client, ClientBuilder};

use super::credentials::Credentials;
use super::failure::Result;
use super::oidc::{OidcClient, OidcProvider};
use super::output::{Format, flag};
use super::properties::{Pair, Properties, pair};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Connection and output")]
pub(crate) struct Common {
    /// Brokers to make first contact with [default: localhost:9092]
    #[arg(long, global = true, env = "ANABRANCH_BOOTSTRAP_SERVER", value_name = "HOST:PORT,...")]
    bootstrap_server: Vec<String>,
    /// How long one request may take, retries included [default: 10000]
    #[arg(long, global = true, value_name = "MS", value_parser = clap::value_parser!(u64).range(1..))]
    request_timeout_ms: Option<u64>,
    /// A properties file of client settings
    #[arg(long, global = true, env = "ANABRANCH_COMMAND_CONFIG", value_name = "FILE")]
    command_config: Option<PathBuf>,
    /// A client setting, such as client.id; may repeat
    #[arg(long, global = true, value_name = "NAME=VALUE", value_parser = pair)]
    command_property: Vec<Pair>,
    #[command(flatten)]
    credentials: Credentials,
    /// The form of what goes to standard output
    #[arg(long, global = true, value_enum, default_value = "text")]
    pub(super) output: Format,
}

impl Common {
    /// The client settings, for the command to take its own from before it connects.
    pub(super) fn properties(&self) -> Result<Properties> {
        Properties::load(self.command_config.as_deref(), &self.command_property)
    }

    /// The start of a command line that runs `subcommand` on the same cluster.
    pub(super) fn command_line(&self, subcommand: &str) -> String {
        let servers = self.bootstrap_server.iter().map(|servers| flag("bootstrap-server", servers));
        let config = self.command_config.iter().map(|path| flag("command-config", &path.to_string_lossy()));
        servers.chain(config).fold(format!("anabranch {subcommand}"), |line, flag| line + " " + &flag)
            + &self.credentials.flags()
    }

    pub(super) async fn connect_admin(&self) -> Result<Client> {
        self.connect(self.properties()?, "anabranch-cli").await
    }

    /// As [`connect_admin`](Self::connect_admin), waiting this long for a broker to come up.
    pub(super) async fn connect_within(&self, time_limit: Duration) -> Result<Client> {
        Ok(self.builder(self.properties()?, "anabranch-cli")?.connect_timeout(time_limit).connect().await?)
    }

    /// As [`connect_admin`](Self::connect_admin), with another default for `--request-timeout-ms`.
    pub(super) async fn connect_for_slow_calls(&self, timeout: Duration) -> Result<Client> {
        let builder = self.builder(self.properties()?, "anabranch-cli")?;
        let timeout = self.request_timeout_ms.map_or(timeout, Duration::from_millis);
        Ok(builder.request_timeout(timeout).connect().await?)
    }

    /// Passes over any of `properties` that is not about the connection.
    pub(super) async fn connect(&self, properties: Properties, client_id: &str) -> Result<Client> {
        Ok(self.builder(properties, client_id)?.connect().await?)
    }

    /// The provider, and this program as its client.
    pub(crate) fn oidc(&self) -> (&OidcProvider, &OidcClient) {
        (&self.credentials.provider, &self.credentials.oidc_client)
    }

    /// A client that has made no contact yet, for a server whose visitors give their own passwords.
    pub(crate) fn for_visitors(mut self, client_id: &str) -> Result<Client> {
        self.credentials.drop_user()?;
        Ok(self.builder(self.properties()?, client_id)?.build_unconnected()?)
    }

    /// Two clients that have made no contact yet: one with a server's own login, and one for its callers' logins.
    pub(crate) fn for_service(mut self, client_id: &str) -> Result<(Client, Client)> {
        let own = self.builder(self.properties()?, client_id)?.build_unconnected()?;
        self.credentials.forget_user();
        Ok((own, self.for_visitors(client_id)?))
    }

    fn builder(&self, mut properties: Properties, client_id: &str) -> Result<ClientBuilder> {
        let servers = properties.bootstrap_servers()?;
        let client_id = properties.word("client.id")?.unwrap_or_else(|| client_id.to_owned());
        let timeout = properties.millis("request.timeout.ms")?;

        let servers = match self.bootstrap_server.as_slice() {
            [] => servers.unwrap_or_else(|| "localhost:9092".to_owned()),
            given => given.join(","),
        };
        let builder = Client::builder(servers).client_id(client_id).relay_when_unreachable(true);
        let builder = self.credentials.apply(&mut properties, builder)?;
        properties.pass_over_rest();
        Ok(match self.request_timeout_ms.map(Duration::from_millis).or(timeout) {
            Some(timeout) => builder.request_timeout(timeout).connect_timeout(timeout),
            None => builder.request_timeout(REQUEST_TIMEOUT),
        })
    }
}
