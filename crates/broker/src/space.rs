//! Stops clients from filling the last of the disk, which the cluster needs for its own state.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_log::Store;
use anabranch_server::Reserve;
use parking_lot::Mutex;

/// The disk is measured again after this much has been written.
const MEASURE_EVERY_BYTES: u64 = 16 << 20;
/// A disk counts as full with less than the first to spare, or once a write is refused, and until it has the second.
const FULL_BELOW_BYTES: u64 = 1 << 20;
const ROOM_AGAIN_BYTES: u64 = 16 << 20;

/// Every method but [`problem`](Self::problem) blocks on the disk.
#[derive(Debug)]
pub(crate) struct DiskSpace {
    store: Arc<Store>,
    reserve: Option<Reserve>,
    broker: NodeId,
    min_free_bytes: u64,
    state: Mutex<State>,
    /// Other brokers lead in this one's place meanwhile, so it changes seldom.
    is_full: AtomicBool,
}

#[derive(Debug, Default)]
struct State {
    /// What may be written before the next measurement.
    allowance_bytes: u64,
    is_refusing: bool,
}

impl DiskSpace {
    pub(crate) fn new(
        store: Arc<Store>,
        reserve: Option<Reserve>,
        broker: NodeId,
        min_free_bytes: u64,
    ) -> Self {
        Self {
            store,
            reserve,
            broker,
            min_free_bytes,
            state: Mutex::default(),
            is_full: AtomicBool::new(false),
        }
    }

    /// Whether clients may write this much.
    pub(crate) fn admit(&self, bytes: u64) -> Result<()> {
        let mut state = self.state.lock();
        if state.allowance_bytes < bytes {
            // If it cannot be measured, the write itself will tell.
            let free = self.store.available_bytes().unwrap_or(u64::MAX);
            let spare = free.saturating_sub(self.min_free_bytes);
            let was_full = std::mem::replace(&mut state.is_refusing, spare < bytes);
            if state.is_refusing {
                self.is_full.store(true, Relaxed);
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
        if let Some(Err(error)) = self.reserve.as_ref().map(Reserve::make_room) {
            tracing::warn!("cannot adjust the disk reserve: {error}");
        }
    }

    /// Other programs use the disk too, so an allowance does not last. The reserve is refilled when it can be.
    pub(crate) fn review(&self) {
        self.state.lock().allowance_bytes = 0;
        let Ok(free) = self.store.available_bytes() else { return };
        match free.saturating_sub(self.min_free_bytes) {
            ..FULL_BELOW_BYTES => self.is_full.store(true, Relaxed),
            FULL_BELOW_BYTES..ROOM_AGAIN_BYTES => {}
            ROOM_AGAIN_BYTES.. => self.is_full.store(false, Relaxed),
        }
        if free > self.min_free_bytes {
            self.make_room();
        }
    }

    /// Whether the space to spare is below a tenth of what the logs take, or below the least that is kept free.
    pub(crate) fn is_filling(&self) -> bool {
        let Ok(free) = self.store.available_bytes() else { return false };
        free.saturating_sub(self.min_free_bytes) < (self.used_bytes() / 10).max(self.min_free_bytes)
    }

    /// How much the logs could take in all.
    pub(crate) fn capacity_bytes(&self) -> u64 {
        let free = self.store.available_bytes().unwrap_or(u64::MAX);
        free.saturating_sub(self.min_free_bytes).saturating_add(self.used_bytes())
    }

    fn used_bytes(&self) -> u64 {
        self.store.logs().iter().map(|log| log.size_bytes()).sum()
    }

    /// What the cluster's health is to say, if the disk is full.
    pub(crate) fn problem(&self) -> Option<String> {
        self.is_full.load(Relaxed).then(|| {
            let dir = self.store.dir().display();
            format!("the disk of {dir} is full; free some space, or delete records or topics")
        })
    }
}
