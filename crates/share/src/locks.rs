//! Who holds which records, and until when.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// The records of one delivery, or of one renewal, share a lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LockId(u64);

#[derive(Debug)]
struct Lock {
    /// With the deadline, by the steady clock. Absent until the records are sent.
    holder: Option<(Arc<str>, i64)>,
    /// Those that it began with. Some may have left it since.
    offsets: Vec<i64>,
    held: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Locks {
    locks: BTreeMap<LockId, Lock>,
    deadlines: BTreeSet<(i64, LockId)>,
    last_id: u64,
}

impl Locks {
    /// A lock that nobody holds yet, and that does not run out.
    pub(crate) fn create(&mut self, offsets: Vec<i64>) -> LockId {
        self.last_id += 1;
        let id = LockId(self.last_id);
        self.locks.insert(id, Lock { holder: None, held: offsets.len(), offsets });
        id
    }

    pub(crate) fn grant(&mut self, id: LockId, member: &Arc<str>, deadline_ms: i64) {
        if let Some(lock) = self.locks.get_mut(&id) {
            assert!(lock.holder.is_none(), "a lock is granted once");
            lock.holder = Some((member.clone(), deadline_ms));
            self.deadlines.insert((deadline_ms, id));
        }
    }

    pub(crate) fn is_held_by(&self, id: LockId, member: &str) -> bool {
        self.locks[&id].holder.as_ref().is_some_and(|(holder, _)| **holder == *member)
    }

    /// One record has left the lock.
    pub(crate) fn leave(&mut self, id: LockId) {
        let lock = self.locks.get_mut(&id).expect("an acquired record has a lock");
        lock.held -= 1;
        if lock.held == 0
            && let Some(Lock { holder: Some((_, deadline_ms)), .. }) = self.locks.remove(&id)
        {
            self.deadlines.remove(&(deadline_ms, id));
        }
    }

    pub(crate) fn offsets(&self, id: LockId) -> &[i64] {
        self.locks.get(&id).map_or(&[], |lock| &lock.offsets)
    }

    pub(crate) fn held_by(&self, member: &str) -> Vec<LockId> {
        self.locks.keys().copied().filter(|id| self.is_held_by(*id, member)).collect()
    }

    /// The lock that runs out first, and when.
    pub(crate) fn earliest(&self) -> Option<(i64, LockId)> {
        self.deadlines.first().copied()
    }
}
