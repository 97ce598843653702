//! The one entry that reads a range of a partition or lane.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::PartitionId;
use anabranch_log::{AbortedTransactions, FileRecords, RecentRead};
use anabranch_record::{LeaderEpoch, Offset};
use bytes::Bytes;

use super::lanes::{Lane, ScanStop};
use super::stored::{self, StoredRead};
use super::{Effort, Locality};
use crate::inbox::Inbox;
use crate::partition::{Leading, Partition, Readable};
use crate::remote::is_downloading;
use crate::watchers::WatchKey;
use crate::{Replicas, errors};

/// Kafka's `isolation.level`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Isolation {
    /// Reading stops at the last stable offset.
    Committed,
    /// Reading stops at the high watermark.
    Uncommitted,
}

/// What a reader of committed records is given of aborted transactions. A lane never has their batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AbortedBatches {
    /// Their batches stay, and the reader gets a list by which to drop them, as in Kafka's Fetch.
    Listed,
    Removed,
}

#[derive(Clone, Copy, Debug)]
pub struct ReadParams {
    pub offset: Offset,
    /// With 0, and without `min_one_batch`, a read only checks the offset and does not touch the disk.
    pub max_bytes: usize,
    /// The first batch may be larger than `max_bytes`, so that the reader makes progress (KIP-74).
    pub min_one_batch: bool,
    pub aborted_batches: AbortedBatches,
    /// The reader can take a [`Payload::File`], for `sendfile`.
    pub zero_copy: bool,
}

/// Bytes on their way to a client.
#[derive(Clone, Debug)]
pub enum Payload {
    Memory(Bytes),
    File(FileRecords),
}

impl Payload {
    pub fn size(&self) -> usize {
        match self {
            Self::Memory(bytes) => bytes.len(),
            Self::File(records) => records.len,
        }
    }

    /// For the result of a read without `zero_copy`.
    pub fn expect_memory(self) -> Bytes {
        match self {
            Self::Memory(bytes) => bytes,
            Self::File(_) => unreachable!("only a zero-copy read returns a file"),
        }
    }
}

/// Where a partition begins and ends, at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogOffsets {
    pub log_start_offset: Offset,
    pub last_stable_offset: Offset,
    pub high_watermark: Offset,
}

impl LogOffsets {
    /// Where reading stops.
    pub fn visible_end(&self, isolation: Isolation) -> Offset {
        match isolation {
            Isolation::Committed => self.last_stable_offset,
            Isolation::Uncommitted => self.high_watermark,
        }
    }
}

/// Why a read returned no more than it did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadStop {
    /// The reader has all that its isolation level shows for now.
    CaughtUp,
    /// It used most of `max_bytes`, or the next batch does not fit.
    MaxBytes,
    /// It ended early, as at the end of a segment. Another read would find more at once.
    SegmentEnd,
    /// A lane's scan has gone as far as one read may.
    ScanLimit,
    /// It can go on with an [`Effort`] that may block.
    WouldBlock,
    /// It can go on once a download has arrived. The partition had been told of this many before the read.
    Downloading(u64),
}

#[derive(Debug)]
pub struct ReadResult {
    /// Whole batches, back to back. The first may begin before the offset that was asked for.
    pub batches: Payload,
    /// Where the next read goes on. Even with no batches it may have moved.
    pub next_offset: Offset,
    /// Empty unless they are [`AbortedBatches::Listed`].
    pub aborted: AbortedTransactions,
    pub offsets: LogOffsets,
    pub stop: ReadStop,
}

/// Who reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reader {
    Consumer,
    /// It replays an internal topic, which is no part of the clients' traffic.
    Coordinator,
    /// It reads each record once to learn of it and again to deliver it, and counts only what it delivers.
    ShareGroup,
}

/// A partition, or one lane of it, as one reader sees it.
#[derive(Clone, Debug)]
pub struct ReadSource {
    pub(super) partition: Arc<Partition>,
    pub(super) lane: Option<Lane>,
    pub(super) isolation: Isolation,
    pub(super) locality: Locality,
    reader: Reader,
}

impl ReadSource {
    /// For a consumer. `id` may name a lane.
    pub fn open(replicas: &Replicas, id: PartitionId, isolation: Isolation) -> Result<Self> {
        let (partition, lane) = match replicas.get(id) {
            Some(partition) => (partition, None),
            None => {
                let lane = Lane::open(replicas, id, isolation)?;
                (lane.partition().clone(), Some(lane))
            }
        };
        Ok(Self { partition, lane, isolation, locality: Locality::Unknown, reader: Reader::Consumer })
    }

