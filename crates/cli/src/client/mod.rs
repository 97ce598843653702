//! The commands that use a cluster, with the flags and columns of Kafka's tools.

mod acls;
mod audit;
mod cluster;
mod configs;
mod connection;
mod consume;
mod credentials;
mod failure;
mod groups;
mod mirror;
mod oidc;
mod output;
mod pattern;
mod produce;
mod properties;
mod quotas;
mod redrive;
mod registry_flags;
mod schemas;
mod secret;
mod signals;
mod text_file;
mod tls_files;
mod topic_storage;
mod topics;
mod transactions;
pub(crate) mod usage;
mod users;
mod waiting;

pub(crate) use connection::Common;
use failure::Context;
pub(crate) use failure::{Failure, Result};
pub(crate) use oidc::{OidcClient, OidcProvider, parse_provider_url};
pub(crate) use output::{note, print};
pub(crate) use registry_flags::RegistryFlags;
pub(crate) use tls_files::store_passwords_in;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Create, list, describe, grow and delete topics
    Topics(topics::Topics),
    /// Write each line of standard input to a topic
    Produce(produce::Produce),
    /// Print a topic's records
    Consume(consume::Consume),
    /// Send dead letters back to the partitions that they came from
    Redrive(redrive::Redrive),
    /// List, describe, rewind and delete consumer groups and share groups
    Groups(groups::Groups),
    /// List, show, register, check and delete schemas, or import another registry's
    Schemas(schemas::Schemas),
    /// List, describe and abort transactions
    Transactions(transactions::Transactions),
    /// Show and change the configs of topics, groups, brokers and the cluster, and the quotas of users and clients
    Configs(configs::Configs),
    /// Create, list and delete users, and change their passwords
    Users(users::Users),
    /// Add, list and remove the ACLs that say who may do what
    Acls(acls::Acls),
    /// Search the trail of administrative changes, failed logins and denials
    Audit(audit::Audit),
    /// Copy topics and groups from Kafka or another Anabranch, with the same offsets, and then take over
    Mirror(mirror::Mirror),
    /// Show the cluster's nodes and health; move replicas, replace nodes, back up and restore
    Cluster(cluster::Cluster),
}

impl Command {
    pub(crate) fn run(self) -> Result<()> {
        tracing_subscriber::fmt()
            .with_max_level(tracing::Level::WARN)
            .with_writer(std::io::stderr)
            .with_target(false)
            .with_ansi(false)
            .without_time()
            .log_internal_errors(false)
            .init();
        // The command runs on this thread and the SDKs' tasks on the workers, so a write that blocks on a slow
        // reader holds up no heartbeat.
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(2).enable_all().build().context("cannot start")?;
        let outcome = runtime.block_on(async {
            match self {
                Self::Topics(command) => command.run().await,
                Self::Produce(command) => command.run().await,
                Self::Consume(command) => command.run().await,
                Self::Redrive(command) => command.run().await,
                Self::Groups(command) => command.run().await,
                Self::Schemas(command) => command.run().await,
                Self::Transactions(command) => command.run().await,
                Self::Configs(command) => command.run().await,
                Self::Users(command) => command.run().await,
                Self::Acls(command) => command.run().await,
                Self::Audit(command) => command.run().await,
                Self::Mirror(command) => command.run().await,
                Self::Cluster(command) => command.run().await,
            }
        });
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        outcome
    }
}
