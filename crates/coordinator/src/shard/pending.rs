//! Offsets of open transactions. They become the group's when the transaction's marker says so, and until then nobody
//! may take over their partitions from the offsets that are stored.

use std::collections::BTreeMap;

use anabranch_api::internal::hold_offsets_request::Commit;
use anabranch_api::internal::{
    CommitKafkaOffsetsRequest, HoldOffsetsRequest, HoldOffsetsResponse, SettleOffsetsRequest, StoredOffset,
};
use anabranch_api::v1::{CommitOffsetsRequest, CommittedOffset};
use anabranch_api::{Error, ErrorCode, Result, TopicId};
use anabranch_cluster::PartitionId;
use anabranch_record::{ProducerId, TransactionNumber};

use super::group::Group;
use super::group_type::GroupType;
use super::kafka_offsets::Committer;
use super::{Edit, Shard};
use crate::limits::{MAX_ID_BYTES, check_id, check_write, invalid};
use crate::model::{GroupTransaction, MemberEpoch, Time};
use crate::store::Change;

/// How long a group remembers that a transaction has ended. It is as long as a partition does.
pub(super) const ENDED_TRANSACTION_RETENTION_MS: i64 = 24 * 3_600_000;

/// The offsets that may become pending, and why each of the others may not.
type Checked = (Vec<(PartitionId, CommittedOffset)>, HoldOffsetsResponse);

impl Shard {
    /// Kafka's `TxnOffsetCommit`: stores offsets as pending until the transaction's marker comes.
    pub fn commit_transactional_offsets(
        &mut self,
        request: HoldOffsetsRequest,
        now: Time,
    ) -> Result<HoldOffsetsResponse> {
        let commit = request.commit.ok_or_else(|| invalid("the request has no offsets"))?;
        let (group, sequence) = match &commit {
            Commit::Native(commit) => (commit.group.clone(), commit.sequence),
            Commit::Kafka(commit) => (commit.group.clone(), 0),
        };
        self.check_room(&group)?;
        self.edit(&group, now, |edit| {
            let (offsets, response) = match commit {
                Commit::Native(commit) => edit.check_native(commit)?,
                Commit::Kafka(commit) => edit.check_kafka(commit)?,
            };
            edit.store_pending_offsets(
                ProducerId(request.producer_id),
                TransactionNumber(request.transaction),
                sequence,
                offsets,
            )?;
            Ok(response)
        })
    }

    /// Commits or drops a transaction's pending offsets. A marker that comes again, or late, does nothing.
    pub fn complete_transaction(&mut self, request: &SettleOffsetsRequest, now: Time) -> Result<()> {
        let numbered = request.marker.and_then(|marker| Some((marker, TransactionNumber(marker.number?))));
        let (marker, number) =
            numbered.ok_or_else(|| invalid("a group takes only a marker with a number"))?;
        self.edit(&request.group, now, |edit| {
            edit.complete_transaction(ProducerId(marker.producer_id), number, marker.commit)
        });
        Ok(())
    }
}

impl Group {
    fn pending_producers(&self, partition: PartitionId) -> impl Iterator<Item = ProducerId> {
        let all = (partition, ProducerId(i64::MIN))..=(partition, ProducerId(i64::MAX));
        self.pending.range(all).map(|(_, producer)| *producer)
    }

    pub(super) fn is_pending(&self, partition: PartitionId) -> bool {
        self.pending_producers(partition).next().is_some()
    }

    pub(super) fn has_pending_offsets_for(&self, topic: TopicId) -> bool {
        let first = self.pending.range((PartitionId::new(topic, 0), ProducerId(i64::MIN))..).next();
        first.is_some_and(|(partition, _)| partition.topic == topic)
    }

    pub(super) fn pending_partitions(&self) -> Vec<PartitionId> {
        let mut partitions: Vec<_> = self.pending.iter().map(|(partition, _)| *partition).collect();
        partitions.dedup();
        partitions
    }

    fn has_ended(&self, producer: ProducerId, number: TransactionNumber) -> bool {
        self.transactions.get(&producer).is_some_and(|last| {
            last.number.is_after(number) || last.number == number && last.end_time_ms.is_some()
        })
    }
}

