//! Moves a log's start forward, by age, by size or on request, and removes the segments behind it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use anabranch_record::Offset;

use crate::error::{Context, Result, StoreError};
use crate::layout::LogFile;
use crate::segment::{Segment, SegmentState};
use crate::{Log, LogConfig};

/// However old its timestamps are, a record stays this long after it arrives, unless `retention.ms` is shorter.
const MIN_STAY_MS: i64 = 5 * 60_000;

/// What the age of records is measured by.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ages {
    pub(crate) now_ms: i64,
    /// Records that were there at the start count as arriving then. A machine that boots with a wrong clock has
    /// usually set it right within that time.
    pub(crate) started_ms: i64,
}

impl Ages {
    fn has_expired(self, segment: &SegmentState, retention_ms: i64) -> bool {
        // The distance counts, since a clock that was ahead then may have been put back.
        let has_stayed =
            |since_ms: i64| self.now_ms.abs_diff(since_ms) >= retention_ms.min(MIN_STAY_MS) as u64;
        let age_ms = self.now_ms.saturating_sub(segment.newest_ms().unwrap_or(self.now_ms));
        age_ms > retention_ms && segment.last_append_ms.is_some_and(has_stayed) && has_stayed(self.started_ms)
    }
}

impl Log {
    /// Makes the records before `offset` unreadable, durably, and returns the start offset. The next
    /// maintenance frees the segments that lie wholly before it.
    pub fn delete_before(&self, offset: Offset) -> Result<Offset> {
        let mut has_file = self.has_start_file.lock();
        self.check_online()?;
        let (start, high_watermark) = (self.start_offset(), self.high_watermark());
        if offset > high_watermark {
            return Err(StoreError::BeyondHighWatermark { offset, high_watermark });
        }
        if offset <= start {
            return Ok(start);
        }
        // Otherwise a power failure could leave the log ending before its start.
        if offset > self.synced_offset() {
            self.flush()?;
        }
        let [old, new] = [start, offset].map(|offset| self.dir().join(LogFile::Start(offset).name()));
        if std::mem::take(&mut *has_file) {
            self.root.disk.rename(&old, &new).context("rename", &old)?;
        } else {
            self.root.disk.create(&new).context("create", &new)?;
        }
        self.sync_dir()?;
        *has_file = true;
        self.start.raise(offset);
        self.stir();
        self.mark_dirty();
        Ok(offset)
    }

    /// Moves the start past the segments that have expired: by size, and by age if that is known.
    pub(crate) fn apply_retention(&self, config: &LogConfig, ages: Option<Ages>) -> Result<()> {
        let expired = self.expired_before(config, ages);
        if expired > self.start_offset() {
            self.delete_before(expired)?;
        }
        Ok(())
    }

    /// Seals the active segment if it is old, or lies wholly before the start.
    pub(crate) fn seal_if_due(&self, config: &LogConfig, now_ms: i64) {
        let max_age_ms =
            config.segment_ms.min(if config.compact { config.max_compaction_lag_ms } else { i64::MAX });
        let first_append_ms = self.active().state.read().first_append_ms;
        let is_old = first_append_ms.is_some_and(|first| now_ms.saturating_sub(first) >= max_age_ms);
        if is_old || self.start_offset() == self.end_offset() {
            self.roll(&mut self.writer.lock());
        }
    }

    /// The offset after the leading segments that retention no longer keeps.
    fn expired_before(&self, config: &LogConfig, ages: Option<Ages>) -> Offset {
        let (mut offset, mut size) = (self.start_offset(), self.size_bytes());
        let stable = self.stable_offset(self.high_watermark());
        for segment in self.segments.read().iter() {
            let state = segment.state.read();
            size = size.saturating_sub(state.end.position);
            let too_old = |limit| ages.is_some_and(|ages| ages.has_expired(&state, limit));
            let expired = state.end.offset <= offset
                || config.retention_ms.is_some_and(too_old)
                || config.retention_bytes.is_some_and(|limit| size >= limit);
            if !expired || state.end.offset > stable {
                break;
            }
            offset = offset.max(state.end.offset);
        }
        offset
    }

    /// Whether a sealed segment lies wholly before the start, but is kept for lack of a checkpoint.
    pub(crate) fn removal_awaits_checkpoint(&self) -> bool {
        let (start, checkpointed) = (self.start_offset(), self.checkpointed.get());
        start > checkpointed
            && self.segments.read().iter().any(|s| (checkpointed + 1..=start).contains(&s.id.base))
    }

    /// Takes the segments that lie wholly before the start out of the log. It leaves those that recovery
    /// would still read, since the producers' state must outlive them.
    pub(crate) fn detach_before_start(&self) -> Vec<Arc<Segment>> {
        let limit = self.start_offset().min(self.checkpointed.get());
        let count = |segments: &[Arc<Segment>]| {
            segments[..segments.len() - 1].iter().take_while(|segment| segment.end().offset <= limit).count()
        };
        if count(&self.segments.read()) == 0 {
            return Vec::new();
        }
        let mut segments = self.segments.write();
        let count = count(&segments);
        let detached: Vec<_> = segments.drain(..count).collect();
        drop(segments);
        self.size.fetch_sub(detached.iter().map(|segment| segment.size()).sum(), SeqCst);
        self.epochs.write().forget_before(limit);
        self.mark_dirty();
        detached
    }
}
