//! Where stored batches come from. Nothing else in `read` calls a log's read methods, or looks in the bucket.
//!
//! What lies before the log is read from the partition's `history`, if it has one. Such a read never waits for a download.

#![expect(clippy::disallowed_methods, reason = "this is the one place")]

use std::ops::Range;

use anabranch_api::{Error, Result};
use anabranch_log::{AbortedTransactions, Read, ReadError, RecentRead};
use anabranch_record::{Offset, drop_gap_fillers};
use bytes::Bytes;

use super::Isolation;
use super::history::History;
use crate::errors;
use crate::partition::Partition;

#[derive(Clone, Debug)]
pub(super) struct StoredRead {
    /// For [`Isolation::Committed`] it ends at or before the last stable offset.
    pub(super) offsets: Range<Offset>,
    pub(super) max_bytes: usize,
    /// The first batch may be larger than `max_bytes`.
    pub(super) min_one_batch: bool,
    pub(super) isolation: Isolation,
    /// Nobody is expected to read these batches again, so they must not push the log's end out of the page cache.
    pub(super) is_read_once: bool,
    /// The reader is expected to go on from where this read ends.
    pub(super) reads_ahead: bool,
}

/// Whole batches, and for a reader of committed records the aborted transactions among them. It may wait for the disk.
pub(super) fn read(partition: &Partition, request: StoredRead) -> Result<(Read, AbortedTransactions)> {
    let from = request.offsets.start;
    let start = partition.log_start_offset();
    if from < start {
        let end = partition.log.log_end_offset();
        return Err(explain(partition, ReadError::OutOfRange { offset: from, start, end }));
    }
    let local = read_log(partition, request.clone());
    // Asked after the read, since the log may have dropped the records just before it.
    match History::of(partition).filter(|_| local.is_err() && is_in_history(partition, from)) {
        Some(_) if request.offsets.is_empty() => {
            Ok((Read { bytes: Bytes::new(), next_offset: from }, AbortedTransactions::default()))
        }
        Some(history) => history.read(&request).map_err(|error| error.context(partition)),
        None => local,
    }
}

/// Whether the record at `offset` is only in the bucket.
#[inline]
pub(super) fn is_in_history(partition: &Partition, offset: Offset) -> bool {
    partition.remote.has_history()
        && (partition.log_start_offset()..partition.log.log_start_offset()).contains(&offset)
}

/// The lowest offset from which a reader comes to `offset` with at most one block from the bucket.
pub(super) fn download_start(partition: &Partition, offset: Offset) -> Result<Offset> {
    match History::of(partition).filter(|_| is_in_history(partition, offset)) {
        Some(history) => history.block_start(offset).map_err(|error| error.context(partition)),
        None => Ok(partition.log.log_start_offset().max(partition.log_start_offset()).min(offset)),
    }
}

/// Batches for the bucket, with the aborted transactions among them.
pub(crate) fn read_to_upload(
    partition: &Partition,
    offsets: Range<Offset>,
    max_bytes: usize,
) -> Result<(Read, AbortedTransactions)> {
    let isolation = Isolation::Committed;
    read_log(
        partition,
        StoredRead {
            offsets,
            max_bytes,
            min_one_batch: true,
            isolation,
            is_read_once: true,
            reads_ahead: false,
        },
    )
}

fn read_log(partition: &Partition, request: StoredRead) -> Result<(Read, AbortedTransactions)> {
    let StoredRead { offsets, max_bytes, min_one_batch, isolation, is_read_once, .. } = request;
    let log = &partition.log;
    let Range { start: from, end: until } = offsets;
    let none_aborted = |read| (read, AbortedTransactions::default());
    let read = if has_aborted(partition, from..until, isolation) {
        log.read_committed(from, until, max_bytes, min_one_batch)
    } else if is_read_once {
        log.read_uncached(from, until, max_bytes, min_one_batch).map(none_aborted)
    } else {
        log.read(from, until, max_bytes, min_one_batch).map(none_aborted)
    };
    let (mut read, aborted) = read.map_err(|error| explain(partition, error))?;
    drop_gap_fillers(&mut read.bytes);
    Ok((read, aborted))
}

