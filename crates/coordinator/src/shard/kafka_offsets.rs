//! Offsets by Kafka's rules, for groups of either type: who may commit, fetch and delete them.

use anabranch_api::internal::{
    CommitKafkaOffsetsRequest, CommitKafkaOffsetsResponse, DeleteKafkaOffsetsRequest,
    DeleteKafkaOffsetsResponse, FetchKafkaOffsetsRequest, FetchKafkaOffsetsResponse, MemberIdentity,
    StoredLastCommit, StoredOffset,
};
use anabranch_api::v1::{CommittedOffset, FetchOffsetsRequest};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::PartitionId;

use super::describe::by_topic;
use super::group::Group;
use super::group_type::GroupType;
use super::{Edit, Shard, unknown_group};
use crate::limits::check_write;
use crate::model::{MemberEpoch, MemberId, Time};
use crate::store::Change;

impl Shard {
    pub(crate) fn commit_kafka_offsets(
        &mut self,
        request: CommitKafkaOffsetsRequest,
        now: Time,
    ) -> Result<CommitKafkaOffsetsResponse> {
        let metadata_bytes = request.offsets.iter().map(|offset| offset.metadata.len()).sum();
        check_write(&request.group, request.offsets.len(), metadata_bytes)?;
        self.check_room(&request.group)?;
        self.edit(&request.group.clone(), now, |edit| edit.commit_kafka_offsets(request))
    }

    pub(crate) fn fetch_kafka_offsets(
        &mut self,
        request: FetchKafkaOffsetsRequest,
        now: Time,
    ) -> Result<FetchKafkaOffsetsResponse> {
        let FetchKafkaOffsetsRequest { group, topics, member_id: id, member_epoch, .. } = request;
        if !id.is_empty() || member_epoch >= 0 {
            self.edit(&group, now, |edit| {
                let (_, member) = match edit.group.group_type() {
                    GroupType::Classic => return Ok(()),
                    GroupType::Consumer => edit.kafka_member(&id)?,
                };
                if member_epoch == member.epoch() {
                    Ok(())
                } else {
                    Err(member.stale_epoch(&id, member_epoch))
                }
            })?;
        }
        let pending = self.groups.get(group.as_str()).map(Group::pending_partitions).unwrap_or_default();
        let offsets =
            self.fetch_offsets(&FetchOffsetsRequest { group, topics, require_stable: false })?.offsets;
        Ok(FetchKafkaOffsetsResponse { offsets, pending: by_topic(&pending, &self.context.image) })
    }

    pub(crate) fn delete_kafka_offsets(
        &mut self,
        request: &DeleteKafkaOffsetsRequest,
        now: Time,
    ) -> Result<DeleteKafkaOffsetsResponse> {
        check_write(&request.group, request.topics.iter().map(|topic| topic.partitions.len()).sum(), 0)?;
        self.edit(&request.group, now, |edit| {
            let in_use = edit.check_offset_deletion()?;
            let mut response = DeleteKafkaOffsetsResponse::default();
            let mut covered = Vec::new();
            let asked =
                request.topics.iter().flat_map(|of| of.partitions.iter().map(move |&index| (of, index)));
            for (place, (of, index)) in (0..).zip(asked) {
                let topic =
                    edit.context.image.topic(&of.topic).filter(|topic| topic.check_partition(index).is_ok());
                match topic.map(|topic| topic.id) {
                    None => _ = response.insert_refused(place, ErrorCode::UnknownPartition),
                    Some(topic) if in_use.has(topic) => {
                        _ = response.insert_refused(place, ErrorCode::GroupNotEmpty)
                    }
                    Some(topic) => covered.push(PartitionId { topic, index }),
                }
            }
            edit.forget_offsets(&covered);
            Ok(response)
        })
    }
}

impl Edit<'_> {
    fn commit_kafka_offsets(
        &mut self,
        request: CommitKafkaOffsetsRequest,
    ) -> Result<CommitKafkaOffsetsResponse> {
        let who = request.member.unwrap_or_default();
        let epoch = MemberEpoch(request.generation);
        let committer = self.admit_kafka_commit(&who, request.generation, request.knows_epochs)?;
        let mut response = CommitKafkaOffsetsResponse::default();
        let count = request.offsets.len();
        let time_ms = self.now.wall_ms;
        let mut stored = Vec::new();
        for (place, asked) in (0..).zip(request.offsets) {
            match self.partition_for(&asked) {
                Err(error) => _ = response.insert_refused(place, error.code()),
                Ok(partition)
                    if committer.as_ref().is_some_and(|id| !self.may_commit(id, epoch, &partition)) =>
                {
                    response.insert_refused(place, ErrorCode::StaleMemberEpoch);
                }
                Ok(partition) => {
                    let CommittedOffset { offset, leader_epoch, metadata, .. } = asked;
                    self.store_offset(partition, StoredOffset { offset, leader_epoch, metadata, time_ms });
                    stored.push(partition);
                }
            }
        }
        self.discard_pending_offsets(&stored);
        if let Some(id) = committer.filter(|_| response.refused.len() < count) {
            self.write(Change::LastCommit(id, Some(StoredLastCommit { sequence: 0, time_ms })));
        }
        Ok(response)
    }

    /// Refuses a commit as a whole. For a member of a consumer group, whose partitions are then checked one by
    /// one, it gives the member's id.
    fn admit_kafka_commit(
        &mut self,
        who: &MemberIdentity,
        generation: i32,
        knows_epochs: bool,
    ) -> Result<Option<MemberId>> {
        if generation < 0 && self.group.member_count() == 0 {
            return Ok(None);
        }
        if self.group.info.is_none() {
            let error = unknown_group(self.name);
            return Err(if knows_epochs {
                error
            } else {
                Error::new(ErrorCode::StaleGeneration, error.message())
            });
        }
        let (id, member) = match self.group.group_type() {
            GroupType::Classic => return self.admit_classic_commit(who, generation).map(|()| None),
            GroupType::Consumer => self.kafka_member(&who.member_id)?,
        };
        if !knows_epochs {
            let message = format!("member {id} of a consumer group must commit with its member epoch");
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
        if generation > member.epoch() {
            return Err(member.stale_epoch(id, generation));
        }
        Ok(Some(id.clone()))
    }

    /// Kafka lets a member commit for partitions that it was never assigned. So do we, unless another owns them.
    pub(super) fn may_commit(&self, id: &MemberId, epoch: MemberEpoch, partition: &PartitionId) -> bool {
        let assignment = &self.group.members[id].assignment;
        match assignment.owned.get(partition) {
            Some(ownership) => ownership.assigned <= epoch,
            None => epoch == assignment.epoch && !self.group.owners.contains_key(partition),
        }
    }
}
