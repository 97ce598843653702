//! Share groups on a partition's leader: the shell around each `SharePartition`.
//!
//! A share-partition is loaded from its group's coordinator at the first fetch. Its `leader` then has three tasks:
//! `scanner` reads ahead and keeps the time, `writer` stores its changes, and `dead_letters` writes those.
//! `fetch` serves one request over many of them, and answers only with what has been stored.

mod dead_letters;
mod fetch;
mod leader;
mod scanner;
mod writer;

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use anabranch_api::internal::{LoadShareStateRequest, LoadShareStateResponse, WriteShareStateRequest};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::PartitionId;
use anabranch_cluster::config::DeadLetterConfig;
use anabranch_cluster::names::OFFSETS_TOPIC;
use anabranch_share::Departure;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

pub use self::dead_letters::{DeadLetter, RecordCopy};
pub use self::fetch::{Delivery, ShareFetchParams, ShareOutcome, ShareRecords, ShareRequest};
use self::leader::ShareLeader;
pub use crate::read::{Picked, Progress, ShareSource};
use crate::{Broker, errors};

/// How many share-partitions a broker has loaded at most.
const MAX_SHARE_PARTITIONS: usize = 20_000;
/// A load that fails says so only after this long, since clients ask again at once.
const FAILED_LOAD_PAUSE: Duration = Duration::from_millis(100);

/// What share-partitions need from outside the broker. Every call must end in time.
pub trait ShareHost: Send + Sync + 'static {
    fn load_state(
        &self,
        request: LoadShareStateRequest,
    ) -> impl Future<Output = Result<LoadShareStateResponse>> + Send;

    fn write_state(&self, request: WriteShareStateRequest) -> impl Future<Output = Result<()>> + Send;

    /// Writes the first few, at least one, and returns how many once they are durable. After an error they may be.
    fn write_dead_letters(
        &self,
        group: &str,
        origin: PartitionId,
        config: &DeadLetterConfig,
        letters: Vec<DeadLetter>,
    ) -> impl Future<Output = Result<usize>> + Send;
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ShareMember {
    pub group: Arc<str>,
    pub id: Arc<str>,
}

/// A share-partition, once it has loaded or failed to.
type Loading = watch::Receiver<Option<Result<Arc<ShareLeader>>>>;

/// The share-partitions of one broker.
#[derive(Debug)]
pub struct SharePartitions {
    broker: Broker,
    shutdown: CancellationToken,
    by_group: Mutex<Loaded>,
    /// How many records wait in all of them.
    waiting: Arc<AtomicUsize>,
}

#[derive(Debug, Default)]
struct Loaded {
    groups: BTreeMap<Arc<str>, BTreeMap<PartitionId, Loading>>,
    count: usize,
}

impl SharePartitions {
    pub fn new(broker: Broker, shutdown: CancellationToken) -> Arc<Self> {
        Arc::new(Self { broker, shutdown, by_group: Mutex::default(), waiting: Arc::default() })
    }

    /// Releases the records that a member holds on this broker, and waits for that to be stored.
    pub async fn release_all(&self, member: &ShareMember, departure: Departure) {
        let leaders: Vec<_> = {
            let loaded = self.by_group.lock();
            let of_group = loaded.groups.get(&member.group).into_iter().flat_map(BTreeMap::values);
            of_group.filter_map(|loading| loading.borrow().clone()?.ok()).collect()
        };
        let released = leaders.iter().map(|leader| leader.release_all(&member.id, departure));
        futures_util::future::join_all(released).await;
    }

    /// Starts to load a share-partition, unless that has begun.
    fn load(
        self: &Arc<Self>,
        host: &Arc<impl ShareHost>,
        group: &Arc<str>,
        id: PartitionId,
    ) -> Result<Loading> {
        let mut loaded = self.by_group.lock();
        let known = loaded.groups.get(group).and_then(|partitions| partitions.get(&id));
        let has_ended =
            |loading: &Loading| matches!(&*loading.borrow(), Some(Ok(leader)) if leader.has_ended());
        if let Some(loading) = known.filter(|loading| !has_ended(loading)) {
            return Ok(loading.clone());
        }
        if loaded.count >= MAX_SHARE_PARTITIONS {
            let message = format!(
                "broker {} serves {MAX_SHARE_PARTITIONS} partitions to share groups, and may serve no more",
                self.broker.id()
            );
            return Err(Error::new(ErrorCode::Unavailable, message));
        }
        let (outcome, loading) = watch::channel(None);
        loaded.count += 1;
        loaded.groups.entry(group.clone()).or_default().insert(id, loading.clone());
        let task = self.clone().run(host.clone(), group.clone(), id, outcome);
        tokio::spawn(self.shutdown.clone().run_until_cancelled_owned(task));
        Ok(loading)
    }

    async fn run(
        self: Arc<Self>,
        host: Arc<impl ShareHost>,
        group: Arc<str>,
        id: PartitionId,
        outcome: watch::Sender<Option<Result<Arc<ShareLeader>>>>,
    ) {
        match self.load_leader(&*host, group.clone(), id).await {
            Ok(leader) => {
                outcome.send_replace(Some(Ok(leader.clone())));
                let error = tokio::select! {
                    error = scanner::run(&leader) => error,
                    error = writer::run(&leader, &*host) => error,
                    error = dead_letters::run(&leader, &*host) => error,
                };
                tracing::debug!("group {group:?} is no longer served {id:?}: {error}");
                leader.end(error);
            }
            Err(error) => {
                sleep(FAILED_LOAD_PAUSE).await;
                outcome.send_replace(Some(Err(error)));
            }
        }
        let mut loaded = self.by_group.lock();
        loaded.count -= 1;
        let Some(partitions) = loaded.groups.get_mut(&group) else { return };
        if partitions.get(&id).is_some_and(|loading| loading.same_channel(&outcome.subscribe())) {
            partitions.remove(&id);
        }
        if partitions.is_empty() {
            loaded.groups.remove(&group);
        }
    }

    async fn load_leader(
        &self,
        host: &impl ShareHost,
        group: Arc<str>,
        id: PartitionId,
    ) -> Result<Arc<ShareLeader>> {
        let replicas = self.broker.replicas().clone();
        let image = self.broker.image();
        if let Some(topic) = image.topics.get(&id.topic) {
            image.refuse_lanes(topic, "subscribe the share group to")?;
            if topic.name == OFFSETS_TOPIC {
                let message = format!(
                    "a share group may not read {OFFSETS_TOPIC}, to which each of its fetches writes"
                );
                return Err(Error::new(ErrorCode::NotAllowed, message));
            }
        }
        let config = image.share_config(&group);
        let source = ShareSource::open(&replicas, id, &config)?;
        let writer_id = RandomState::new().hash_one(id).max(1);
        let request = LoadShareStateRequest {
            group: group.to_string(),
            partition: Some(id.into()),
            leader_epoch: source.leader_epoch().0,
            writer_id,
        };
        let stored = host.load_state(request).await?;
        let resuming = source.clone();
        let machine = errors::blocking(move || resuming.resume(&replicas, config, stored)).await??;
        let identity = leader::Identity { group, partition: id, writer_id };
        Ok(Arc::new(ShareLeader::new(identity, self.broker.clone(), source, machine, self.waiting.clone())))
    }
}
