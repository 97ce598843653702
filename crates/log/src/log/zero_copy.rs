//! Zero-copy reads of recently appended batches, which go from the page cache to a socket as they are.
//!
//! Such batches were checked on their way in, and have seldom left memory since, so their checksums are left to the
//! client. Anything older, or found to be evicted, takes the ordinary read.

use std::sync::Arc;

use anabranch_record::Offset;

use crate::error::Result;
use crate::segment::{Segment, last_boundary};
use crate::{DiskFile, Log};

/// Less than this is cheaper to copy than to send with a call of its own.
const MIN_ZERO_COPY_BYTES: u64 = 32 << 10;

/// Whole batches, where they lie in a file.
#[derive(Clone, Debug)]
pub struct FileRecords {
    pub file: Arc<dyn DiskFile>,
    pub position: u64,
    pub len: usize,
    /// Where the next read goes on.
    pub next_offset: Offset,
}

/// What [`Log::read_recent`] found.
#[derive(Debug)]
pub enum RecentRead {
    File(FileRecords),
    /// There is little to read, and [`Log::read`] will find it in memory.
    Cached,
    /// [`Log::read`] may have to wait for the disk.
    MayBlock,
}

/// Implements [`Log::read_recent`].
pub(crate) fn read_recent(log: &Log, from: Offset, until: Offset, max_bytes: usize) -> RecentRead {
    if from >= until {
        return RecentRead::Cached;
    }
    let segment = log
        .segments
        .first_ending_after(from)
        .filter(|_| from >= log.recent.first_offset().max(log.log_start_offset()));
    // The cleaner's segments are rewritten copies, so their batches do not count as recent.
    match segment.filter(|segment| segment.id.generation == 0) {
        Some(segment) => {
            find_file_records(log, &segment, from, until, max_bytes).unwrap_or(RecentRead::MayBlock)
        }
        None => RecentRead::MayBlock,
    }
}

fn find_file_records(
    log: &Log,
    segment: &Segment,
    from: Offset,
    until: Offset,
    max_bytes: usize,
) -> Result<RecentRead> {
    let file = segment.file.opened()?;
    let block = segment.search(|mark| mark.offset <= from)?;
    // The oldest pages are evicted first, so if this page is cached, the later ones should be too.
    if !file.is_cached(block.0.position) {
        log.recent.expire_before(log.log_end_offset());
        return Ok(RecentRead::MayBlock);
    }
    if (segment.size() - block.0.position).min(max_bytes as u64) < MIN_ZERO_COPY_BYTES {
        return Ok(RecentRead::Cached);
    }
    let start = last_boundary(segment, block, from, u64::MAX)?;
    let limit = start.position.saturating_add(max_bytes as u64);
    let block = segment.search(|mark| mark.offset <= until && mark.position <= limit)?;
    let end = last_boundary(segment, block, until, limit)?;
    Ok(match end.position.saturating_sub(start.position) {
        ..MIN_ZERO_COPY_BYTES => RecentRead::Cached,
        len => RecentRead::File(FileRecords {
            file,
            position: start.position,
            len: len as usize,
            next_offset: end.offset,
        }),
    })
}
