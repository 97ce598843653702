//! What producers ask of their coordinator, and which epoch may ask it.

use anabranch_api::internal::{
    EndRequest, EndResponse, Ending, EnlistRequest, EnlistResponse, InitRequest, InitResponse,
    ProducerIdentity, StoredPartition, StoredTransaction,
};
use anabranch_api::v1::TransactionState as State;
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::{PartitionId, names};
use anabranch_record::TransactionNumber;

use super::{Transactions, is_ending};
use crate::limits::{
    MAX_GROUP_ID_BYTES_PER_TRANSACTION, MAX_GROUPS_PER_TRANSACTION, MAX_PARTITIONS_PER_REQUEST,
    MAX_TRANSACTIONAL_IDS_PER_SHARD, check_room_for_id, invalid,
};
use crate::model::Time;

/// No producer is given this epoch, so that there is always one left for the markers that fence it.
const LAST_EPOCH: i32 = i16::MAX as i32;

impl Transactions {
    /// If a transaction is open it is aborted, and the call must be made again once that has ended.
    pub fn init(&mut self, request: &InitRequest, now: Time) -> Result<InitResponse> {
        let InitRequest { transactional_id: ref id, timeout_ms, current, spare_producer_id } = *request;
        if !(1..=self.max_timeout_ms).contains(&timeout_ms) {
            let message = format!(
                "a transaction's timeout must be from 1 to {} ms (transaction.max.timeout.ms), not {timeout_ms}",
                self.max_timeout_ms
            );
            return Err(Error::new(ErrorCode::InvalidTransactionTimeout, message));
        }
        let Some(mut stored) = self.ids.get(id.as_str()).cloned() else { return self.create(request, now) };
        let is_repeated = current.is_some() && current == stored.previous;
        if current.is_some() && current != stored.producer && !is_repeated {
            return Err(fenced(id));
        }
        check_not_ending(id, &stored)?;
        if stored.state() == State::Ongoing {
            let cause = "its transactional id was initialised again".to_owned();
            self.decide(
                id,
                StoredTransaction { previous: current, abort_cause: cause, ..advanced(stored) },
                false,
                now,
            );
            return Err(still_ending(id));
        }
        if !is_repeated {
            stored = StoredTransaction { previous: current, start_time_ms: None, ..advanced(stored) };
            stored.set_state(State::Empty);
            stored.abort_cause.clear();
        }
        stored.timeout_ms = timeout_ms;
        let producer = Some(renew(&mut stored, Some(spare_producer_id))?);
        self.write(id, stored, now);
        Ok(InitResponse { producer })
    }

    fn create(&mut self, request: &InitRequest, now: Time) -> Result<InitResponse> {
        if self.ids.len() >= MAX_TRANSACTIONAL_IDS_PER_SHARD {
            return Err(invalid(format!(
                "the shard for this transactional id holds {MAX_TRANSACTIONAL_IDS_PER_SHARD}, which is the most; \
                 reuse ids, or lower transactional.id.expiration.ms"
            )));
        }
        check_room_for_id(&self.image, &request.transactional_id, self.ids.keys().map(|id| &**id))?;
        let producer = Some(ProducerIdentity { id: request.spare_producer_id, epoch: 0 });
        let timeout_ms = request.timeout_ms;
        let stored =
            StoredTransaction { producer, timeout_ms, state: State::Empty.into(), ..Default::default() };
        self.write(&request.transactional_id, stored, now);
        Ok(InitResponse { producer })
    }

