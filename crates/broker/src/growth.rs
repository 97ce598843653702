//! A bound on the memory that batches gain when they are put into their topic's codec.
//!
//! A client is charged for a batch as it sent it, and a hundred bytes of zstd can be a megabyte as stored. So what batches
//! have gained is counted until they are written, and no more are expanded while that is over the limit.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

const MAX_GROWN_BYTES: usize = 16 << 20;

#[derive(Debug, Default)]
pub(crate) struct Growth {
    bytes: Mutex<usize>,
    written: Condvar,
}

/// What one batch gained. It counts until this is dropped.
#[derive(Debug)]
pub(crate) struct Grown {
    growth: Arc<Growth>,
    bytes: usize,
}

impl Growth {
    pub(crate) fn charge(self: &Arc<Self>, sent_bytes: usize, stored_bytes: usize) -> Option<Grown> {
        let bytes = stored_bytes.checked_sub(sent_bytes).filter(|bytes| *bytes > 0)?;
        *self.bytes.lock() += bytes;
        Some(Grown { growth: self.clone(), bytes })
    }

    pub(crate) fn is_full(&self) -> bool {
        *self.bytes.lock() >= MAX_GROWN_BYTES
    }

    /// Blocks until the writers have made room. The caller must first have given them all of its own batches.
    pub(crate) fn wait_for_room(&self) {
        self.written.wait_while(&mut self.bytes.lock(), |bytes| *bytes >= MAX_GROWN_BYTES);
    }
}

impl Drop for Grown {
    fn drop(&mut self) {
        *self.growth.bytes.lock() -= self.bytes;
        self.growth.written.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_batches_gained_counts_and_only_until_they_are_written() {
        let growth = Arc::new(Growth::default());
        assert!(growth.charge(2 * MAX_GROWN_BYTES, MAX_GROWN_BYTES).is_none());
        let _first = growth.charge(100, MAX_GROWN_BYTES);
        assert!(!growth.is_full());
        let second = growth.charge(100, 200);
        assert!(growth.is_full());
        std::thread::scope(|scope| {
            scope.spawn(|| drop(second));
            growth.wait_for_room();
            assert!(!growth.is_full());
        });
    }
}
