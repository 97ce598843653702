//! The store's background work, a bounded share of it at each call.

use std::collections::BTreeMap;
use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use anabranch_record::Offset;

use crate::retention::Ages;
use crate::{Log, LogId, ReadError, Store, StoreError};

const COMPACTION_RETRY_MS: i64 = 30_000;
/// Of the logs that have not changed since their last checkpoint, a call looks at about this many, in turn.
const QUIET_LOGS_PER_CALL: usize = 512;
/// But it looks at each at least once in this many calls.
const MAX_CALLS_PER_ROUND: usize = 20;
const SCRUB_READ_BYTES: usize = 1 << 20;
/// What a read counts as at least, since opening a small log's file is most of its cost.
const SCRUB_MIN_COST_BYTES: i64 = 32 << 10;
/// Time between two calls beyond this earns the scrub nothing.
const SCRUB_MAX_CREDIT_MS: i64 = 5_000;

/// What maintenance may remove from a log, as far as its config asks for that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cleaning {
    Nothing,
    Compaction,
    CompactionAndRetention,
}

#[derive(Debug, Default)]
pub(crate) struct Maintainer {
    /// The time of the first call whose clock was trusted.
    started_ms: Option<i64>,
    /// The quiet log whose turn came last.
    last_turn: Option<LogId>,
    last_call_ms: Option<i64>,
    last_checkpoint_ms: Option<i64>,
    /// Compaction goes round the logs, so that a busy one cannot starve the rest.
    last_compacted: Option<LogId>,
    /// The logs that were due for compaction in the last call, after its share was used up.
    put_off: Vec<LogId>,
    scrub: Scrub,
}

#[derive(Debug, Default)]
struct Scrub {
    /// What is left of the log in progress. Its end is fixed, or a busy log would hold the scrub for ever.
    cursor: Option<(LogId, Offset, Offset)>,
    finished_ms: Option<i64>,
    credit_bytes: i64,
}

/// Whether `interval_ms` has passed since `last_ms`. A clock that was set back far counts too.
fn is_due(last_ms: Option<i64>, now_ms: i64, interval_ms: i64) -> bool {
    last_ms.is_none_or(|last_ms| now_ms.saturating_sub(last_ms).saturating_abs() >= interval_ms)
}

impl Store {
    /// Does what is due: sealing old segments, retention, compaction, forgetting producers, checkpoints and
    /// the scrub. Call it about once a second. It does no I/O when nothing is due.
    ///
    /// Returns what went wrong, to be logged. Failed work is tried again, unless it took its log offline.
    pub fn maintain(&self, now_ms: i64) -> Vec<StoreError> {
        self.maintain_within(now_ms, true, &|_| Cleaning::CompactionAndRetention)
    }

