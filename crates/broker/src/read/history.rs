//! Reads the records that are only in the bucket, from what has been downloaded. Nothing here waits: a read that lacks a
//! part asks for it, and fails in a way that [`is_downloading`](crate::remote::is_downloading) knows.

use std::ops::Range;
use std::sync::Arc;

use anabranch_api::internal::{Block, Location, Span};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_bucket::{Walk, decode_aborted, decode_index, decode_manifest};
use anabranch_cluster::image::RemoteLog;
use anabranch_log::{AbortedTransaction, AbortedTransactions, Read};
use anabranch_record::{MAX_EXPANDED_BATCH_BYTES, Offset, ProducerId, Records, batches};
use bytes::Bytes;

use super::Isolation;
use super::stored::StoredRead;
use crate::partition::Partition;
use crate::remote::Reading;

/// How many blocks beyond its own a reader has downloaded.
const BLOCKS_AHEAD: usize = 3;

/// A record's offset and timestamp.
type Found = Option<(Offset, i64)>;

/// A partition's copy, while some of its records are nowhere else.
pub(super) struct History<'a> {
    partition: &'a Partition,
    remote: Arc<RemoteLog>,
}

impl<'a> History<'a> {
    pub(super) fn of(partition: &'a Partition) -> Option<Self> {
        let remote = partition.remote.has_history().then(|| partition.remote.log())??;
        remote.has_history().then_some(Self { partition, remote })
    }

    fn part(&self, location: &Location, reading: Reading) -> Result<Bytes> {
        self.partition.remote.cache.get(self.partition.id, location, reading)
    }

    /// Shows the blocks from the one with `from` on, until `visit` has an answer. It leaves out the blocks whose records
    /// are all older than `timestamp`.
    fn find_block<T>(
        &self,
        from: Offset,
        timestamp: i64,
        reading: Reading,
        mut visit: impl FnMut(Block, Location) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let from = from.max(self.remote.start).0;
        let Some(mut walk) = self.remote.manifest().map(Walk::new) else { return Ok(None) };
        let wanted = |span: &Span| span.end_offset > from && span.max_timestamp >= timestamp;
        while let Some((_, index)) = walk.next_from(|page| self.part(page, reading), wanted)? {
            for (block, location) in decode_index(&index, self.part(&index, reading)?)? {
                if block.end_offset > from
                    && block.max_timestamp >= timestamp
                    && let Some(answer) = visit(block, location)?
                {
                    return Ok(Some(answer));
                }
            }
        }
        Ok(None)
    }

    /// The first offset that is not deleted in the block with `offset`.
    pub(super) fn block_start(&self, offset: Offset) -> Result<Offset> {
        let base =
            self.find_block(offset, i64::MIN, Reading::Now, |block, _| Ok(Some(Offset(block.base_offset))))?;
        Ok(base.unwrap_or(offset).max(self.remote.start).min(offset))
    }

    /// As `stored::read`. It stops at the end of a block.
    pub(super) fn read(&self, request: &StoredRead) -> Result<(Read, AbortedTransactions)> {
        let Range { start: from, end: until } = request.offsets;
        let found =
            self.find_block(from, i64::MIN, Reading::Now, |block, location| Ok(Some((block, location))))?;
        let (block, location) = found.filter(|(block, _)| block.base_offset <= from.0).ok_or_else(|| {
            let message = format!(
                "offset {from} is neither in the log nor in the bucket, as far as the metadata knows"
            );
            Error::new(ErrorCode::StorageFailed, message)
        })?;
        let part = self.part(&location, Reading::Now);
        if request.reads_ahead {
            self.read_ahead(Offset(block.end_offset));
        }
        let part = part?;

        let stored = part.slice(..block.batch_bytes as usize);
        let mut read = Read::select(stored.clone(), from..until, request.max_bytes, request.min_one_batch);
        let is_last = |read: &Read| {
            batches(&stored)
                .flatten()
                .last()
                .is_none_or(|last| last.header().next_offset() <= read.next_offset)
        };
        // Compaction or a mirror may have left the block's last offsets without a batch.
        let has_reached_end =
            read.next_offset.0 >= block.end_offset || read.bytes.is_empty() && is_last(&read);
        if has_reached_end {
            read.next_offset = read.next_offset.max(Offset(block.end_offset).min(until));
        }
        if has_reached_end || !request.reads_ahead {
            self.partition.remote.cache.release(&location);
        }
        let mut aborted = Vec::new();
        if request.isolation == Isolation::Committed && !read.bytes.is_empty() {
            for one in decode_aborted(&block, &location, &part)? {
                if one.marker_offset >= from.0 && one.first_offset < read.next_offset.0 {
                    aborted.push(AbortedTransaction::new(
                        ProducerId(one.producer_id),
                        Offset(one.first_offset),
                        Offset(one.marker_offset),
                    ));
                }
            }
        }
        Ok((read, AbortedTransactions::new(aborted)))
    }

