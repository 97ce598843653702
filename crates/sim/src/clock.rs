//! A machine's clocks, which follow virtual time. Its wall clock can be set wrong.

use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use anabranch_server::clock::{Clock, TimeSource};

/// The right time at the start.
pub(crate) const EPOCH_MS: i64 = 1_000_000_000_000;

/// Clones are the same machine's.
#[derive(Clone, Debug, Default)]
pub(crate) struct MachineClock {
    /// Shared by all machines.
    virtual_ms: Arc<AtomicI64>,
    error_ms: Arc<AtomicI64>,
}

impl MachineClock {
    pub(crate) fn of_another_machine(&self) -> Self {
        Self { virtual_ms: self.virtual_ms.clone(), error_ms: Arc::default() }
    }

    pub(crate) fn advance_all_to(&self, now_ms: u64) {
        self.virtual_ms.store(now_ms as i64, Relaxed);
    }

    pub(crate) fn error_ms(&self) -> i64 {
        self.error_ms.load(Relaxed)
    }

    pub(crate) fn set_error_ms(&self, error_ms: i64) {
        self.error_ms.store(error_ms, Relaxed);
    }

    /// As a new process on this machine sees it.
    pub(crate) fn for_process(&self, process_id: u64) -> Arc<Clock> {
        Arc::new(Clock::new(self.clone(), process_id.to_string()))
    }
}

impl TimeSource for MachineClock {
    fn wall_ms(&self) -> i64 {
        EPOCH_MS + self.steady_ms() + self.error_ms()
    }

    fn steady_ms(&self) -> i64 {
        self.virtual_ms.load(Relaxed)
    }
}
