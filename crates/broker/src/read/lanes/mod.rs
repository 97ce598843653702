//! Lanes: slices of a partition that are filtered as they are read. Nothing here is stored.
//!
//! A stretch of the log is decoded and sorted by lane once, as a `Run`, which the `Cache` keeps for the other lanes.
//! Each reader then copies its own records out of it. `Gaps` remembers where a lane was found to have none.

mod cache;
mod gaps;
mod lookup;
mod read;
mod run;
mod scan;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use anabranch_api::Result;
use anabranch_cluster::{Image, PartitionId};
use anabranch_record::{Lanes, LeaderEpoch};
use parking_lot::Mutex;

use self::cache::Cache;
use self::gaps::Gaps;
pub(super) use self::lookup::count_repeats;
pub(super) use self::scan::ScanStop;
use super::Isolation;
use crate::Replicas;
use crate::partition::Partition;

/// One slice of a partition's keys.
#[derive(Clone, Debug)]
pub(crate) struct Lane {
    view: Arc<View>,
    slice: u8,
}

/// What the lanes of one partition share, in one lane topic and isolation. It lasts for one leader epoch, since under another the
/// same offsets may hold other records.
#[derive(Debug)]
struct View {
    /// No other view ever has it.
    id: u64,
    partition: Arc<Partition>,
    epoch: LeaderEpoch,
    lanes: Lanes,
    isolation: Isolation,
    cache: Arc<Cache>,
    /// One for each lane.
    gaps: Mutex<Vec<Gaps>>,
    /// Held while recent batches are decoded, which takes no longer than an async thread may wait.
    decoding_recent: Mutex<()>,
    retired: AtomicBool,
    fetch_interval_ms: Arc<AtomicU64>,
}

/// All that a broker keeps for its lanes.
#[derive(Debug, Default)]
pub(crate) struct LaneViews {
    /// By the lane topic's id, and the index of the source's partition.
    open: Mutex<BTreeMap<(PartitionId, Isolation), Arc<View>>>,
    last_id: AtomicU64,
    /// The length of a [`FetchLinger`](super::FetchLinger).
    fetch_interval_ms: Arc<AtomicU64>,
    cache: Arc<Cache>,
}

impl View {
    fn new(
        views: &LaneViews,
        partition: Arc<Partition>,
        epoch: LeaderEpoch,
        lanes: Lanes,
        isolation: Isolation,
    ) -> Self {
        Self {
            id: views.last_id.fetch_add(1, Ordering::Relaxed),
            partition,
            epoch,
            lanes,
            isolation,
            cache: views.cache.clone(),
            gaps: Mutex::new(vec![Gaps::default(); lanes.count()]),
            decoding_recent: Mutex::new(()),
            retired: AtomicBool::new(false),
            fetch_interval_ms: views.fetch_interval_ms.clone(),
        }
    }
}

impl Lane {
    /// `id` names a partition of a lane topic.
    pub(super) fn open(replicas: &Replicas, id: PartitionId, isolation: Isolation) -> Result<Self> {
        let image = replicas.image();
        let topic = image.topics.get(&id.topic).filter(|topic| topic.view.is_some());
        let Some((topic, Ok(located))) = topic.map(|topic| (topic, image.locate(topic, id.index))) else {
            return Err(replicas.not_held(id));
        };
        let partition = replicas.partition(PartitionId::new(located.source.id, located.index))?;
        let epoch = partition.leading()?.epoch;
        let key = (PartitionId::new(id.topic, located.index), isolation);
        let views = &replicas.lane_views;
        let mut open = views.open.lock();
        let view = match open.get(&key) {
            Some(view) if view.epoch == epoch && Arc::ptr_eq(&view.partition, &partition) => view.clone(),
            _ => {
                let view = Arc::new(View::new(views, partition, epoch, topic.lanes(), isolation));
                open.insert(key, view.clone());
                view
            }
        };
        Ok(Self { view, slice: located.slice })
    }

    pub(super) fn partition(&self) -> &Arc<Partition> {
        &self.view.partition
    }

    /// False once the leader epoch has changed, or the lane topic has been deleted.
    pub(super) fn is_valid_in(&self, epoch: LeaderEpoch) -> bool {
        self.view.epoch == epoch && !self.view.retired.load(Ordering::Relaxed)
    }

    pub(super) fn fetch_interval(&self) -> Duration {
        Duration::from_millis(self.view.fetch_interval_ms.load(Ordering::Relaxed))
    }
}

impl LaneViews {
    pub(crate) fn set_fetch_interval_ms(&self, interval_ms: u64) {
        self.fetch_interval_ms.store(interval_ms, Ordering::Relaxed);
    }

    /// Ages the cache, and forgets the lanes that are no longer served here.
    pub(crate) fn tick(&self, image: impl FnOnce() -> Arc<Image>) {
        // An image from before the lock was taken could lack the topic of a view that is new.
        let mut open = self.open.lock();
        let image = image();
        open.retain(|(key, _), view| {
            let is_served = image.topics.contains_key(&key.topic)
                && view.partition.leading().is_ok_and(|leading| leading.epoch == view.epoch);
            view.retired.store(!is_served, Ordering::Relaxed);
            is_served
        });
        drop(open);
        self.cache.tick();
    }
}
