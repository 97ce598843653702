//! A produce stream's credit. It shrinks while the broker is short of memory, so that producers wait with their
//! records, and not the broker.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anabranch_cluster::Caller;
use anabranch_cluster::security::Direction;

use crate::ops::Gateway;

pub(super) const MAX_WINDOW_BYTES: usize = 8 << 20;
const MIN_WINDOW_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub(super) struct Window {
    gateway: Arc<Gateway>,
    /// How many bytes of batches the stream may have unanswered.
    pub(super) bytes: usize,
}

impl Window {
    /// Each further stream begins with less, so that many which begin together fit in memory.
    pub(super) fn open(gateway: Arc<Gateway>, caller: &Caller) -> Self {
        let streams = gateway.producing.fetch_add(1, Relaxed) + 1;
        let fair_bytes = gateway.admission.requests.limit() / (8 * streams);
        Self { bytes: fair_bytes.clamp(MIN_WINDOW_BYTES, ceiling(&gateway, caller)), gateway }
    }

    /// The credit to give back for `answered` bytes, with `unanswered` still to go.
    pub(super) fn replenish(&mut self, caller: &Caller, answered: usize, unanswered: usize) -> usize {
        let wanted = match self.gateway.admission.requests.spare() {
            0 => MIN_WINDOW_BYTES,
            _ if answered + unanswered >= self.bytes / 2 => self.bytes + answered,
            _ => self.bytes,
        };
        // Credit that was given cannot be taken back.
        let kept = self.bytes.saturating_sub(answered);
        let bytes = wanted.min(ceiling(&self.gateway, caller)).max(kept);
        answered + bytes - std::mem::replace(&mut self.bytes, bytes)
    }
}

/// With more than a second of its quota on the way, a client's batches would time out waiting to be read.
fn ceiling(gateway: &Gateway, caller: &Caller) -> usize {
    gateway
        .quota(caller, Direction::Produce)
        .unwrap_or(MAX_WINDOW_BYTES)
        .clamp(MIN_WINDOW_BYTES, MAX_WINDOW_BYTES)
}

impl Drop for Window {
    fn drop(&mut self) {
        self.gateway.producing.fetch_sub(1, Relaxed);
    }
}
