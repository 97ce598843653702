//! A log's segments, and their total size.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use anabranch_record::Offset;
use parking_lot::{RwLock, RwLockReadGuard};

use crate::segment::index::Mark;
use crate::segment::{Segment, Span};

#[derive(Debug)]
pub(crate) struct LogSegments {
    /// In offset order, and never empty: the last one is the active segment.
    list: RwLock<Vec<Arc<Segment>>>,
    size_bytes: AtomicU64,
    dirty_bytes: AtomicU64,
}

impl LogSegments {
    pub(crate) fn new(list: Vec<Arc<Segment>>) -> Self {
        Self {
            size_bytes: AtomicU64::new(total_size(&list)),
            dirty_bytes: AtomicU64::new(0),
            list: RwLock::new(list),
        }
    }

    /// Locks the list for reading.
    pub(crate) fn read(&self) -> RwLockReadGuard<'_, Vec<Arc<Segment>>> {
        self.list.read()
    }

    pub(crate) fn size_bytes(&self) -> u64 {
        self.size_bytes.load(SeqCst)
    }

    /// Counts bytes that were appended to the active segment.
    pub(crate) fn count_append(&self, bytes: u64) {
        self.size_bytes.fetch_add(bytes, SeqCst);
        self.add_dirty_bytes(bytes);
    }

    /// Makes an empty segment the active one.
    pub(crate) fn push(&self, segment: Arc<Segment>) {
        self.list.write().push(segment);
    }

    /// Replaces the only segment of an empty log by another empty one.
    pub(crate) fn reset(&self, segment: Arc<Segment>) {
        *self.list.write() = vec![segment];
    }

    /// Counts the change in size that [`replace_oldest`](Self::replace_oldest) is about to make.
    pub(crate) fn count_replacement(&self, old: &[Arc<Segment>], cleaned: &[Arc<Segment>]) {
        self.size_bytes.fetch_add(total_size(cleaned), SeqCst);
        self.size_bytes.fetch_sub(total_size(old), SeqCst);
    }

    /// Replaces the first `count` segments by the cleaner's output.
    pub(crate) fn replace_oldest(&self, count: usize, cleaned: Vec<Arc<Segment>>) {
        self.list.write().splice(..count, cleaned);
    }

    /// Makes `last`, a shortened copy of one of the segments, the active one. Retires and returns its original and
    /// the segments after that.
    pub(crate) fn truncate_to(&self, last: &Arc<Segment>) -> Vec<Arc<Segment>> {
        let mut segments = self.list.write();
        let place = segments.partition_point(|segment| segment.id.base < last.id.base);
        let removed: Vec<_> = segments.splice(place.., [last.clone()]).collect();
        drop(segments);
        removed.iter().for_each(|segment| segment.retire());
        self.size_bytes.fetch_sub(total_size(&removed) - last.size(), SeqCst);
        removed
    }

    /// Takes out the segments that end at or before `limit`, except the active one. `None` if there are none.
    pub(crate) fn detach_before(&self, limit: Offset) -> Option<Vec<Arc<Segment>>> {
        let count = |segments: &[Arc<Segment>]| {
            segments[..segments.len() - 1].iter().take_while(|segment| segment.end().offset <= limit).count()
        };
        if count(&self.list.read()) == 0 {
            return None;
        }
        let mut segments = self.list.write();
        let count = count(&segments);
        let detached: Vec<_> = segments.drain(..count).collect();
        drop(segments);
        self.size_bytes.fetch_sub(total_size(&detached), SeqCst);
        Some(detached)
    }

    /// The segment that takes the appends.
    pub(crate) fn active(&self) -> Arc<Segment> {
        self.list.read().last().expect("a log has a segment").clone()
    }

    /// The first segment with a batch that ends after `offset`.
    pub(crate) fn first_ending_after(&self, offset: Offset) -> Option<Arc<Segment>> {
        let segments = self.list.read();
        let holder = segments.partition_point(|segment| segment.id.base <= offset).saturating_sub(1);
        let has_more = |segment: &&Arc<Segment>| {
            let end = segment.end();
            end.offset > offset && end.position > 0
        };
        segments[holder..].iter().find(has_more).cloned()
    }

    /// What is not durable yet, oldest first.
    pub(crate) fn unsynced(&self) -> Vec<Span> {
        let mut spans = Vec::new();
        for segment in self.list.read().iter().rev() {
            let state = segment.state.read();
            if state.synced.position < state.end.position {
                spans.push(Span { segment: segment.clone(), start: state.synced, end: state.end });
            }
            if state.synced.position > 0 {
                break;
            }
        }
        spans.reverse();
        spans
    }

    /// The segments whose files are not durable up to their ends, oldest first.
    pub(crate) fn unflushed(&self) -> Vec<(Arc<Segment>, Mark)> {
        let mut segments = Vec::new();
        for segment in self.list.read().iter().rev() {
            let state = segment.state.read();
            if state.flushed < state.end.position {
                segments.push((segment.clone(), state.end));
            }
            if state.flushed > 0 {
                break;
            }
        }
        segments.reverse();
        segments
    }

    /// How much has been appended since the disk was last asked to write the segments.
    pub(crate) fn dirty_bytes(&self) -> u64 {
        self.dirty_bytes.load(SeqCst)
    }

    pub(crate) fn take_dirty_bytes(&self) -> u64 {
        self.dirty_bytes.swap(0, SeqCst)
    }

    pub(crate) fn add_dirty_bytes(&self, bytes: u64) {
        self.dirty_bytes.fetch_add(bytes, SeqCst);
    }

    /// Gives the time `now_ms` to appends that have none: those that recovery found, and those made while the clock
    /// was not trusted.
    pub(crate) fn set_missing_append_times(&self, now_ms: i64) {
        for segment in self.list.read().iter() {
            let mut state = segment.state.write();
            if state.end.position > 0 {
                state.first_append_ms.get_or_insert(now_ms);
                state.last_append_ms.get_or_insert(now_ms);
            }
        }
    }
}

fn total_size(segments: &[Arc<Segment>]) -> u64 {
    segments.iter().map(|segment| segment.size()).sum()
}
