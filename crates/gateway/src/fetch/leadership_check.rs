//! Holds back a stream's cursors that lie past the end of their logs, until the metadata service confirms that this
//! broker is up to date. OFFSET_OUT_OF_RANGE makes a consumer reset its offset, and a leader that has been replaced
//! without knowing it lacks the newest records.

use std::collections::HashMap;
use std::mem::take;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use anabranch_broker::Cursor;
use futures_util::FutureExt;
use tokio::task::JoinHandle;

use crate::ops::Gateway;

/// With this many waiting, the stream's requests wait too.
const MAX_WAITING: usize = 10_000;

#[derive(Debug, Default)]
pub(super) struct LeadershipCheck {
    check: Option<JoinHandle<bool>>,
    /// The cursors that came before `check` began.
    covered: HashMap<u64, Cursor>,
    waiting: HashMap<u64, Cursor>,
}

impl LeadershipCheck {
    pub(super) fn add(&mut self, cursor: Cursor) {
        self.waiting.insert(cursor.id, cursor);
    }

    pub(super) fn close(&mut self, id: u64) {
        self.covered.remove(&id);
        self.waiting.remove(&id);
    }

    pub(super) fn is_full(&self) -> bool {
        self.waiting.len() >= MAX_WAITING
    }

    /// The cursors whose check has ended, and whether it found this broker up to date.
    pub(super) fn poll_checked(
        &mut self,
        gateway: &Arc<Gateway>,
        cx: &mut Context<'_>,
    ) -> Poll<(Vec<Cursor>, bool)> {
        if self.check.is_none() && !self.waiting.is_empty() {
            self.covered = take(&mut self.waiting);
            self.check = Some(gateway.clone().catch_up());
            // That made room, and the caller may have requests to read.
            cx.waker().wake_by_ref();
        }
        let Some(check) = &mut self.check else { return Poll::Pending };
        let caught_up = ready!(check.poll_unpin(cx)).unwrap_or(false);
        self.check = None;
        Poll::Ready((take(&mut self.covered).into_values().collect(), caught_up))
    }
}
