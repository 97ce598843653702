//! The transactional ids of one shard, as a state machine with no I/O, clock or randomness of its own.
//!
//! As with groups, a handler applies its change at once and leaves its record in [`Transactions::take_records`]. Its
//! answer, and whatever [`Transactions::take_deliveries`] gives, may go out only when every record so far is committed.
//! So a partition takes a transaction's writes only once its being in the transaction is durable, and a marker is sent
//! only for a decision that is. An id begins no transaction until its last one's markers are all written.

mod calls;
mod store;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anabranch_api::internal::{StoredPartition, StoredTransaction, TransactionMarker};
use anabranch_api::v1::{Transaction, TransactionState as State, TransactionalProducer};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::{Image, PartitionId};

pub use self::store::TransactionReplay;
use crate::model::Time;
use crate::shard::by_topic;
use crate::store::Record;

type Id = Arc<str>;

/// The steady clock stops while a machine sleeps, so a distant expiry is worked out afresh this often.
const LONGEST_EXPIRY_WAIT_MS: i64 = 3_600_000;
/// How often an idle id looks whether the wall clock is believed again.
const DOUBTED_CLOCK_WAIT_MS: i64 = 10_000;

/// How long the record of a transaction's completion waits for the id's next one to replace it.
const COMPLETION_DELAY_MS: i64 = 100;

/// A decided transaction's marker, and where it must go. Report back with [`Transactions::delivered`].
#[derive(Clone, Debug, PartialEq)]
pub struct Delivery {
    pub transactional_id: Arc<str>,
    /// Its coordinator epoch is for the sender to fill in.
    pub marker: TransactionMarker,
    pub partitions: Vec<StoredPartition>,
    pub groups: Vec<String>,
}

#[derive(Debug, Default)]
pub struct Transactions {
    ids: BTreeMap<Id, StoredTransaction>,
    image: Arc<Image>,
    max_timeout_ms: i32,
    expiry_ms: i64,
    /// When each id's open transaction times out, its completion is written, or it may expire, by the steady clock.
    timers: BTreeSet<(i64, Id)>,
    timer_of: BTreeMap<Id, i64>,
    /// The ids whose completion has no record yet. If it is lost, their markers are only sent again.
    unwritten: BTreeSet<Id>,
    records: Vec<Record>,
    deliveries: Vec<Delivery>,
}

fn is_ending(transaction: &StoredTransaction) -> bool {
    matches!(transaction.state(), State::PrepareCommit | State::PrepareAbort)
}

/// Whether its producer is from before a restore from a bucket. What that wrote last is lost, so it must commit nothing.
fn predates_restore(image: &Image, stored: &StoredTransaction) -> bool {
    let first_new_id = image.cluster.as_ref().map_or(0, |cluster| cluster.restored_producer_id);
    stored.producer.is_some_and(|producer| producer.id < first_new_id)
}

/// Panics if a handler's change to an id would break an invariant. No request can cause that, only a bug.
fn assert_may_follow(old: &StoredTransaction, new: &StoredTransaction) {
    if is_ending(old) {
        assert_eq!(new.state(), old.state(), "a decision stands until its markers are written");
        assert_eq!(new.partitions, old.partitions, "a decided transaction takes no further partition");
    }
    if old.state() != State::Ongoing && new.state() == State::Ongoing {
        assert_ne!(new.number, old.number, "each transaction has a number of its own");
    } else {
        assert_eq!(new.number, old.number, "a transaction keeps its number");
    }
    if old.state() == State::Ongoing {
        assert_ne!(new.state(), State::Empty, "an open transaction ends with a decision");
        assert!(
            new.partitions.len() >= old.partitions.len(),
            "every partition of a transaction gets its marker"
        );
    }
    if is_ending(new) {
        assert!(new.marked.is_some(), "a marker has a producer");
    }
}

impl TransactionReplay {
    /// Takes up what the last coordinator left: markers are sent again, and timeouts run on from where they were.
    pub fn finish(self, image: Arc<Image>, now: Time) -> Transactions {
        let mut shard = Transactions { ids: self.0, ..Transactions::default() };
        shard
            .ids
            .values_mut()
            .filter(|stored| predates_restore(&image, stored))
            .for_each(calls::fence_for_good);
        shard.take_image(image, now);
        shard.deliveries = shard.ids.iter().filter(|(_, stored)| is_ending(stored)).map(delivery).collect();
        shard
    }
}

fn delivery((id, stored): (&Id, &StoredTransaction)) -> Delivery {
    let marked = stored.marked.unwrap_or_default();
    let marker = TransactionMarker {
        producer_id: marked.id,
        producer_epoch: marked.epoch,
        number: Some(stored.number),
        commit: stored.state() == State::PrepareCommit,
        coordinator_epoch: 0,
    };
    let partitions = stored.partitions.clone();
    let groups = stored.groups.clone();
    Delivery { transactional_id: id.clone(), marker, partitions, groups }
}

impl Transactions {
    /// The records since the last call.
    pub fn take_records(&mut self) -> Vec<Record> {
        std::mem::take(&mut self.records)
    }

    pub fn take_deliveries(&mut self) -> Vec<Delivery> {
        std::mem::take(&mut self.deliveries)
    }

    /// Whether the id's last transaction is decided, and its markers are on their way.
    pub fn is_ending(&self, id: &str) -> bool {
        self.ids.get(id).is_some_and(is_ending)
    }

