//! The rules of delivery: what is read ahead, who gets which record, and what an acknowledgement does.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anabranch_api::internal::{DeadLetterCause, ShareSummary};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::config::ShareConfig;
use bytes::Bytes;

use crate::locks::Locks;
use crate::unfinished::{Entry, State, Unfinished};
use crate::{
    AcknowledgeType, Acknowledgement, AcquireLimits, AcquiredRecord, Acquisition, Changes, Departure, LockId,
    Now, PendingDeadLetter, Scan, ScanRequest, attempts, chunks,
};

/// How many records of a partition may wait even when its broker has as many as it may.
const MIN_WAITING: usize = 10_000;

#[derive(Debug)]
pub struct SharePartition {
    config: ShareConfig,
    records: Unfinished,
    locks: Locks,
    /// The records that have been sent for the last time, and are still locked.
    last_attempts: BTreeSet<i64>,
    /// Without what follows from `records`.
    summary: ShareSummary,
    last_taken: ShareSummary,
}

impl SharePartition {
    /// Goes on from a stored state. `log_end` is how far the log still is the one that the state was about: the
    /// offsets from there on belong to other records now.
    pub fn restore(
        config: ShareConfig,
        stored: ShareSummary,
        stored_chunks: &BTreeMap<i64, Bytes>,
        log_end: i64,
    ) -> Result<Self> {
        let end_offset = stored.end_offset.min(log_end).max(0);
        let mut records = Unfinished::default();
        for (index, chunk) in stored_chunks {
            for entry in chunks::decode(*index, chunk)? {
                if entry.offset < end_offset {
                    records.push(entry, true);
                } else {
                    records.note_change(entry.offset);
                }
            }
        }
        let summary =
            ShareSummary { end_offset, is_full: false, dead_letter_error: String::new(), ..stored.clone() };
        Ok(Self {
            config,
            records,
            locks: Locks::default(),
            last_attempts: BTreeSet::new(),
            summary,
            last_taken: stored,
        })
    }

    pub fn config(&self) -> &ShareConfig {
        &self.config
    }

    /// Returns false, and changes nothing, if the log must be read again under the new config.
    #[must_use]
    pub fn set_config(&mut self, config: ShareConfig) -> bool {
        let reading =
            |config: &ShareConfig| [config.orders_by_key, config.honours_delays, config.reads_committed];
        let reads_the_same = reading(&config) == reading(&self.config);
        if reads_the_same {
            self.config = config;
        }
        reads_the_same
    }

    fn start_offset(&self) -> i64 {
        self.records.first_offset().unwrap_or(self.summary.end_offset)
    }

    /// The first offset that it has not heard of from the log.
    pub fn scan_offset(&self) -> i64 {
        self.records.first_unread().unwrap_or(self.summary.end_offset)
    }

    /// The records that wait for their time, their key or the dead-letter topic.
    pub fn waiting(&self) -> usize {
        self.records.counts().blocked + self.records.delayed().len() + self.records.dead_letters().len()
    }

    pub fn available(&self) -> usize {
        self.records.available().len()
    }

    /// Whether a fetch would get a record now.
    pub fn can_deliver(&self) -> bool {
        self.available() > 0 && self.records.counts().acquired < self.config.max_locks
    }

    /// Whether anything is going on that needs no further fetch.
    pub fn is_busy(&self) -> bool {
        self.records.counts().acquired > 0 || !self.records.dead_letters().is_empty()
    }

    /// How many available records are kept ready. It is apart from both the locks and the waiting records.
    fn look_ahead(&self) -> usize {
        2 * self.config.max_locks
    }

    /// Whether it would read on, if the log had more.
    pub fn is_short_of_records(&self) -> bool {
        self.available() < self.config.max_locks
    }

    /// What to read next, of a log that the group may read up to `visible_end`.
    pub fn next_scan(&mut self, visible_end: i64, broker_has_room: bool) -> Option<ScanRequest> {
        let from = self.scan_offset();
        let max_waiting =
            if broker_has_room { self.config.max_waiting } else { self.config.max_waiting.min(MIN_WAITING) };
        // The unread records take their memory already.
        let room = (max_waiting + 1).saturating_sub(self.waiting()).max(self.records.counts().unread);
        let needs_more = from < visible_end && self.is_short_of_records();
        self.summary.is_full = needs_more && room == 0;
        (needs_more && room > 0 && !self.records.fills_a_write())
            .then(|| ScanRequest { from, records: room.min(self.look_ahead() - self.available()) })
    }