/// The batch that holds `offset`, committed or not. It is empty if there is none.
pub(crate) fn batch_at(partition: &Partition, offset: Offset) -> Result<Bytes> {
    if offset < partition.log.log_start_offset() {
        return Ok(Bytes::new());
    }
    let offsets = offset..offset + 1;
    let isolation = Isolation::Uncommitted;
    let request = StoredRead {
        offsets,
        max_bytes: 0,
        min_one_batch: true,
        isolation,
        is_read_once: false,
        reads_ahead: false,
    };
    Ok(read(partition, request)?.0.bytes)
}

/// Where the first aborted transaction that reaches into `offsets` begins. It reads all of them.
pub(crate) fn aborted_from(partition: &Partition, offsets: Range<Offset>) -> Result<Option<Offset>> {
    let isolation = Isolation::Committed;
    let request = StoredRead {
        offsets,
        max_bytes: 64 << 20,
        min_one_batch: true,
        isolation,
        is_read_once: false,
        reads_ahead: false,
    };
    Ok(read(partition, request)?.1.iter().map(|aborted| aborted.first_offset).min())
}

/// Whether this reader may need the aborted transaction index for these offsets.
pub(super) fn has_aborted(partition: &Partition, offsets: Range<Offset>, isolation: Isolation) -> bool {
    isolation == Isolation::Committed
        && !offsets.is_empty()
        && (is_in_history(partition, offsets.start) || partition.log.has_aborted(offsets))
}

/// Finds up to `max_bytes` of recent batches in the page cache. It never waits for the disk.
pub(super) fn find_recent(partition: &Partition, offsets: Range<Offset>, max_bytes: usize) -> RecentRead {
    // Records that are deleted may stay in the log for a moment, and `read` refuses those.
    if offsets.start < partition.log_start_offset() && !offsets.is_empty() {
        return RecentRead::MayBlock;
    }
    partition.log.read_recent(offsets.start, offsets.end, max_bytes)
}

/// Whether the batches at these offsets are in the page cache.
pub(super) fn is_in_memory(partition: &Partition, offsets: Range<Offset>) -> bool {
    !matches!(find_recent(partition, offsets, 0), RecentRead::MayBlock)
}

/// The offset and timestamp of the first record before `until` whose timestamp is at least `timestamp`.
pub(super) fn offset_for_timestamp(
    partition: &Partition,
    timestamp: i64,
    until: Offset,
) -> Result<Option<(Offset, i64)>> {
    loop {
        let local_start = partition.log.log_start_offset();
        if let Some(found) = find_in_history(partition, Offset::ZERO, timestamp, local_start)? {
            return Ok(Some(found).filter(|(offset, _)| *offset < until));
        }
        let found = partition
            .log
            .offset_for_timestamp(timestamp, until)
            .map_err(|error| explain(partition, error))?;
        // Otherwise the record may have left the log between the two searches.
        if !partition.remote.has_history() || partition.log.log_start_offset() == local_start {
            return Ok(found);
        }
    }
}

fn find_in_history(
    partition: &Partition,
    from: Offset,
    timestamp: i64,
    local_start: Offset,
) -> Result<Option<(Offset, i64)>> {
    let Some(history) =
        History::of(partition).filter(|_| from.max(partition.log_start_offset()) < local_start)
    else {
        return Ok(None);
    };
    history.find_record(from, timestamp, local_start).map_err(|error| error.context(partition))
}

/// The offset and timestamp of the first record before `until` with the highest timestamp (KIP-734).
pub(super) fn offset_of_max_timestamp(partition: &Partition, until: Offset) -> Result<Option<(Offset, i64)>> {
    let local = partition.log.offset_of_max_timestamp(until).map_err(|error| explain(partition, error))?;
    let Some(history) = History::of(partition) else { return Ok(local) };
    let highest = history.max_timestamp().map_err(|error| error.context(partition))?;
    if highest < local.map_or(0, |(_, timestamp)| timestamp) {
        return Ok(local);
    }
    offset_for_timestamp(partition, highest, until)
}

/// The timestamp of the first record at or after `offset`.
pub(super) fn timestamp_at(partition: &Partition, offset: Offset) -> Result<Option<i64>> {
    match find_in_history(partition, offset, i64::MIN, partition.log.log_start_offset())? {
        Some((_, timestamp)) => Ok(Some(timestamp)),
        None => partition.log.timestamp_at(offset).map_err(|error| explain(partition, error)),
    }
}

pub(super) fn explain(partition: &Partition, mut error: ReadError) -> Error {
    if let ReadError::OutOfRange { start, .. } = &mut error {
        *start = partition.log_start_offset();
    }
    partition.explain(errors::from_read(error))
}
