//! Keeps a batch from overtaking one that its producer is going to retry (KAFKA-14920, KAFKA-15591).
//!
//! A log lets a producer that it does not know start at any sequence. If that producer's first batch is refused with a
//! retriable error and its second is stored, the first can never be written, and librdkafka reports it as delivered.
//! So the broker remembers the lowest sequence that it refused in this way, and refuses higher ones.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::{Image, PartitionId, names};
use anabranch_record::{BatchHeader, ProducerEpoch, ProducerId, ProducerStamp};
use parking_lot::Mutex;

use crate::partition::Partition;
use crate::{Broker, Replicas};

/// How long a refusal is remembered after the last try of its batch.
const EXPIRY: Duration = Duration::from_secs(300);
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
const MAX_REFUSALS: usize = 100_000;

/// The refused batches of all of a broker's partitions, including those that it does not hold.
#[derive(Debug, Default)]
pub(crate) struct RefusedBatches {
    /// While this is false there is nothing to look up, and a write takes no lock.
    is_in_use: AtomicBool,
    table: Mutex<Table>,
}

#[derive(Debug, Default)]
struct Table {
    by_id: BTreeMap<(PartitionId, ProducerId), Refusal>,
    /// For topics that the broker does not know yet: the name, and the partition's index.
    by_name: BTreeMap<(String, i32, ProducerId), Refusal>,
    /// When a refusal last found no room.
    overflowed_at: Option<Instant>,
    swept_at: Option<Instant>,
}

#[derive(Clone, Copy, Debug)]
struct Refusal {
    epoch: ProducerEpoch,
    sequence: i32,
    at: Instant,
}

/// An idempotent batch that has yet to be answered.
#[derive(Debug)]
pub(crate) struct SequencedBatch {
    refused_batches: Arc<RefusedBatches>,
    partition: PartitionId,
    stamp: ProducerStamp,
}

impl SequencedBatch {
    /// `None` if the batch has no producer id.
    pub(crate) fn new(
        refused_batches: &Arc<RefusedBatches>,
        partition: PartitionId,
        batch: &[u8],
    ) -> Option<Self> {
        let stamp = stamp_of(batch)?;
        Some(Self { refused_batches: refused_batches.clone(), partition, stamp })
    }

    /// Call it before the partition's next batch is checked.
    pub(crate) fn refused(&self, error: &Error) {
        // Kafka's clients retry these two as well.
        let is_retriable = error.is_retriable()
            || matches!(error.code(), ErrorCode::StorageFailed | ErrorCode::CorruptBatch);
        if is_retriable {
            self.refused_batches.remember(self.partition, self.stamp, Instant::now());
        } else {
            self.refused_batches.forget(self.partition, self.stamp);
        }
    }
}

impl Broker {
    /// Reports a batch that was refused before it reached an [`Appender`](crate::Appender).
    pub fn note_refused(&self, partition: PartitionId, batch: &[u8], is_retriable: bool) {
        let refused_batches = &self.inner.replicas.refused_batches;
        match stamp_of(batch) {
            Some(stamp) if is_retriable => refused_batches.remember(partition, stamp, Instant::now()),
            Some(stamp) => refused_batches.forget(partition, stamp),
            None => {}
        }
    }

    /// Reports a batch that was refused because no topic had this name.
    pub fn note_refused_for_unknown_topic(&self, topic: &str, index: i32, batch: &[u8]) {
        let replicas = &self.inner.replicas;
        if let Some(stamp) = stamp_of(batch).filter(|_| names::check_topic(topic).is_ok()) {
            replicas
                .refused_batches
                .remember_by_name(topic, index, stamp, Instant::now(), || replicas.image());
        }
    }
}

impl Replicas {
    /// Refuses a batch that would overtake a refused one. Call it in the order of the partition's appends.
    pub(crate) fn check_overtaking(&self, partition: &Partition, batch: &BatchHeader) -> Result<()> {
        let Some(stamp) = batch.producer().filter(|_| !batch.is_control()) else { return Ok(()) };
        let log_knows_producer = || partition.log.has_producer_state(stamp.id);
        let checked = self.refused_batches.check(partition.id, stamp, Instant::now, log_knows_producer);
        checked.map_err(|error| match error.code() {
            // librdkafka aborts a transaction at any sequence that is out of order, and this one can still commit.
            ErrorCode::OutOfOrderSequence if batch.is_transactional() => {
                Error::new(ErrorCode::EarlierBatchFailed, error.message()).context(partition)
            }
            _ => error.context(partition),
        })
    }
}

impl RefusedBatches {
    fn check(
        &self,
        partition: PartitionId,
        stamp: ProducerStamp,
        now: impl FnOnce() -> Instant,
        log_knows_producer: impl FnOnce() -> bool,
    ) -> Result<()> {
        if !self.is_in_use.load(Ordering::Acquire) {
            return Ok(());
        }
        let is_known = log_knows_producer();
        let now = now();
        self.change(|table| {
            table.sweep(now);
            if !is_known {
                table.check_first_batch(partition, stamp, now)?;
            }
            // The log takes over from here. If it fails to store the batch, that is a new refusal.
            table.by_id.remove(&(partition, stamp.id));
            Ok(())
        })
    }

