//! An operator's changes to where a share group starts. Each fences the leader that had loaded the state.

use std::collections::BTreeSet;

use anabranch_api::internal::{
    AlterShareOffsetsRequest, AlterShareOffsetsResponse, DeleteShareOffsetsRequest,
    DeleteShareOffsetsResponse, ShareSummary, StoredShareState,
};
use anabranch_api::v1::offset_reset::Target;
use anabranch_api::v1::{CommittedOffset, ResetOffsetsRequest};
use anabranch_api::{ErrorCode, Result};
use anabranch_cluster::{Image, PartitionId};

use super::Share;
use crate::limits::{check_partition_count, check_write, invalid};
use crate::model::Time;
use crate::shard::{Edit, Shard};

impl Shard {
    /// Kafka's `AlterShareGroupOffsets`, which takes offsets whatever the logs hold.
    pub fn alter_share_offsets(
        &mut self,
        request: &AlterShareOffsetsRequest,
        now: Time,
    ) -> Result<AlterShareOffsetsResponse> {
        check_write(&request.group, request.offsets.len(), 0)?;
        self.check_room(&request.group)?;
        self.edit(&request.group, now, |edit| {
            edit.check_may_be_share_group()?;
            edit.require_empty("change its offsets")?;
            edit.create_share_group();
            let mut response = AlterShareOffsetsResponse::default();
            for (place, asked) in (0..).zip(&request.offsets) {
                match edit.share_partition_for(asked) {
                    Ok(partition) => {
                        edit.restart_share_partition(partition, Some(asked.offset).filter(|at| *at >= 0))
                    }
                    Err(error) => _ = response.insert_refused(place, error.code()),
                }
            }
            Ok(response)
        })
    }

    pub(crate) fn delete_share_offsets(
        &mut self,
        request: &DeleteShareOffsetsRequest,
        now: Time,
    ) -> Result<DeleteShareOffsetsResponse> {
        check_partition_count(request.topics.len())?;
        self.edit(&request.group, now, |edit| {
            edit.require_share_group()?;
            edit.require_empty("delete its offsets")?;
            let mut response = DeleteShareOffsetsResponse::default();
            for (place, name) in (0..).zip(&request.topics) {
                let topic = edit.context.image.topic_ids.get(name).copied();
                match topic.filter(|topic| edit.group.share.baselines.contains_key(topic)) {
                    Some(topic) => edit.forget_share_topic(topic),
                    None => _ = response.insert_refused(place, ErrorCode::UnknownPartition),
                }
            }
            Ok(response)
        })
    }
}

impl Share {
    /// Every partition of the topics that the group has taken up.
    pub(in crate::shard) fn partitions(&self, image: &Image) -> impl Iterator<Item = PartitionId> {
        let topics = self.topics().filter_map(|id| image.topics.get(&id));
        topics.flat_map(|topic| {
            (0..topic.partition_count() as i32).map(|index| PartitionId::new(topic.id, index))
        })
    }
}

impl Edit<'_> {
    pub(in crate::shard) fn share_partition_for(&self, asked: &CommittedOffset) -> Result<PartitionId> {
        let topic = self.context.image.require_topic(&asked.topic)?;
        topic.check_partition(asked.partition)?;
        self.refuse_lane_topics([&asked.topic])?;
        let partition = PartitionId::new(topic.id, asked.partition);
        self.check_room_for_share_state(partition).map(|()| partition)
    }

    /// Refuses a native reset that a share group cannot have.
    pub(in crate::shard) fn check_share_reset(&self, request: &ResetOffsetsRequest) -> Result<()> {
        self.check_may_be_share_group()?;
        if !request.dry_run {
            self.require_empty("reset its offsets")?;
        }
        for reset in &request.resets {
            self.refuse_lane_topics(reset.partitions.iter().map(|named| &named.topic))?;
            match reset.target {
                Some(Target::Skip(_)) => return Err(invalid("a share group skips a record by rejecting it")),
                Some(Target::FromTopic(_)) => {
                    return Err(invalid("a share group cannot move between a topic and its lanes"));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Has every record from `offset` on delivered anew. With none, `share.auto.offset.reset` decides again.
    pub(in crate::shard) fn restart_share_partition(&mut self, partition: PartitionId, offset: Option<i64>) {
        if offset.is_some() {
            self.own_if_mirrored(partition.topic);
        }
        self.put_start_offset(partition, offset);
    }

    pub(in crate::shard) fn put_start_offset(&mut self, partition: PartitionId, offset: Option<i64>) {
        let summary = offset.map(|offset| ShareSummary {
            start_offset: offset,
            end_offset: offset,
            ..Default::default()
        });
        let leader_epoch = self.group.share.states.get(&partition).map_or(0, |state| state.leader_epoch);
        self.put_share_state(partition, StoredShareState { summary, leader_epoch, ..Default::default() });
        self.remove_chunks(partition);
    }

    /// Also forgets each topic of which these are all the partitions.
    pub(in crate::shard) fn forget_share_partitions(&mut self, partitions: &BTreeSet<PartitionId>) {
        for topic in self.group.share.topics().collect::<Vec<_>>() {
            let of_topic = partitions.range(PartitionId::all_of(topic));
            if of_topic.clone().count() == self.context.image.topics[&topic].partition_count() {
                self.forget_share_topic(topic);
            } else {
                of_topic.for_each(|partition| self.restart_share_partition(*partition, None));
            }
        }
    }
}
