//! The commands that run servers: the three services, and `dev`, which runs them all.

mod addresses;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod allocator;
mod dev;
mod process;
mod services;

use anabranch_api::{Error, ErrorCode, Result};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Run a whole cluster in this one process
    Dev(dev::Dev),
    /// Run a node of the metadata service, which knows the topics and who leads them
    Metadata(services::Metadata),
    /// Run a broker, which stores records and serves clients
    Broker(services::Broker),
    /// Run a coordinator, which manages consumer groups
    Coordinator(services::Coordinator),
}

impl Command {
    /// Runs until SIGINT or SIGTERM.
    pub(crate) fn run(self) -> Result<()> {
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        allocator::tune();
        match self {
            Self::Dev(dev) => dev.run(),
            Self::Metadata(metadata) => metadata.run(),
            Self::Broker(broker) => broker.run(),
            Self::Coordinator(coordinator) => coordinator.run(),
        }
    }
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::InvalidRequest, message)
}
