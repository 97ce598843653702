//! The logs that periodic work is to look at, so that it need not look at them all.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

use crate::LogId;

#[derive(Debug, Default)]
pub(crate) struct Agenda {
    /// How often it has been taken.
    round: AtomicU64,
    ids: Mutex<BTreeSet<LogId>>,
}

/// The first round of an [`Agenda`] that a log has not been put on. It spares a busy log the lock.
#[derive(Debug, Default)]
pub(crate) struct Entry(AtomicU64);

impl Agenda {
    /// What was done to the log before this call is seen after a [`take`](Self::take) that returns it.
    #[inline]
    pub(crate) fn put(&self, id: LogId, entry: &Entry) {
        let round = self.round.load(SeqCst);
        if entry.0.load(SeqCst) <= round {
            let mut ids = self.ids.lock();
            entry.0.store(self.round.load(SeqCst) + 1, SeqCst);
            ids.insert(id);
        }
    }

    pub(crate) fn take(&self) -> BTreeSet<LogId> {
        let mut ids = self.ids.lock();
        self.round.fetch_add(1, SeqCst);
        std::mem::take(&mut ids)
    }
}
