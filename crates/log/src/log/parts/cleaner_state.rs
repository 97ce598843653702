//! How far the cleaner has compacted a log, and which tombstones it may remove.

use anabranch_record::Offset;
use bytes::BufMut;
use parking_lot::{Mutex, MutexGuard};

use crate::codec::{Decoder, put_optional};
use crate::log::parts::offsets::AtomicOffset;

#[derive(Debug)]
pub(crate) struct CleanerState {
    /// Held by whoever removes or replaces the log's oldest segments.
    segments: Mutex<()>,
    progress: Mutex<CleanerProgress>,
    /// Every replica has the records before this offset.
    replicated_offset: AtomicOffset,
    /// The offset after the last tombstone or marker that was removed.
    tombstones_removed_before: AtomicOffset,
}

impl CleanerState {
    pub(crate) fn new(progress: CleanerProgress, tombstones_removed_before: Offset) -> Self {
        Self {
            segments: Mutex::new(()),
            progress: Mutex::new(progress),
            replicated_offset: AtomicOffset::new(Offset::MAX),
            tombstones_removed_before: AtomicOffset::new(tombstones_removed_before),
        }
    }

    pub(crate) fn lock_segments(&self) -> MutexGuard<'_, ()> {
        self.segments.lock()
    }

    /// `None` during a pass of the cleaner.
    pub(crate) fn try_lock_segments(&self) -> Option<MutexGuard<'_, ()>> {
        self.segments.try_lock()
    }

    pub(crate) fn progress(&self) -> CleanerProgress {
        *self.progress.lock()
    }

    /// Records a pass that succeeded, and ends any backoff.
    pub(crate) fn finish_pass(&self, first_dirty_offset: Offset, next_delete_horizon_ms: Option<i64>) {
        *self.progress.lock() =
            CleanerProgress { first_dirty_offset, next_delete_horizon_ms, ..CleanerProgress::default() };
    }

    pub(crate) fn back_off_until(&self, retry_at_ms: i64) {
        self.progress.lock().retry_at_ms = retry_at_ms;
    }

    pub(crate) fn replicated_offset(&self) -> Offset {
        self.replicated_offset.get()
    }

    pub(crate) fn set_replicated_offset(&self, offset: Offset) {
        self.replicated_offset.set(offset);
    }

    pub(crate) fn tombstones_removed_before(&self) -> Offset {
        self.tombstones_removed_before.get()
    }

    /// Notes that a tombstone or marker just before `offset` was removed. Returns whether none later was known.
    pub(crate) fn note_removed_before(&self, offset: Offset) -> bool {
        self.tombstones_removed_before.raise(offset)
    }
}

/// How far a log has been compacted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CleanerProgress {
    /// Before this offset no key occurs twice. Kafka keeps it in `cleaner-offset-checkpoint`.
    pub(crate) first_dirty_offset: Offset,
    /// The earliest delete horizon (KIP-534) of a tombstone before `first_dirty_offset`.
    pub(crate) next_delete_horizon_ms: Option<i64>,
    /// After a failure, when to try again. This is not stored.
    pub(crate) retry_at_ms: i64,
}

impl Default for CleanerProgress {
    fn default() -> Self {
        Self { first_dirty_offset: Offset::ZERO, next_delete_horizon_ms: None, retry_at_ms: i64::MIN }
    }
}

impl CleanerProgress {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put_i64(self.first_dirty_offset.0);
        put_optional(out, self.next_delete_horizon_ms);
    }

    pub(crate) fn decode(from: &mut Decoder<'_>) -> Option<Self> {
        Some(Self {
            first_dirty_offset: from.offset()?,
            next_delete_horizon_ms: from.optional()?,
            ..Self::default()
        })
    }
}
