//! Tracks which batches were appended so recently that they should still be in the page cache.

use anabranch_record::Offset;
use parking_lot::Mutex;

use crate::log::parts::offsets::{AtomicOffset, LogOffsets};

/// A batch counts as recent for between one and two of these.
const PERIOD_MS: i64 = 30_000;

#[derive(Debug)]
pub(crate) struct RecentBatches {
    first_offset: AtomicOffset,
    /// When the current period began, and the log end offset then.
    period: Mutex<Option<(i64, Offset)>>,
}

impl RecentBatches {
    pub(crate) fn new(log_end: Offset) -> Self {
        Self { first_offset: AtomicOffset::new(log_end), period: Mutex::new(None) }
    }

    /// The batches from this offset on are recent.
    pub(crate) fn first_offset(&self) -> Offset {
        self.first_offset.get()
    }

    pub(crate) fn expire_before(&self, offset: Offset) {
        self.first_offset.raise(offset);
    }

    /// Expires the batches that were already in the log a period ago.
    pub(crate) fn expire(&self, offsets: &LogOffsets, now_ms: i64) {
        let mut period = self.period.lock();
        if period.is_none_or(|(since_ms, _)| now_ms.abs_diff(since_ms) >= PERIOD_MS as u64)
            && let Some((_, end_then)) = period.replace((now_ms, offsets.log_end()))
        {
            self.expire_before(end_then);
        }
    }
}
