//! Runs a shard's errands, and reports each outcome back to it.

use std::sync::Arc;
use std::time::Duration;

use anabranch_api::Result;
use anabranch_api::internal::ShowLanesRequest;
use anabranch_cluster::Image;
use anabranch_server::{MetadataClient, Peers};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::driver::{Call, Command, Queue};
use super::groups::Groups;
use super::inspect::Brokers;
use super::log::ShardLog;
use crate::shard::{Errand, Shard, Show};

const METADATA_TIMEOUT: Duration = Duration::from_secs(8);

/// Dropping it ends the errands, whose shard is gone.
#[derive(Debug)]
pub(super) struct Errands {
    services: Services,
    queue: Queue<Groups>,
    running: JoinSet<()>,
}

#[derive(Clone, Debug)]
struct Services {
    images: watch::Receiver<Arc<Image>>,
    peers: Peers,
    metadata: MetadataClient,
    shard_epoch: i32,
}

impl Errands {
    pub(super) fn new(log: &ShardLog, queue: &Queue<Groups>) -> Self {
        let services = Services {
            images: log.images.clone(),
            peers: log.peers.clone(),
            metadata: log.metadata.clone(),
            shard_epoch: log.epoch,
        };
        Self { services, queue: queue.clone(), running: JoinSet::new() }
    }

    pub(super) fn start(&mut self, errands: Vec<Errand>) {
        while let Some(ended) = self.running.try_join_next() {
            ended.expect("an errand does not panic");
        }
        for errand in errands {
            let services = self.services.clone();
            let queue = self.queue.clone();
            self.running.spawn(async move {
                let _ = queue.send(Command::Call(services.run(errand).await)).await;
            });
        }
    }
}

impl Services {
    async fn run(&self, errand: Errand) -> Call<Shard> {
        let brokers = Brokers { image: self.images.borrow().clone(), peers: self.peers.clone() };
        match errand {
            Errand::Show(show) => {
                let outcome = self.show(&show, &brokers).await;
                Box::new(move |shard, now| {
                    shard.shown(&show, outcome, now);
                    Box::new(|| ())
                })
            }
            Errand::Survey(survey) => {
                let answers = brokers.inspect_all(survey.inspections()).await;
                Box::new(move |shard, now| {
                    shard.surveyed(survey, answers, now);
                    Box::new(|| ())
                })
            }
        }
    }

    async fn show(&self, show: &Show, brokers: &Brokers) -> Result<()> {
        if let Some(check) = &show.rule_check {
            brokers.check_rule(check).await?;
        }
        let request = &ShowLanesRequest {
            lanes: Some(show.lanes.clone()),
            partitions: show.partitions,
            shard_epoch: self.shard_epoch,
        };
        let shown = self
            .metadata
            .call_once(METADATA_TIMEOUT, |mut stub| async move { stub.show_lanes(request.clone()).await });
        shown.await.map(drop).map_err(|error| error.context("the brokers cannot be told of its lanes"))
    }
}
