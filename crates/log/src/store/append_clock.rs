//! Decides whether the time of an append may be stored.
//!
//! An append stamped by a clock that is behind would look old once the clock is corrected, and its producer would
//! expire too soon. So while the clock is not trusted an append gets no time, and maintenance fills one in later.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};

/// An append may have read the clock somewhat before maintenance did.
const SLACK_MS: i64 = 60_000;

#[derive(Debug)]
pub(crate) struct AppendClock {
    /// Earlier times are not trusted.
    earliest_ms: AtomicI64,
    has_missing_times: AtomicBool,
}

impl Default for AppendClock {
    fn default() -> Self {
        Self { earliest_ms: AtomicI64::new(i64::MIN), has_missing_times: AtomicBool::new(true) }
    }
}

impl AppendClock {
    /// `now_ms`, if it can be trusted.
    pub(crate) fn if_trusted(&self, now_ms: i64) -> Option<i64> {
        (now_ms >= self.earliest_ms.load(Relaxed)).then_some(now_ms)
    }

    pub(crate) fn trust_clock(&self, now_ms: i64) {
        self.earliest_ms.store(now_ms.saturating_sub(SLACK_MS), Relaxed);
    }

    pub(crate) fn distrust_clock(&self) {
        self.earliest_ms.store(i64::MAX, Relaxed);
    }

    /// Notes an append without a time. Call it under the lock of the segment that took the append.
    pub(crate) fn note_missing_time(&self) {
        self.has_missing_times.store(true, Relaxed);
    }

    /// Whether an append may have been left without a time since the last call.
    pub(crate) fn take_missing_times(&self) -> bool {
        self.has_missing_times.swap(false, Relaxed)
    }
}
