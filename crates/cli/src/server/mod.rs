//! The commands that run servers: the three services, the console, the schema registry, and `dev`, which runs them all.

mod addresses;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod allocator;
mod console;
mod dev;
mod http_port;
mod logging;
mod oidc;
mod probe;
mod process;
mod rack;
mod registry;
mod rollout;
mod security;
mod services;
pub(crate) mod variables;

use anabranch_api::{Error, ErrorCode, Result};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Run a whole cluster in this one process
    Dev(dev::Dev),
    /// Run a node of the metadata service, which knows the topics and who leads them
    Metadata(services::Metadata),
    /// Run a broker, which stores records and serves clients
    Broker(services::Broker),
    /// Run a coordinator, which manages groups and transactions
    Coordinator(services::Coordinator),
    /// Serve the web console for a cluster
    Console(console::Console),
    /// Serve a schema registry for a cluster, with Confluent's REST API
    Registry(registry::Registry),
    /// In Kubernetes, replace outdated metadata nodes and brokers, one at a time and only while the cluster is healthy
    Rollout(rollout::Rollout),
    /// Ask a server whether it is ready, as a container's health check does
    Probe(probe::Probe),
}

impl Command {
    /// Runs until SIGINT or SIGTERM.
    pub(crate) fn run(self) -> Result<()> {
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        allocator::tune();
        let outcome = match self {
            Self::Dev(dev) => dev.run(),
            Self::Metadata(metadata) => metadata.run(),
            Self::Broker(broker) => broker.run(),
            Self::Coordinator(coordinator) => coordinator.run(),
            Self::Console(console) => console.run(),
            Self::Registry(registry) => registry.run(),
            Self::Rollout(rollout) => rollout.run(),
            Self::Probe(probe) => probe.run(),
        };
        outcome.inspect_err(logging::exit_if_json)
    }
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::InvalidRequest, message)
}