impl Edit<'_> {
    fn check_native(&mut self, commit: CommitOffsetsRequest) -> Result<Checked> {
        check_id("a member id", &commit.member_id, MAX_ID_BYTES)?;
        let epoch = MemberEpoch(commit.member_epoch);
        let committer = self.admit_commit(&commit.member_id, epoch, 0)?;
        let check = |asked| Ok((self.check_offset(&asked, committer.as_ref(), epoch)?, asked));
        Ok((commit.offsets.into_iter().map(check).collect::<Result<_>>()?, HoldOffsetsResponse::default()))
    }

    fn check_kafka(&mut self, commit: CommitKafkaOffsetsRequest) -> Result<Checked> {
        let committer = self.admit_kafka_transaction(&commit)?;
        let mut offsets = Vec::new();
        let mut response = HoldOffsetsResponse::default();
        for (place, asked) in (0..).zip(commit.offsets) {
            match self.partition_for(&asked) {
                Err(error) => _ = response.insert_refused(place, error.code()),
                Ok(partition) if self.check_committer(&committer, partition).is_err() => {
                    let message = format!("the member does not own {}-{}", asked.topic, asked.partition);
                    return Err(Error::new(ErrorCode::StaleGeneration, message));
                }
                Ok(partition) => offsets.push((partition, asked)),
            }
        }
        if let Some(id) = committer.member_id() {
            self.note_transactional_offsets(id, &offsets)?;
        }
        Ok((offsets, response))
    }

    fn admit_kafka_transaction(&mut self, commit: &CommitKafkaOffsetsRequest) -> Result<Committer> {
        let who = commit.member.clone().unwrap_or_default();
        let generation = commit.generation;
        self.refuse_share_group(ErrorCode::UnknownGroup, "commit offsets")?;
        // Producers from before KIP-447 name no member, and are fenced by their transactional id alone.
        let is_anonymous = who.member_id.is_empty() && who.instance_id.is_empty();
        if generation < 0 && self.group.member_count() == 0 {
            return Ok(Committer::Outsider);
        }
        if generation < 0 && is_anonymous {
            return Ok(Committer::Anonymous);
        }
        let stale = |error: Error| Error::new(ErrorCode::StaleGeneration, error.message());
        if self.group.info.is_none() {
            return Err(stale(super::unknown_group(self.name)));
        }
        let (id, member) = match self.group.group_type() {
            GroupType::Classic => {
                return self.identify_in(&who, generation).map(|id| self.classic_committer(id));
            }
            GroupType::Consumer | GroupType::Share => self.kafka_member(&who.member_id)?,
        };
        if generation > member.epoch() {
            return Err(stale(member.stale_epoch(id, generation)));
        }
        Ok(Committer::Consumer(id.clone(), MemberEpoch(generation)))
    }

    fn store_pending_offsets(
        &mut self,
        producer: ProducerId,
        number: TransactionNumber,
        sequence: u64,
        offsets: Vec<(PartitionId, CommittedOffset)>,
    ) -> Result<()> {
        if self.group.has_ended(producer, number) {
            let message = format!("the transaction of producer {producer} ended before its offsets came");
            return Err(Error::new(ErrorCode::NotInTransaction, message));
        }
        let open = self.group.transactions.get(&producer).filter(|last| last.number == number);
        let mut transaction =
            open.cloned().unwrap_or(GroupTransaction { number, ..GroupTransaction::default() });
        if sequence != 0 && sequence < transaction.sequence {
            let message = format!("call {sequence} was overtaken by call {}", transaction.sequence);
            return Err(Error::new(ErrorCode::TimedOut, message));
        }
        transaction.sequence = transaction.sequence.max(sequence);
        let live = offsets
            .into_iter()
            .filter(|(partition, asked)| !self.is_overtaken_by_reset(*partition, asked.offset));
        let by_lane = live.flat_map(|(named, asked)| {
            self.group.assignable_within(named).into_iter().map(move |partition| (partition, asked.clone()))
        });
        for (partition, CommittedOffset { offset, leader_epoch, metadata, .. }) in by_lane {
            let orders = self
                .group
                .pending_producers(partition)
                .map(|other| self.group.transactions[&other].offsets[&partition].1);
            let stored = StoredOffset { offset, leader_epoch, metadata, time_ms: self.now.wall_ms };
            transaction.offsets.insert(partition, (stored, orders.max().map_or(0, |last| last + 1)));
        }
        let metadata_bytes = transaction.offsets.values().map(|(stored, _)| stored.metadata.len()).sum();
        check_write(self.name, transaction.offsets.len(), metadata_bytes)?;
        if !transaction.offsets.is_empty() {
            self.create_group();
        }
        self.write(Change::Transaction(producer, Some(transaction)));
        Ok(())
    }

    fn complete_transaction(&mut self, producer: ProducerId, number: TransactionNumber, commits: bool) {
        if self.group.has_ended(producer, number) {
            return;
        }
        let last = self.group.transactions.get(&producer).cloned().unwrap_or_default();
        let time_ms = self.now.wall_ms;
        let ended = GroupTransaction { number, end_time_ms: Some(time_ms), ..GroupTransaction::default() };
        self.write(Change::Transaction(producer, Some(ended)));
        self.expire_by(time_ms.saturating_add(ENDED_TRANSACTION_RETENTION_MS));
        if commits && last.number == number {
            for (&partition, (stored, _)) in &last.offsets {
                if self.context.image.topics.contains_key(&partition.topic) {
                    self.store_offset(partition, StoredOffset { time_ms, ..stored.clone() });
                }
            }
            self.supersede(last.offsets.iter().map(|(partition, (_, order))| (*partition, *order)));
        }
        self.assign_released(last.offsets.keys());
        if !self.group.plans.is_empty() && self.group.member_count() == 0 {
            self.steer_soon();
        }
    }

    /// Drops the offsets that transactions hold for each partition below its order, since a later one is now stored.
    fn supersede(&mut self, partitions: impl IntoIterator<Item = (PartitionId, u64)>) {
        let mut changed = BTreeMap::new();
        for (partition, order) in partitions {
            for producer in self.group.pending_producers(partition) {
                let transaction = &self.group.transactions[&producer];
                if transaction.offsets[&partition].1 < order {
                    changed.entry(producer).or_insert_with(|| transaction.clone()).offsets.remove(&partition);
                }
            }
        }
        changed
            .into_iter()
            .for_each(|(producer, rest)| self.write(Change::Transaction(producer, Some(rest))));
    }

    /// An offset that is stored or deleted outside a transaction stands, whatever those that are open do later.
    pub(super) fn discard_pending_offsets(&mut self, partitions: &[PartitionId]) {
        if !self.group.pending.is_empty() {
            let lanes = partitions.iter().flat_map(|partition| self.group.assignable_within(*partition));
            let partitions: Vec<_> = lanes.collect();
            self.supersede(partitions.iter().map(|partition| (*partition, u64::MAX)));
            self.assign_released(&partitions);
        }
    }
}
