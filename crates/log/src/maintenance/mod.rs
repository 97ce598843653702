//! The store's background work: retention, the log cleaner, producer expiration, checkpoints and the scrub.
//!
//! Each call does a bounded amount of it.

mod cleaner;
pub(crate) mod cleaning;
pub(crate) mod retention;
mod scrub;

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anabranch_record::Offset;

use crate::config::LogConfig;
use crate::log::transaction_index;
use crate::maintenance::retention::RetentionClock;
use crate::maintenance::scrub::Scrub;
use crate::{Log, LogId, Store, StoreError};

/// Of the logs that have not changed since their last checkpoint, a call looks at about this many, in turn.
const IDLE_LOGS_PER_CALL: usize = 512;
/// Every log is visited at least once in this many calls.
const MAX_CALLS_PER_ROUND: usize = 20;

/// What maintenance may remove from a log, as far as its config asks for that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AllowedCleanup {
    Nothing,
    Compaction,
    CompactionAndRetention,
}

/// Whoever has a say in what maintenance removes.
pub trait CleanupOwner {
    fn allowed_cleanup(&self, log: &Log) -> AllowedCleanup;

    /// Retention is about to delete the records before `offset`, by this config, which may have been replaced since.
    /// Returns how far it may go for now.
    fn prepare_deletion(&self, _: &Log, _: &LogConfig, offset: Offset) -> Offset {
        offset
    }
}

/// The same for every log.
impl CleanupOwner for AllowedCleanup {
    fn allowed_cleanup(&self, _: &Log) -> AllowedCleanup {
        *self
    }
}

#[derive(Debug, Default)]
pub(crate) struct Maintainer {
    /// The time of the first call whose clock was trusted.
    started_ms: Option<i64>,
    /// The idle log whose turn came last.
    last_turn: Option<LogId>,
    last_call_ms: Option<i64>,
    last_checkpoint_ms: Option<i64>,
    scrub: Scrub,
}

/// Whether `interval_ms` has passed since `last_ms`. A clock that was set back far counts too.
fn is_due(last_ms: Option<i64>, now_ms: i64, interval_ms: i64) -> bool {
    last_ms.is_none_or(|last_ms| now_ms.saturating_sub(last_ms).saturating_abs() >= interval_ms)
}

impl Maintainer {
    /// Implements [`Store::maintain_within`]. `before_checkpoint` returns more logs to checkpoint.
    pub(crate) fn run(
        &mut self,
        store: &Store,
        now_ms: i64,
        trusts_clock: bool,
        owner: &dyn CleanupOwner,
        before_checkpoint: impl FnOnce(&mut Vec<StoreError>) -> Vec<Arc<Log>>,
    ) -> Vec<StoreError> {
        let mut errors = Vec::new();
        if store.registry.read().is_closed() {
            return errors;
        }
        let options = &store.env.options;
        let last_call_ms = self.last_call_ms.replace(now_ms);
        if trusts_clock {
            store.env.append_clock.trust_clock(now_ms);
            if store.env.append_clock.take_missing_times() {
                maintained_logs(store).iter().for_each(|log| log.segments.set_missing_append_times(now_ms));
            }
        } else {
            store.distrust_clock();
        }

        let clock = trusts_clock
            .then(|| RetentionClock { now_ms, started_ms: *self.started_ms.get_or_insert(now_ms) });
        let visited = self.logs_to_visit(store);
        let mut to_checkpoint = Vec::new();
        for log in &visited {
            log.recent.expire(&log.offsets, now_ms);
            let Some(config) = log.assigned_config() else { continue };
            // As in Kafka, a log's own retention waits for the cleaner's pass over it.
            let Some(_no_pass) = log.cleaner.try_lock_segments() else {
                to_checkpoint.extend(log.awaits_checkpoint().then(|| log.clone()));
                continue;
            };
            if config.delete && owner.allowed_cleanup(log) == AllowedCleanup::CompactionAndRetention {
                errors.extend(retention::apply_retention(log, &config, clock, owner).err());
            }
            retention::roll_if_due(log, &config, now_ms);
            errors.extend(transaction_index::trim_and_spill(log).err());
            // This is repeated after the checkpoint. On a full disk the checkpoint may need the space first.
            retention::remove_before_start(log, &mut errors);
            if retention::removal_awaits_checkpoint(log) || log.awaits_checkpoint() {
                to_checkpoint.push(log.clone());
            }
        }
        let compactable = visited.iter().filter(|log| log.config().compact);
        store.compaction_candidates.lock().extend(compactable.map(|log| log.id()));
        to_checkpoint.extend(before_checkpoint(&mut errors));

        let checkpointed = if is_due(self.last_checkpoint_ms, now_ms, options.checkpoint_interval_ms)
            || store.env.appended_bytes.load(Relaxed) >= options.checkpoint_bytes
            || store.journal.lock().size() >= options.journal_bytes
        {
            self.last_checkpoint_ms = Some(now_ms);
            if trusts_clock {
                maintained_logs(store).iter().for_each(|log| expire_producers(log, now_ms));
            }
            store.checkpoint.lock().write_all(store, &mut errors)
        } else if !to_checkpoint.is_empty() {
            store.checkpoint.lock().write_logs(store, &to_checkpoint, &mut errors)
        } else {
            Ok(())
        };
        errors.extend(checkpointed.err());
        for log in &to_checkpoint {
            if let Some(_no_pass) = log.cleaner.try_lock_segments() {
                retention::remove_before_start(log, &mut errors);
            }
        }

        self.scrub.run(store, last_call_ms, now_ms, &mut errors);
        errors
    }

    /// The logs that are dirty, and some idle logs in turn, in the order of their ids.
    fn logs_to_visit(&mut self, store: &Store) -> Vec<Arc<Log>> {
        let changed = store.env.dirty_logs.take();
        let registry = store.registry.read();
        let logs = registry.logs();
        let idle_count = logs.len().div_ceil(MAX_CALLS_PER_ROUND).max(IDLE_LOGS_PER_CALL).min(logs.len());
        let after_last_turn = logs.range((self.last_turn.map_or(Unbounded, Excluded), Unbounded));
        let mut chosen = BTreeMap::new();
        for (id, log) in after_last_turn.chain(logs).take(idle_count) {
            self.last_turn = Some(*id);
            chosen.insert(id, log);
        }
        for (id, log) in changed.iter().filter_map(|id| logs.get_key_value(id)) {
            if log.checkpoint.needs_snapshot() {
                log.checkpoint.request_maintenance(&store.env, *id);
                chosen.insert(id, log);
            }
        }
        chosen.into_values().filter(|log| log.needs_maintenance()).cloned().collect()
    }
}

fn maintained_logs(store: &Store) -> Vec<Arc<Log>> {
    store.registry.read().maintained_logs(Unbounded).cloned().collect()
}

fn expire_producers(log: &Log, now_ms: i64) {
    let expiry_ms = log.env.options.producer_expiry_ms;
    let mut writer = log.writer.lock();
    let producers_expired = writer.producers_mut().expire(now_ms, expiry_ms);
    let markers_expired = log.transactions.write().expire(now_ms, expiry_ms);
    if producers_expired || markers_expired {
        log.mark_dirty();
    }
}