    pub fn add_scan(&mut self, scan: Scan, now: Now) {
        for mut record in scan.records {
            self.finish_unread_before(record.offset, now);
            if record.offset >= self.summary.end_offset {
                self.records.push(Entry::unread(record.offset), false);
                self.summary.end_offset = record.offset + 1;
            }
            if self.records.first_unread() == Some(record.offset) {
                record.key_hash = record.key_hash.filter(|_| self.config.orders_by_key);
                record.deliver_at_ms = record.deliver_at_ms.filter(|_| self.config.honours_delays);
                self.records.read(record, now.wall_ms);
            }
        }
        self.finish_unread_before(scan.next_offset, now);
        self.summary.end_offset = self.summary.end_offset.max(scan.next_offset);
    }

    /// The log no longer shows these, as after compaction.
    fn finish_unread_before(&mut self, offset: i64, now: Now) {
        while let Some(unread) = self.records.first_unread().filter(|unread| *unread < offset) {
            self.records.finish_deleted(unread, now.wall_ms);
        }
    }

    /// Gives up the records that the log has deleted, and returns how many. One that is in flight may still be accepted.
    pub fn expire_before(&mut self, log_start_offset: i64, now: Now) -> i64 {
        let deleted =
            self.records.from(0).map(|entry| entry.offset).take_while(|offset| *offset < log_start_offset);
        let mut expired = (log_start_offset - self.summary.end_offset).max(0);
        self.summary.end_offset += expired;
        for offset in deleted.collect::<Vec<_>>() {
            let state = self.records.get(offset).map(Entry::state);
            if matches!(state, Some(State::Unread | State::Delayed | State::Available)) {
                self.records.finish_deleted(offset, now.wall_ms);
                expired += 1;
            }
        }
        self.summary.expired += expired;
        expired
    }

    /// Ends the locks that have run out, and the delays.
    pub fn tick(&mut self, now: Now) {
        while let Some((_, lock)) =
            self.locks.earliest().filter(|(deadline_ms, _)| *deadline_ms <= now.steady_ms)
        {
            self.offsets_under(lock).into_iter().for_each(|offset| self.fail(offset, true, now));
        }
        while let Some((_, offset)) = self.next_due().filter(|(due_ms, _)| *due_ms <= now.wall_ms) {
            self.records.make_available(offset);
        }
    }

    /// Many records that are due together become available as they are needed, the earliest first.
    fn next_due(&self) -> Option<(i64, i64)> {
        self.records.delayed().first().copied().filter(|_| self.available() < self.look_ahead())
    }

    /// How long until [`tick`](Self::tick) has something to do.
    pub fn next_tick_in_ms(&self, now: Now) -> Option<i64> {
        let lock_ms = self.locks.earliest().map(|(deadline_ms, _)| deadline_ms - now.steady_ms);
        let delay_ms = self.next_due().map(|(due_ms, _)| due_ms.saturating_sub(now.wall_ms));
        lock_ms.into_iter().chain(delay_ms).min()
    }

    /// Sets the first available records aside. [`grant`](Self::grant) or [`take_back`](Self::take_back) must follow.
    pub fn acquire(&mut self, member: &str, limits: AcquireLimits, now: Now) -> Option<Acquisition> {
        self.tick(now);
        if self.last_attempts.iter().any(|offset| self.is_held_by(*offset, member)) {
            return None;
        }
        let free_locks = self.config.max_locks.saturating_sub(self.records.counts().acquired);
        let mut max_records = limits.max_records.min(free_locks);
        let mut finishes_batch = !limits.is_record_limit && !self.config.orders_by_key;
        let mut records: Vec<AcquiredRecord> = Vec::new();
        let mut bytes = 0;
        let mut is_alone = false;
        for offset in self.records.available().iter() {
            let entry = self.records.get(offset).expect("an available record has an entry");
            let is_first = limits.is_first && records.is_empty();
            if let Some(halvings) = attempts::halvings(&self.config, entry.delivery_count) {
                max_records = max_records.min(limits.max_records.unbounded_shr(halvings).max(1));
                finishes_batch = false;
            }
            let is_last_attempt = attempts::goes_alone(&self.config, entry.delivery_count);
            let continues_batch =
                !entry.starts_batch && records.last().is_some_and(|last| last.offset + 1 == offset);
            bytes += entry.bytes as usize;
            if (records.len() >= max_records && !(finishes_batch && continues_batch))
                || (!is_first && (bytes > limits.max_bytes || is_last_attempt))
                || (is_last_attempt && !self.locks.held_by(member).is_empty())
            {
                break;
            }
            let delivery_count = entry.delivery_count.saturating_add(1);
            records.push(AcquiredRecord { offset, delivery_count, bytes: entry.bytes });
            if is_last_attempt {
                is_alone = true;
                break;
            }
        }
        if records.is_empty() {
            return None;
        }
        let lock = self.lock(records.iter().map(|record| record.offset).collect());
        Some(Acquisition { lock, records, is_alone })
    }

