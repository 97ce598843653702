//! The async side: which shards are ours, a task for each, and the gRPC services in front of them.

mod driver;
mod errands;
mod groups;
mod inspect;
mod kafka_rpc;
mod lag;
mod lag_sampler;
mod log;
mod markers;
mod metrics;
mod metrics_guard;
mod mirrors;
mod rpc;
mod share_rpc;
mod stream;
#[cfg(test)]
mod tests;
mod transactions;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::coordinator_service_server::CoordinatorServiceServer;
use anabranch_api::internal::kafka_group_service_server::KafkaGroupServiceServer;
use anabranch_api::internal::share_group_service_server::ShareGroupServiceServer;
use anabranch_api::internal::share_state_service_server::ShareStateServiceServer;
use anabranch_api::internal::transaction_coordinator_service_server::TransactionCoordinatorServiceServer;
use anabranch_api::v1::group_service_server::GroupServiceServer;
use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_cluster::{Image, PartitionId, names};
use anabranch_server::clock::Clock;
use anabranch_server::{Membership, MetadataClient, Peers};
use anabranch_transport::sized;
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;
use tonic::service::Routes;

use self::driver::{Handle, Host};
use self::groups::{Groups, ShardHandle};
use self::inspect::Brokers;
use self::lag_sampler::LagSampler;
use self::log::ShardLog;
pub(crate) use self::metrics_guard::guard_metrics;
use self::transactions::TransactionHost;
use crate::model::Settings;

/// A broker may hear that a shard is ours a moment before we do.
const IMAGE_TIMEOUT: Duration = Duration::from_millis(250);

/// An image, and the shards that it gives this coordinator.
#[derive(Debug, Default)]
struct View {
    image: Arc<Image>,
    /// Those of groups.
    shards: Shards<Groups>,
    transactions: Shards<TransactionHost>,
}

type Shards<H> = BTreeMap<i32, Handle<H>>;

/// The running shards of one internal topic, by partition and epoch.
#[derive(Debug)]
struct Started<H: Host>(BTreeMap<(PartitionId, i32), (Handle<H>, AbortHandle)>);

impl<H: Host> Started<H> {
    /// Stops the shards that are no longer this coordinator's, and returns all that are, each with its epoch.
    fn keep_ours(&mut self, image: &Image, id: NodeId, is_live: bool) -> Vec<(PartitionId, i32)> {
        let topic = image.topic_ids.get(H::TOPIC).filter(|_| is_live);
        let ours = image
            .shards
            .iter()
            .filter(|(partition, shard)| Some(&partition.topic) == topic && shard.coordinator == Some(id));
        let ours: Vec<_> = ours.map(|(&partition, shard)| (partition, shard.epoch)).collect();
        self.0.extract_if(.., |key, _| !ours.contains(key)).for_each(|(_, (_, task))| task.abort());
        ours
    }

    fn start(&mut self, ours: Vec<(PartitionId, i32)>, launcher: &mut Launcher) -> Shards<H> {
        for key @ (PartitionId { topic, index }, epoch) in ours {
            self.0.entry(key).or_insert_with(|| {
                let log = ShardLog::new(
                    (topic, H::TOPIC),
                    index,
                    epoch,
                    launcher.images.subscribe(),
                    launcher.peers.clone(),
                    launcher.metadata.clone(),
                    launcher.clock.clone(),
                );
                let (handle, task) = driver::start(log, launcher.settings);
                (handle, launcher.tasks.spawn(task))
            });
        }
        self.0.iter().map(|((partition, _), (handle, _))| (partition.index, handle.clone())).collect()
    }
}

/// What a new shard is given.
#[derive(Debug)]
struct Launcher {
    settings: Settings,
    peers: Peers,
    metadata: MetadataClient,
    clock: Arc<Clock>,
    /// Shards get their images from here, so that none acts on an image in which it is no longer ours.
    images: watch::Sender<Arc<Image>>,
    tasks: JoinSet<Result<()>>,
}

/// What the gRPC services share.
#[derive(Clone, Debug)]
struct Coordinator {
    id: NodeId,
    views: watch::Receiver<View>,
    peers: Peers,
    lag_sampler: Arc<LagSampler>,
}

impl Coordinator {
    fn image(&self) -> Arc<Image> {
        self.views.borrow().image.clone()
    }

    fn brokers(&self) -> Brokers {
        Brokers { image: self.image(), peers: self.peers.clone() }
    }

