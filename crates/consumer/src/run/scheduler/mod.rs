//! Decides which records run, and tells the buffer which are finished. It has no task or clock of its own.
//!
//! A record is taken from the buffer only when there is room to run one, so a window grows only while something
//! at its front is slow. The cost of a record is logarithmic in the window and in the number of partitions.

#[cfg(test)]
mod tests;
mod window;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque};
use std::time::{Duration, Instant};

use self::window::{Sequence, Window, WindowLimit};
use crate::buffer::{Buffer, Slot, SlotId};
use crate::{Error, Record, Result};

/// How often every partition is looked at, for what no single event announces.
const REVIEW_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) concurrency: usize,
    pub(super) window_records: usize,
    pub(super) window_bytes: usize,
    pub(super) first_backoff: Duration,
    pub(super) longest_backoff: Duration,
    pub(super) drain_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            concurrency: 64,
            window_records: 50_000,
            window_bytes: 64 << 20,
            first_backoff: Duration::from_millis(100),
            longest_backoff: Duration::from_secs(10),
            drain_timeout: Duration::from_secs(30),
        }
    }
}

impl Limits {
    fn backoff(&self, failures: u32) -> Duration {
        self.first_backoff.saturating_mul(2u32.saturating_pow(failures - 1)).min(self.longest_backoff)
    }

    fn window_limit(&self, parts: usize) -> WindowLimit {
        WindowLimit { records: self.window_records / parts.max(1), bytes: self.window_bytes / parts.max(1) }
    }
}

/// Names a record in a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RecordId {
    pub(super) slot: SlotId,
    sequence: Sequence,
}

/// An attempt to make. Its outcome must be reported, even if it is cancelled.
#[derive(Debug)]
pub(super) struct Job {
    pub(super) record_id: RecordId,
    pub(super) record: Record,
    /// Counted from 1.
    pub(super) attempt: u32,
}

#[derive(Debug)]
pub(super) enum Outcome {
    /// It was handled, or is stored as a dead letter.
    Finished,
    Retry,
    /// It will never be finished, which ends the run.
    Fatal(Error),
}

/// What the shell must do after a step.
#[derive(Debug, Default)]
pub(super) struct Actions {
    pub(super) start: Vec<Job>,
    /// Partitions whose running attempts no longer count.
    pub(super) cancel: BTreeSet<SlotId>,
    pub(super) end: Option<Result<()>>,
}

#[derive(Debug)]
pub(super) struct Scheduler {
    limits: Limits,
    windows: BTreeMap<SlotId, Window>,
    /// Partitions that may have a record to start, in the order of their turns.
    turns: VecDeque<SlotId>,
    retries: BinaryHeap<Reverse<(Instant, RecordId)>>,
    /// Cancelled attempts count until they have ended.
    running: usize,
    review_interval: Duration,
    review_at: Instant,
    stop_requested: bool,
    /// How the run will end once its windows are drained.
    ending: Option<Result<()>>,
}

impl Scheduler {
    pub(super) fn new(mut limits: Limits, progress_timeout: Duration, now: Instant) -> Self {
        // The group waits for a revoked partition, and for a sign of life, only as long as the progress timeout.
        limits.drain_timeout = limits.drain_timeout.min(progress_timeout / 2);
        Self {
            limits,
            windows: BTreeMap::new(),
            turns: VecDeque::new(),
            retries: BinaryHeap::new(),
            running: 0,
            review_interval: REVIEW_INTERVAL.min(progress_timeout / 8),
            review_at: now,
            stop_requested: false,
            ending: None,
        }
    }

    /// Makes the next step begin to end the run.
    pub(super) fn stop(&mut self) {
        self.stop_requested = true;
    }

    /// When the next step is due, if nothing happens before.
    pub(super) fn wake_at(&self) -> Instant {
        self.retries.peek().map_or(self.review_at, |Reverse((due, _))| self.review_at.min(*due))
    }