    fn lock(&mut self, offsets: Vec<i64>) -> LockId {
        let lock = self.locks.create(offsets);
        self.locks.offsets(lock).iter().for_each(|offset| self.records.lock(*offset, lock));
        lock
    }

    fn offsets_under(&self, lock: LockId) -> Vec<i64> {
        let is_held = |offset: &i64| self.lock_of(*offset) == Some(lock);
        self.locks.offsets(lock).iter().copied().filter(is_held).collect()
    }

    fn lock_of(&self, offset: i64) -> Option<LockId> {
        match self.records.get(offset)?.state() {
            State::Acquired(lock) => Some(lock),
            _ => None,
        }
    }

    fn is_held_by(&self, offset: i64, member: &str) -> bool {
        self.lock_of(offset).is_some_and(|lock| self.locks.is_held_by(lock, member))
    }

    /// Takes an acquired record out of its lock. The caller gives it another state.
    fn unlock(&mut self, offset: i64) {
        self.locks.leave(self.lock_of(offset).expect("the record is acquired"));
        self.last_attempts.remove(&offset);
    }

    /// The records are being sent to `member`, and their lock's time begins.
    pub fn grant(&mut self, acquisition: &Acquisition, member: &Arc<str>, now: Now) {
        self.locks.grant(acquisition.lock, member, now.steady_ms + self.config.lock_duration_ms);
        if acquisition.is_alone {
            self.last_attempts.extend(acquisition.records.iter().map(|record| record.offset));
        }
        let retried = acquisition.records.iter().filter(|record| record.delivery_count > 1).count();
        self.summary.retried += retried as i64;
    }

    /// These acquired records are not being sent after all, and it does not count as a delivery.
    pub fn take_back(&mut self, records: &[AcquiredRecord]) {
        records.iter().for_each(|record| self.offer_again(record.offset));
    }

    fn offer_again(&mut self, offset: i64) {
        self.unlock(offset);
        self.records.make_available(offset);
    }

    /// Compaction has removed this acquired record.
    pub fn forget(&mut self, offset: i64, now: Now) {
        self.unlock(offset);
        self.records.finish(offset, now.wall_ms);
    }

    /// Applies all of them, or none.
    pub fn acknowledge(
        &mut self,
        member: &Arc<str>,
        acknowledgements: &[Acknowledgement],
        now: Now,
    ) -> Result<()> {
        self.tick(now);
        let mut renewed = Vec::new();
        for (offset, kind) in self.check_acknowledgements(member, acknowledgements)? {
            match kind {
                AcknowledgeType::Accept | AcknowledgeType::Gap => self.forget(offset, now),
                AcknowledgeType::Release => self.fail(offset, true, now),
                AcknowledgeType::Reject => self.give_up(offset, DeadLetterCause::Rejected, now),
                AcknowledgeType::GiveBack => self.offer_again(offset),
                AcknowledgeType::Renew => renewed.push(offset),
            }
        }
        if !renewed.is_empty() {
            let old_locks: Vec<_> = renewed.iter().filter_map(|offset| self.lock_of(*offset)).collect();
            old_locks.into_iter().for_each(|lock| self.locks.leave(lock));
            let lock = self.lock(renewed);
            self.locks.grant(lock, member, now.steady_ms + self.config.lock_duration_ms);
        }
        Ok(())
    }

    /// The records that they are about, if the member holds every one.
    fn check_acknowledgements(
        &self,
        member: &str,
        acknowledgements: &[Acknowledgement],
    ) -> Result<Vec<(i64, AcknowledgeType)>> {
        let mut checked = Vec::new();
        let mut previous = -1;
        // The last record's, which the next is likely to share.
        let mut own_lock = None;
        for Acknowledgement { offsets, kind } in acknowledgements {
            if offsets.is_empty() || *offsets.start() <= previous {
                let message = "acknowledgements must be in order of offset, and must not overlap";
                return Err(Error::new(ErrorCode::InvalidRequest, message));
            }
            previous = *offsets.end();
            let renews = *kind == AcknowledgeType::Renew;
            if renews && !self.config.may_renew {
                let message = "the group may not renew locks, since share.renew.acknowledge.enable is false";
                return Err(Error::new(ErrorCode::InvalidRecordState, message));
            }
            // As in Kafka, nothing is left to do for a record below the start offset. But it has no lock to renew.
            let first = if renews { *offsets.start() } else { self.start_offset().max(*offsets.start()) };
            for offset in first..=*offsets.end() {
                let lock = self.lock_of(offset);
                if lock != own_lock {
                    own_lock = lock.filter(|lock| self.locks.is_held_by(*lock, member));
                }
                if own_lock.is_none() {
                    let message = format!(
                        "the member holds no lock on offset {offset}: the record was acknowledged already, its lock \
                         ran out, or the partition's leader changed"
                    );
                    return Err(Error::new(ErrorCode::InvalidRecordState, message));
                }
                checked.push((offset, *kind));
            }
        }
        Ok(checked)
    }

