//! How much one response may hold, by the broker's memory.

use std::sync::Arc;

use crate::admission::{Lease, Pool};

/// Any long poll may return this much, or one batch if that is larger.
const BASIC_BYTES: usize = 256 << 10;

/// How a read counts against `--max-in-flight-bytes` while it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryPolicy {
    /// For reads that are small and never wait for records: each waits its turn for all that it may return.
    ReserveAll,
    /// For reads that may be large, and wait for long: each takes part of what is spare, and returns less if need be.
    TakeSpare,
}

#[derive(Debug)]
pub(super) struct FetchBudget {
    pool: Arc<Pool>,
    policy: MemoryPolicy,
    /// The last response was small, so the next fetch will mostly wait, and should keep no memory from others meanwhile.
    has_caught_up: bool,
}

impl FetchBudget {
    pub(super) fn new(pool: Arc<Pool>, policy: MemoryPolicy) -> Self {
        Self { pool, policy, has_caught_up: false }
    }

    /// Waits while the broker has no room, and returns the most to read.
    pub(super) async fn reserve(&self, min_bytes: usize, max_bytes: usize) -> (usize, Lease) {
        if self.policy == MemoryPolicy::ReserveAll {
            return (max_bytes, self.pool.acquire(max_bytes).await);
        }
        drop(self.pool.acquire(0).await);
        let wanted = if self.has_caught_up && min_bytes <= BASIC_BYTES { 0 } else { max_bytes };
        let granted = wanted.min(self.pool.spare() / 2);
        (granted.max(BASIC_BYTES).min(max_bytes), self.pool.charge(granted))
    }

    pub(super) fn note_response(&mut self, bytes: usize) {
        self.has_caught_up = bytes < BASIC_BYTES / 16;
    }
}
