//! Schedules one request's reads of many partitions, until it has enough or its time is up. It does the job of Kafka's
//! `DelayedFetch`.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::sync::Arc;

use anabranch_api::Result;
use anabranch_cluster::PartitionId;
use anabranch_record::{LeaderEpoch, Offset, ProducerId};

use super::{
    AbortedBatches, Effort, FetchLinger, Isolation, Locality, LogOffsets, Payload, ReadParams, ReadSource,
    ReadStop,
};
use crate::inbox::Inbox;
use crate::watchers::next_watcher_id;
use crate::{Replicas, errors};

/// How much of the log a long poll decodes for its lanes before it looks at the time.
const LANE_EFFORT_BYTES: usize = 32 << 20;

/// Where to read one partition, and how much of it at most.
#[derive(Clone, Copy, Debug)]
pub struct PartitionFetch {
    pub partition: PartitionId,
    pub offset: Offset,
    pub max_bytes: usize,
    pub isolation: Isolation,
    /// The reader can take a [`Payload::File`].
    pub zero_copy: bool,
}

/// What was read of one partition.
#[derive(Clone, Debug)]
pub struct PartitionData {
    /// The first batch may begin before the offset that was asked for.
    pub batches: Vec<Payload>,
    pub offsets: LogOffsets,
    /// For a reader of committed records: the first offset and producer of each aborted transaction among the batches.
    pub aborted: BTreeSet<(Offset, ProducerId)>,
    /// The last offset that a lane's scan passed without finding a record, and its leader epoch.
    pub scanned_through: Option<(Offset, LeaderEpoch)>,
}

impl PartitionData {
    /// No batches, from a partition with these offsets.
    pub fn empty(offsets: LogOffsets) -> Self {
        Self { batches: Vec::new(), offsets, aborted: BTreeSet::new(), scanned_through: None }
    }
}

/// One partition's progress.
#[derive(Debug)]
struct Slot {
    source: ReadSource,
    fetch_offset: Offset,
    next_offset: Offset,
    has_caught_up: bool,
    bytes_left: usize,
    zero_copy: bool,
    data: PartitionData,
}

/// The first batch is read whatever its size, and the rest only within the limits (KIP-74).
#[derive(Debug)]
pub struct LongPoll {
    watcher_id: u64,
    slots: Vec<Result<Slot>>,
    /// The slots that may have something to read, in the order of their turns.
    ready: Vec<usize>,
    woken: Arc<Inbox<u64>>,
    /// The slots that have caught up, and are not watched yet.
    caught_up: Vec<usize>,
    /// The same for those that wait for the bucket, each with the count from [`ReadStop::Downloading`].
    downloading: Vec<(usize, u64)>,
    is_watching: bool,
    bytes_left: usize,
    read_bytes: usize,
    /// What counts towards `min_bytes`. A partition that holds more than fits counts as full.
    available_bytes: usize,
    has_failed: bool,
}

/// What a slot needs after its turn.
enum Next {
    Watch,
    Nothing,
    Disk,
    Download(u64),
    /// A lane has found nothing yet, and has more to scan.
    AnotherTurn,
}

impl LongPoll {
    pub(crate) fn new(
        replicas: &Replicas,
        partitions: impl IntoIterator<Item = PartitionFetch>,
        max_bytes: usize,
        locality: &Locality,
    ) -> Self {
        let slots: Vec<_> =
            partitions.into_iter().map(|fetch| Slot::open(replicas, fetch, locality)).collect();
        Self {
            watcher_id: next_watcher_id(),
            ready: (0..slots.len()).collect(),
            has_failed: slots.iter().any(Result::is_err),
            slots,
            woken: Arc::default(),
            caught_up: Vec::new(),
            downloading: Vec::new(),
            is_watching: false,
            bytes_left: max_bytes,
            read_bytes: 0,
            available_bytes: 0,
        }
    }

    /// Reads until `min_bytes` are there, a partition fails, or `time_up` resolves. One result for each partition.
    pub async fn complete(
        mut self,
        mut min_bytes: usize,
        time_up: impl Future,
        linger: &mut FetchLinger,
    ) -> Result<Vec<Result<PartitionData>>> {
        let mut time_up = std::pin::pin!(time_up);
        let only_lanes =
            self.slots.iter().all(|slot| slot.as_ref().is_ok_and(|slot| slot.source.lane.is_some()));
        if only_lanes && min_bytes > 0 {
            tokio::select! {
                biased;
                () = poll_fn(|cx| linger.poll_over(cx)) => {}
                _ = &mut time_up => min_bytes = 0,
            }
        }
        loop {
            if !self.read_ready(Effort::quick()) {
                self = errors::blocking(move || {
                    self.read_ready(Effort::blocking(LANE_EFFORT_BYTES));
                    self
                })
                .await?;
            }
            if self.has_failed || self.available_bytes >= min_bytes {
                break;
            }
            self.watch_caught_up();
            tokio::select! {
                biased;
                _ = &mut time_up => break,
                woken = poll_fn(|cx| self.woken.poll_take(cx)) => {
                    self.ready.extend(woken.into_iter().map(|index| index as usize));
                }
                () = tokio::task::yield_now(), if !self.ready.is_empty() => {}
            }
        }
        self.unwatch();
        let slots = || self.slots.iter().flatten();
        if only_lanes
            && self.read_bytes > 0
            && slots().all(|slot| slot.has_caught_up)
            && let Some(lane) = slots().find_map(|slot| slot.source.lane.as_ref())
        {
            linger.start(lane);
        }
        Ok(std::mem::take(&mut self.slots).into_iter().map(|slot| slot.map(Slot::finish)).collect())
    }