    /// Releases what a member holds. With `share.order=key`, one that may still be at work keeps its locks.
    pub fn release_all(&mut self, member: &str, departure: Departure, now: Now) {
        if departure == Departure::Disconnected && self.config.orders_by_key {
            return;
        }
        for lock in self.locks.held_by(member) {
            let backs_off = departure == Departure::Disconnected;
            self.offsets_under(lock).into_iter().for_each(|offset| self.fail(offset, backs_off, now));
        }
    }

    /// A delivery has ended with the record unfinished.
    fn fail(&mut self, offset: i64, backs_off: bool, now: Now) {
        let earlier = self.records.get(offset).expect("the record is acquired").delivery_count;
        if attempts::is_last(&self.config, earlier) {
            return self.give_up(offset, DeadLetterCause::DeliveryCountExceeded, now);
        }
        let wait_ms = attempts::backoff_ms(&self.config, earlier);
        let due_ms = if backs_off && wait_ms > 0 { now.wall_ms + wait_ms } else { 0 };
        self.unlock(offset);
        self.records.end_delivery(offset, due_ms, DeadLetterCause::Unspecified, now.wall_ms);
    }

    fn give_up(&mut self, offset: i64, cause: DeadLetterCause, now: Now) {
        if self.config.dead_letters.is_some() {
            self.unlock(offset);
            self.records.end_delivery(offset, 0, cause, now.wall_ms);
        } else {
            self.forget(offset, now);
            self.summary.discarded += 1;
        }
    }

    /// Each stays here, and holds up its key, until [`finish_dead_letters`](Self::finish_dead_letters).
    pub fn dead_letters(&self) -> impl Iterator<Item = PendingDeadLetter> {
        self.records.dead_letters().iter().map(|offset| {
            let entry = self.records.get(*offset).expect("a dead letter has an entry");
            let Entry { offset, delivery_count, dead_letter_cause: cause, bytes, .. } = *entry;
            PendingDeadLetter { offset, delivery_count, cause, bytes }
        })
    }

    /// `are_written` is false if the group no longer has a dead-letter topic.
    pub fn finish_dead_letters(&mut self, letters: &[PendingDeadLetter], are_written: bool, now: Now) {
        letters.iter().for_each(|letter| self.records.finish(letter.offset, now.wall_ms));
        let total = if are_written { &mut self.summary.dead_lettered } else { &mut self.summary.discarded };
        *total += letters.len() as i64;
        self.summary.dead_letter_error.clear();
    }

    pub fn note_dead_letter_error(&mut self, error: &Error) {
        self.summary.dead_letter_error = error.to_string();
    }

    /// Its `end_epoch` is for the caller to set.
    pub fn summary(&self) -> ShareSummary {
        let counts = self.records.counts();
        ShareSummary {
            start_offset: self.start_offset(),
            unfinished: self.records.len() as i64,
            in_flight: counts.acquired as i64,
            delayed: self.records.delayed().len() as i64,
            blocked: counts.blocked as i64,
            dead_letters_pending: self.records.dead_letters().len() as i64,
            backlog_offset: self.backlog_offset(),
            ..self.summary.clone()
        }
    }

    fn backlog_offset(&self) -> Option<i64> {
        self.records.delayed().first()?;
        let was_never_delayed =
            |offset: &i64| self.records.get(*offset).is_some_and(|entry| entry.due_ms == 0);
        self.records.available().iter().take(self.look_ahead()).find(was_never_delayed)
    }

    pub fn has_changes(&self) -> bool {
        self.records.has_changed_chunks() || self.summary() != self.last_taken
    }

    /// What has changed since the last call. Each must be stored before the next.
    pub fn take_changes(&mut self) -> Changes {
        let changed = self.records.take_changed_chunks().into_iter();
        let chunks = changed.map(|index| (index, chunks::encode(index, &self.records))).collect();
        self.last_taken = self.summary();
        Changes { summary: self.last_taken.clone(), chunks }
    }
}
