//! A log segment: one file of batches with its index. Finds a range of the file, and reads it with checks.

pub(crate) mod index;

use std::io::IoSlice;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use anabranch_record::{Batch, BatchHeader, HEADER_LEN, Offset, batches};
use bytes::Bytes;
use parking_lot::{Mutex, RwLock};

use crate::disk::pool::{Caching, Pool, PooledFile};
use crate::error::Result;
use crate::layout::{LogFile, SegmentId};
use crate::segment::index::{ENTRY_LEN, Index, MARK_INTERVAL, Mark, search_file, search_memory};

const SCAN_CHUNK_BYTES: u64 = 1 << 20;

#[derive(Debug)]
pub(crate) struct Segment {
    pub(crate) id: SegmentId,
    /// Created by the first write.
    pub(crate) file: PooledFile,
    index_file: PooledFile,
    /// Never held across I/O.
    pub(crate) state: RwLock<SegmentState>,
    /// Lets one reader rebuild the index, and not each that finds it damaged.
    rebuilding: Mutex<()>,
    /// The segment has left its log, so its files may be gone.
    retired: AtomicBool,
}

#[derive(Debug)]
pub(crate) struct SegmentState {
    pub(crate) end: Mark,
    /// Durable up to here, in this file or in the journal.
    pub(crate) synced: Mark,
    /// Durable in this file up to this position. Above 0, so is the file's directory entry.
    pub(crate) flushed: u64,
    pub(crate) index: Index,
    /// The clock at the first and the last append. Recovery cannot know the time, so maintenance fills it in.
    pub(crate) first_append_ms: Option<i64>,
    pub(crate) last_append_ms: Option<i64>,
}

impl SegmentState {
    pub(crate) fn empty(base: Offset) -> Self {
        let start = Mark::start(base);
        let index = Index::default();
        Self { end: start, synced: start, flushed: 0, index, first_append_ms: None, last_append_ms: None }
    }

    /// Indexes a batch that has been written at the end.
    #[inline]
    pub(crate) fn push(&mut self, batch: &BatchHeader) {
        self.index.offer(self.end);
        self.end.advance(batch);
    }

    /// The time that the segment's age counts from: its newest timestamp, or without any, its last append.
    pub(crate) fn newest_ms(&self) -> Option<i64> {
        Some(self.end.max_timestamp).filter(|&timestamp| timestamp >= 0).or(self.last_append_ms)
    }

    pub(crate) fn set_synced(&mut self, mark: Mark) {
        assert!(mark.position <= self.end.position, "a segment is synced only as far as it is written");
        if mark.position > self.synced.position {
            self.synced = mark;
        }
    }

    pub(crate) fn set_flushed(&mut self, mark: Mark) {
        self.set_synced(mark);
        self.flushed = self.flushed.max(mark.position);
    }
}

/// The bytes of a segment between two marks.
#[derive(Debug)]
pub(crate) struct Span {
    pub(crate) segment: Arc<Segment>,
    pub(crate) start: Mark,
    pub(crate) end: Mark,
}

impl Segment {
    pub(crate) fn new(pool: &Arc<Pool>, dir: &Path, id: SegmentId, state: SegmentState) -> Arc<Self> {
        Arc::new(Self {
            id,
            file: pool.file(dir.join(LogFile::Segment(id).name())),
            index_file: pool.file(dir.join(LogFile::Index(id).name())),
            state: RwLock::new(state),
            rebuilding: Mutex::new(()),
            retired: AtomicBool::new(false),
        })
    }

    pub(crate) fn end(&self) -> Mark {
        self.state.read().end
    }

    pub(crate) fn size(&self) -> u64 {
        self.end().position
    }

    /// The neighbouring marks between which `before` turns false. The start counts as before everything,
    /// and if the end is too, it is returned twice.
    pub(crate) fn search(&self, before: impl Fn(&Mark) -> bool) -> Result<(Mark, Mark)> {
        if let Ok(found) = self.search_index(&before) {
            return Ok(found);
        }
        let _rebuild_guard = self.rebuilding.lock();
        self.search_index(&before).or_else(|error| {
            if error.is_out_of_descriptors() {
                return Err(error);
            }
            self.rebuild_index()?;
            self.search_index(&before)
        })
    }