    /// As [`maintain`](Self::maintain), and removes from each log only what `cleaning` allows. Unless the clock is
    /// trusted, nothing goes for its age: no segment, no tombstone and no producer.
    pub fn maintain_within(
        &self,
        now_ms: i64,
        trusts_clock: bool,
        cleaning: &dyn Fn(&Log) -> Cleaning,
    ) -> Vec<StoreError> {
        let maintainer = &mut *self.maintainer.lock();
        let mut errors = Vec::new();
        if self.registry.read().closed {
            return errors;
        }
        let options = &self.root.options;
        let last_call_ms = maintainer.last_call_ms.replace(now_ms);
        if trusts_clock {
            self.root.dating.trust_clock(now_ms);
            if self.root.dating.take_undated() {
                self.kept_logs().iter().for_each(|log| log.date_segments(now_ms));
            }
        } else {
            self.doubt_clock();
        }

        let ages =
            trusts_clock.then(|| Ages { now_ms, started_ms: *maintainer.started_ms.get_or_insert(now_ms) });
        let looked_at = self.logs_to_look_at(maintainer);
        let mut urgent = Vec::new();
        for log in &looked_at {
            log.age(now_ms);
            let Some(config) = *log.config.read() else { continue };
            if config.delete && cleaning(log) == Cleaning::CompactionAndRetention {
                errors.extend(log.apply_retention(&config, ages).err());
            }
            log.seal_if_due(&config, now_ms);
            errors.extend(log.tidy_aborted().err());
            // Before the checkpoint too, which on a full disk may need the space.
            log.remove_before_start(&mut errors);
            if log.removal_awaits_checkpoint() || log.awaits_checkpoint() {
                urgent.push(log.clone());
            }
        }
        // Compaction dates tombstones as well as dropping them, so all of it needs the right time.
        let may_compact =
            |log: &Arc<Log>| trusts_clock && log.config().compact && cleaning(log) != Cleaning::Nothing;
        let compactable: Vec<_> = looked_at.into_iter().filter(may_compact).collect();
        urgent.extend(compact_some(self, maintainer, &compactable, now_ms, &mut errors));

        let checkpointed = if is_due(maintainer.last_checkpoint_ms, now_ms, options.checkpoint_interval_ms)
            || self.root.appended_bytes.load(Relaxed) >= options.checkpoint_bytes
            || self.journal.lock().size() >= options.journal_bytes
        {
            maintainer.last_checkpoint_ms = Some(now_ms);
            if trusts_clock {
                self.kept_logs().iter().for_each(|log| log.expire_producers(now_ms));
            }
            self.checkpoint_all(&mut self.checkpoint.lock(), &mut errors)
        } else if !urgent.is_empty() {
            self.checkpoint_logs(&mut self.checkpoint.lock(), &urgent, &mut errors)
        } else {
            Ok(())
        };
        errors.extend(checkpointed.err());
        urgent.iter().for_each(|log| log.remove_before_start(&mut errors));

        let scrub = &mut maintainer.scrub;
        if scrub.cursor.is_some() || is_due(scrub.finished_ms, now_ms, options.scrub_interval_ms) {
            let elapsed_ms =
                now_ms.saturating_sub(last_call_ms.unwrap_or(now_ms)).clamp(0, SCRUB_MAX_CREDIT_MS);
            let earned = options.scrub_bytes_per_second.saturating_mul(elapsed_ms as u64) / 1000;
            scrub.credit_bytes = scrub.credit_bytes.min(0) + earned as i64;
            scrub.advance(self, now_ms, &mut errors);
        }
        errors
    }

    /// Until maintenance has a clock that is trusted, appends are stored with no time.
    pub fn doubt_clock(&self) {
        self.root.dating.doubt_clock();
    }

    /// The logs that have changed since their last checkpoint or were put off, and this call's share of the rest, in the
    /// order of their ids.
    fn logs_to_look_at(&self, Maintainer { last_turn, put_off, .. }: &mut Maintainer) -> Vec<Arc<Log>> {
        let changed = self.root.dirty_logs.take();
        let logs = &self.registry.read().logs;
        let share = logs.len().div_ceil(MAX_CALLS_PER_ROUND).max(QUIET_LOGS_PER_CALL).min(logs.len());
        let turn = logs.range((last_turn.map_or(Unbounded, Excluded), Unbounded)).chain(logs).take(share);
        let mut chosen: BTreeMap<_, _> = turn.inspect(|(id, _)| *last_turn = Some(**id)).collect();
        chosen.extend(put_off.drain(..).filter_map(|id| logs.get_key_value(&id)));
        for (id, log) in changed.iter().filter_map(|id| logs.get_key_value(id)) {
            if log.dirty.load(SeqCst) || log.awaits_checkpoint() {
                log.ask_for_maintenance();
                chosen.insert(id, log);
            }
        }
        chosen.into_values().filter(|log| log.is_kept()).cloned().collect()
    }

    /// The logs that need keeping up, in the order of their ids.
    fn kept_logs(&self) -> Vec<Arc<Log>> {
        self.registry.read().logs.values().filter(|log| log.is_kept()).cloned().collect()
    }

    fn first_kept_log(&self, from: Bound<LogId>) -> Option<Arc<Log>> {
        self.registry
            .read()
            .logs
            .range((from, Unbounded))
            .map(|(_, log)| log)
            .find(|log| log.is_kept())
            .cloned()
    }
}

