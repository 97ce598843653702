//! A set of logs that periodic work has to visit, so that it need not visit every log.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

use crate::LogId;

#[derive(Debug, Default)]
pub(crate) struct PendingLogs {
    /// How many times the set has been taken.
    round: AtomicU64,
    ids: Mutex<BTreeSet<LogId>>,
}

/// One log's membership of a [`PendingLogs`]: the first round in which it has not been inserted. A log that is
/// already in the set skips the lock.
#[derive(Debug, Default)]
pub(crate) struct PendingFlag(AtomicU64);

impl PendingLogs {
    /// What was done to the log before this call is seen after a [`take`](Self::take) that returns it.
    #[inline]
    pub(crate) fn insert(&self, id: LogId, flag: &PendingFlag) {
        let round = self.round.load(SeqCst);
        if flag.0.load(SeqCst) <= round {
            let mut ids = self.ids.lock();
            flag.0.store(self.round.load(SeqCst) + 1, SeqCst);
            ids.insert(id);
        }
    }

    pub(crate) fn take(&self) -> BTreeSet<LogId> {
        let mut ids = self.ids.lock();
        self.round.fetch_add(1, SeqCst);
        std::mem::take(&mut ids)
    }
}