    fn read_ahead(&self, from: Offset) {
        let local_start = self.partition.log.log_start_offset();
        let mut count = 0;
        // A part that is lacking has been asked for, and a fault is for the read that comes to it.
        let _ = self.find_block(from, i64::MIN, Reading::Ahead, |block, location| {
            count += 1;
            if block.base_offset < local_start.0 {
                let _ = self.part(&location, Reading::Ahead);
            }
            Ok((count >= BLOCKS_AHEAD).then_some(()))
        });
    }

    /// Offers the offset and timestamp of each of a block's records from `from` on, until `take` wants no more.
    fn scan(
        &self,
        block: &Block,
        location: &Location,
        from: Offset,
        mut take: impl FnMut(Offset, i64) -> bool,
    ) -> Result<()> {
        let stored = self.part(location, Reading::Now)?.slice(..block.batch_bytes as usize);
        self.partition.remote.cache.release(location);
        for batch in batches(&stored).flatten().filter(|batch| batch.header().last_offset() >= from) {
            let header = batch.header();
            let wants_more =
                match Records::decode(stored.slice_ref(batch.as_bytes()), MAX_EXPANDED_BATCH_BYTES) {
                    Ok(records) => records
                        .iter()
                        .flatten()
                        .filter(|record| record.offset >= from)
                        .all(|one| take(one.offset, one.timestamp)),
                    // Only a mirror stores such a batch. Its first offset skips no record.
                    Err(_) => take(header.base_offset.max(from), header.max_timestamp),
                };
            if !wants_more {
                break;
            }
        }
        Ok(())
    }

    /// The first record of the copy from `from` on whose timestamp is at least `timestamp`, unless the log has it too.
    pub(super) fn find_record(&self, from: Offset, timestamp: i64, local_start: Offset) -> Result<Found> {
        let from = from.max(self.remote.start);
        let found = self.find_block(from, timestamp, Reading::Now, |block, location| {
            if block.base_offset >= local_start.0 {
                return Ok(Some(None));
            }
            let mut found = None;
            self.scan(&block, &location, from, |offset, one| {
                found = (one >= timestamp).then_some((offset, one));
                found.is_none()
            })?;
            Ok(found.map(Some))
        })?;
        Ok(found.flatten())
    }

    /// The highest timestamp of the copy's records that are not deleted.
    pub(super) fn max_timestamp(&self) -> Result<i64> {
        let start = self.remote.start;
        let mut highest = -1;
        // At each level only the span with the start offset may owe its timestamp to a deleted record.
        let mut page = self.remote.manifest().cloned();
        while let Some(location) = page.take() {
            for span in decode_manifest(&location, self.part(&location, Reading::Now)?)? {
                if span.base_offset >= start.0 {
                    highest = highest.max(span.max_timestamp);
                } else if span.end_offset > start.0 && span.level > 0 {
                    page = span.location;
                } else if let Some(index) = span.location.filter(|_| span.end_offset > start.0) {
                    highest = highest.max(self.max_timestamp_in(&index)?);
                }
            }
        }
        Ok(highest)
    }

    fn max_timestamp_in(&self, index: &Location) -> Result<i64> {
        let start = self.remote.start;
        let mut highest = -1;
        for (block, location) in decode_index(index, self.part(index, Reading::Now)?)? {
            if block.base_offset >= start.0 {
                highest = highest.max(block.max_timestamp);
            } else if block.end_offset > start.0 {
                self.scan(&block, &location, start, |_, timestamp| {
                    highest = highest.max(timestamp);
                    true
                })?;
            }
        }
        Ok(highest)
    }
}
