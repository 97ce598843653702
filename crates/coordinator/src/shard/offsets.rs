//! Committing offsets, fenced by ownership, and reading them back.

use std::collections::BTreeSet;

use anabranch_api::internal::{Inspection, StoredGroup, StoredLastCommit, StoredOffset};
use anabranch_api::v1::{
    CommitOffsetsRequest, CommitOffsetsResponse, CommittedOffset, FetchOffsetsRequest, FetchOffsetsResponse,
    PartitionError,
};
use anabranch_api::{Error, ErrorCode, Result, TopicId};
use anabranch_cluster::PartitionId;

use super::{Edit, Shard};
use crate::limits::{
    MAX_ID_BYTES, check_id, check_partition_count, check_room_for_offset, check_write, invalid,
};
use crate::model::{MemberEpoch, MemberId, Time};
use crate::store::Change;

impl Shard {
    pub fn commit(&mut self, request: CommitOffsetsRequest, now: Time) -> Result<CommitOffsetsResponse> {
        check_id("a member id", &request.member_id, MAX_ID_BYTES)?;
        let metadata_bytes = request.offsets.iter().map(|offset| offset.metadata.len()).sum();
        check_write(&request.group, request.offsets.len(), metadata_bytes)?;
        self.check_room(&request.group)?;
        self.edit(&request.group.clone(), now, |edit| edit.commit(request))
    }

    pub fn fetch_offsets(&self, request: &FetchOffsetsRequest) -> Result<FetchOffsetsResponse> {
        check_partition_count(request.topics.iter().map(|topic| topic.partitions.len().max(1)).sum())?;
        let Some(group) = self.groups.get(request.group.as_str()) else { return Ok(Default::default()) };
        let image = &self.context.image;
        let mut whole = BTreeSet::new();
        let mut wanted = BTreeSet::new();
        for asked in &request.topics {
            let Some(&topic) = image.topic_ids.get(&asked.topic) else { continue };
            wanted.extend(asked.partitions.iter().map(|&index| PartitionId { topic, index }));
            whole.extend(asked.partitions.is_empty().then_some(topic));
        }
        let is_asked = |one: &PartitionId| {
            request.topics.is_empty() || whole.contains(&one.topic) || wanted.contains(one)
        };
        let mut pending = group.pending.iter().map(|(one, _)| one).filter(|one| {
            request.require_stable && (is_asked(one) || is_asked(&group.stored_partition(**one)))
        });
        if let Some((topic, index)) =
            pending.find_map(|one| Some((&image.topics.get(&one.topic)?.name, one.index)))
        {
            // A caller who named no topic may have no right to know of this one.
            let partition =
                if request.topics.is_empty() { "a partition".to_owned() } else { format!("{topic}-{index}") };
            let message =
                format!("an open transaction has an offset of group {:?} for {partition}", request.group);
            return Err(Error::new(ErrorCode::OffsetsPending, message));
        }
        if request.topics.is_empty() {
            wanted.extend(group.offsets.keys());
        }
        for topic in whole {
            wanted.extend(group.offsets.range(PartitionId::all_of(topic)).map(|(partition, _)| partition));
        }
        let committed = |partition: PartitionId| {
            let topic = image.topics.get(&partition.topic)?;
            let stored = group.folded_offset(topic, partition.index)?;
            Some(CommittedOffset {
                topic: topic.name.clone(),
                partition: partition.index,
                offset: stored.offset,
                leader_epoch: stored.leader_epoch,
                metadata: stored.metadata,
                topic_id: partition.topic.to_bytes(),
            })
        };
        let mut offsets: Vec<_> = wanted.into_iter().filter_map(committed).collect();
        offsets.sort_by(|a, b| a.topic.cmp(&b.topic));
        Ok(FetchOffsetsResponse { offsets })
    }

    /// For each of these offsets that may be followed by a gap, the question that finds the gap's end.
    pub(crate) fn gap_inspections(
        &self,
        group: &str,
        offsets: &[CommittedOffset],
    ) -> Vec<Option<(Inspection, usize)>> {
        let image = &self.context.image;
        let inspection = |committed: &CommittedOffset| {
            let id = PartitionId::new(*image.topic_ids.get(&committed.topic)?, committed.partition);
            self.groups.get(group)?.gap_inspection(image, id)
        };
        offsets.iter().map(inspection).collect()
    }
}

