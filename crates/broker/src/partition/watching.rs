//! Who waits for a partition: readers, streams to followers, and readers of its history.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anabranch_record::Offset;

use super::{Partition, Role, State};
use crate::Isolation;
use crate::inbox::{Inbox, Wakers};
use crate::watchers::WatchKey;

impl Partition {
    /// The high watermark for a reader that may wait here, which without `may_follow` is only on the leader.
    fn awaited_high_watermark(&self, state: &State, may_follow: bool) -> Option<Offset> {
        match &state.role {
            Role::Leader(leader) => Some(leader.high_watermark()),
            _ => (may_follow && self.follower_epoch(state).is_ok()).then(|| self.log.high_watermark()),
        }
    }

    /// Asks to be told when there is something at or after `offset`. Returns false, and asks nothing, if there
    /// is no need to wait.
    pub(crate) fn watch(
        &self,
        key: WatchKey,
        offset: Offset,
        isolation: Isolation,
        may_follow: bool,
        inbox: &Arc<Inbox<u64>>,
    ) -> bool {
        let mut state = self.state.lock();
        let end = |high_watermark| match isolation {
            Isolation::Committed => self.log.last_stable_offset(high_watermark),
            Isolation::Uncommitted => high_watermark,
        };
        let waits = self.awaited_high_watermark(&state, may_follow).map(end).is_some_and(|end| end <= offset);
        if waits {
            state.readers.add(key, inbox);
        }
        waits
    }

    /// As [`watch`](Self::watch), for records that need not be committed.
    pub(crate) fn watch_end(&self, key: WatchKey, offset: Offset, inbox: &Arc<Inbox<u64>>) -> bool {
        let mut state = self.state.lock();
        let waits = matches!(state.role, Role::Leader(_)) && self.log.log_end_offset() <= offset;
        if waits {
            state.feeds.add(key, inbox);
        }
        waits
    }

    pub(crate) fn unwatch(&self, key: WatchKey) {
        let mut state = self.state.lock();
        state.readers.remove(key);
        state.feeds.remove(key);
        state.downloading.remove(key);
    }

    #[inline]
    pub(crate) fn downloads_seen(&self) -> u64 {
        self.downloads.load(Ordering::SeqCst)
    }

    /// As [`watch`](Self::watch), for the next download after the first `seen`.
    pub(crate) fn watch_downloads(
        &self,
        key: WatchKey,
        seen: u64,
        may_follow: bool,
        inbox: &Arc<Inbox<u64>>,
    ) -> bool {
        let mut state = self.state.lock();
        let waits =
            self.awaited_high_watermark(&state, may_follow).is_some() && self.downloads_seen() == seen;
        if waits {
            state.downloading.add(key, inbox);
        }
        waits
    }

    pub(crate) fn notify_download(&self, wakers: &mut Wakers) {
        let mut state = self.state.lock();
        self.downloads.fetch_add(1, Ordering::SeqCst);
        state.downloading.notify(wakers);
    }

    /// Has the waiting readers look again.
    pub(crate) fn notify_readers(&self, wakers: &mut Wakers) {
        self.state.lock().readers.notify(wakers);
    }

    /// Has the streams to followers look for news other than records.
    pub(crate) fn notify_feeds(&self, wakers: &mut Wakers) {
        self.state.lock().feeds.notify(wakers);
    }
}