    fn group_shards(&self) -> Vec<ShardHandle> {
        self.views.borrow().shards.values().cloned().collect()
    }

    async fn shard(&self, index: impl Fn(&Image) -> Result<i32>) -> Result<ShardHandle> {
        self.find(|view| &view.shards, index).await
    }

    async fn find<H: Host>(
        &self,
        shards: fn(&View) -> &Shards<H>,
        index: impl Fn(&Image) -> Result<i32>,
    ) -> Result<Handle<H>> {
        let find = |view: &View| {
            let index = index(&view.image)?;
            let not_ours = || unavailable(format!("coordinator {} does not serve shard {index}", self.id));
            shards(view).get(&index).cloned().ok_or_else(not_ours)
        };
        let mut views = self.views.clone();
        let _ = timeout(IMAGE_TIMEOUT, views.wait_for(|view| find(view).is_ok())).await;
        find(&views.borrow())
    }

    async fn shard_of(&self, group: &str) -> Result<ShardHandle> {
        names::check_group(group)?;
        self.shard_of_any(group).await
    }

    /// For the calls that Kafka also takes with the empty group id.
    async fn shard_of_any(&self, group: &str) -> Result<ShardHandle> {
        self.shard(|image| Ok(image.shard_of_group(group)?.index)).await
    }
}

/// Starts and stops shards as the metadata gives and takes them. Dropping it stops them all.
#[derive(Debug)]
pub(crate) struct Supervisor {
    coordinator: Coordinator,
    views: watch::Sender<View>,
    launcher: Launcher,
    groups: Started<Groups>,
    transactions: Started<TransactionHost>,
}

impl Supervisor {
    pub(crate) fn new(id: NodeId, settings: Settings, clock: Arc<Clock>, metadata: MetadataClient) -> Self {
        let (views, receiver) = watch::channel(View::default());
        let lag_sampler = Arc::new(LagSampler::new());
        let coordinator = Coordinator { id, views: receiver, peers: Peers::default(), lag_sampler };
        let peers = coordinator.peers.clone();
        let images = watch::Sender::default();
        let launcher = Launcher { settings, peers, metadata, clock, images, tasks: JoinSet::new() };
        Self {
            coordinator,
            views,
            launcher,
            groups: Started(BTreeMap::new()),
            transactions: Started(BTreeMap::new()),
        }
    }

    pub(crate) fn routes(&self) -> Routes {
        Routes::new(sized!(GroupServiceServer::new(self.coordinator.clone())))
            .add_service(sized!(CoordinatorServiceServer::new(self.coordinator.clone())))
            .add_service(sized!(KafkaGroupServiceServer::new(self.coordinator.clone())))
            .add_service(sized!(ShareGroupServiceServer::new(self.coordinator.clone())))
            .add_service(sized!(ShareStateServiceServer::new(self.coordinator.clone())))
            .add_service(sized!(TransactionCoordinatorServiceServer::new(self.coordinator.clone())))
    }

    /// Runs until the metadata follower stops, or a shard holds records that this build cannot read.
    pub(crate) async fn follow(mut self, membership: Membership) -> Result<()> {
        let lag = Arc::new(self.coordinator.clone());
        anabranch_server::metrics::include(&lag);
        let mut images = membership.images();
        images.mark_changed();
        let mut sampling = std::pin::pin!(lag.lag_sampler.run(&lag));
        loop {
            tokio::select! {
                never = &mut sampling => match never {},
                changed = images.changed() => {
                    if changed.is_err() {
                        return Ok(());
                    }
                    let image = images.borrow_and_update().clone();
                    self.act_on(image.clone(), membership.is_live_in(&image));
                    membership.report_applied(image.version);
                }
                Some(ended) = self.launcher.tasks.join_next() => match ended {
                    Ok(outcome) => outcome?,
                    Err(error) if error.is_cancelled() => {}
                    Err(panic) => return Err(Error::new(ErrorCode::Internal, panic.to_string())),
                },
            }
        }
    }

    fn act_on(&mut self, image: Arc<Image>, is_live: bool) {
        let groups = self.groups.keep_ours(&image, self.coordinator.id, is_live);
        let transactions = self.transactions.keep_ours(&image, self.coordinator.id, is_live);
        self.launcher.images.send_replace(image.clone());
        let shards = self.groups.start(groups, &mut self.launcher);
        let transactions = self.transactions.start(transactions, &mut self.launcher);
        self.views.send_replace(View { image, shards, transactions });
    }
}

fn unavailable(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::CoordinatorNotAvailable, message)
}
