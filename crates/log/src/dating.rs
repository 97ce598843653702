//! Which times may be stored as those of appends.
//!
//! An append that was dated by a clock that is behind would look old once the clock is right, and its producer would
//! be forgotten too soon. So while the clock is in doubt an append has no time, and maintenance dates it later.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};

/// An append may have read the clock somewhat before maintenance did.
const SLACK_MS: i64 = 60_000;

#[derive(Debug)]
pub(crate) struct Dating {
    /// A time before this one is not believed.
    earliest_ms: AtomicI64,
    has_undated: AtomicBool,
}

impl Default for Dating {
    fn default() -> Self {
        Self { earliest_ms: AtomicI64::new(i64::MIN), has_undated: AtomicBool::new(true) }
    }
}

impl Dating {
    pub(crate) fn believe(&self, now_ms: i64) -> Option<i64> {
        (now_ms >= self.earliest_ms.load(Relaxed)).then_some(now_ms)
    }

    pub(crate) fn trust_clock(&self, now_ms: i64) {
        self.earliest_ms.store(now_ms.saturating_sub(SLACK_MS), Relaxed);
    }

    pub(crate) fn doubt_clock(&self) {
        self.earliest_ms.store(i64::MAX, Relaxed);
    }

    /// Call it under the lock of the segment that took the append.
    pub(crate) fn note_undated(&self) {
        self.has_undated.store(true, Relaxed);
    }

    /// Whether something may have been left without a time since the last call.
    pub(crate) fn take_undated(&self) -> bool {
        self.has_undated.swap(false, Relaxed)
    }
}
