//! Reads batches by offset, and finds records by timestamp.

use std::ops::Range;
use std::sync::Arc;

use anabranch_record::{BatchError, BatchHeader, HEADER_LEN, Offset, Records, batches};
use bytes::Bytes;

use crate::disk::pool::Caching;
use crate::error::Result;
use crate::segment::index::MARK_INTERVAL;
use crate::segment::{Segment, Span};
use crate::{Log, ReadError, StoreError};

/// Whole batches, as they are stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Read {
    pub bytes: Bytes,
    /// Where the next read goes on. Even with no bytes it may have moved, over offsets that were compacted.
    pub next_offset: Offset,
}

impl Read {
    fn nothing(next_offset: Offset) -> Self {
        Self { bytes: Bytes::new(), next_offset }
    }

    /// What [`Log::read`] would give of these batches, which were kept outside a log.
    pub fn select(batches: Bytes, offsets: Range<Offset>, max_bytes: usize, at_least_one: bool) -> Self {
        select(batches, Request { from: offsets.start, until: offsets.end, max_bytes, at_least_one })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub(crate) from: Offset,
    pub(crate) until: Offset,
    pub(crate) max_bytes: usize,
    pub(crate) at_least_one: bool,
}

/// The part of the file to read, or `None` if it is clear that not even the first batch fits.
fn locate(segment: &Arc<Segment>, request: Request) -> Result<Option<Span>> {
    let Request { from, until, max_bytes, at_least_one } = request;
    if !at_least_one && max_bytes < HEADER_LEN {
        return Ok(None);
    }
    let span = segment.locate(from, until, max_bytes)?;
    if !at_least_one && span.len() > (max_bytes as u64).saturating_add(4 * MARK_INTERVAL) {
        let first = BatchHeader::parse(&segment.file.read(span.start.position, HEADER_LEN)?);
        if first.is_ok_and(|first| first.last_offset() >= from && first.size() > max_bytes) {
            return Ok(None);
        }
    }
    Ok(Some(span))
}

/// Cuts checked batches down to those that were asked for.
fn select(bytes: Bytes, request: Request) -> Read {
    let mut skipped = 0;
    let mut len = 0;
    let mut next_offset = request.from;
    for batch in batches(&bytes).flatten() {
        let header = batch.header();
        if header.last_offset() < request.from {
            skipped += header.size();
            continue;
        }
        if header.last_offset() >= request.until {
            next_offset = next_offset.max(header.base_offset.min(request.until));
            break;
        }
        if len + header.size() > request.max_bytes && !(len == 0 && request.at_least_one) {
            break;
        }
        len += header.size();
        next_offset = header.next_offset();
    }
    Read { bytes: bytes.slice(skipped..skipped + len), next_offset }
}
pub(crate) fn read_as(log: &Log, caching: Caching, request: Request) -> Result<Read, ReadError> {
    let Request { from, until, .. } = request;
    loop {
        if let Some(reason) = log.offline_reason() {
            return Err(ReadError::Offline(reason));
        }
        let end = log.log_end_offset();
        // The log start offset is read after the segment is chosen. Otherwise a segment that retention has just
        // deleted would look like a compacted gap.
        let segment = log.segments.first_ending_after(from);
        let start = log.log_start_offset();
        if from < start || from > end {
            return Err(ReadError::OutOfRange { offset: from, start, end: end.max(start) });
        }
        let until = until.min(end);
        let Some(segment) = segment.filter(|_| from < until) else {
            return Ok(Read::nothing(from.max(until)));
        };
        let request = Request { until, ..request };
        let read = locate(&segment, request).and_then(|span| match span {
            Some(span) => Ok(select(span.read_as(caching)?, request)),
            None => Ok(Read::nothing(from)),
        });
        if let Some(read) = unless_retired(log, &segment, read)? {
            return Ok(read);
        }
    }
}

/// Implements [`Log::size_from`]. A segment whose index cannot be read counts whole.
pub(crate) fn size_from(log: &Log, offset: Offset) -> u64 {
    let later: Vec<_> = log.segments.read().iter().filter(|one| one.end().offset > offset).cloned().collect();
    let first_block = later.first().and_then(|first| first.search(|mark| mark.offset <= offset).ok());
    let size: u64 = later.iter().map(|segment| segment.size()).sum();
    size.saturating_sub(first_block.map_or(0, |(start, _)| start.position))
}

/// Implements [`Log::offset_of_max_timestamp`].
pub(crate) fn offset_of_max_timestamp(log: &Log, until: Offset) -> Result<Option<(Offset, i64)>, ReadError> {
    let highest = log.segments.read().iter().map(|segment| segment.end().max_timestamp).max();
    let mut high = highest.unwrap_or(0).max(0);
    let mut best = log.offset_for_timestamp(high, until)?;
    // The record with that timestamp may be deleted or not yet visible, and then the next one is searched for.
    let mut low = if best.is_some() { high } else { 0 };
    while low < high {
        let middle = low.midpoint(high);
        match log.offset_for_timestamp(middle, until)? {
            Some((offset, timestamp)) => {
                best = Some((offset, timestamp));
                low = timestamp.saturating_add(1);
            }
            None => high = middle,
        }
    }
    Ok(best)
}

/// Converts the result of reading a segment. `None` means that the segment was removed meanwhile, and the caller
/// should retry.
fn unless_retired<T>(log: &Log, segment: &Segment, result: Result<T>) -> Result<Option<T>, ReadError> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(_) if segment.is_retired() => Ok(None),
        Err(error) => Err(read_failed(log, error)),
    }
}

