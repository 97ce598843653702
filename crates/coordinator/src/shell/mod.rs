//! The async side: which shards are ours, a task for each, and the gRPC services in front of them.

mod driver;
mod inspect;
mod kafka_rpc;
mod lanes;
mod log;
mod metrics;
mod rpc;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::coordinator_service_server::CoordinatorServiceServer;
use anabranch_api::internal::kafka_group_service_server::KafkaGroupServiceServer;
use anabranch_api::v1::group_service_server::GroupServiceServer;
use anabranch_api::{Error, ErrorCode, NodeId, Result, TopicId, sized};
use anabranch_service::{Image, Membership, Peers, names};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;
use tonic::service::Routes;

use self::driver::ShardHandle;
use self::log::ShardLog;
use crate::model::Settings;

/// A broker may hear that a shard is ours a moment before we do.
const IMAGE_PATIENCE: Duration = Duration::from_millis(250);

/// An image, and the shards that it gives this coordinator.
#[derive(Debug, Default)]
struct View {
    image: Arc<Image>,
    shards: BTreeMap<i32, ShardHandle>,
}

/// What the gRPC services share.
#[derive(Clone, Debug)]
struct Coordinator {
    id: NodeId,
    views: watch::Receiver<View>,
    peers: Peers,
}

impl Coordinator {
    fn image(&self) -> Arc<Image> {
        self.views.borrow().image.clone()
    }

    async fn shard(&self, index: impl Fn(&Image) -> Result<i32>) -> Result<ShardHandle> {
        let find = |view: &View| {
            let index = index(&view.image)?;
            let not_ours = || unavailable(format!("coordinator {} does not serve shard {index}", self.id));
            view.shards.get(&index).cloned().ok_or_else(not_ours)
        };
        let mut views = self.views.clone();
        let _ = timeout(IMAGE_PATIENCE, views.wait_for(|view| find(view).is_ok())).await;
        find(&views.borrow())
    }

    async fn shard_of(&self, group: &str) -> Result<ShardHandle> {
        names::check_group(group)?;
        self.shard(|image| Ok(image.shard_of_group(group)?.1)).await
    }
}

/// Starts and stops shards as the metadata gives and takes them. Dropping it stops them all.
#[derive(Debug)]
pub(crate) struct Supervisor {
    coordinator: Coordinator,
    settings: Settings,
    views: watch::Sender<View>,
    /// Shards get their images from here, so that none acts on an image in which it is no longer ours.
    images: watch::Sender<Arc<Image>>,
    tasks: JoinSet<Result<()>>,
    /// By topic, partition and epoch.
    started: BTreeMap<(TopicId, i32, i32), (ShardHandle, AbortHandle)>,
}

impl Supervisor {
    pub(crate) fn new(id: NodeId, settings: Settings) -> Self {
        let (views, receiver) = watch::channel(View::default());
        let coordinator = Coordinator { id, views: receiver, peers: Peers::default() };
        Self {
            coordinator,
            settings,
            views,
            images: watch::Sender::default(),
            tasks: JoinSet::new(),
            started: BTreeMap::new(),
        }
    }

    pub(crate) fn routes(&self) -> Routes {
        Routes::new(sized!(GroupServiceServer::new(self.coordinator.clone())))
            .add_service(sized!(CoordinatorServiceServer::new(self.coordinator.clone())))
            .add_service(sized!(KafkaGroupServiceServer::new(self.coordinator.clone())))
    }

    /// Runs until the metadata follower stops, or a shard holds records that this build cannot read.
    pub(crate) async fn follow(mut self, membership: Membership) -> Result<()> {
        let lag = Arc::new(self.coordinator.clone());
        anabranch_service::metrics::include(&lag);
        let mut images = membership.images();
        images.mark_changed();
        loop {
            tokio::select! {
                changed = images.changed() => {
                    if changed.is_err() {
                        return Ok(());
                    }
                    let image = images.borrow_and_update().clone();
                    self.act_on(image.clone(), membership.is_live_in(&image));
                    membership.report_applied(image.version);
                }
                Some(ended) = self.tasks.join_next() => match ended {
                    Ok(outcome) => outcome?,
                    Err(error) if error.is_cancelled() => {}
                    Err(panic) => return Err(Error::new(ErrorCode::Internal, panic.to_string())),
                },
            }
        }
    }

    fn act_on(&mut self, image: Arc<Image>, is_live: bool) {
        let offsets_topic = image.topic_ids.get(names::OFFSETS_TOPIC).filter(|_| is_live);
        let ours = image.shards.iter().filter(|((topic, _), shard)| {
            Some(topic) == offsets_topic && shard.coordinator == Some(self.coordinator.id)
        });
        let ours: Vec<_> = ours.map(|(&(topic, index), shard)| (topic, index, shard.epoch)).collect();
        self.started.extract_if(.., |key, _| !ours.contains(key)).for_each(|(_, (_, task))| task.abort());
        self.images.send_replace(image.clone());
        for key @ (topic, index, epoch) in ours {
            self.started.entry(key).or_insert_with(|| {
                let log = ShardLog::new(
                    topic,
                    index,
                    epoch,
                    self.images.subscribe(),
                    self.coordinator.peers.clone(),
                );
                let (handle, task) = driver::start(log, self.settings);
                (handle, self.tasks.spawn(task))
            });
        }
        let shards =
            self.started.iter().map(|(&(_, index, _), (handle, _))| (index, handle.clone())).collect();
        self.views.send_replace(View { image, shards });
    }
}

fn unavailable(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::CoordinatorNotAvailable, message)
}