    /// Takes in the attempts that have ended and whatever is new in the buffer.
    pub(super) fn step(
        &mut self,
        buffer: &mut Buffer,
        now: Instant,
        ended: impl IntoIterator<Item = (RecordId, Outcome)>,
        actions: &mut Actions,
    ) {
        // Each attempt has its own time limit, so the member has not stalled for as long as steps are taken.
        buffer.polls += 1;
        // This comes first, so that nothing is finished in a partition that is lost.
        if buffer.take_change() {
            self.follow_assignment(buffer, now, actions);
        }
        for (record_id, outcome) in ended {
            self.conclude(buffer, now, record_id, outcome);
        }
        while let Some(error) = buffer.take_error() {
            self.begin_ending(buffer, now, Err(error));
        }
        if self.stop_requested && self.ending.is_none() {
            self.begin_ending(buffer, now, Ok(()));
        }
        self.queue_runnable(buffer, now);
        let is_review_due = now >= self.review_at;
        if is_review_due {
            self.review_at = now + self.review_interval;
            self.review(buffer, now, actions);
        }
        self.start_jobs(buffer, actions);
        if is_review_due {
            self.throttle_backed_up(buffer);
        }

        let is_over = self.ending.is_some() || buffer.is_exhausted();
        if is_over && self.windows.values().all(Window::is_empty) {
            // Taking records may just have met a batch that cannot be read.
            actions.end =
                Some(self.ending.take().unwrap_or(Ok(())).and(buffer.take_error().map_or(Ok(()), Err)));
        }
    }

    fn follow_assignment(&mut self, buffer: &mut Buffer, now: Instant, actions: &mut Actions) {
        let mut revoked = Vec::new();
        self.windows.retain(|id, _| {
            let owned = buffer.slots.get(id).filter(|slot| !slot.lost);
            match owned {
                Some(slot) if slot.suspended => revoked.push(*id),
                Some(_) => {}
                None => drop(actions.cancel.insert(*id)),
            }
            owned.is_some()
        });
        self.drain(buffer, now, revoked);
    }

    /// The first error is the one that the run ends with.
    fn begin_ending(&mut self, buffer: &mut Buffer, now: Instant, outcome: Result<()>) {
        match self.ending.take() {
            Some(earlier) => self.ending = Some(earlier.and(outcome)),
            None => {
                self.ending = Some(outcome);
                self.drain(buffer, now, self.windows.keys().copied().collect());
            }
        }
    }

    fn drain(&mut self, buffer: &mut Buffer, now: Instant, mut ids: Vec<SlotId>) {
        let deadline = now + self.limits.drain_timeout;
        ids.retain(|id| self.windows.get_mut(id).is_some_and(|window| window.begin_drain(deadline)));
        if ids.is_empty() {
            return;
        }
        for Reverse((due, record_id)) in &self.retries {
            if let Some(window) = self.windows.get_mut(&record_id.slot) {
                window.skip_if_late(record_id.sequence, Some(*due));
            }
        }
        ids.into_iter().for_each(|id| self.on_window_changed(buffer, id));
    }

    fn conclude(&mut self, buffer: &mut Buffer, now: Instant, record_id: RecordId, outcome: Outcome) {
        self.running -= 1;
        let RecordId { slot: id, sequence } = record_id;
        if let Outcome::Fatal(error) = &outcome
            && self.windows.contains_key(&id)
        {
            self.begin_ending(buffer, now, Err(error.clone()));
        }
        let Some(window) = self.windows.get_mut(&id) else { return };
        match outcome {
            Outcome::Finished => {
                window.finish(sequence);
                buffer.finish_before(id, window.first_unfinished_offset());
            }
            Outcome::Retry => {
                let due = now + self.limits.backoff(window.fail(sequence));
                window.skip_if_late(sequence, Some(due));
                self.retries.push(Reverse((due, record_id)));
            }
            Outcome::Fatal(_) => {
                window.fail(sequence);
                window.skip_if_late(sequence, None);
            }
        }
        self.on_window_changed(buffer, id);
    }

