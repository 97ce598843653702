//! Deleting some of a group's offsets, or the group.

use std::collections::BTreeSet;

use anabranch_api::internal::{StoredCompletedRequest, StoredMove};
use anabranch_api::v1::{DeleteGroupRequest, DeleteOffsetsRequest, DeleteOffsetsResponse, TopicPartitions};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::PartitionId;

use super::describe::by_topic;
use super::group::TopicsInUse;
use super::group_type::GroupType;
use super::{Edit, Shard, unknown_group};
use crate::limits::{MAX_REQUEST_ID_BYTES, check_id, check_partition_count, check_write};
use crate::model::Time;
use crate::store::Change;

const MAX_COMPLETED_REQUESTS_PER_GROUP: usize = 16;

impl Shard {
    pub(crate) fn delete_offsets(
        &mut self,
        request: &DeleteOffsetsRequest,
        now: Time,
    ) -> Result<DeleteOffsetsResponse> {
        self.edit(&request.group, now, |edit| edit.delete_offsets(&request.topics))
    }

    pub(crate) fn delete_group(&mut self, request: &DeleteGroupRequest, now: Time) -> Result<()> {
        check_id("a request id", &request.request_id, MAX_REQUEST_ID_BYTES)?;
        self.edit(&request.group, now, |edit| {
            if edit.group.completed_requests.contains_key(&request.request_id) {
                return Ok(());
            }
            edit.group.info.as_ref().ok_or_else(|| unknown_group(edit.name))?;
            edit.require_empty("delete it")?;
            for partition in edit.group.offsets.keys().copied().collect::<Vec<_>>() {
                edit.remove_offset(partition);
            }
            edit.discard_pending_offsets(&edit.group.pending_partitions());
            edit.drop_idle_baselines();
            edit.remove_group();
            edit.remember_request(&request.request_id, Vec::new());
            Ok(())
        })
    }
}

impl Edit<'_> {
    pub(super) fn remember_request(&mut self, request_id: &str, moves: Vec<StoredMove>) {
        if !request_id.is_empty() {
            if self.group.completed_requests.len() >= MAX_COMPLETED_REQUESTS_PER_GROUP
                && let Some((oldest, _)) =
                    self.group.completed_requests.iter().min_by_key(|(_, completed)| completed.time_ms)
            {
                self.write(Change::CompletedRequest(oldest.clone(), None));
            }
            let completed = StoredCompletedRequest { time_ms: self.now.wall_ms, moves };
            self.write(Change::CompletedRequest(request_id.to_owned(), Some(completed)));
        }
        self.schedule_expiry();
    }

    fn partitions_of(&self, asked: &TopicPartitions) -> Result<Vec<PartitionId>> {
        let topic = self.context.image.require_topic(&asked.topic)?;
        let of_topic = |index| PartitionId { topic: topic.id, index };
        if asked.partitions.is_empty() {
            return Ok((0..topic.partition_count() as i32).map(of_topic).collect());
        }
        check_partition_count(asked.partitions.len())?;
        asked.partitions.iter().map(|&index| topic.check_partition(index).map(|()| of_topic(index))).collect()
    }

    /// Refuses a group none of whose offsets may be deleted, and otherwise gives the topics to spare.
    pub(super) fn check_offset_deletion(&self) -> Result<TopicsInUse> {
        self.group.info.as_ref().ok_or_else(|| unknown_group(self.name))?;
        let subscriptions_are_known = match self.group.group_type() {
            GroupType::Classic => self.group.has_classic_consumers(),
            GroupType::Consumer => true,
            // As in Kafka, it must be empty whatever its members read.
            GroupType::Share => false,
        };
        if !subscriptions_are_known {
            self.require_empty("delete its offsets")?;
        }
        Ok(self.group.topics_in_use(&self.context.image))
    }

    fn delete_offsets(&mut self, topics: &[TopicPartitions]) -> Result<DeleteOffsetsResponse> {
        let in_use = self.check_offset_deletion()?;
        let mut covered = BTreeSet::new();
        let mut count = 0;
        for asked in topics {
            let partitions = self.partitions_of(asked)?;
            if partitions.first().is_some_and(|first| in_use.has(first.topic)) {
                let name = self.name;
                let topic = &asked.topic;
                let message =
                    format!("group {name:?} subscribes to topic {topic:?}; stop its consumers first");
                return Err(Error::new(ErrorCode::GroupNotEmpty, message));
            }
            count += partitions.len();
            check_write(self.name, count, 0)?;
            covered.extend(partitions);
        }
        self.forget_offsets(&covered);
        self.forget_share_partitions(&covered);
        Ok(DeleteOffsetsResponse { deleted: by_topic(&covered, &self.context.image) })
    }

    pub(super) fn forget_offsets<'a>(&mut self, partitions: impl IntoIterator<Item = &'a PartitionId>) {
        let partitions: Vec<_> = partitions.into_iter().copied().collect();
        for partition in &partitions {
            self.remove_offset(*partition);
        }
        self.raise_baselines_past(&partitions);
        self.discard_pending_offsets(&partitions);
        self.schedule_expiry();
    }
}