    pub fn add_partitions(&mut self, request: &EnlistRequest, now: Time) -> Result<EnlistResponse> {
        let id = &request.transactional_id;
        let stored = self.get(&request.transactional_id)?;
        check_holder(id, stored, request.producer)?;
        check_not_ending(id, stored)?;
        let key = |partition: &StoredPartition| (partition.topic_id.clone(), partition.partition);
        let has = |partition| stored.partitions.binary_search_by_key(&key(partition), key).is_ok();
        let has_all = request.partitions.iter().all(has)
            && request.groups.iter().all(|group| stored.groups.binary_search(group).is_ok());
        if has_all && stored.state() == State::Ongoing {
            return Ok(EnlistResponse { number: stored.number });
        }
        if request.only_checks {
            let message = format!("the partition or group was not added to an open transaction of {id:?}");
            return Err(Error::new(ErrorCode::NotInTransaction, message));
        }
        request.partitions.iter().try_for_each(|partition| self.check_partition(partition))?;
        request.groups.iter().try_for_each(|group| names::check_group(group))?;

        let mut stored = stored.clone();
        if stored.state() != State::Ongoing {
            stored.number = TransactionNumber(stored.number).next().0;
            stored.previous = None;
            stored.start_time_ms = Some(now.wall_ms);
            stored.abort_cause = String::new();
            stored.set_state(State::Ongoing);
        }
        stored.partitions.extend(request.partitions.iter().map(|partition| StoredPartition {
            // A copy, since a slice would keep the whole request in memory.
            topic_id: partition.topic_id.to_vec().into(),
            ..*partition
        }));
        stored.partitions.sort_by_key(key);
        stored.partitions.dedup();
        stored.groups.extend_from_slice(&request.groups);
        stored.groups.sort();
        stored.groups.dedup();
        if stored.partitions.len() > MAX_PARTITIONS_PER_REQUEST
            || stored.groups.len() > MAX_GROUPS_PER_TRANSACTION
            || stored.groups.iter().map(String::len).sum::<usize>() > MAX_GROUP_ID_BYTES_PER_TRANSACTION
        {
            return Err(invalid(format!(
                "a transaction may cover {MAX_PARTITIONS_PER_REQUEST} partitions and {MAX_GROUPS_PER_TRANSACTION} groups, \
                 whose ids have 256 KiB in all"
            )));
        }
        let number = stored.number;
        self.write(id, stored, now);
        Ok(EnlistResponse { number })
    }

    /// Every later coordinator then knows the partition too, so one that it does not find was deleted.
    fn check_partition(&self, partition: &StoredPartition) -> Result<()> {
        let PartitionId { topic, index } = partition.try_into()?;
        let unknown =
            || Error::new(ErrorCode::CoordinatorLoading, "the coordinator does not know the partition yet");
        let topic = self.image.topics.get(&topic).ok_or_else(unknown)?;
        self.image.refuse_lanes(topic, "write to")?;
        if topic.internal {
            return Err(Error::new(ErrorCode::NotAllowed, "clients may not write to an internal topic"));
        }
        topic.check_partition(index).map_err(|_| unknown())
    }

    pub fn end(&mut self, request: &EndRequest, now: Time) -> Result<EndResponse> {
        let id = &request.transactional_id;
        let commit = request.commit;
        let ending = request.ending();
        let mut stored = self.get(id)?.clone();
        let outcome = match stored.state() {
            State::PrepareCommit | State::CompleteCommit => Some(true),
            State::PrepareAbort | State::CompleteAbort => Some(false),
            _ => None,
        };
        // A new epoch is what tells a repeat of this call from the end of the next transaction.
        let is_repeated = match ending {
            Ending::SameEpoch => request.producer == stored.producer,
            _ => request.producer.is_some() && request.producer == stored.previous,
        };
        if let Some(committed) = outcome.filter(|_| is_repeated) {
            return match (committed, commit) {
                (true, false) => Err(wrong_state(id, "is committed, and cannot be aborted")),
                (false, true) if stored.abort_cause.is_empty() => Err(wrong_state(id, "was aborted")),
                (false, true) => Err(aborted(id, &stored)),
                _ if ending == Ending::Forced => Ok(EndResponse::default()),
                _ => self.repeat_end(id, stored, request.spare_producer_id, now),
            };
        }
        check_holder(id, &stored, request.producer)?;
        check_not_ending(id, &stored)?;
        let is_open = stored.state() == State::Ongoing;
        match ending {
            Ending::Forced if is_open && !commit => {
                self.abort(id, stored, "an operator aborted it".to_owned(), now);
                return Ok(EndResponse::default());
            }
            Ending::SameEpoch if is_open => stored.marked = stored.producer,
            // Its first write may be on its way yet, and the new epoch keeps that from beginning a transaction.
            Ending::NewEpoch if is_open || !commit => {
                stored = StoredTransaction {
                    previous: stored.producer,
                    abort_cause: String::new(),
                    ..advanced(stored)
                };
                renew(&mut stored, request.spare_producer_id)?;
            }
            _ => return Err(wrong_state(id, "has not begun")),
        }
        let producer = stored.producer;
        self.decide(id, stored, commit, now);
        Ok(EndResponse { producer })
    }

