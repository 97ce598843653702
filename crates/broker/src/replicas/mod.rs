//! All of a broker's partitions, with no thread, socket or clock of their own. The broker's shell drives them, and so
//! does the simulator.

mod confirmations;
mod loads;
mod maintenance;
mod proposals;
mod roles;
mod session;
mod set_aside;
mod syncing;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod writing;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, AtomicU64};
use std::time::Duration;

use anabranch_api::{AUDIT_TOPIC, Error, ErrorCode, NodeId, Result, SCHEMAS_TOPIC};
use anabranch_cluster::{Image, PartitionId};
use anabranch_log::Store;
use anabranch_server::Reserve;
use anabranch_server::clock::Clock;
use parking_lot::{Mutex, RwLock};

use self::loads::LoadReports;
pub(crate) use self::loads::UnreportedBytes;
use self::session::StoredVersions;
use self::set_aside::SetAsideState;
pub use self::syncing::SyncKind;
use crate::appender::Job;
use crate::growth::Growth;
use crate::inbox::{Inbox, Wakers};
use crate::job_queue::JobQueue;
use crate::leader_lease::LeaderLease;
use crate::partition::Partition;
use crate::queue::Queue;
use crate::read::LaneViews;
use crate::refused_batches::RefusedBatches;
use crate::remote::Remote;
use crate::space::DiskSpace;

/// How often [`Replicas::tick`], and the same method of each stream, is to be called.
pub const TICK: Duration = Duration::from_millis(250);

/// The most that the sync thread appends itself before a round.
const SYNC_THREAD_APPEND_BYTES: usize = 1 << 20;

/// What a broker's process gives its replicas.
#[derive(Debug)]
pub struct Setup {
    /// How many threads will call [`Replicas::write_queued`].
    pub writers: usize,
    pub clock: Arc<Clock>,
    /// Clients' writes are refused below this much free space.
    pub min_free_bytes: u64,
    /// Absent on a disk that is not the operating system's.
    pub reserve: Option<Reserve>,
    /// The highest version of the metadata that the data directory has recorded, if that is known.
    pub stored_version: Option<u64>,
    /// A number that no client can guess.
    pub journal_salt: u64,
}

#[derive(Debug)]
pub struct Replicas {
    id: NodeId,
    pub(crate) store: Arc<Store>,
    pub(crate) clock: Arc<Clock>,
    pub(crate) leader_lease: Arc<LeaderLease>,
    space: DiskSpace,
    /// The brokers that refuse writes for lack of space, as of the last heartbeat.
    full_disks: Mutex<Vec<NodeId>>,
    /// What health says of the logs that were offline at the last tick.
    offline_logs: Mutex<Vec<String>>,
    /// Present while the metadata service asks for them.
    load_reports: Mutex<Option<LoadReports>>,
    stored_versions: Mutex<StoredVersions>,
    partitions: RwLock<BTreeMap<PartitionId, Arc<Partition>>>,
    /// Held across a change of roles.
    session: Mutex<Session>,
    image: RwLock<Arc<Image>>,
    set_aside: Mutex<SetAsideState>,
    pub(crate) lane_views: LaneViews,
    pub(crate) remote: Remote,
    pub(crate) refused_batches: Arc<RefusedBatches>,
    pub(crate) growth: Arc<Growth>,
    /// One for each writer.
    pub(crate) jobs: Vec<JobQueue<Job>>,
    /// By [`SyncKind`].
    pub(crate) syncs: [Queue<Arc<Partition>>; SyncKind::ALL.len()],
    write_behind_rounds: AtomicU32,
    journal_salt: u64,
    /// Partitions that may have something to propose.
    reviews: Inbox<PartitionId>,
    /// For each leader, the partitions that the stream from it must look at.
    pub(crate) followed: Mutex<BTreeMap<NodeId, Arc<Inbox<PartitionId>>>>,
    pub(crate) subscriptions: AtomicU64,
    /// How much more history may go to new replicas before the next tick.
    pub(crate) move_credit_bytes: AtomicI64,
    /// Whether the lease held at the last tick.
    reached_metadata: AtomicBool,
    /// Appends are turned away, so that followers can get all that there is.
    stopping: AtomicBool,
}

#[derive(Debug)]
struct Session {
    /// Absent between two registrations.
    epoch: Option<u64>,
    /// The epoch of the last session.
    last_epoch: u64,
    /// Whether the image that was applied last gave this broker roles.
    live: bool,
    /// There may be logs of partitions that have moved away.
    has_strays: bool,
}

