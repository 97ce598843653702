//! Lanes: slices of a partition that are filtered as they are read.
//!
//! A stretch of the log is decoded and sorted by lane once, as a `Run`, which the `Cache` keeps for the other lanes.
//! Each reader then copies its own records out of it. `Gaps` remembers where a lane was found to have none.
//! `Pack` keeps the readers of old records close enough together to share runs. Only `deleted` stores anything.

mod cache;
mod deleted;
mod gaps;
mod lookup;
mod pack;
mod read;
mod run;
mod scan;
#[cfg(test)]
mod tests;
mod translate;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use anabranch_api::Result;
use anabranch_cluster::{Image, PartitionId};
use anabranch_record::{Lanes, LeaderEpoch};
use parking_lot::Mutex;
use tokio::time::Instant;

use self::cache::Cache;
pub(crate) use self::deleted::{Deletions, Urgency, note_deletion, widths_to_note};
use self::gaps::Gaps;
use self::pack::Pack;
pub(super) use self::scan::ScanStop;
pub(super) use self::translate::translate;
use super::Isolation;
use crate::Replicas;
use crate::partition::Partition;

/// One slice of a partition's keys.
#[derive(Clone, Debug)]
pub(crate) struct Lane {
    view: Arc<View>,
    slice: u8,
    /// Its batches are compressed as their source's were.
    keeps_codec: bool,
}

/// What the lanes of one partition share, in one topic, width and isolation. It lasts for one leader epoch, since under
/// another the same offsets may hold other records.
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
    pack: Pack,
    /// The last run from the disk was full before all that was read for it had been decoded, as compressed ones are.
    leaves_a_rest: AtomicBool,
    /// When the latest [`FetchLinger`](super::FetchLinger) of its readers ends.
    pause_end: Mutex<Option<Instant>>,
    retired: AtomicBool,
    fetch_interval_ms: Arc<AtomicU64>,
}

/// The topic as its readers name it with the index of the stored partition, the width, and the isolation.
type ViewKey = (PartitionId, Lanes, Isolation);

/// All that a broker keeps for its lanes.
#[derive(Debug, Default)]
pub(crate) struct LaneViews {
    open: Mutex<BTreeMap<ViewKey, Arc<View>>>,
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
            pack: Pack::new(lanes),
            leaves_a_rest: AtomicBool::new(false),
            pause_end: Mutex::new(None),
            retired: AtomicBool::new(false),
            fetch_interval_ms: views.fetch_interval_ms.clone(),
        }
    }
}

impl Lane {
    /// `id` names a partition of a lane topic, or a lane that a group is shown.
    pub(super) fn open(replicas: &Replicas, id: PartitionId, isolation: Isolation) -> Result<Self> {
        let image = replicas.image();
        let topic = image.topics.get(&id.topic);
        let topic = topic.filter(|topic| topic.view.is_some() || topic.shown_lane(id.index).is_some());
        let Some((topic, Ok(located))) = topic.map(|topic| (topic, image.locate(topic, id.index))) else {
            return Err(replicas.not_held(id));
        };
        let partition = replicas.partition(PartitionId::new(located.source.id, located.index))?;
        let key = (PartitionId::new(id.topic, located.index), located.lanes, isolation);
        let view = replicas.lane_views.view(key, partition)?;
        // The topic has grown since the image was taken, so the index may stand for another lane by now.
        if view.epoch.0 != located.state.leader_epoch {
            return Err(replicas.not_held(id));
        }
        Ok(Self { view, slice: located.slice, keeps_codec: image.compresses_lanes_of(topic) })
    }

    /// For lookups, whether or not any reader is shown this lane.
    pub(super) fn of_partition(
        replicas: &Replicas,
        partition: Arc<Partition>,
        lanes: Lanes,
        slice: u8,
    ) -> Result<Self> {
        let view = replicas.lane_views.view((partition.id, lanes, Isolation::Uncommitted), partition)?;
        Ok(Self { view, slice, keeps_codec: false })
    }

    /// The same lane without the records of aborted transactions.
    pub(super) fn committed(&self, replicas: &Replicas) -> Result<Self> {
        let View { partition, lanes, .. } = &*self.view;
        let view =
            replicas.lane_views.view((partition.id, *lanes, Isolation::Committed), partition.clone())?;
        Ok(Self { view, ..self.clone() })
    }

    pub(super) fn partition(&self) -> &Arc<Partition> {
        &self.view.partition
    }

    /// False once the leader epoch has changed, or the lane topic has been deleted.
    pub(super) fn is_valid_in(&self, epoch: LeaderEpoch) -> bool {
        self.view.epoch == epoch && !self.view.retired.load(Ordering::Relaxed)
    }

    /// When a pause that begins now ends, unless pauses are off. It joins that of the partition's other readers.
    pub(super) fn join_pause(&self) -> Option<Instant> {
        let interval = Duration::from_millis(self.view.fetch_interval_ms.load(Ordering::Relaxed));
        let now = Instant::now();
        let mut end = self.view.pause_end.lock();
        *end = Some(end.filter(|end| now < *end && *end <= now + interval).unwrap_or(now + interval));
        end.filter(|_| !interval.is_zero())
    }
}

impl LaneViews {
    fn view(&self, key: ViewKey, partition: Arc<Partition>) -> Result<Arc<View>> {
        let epoch = partition.serving_epoch()?;
        let mut open = self.open.lock();
        if let Some(view) =
            open.get(&key).filter(|view| view.epoch == epoch && Arc::ptr_eq(&view.partition, &partition))
        {
            return Ok(view.clone());
        }
        let (_, lanes, isolation) = key;
        let view = Arc::new(View::new(self, partition, epoch, lanes, isolation));
        open.insert(key, view.clone());
        Ok(view)
    }

    pub(crate) fn set_fetch_interval_ms(&self, interval_ms: u64) {
        self.fetch_interval_ms.store(interval_ms, Ordering::Relaxed);
    }

    /// Ages the cache, and forgets the lanes that are no longer served here.
    pub(crate) fn tick(&self, image: impl FnOnce() -> Arc<Image>) {
        // An image from before the lock was taken could lack the topic of a view that is new.
        let mut open = self.open.lock();
        let image = image();
        open.retain(|(key, ..), view| {
            let is_served = image.topics.contains_key(&key.topic)
                && view.partition.serving_epoch().is_ok_and(|epoch| epoch == view.epoch);
            view.retired.store(!is_served, Ordering::Relaxed);
            is_served
        });
        drop(open);
        self.cache.tick();
    }
}
