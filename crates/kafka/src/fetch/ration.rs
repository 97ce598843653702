//! How much one fetch may return, by the broker's memory and the client's quota.

use std::sync::Arc;
use std::time::Duration;

use anabranch_cluster::security::Direction;
use anabranch_gateway::admission::{Lease, Pool};

use crate::call::Call;

/// Any fetch may return this much, or one batch if that is larger.
const BASIC_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub(crate) struct Ration {
    pool: Arc<Pool>,
    /// Its last fetch found little, so this one will mostly wait, and should keep no memory from others meanwhile.
    has_caught_up: bool,
    /// How long the client must pause after the last fetch.
    pub(crate) pause: Duration,
}

impl Ration {
    pub(crate) fn new(pool: Arc<Pool>) -> Self {
        Self { pool, has_caught_up: false, pause: Duration::ZERO }
    }

    /// Waits while the broker has no room, and returns the most to read.
    pub(super) async fn reserve(&self, call: &Call, min_bytes: usize, max_bytes: usize) -> (usize, Lease) {
        drop(self.pool.acquire(0).await);
        let max_bytes =
            max_bytes.min(call.gateway.quota(&call.caller, Direction::Fetch).unwrap_or(usize::MAX));
        let wanted = if self.has_caught_up && min_bytes <= BASIC_BYTES { 0 } else { max_bytes };
        let granted = wanted.min(self.pool.spare() / 2);
        (granted.max(BASIC_BYTES).min(max_bytes), self.pool.charge(granted))
    }

    pub(super) fn settle(&mut self, call: &Call, bytes: usize) -> Duration {
        self.has_caught_up = bytes < BASIC_BYTES / 16;
        self.pause = call.gateway.throttle(&call.caller, Direction::Fetch, bytes);
        self.pause
    }
}