    fn search_index(&self, before: impl Fn(&Mark) -> bool) -> Result<(Mark, Mark)> {
        let state = self.state.read();
        if before(&state.end) {
            return Ok((state.end, state.end));
        }
        let bounds = search_memory(&state.index.recent, (Mark::start(self.id.base), state.end), &before);
        let older = state.index.older;
        drop(state);
        if bounds.0.position > 0 {
            Ok(bounds)
        } else {
            Ok(search_file(&self.index_file, older, bounds, before)?.0)
        }
    }

    fn rebuild_index(&self) -> Result<()> {
        let end = self.end();
        let mut rebuilt = SegmentState::empty(self.id.base);
        self.scan(0, end.position, |batch, _| {
            rebuilt.push(batch);
            true
        })?;
        if rebuilt.end != end {
            return Err(self.file.damaged("its batches are not those that were written"));
        }
        let mut state = self.state.write();
        let mut recent = rebuilt.index.recent;
        recent.extend(state.index.recent.iter().filter(|mark| mark.position >= end.position));
        let durable = recent.partition_point(|mark| mark.position < state.flushed) as u64;
        state.index = Index { older: 0, recent, written: 0 };
        drop(state);
        // On failure the marks stay in memory.
        let _ = self.move_marks_to_file(durable, 1);
        Ok(())
    }

    /// Writes the first `len` marks to the index file, and keeps only the last `keep` of them in memory.
    /// The marks must be of flushed batches. The file is never synced, since it can be rebuilt.
    pub(crate) fn write_index(&self, len: u64, keep: u64) -> Result<()> {
        // A rebuild in progress moves the marks, and a checkpoint need not wait for it.
        let Some(_rebuild_guard) = self.rebuilding.try_lock() else { return Ok(()) };
        self.move_marks_to_file(len, keep)
    }

    fn move_marks_to_file(&self, len: u64, keep: u64) -> Result<()> {
        let state = self.state.read();
        let written = state.index.written;
        let entries = state.index.encode_unwritten(len);
        drop(state);
        if !entries.is_empty() {
            self.index_file.create()?;
            self.index_file.write(written * ENTRY_LEN as u64, &mut [IoSlice::new(&entries)])?;
        }
        self.state.write().index.set_written(len, keep);
        Ok(())
    }

    /// A span that holds the first batch to end after `from`, and then about `max_bytes` of those before
    /// `until`. The segment must have such a first batch.
    pub(crate) fn locate(self: &Arc<Self>, from: Offset, until: Offset, max_bytes: usize) -> Result<Span> {
        let (start, first_end) = self.search(|mark| mark.offset <= from)?;
        let skipped = if start.offset >= from { 0 } else { MARK_INTERVAL };
        let limit = (start.position + skipped).saturating_add(max_bytes as u64);
        let wanted = |mark: &Mark| mark.offset <= until && mark.position <= limit;
        let mut end = first_end;
        if wanted(&first_end) {
            let (within, beyond) = self.search(wanted)?;
            // The next block may begin with wanted batches. It is left for the next read if it is large,
            // since then it mostly holds one batch that is not wanted.
            let complete = within.offset == until || within.position == limit;
            let small = beyond.position - within.position <= 2 * MARK_INTERVAL;
            end = if small && !complete { beyond } else { within };
        }
        Ok(Span { segment: self.clone(), start, end })
    }

