//! One request's read of many partitions, which gathers batches until there are enough or its time is up.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::sync::Arc;

use anabranch_api::Result;
use anabranch_cluster::PartitionId;
use anabranch_log::{FileRecords, RecentRead};
use anabranch_record::{LeaderEpoch, Offset, ProducerId};
use bytes::Bytes;

use crate::inbox::Inbox;
use crate::lanes::{Effort, Ends, Halt, Readable, Rest};
use crate::partition::next_watcher_id;
use crate::{Broker, Isolation, errors};

/// How much of the log a fetch decodes for its lanes before it looks at the time.
const LANE_EFFORT_BYTES: usize = 32 << 20;

/// Where to read one partition, and how much of it at most.
#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    pub partition: PartitionId,
    pub offset: Offset,
    pub max_bytes: usize,
    pub isolation: Isolation,
}

/// Whole batches, back to back.
#[derive(Clone, Debug)]
pub enum Piece {
    Memory(Bytes),
    File(FileRecords),
}

impl Piece {
    pub fn size(&self) -> usize {
        match self {
            Self::Memory(bytes) => bytes.len(),
            Self::File(extent) => extent.len,
        }
    }
}

/// What was read of one partition. The first batch may begin before the offset that was wanted.
#[derive(Clone, Debug)]
pub struct Gathered {
    pub pieces: Vec<Piece>,
    pub high_watermark: Offset,
    pub stable_offset: Offset,
    pub log_start_offset: Offset,
    /// For a reader of committed records: the first offset and producer of each aborted transaction among the pieces.
    pub aborted: BTreeSet<(Offset, ProducerId)>,
    /// The last offset that a lane's scan passed without finding a record, and its leader epoch.
    pub scanned_through: Option<(Offset, LeaderEpoch)>,
}

#[derive(Debug)]
struct Slot {
    source: Readable,
    wanted_offset: Offset,
    offset: Offset,
    /// Where its last read had to stop.
    until: Offset,
    bytes_left: usize,
    gathered: Gathered,
}

#[derive(Debug)]
pub struct Fetch {
    id: u64,
    slots: Vec<Result<Slot>>,
    /// The slots that may have something to read, in the order of their turns.
    ready: Vec<usize>,
    woken: Arc<Inbox<u64>>,
    /// Those that have been read to their ends, and are not watched yet.
    drained: Vec<usize>,
    watching: bool,
    bytes_left: usize,
    gathered_bytes: usize,
    /// What is known to be there, counting partitions that hold more than fits as full.
    available_bytes: usize,
    failed: bool,
}

/// Why a slot's turn ended.
enum Stop {
    Drained,
    Full,
    NeedsDisk,
    /// A lane has found nothing yet, and has more to scan.
    Scanning,
}

impl Broker {
    /// The first batch is gathered whatever its size, and the rest only within the limits.
    pub fn fetch(&self, wanted: impl IntoIterator<Item = Wanted>, max_bytes: usize) -> Fetch {
        let open = |Wanted { partition, offset, max_bytes, isolation }| {
            let gathered = Gathered {
                pieces: Vec::new(),
                high_watermark: offset,
                stable_offset: offset,
                log_start_offset: offset,
                aborted: BTreeSet::new(),
                scanned_through: None,
            };
            Ok(Slot {
                source: self.inner.replicas.readable(partition, isolation)?,
                wanted_offset: offset,
                offset,
                until: offset,
                bytes_left: max_bytes,
                gathered,
            })
        };
        let slots: Vec<_> = wanted.into_iter().map(open).collect();
        Fetch {
            id: next_watcher_id(),
            ready: (0..slots.len()).collect(),
            failed: slots.iter().any(Result::is_err),
            slots,
            woken: Arc::default(),
            drained: Vec::new(),
            watching: false,
            bytes_left: max_bytes,
            gathered_bytes: 0,
            available_bytes: 0,
        }
    }
}

