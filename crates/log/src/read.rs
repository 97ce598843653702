//! Reads batches by offset, and finds records by time.

use std::sync::Arc;

use anabranch_record::{BatchHeader, HEADER_LEN, Offset, Records, batches};
use bytes::Bytes;

use crate::error::{Result, StoreError};
use crate::index::MARK_INTERVAL;
use crate::pool::Caching;
use crate::segment::{Segment, Span};
use crate::{Log, ReadError};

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
}

#[derive(Clone, Copy)]
struct Request {
    from: Offset,
    until: Offset,
    max_bytes: usize,
    at_least_one: bool,
}

impl Log {
    /// Reads the batch that holds `from`, or else the next one, and those after it that end before `until`.
    ///
    /// The result is at most `max_bytes`, except that `at_least_one` lets the first batch be any size. It
    /// may stop early, as at the end of a segment: there is more while `next_offset` is below `until`.
    /// Damage takes the log offline.
    pub fn read(
        &self,
        from: Offset,
        until: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Result<Read, ReadError> {
        self.read_as(Caching::Keep, Request { from, until, max_bytes, at_least_one })
    }

    /// As [`read`](Self::read), for a reader that goes through the log once. What has left memory is not brought back,
    /// where it would push out what the readers at the log's end need.
    pub fn read_in_passing(
        &self,
        from: Offset,
        until: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Result<Read, ReadError> {
        self.read_as(Caching::Pass, Request { from, until, max_bytes, at_least_one })
    }

    fn read_as(&self, caching: Caching, request: Request) -> Result<Read, ReadError> {
        let Request { from, until, .. } = request;
        loop {
            if let Some(reason) = self.offline_reason() {
                return Err(ReadError::Offline(reason));
            }
            let end = self.end_offset();
            // The start is checked after the segment is chosen, or retention could pass for a gap.
            let segment = self.segment_from(from);
            let start = self.start_offset();
            if from < start || from > end {
                return Err(ReadError::OutOfRange { offset: from, start, end: end.max(start) });
            }
            let until = until.min(end);
            let Some(segment) = segment.filter(|_| from < until) else {
                return Ok(Read::nothing(from.max(until)));
            };
            let request = Request { until, ..request };
            let read = locate(&segment, request).and_then(|span| match span {
                Some(span) => Ok(select(span.read_as(caching)?.into(), request)),
                None => Ok(Read::nothing(from)),
            });
            if let Some(read) = self.judge(&segment, read)? {
                return Ok(read);
            }
        }
    }

    /// The first record before `until` whose timestamp is at least `timestamp`: its offset and timestamp.
    pub fn offset_for_time(&self, timestamp: i64, until: Offset) -> Result<Option<(Offset, i64)>, ReadError> {
        self.find_record(Offset::ZERO, until, timestamp)
    }

    /// The first of the records before `until` that have the highest timestamp: its offset and timestamp.
    pub fn newest_record(&self, until: Offset) -> Result<Option<(Offset, i64)>, ReadError> {
        let highest = self.segments.read().iter().map(|segment| segment.end().max_timestamp).max();
        let mut high = highest.unwrap_or(0).max(0);
        let mut best = self.offset_for_time(high, until)?;
        // The record with that timestamp may be deleted or not yet visible, and then the next one is searched for.
        let mut low = if best.is_some() { high } else { 0 };
        while low < high {
            let middle = low.midpoint(high);
            match self.offset_for_time(middle, until)? {
                Some(found) => (best, low) = (Some(found), found.1.saturating_add(1)),
                None => high = middle,
            }
        }
        Ok(best)
    }

    /// The timestamp of the first record at or after `offset`.
    pub fn timestamp_at(&self, offset: Offset) -> Result<Option<i64>, ReadError> {
        Ok(self.find_record(offset, Offset::MAX, i64::MIN)?.map(|(_, timestamp)| timestamp))
    }

    /// The first segment with a batch that ends after `offset`.
    pub(crate) fn segment_from(&self, offset: Offset) -> Option<Arc<Segment>> {
        let segments = self.segments.read();
        let holder = segments.partition_point(|segment| segment.id.base <= offset).saturating_sub(1);
        let has_more = |segment: &&Arc<Segment>| {
            let end = segment.end();
            end.offset > offset && end.position > 0
        };
        segments[holder..].iter().find(has_more).cloned()
    }

    /// Passes on what came from a segment. `None` means that it was removed meanwhile, so look again.
    fn judge<T>(&self, segment: &Segment, result: Result<T>) -> Result<Option<T>, ReadError> {
        match result {
            Ok(value) => Ok(Some(value)),
            Err(_) if segment.is_retired() => Ok(None),
            Err(error) => Err(self.read_failed(error)),
        }
    }

    pub(crate) fn read_failed(&self, error: StoreError) -> ReadError {
        match self.fail(error) {
            StoreError::Offline(reason) => ReadError::Offline(reason),
            error => ReadError::Io(error.to_string().into()),
        }
    }

    fn find_record(
        &self,
        mut from: Offset,
        until: Offset,
        timestamp: i64,
    ) -> Result<Option<(Offset, i64)>, ReadError> {
        loop {
            if let Some(reason) = self.offline_reason() {
                return Err(ReadError::Offline(reason));
            }
            from = from.max(self.start_offset());
            let Some(segment) = self.segment_from(from).filter(|_| from < until) else { return Ok(None) };
            match self.judge(&segment, self.search_block(&segment, from, timestamp))? {
                Some(Ok(found)) => return Ok(Some(found).filter(|&(offset, _)| offset < until)),
                Some(Err(next)) => from = next,
                None => {}
            }
        }
    }

    /// Searches the first block that can hold a match. Without one, gives the offset to go on from.
    fn search_block(
        &self,
        segment: &Arc<Segment>,
        from: Offset,
        timestamp: i64,
    ) -> Result<Result<(Offset, i64), Offset>> {
        let (start, end) = segment.search(|mark| mark.offset <= from || mark.max_timestamp < timestamp)?;
        let bytes = Bytes::from(Span { segment: segment.clone(), start, end }.read()?);
        for batch in batches(&bytes).flatten() {
            if batch.header().last_offset() < from || batch.header().max_timestamp < timestamp {
                continue;
            }
            let damaged =
                |error| segment.file.damaged(format!("at offset {}, {error}", batch.header().base_offset));
            let limit = self.root.options.max_expanded_bytes;
            for record in Records::decode(bytes.slice_ref(batch.as_bytes()), limit).map_err(damaged)?.iter() {
                let record = record.map_err(damaged)?;
                if record.offset >= from && record.timestamp >= timestamp {
                    return Ok(Ok((record.offset, record.timestamp)));
                }
            }
        }
        Ok(Err(end.offset))
    }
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
    let (mut skipped, mut len, mut next_offset) = (0, 0, request.from);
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