impl Edit<'_> {
    fn commit(&mut self, request: CommitOffsetsRequest) -> Result<CommitOffsetsResponse> {
        let epoch = MemberEpoch(request.member_epoch);
        let committer = self.admit_commit(&request.member_id, epoch, request.sequence)?;
        let mut stored = Vec::new();
        let mut refused = Vec::new();
        let time_ms = self.now.wall_ms;
        for asked in request.offsets {
            match self.check_offset(&asked, committer.as_ref(), epoch) {
                Ok(partition) if self.is_overtaken_by_reset(partition, asked.offset) => {}
                Ok(partition) => {
                    let CommittedOffset { offset, leader_epoch, metadata, .. } = asked;
                    self.store_offset(partition, StoredOffset { offset, leader_epoch, metadata, time_ms });
                    stored.push(partition);
                }
                Err(error) => refused.push(PartitionError {
                    topic: asked.topic,
                    partition: asked.partition,
                    error: Some(error.into()),
                }),
            }
        }
        self.discard_pending_offsets(&stored);
        if let Some(id) = committer {
            self.touch(&id);
            if !stored.is_empty() {
                let last = self.group.members[&id].last_commit.map_or(0, |last| last.sequence);
                let sequence = last.max(request.sequence);
                self.write(Change::LastCommit(id, Some(StoredLastCommit { sequence, time_ms })));
            }
        }
        Ok(CommitOffsetsResponse { refused })
    }

    /// Refuses a commit as a whole, or gives the member that makes it.
    pub(super) fn admit_commit(
        &self,
        id: &str,
        epoch: MemberEpoch,
        sequence: u64,
    ) -> Result<Option<MemberId>> {
        self.refuse_share_group(ErrorCode::InconsistentGroupProtocol, "commit offsets")?;
        if id.is_empty() {
            return self.require_empty("commit from outside it").map(|()| None);
        }
        let (id, member) = self.group.members.get_key_value(id).ok_or_else(|| self.not_a_member(id))?;
        if epoch > member.assignment.epoch {
            return Err(self.fenced(id, &format!("it never had epoch {}", epoch.0)));
        }
        let last = member.last_commit.map_or(0, |last| last.sequence);
        if sequence != 0 && sequence < last {
            let message = format!("commit {sequence} of member {id} was overtaken by its commit {last}");
            return Err(Error::new(ErrorCode::TimedOut, message));
        }
        Ok(Some(id.clone()))
    }

    /// The partition that an offset is for, if that exists and the offset's metadata can be stored.
    pub(super) fn partition_for(&self, asked: &CommittedOffset) -> Result<PartitionId> {
        let topic = self.context.image.require_topic(&asked.topic)?;
        if !asked.topic_id.is_empty() && TopicId::try_from(&asked.topic_id)? != topic.id {
            let message = format!("topic {:?} was deleted, and the one with its name is new", topic.name);
            return Err(Error::new(ErrorCode::UnknownTopic, message));
        }
        let partition = self.group.check_index(topic, asked.partition)?;
        // Kafka counts a Java string's length. Its protocol can give back no more than 32,767 bytes.
        let limit = self.context.limits.metadata_length;
        let length = asked.metadata.encode_utf16().count();
        if length > limit || asked.metadata.len() > i16::MAX as usize {
            let message = format!(
                "an offset's metadata may have at most {limit} characters (offset.metadata.max.bytes) in 32,767 bytes, \
                 and this has {length} in {}",
                asked.metadata.len()
            );
            return Err(Error::new(ErrorCode::OffsetMetadataTooLarge, message));
        }
        self.check_room_for(partition).map(|()| partition)
    }

    pub(super) fn check_room_for(&self, partition: PartitionId) -> Result<()> {
        if self.group.offsets.contains_key(&self.group.stored_partition(partition)) {
            return Ok(());
        }
        check_room_for_offset(self.name, self.group.offsets.len())
    }

    pub(super) fn check_offset(
        &self,
        asked: &CommittedOffset,
        by: Option<&MemberId>,
        epoch: MemberEpoch,
    ) -> Result<PartitionId> {
        let partition = self.partition_for(asked)?;
        if asked.offset < 0 {
            return Err(invalid(format!("an offset may not be negative, and this is {}", asked.offset)));
        }
        let Some(id) = by else { return Ok(partition) };
        let fault = match self.group.members[id].assignment.owned.get(&partition) {
            Some(ownership) if ownership.assigned <= epoch => return Ok(partition),
            Some(_) => {
                format!("member {id} did not own {}-{} at epoch {}", asked.topic, partition.index, epoch.0)
            }
            None => format!("member {id} does not own {}-{}", asked.topic, partition.index),
        };
        Err(Error::new(ErrorCode::PartitionNotOwned, fault))
    }

    /// Does nothing if the group exists.
    pub(super) fn create_group(&mut self) {
        if self.group.info.is_none() {
            self.write(Change::Info(Some(StoredGroup::default())));
        }
    }

    pub(super) fn store_offset(&mut self, partition: PartitionId, offset: StoredOffset) {
        self.own_if_mirrored(partition.topic);
        self.put_offset(partition, offset);
    }

    /// As [`store_offset`](Self::store_offset), for an offset that no consumer or operator gave here.
    pub(super) fn put_offset(&mut self, partition: PartitionId, offset: StoredOffset) {
        self.create_group();
        self.put_baseline(partition.topic);
        self.expire_by(offset.time_ms.saturating_add(self.context.retention_ms));
        match self.group.offset(&partition).filter(|old| old.offset == offset.offset).map(|old| old.time_ms) {
            Some(first_ms) => _ = self.group.unmoved_since_ms.entry(partition).or_insert(first_ms),
            None => _ = self.group.unmoved_since_ms.remove(&partition),
        }
        self.write_offset(partition, offset);
    }
}
