//! A share group's reads of a partition: a scan that tells its state machine of the records, and then the picking of
//! those that a member has acquired. Both may wait for the disk.

use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;

use anabranch_api::internal::inspection::Query;
use anabranch_api::internal::{Inspection, LoadShareStateResponse, ShareSummary};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::PartitionId;
use anabranch_cluster::config::{ShareConfig, ShareOffsetReset};
use anabranch_record::{
    BatchBuilder, BatchError, BatchHeader, Compression, HEADER_LEN, LeaderEpoch, MAX_EXPANDED_BATCH_BYTES,
    Offset, Records, batches,
};
use anabranch_server::clock::Clock;
use anabranch_share::{AcquiredRecord, Changes, Now, Scan, ScanRequest, ScannedRecord, SharePartition};
use bytes::Bytes;

use super::{AbortedBatches, Effort, Isolation, LogOffsets, ReadParams, ReadSource, ReadStop};
use crate::inbox::Inbox;
use crate::watchers::WatchKey;
use crate::{Replicas, errors};

const SCAN_BYTES: usize = 256 << 10;
/// How many records past those it was asked for a scan takes, to finish their batch.
const MAX_EXTRA_RECORDS: usize = 1 << 16;
/// Picking reads at least this much at a time, in the hope of the next record too.
const MIN_PICK_BYTES: usize = 16 << 10;

/// What a read came to.
#[derive(Debug)]
pub enum Progress<T> {
    Done(T),
    /// It needs the bucket. The number is that of [`ReadStop::Downloading`].
    Downloading(u64),
}

/// The records that were found, of those asked for.
#[derive(Debug, Default)]
pub struct Picked {
    /// They hold no other record.
    pub batches: Vec<Bytes>,
    pub found: Vec<AcquiredRecord>,
    /// Compaction has removed these.
    pub removed: Vec<i64>,
    /// These are before the log's start, or still on their way from the bucket.
    pub unread: Vec<AcquiredRecord>,
}

/// A partition as one share group reads it, in one leader epoch.
#[derive(Clone, Debug)]
pub struct ShareSource {
    source: ReadSource,
    epoch: LeaderEpoch,
    clock: Arc<Clock>,
}

impl ShareSource {
    pub fn open(replicas: &Replicas, id: PartitionId, config: &ShareConfig) -> Result<Self> {
        let isolation = if config.reads_committed { Isolation::Committed } else { Isolation::Uncommitted };
        let source = ReadSource::open_for_share_group(replicas, id, isolation)?;
        let epoch = source.serving()?.epoch;
        Ok(Self { source, epoch, clock: replicas.clock.clone() })
    }

    /// A wall clock that is in doubt makes no delayed record due.
    pub fn now(&self) -> Now {
        Now { wall_ms: self.clock.earliest_now_ms().unwrap_or(0), steady_ms: self.clock.steady_ms() }
    }

    pub fn leader_epoch(&self) -> LeaderEpoch {
        self.epoch
    }

    /// Fails once this broker does not lead in that epoch.
    pub fn offsets(&self) -> Result<LogOffsets> {
        let leading = self.source.serving()?;
        if leading.epoch != self.epoch {
            let message = format!("{} has a new leader epoch", self.source.partition);
            return Err(Error::new(ErrorCode::NotLeader, message));
        }
        Ok(self.source.offsets(leading.high_watermark))
    }

    pub fn visible_end(&self, offsets: LogOffsets) -> i64 {
        offsets.visible_end(self.source.isolation).0
    }

    /// The state machine that goes on from what the coordinator has stored.
    pub fn resume(
        &self,
        replicas: &Replicas,
        config: ShareConfig,
        stored: LoadShareStateResponse,
    ) -> Result<SharePartition> {
        let partition = &self.source.partition;
        let summary = match stored.summary {
            Some(summary) => summary,
            None => {
                let offset = self.first_offset(replicas, config.offset_reset)?;
                ShareSummary { start_offset: offset, end_offset: offset, ..ShareSummary::default() }
            }
        };
        // After an unclean election, the offsets that were cut off are given to new records.
        let mut log_end = partition.log.log_end_offset().0;
        if let Some(epoch) = summary.end_epoch {
            let inspected = replicas.inspect(self.inspection(Query::EndOfEpoch(epoch)))?;
            log_end = inspected.epoch_end.map_or(log_end, |end| end.end_offset.min(log_end));
        }
        // The log that was looked at must have been this leader's.
        self.offsets()?;
        SharePartition::restore(config, summary, &stored.chunks, log_end)
    }

