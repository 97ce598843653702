//! How a log differs from its entry in the last checkpoint.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use anabranch_record::Offset;

use crate::LogId;
use crate::log::parts::offsets::AtomicOffset;
use crate::store::env::StoreEnv;
use crate::store::pending::PendingFlag;

#[derive(Debug)]
pub(crate) struct CheckpointState {
    /// Whether the log has changed since its last snapshot.
    dirty: AtomicBool,
    maintenance: PendingFlag,
    /// The base offset of the active segment in the last checkpoint. Recovery reads no earlier segment.
    recovery_point: AtomicOffset,
    /// Counts the changes that recovery could not rebuild from batches, such as a gap in the offsets.
    requested: AtomicU64,
    /// How many of `requested` a checkpoint on disk covers.
    completed: AtomicU64,
    /// Recovery ignores the log's entries in journal files before this number, since a truncation came after them.
    journal_from: AtomicU64,
}

impl CheckpointState {
    pub(crate) fn new(recovery_point: Offset, journal_from: u64) -> Self {
        Self {
            dirty: AtomicBool::new(false),
            maintenance: PendingFlag::default(),
            recovery_point: AtomicOffset::new(recovery_point),
            requested: AtomicU64::new(0),
            completed: AtomicU64::new(0),
            journal_from: AtomicU64::new(journal_from),
        }
    }

    pub(crate) fn mark_dirty(&self, env: &StoreEnv, id: LogId) {
        self.dirty.store(true, SeqCst);
        self.request_maintenance(env, id);
    }

    /// Call it before taking a snapshot, so that a concurrent change marks the log dirty again.
    pub(crate) fn clear_dirty(&self) {
        self.dirty.store(false, SeqCst);
    }

    /// Has the next maintenance call visit the log.
    pub(crate) fn request_maintenance(&self, env: &StoreEnv, id: LogId) {
        env.dirty_logs.insert(id, &self.maintenance);
    }

    /// Asks for a checkpoint at the next maintenance call.
    pub(crate) fn request(&self, env: &StoreEnv, id: LogId) {
        self.requested.fetch_add(1, SeqCst);
        self.mark_dirty(env, id);
    }

    /// The number of requests so far, for [`complete`](Self::complete).
    pub(crate) fn requests(&self) -> u64 {
        self.requested.load(SeqCst)
    }

    pub(crate) fn is_requested(&self) -> bool {
        self.requested.load(SeqCst) > self.completed.load(SeqCst)
    }

    pub(crate) fn needs_snapshot(&self) -> bool {
        self.dirty.load(SeqCst) || self.is_requested()
    }

    /// Notes that a snapshot, taken after `requests` requests, is on disk. Returns whether one of them was waiting.
    pub(crate) fn complete(&self, recovery_point: Offset, requests: u64) -> bool {
        self.recovery_point.raise(recovery_point);
        self.completed.fetch_max(requests, SeqCst) < requests
    }

    pub(crate) fn recovery_point(&self) -> Offset {
        self.recovery_point.get()
    }

    /// Moves the recovery point back, if a truncation has made an earlier segment the active one.
    pub(crate) fn truncate_to(&self, active_base: Offset) {
        self.recovery_point.set(self.recovery_point.get().min(active_base));
    }

    pub(crate) fn journal_from(&self) -> u64 {
        self.journal_from.load(SeqCst)
    }

    pub(crate) fn set_journal_from(&self, number: u64) {
        self.journal_from.store(number, SeqCst);
    }
}
