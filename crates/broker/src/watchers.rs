//! Those who wait for a partition to change.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::inbox::{Inbox, Wakers};

/// A watcher, and one of its cursors.
pub(crate) type WatchKey = (u64, u64);

/// The first half of a [`WatchKey`], which no other watcher has.
pub(crate) fn next_watcher_id() -> u64 {
    static WATCHERS: AtomicU64 = AtomicU64::new(0);
    WATCHERS.fetch_add(1, Ordering::Relaxed)
}

#[derive(Default)]
pub(crate) struct Watchers(BTreeMap<WatchKey, Arc<Inbox<u64>>>);

impl Watchers {
    pub(crate) fn add(&mut self, key: WatchKey, inbox: &Arc<Inbox<u64>>) {
        self.0.insert(key, inbox.clone());
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn remove(&mut self, key: WatchKey) {
        self.0.remove(&key);
    }

    /// Puts each cursor's id in its watcher's inbox, and forgets them all.
    pub(crate) fn notify(&mut self, wakers: &mut Wakers) {
        while let Some(((_, cursor), inbox)) = self.0.pop_first() {
            inbox.put(cursor, wakers);
        }
    }
}