    /// Acts on a change to a window: lets go of its partition if it is drained, and otherwise gives it a turn.
    fn on_window_changed(&mut self, buffer: &mut Buffer, id: SlotId) {
        let Some(window) = self.windows.get_mut(&id) else { return };
        if window.is_drained() {
            self.windows.remove(&id);
            return buffer.release(id);
        }
        // Waiting for half of the share makes each new cursor worth its cost.
        let is_throttled = buffer.slots.get(&id).is_some_and(|slot| slot.throttled);
        if is_throttled && window.wants_more(self.limits.window_limit(2 * buffer.slots.len())) {
            buffer.restart(id, |slot| slot.throttled = false);
        }
        if !std::mem::replace(&mut window.queued, true) {
            self.turns.push_back(id);
        }
    }

    /// Gives turns to the partitions that have new records, or retries that are due.
    fn queue_runnable(&mut self, buffer: &mut Buffer, now: Instant) {
        while let Some(id) = buffer.take_arrival() {
            if self.ending.is_none() {
                self.windows.entry(id).or_default();
                self.on_window_changed(buffer, id);
            }
        }
        while let Some(&Reverse((due, record_id))) = self.retries.peek()
            && due <= now
        {
            self.retries.pop();
            if let Some(window) = self.windows.get_mut(&record_id.slot) {
                window.make_runnable(record_id.sequence);
                self.on_window_changed(buffer, record_id.slot);
            }
        }
    }

    fn start_jobs(&mut self, buffer: &mut Buffer, actions: &mut Actions) {
        let window_limit = self.limits.window_limit(buffer.slots.len());
        while self.running < self.limits.concurrency
            && let Some(id) = self.turns.pop_front()
        {
            let Some(window) = self.windows.get_mut(&id) else { continue };
            let mut started = window.start();
            while started.is_none()
                && window.wants_more(window_limit)
                && let Some(record) = buffer.take_from(id)
            {
                window.push(record);
                started = window.start();
            }
            window.queued = started.is_some();
            let Some((sequence, record, attempt)) = started else { continue };
            self.running += 1;
            actions.start.push(Job { record_id: RecordId { slot: id, sequence }, record, attempt });
            if buffer.slots.get(&id).is_some_and(Slot::holds_large_expansion) {
                // It keeps its turn, or every partition could come to hold such a batch at once.
                self.turns.push_front(id);
            } else {
                self.turns.push_back(id);
            }
        }
    }

    /// Ends the drains whose time is up, and lets the other windows use shares that have grown.
    fn review(&mut self, buffer: &mut Buffer, now: Instant, actions: &mut Actions) {
        for id in Vec::from_iter(self.windows.keys().copied()) {
            if !self.windows[&id].is_overdue(now) {
                self.on_window_changed(buffer, id);
                continue;
            }
            if let Some(slot) = buffer.slots.get(&id) {
                let partition = &slot.partition;
                let timeout = self.limits.drain_timeout;
                tracing::warn!(
                    "{partition} did not drain within {timeout:?}; some of its records will come again"
                );
            }
            self.windows.remove(&id);
            actions.cancel.insert(id);
            buffer.release(id);
        }
    }

    /// A broker's credit is shared by its partitions, so one that is stuck would in time hold all of it. This drops
    /// what such a partition has read ahead. That must be fetched again, so it waits for two reviews in a row at
    /// which there was room to run more and another partition that could supply it.
    fn throttle_backed_up(&mut self, buffer: &mut Buffer) {
        let window_limit = self.limits.window_limit(buffer.slots.len());
        let full = self.windows.values().filter(|window| window.fills(window_limit)).count();
        let others_may_starve = self.running < self.limits.concurrency && full < buffer.slots.len();
        for (id, window) in &mut self.windows {
            let backed_up = others_may_starve
                && window.fills(window_limit)
                && buffer.slots.get(id).is_some_and(Slot::uses_credit);
            if std::mem::replace(&mut window.backed_up, backed_up) && backed_up {
                buffer.restart(*id, |slot| slot.throttled = true);
            }
        }
    }
}