    fn first_offset(&self, replicas: &Replicas, reset: ShareOffsetReset) -> Result<i64> {
        let query = match reset {
            ShareOffsetReset::Earliest => return Ok(self.offsets()?.log_start_offset.0),
            ShareOffsetReset::Latest => None,
            ShareOffsetReset::ByDuration(ms) => {
                Some(Query::TimestampMs((replicas.clock.now_ms() - ms).max(0)))
            }
        };
        let inspected = replicas.inspect(Inspection { query, ..self.inspection(Query::Earliest(true)) })?;
        let end = match self.source.isolation {
            Isolation::Committed => inspected.stable_offset,
            Isolation::Uncommitted => inspected.high_watermark,
        };
        Ok(inspected.found.map_or(end, |found| found.offset.min(end)))
    }

    fn inspection(&self, query: Query) -> Inspection {
        Inspection { partition: Some(self.source.partition.id.into()), lane: None, query: Some(query) }
    }

    /// What is to be stored next. It fails once the log may be another leader's.
    pub fn take_changes(&self, machine: &mut SharePartition) -> Result<Changes> {
        let mut changes = machine.take_changes();
        let last = Offset(changes.summary.end_offset - 1);
        changes.summary.end_epoch = self.source.partition.log.epoch_for_offset(last).map(|epoch| epoch.0);
        self.offsets().map(|_| changes)
    }

    /// Whole batches from the one that holds `offset`, and where the next read goes on.
    fn read(&self, offset: i64, max_bytes: usize) -> Result<Progress<(Bytes, i64)>> {
        let params = ReadParams {
            offset: Offset(offset),
            max_bytes,
            min_one_batch: true,
            aborted_batches: AbortedBatches::Removed,
            zero_copy: false,
        };
        let result = self.source.read(params, &mut Effort::blocking(0))?;
        self.offsets()?;
        Ok(match result.stop {
            ReadStop::Downloading(seen) => Progress::Downloading(seen),
            _ => Progress::Done((result.batches.expect_memory(), result.next_offset.0)),
        })
    }

    pub fn scan(&self, request: ScanRequest) -> Result<Progress<Scan>> {
        let (bytes, next_offset) = match self.read(request.from, SCAN_BYTES)? {
            Progress::Done(read) => read,
            Progress::Downloading(seen) => return Ok(Progress::Downloading(seen)),
        };
        scan_batches(&bytes, next_offset, request).map(Progress::Done).map_err(|error| self.explain(error))
    }

    /// `wanted` is in order of offset.
    pub fn pick(&self, mut wanted: &[AcquiredRecord]) -> Result<Picked> {
        let mut picked = Picked::default();
        while let Some(first) = wanted.first() {
            if first.offset < self.offsets()?.log_start_offset.0 {
                picked.unread.push(*first);
                wanted = &wanted[1..];
                continue;
            }
            let consecutive =
                wanted.chunk_by(|one, next| next.offset == one.offset + 1).next().unwrap_or_default();
            let bytes: usize = consecutive.iter().map(|record| record.bytes as usize).sum();
            let (bytes, next_offset) = match self.read(first.offset, bytes.max(MIN_PICK_BYTES)) {
                Ok(Progress::Done((bytes, next_offset))) if next_offset > first.offset => {
                    (bytes, next_offset)
                }
                Ok(_) => break,
                Err(error) if error.code() == ErrorCode::OffsetOutOfRange => break,
                Err(error) => return Err(error),
            };
            let (covered, rest) =
                wanted.split_at(wanted.partition_point(|record| record.offset < next_offset));
            pick_from(&bytes, covered, &mut picked).map_err(|error| self.explain(error))?;
            wanted = rest;
        }
        picked.unread.extend(wanted);
        Ok(picked)
    }

    fn explain(&self, error: BatchError) -> Error {
        errors::from_batch(error).context(&self.source.partition)
    }

    pub(crate) fn count_traffic(&self, bytes: usize) {
        self.source.count_traffic(bytes);
    }