    /// For a consumer that has named its rack.
    #[must_use]
    pub fn with_locality(self, locality: Locality) -> Self {
        Self { locality, ..self }
    }

    pub(super) fn open_for_coordinator(replicas: &Replicas, id: PartitionId) -> Result<Self> {
        Self::open_stored(replicas, id, Isolation::Uncommitted, Reader::Coordinator)
    }

    pub(super) fn open_for_share_group(
        replicas: &Replicas,
        id: PartitionId,
        isolation: Isolation,
    ) -> Result<Self> {
        Self::open_stored(replicas, id, isolation, Reader::ShareGroup)
    }

    fn open_stored(
        replicas: &Replicas,
        id: PartitionId,
        isolation: Isolation,
        reader: Reader,
    ) -> Result<Self> {
        Ok(Self {
            partition: replicas.partition(id)?,
            lane: None,
            isolation,
            locality: Locality::Unknown,
            reader,
        })
    }

    fn may_follow(&self) -> bool {
        self.locality == Locality::SameRack
    }

    /// Decides who may serve records: the leader, and for a consumer in its own rack a follower that is keeping up.
    fn readable(&self) -> Result<Readable> {
        let partition = &self.partition;
        let readable = if self.may_follow() { partition.readable() } else { partition.readable_as_leader() }?;
        self.check_lane(readable.epoch).map(|()| readable)
    }

    /// Decides who may answer anything else: a leader that is sure of its role, and whose log is online.
    pub(super) fn serving(&self) -> Result<Leading> {
        let leading = self.partition.serving()?;
        self.check_lane(leading.epoch).map(|()| leading)
    }

    /// A lane must be opened again in each leader epoch.
    fn check_lane(&self, epoch: LeaderEpoch) -> Result<()> {
        if self.lane.as_ref().is_some_and(|lane| !lane.is_valid_in(epoch)) {
            let message = format!("{} has a new leader epoch, or its lanes are deleted", self.partition);
            return Err(Error::new(ErrorCode::NotLeader, message));
        }
        Ok(())
    }

    /// The further checks on a reader that takes the first offsets that it is told for the partition's end.
    /// `known_epoch` is the leader epoch that it knows of.
    pub(super) fn check_can_begin(&self, known_epoch: Option<LeaderEpoch>) -> Result<()> {
        let partition = &self.partition;
        let epoch = match partition.following().filter(|_| self.may_follow()) {
            // Its reader has had the offsets from the leader.
            Some((_, epoch)) => epoch,
            None => {
                let leading = partition.leading()?;
                // A new leader's high watermark may be behind its predecessor's (KIP-207). Below `min.insync.replicas`
                // that can last any time, and what is known to be committed is better than nothing.
                if !leading.has_current_high_watermark && leading.in_sync >= leading.min_in_sync {
                    return Err(errors::offset_not_available(partition));
                }
                leading.epoch
            }
        };
        if known_epoch.is_some_and(|known| known > epoch) {
            let message = format!("{partition} has a newer leader than this broker knows");
            return Err(Error::new(ErrorCode::NotLeader, message));
        }
        Ok(())
    }

    pub(super) fn offsets(&self, high_watermark: Offset) -> LogOffsets {
        let last_stable_offset = self.partition.log.last_stable_offset(high_watermark);
        LogOffsets { log_start_offset: self.partition.log_start_offset(), last_stable_offset, high_watermark }
    }

    pub fn read(&self, params: ReadParams, effort: &mut Effort) -> Result<ReadResult> {
        let readable = self.readable()?;
        if !readable.is_follower {
            return self.read_visible(&readable, params, effort);
        }
        if params.offset < self.partition.log_start_offset() {
            return Err(self
                .partition
                .refer_to_leader(format_args!("it starts after offset {}", params.offset)));
        }
        self.read_visible(&readable, params, effort).map_err(|error| self.partition.refer_to_leader(error))
    }

