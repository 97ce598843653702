//! Lanes: slices of a partition that are filtered as they are read. Nothing here is stored.
//!
//! A stretch of the log is decoded and sorted by lane once, as a `Run`, which the `Cache` keeps for the other lanes.
//! Each reader then copies its own records out of it. `Gaps` remembers where a lane was found to have none.

mod cache;
mod gaps;
mod lookup;
mod read;
mod rest;
mod run;
mod scan;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::PartitionId;
use anabranch_record::{Lanes, LeaderEpoch, Offset};
use parking_lot::Mutex;

use self::cache::Cache;
use self::gaps::Gaps;
pub(crate) use self::lookup::count_repeats;
pub use self::rest::Rest;
pub(crate) use self::scan::{Effort, Halt};
use crate::inbox::Inbox;
use crate::partition::{Leading, Partition, WatchKey};
use crate::{Isolation, Replicas};

/// What a client reads: a partition, or one lane of it.
#[derive(Clone, Debug)]
pub(crate) struct Readable {
    pub(crate) partition: Arc<Partition>,
    pub(crate) lane: Option<Lane>,
    pub(crate) isolation: Isolation,
}

/// Where a partition ends, at one moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ends {
    pub(crate) high_watermark: Offset,
    pub(crate) stable: Offset,
    /// The one of the two at which a reader stops.
    pub(crate) visible: Offset,
}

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
    /// Held while fresh batches are decoded, which takes no longer than an async thread may wait.
    decoding_fresh: Mutex<()>,
    retired: AtomicBool,
    rest_ms: Arc<AtomicU64>,
}

/// All that a broker keeps for its lanes.
#[derive(Debug, Default)]
pub(crate) struct Views {
    /// By the lane topic's id, and the index of the source's partition.
    open: Mutex<BTreeMap<(PartitionId, Isolation), Arc<View>>>,
    last_id: AtomicU64,
    /// The length of a [`Rest`].
    pub(crate) rest_ms: Arc<AtomicU64>,
    cache: Arc<Cache>,
}

impl View {
    fn new(
        views: &Views,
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
            decoding_fresh: Mutex::new(()),
            retired: AtomicBool::new(false),
            rest_ms: views.rest_ms.clone(),
        }
    }
}

impl Readable {
    /// As [`Partition::serving`]. A reader that outlives its lane's view has to find the lane again.
    pub(crate) fn serving(&self) -> Result<Leading> {
        let leading = self.partition.serving()?;
        match &self.lane {
            Some(Lane { view, .. })
                if view.epoch != leading.epoch || view.retired.load(Ordering::Relaxed) =>
            {
                let message = format!("{} has a new leader epoch, or its lanes are deleted", self.partition);
                Err(Error::new(ErrorCode::NotLeader, message))
            }
            _ => Ok(leading),
        }
    }

    /// Fails as [`serving`](Self::serving) does.
    pub(crate) fn ends(&self) -> Result<Ends> {
        let high_watermark = self.serving()?.high_watermark;
        let stable = self.partition.log.last_stable_offset(high_watermark);
        let visible = if self.isolation == Isolation::Committed { stable } else { high_watermark };
        Ok(Ends { high_watermark, stable, visible })
    }

    /// As [`Partition::watch`].
    pub(crate) fn watch(&self, key: WatchKey, offset: Offset, inbox: &Arc<Inbox<u64>>) -> bool {
        self.partition.watch(key, offset, self.isolation, inbox)
    }
}

impl Replicas {
    pub(crate) fn readable(&self, id: PartitionId, isolation: Isolation) -> Result<Readable> {
        if let Some(partition) = self.get(id) {
            return Ok(Readable { partition, lane: None, isolation });
        }
        let image = self.image();
        let topic = image.topics.get(&id.topic).filter(|topic| topic.view.is_some());
        let Some((topic, Ok(located))) = topic.map(|topic| (topic, image.locate(topic, id.index))) else {
            return Err(self.not_held(id));
        };
        let partition = self.partition(PartitionId { topic: located.source.id, index: located.index })?;
        let (epoch, key) =
            (partition.leading()?.epoch, (PartitionId { index: located.index, ..id }, isolation));
        let mut open = self.views.open.lock();
        let view = match open.get(&key) {
            Some(view) if view.epoch == epoch && Arc::ptr_eq(&view.partition, &partition) => view.clone(),
            _ => {
                let view =
                    Arc::new(View::new(&self.views, partition.clone(), epoch, topic.lanes(), isolation));
                open.insert(key, view.clone());
                view
            }
        };
        Ok(Readable { partition, lane: Some(Lane { view, slice: located.slice }), isolation })
    }

    /// Lets one tick pass, and forgets the lanes that are no longer served here.
    pub(crate) fn age_lanes(&self) {
        // An image from before the lock was taken could lack the topic of a view that is new.
        let mut open = self.views.open.lock();
        let image = self.image();
        open.retain(|(key, _), view| {
            let is_served = image.topics.contains_key(&key.topic)
                && view.partition.leading().is_ok_and(|leading| leading.epoch == view.epoch);
            view.retired.store(!is_served, Ordering::Relaxed);
            is_served
        });
        drop(open);
        self.views.cache.tick();
    }
}