    fn repeat_end(
        &mut self,
        id: &str,
        mut stored: StoredTransaction,
        spare: Option<i64>,
        now: Time,
    ) -> Result<EndResponse> {
        let before = stored.producer;
        let producer = Some(renew(&mut stored, spare)?);
        if before != producer {
            self.write(id, stored, now);
        }
        Ok(EndResponse { producer })
    }

    /// Aborts an open transaction over its producer's head. The producer may abort it too, and then go on.
    pub(super) fn abort(&mut self, id: &str, stored: StoredTransaction, cause: String, now: Time) {
        tracing::info!(transactional_id = id, "aborting a transaction: {cause}");
        self.decide(
            id,
            StoredTransaction { previous: stored.producer, abort_cause: cause, ..advanced(stored) },
            false,
            now,
        );
    }

    fn decide(&mut self, id: &str, mut stored: StoredTransaction, commit: bool, now: Time) {
        stored.set_state(match (commit, stored.partitions.is_empty() && stored.groups.is_empty()) {
            (true, false) => State::PrepareCommit,
            (false, false) => State::PrepareAbort,
            (true, true) => State::CompleteCommit,
            (false, true) => State::CompleteAbort,
        });
        self.write(id, stored, now);
    }
}

/// Uses up the producer's epochs, so that only a new producer can take its transactional id.
pub(super) fn fence_for_good(stored: &mut StoredTransaction) {
    stored.producer.iter_mut().for_each(|producer| producer.epoch = LAST_EPOCH);
    stored.previous = None;
}

/// With the next epoch, which its markers get too.
fn advanced(stored: StoredTransaction) -> StoredTransaction {
    let next = stored.producer.map(|now| ProducerIdentity { epoch: (now.epoch + 1).min(LAST_EPOCH), ..now });
    StoredTransaction { producer: next, marked: next, ..stored }
}

/// The identity to give the producer: a new one, if its epochs have run out.
fn renew(stored: &mut StoredTransaction, spare_id: Option<i64>) -> Result<ProducerIdentity> {
    let producer = stored.producer.get_or_insert_default();
    if producer.epoch >= LAST_EPOCH {
        let id = spare_id
            .ok_or_else(|| invalid("the epochs have run out, and the request has no spare producer id"))?;
        *producer = ProducerIdentity { id, epoch: 0 };
    }
    Ok(*producer)
}

fn check_holder(id: &str, stored: &StoredTransaction, given: Option<ProducerIdentity>) -> Result<()> {
    let given = given.ok_or_else(|| invalid("the request names no producer"))?;
    let known_ids = [stored.producer, stored.marked].map(|known| known.map(|known| known.id));
    if Some(given) == stored.producer && given.epoch < LAST_EPOCH {
        Ok(())
    } else if Some(given) == stored.previous && !stored.abort_cause.is_empty() {
        Err(aborted(id, stored))
    } else if known_ids.contains(&Some(given.id)) {
        Err(fenced(id))
    } else {
        let message = format!("transactional id {id:?} does not belong to producer {}", given.id);
        Err(Error::new(ErrorCode::UnknownTransactionalId, message))
    }
}

fn check_not_ending(id: &str, stored: &StoredTransaction) -> Result<()> {
    if is_ending(stored) { Err(still_ending(id)) } else { Ok(()) }
}

fn still_ending(id: &str) -> Error {
    let message = format!(
        "the last transaction of {id:?} waits for a partition or group to take its marker; \
         see `anabranch transactions describe`"
    );
    Error::new(ErrorCode::TransactionEnding, message)
}

fn fenced(id: &str) -> Error {
    Error::new(ErrorCode::ProducerFenced, format!("transactional id {id:?} has a newer producer or epoch"))
}

fn aborted(id: &str, stored: &StoredTransaction) -> Error {
    Error::new(
        ErrorCode::TransactionAborted,
        format!("the transaction of {id:?} was aborted: {}", stored.abort_cause),
    )
}

fn wrong_state(id: &str, fault: &str) -> Error {
    Error::new(ErrorCode::InvalidTransactionState, format!("the transaction of {id:?} {fault}"))
}