    /// Calls `accept` with each whole batch with a right checksum from `position` to `limit`, until there is none or
    /// it returns `false`.
    pub(crate) fn scan(
        &self,
        mut position: u64,
        limit: u64,
        mut accept: impl FnMut(&BatchHeader, &[u8]) -> bool,
    ) -> Result<()> {
        let mut needed = HEADER_LEN as u64;
        while position + needed <= limit {
            let chunk =
                self.file.read(position, needed.max(SCAN_CHUNK_BYTES).min(limit - position) as usize)?;
            let mut rest = &chunk[..];
            needed = loop {
                if rest.len() < HEADER_LEN {
                    break HEADER_LEN as u64;
                }
                let Ok(header) = BatchHeader::parse(rest) else { return Ok(()) };
                let Ok(batch) = Batch::parse(rest) else { break header.size() as u64 };
                if batch.verify_crc().is_err() || !accept(&header, batch.body()) {
                    return Ok(());
                }
                rest = &rest[header.size()..];
                position += header.size() as u64;
            };
        }
        Ok(())
    }

    /// The same files without the batches that end after `offset`. The segment must be flushed and take no appends.
    pub(crate) fn truncated(&self, pool: &Arc<Pool>, dir: &Path, offset: Offset) -> Result<Arc<Self>> {
        let end = last_boundary(self, self.search(|mark| mark.offset <= offset)?, offset, u64::MAX)?;
        let _rebuild_guard = self.rebuilding.lock();
        let is_kept = |mark: &Mark| mark.position < end.position;
        let state = self.state.read();
        let mut index = state.index.clone();
        let old_end = state.end;
        let first_append_ms = state.first_append_ms;
        let last_append_ms = state.last_append_ms;
        drop(state);
        let first_recent = index.recent.first().copied().unwrap_or(old_end);
        index.recent.retain(is_kept);
        if index.recent.is_empty() {
            let bounds = (Mark::start(self.id.base), first_recent);
            let ((last, _), kept) = search_file(&self.index_file, index.older, bounds, is_kept)?;
            index = Index::on_file(kept, (kept > 0).then_some(last));
        }
        index.written = index.written.min(index.len());
        let is_empty = end.position == 0;
        let first_append_ms = first_append_ms.filter(|_| !is_empty);
        let last_append_ms = last_append_ms.filter(|_| !is_empty);
        let state =
            SegmentState { end, synced: end, flushed: end.position, index, first_append_ms, last_append_ms };
        Ok(Self::new(pool, dir, self.id, state))
    }

    /// Durably removes what the files hold beyond the segment's end.
    pub(crate) fn truncate_files(&self) -> Result<()> {
        let marks = self.state.read().index.written;
        for (file, len) in [(&self.file, self.size()), (&self.index_file, marks * ENTRY_LEN as u64)] {
            match file.truncate(len) {
                Err(error) if error.is_not_found() && (len == 0 || file.path() != self.file.path()) => {}
                cut => cut.and_then(|()| file.sync())?,
            }
        }
        Ok(())
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.retired.load(SeqCst)
    }

    /// Closes the files, and tells readers that an error from now on is no damage.
    pub(crate) fn retire(&self) {
        self.retired.store(true, SeqCst);
        self.file.close();
        self.index_file.close();
    }

    pub(crate) fn remove(&self) -> Result<()> {
        self.retire();
        self.index_file.remove()?;
        self.file.remove()
    }
}

impl Span {
    pub(crate) fn len(&self) -> u64 {
        self.end.position - self.start.position
    }

    /// Reads the span in one call, and checks every batch and that together they lead from mark to mark.
    pub(crate) fn read(&self) -> Result<Bytes> {
        self.read_as(Caching::Keep)
    }

    pub(crate) fn read_as(&self, caching: Caching) -> Result<Bytes> {
        let file = &self.segment.file;
        let bytes = file.read_as(caching, self.start.position, self.len() as usize)?;
        let mut mark = self.start;
        for batch in batches(&bytes) {
            match batch.and_then(|batch| batch.verify_crc().map(|()| batch)) {
                Ok(batch) => mark.advance(batch.header()),
                Err(error) => return Err(file.damaged(format!("at byte {}, {error}", mark.position))),
            }
        }
        if mark != self.end {
            let from = self.start.position;
            let to = self.end.position;
            return Err(file.damaged(format!("an offset or epoch between bytes {from} and {to} has changed")));
        }
        Ok(bytes)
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