impl Replicas {
    pub fn new(id: NodeId, store: Arc<Store>, setup: Setup) -> Self {
        let Setup { writers, clock, min_free_bytes, reserve, stored_version, journal_salt } = setup;
        store.distrust_clock();
        Self {
            id,
            space: DiskSpace::new(store.clone(), reserve, id, min_free_bytes),
            store,
            leader_lease: Arc::new(LeaderLease::new(clock.clone())),
            remote: Remote::new(clock.clone()),
            clock,
            full_disks: Mutex::default(),
            offline_logs: Mutex::default(),
            load_reports: Mutex::default(),
            stored_versions: Mutex::new(StoredVersions { durable: stored_version, ..Default::default() }),
            partitions: RwLock::default(),
            session: Mutex::new(Session { epoch: None, last_epoch: 0, live: false, has_strays: true }),
            image: RwLock::default(),
            set_aside: Mutex::default(),
            lane_views: LaneViews::default(),
            refused_batches: Arc::default(),
            growth: Arc::default(),
            jobs: (0..writers.max(1))
                .map(|_| JobQueue::new(SYNC_THREAD_APPEND_BYTES / writers.max(1)))
                .collect(),
            syncs: Default::default(),
            write_behind_rounds: AtomicU32::new(0),
            journal_salt,
            reviews: Inbox::default(),
            followed: Mutex::default(),
            subscriptions: AtomicU64::new(0),
            move_credit_bytes: AtomicI64::new(0),
            reached_metadata: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
        }
    }

    pub fn id(&self) -> NodeId {
        self.id
    }

    /// The metadata that has been applied.
    pub fn image(&self) -> Arc<Image> {
        self.image.read().clone()
    }

    /// As [`image`](Self::image), once any change of roles in progress is done.
    pub(crate) fn applied_image(&self) -> Arc<Image> {
        let _no_change = self.session.lock();
        self.image()
    }

    pub(crate) fn all(&self) -> Vec<Arc<Partition>> {
        self.partitions.read().values().cloned().collect()
    }

    pub(crate) fn get(&self, id: PartitionId) -> Option<Arc<Partition>> {
        self.partitions.read().get(&id).cloned()
    }

    /// A stored partition. What may be a lane is opened as a [`ReadSource`](crate::ReadSource).
    pub(crate) fn partition(&self, id: PartitionId) -> Result<Arc<Partition>> {
        self.get(id).ok_or_else(|| {
            let image = self.image();
            let refusal =
                image.topics.get(&id.topic).and_then(|topic| image.refuse_lanes(topic, "write to").err());
            refusal.unwrap_or_else(|| self.not_held(id))
        })
    }

    /// The client's metadata may be newer than ours, so a topic that we do not know is no final answer.
    pub(crate) fn not_held(&self, id: PartitionId) -> Error {
        let name = self.image().topics.get(&id.topic).map(|topic| topic.name.clone());
        let name = name.unwrap_or_else(|| format!("the topic with id {}", id.topic));
        Error::new(
            ErrorCode::NotLeader,
            format!("broker {} does not hold partition {} of {name}", self.id, id.index),
        )
    }

    /// Has the stream from `leader` look at a partition.
    fn wake_follower_stream(&self, leader: Option<NodeId>, id: PartitionId, wakers: &mut Wakers) {
        if let Some(inbox) = leader.and_then(|leader| self.followed.lock().get(&leader).cloned()) {
            inbox.put(id, wakers);
        }
    }

    fn wake_follower(&self, partition: &Partition, wakers: &mut Wakers) {
        self.wake_follower_stream(partition.following().map(|(leader, _)| leader), partition.id, wakers);
    }

    /// Whether the disk has room for this much more of a partition.
    pub(crate) fn admit(&self, partition: &Partition, bytes: usize) -> Result<()> {
        // Audit records and new schemas can wait, and must not use up what is kept for commits.
        if partition.internal && ![AUDIT_TOPIC, SCHEMAS_TOPIC].contains(&&*partition.topic) {
            self.make_room();
            return Ok(());
        }
        self.space.admit(bytes as u64)
    }

    /// Whether the disk is so nearly full that what the bucket has should leave it. It waits for the disk.
    pub(crate) fn is_disk_filling(&self) -> bool {
        self.space.is_filling()
    }

    /// For the cluster's own writes, which may use the space that was held back.
    pub(crate) fn make_room(&self) {
        self.space.make_room();
    }
}