    /// Has `inbox` told once there is a record at `offset`. Returns false if there is no need to wait.
    pub(crate) fn watch(&self, key: WatchKey, offset: i64, inbox: &Arc<Inbox<u64>>) -> bool {
        self.source.watch(key, Offset(offset), inbox)
    }

    pub(crate) fn watch_downloads(&self, key: WatchKey, seen: u64, inbox: &Arc<Inbox<u64>>) -> bool {
        self.source.watch_downloads(key, seen, inbox)
    }

    pub(crate) fn unwatch(&self, key: WatchKey) {
        self.source.unwatch(key);
    }
}

/// The batches in `bytes` that hold applications' records.
fn data_batches(bytes: &Bytes) -> impl Iterator<Item = Result<(BatchHeader, Bytes), BatchError>> {
    let all =
        batches(bytes).map(|batch| batch.map(|batch| (*batch.header(), bytes.slice_ref(batch.as_bytes()))));
    all.filter(|batch| !batch.as_ref().is_ok_and(|(header, _)| header.is_control()))
}

fn scan_batches(bytes: &Bytes, next_offset: i64, request: ScanRequest) -> Result<Scan, BatchError> {
    let mut records = Vec::new();
    for batch in data_batches(bytes) {
        let (header, batch) = batch?;
        if records.len() >= request.records {
            return Ok(Scan { records, next_offset: header.base_offset.0 });
        }
        let decoded = Records::decode(batch, MAX_EXPANDED_BATCH_BYTES)?;
        for (index, record) in decoded.iter().enumerate() {
            let record = record?;
            if records.len() >= request.records + MAX_EXTRA_RECORDS {
                return Ok(Scan { records, next_offset: record.offset.0 });
            }
            if record.offset.0 >= request.from {
                records.push(ScannedRecord {
                    offset: record.offset.0,
                    key_hash: record.key.map(hash_of),
                    deliver_at_ms: record.deliver_at_ms(),
                    bytes: record.max_encoded_len() as u32,
                    starts_batch: index == 0,
                });
            }
        }
    }
    Ok(Scan { records, next_offset })
}

fn hash_of(key: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(key);
    hasher.finish()
}

/// `bytes` has all that the log holds at the offsets of `wanted`. A batch that is wanted whole goes as it is stored.
fn pick_from(bytes: &Bytes, mut wanted: &[AcquiredRecord], picked: &mut Picked) -> Result<(), BatchError> {
    let offsets = |records: &[AcquiredRecord]| records.iter().map(|record| record.offset).collect::<Vec<_>>();
    for batch in data_batches(bytes) {
        let (header, batch) = batch?;
        let (before, rest) = wanted.split_at(wanted.partition_point(|one| one.offset < header.base_offset.0));
        let (within, after) = rest.split_at(rest.partition_point(|one| one.offset < header.next_offset().0));
        picked.removed.extend(offsets(before));
        wanted = after;
        let has_no_gaps = header.record_count == header.last_offset_delta + 1;
        if has_no_gaps && within.len() == header.record_count as usize {
            picked.batches.push(batch);
            picked.found.extend(within);
        } else if !within.is_empty() {
            pick_within(batch, within, picked)?;
        }
    }
    picked.removed.extend(offsets(wanted));
    Ok(())
}

fn pick_within(batch: Bytes, wanted: &[AcquiredRecord], picked: &mut Picked) -> Result<(), BatchError> {
    let decoded = Records::decode(batch, MAX_EXPANDED_BATCH_BYTES)?;
    let header = decoded.header();
    let bytes: usize = wanted.iter().map(|record| record.bytes as usize).sum();
    let mut builder = BatchBuilder::rewriting(header, HEADER_LEN + bytes);
    let mut records = decoded.iter().peekable();
    for one in wanted {
        while records
            .next_if(|record| record.as_ref().is_ok_and(|record| record.offset.0 < one.offset))
            .is_some()
        {}
        match records.next_if(|record| !record.as_ref().is_ok_and(|record| record.offset.0 > one.offset)) {
            Some(record) => {
                builder.push_record(&record?);
                picked.found.push(*one);
            }
            None => picked.removed.push(one.offset),
        }
    }
    if !builder.is_empty() {
        // The quickest codec stands in for any.
        let codec =
            if header.compression()? == Compression::None { Compression::None } else { Compression::Lz4 };
        picked.batches.push(builder.finish(codec, None));
    }
    Ok(())
}