impl Fetch {
    /// Reads until `min_bytes` are there, a partition fails, or `time_up` resolves. One result for each partition.
    pub async fn gather(
        mut self,
        mut min_bytes: usize,
        time_up: impl Future,
        rest: &mut Rest,
    ) -> Result<Vec<Result<Gathered>>> {
        let mut time_up = std::pin::pin!(time_up);
        let only_lanes =
            self.slots.iter().all(|slot| slot.as_ref().is_ok_and(|slot| slot.source.lane.is_some()));
        if only_lanes && min_bytes > 0 {
            tokio::select! {
                biased;
                () = poll_fn(|cx| rest.poll_over(cx)) => {}
                _ = &mut time_up => min_bytes = 0,
            }
        }
        loop {
            if !self.read_ready(false) {
                self = errors::blocking(move || {
                    self.read_ready(true);
                    self
                })
                .await?;
            }
            if self.failed || self.available_bytes >= min_bytes {
                break;
            }
            self.watch_drained();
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
        if only_lanes && self.gathered_bytes > 0 && slots().all(|slot| slot.offset >= slot.until) {
            slots().flat_map(|slot| &slot.source.lane).take(1).for_each(|lane| _ = rest.begin(lane));
        }
        Ok(std::mem::take(&mut self.slots).into_iter().map(|slot| slot.map(Slot::finish)).collect())
    }

    /// Gives each ready slot its turn. Returns false if it had to stop at one that needs the disk.
    fn read_ready(&mut self, may_block: bool) -> bool {
        let mut effort = if may_block { Effort::blocking(LANE_EFFORT_BYTES) } else { Effort::quick() };
        let turns = self.ready.len();
        for turn in 0..turns {
            let index = self.ready[turn];
            match self.read_slot(index, may_block, &mut effort) {
                Ok(Stop::Drained) => self.drained.push(index),
                Ok(Stop::Full) => {}
                Ok(Stop::Scanning) => self.ready.push(index),
                Ok(Stop::NeedsDisk) => {
                    self.ready.drain(..turn);
                    return false;
                }
                Err(error) => (self.slots[index], self.failed) = (Err(error), true),
            }
        }
        self.ready.drain(..turns);
        true
    }

    fn read_slot(&mut self, index: usize, may_block: bool, effort: &mut Effort) -> Result<Stop> {
        let Ok(Slot { source, offset, until: last_until, bytes_left, gathered, .. }) = &mut self.slots[index]
        else {
            return Ok(Stop::Full);
        };
        let (log, Ends { high_watermark, stable, visible: until }) = (&source.partition.log, source.ends()?);
        (gathered.high_watermark, gathered.stable_offset) = (high_watermark, stable);
        (gathered.log_start_offset, *last_until) = (log.log_start_offset(), until);
        let has_aborted = source.isolation == Isolation::Committed && log.has_aborted(*offset..until);
        loop {
            let (room, is_first) = ((*bytes_left).min(self.bytes_left), self.gathered_bytes == 0);
            // With no room it only checks the offset.
            let end = if room == 0 && !is_first { *offset } else { until };
            let (piece, next_offset, halt) = match &source.lane {
                Some(lane) => {
                    let read = lane.read(*offset..end, room, is_first, effort)?;
                    (Piece::Memory(read.batches), read.next_offset, Some(read.halt))
                }
                None => match log.read_recent(*offset, end, room) {
                    RecentRead::MayBlock if !may_block => return Ok(Stop::NeedsDisk),
                    RecentRead::File(extent) if !has_aborted => {
                        (Piece::File(extent.clone()), extent.next_offset, None)
                    }
                    _ => {
                        let read = match has_aborted {
                            true => log.read_committed(*offset, end, room, is_first),
                            false => log
                                .read_uncached(*offset, end, room, is_first)
                                .map(|read| (read, Default::default())),
                        };
                        let (read, aborted) =
                            read.map_err(|error| source.partition.explain(errors::from_read(error)))?;
                        gathered.aborted.extend(aborted.iter().map(|one| (one.first_offset, one.producer)));
                        (Piece::Memory(read.bytes), read.next_offset, None)
                    }
                },
            };
            let (size, moved) = (piece.size(), std::mem::replace(offset, next_offset) != next_offset);
            gathered.pieces.extend((size > 0).then_some(piece));
            *bytes_left = bytes_left.saturating_sub(size);
            self.bytes_left = self.bytes_left.saturating_sub(size);
            self.gathered_bytes += size;
            source.partition.traffic.read(size);
            self.available_bytes += size;
            match halt {
                _ if *offset >= until => return Ok(Stop::Drained),
                Some(Halt::NeedsDisk) if gathered.pieces.is_empty() => return Ok(Stop::NeedsDisk),
                Some(Halt::Paused) if gathered.pieces.is_empty() => return Ok(Stop::Scanning),
                // A read that took most of the room is not worth following with one for the rest.
                None if moved && size <= room / 2 => {}
                _ => {
                    self.available_bytes = self.available_bytes.saturating_add(*bytes_left);
                    return Ok(Stop::Full);
                }
            }
        }
    }

    fn watch_drained(&mut self) {
        self.watching = true;
        for index in self.drained.drain(..) {
            if let Ok(slot) = &self.slots[index]
                && !slot.source.watch((self.id, index as u64), slot.offset, &self.woken)
            {
                self.ready.push(index);
            }
        }
    }

    fn unwatch(&mut self) {
        if std::mem::take(&mut self.watching) {
            for (slot, index) in self.slots.iter().zip(0..) {
                slot.iter().for_each(|slot| slot.source.partition.unwatch((self.id, index)));
            }
        }
    }
}

impl Slot {
    fn finish(mut self) -> Gathered {
        if self.source.lane.is_some()
            && self.gathered.pieces.is_empty()
            && self.offset > self.wanted_offset.max(Offset::ZERO)
        {
            let (log, last) = (&self.source.partition.log, self.offset - 1);
            self.gathered.scanned_through =
                Some((last, log.epoch_for_offset(last).unwrap_or(LeaderEpoch::NONE)));
        }
        self.gathered
    }
}

impl Drop for Fetch {
    fn drop(&mut self) {
        self.unwatch();
    }
}
