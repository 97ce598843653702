//! A log's offsets, which readers get without a lock.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::SeqCst;

use anabranch_record::Offset;

/// Each offset only advances, except in a truncation.
#[derive(Debug)]
pub(crate) struct LogOffsets {
    log_start: AtomicOffset,
    log_end: AtomicOffset,
    synced: AtomicOffset,
    high_watermark: AtomicOffset,
}

impl LogOffsets {
    /// The offsets of a log that is synced to its end.
    pub(crate) fn new(log_start: Offset, log_end: Offset, high_watermark: Offset) -> Self {
        Self {
            log_start: AtomicOffset::new(log_start),
            log_end: AtomicOffset::new(log_end),
            synced: AtomicOffset::new(log_end),
            high_watermark: AtomicOffset::new(high_watermark),
        }
    }

    #[inline]
    pub(crate) fn log_start(&self) -> Offset {
        self.log_start.get()
    }

    #[inline]
    pub(crate) fn log_end(&self) -> Offset {
        self.log_end.get()
    }

    #[inline]
    pub(crate) fn synced(&self) -> Offset {
        self.synced.get()
    }

    #[inline]
    pub(crate) fn high_watermark(&self) -> Offset {
        self.high_watermark.get()
    }

    /// Returns whether the offset moved.
    pub(crate) fn advance_log_start(&self, offset: Offset) -> bool {
        self.log_start.raise(offset)
    }

    pub(crate) fn advance_log_end(&self, offset: Offset) {
        self.log_end.raise(offset);
    }

    pub(crate) fn advance_synced(&self, offset: Offset) {
        self.synced.raise(offset);
    }

    /// Advances the high watermark, at most to the log end offset. Returns whether it moved.
    pub(crate) fn advance_high_watermark(&self, offset: Offset) -> bool {
        self.high_watermark.raise(offset.min(self.log_end()))
    }

    /// Moves an empty log to `offset`. The end moves first, so no reader sees another offset beyond it.
    pub(crate) fn start_at(&self, offset: Offset) {
        self.log_end.raise(offset);
        self.synced.raise(offset);
        self.log_start.raise(offset);
    }

    /// Shortens a log that is fully synced. The end moves last, so no reader sees the synced offset beyond it.
    pub(crate) fn truncate_to(&self, log_end: Offset) {
        self.synced.set(log_end);
        self.log_end.set(log_end);
    }
}

#[derive(Debug)]
pub(crate) struct AtomicOffset(AtomicI64);

impl AtomicOffset {
    pub(crate) fn new(offset: Offset) -> Self {
        Self(AtomicI64::new(offset.0))
    }

    #[inline]
    pub(crate) fn get(&self) -> Offset {
        Offset(self.0.load(SeqCst))
    }

    pub(crate) fn set(&self, offset: Offset) {
        self.0.store(offset.0, SeqCst);
    }

    /// Returns whether it moved.
    pub(crate) fn raise(&self, offset: Offset) -> bool {
        self.0.fetch_max(offset.0, SeqCst) < offset.0
    }
}
