//! Where stored batches come from. Nothing else in `read` calls a log's read methods, so another place to find
//! batches, such as a cache or a bucket, is added here.

#![expect(clippy::disallowed_methods, reason = "this is the one place")]

use std::ops::Range;

use anabranch_api::{Error, Result};
use anabranch_log::{AbortedTransactions, Read, ReadError, RecentRead};
use anabranch_record::{Offset, drop_gap_fillers};
use bytes::Bytes;

use super::Isolation;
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
}

/// Whole batches, and for a reader of committed records the aborted transactions among them. It may wait for the disk.
pub(super) fn read(partition: &Partition, request: StoredRead) -> Result<(Read, AbortedTransactions)> {
    let StoredRead { offsets, max_bytes, min_one_batch, isolation, is_read_once } = request;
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
    let request = StoredRead { offsets, max_bytes: 0, min_one_batch: true, isolation, is_read_once: false };
    Ok(read(partition, request)?.0.bytes)
}

/// Where the first aborted transaction that reaches into `offsets` begins. It reads all of them.
pub(crate) fn aborted_from(partition: &Partition, offsets: Range<Offset>) -> Result<Option<Offset>> {
    let isolation = Isolation::Committed;
    let request =
        StoredRead { offsets, max_bytes: 64 << 20, min_one_batch: true, isolation, is_read_once: false };
    Ok(read(partition, request)?.1.iter().map(|aborted| aborted.first_offset).min())
}

/// Whether this reader needs the aborted transaction index for these offsets.
pub(super) fn has_aborted(partition: &Partition, offsets: Range<Offset>, isolation: Isolation) -> bool {
    isolation == Isolation::Committed && !offsets.is_empty() && partition.log.has_aborted(offsets)
}

/// Finds up to `max_bytes` of recent batches in the page cache. It never waits for the disk.
pub(super) fn find_recent(partition: &Partition, offsets: Range<Offset>, max_bytes: usize) -> RecentRead {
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
    partition.log.offset_for_timestamp(timestamp, until).map_err(|error| explain(partition, error))
}

/// The offset and timestamp of the first record before `until` with the highest timestamp (KIP-734).
pub(super) fn offset_of_max_timestamp(partition: &Partition, until: Offset) -> Result<Option<(Offset, i64)>> {
    partition.log.offset_of_max_timestamp(until).map_err(|error| explain(partition, error))
}

/// The timestamp of the first record at or after `offset`.
pub(super) fn timestamp_at(partition: &Partition, offset: Offset) -> Result<Option<i64>> {
    partition.log.timestamp_at(offset).map_err(|error| explain(partition, error))
}

pub(super) fn explain(partition: &Partition, error: ReadError) -> Error {
    partition.explain(errors::from_read(error))
}