    /// Gives each ready slot its turn. Returns false if it had to stop at one that needs the disk.
    fn read_ready(&mut self, mut effort: Effort) -> bool {
        let turns = self.ready.len();
        for turn in 0..turns {
            let index = self.ready[turn];
            match self.read_slot(index, &mut effort) {
                Ok(Next::Watch) => self.caught_up.push(index),
                Ok(Next::Download(seen)) => self.downloading.push((index, seen)),
                Ok(Next::Nothing) => {}
                Ok(Next::AnotherTurn) => self.ready.push(index),
                Ok(Next::Disk) => {
                    self.ready.drain(..turn);
                    return false;
                }
                Err(error) => {
                    self.slots[index] = Err(error);
                    self.has_failed = true;
                }
            }
        }
        self.ready.drain(..turns);
        true
    }

    fn read_slot(&mut self, index: usize, effort: &mut Effort) -> Result<Next> {
        let Ok(slot) = &mut self.slots[index] else { return Ok(Next::Nothing) };
        loop {
            let params = ReadParams {
                offset: slot.next_offset,
                max_bytes: slot.bytes_left.min(self.bytes_left),
                min_one_batch: self.read_bytes == 0,
                aborted_batches: AbortedBatches::Listed,
                zero_copy: slot.zero_copy,
            };
            let result = slot.source.read(params, effort)?;
            let size = result.batches.size();
            slot.next_offset = result.next_offset;
            slot.has_caught_up = result.stop == ReadStop::CaughtUp;
            slot.bytes_left = slot.bytes_left.saturating_sub(size);
            slot.data.offsets = result.offsets;
            slot.data.aborted.extend(result.aborted.iter().map(|one| (one.first_offset, one.producer)));
            slot.data.batches.extend((size > 0).then_some(result.batches));
            self.bytes_left = self.bytes_left.saturating_sub(size);
            self.read_bytes += size;
            self.available_bytes = self.available_bytes.saturating_add(size);

            // Scanning costs more than a round trip, so a lane that has found records answers with those.
            let lane_has_records = slot.source.lane.is_some() && !slot.data.batches.is_empty();
            match result.stop {
                ReadStop::CaughtUp => return Ok(Next::Watch),
                ReadStop::SegmentEnd => {}
                ReadStop::WouldBlock if !lane_has_records => return Ok(Next::Disk),
                ReadStop::ScanLimit if !lane_has_records => return Ok(Next::AnotherTurn),
                ReadStop::Downloading(seen) if slot.data.batches.is_empty() => {
                    return Ok(Next::Download(seen));
                }
                ReadStop::MaxBytes
                | ReadStop::WouldBlock
                | ReadStop::ScanLimit
                | ReadStop::Downloading(_) => {
                    self.available_bytes = self.available_bytes.saturating_add(slot.bytes_left);
                    return Ok(Next::Nothing);
                }
            }
        }
    }

    fn watch_caught_up(&mut self) {
        self.is_watching = true;
        for index in self.caught_up.drain(..) {
            if let Ok(slot) = &self.slots[index]
                && !slot.source.watch((self.watcher_id, index as u64), slot.next_offset, &self.woken)
            {
                self.ready.push(index);
            }
        }
        for (index, seen) in self.downloading.drain(..) {
            if let Ok(slot) = &self.slots[index]
                && !slot.source.watch_downloads((self.watcher_id, index as u64), seen, &self.woken)
            {
                self.ready.push(index);
            }
        }
    }

    fn unwatch(&mut self) {
        if std::mem::take(&mut self.is_watching) {
            for (slot, index) in self.slots.iter().zip(0..) {
                if let Ok(slot) = slot {
                    slot.source.unwatch((self.watcher_id, index));
                }
            }
        }
    }
}

impl Drop for LongPoll {
    fn drop(&mut self) {
        self.unwatch();
    }
}

impl Slot {
    fn open(replicas: &Replicas, fetch: PartitionFetch, locality: &Locality) -> Result<Self> {
        let PartitionFetch { partition, offset, max_bytes, isolation, zero_copy } = fetch;
        // Every slot has a turn before the long poll completes, and that replaces these.
        let offsets =
            LogOffsets { log_start_offset: offset, last_stable_offset: offset, high_watermark: offset };
        Ok(Self {
            source: ReadSource::open(replicas, partition, isolation)?.with_locality(locality.clone()),
            fetch_offset: offset,
            next_offset: offset,
            has_caught_up: false,
            bytes_left: max_bytes,
            zero_copy,
            data: PartitionData::empty(offsets),
        })
    }

    fn finish(mut self) -> PartitionData {
        let has_scanned =
            self.source.lane.is_some() && self.next_offset > self.fetch_offset.max(Offset::ZERO);
        if has_scanned && self.data.batches.is_empty() {
            let last = self.next_offset - 1;
            let epoch = self.source.partition.log.epoch_for_offset(last).unwrap_or(LeaderEpoch::NONE);
            self.data.scanned_through = Some((last, epoch));
        }
        self.data
    }
}