    /// Every partition and group of a delivery has its marker.
    pub fn delivered(&mut self, delivery: &Delivery, now: Time) {
        let is_awaited =
            |stored: &&StoredTransaction| is_ending(stored) && Some(stored.number) == delivery.marker.number;
        if let Some(stored) = self.ids.get(&delivery.transactional_id).filter(is_awaited) {
            let mut done = StoredTransaction { partitions: Vec::new(), groups: Vec::new(), ..stored.clone() };
            done.set_state(if delivery.marker.commit { State::CompleteCommit } else { State::CompleteAbort });
            done.update_time_ms = now.wall_ms;
            self.ids.insert(delivery.transactional_id.clone(), done);
            self.unwritten.insert(delivery.transactional_id.clone());
            self.set_timer(&delivery.transactional_id, now);
        }
    }

    pub fn set_image(&mut self, image: Arc<Image>, now: Time) {
        if image.version > self.image.version {
            self.take_image(image, now);
        }
    }

    fn take_image(&mut self, image: Arc<Image>, now: Time) {
        let settings = image.cluster_settings();
        self.image = image;
        self.max_timeout_ms = settings.max_transaction_timeout_ms;
        let expiry_ms = settings.transactional_id_expiry_ms;
        if std::mem::replace(&mut self.expiry_ms, expiry_ms) != expiry_ms {
            self.ids.keys().cloned().collect::<Vec<_>>().iter().for_each(|id| self.set_timer(id, now));
        }
    }

    /// When [`tick`](Self::tick) next has work, by the steady clock.
    pub(crate) fn next_deadline_ms(&self) -> Option<i64> {
        self.timers.first().map(|(at_ms, _)| *at_ms)
    }

    pub fn tick(&mut self, now: Time) {
        while let Some((_, id)) = self.timers.first().filter(|(at_ms, _)| *at_ms <= now.steady_ms).cloned() {
            let stored = self.ids[&id].clone();
            if stored.state() == State::Ongoing {
                let cause = if predates_restore(&self.image, &stored) {
                    "the cluster was restored from its bucket".to_owned()
                } else {
                    format!("it ran past its timeout of {} ms", stored.timeout_ms)
                };
                self.abort(&id, stored, cause, now);
                continue;
            }
            if self.unwritten.remove(&id) {
                self.records.push(store::encode(&id, Some(&stored)));
            } else if !now.wall_is_doubted && now.since(stored.update_time_ms) >= self.expiry_ms {
                self.ids.remove(&id);
                self.records.push(store::encode(&id, None));
            }
            self.set_timer(&id, now);
        }
    }

    fn set_timer(&mut self, id: &Id, now: Time) {
        if let Some(old_ms) = self.timer_of.remove(id) {
            self.timers.remove(&(old_ms, id.clone()));
        }
        let Some(stored) = self.ids.get(id).filter(|stored| !is_ending(stored)) else { return };
        let wait_ms = match stored.start_time_ms.filter(|_| stored.state() == State::Ongoing) {
            Some(_) if predates_restore(&self.image, stored) => 0,
            Some(start_ms) => i64::from(stored.timeout_ms) - now.since(start_ms),
            None if self.unwritten.contains(id) => COMPLETION_DELAY_MS,
            None if now.wall_is_doubted => DOUBTED_CLOCK_WAIT_MS,
            None => (self.expiry_ms - now.since(stored.update_time_ms)).min(LONGEST_EXPIRY_WAIT_MS),
        };
        let at_ms = now.steady_ms + wait_ms.max(0);
        self.timer_of.insert(id.clone(), at_ms);
        self.timers.insert((at_ms, id.clone()));
    }

    fn write(&mut self, id: &str, mut stored: StoredTransaction, now: Time) {
        let id = self.ids.get_key_value(id).map_or_else(|| id.into(), |(id, _)| id.clone());
        if let Some(old) = self.ids.get(&id) {
            assert_may_follow(old, &stored);
        }
        stored.update_time_ms = now.wall_ms;
        self.unwritten.remove(&id);
        self.records.push(store::encode(&id, Some(&stored)));
        if is_ending(&stored) && !self.is_ending(&id) {
            self.deliveries.push(delivery((&id, &stored)));
        }
        self.ids.insert(id.clone(), stored);
        self.set_timer(&id, now);
    }

    fn get(&self, id: &str) -> Result<&StoredTransaction> {
        self.ids.get(id).ok_or_else(|| {
            let message = format!("transactional id {id:?} was never initialised, or has expired");
            Error::new(ErrorCode::UnknownTransactionalId, message)
        })
    }

    pub(crate) fn describe(&self, id: &str) -> Result<Transaction> {
        let stored = self.get(id)?;
        let partitions: Vec<_> = stored.partitions.iter().flat_map(PartitionId::try_from).collect();
        let partitions = by_topic(&partitions, &self.image);
        let groups = stored.groups.clone();
        Ok(Transaction { partitions, groups, ..summary(id, stored) })
    }

    pub(crate) fn list(&self) -> Vec<Transaction> {
        self.ids.iter().map(|(id, stored)| summary(id, stored)).collect()
    }
}

fn summary(id: &str, stored: &StoredTransaction) -> Transaction {
    let producer = stored.producer.map(|producer| TransactionalProducer {
        transactional_id: id.to_owned(),
        producer_id: producer.id,
        producer_epoch: producer.epoch,
    });
    let StoredTransaction { state, timeout_ms, start_time_ms, .. } = *stored;
    Transaction { producer, state, timeout_ms, start_time_ms, ..Transaction::default() }
}
