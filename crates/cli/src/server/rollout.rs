//! `anabranch rollout`, which runs in a pod beside a cluster.

use std::sync::Arc;

use anabranch_api::Result;
use anabranch_kubernetes::Rollouts;
use anabranch_server::Running;
use tracing::level_filters::LevelFilter;

use super::addresses::parse_address;
use super::process::{Logging, serve};
use super::security::InternalTls;

#[derive(Debug, clap::Args)]
pub(crate) struct Rollout {
    /// The brokers' internal addresses, or a name that leads to any of them. They say whether the cluster is healthy
    #[arg(long, env = "ANABRANCH_INTERNAL_BROKERS", value_name = "HOST:PORT,...", value_delimiter = ',')]
    #[arg(required = true, value_parser = parse_address)]
    internal_brokers: Vec<String>,

    #[command(flatten)]
    logging: Logging,

    #[command(flatten)]
    tls: InternalTls,
}

impl Rollout {
    pub(super) fn run(self) -> Result<()> {
        self.logging.start(LevelFilter::INFO);
        serve(None, None, Arc::new(|_| false), async |process| {
            self.tls.start(None)?;
            let rollouts = Rollouts::in_pod(self.internal_brokers.join(",")).await?;
            let start = async |shutdown| {
                let mut running = Running::new(shutdown);
                running.spawn_until_shutdown(rollouts.run());
                Ok(running)
            };
            process.services.start(start).await?;
            Ok("anabranch rollout is ready".to_owned())
        })
    }
}