    /// Ties each refusal for an unknown name to the topic that now has it, so that a later topic does not inherit it.
    pub(crate) fn resolve_names(&self, image: &Image) {
        self.change(|Table { by_id, by_name, .. }| {
            by_name.retain(|(name, index, producer), refusal| {
                let Some(&topic) = image.topic_ids.get(name) else { return true };
                keep_lowest(by_id, (PartitionId { topic, index: *index }, *producer), *refusal, true);
                false
            });
        });
    }

    fn remember(&self, partition: PartitionId, stamp: ProducerStamp, now: Instant) {
        self.change(|table| table.insert(|table| &mut table.by_id, (partition, stamp.id), stamp, now));
    }

    /// The image is read under the lock, so that a topic which appears meanwhile is not missed.
    fn remember_by_name(
        &self,
        name: &str,
        index: i32,
        stamp: ProducerStamp,
        now: Instant,
        image: impl FnOnce() -> Arc<Image>,
    ) {
        self.change(|table| match image().topic_ids.get(name) {
            Some(&topic) => {
                table.insert(|table| &mut table.by_id, (PartitionId { topic, index }, stamp.id), stamp, now)
            }
            None => table.insert(|table| &mut table.by_name, (name.to_owned(), index, stamp.id), stamp, now),
        });
    }

    /// The batch was refused for good, so nothing need wait for it.
    fn forget(&self, partition: PartitionId, stamp: ProducerStamp) {
        let key = (partition, stamp.id);
        let is_this_batch =
            |refusal: &Refusal| refusal.epoch == stamp.epoch && refusal.sequence == stamp.base_sequence;
        self.change(|table| {
            if table.by_id.get(&key).is_some_and(is_this_batch) {
                table.by_id.remove(&key);
            }
        });
    }

    fn change<T>(&self, change: impl FnOnce(&mut Table) -> T) -> T {
        let mut table = self.table.lock();
        let outcome = change(&mut table);
        assert!(table.len() <= MAX_REFUSALS);
        self.is_in_use.store(table.len() > 0 || table.overflowed_at.is_some(), Ordering::Release);
        outcome
    }
}

impl Table {
    fn len(&self) -> usize {
        self.by_id.len() + self.by_name.len()
    }

    fn insert<K: Ord>(
        &mut self,
        map: fn(&mut Self) -> &mut BTreeMap<K, Refusal>,
        key: K,
        stamp: ProducerStamp,
        now: Instant,
    ) {
        self.sweep(now);
        let has_room = self.len() < MAX_REFUSALS;
        let refusal = Refusal { epoch: stamp.epoch, sequence: stamp.base_sequence, at: now };
        if !keep_lowest(map(self), key, refusal, has_room) {
            self.overflowed_at = Some(now);
        }
    }

    fn check_first_batch(&self, partition: PartitionId, stamp: ProducerStamp, now: Instant) -> Result<()> {
        let ProducerStamp { id: producer, epoch, base_sequence: sequence } = stamp;
        let refusal = self.by_id.get(&(partition, producer)).filter(|refusal| !has_expired(refusal.at, now));
        match refusal {
            Some(refusal) if epoch < refusal.epoch => {
                let message = format!(
                    "producer {producer} has epoch {epoch}, and was fenced by epoch {}",
                    refusal.epoch
                );
                Err(Error::new(ErrorCode::ProducerFenced, message))
            }
            Some(refusal) if epoch == refusal.epoch && is_after(sequence, refusal.sequence) => {
                let message = format!(
                    "producer {producer} sent sequence {sequence}, and must first retry {}, which was refused",
                    refusal.sequence
                );
                Err(Error::new(ErrorCode::OutOfOrderSequence, message))
            }
            // Any batch but a producer's very first may follow one that there was no room to remember.
            _ if sequence != 0 && self.overflowed_at.is_some() => {
                let message = format!(
                    "producer {producer} is new here and starts at sequence {sequence}; it must wait up to five \
                     minutes, since this broker has refused more batches than it can keep in order"
                );
                Err(Error::new(ErrorCode::Unavailable, message))
            }
            _ => Ok(()),
        }
    }

    fn sweep(&mut self, now: Instant) {
        if self.swept_at.is_some_and(|at| now.duration_since(at) < SWEEP_INTERVAL) {
            return;
        }
        self.swept_at = Some(now);
        self.by_id.retain(|_, refusal| !has_expired(refusal.at, now));
        self.by_name.retain(|_, refusal| !has_expired(refusal.at, now));
        self.overflowed_at.take_if(|at| has_expired(*at, now));
    }
}

/// Keeps the lowest sequence of the highest epoch. Returns false if that needed room, and there was none.
fn keep_lowest<K: Ord>(refusals: &mut BTreeMap<K, Refusal>, key: K, new: Refusal, has_room: bool) -> bool {
    match refusals.get_mut(&key) {
        Some(old) => {
            let is_no_later = new.epoch == old.epoch && !is_after(new.sequence, old.sequence);
            if is_no_later || new.epoch > old.epoch || has_expired(old.at, new.at) {
                *old = new;
            }
        }
        None if has_room => _ = refusals.insert(key, new),
        None => return false,
    }
    true
}

fn has_expired(since: Instant, now: Instant) -> bool {
    now.duration_since(since) >= EXPIRY
}

/// Sequences wrap, so the later of two is the one that is less than half the range ahead.
fn is_after(sequence: i32, other: i32) -> bool {
    (1..=i32::MAX / 2).contains(&(sequence.wrapping_sub(other) & i32::MAX))
}

fn stamp_of(batch: &[u8]) -> Option<ProducerStamp> {
    BatchHeader::parse(batch).ok()?.producer()
}