pub(crate) fn read_failed(log: &Log, error: StoreError) -> ReadError {
    match log.fail(error) {
        StoreError::Offline(reason) => ReadError::Offline(reason),
        error => ReadError::Io(error.to_string().into()),
    }
}

/// The first record in `from..until` whose timestamp is at least `timestamp`: its offset and timestamp.
pub(crate) fn find_record(
    log: &Log,
    mut from: Offset,
    until: Offset,
    timestamp: i64,
) -> Result<Option<(Offset, i64)>, ReadError> {
    loop {
        if let Some(reason) = log.offline_reason() {
            return Err(ReadError::Offline(reason));
        }
        from = from.max(log.log_start_offset());
        let Some(segment) = log.segments.first_ending_after(from).filter(|_| from < until) else {
            return Ok(None);
        };
        match unless_retired(log, &segment, search_block(log, &segment, from, timestamp))? {
            Some(BlockSearch::Found(offset, timestamp)) => {
                return Ok((offset < until).then_some((offset, timestamp)));
            }
            Some(BlockSearch::ContinueFrom(next)) => from = next,
            None => {}
        }
    }
}

/// Searches the first block that can hold a match. Without one, gives the offset to go on from.
fn search_block(log: &Log, segment: &Arc<Segment>, from: Offset, timestamp: i64) -> Result<BlockSearch> {
    let (start, end) = segment.search(|mark| mark.offset <= from || mark.max_timestamp < timestamp)?;
    let bytes = Span { segment: segment.clone(), start, end }.read()?;
    for batch in batches(&bytes).flatten() {
        if batch.header().last_offset() < from || batch.header().max_timestamp < timestamp {
            continue;
        }
        let damaged =
            |error| segment.file.damaged(format!("at offset {}, {error}", batch.header().base_offset));
        let limit = log.env.options.max_expanded_bytes;
        let records = match Records::decode(bytes.slice_ref(batch.as_bytes()), limit) {
            // Only a mirror stores such a batch. Its first offset skips no record.
            Err(BatchError::ExpandsTooFar { .. }) => {
                return Ok(BlockSearch::Found(
                    batch.header().base_offset.max(from),
                    batch.header().max_timestamp,
                ));
            }
            records => records.map_err(damaged)?,
        };
        for record in records.iter() {
            let record = record.map_err(damaged)?;
            if record.offset >= from && record.timestamp >= timestamp {
                return Ok(BlockSearch::Found(record.offset, record.timestamp));
            }
        }
    }
    Ok(BlockSearch::ContinueFrom(end.offset))
}

/// The outcome of searching the batches between two index marks.
enum BlockSearch {
    /// A record's offset and timestamp.
    Found(Offset, i64),
    ContinueFrom(Offset),
}
