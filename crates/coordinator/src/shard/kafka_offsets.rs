//! Offsets by Kafka's rules, for groups of either type: who may commit, fetch and delete them.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::internal::{
    CommitKafkaOffsetsRequest, CommitKafkaOffsetsResponse, DeleteKafkaOffsetsRequest,
    DeleteKafkaOffsetsResponse, FetchKafkaOffsetsRequest, FetchKafkaOffsetsResponse, MemberIdentity,
    StoredLastCommit, StoredOffset,
};
use anabranch_api::v1::{CommittedOffset, FetchOffsetsRequest};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::PartitionId;

use super::describe::by_topic;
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
        let FetchKafkaOffsetsRequest { group, topics, member_id: id, member_epoch, partition_counts } =
            request;
        self.check_partition_counts(&group, &partition_counts)?;
        if !id.is_empty() || member_epoch >= 0 {
            self.edit(&group, now, |edit| {
                let (_, member) = match edit.group.group_type() {
                    GroupType::Classic | GroupType::Share => return Ok(()),
                    GroupType::Consumer => edit.kafka_member(&id)?,
                };
                if member_epoch == member.epoch() {
                    Ok(())
                } else {
                    Err(member.stale_epoch(&id, member_epoch))
                }
            })?;
        }
        let pending = self.groups.get(group.as_str()).into_iter().flat_map(|group| {
            group.pending_partitions().into_iter().flat_map(|one| [one, group.stored_partition(one)])
        });
        let pending: BTreeSet<_> = pending.collect();
        let offsets =
            self.fetch_offsets(&FetchOffsetsRequest { group, topics, require_stable: false })?.offsets;
        Ok(FetchKafkaOffsetsResponse { offsets, pending: by_topic(&pending, &self.context.image) })
    }

    /// Where the broker and this shard disagree on a topic's partition count, they disagree on its lanes' indexes.
    fn check_partition_counts(&self, group: &str, counts_at_broker: &BTreeMap<String, i32>) -> Result<()> {
        let Some(group) = self.groups.get(group) else { return Ok(()) };
        for (name, count) in counts_at_broker {
            let layout = self.context.image.topic_ids.get(name).and_then(|topic| group.wide_layout(*topic));
            if layout.is_some_and(|layout| layout.partitions != *count) {
                return Err(Error::new(
                    ErrorCode::CoordinatorLoading,
                    "a topic's lanes are getting new indexes",
                ));
            }
        }
        Ok(())
    }

    pub(crate) fn delete_kafka_offsets(
        &mut self,
        request: &DeleteKafkaOffsetsRequest,
        now: Time,
    ) -> Result<DeleteKafkaOffsetsResponse> {
        check_write(&request.group, request.topics.iter().map(|topic| topic.partitions.len()).sum(), 0)?;
        self.edit(&request.group, now, |edit| {
            edit.refuse_share_group(ErrorCode::UnknownGroup, "have committed offsets")?;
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

/// Who makes a commit in Kafka's protocol.
#[derive(Debug)]
pub(super) enum Committer {
    /// A consumer or tool outside an empty group.
    Outsider,
    /// A producer from before KIP-447, which names no member.
    Anonymous,
    /// With what it holds, if the group has lanes.
    Classic(MemberId, BTreeSet<PartitionId>),
    Consumer(MemberId, MemberEpoch),
}

impl Committer {
    pub(super) fn member_id(&self) -> Option<&MemberId> {
        match self {
            Self::Classic(id, _) | Self::Consumer(id, _) => Some(id),
            Self::Outsider | Self::Anonymous => None,
        }
    }
}

impl Edit<'_> {
    fn commit_kafka_offsets(
        &mut self,
        request: CommitKafkaOffsetsRequest,
    ) -> Result<CommitKafkaOffsetsResponse> {
        let who = request.member.unwrap_or_default();
        let committer = match self.rejoining_owner(&who, request.generation, &request.offsets) {
            Some(id) => self.classic_committer(id),
            None => self.admit_kafka_commit(&who, request.generation, request.knows_epochs)?,
        };
        let mut response = CommitKafkaOffsetsResponse::default();
        let count = request.offsets.len();
        let time_ms = self.now.wall_ms;
        let mut stored = Vec::new();
        let check = |asked| {
            let partition = self.partition_for(asked).map_err(|error| error.code())?;
            self.check_committer(&committer, partition).map(|()| partition)
        };
        let offsets: Vec<_> = request.offsets.iter().map(|asked| (asked.clone(), check(asked))).collect();
        let stale = committer.member_id().map(|id| self.stale_repeats(id, &offsets)).unwrap_or_default();
        for (place, (asked, checked)) in (0..).zip(offsets) {
            if stale.contains(&(place as usize)) {
                continue;
            }
            // The request's earlier offsets may have used up the group's room.
            let checked = checked.and_then(|partition| {
                self.check_room_for(partition).map(|()| partition).map_err(|error| error.code())
            });
            match checked {
                Err(code) => _ = response.insert_refused(place, code),
                Ok(partition) if self.is_overtaken_by_reset(partition, asked.offset) => {}
                Ok(partition) => {
                    let CommittedOffset { offset, leader_epoch, metadata, .. } = asked;
                    self.store_offset(partition, StoredOffset { offset, leader_epoch, metadata, time_ms });
                    stored.push(partition);
                }
            }
        }
        self.discard_pending_offsets(&stored);
        if let Committer::Consumer(id, _) = committer
            && response.refused.len() < count
        {
            self.write(Change::LastCommit(id, Some(StoredLastCommit { sequence: 0, time_ms })));
        }
        Ok(response)
    }

    /// Refuses a commit as a whole, or says who makes it.
    fn admit_kafka_commit(
        &mut self,
        who: &MemberIdentity,
        generation: i32,
        knows_epochs: bool,
    ) -> Result<Committer> {
        self.refuse_share_group(ErrorCode::UnknownGroup, "commit offsets")?;
        if generation < 0 && self.group.member_count() == 0 {
            return Ok(Committer::Outsider);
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
            GroupType::Classic => {
                return self.admit_classic_commit(who, generation).map(|id| self.classic_committer(id));
            }
            GroupType::Consumer | GroupType::Share => self.kafka_member(&who.member_id)?,
        };
        if !knows_epochs {
            let message = format!("member {id} of a consumer group must commit with its member epoch");
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
        if generation > member.epoch() {
            return Err(member.stale_epoch(id, generation));
        }
        Ok(Committer::Consumer(id.clone(), MemberEpoch(generation)))
    }

    pub(super) fn classic_committer(&self, id: MemberId) -> Committer {
        let has_lanes = !self.group.layouts.is_empty();
        let holdings =
            if has_lanes { self.group.classic_holdings(&id, &self.context.image) } else { BTreeSet::new() };
        Committer::Classic(id, holdings)
    }

    /// Kafka lets a member commit for partitions that it was never assigned. So do we, unless another owns them, or
    /// they are lanes: an index that the member does not hold may be from before a switch.
    pub(super) fn check_committer(
        &self,
        committer: &Committer,
        partition: PartitionId,
    ) -> Result<(), ErrorCode> {
        let has_lanes = self.group.wide_layout(partition.topic).is_some();
        let is_lane = self.group.lane(partition).is_some();
        let (may_commit, refusal) = match committer {
            Committer::Outsider => return Ok(()),
            Committer::Anonymous => (!has_lanes || is_lane, ErrorCode::StaleGeneration),
            Committer::Classic(_, holdings) => {
                (!has_lanes || is_lane && holdings.contains(&partition), ErrorCode::RebalanceInProgress)
            }
            Committer::Consumer(id, epoch) => {
                let assignment = &self.group.members[id].assignment;
                let may_commit = match assignment.owned.get(&partition) {
                    Some(ownership) => ownership.assigned <= *epoch,
                    None => {
                        !has_lanes
                            && *epoch == assignment.epoch
                            && !self.group.owners.contains_key(&partition)
                    }
                };
                (may_commit, ErrorCode::StaleMemberEpoch)
            }
        };
        if may_commit { Ok(()) } else { Err(refusal) }
    }
}
