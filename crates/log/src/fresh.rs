//! Reads of batches that were appended a moment ago, which can go from the page cache to a socket as they are.
//!
//! Such batches were checked on their way in, and have seldom left memory since, so their checksums are left to the
//! client. Anything older, or found to be evicted, takes the ordinary read.

use std::sync::Arc;

use anabranch_record::{BatchHeader, HEADER_LEN, Offset};

use crate::error::Result;
use crate::index::{MARK_INTERVAL, Mark};
use crate::segment::Segment;
use crate::{DiskFile, Log};

/// A batch is fresh for between one and two of these.
const FRESH_PERIOD_MS: i64 = 30_000;
/// Less than this is cheaper to copy than to send with a call of its own.
const MIN_EXTENT_BYTES: u64 = 32 << 10;

/// Whole batches, where they lie in a file.
#[derive(Clone, Debug)]
pub struct Extent {
    pub file: Arc<dyn DiskFile>,
    pub position: u64,
    pub len: usize,
    /// Where the next read goes on.
    pub next_offset: Offset,
}

/// What [`Log::fresh`] found.
#[derive(Debug)]
pub enum Fresh {
    Extent(Extent),
    /// There is little to read, and [`Log::read`] will find it in memory.
    Cached,
    /// [`Log::read`] may have to wait for the disk.
    No,
}

impl Log {
    /// As [`read`](Self::read), for batches that are fresh. It does not wait for the disk, and leaves errors to
    /// that call.
    pub fn fresh(&self, from: Offset, until: Offset, max_bytes: usize) -> Fresh {
        if from >= until {
            return Fresh::Cached;
        }
        let segment =
            self.segment_from(from).filter(|_| from >= self.fresh_from.get().max(self.start_offset()));
        // A compacted segment is a copy that other offsets have left.
        match segment.filter(|segment| segment.id.generation == 0) {
            Some(segment) => self.find_extent(&segment, from, until, max_bytes).unwrap_or(Fresh::No),
            None => Fresh::No,
        }
    }

    /// Whether [`read`](Self::read) will find the batches from this offset on in memory.
    pub fn is_in_memory(&self, from: Offset) -> bool {
        !matches!(self.fresh(from, self.end_offset(), 0), Fresh::No)
    }

    fn find_extent(&self, segment: &Segment, from: Offset, until: Offset, max_bytes: usize) -> Result<Fresh> {
        let (file, block) = (segment.file.opened()?, segment.search(|mark| mark.offset <= from)?);
        // The oldest pages are evicted first, so this one speaks for those after it.
        if !file.is_cached(block.0.position) {
            self.fresh_from.raise(self.end_offset());
            return Ok(Fresh::No);
        }
        if (segment.size() - block.0.position).min(max_bytes as u64) < MIN_EXTENT_BYTES {
            return Ok(Fresh::Cached);
        }
        let start = last_boundary(segment, block, from, u64::MAX)?;
        let limit = start.position.saturating_add(max_bytes as u64);
        let block = segment.search(|mark| mark.offset <= until && mark.position <= limit)?;
        let end = last_boundary(segment, block, until, limit)?;
        Ok(match end.position.saturating_sub(start.position) {
            ..MIN_EXTENT_BYTES => Fresh::Cached,
            len => Fresh::Extent(Extent {
                file,
                position: start.position,
                len: len as usize,
                next_offset: end.offset,
            }),
        })
    }

    /// Ends the freshness of what was already there a period ago.
    pub(crate) fn age(&self, now_ms: i64) {
        let mut period = self.fresh_period.lock();
        if period.is_none_or(|(since_ms, _)| now_ms.abs_diff(since_ms) >= FRESH_PERIOD_MS as u64)
            && let Some((_, end_then)) = period.replace((now_ms, self.end_offset()))
        {
            self.fresh_from.raise(end_then);
        }
    }
}

/// The last boundary between batches in a block that is at or before both `offset` and `position`.
pub(crate) fn last_boundary(
    segment: &Segment,
    (mut mark, next): (Mark, Mark),
    offset: Offset,
    position: u64,
) -> Result<Mark> {
    if mark.offset >= offset || mark == next {
        return Ok(mark);
    }
    // Every batch of a block begins within one interval of its mark.
    let first = mark.position;
    let bytes =
        segment.file.read(first, (next.position - first).min(MARK_INTERVAL + HEADER_LEN as u64) as usize)?;
    while let Some(rest) = bytes.get((mark.position - first) as usize..).filter(|rest| !rest.is_empty()) {
        let header = BatchHeader::parse(rest).map_err(|error| segment.file.damaged(error.to_string()))?;
        if header.next_offset() > offset || mark.position + header.size() as u64 > position {
            break;
        }
        mark.advance(&header);
    }
    Ok(mark)
}
