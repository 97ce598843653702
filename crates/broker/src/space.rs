//! Stops clients from filling the last of the disk, which the cluster needs for its own state.

use std::sync::Arc;

use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_log::Store;
use anabranch_service::Reserve;
use parking_lot::Mutex;

/// The disk is measured again after this much has been written.
const MEASURE_EVERY_BYTES: u64 = 16 << 20;

/// Every method blocks on the disk.
#[derive(Debug)]
pub(crate) struct Space {
    store: Arc<Store>,
    reserve: Reserve,
    broker: NodeId,
    min_free_bytes: u64,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// What may be written before the next measurement.
    allowance_bytes: u64,
    full: bool,
}

impl Space {
    pub(crate) fn new(store: Arc<Store>, reserve: Reserve, broker: NodeId, min_free_bytes: u64) -> Self {
        Self { store, reserve, broker, min_free_bytes, state: Mutex::default() }
    }

    /// Whether clients may write this much.
    pub(crate) fn admit(&self, bytes: u64) -> Result<()> {
        let mut state = self.state.lock();
        if state.allowance_bytes < bytes {
            // If it cannot be measured, the write itself will tell.
            let free = self.store.available_bytes().unwrap_or(u64::MAX);
            let spare = free.saturating_sub(self.min_free_bytes);
            let was_full = std::mem::replace(&mut state.full, spare < bytes);
            if state.full {
                let message = format!(
                    "the disk of broker {} is full: {free} bytes are free, and it keeps {} for itself; free some \
                     space, or delete records or topics",
                    self.broker, self.min_free_bytes
                );
                if !was_full {
                    tracing::error!("refusing writes: {message}");
                }
                return Err(Error::new(ErrorCode::DiskFull, message));
            }
            if was_full {
                tracing::info!("the disk has room again");
            }
            state.allowance_bytes = spare.min(MEASURE_EVERY_BYTES.max(bytes));
        }
        state.allowance_bytes -= bytes;
        Ok(())
    }

    /// For the cluster's own writes, which may use what was held back.
    pub(crate) fn make_room(&self) {
        if let Err(error) = self.reserve.make_room() {
            tracing::warn!("cannot adjust the disk reserve: {error}");
        }
    }

    /// Other programs use the disk too, so an allowance does not last. The reserve is refilled when it can be.
    pub(crate) fn review(&self) {
        self.state.lock().allowance_bytes = 0;
        if self.store.available_bytes().is_ok_and(|free| free > self.min_free_bytes) {
            self.make_room();
        }
    }
}