    fn read_visible(
        &self,
        readable: &Readable,
        params: ReadParams,
        effort: &mut Effort,
    ) -> Result<ReadResult> {
        let Readable { high_watermark, config, .. } = readable;
        let offsets = self.offsets(*high_watermark);
        let visible_end = offsets.visible_end(self.isolation);
        let only_checks = params.max_bytes == 0 && !params.min_one_batch;
        let range = params.offset..if only_checks { params.offset } else { visible_end };

        let mut result = ReadResult {
            batches: Payload::Memory(Bytes::new()),
            next_offset: params.offset,
            aborted: AbortedTransactions::default(),
            offsets,
            stop: ReadStop::WouldBlock,
        };
        let awaits_mirror = config.mirrored().is_some() && self.partition.awaits_mirror(params.offset)?;
        let downloading = ReadStop::Downloading(self.partition.downloads_seen());
        match &self.lane {
            _ if awaits_mirror => {}
            Some(lane) => read_lane(lane, range, params, effort, downloading, &mut result)?,
            None => match self.read_partition(range, params, effort, &mut result) {
                Err(error) if is_downloading(&error) => result.stop = downloading,
                read => read?,
            },
        }
        if result.next_offset >= visible_end {
            result.stop = ReadStop::CaughtUp;
        }
        let size = result.batches.size();
        if self.reader == Reader::Consumer && size > 0 {
            self.count_traffic(size);
        }
        Ok(result)
    }

    pub(super) fn count_traffic(&self, bytes: usize) {
        self.partition.traffic.read(bytes, matches!(self.locality, Locality::OtherRack(_)));
        self.partition.unreported.read.fetch_add(bytes as u64, Ordering::Relaxed);
    }

    /// Leaves `result` as it is if that would need the disk, and `effort` does not allow it.
    fn read_partition(
        &self,
        range: Range<Offset>,
        params: ReadParams,
        effort: &Effort,
        result: &mut ReadResult,
    ) -> Result<()> {
        let partition = &self.partition;
        // The index of aborted transactions may be on the disk even when the batches are not.
        let recent = if stored::has_aborted(partition, range.clone(), self.isolation) {
            RecentRead::MayBlock
        } else {
            stored::find_recent(partition, range.clone(), if params.zero_copy { params.max_bytes } else { 0 })
        };
        match recent {
            RecentRead::MayBlock if !effort.may_block() => return Ok(()),
            RecentRead::File(records) => {
                result.next_offset = records.next_offset;
                result.batches = Payload::File(records);
            }
            RecentRead::Cached | RecentRead::MayBlock => {
                let request = StoredRead {
                    offsets: range,
                    max_bytes: params.max_bytes,
                    min_one_batch: params.min_one_batch,
                    isolation: self.isolation,
                    is_read_once: self.reader == Reader::Consumer,
                    reads_ahead: true,
                };
                let (mut read, aborted) = stored::read(partition, request)?;
                match params.aborted_batches {
                    AbortedBatches::Listed => result.aborted = aborted,
                    AbortedBatches::Removed => _ = aborted.drop_from(&mut read.bytes),
                }
                result.next_offset = read.next_offset;
                result.batches = Payload::Memory(read.bytes);
            }
        }
        let has_moved = result.next_offset != params.offset;
        let has_room = result.batches.size() <= params.max_bytes / 2;
        result.stop = if has_moved && has_room { ReadStop::SegmentEnd } else { ReadStop::MaxBytes };
        Ok(())
    }

    /// Has `inbox` told once there is something to read at `offset`. Returns false, and asks for nothing, if there is
    /// no need to wait.
    pub(super) fn watch(&self, key: WatchKey, offset: Offset, inbox: &Arc<Inbox<u64>>) -> bool {
        self.partition.watch(key, offset, self.isolation, self.may_follow(), inbox)
    }

    /// As [`watch`](Self::watch), for a read that stopped with [`ReadStop::Downloading`].
    pub(super) fn watch_downloads(&self, key: WatchKey, seen: u64, inbox: &Arc<Inbox<u64>>) -> bool {
        self.partition.watch_downloads(key, seen, self.may_follow(), inbox)
    }

    pub(super) fn unwatch(&self, key: WatchKey) {
        self.partition.unwatch(key);
    }
}

fn read_lane(
    lane: &Lane,
    range: Range<Offset>,
    params: ReadParams,
    effort: &mut Effort,
    downloading: ReadStop,
    result: &mut ReadResult,
) -> Result<()> {
    let read = lane.read(range, params.max_bytes, params.min_one_batch, effort)?;
    result.batches = Payload::Memory(read.batches);
    result.next_offset = read.next_offset;
    result.stop = match read.stop {
        ScanStop::End | ScanStop::Declined | ScanStop::Deleted => ReadStop::MaxBytes,
        ScanStop::Paused => ReadStop::ScanLimit,
        ScanStop::NeedsDisk => ReadStop::WouldBlock,
        ScanStop::Downloading => downloading,
    };
    Ok(())
}
