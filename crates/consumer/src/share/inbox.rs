//! Where the application waits for records, and where those that it has not yet asked for wait for it.

use std::collections::VecDeque;
use std::time::Duration;

use anabranch_api::v1::AcknowledgeType;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::{Confirmation, ShareRecord};
use crate::{Error, Result};

/// A record that the application has not asked for in this time is given back, for another member to take.
const MAX_WAIT: Duration = Duration::from_secs(60);

struct Waiting {
    record: ShareRecord,
    arrived_at: Instant,
    locked_at: Instant,
    renewal: Option<Confirmation>,
}

impl Waiting {
    fn is_still_held(&mut self, now: Instant) -> bool {
        let renewed = self.renewal.as_mut().and_then(Confirmation::try_take);
        if renewed.is_some() {
            self.renewal = None;
        }
        let has_expired = now - self.locked_at >= self.record.lock_duration();
        !has_expired && !self.record.has_lost_its_link() && renewed.is_none_or(|outcome| outcome.is_ok())
    }

    fn renew_at(&self) -> Instant {
        self.locked_at + self.record.lock_duration() / 4
    }
}

#[derive(Default)]
struct State {
    /// A fetch is sent only while this is empty, so it holds at most one response from each leader.
    records: VecDeque<Waiting>,
    /// How many records the application is waiting for.
    wanted: usize,
    /// It is reported once.
    failure: Option<Error>,
    /// Why the member can no longer be in the group. It is reported from then on.
    end: Option<Error>,
}

#[derive(Default)]
pub(super) struct Inbox {
    state: Mutex<State>,
    has_news: Notify,
    is_wanted: Notify,
}

/// The application's demand, which ends when it stops waiting.
struct Demand<'a>(&'a Inbox);

impl Drop for Demand<'_> {
    fn drop(&mut self) {
        self.0.state.lock().wanted = 0;
    }
}

impl Inbox {
    pub(super) fn len(&self) -> usize {
        self.state.lock().records.len()
    }

    pub(super) fn take(&self, max_records: usize) -> Result<Vec<ShareRecord>> {
        let state = &mut *self.state.lock();
        if let Some(error) = state.end.clone().or_else(|| state.failure.take()) {
            return Err(error);
        }
        let now = Instant::now();
        let mut taken = Vec::new();
        while taken.len() < max_records
            && let Some(mut next) = state.records.pop_front()
        {
            if next.is_still_held(now) {
                taken.push(next.record.handed_over());
                state.wanted = 0;
            }
        }
        Ok(taken)
    }

    /// Has `wanted` records fetched if there is none, and returns from 1 to `max_records`.
    pub(super) async fn wait(&self, wanted: usize, max_records: usize) -> Result<Vec<ShareRecord>> {
        let _demand = Demand(self);
        loop {
            let records = self.take(max_records)?;
            if !records.is_empty() {
                return Ok(records);
            }
            self.state.lock().wanted = wanted;
            self.is_wanted.notify_one();
            self.has_news.notified().await;
        }
    }

    pub(super) async fn until_wanted(&self) {
        self.is_wanted.notified().await;
    }

    /// How many records to fetch now.
    pub(super) fn shortfall(&self) -> usize {
        let state = self.state.lock();
        if state.records.is_empty() { state.wanted } else { 0 }
    }

    pub(super) fn put(&self, records: Vec<ShareRecord>) {
        let now = Instant::now();
        let waiting = |record| Waiting { record, arrived_at: now, locked_at: now, renewal: None };
        self.state.lock().records.extend(records.into_iter().map(waiting));
        self.has_news.notify_one();
    }

    pub(super) fn give_all_back(&self) {
        self.state.lock().records.clear();
    }

    pub(super) fn fail(&self, error: Error) {
        self.state.lock().failure = Some(error);
        self.has_news.notify_one();
    }

    pub(super) fn end(&self, error: Error) {
        self.state.lock().end = Some(error);
        self.has_news.notify_one();
    }

    /// Renews the locks that are due, and returns when the next is.
    pub(super) fn renew_locks(&self, now: Instant) -> Option<Instant> {
        let records = &mut self.state.lock().records;
        records.retain_mut(|waiting| waiting.is_still_held(now) && now - waiting.arrived_at < MAX_WAIT);
        for waiting in records.iter_mut().filter(|waiting| waiting.renew_at() <= now) {
            waiting.renewal = Some(waiting.record.acknowledge_quietly(AcknowledgeType::Renew));
            waiting.locked_at = now;
        }
        records.iter().map(Waiting::renew_at).min()
    }
}
