//! The syncs that make any replica's appends durable. Each kind has a queue and a thread of its own, so that a small
//! write waits neither for a large one nor for those that nobody waits for.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anabranch_log::{Log, StoreError, SyncFailure};

use super::Replicas;
use crate::inbox::Wakers;
use crate::log_ids::log_id;
use crate::metrics::time_sync;
use crate::partition::Partition;

/// For how many rounds of maintenance after a sync the logs are written behind: about a minute.
const WRITE_BEHIND_ROUNDS: u32 = 120;
/// The most that one round of writing behind pauses, in all and after one log.
const WRITEBACK_ROUND: Duration = Duration::from_millis(50);
const MAX_WRITEBACK_PAUSE: Duration = Duration::from_millis(4);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyncKind {
    /// Every sync that somebody waits for begins here. Those with much to write go on to `InPlace`.
    Journal,
    InPlace,
    /// Writes out a log's own files, a little at a time: for what is only in the journal, or has `write.caching`.
    WriteBehind,
}

impl SyncKind {
    /// Each hands work only to those after it.
    pub const ALL: [Self; 3] = [Self::Journal, Self::InPlace, Self::WriteBehind];
}

impl Replicas {
    pub(crate) fn queue_syncs(&self, partitions: Vec<Arc<Partition>>) {
        self.queue_for(SyncKind::Journal, partitions);
    }

    /// It is for the sake of synced topics. While there are none in use, cached ones are left to the checkpoints.
    pub(crate) fn write_behind_if_due(&self, partition: &Arc<Partition>) {
        if self.write_behind_rounds.load(Ordering::Relaxed) > 0 && partition.log.is_due_for_writeback() {
            self.queue_for(SyncKind::WriteBehind, vec![partition.clone()]);
        }
    }

    pub(super) fn count_down_write_behind(&self) {
        let _ = self
            .write_behind_rounds
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1));
    }

    fn queue_for(&self, kind: SyncKind, mut partitions: Vec<Arc<Partition>>) {
        partitions.retain(|partition| !partition.sync_queued[kind as usize].swap(true, Ordering::AcqRel));
        if !partitions.is_empty() {
            self.syncs[kind as usize].push(&mut partitions);
        }
    }

    /// Syncs whatever was queued since the last call, so the busier the broker, the larger the groups. Returns false
    /// if some of it must be tried again after a pause.
    pub fn sync_queued(&self, kind: SyncKind, sleep: impl Fn(Duration)) -> bool {
        if kind == SyncKind::Journal {
            self.write_left();
        }
        let partitions = self.syncs[kind as usize].take();
        // Cleared first, so that a write which this round misses asks for another.
        for partition in &partitions {
            partition.sync_queued[kind as usize].swap(false, Ordering::AcqRel);
        }
        match kind {
            SyncKind::Journal => self.sync_through_journal(partitions),
            SyncKind::InPlace => {
                let failures = time_sync(|| self.store.flush(&logs_of(&partitions)));
                self.acknowledge_synced(kind, &partitions, &failures)
            }
            SyncKind::WriteBehind => self.write_behind(&partitions, sleep),
        }
    }

    fn sync_through_journal(&self, mut partitions: Vec<Arc<Partition>>) -> bool {
        if partitions.iter().any(|partition| !partition.internal) {
            self.write_behind_rounds.store(WRITE_BEHIND_ROUNDS, Ordering::Relaxed);
        }
        let large = partitions.extract_if(.., |partition| !partition.log.fits_journal()).collect();
        self.queue_for(SyncKind::InPlace, large);
        if partitions.is_empty() {
            return true;
        }
        let failures = time_sync(|| self.store.sync(&logs_of(&partitions)));
        let is_done = self.acknowledge_synced(SyncKind::Journal, &partitions, &failures);
        partitions.iter().for_each(|partition| self.write_behind_if_due(partition));
        if self.store.is_journal_due_for_trim() {
            self.syncs[SyncKind::WriteBehind as usize].wake();
        }
        is_done
    }

    /// One log at a time, so that a sync waits behind one write at most. The pauses let the writes grow with the load:
    /// they are short while the disk has time to spare, and few when it has none.
    fn write_behind(&self, partitions: &[Arc<Partition>], sleep: impl Fn(Duration)) -> bool {
        let pause = (WRITEBACK_ROUND / partitions.len().max(1) as u32).min(MAX_WRITEBACK_PAUSE);
        let mut is_done = true;
        for one in partitions.chunks(1) {
            let log = &one[0].log;
            if log.is_due_for_flush() {
                let failures = self.store.flush(&logs_of(one));
                is_done &= self.acknowledge_synced(SyncKind::WriteBehind, one, &failures);
            } else if log.is_due_for_writeback() {
                log.start_writeback();
                sleep(pause);
            }
        }
        self.store.trim_journal().iter().for_each(|error| tracing::error!("{error}"));
        is_done
    }

    /// Returns false if some of the partitions were queued again.
    fn acknowledge_synced(
        &self,
        kind: SyncKind,
        partitions: &[Arc<Partition>],
        failures: &[SyncFailure],
    ) -> bool {
        let mut wakers = Wakers::default();
        let mut again = Vec::new();
        for partition in partitions {
            let failure = failures.iter().find(|failure| failure.log == log_id(partition.id));
            match failure.map(|failure| &failure.error) {
                None => drop(partition.with_leader(&mut wakers, |_| ())),
                Some(error @ StoreError::Offline(_)) => partition.failed(error, &mut wakers),
                // The disk was never reached, so this is no failed sync that is being retried.
                Some(error) => {
                    tracing::warn!("{partition} waits for its sync: {error}");
                    again.push(partition.clone());
                }
            }
            self.wake_follower(partition, &mut wakers);
            self.ask_for_review(partition, &mut wakers);
        }
        let is_done = again.is_empty();
        self.queue_for(kind, again);
        is_done
    }
}

fn logs_of(partitions: &[Arc<Partition>]) -> Vec<Arc<Log>> {
    partitions.iter().map(|partition| partition.log.clone()).collect()
}