/// Compacts the logs that are due, up to this call's share, and returns them.
fn compact_some(
    store: &Store,
    maintainer: &mut Maintainer,
    logs: &[Arc<Log>],
    now_ms: i64,
    errors: &mut Vec<StoreError>,
) -> Vec<Arc<Log>> {
    let (served, waiting) =
        logs.split_at(logs.partition_point(|log| Some(log.id()) <= maintainer.last_compacted));
    let (mut compacted, mut bytes) = (Vec::new(), 0);
    for log in waiting.iter().chain(served) {
        let config = log.config();
        let Some(segments) = log.due_for_compaction(&config, now_ms) else { continue };
        if bytes >= store.root.options.compaction_bytes_per_call {
            maintainer.put_off.push(log.id());
            continue;
        }
        maintainer.last_compacted = Some(log.id());
        bytes += segments.iter().map(|segment| segment.size()).sum::<u64>();
        match log.compact(segments, &config, now_ms) {
            Ok(replaced) => {
                store.checkpoint.lock().replaced.entry(log.serial).or_default().extend(replaced);
                log.mark_dirty();
                compacted.push(log.clone());
            }
            Err(error) => {
                log.compaction.lock().retry_at_ms = now_ms.saturating_add(COMPACTION_RETRY_MS);
                errors.push(error);
            }
        }
    }
    compacted
}

impl Scrub {
    /// Reads on through the logs while the credit lasts. Reading is what finds damage.
    fn advance(&mut self, store: &Store, now_ms: i64, errors: &mut Vec<StoreError>) {
        let first = store.first_kept_log(self.cursor.map_or(Unbounded, |(id, ..)| Included(id)));
        for log in std::iter::successors(first, |log| store.first_kept_log(Excluded(log.id()))) {
            let (mut from, until) = match self.cursor {
                Some((id, from, until)) if id == log.id() => (from, until.min(log.end_offset())),
                _ => (log.start_offset(), log.end_offset()),
            };
            while from < until {
                if self.credit_bytes <= 0 {
                    self.cursor = Some((log.id(), from, until));
                    return;
                }
                match log.read_in_passing(from, until, SCRUB_READ_BYTES, true) {
                    Ok(read) => {
                        self.credit_bytes -= (read.bytes.len() as i64).max(SCRUB_MIN_COST_BYTES);
                        // A log that was cut meanwhile ends sooner.
                        from = if read.next_offset > from { read.next_offset } else { until };
                    }
                    Err(ReadError::OutOfRange { start, .. }) if from < start => from = start,
                    Err(ReadError::OutOfRange { .. }) => break,
                    Err(ReadError::Offline(reason)) => {
                        errors.push(StoreError::Offline(reason));
                        break;
                    }
                    Err(ReadError::Io(_)) => self.credit_bytes = 0,
                }
            }
        }
        (self.cursor, self.finished_ms) = (None, Some(now_ms));
    }
}

impl Log {
    fn is_kept(&self) -> bool {
        self.end_offset() > Offset::ZERO && self.offline_reason().is_none()
    }

    /// Appends that have no time count from now: those that recovery found, and those made under a doubted clock.
    fn date_segments(&self, now_ms: i64) {
        for segment in self.segments.read().iter() {
            let mut state = segment.state.write();
            if state.end.position > 0 {
                state.first_append_ms.get_or_insert(now_ms);
                state.last_append_ms.get_or_insert(now_ms);
            }
        }
    }

    fn expire_producers(&self, now_ms: i64) {
        let (mut writer, expiry_ms) = (self.writer.lock(), self.root.options.producer_expiry_ms);
        if writer.producers.expire(now_ms, expiry_ms) | self.transactions.write().expire(now_ms, expiry_ms) {
            self.mark_dirty();
        }
    }

    fn remove_before_start(&self, errors: &mut Vec<StoreError>) {
        errors.extend(self.detach_before_start().iter().filter_map(|segment| segment.remove().err()));
    }
}
