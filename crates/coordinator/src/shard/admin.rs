//! What operators do to a group: reset its offsets, delete some of them, or delete it.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::internal::{RecordCount, StoredCompletedRequest, StoredMove, StoredOffset};
use anabranch_api::v1::offset_reset::Target;
use anabranch_api::v1::offset_spec::Spec;
use anabranch_api::v1::{
    DeleteGroupRequest, DeleteOffsetsRequest, DeleteOffsetsResponse, MovedOffset, OffsetSpec,
    ResetOffsetsRequest, ResetOffsetsResponse, TopicPartitions,
};
use anabranch_api::{Error, ErrorCode, Result, TopicId};
use anabranch_cluster::PartitionId;

use super::describe::by_topic;
use super::group::TopicsInUse;
use super::group_type::GroupType;
use super::{Edit, Shard, unknown_group};
use crate::limits::{MAX_REQUEST_ID_BYTES, check_id, check_partition_count, check_write, invalid};
use crate::model::Time;
use crate::store::Change;

const MAX_COMPLETED_REQUESTS_PER_GROUP: usize = 16;

/// A partition's log start offset, high watermark and last stable offset, from its leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PartitionOffsets {
    pub(crate) start: i64,
    pub(crate) end: i64,
    pub(crate) stable: i64,
    /// The offset and timestamp of the record that was asked for, if there is one.
    pub(crate) found: Option<(i64, i64)>,
    pub(crate) count: Option<RecordCount>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum ResetPlan {
    /// This request was carried out before.
    Done(ResetOffsetsResponse),
    /// The partitions whose offsets are needed, each with the time to look up in it.
    Inspect(Vec<(PartitionId, Option<i64>)>),
}

impl Shard {
    /// The first half of a reset, which changes nothing.
    pub(crate) fn plan_reset(&mut self, request: &ResetOffsetsRequest, now: Time) -> Result<ResetPlan> {
        self.edit(&request.group, now, |edit| {
            if let Some(response) = edit.earlier_reset(request)? {
                return Ok(ResetPlan::Done(response));
            }
            let time = |target| match target {
                Target::Spec(OffsetSpec { spec: Some(Spec::TimestampMs(time_ms)) }) => Some(time_ms),
                _ => None,
            };
            let targets = edit.reset_targets(request)?.into_iter();
            Ok(ResetPlan::Inspect(targets.map(|(partition, target)| (partition, time(target))).collect()))
        })
    }

    /// The second half. It checks everything again, since the group may have changed in between.
    pub(crate) fn reset(
        &mut self,
        request: &ResetOffsetsRequest,
        log_offsets_by_partition: &BTreeMap<PartitionId, PartitionOffsets>,
        now: Time,
    ) -> Result<ResetOffsetsResponse> {
        self.check_room(&request.group)?;
        self.edit(&request.group, now, |edit| edit.reset(request, log_offsets_by_partition))
    }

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
                edit.write(Change::Offset(partition, None));
            }
            edit.discard_pending_offsets(&edit.group.pending_partitions());
            edit.drop_idle_baselines();
            edit.write(Change::Info(None));
            edit.remember_request(&request.request_id, Vec::new());
            Ok(())
        })
    }
}

impl Edit<'_> {
    fn earlier_reset(&self, request: &ResetOffsetsRequest) -> Result<Option<ResetOffsetsResponse>> {
        check_id("a request id", &request.request_id, MAX_REQUEST_ID_BYTES)?;
        Ok(self
            .group
            .completed_requests
            .get(&request.request_id)
            .map(|completed| self.reset_response(&completed.moves)))
    }

    /// Where a request names a partition twice, the later target counts.
    fn reset_targets(&self, request: &ResetOffsetsRequest) -> Result<BTreeMap<PartitionId, Target>> {
        self.require_empty("reset its offsets")?;
        let mut targets = BTreeMap::new();
        let mut count = 0;
        for reset in &request.resets {
            let target = reset
                .target
                .clone()
                .filter(|target| !matches!(target, Target::Spec(OffsetSpec { spec: None })));
            let target =
                target.ok_or_else(|| invalid("a reset needs a target, such as the earliest offset"))?;
            let partitions = match reset.partitions.as_ref().filter(|asked| !asked.topic.is_empty()) {
                Some(asked) => self.partitions_of(asked)?,
                None if self.group.info.is_none() => return Err(unknown_group(self.name)),
                None => {
                    let unread = self.group.unread_added_partitions(&self.context.image);
                    self.group.offsets.keys().copied().chain(unread).collect()
                }
            };
            count += partitions.len().max(1);
            check_write(self.name, count, 0)?;
            targets.extend(partitions.into_iter().map(|partition| (partition, target.clone())));
        }
        Ok(targets)
    }

    fn reset(
        &mut self,
        request: &ResetOffsetsRequest,
        log_offsets_by_partition: &BTreeMap<PartitionId, PartitionOffsets>,
    ) -> Result<ResetOffsetsResponse> {
        if let Some(response) = self.earlier_reset(request)? {
            return Ok(response);
        }
        let mut partitions = Vec::new();
        let mut moves = Vec::new();
        for (partition, target) in self.reset_targets(request)? {
            let changed = || Error::new(ErrorCode::Unavailable, "the partitions changed during the reset");
            let log_offsets = log_offsets_by_partition.get(&partition).ok_or_else(changed)?;
            let old_offset = self.group.position(&partition);
            let wanted = match target {
                Target::Offset(offset) => offset,
                Target::ShiftBy(shift) => {
                    old_offset.ok_or_else(|| self.nothing_to_shift(partition))?.saturating_add(shift)
                }
                Target::FromTopic(_) => {
                    return Err(invalid("a place in another topic must be looked up first"));
                }
                Target::Current(_) if self.group.starts_at_first_record(partition) => {
                    old_offset.unwrap_or(log_offsets.start)
                }
                Target::Current(_) => old_offset.unwrap_or(log_offsets.end),
                Target::Spec(OffsetSpec { spec }) => match spec {
                    Some(Spec::Earliest(_)) => log_offsets.start,
                    Some(Spec::TimestampMs(_)) => {
                        log_offsets.found.map_or(log_offsets.end, |(offset, _)| offset)
                    }
                    Some(Spec::Stable(_)) => log_offsets.stable,
                    Some(Spec::Latest(_)) | None => log_offsets.end,
                },
            };
            let topic_id = partition.topic.to_bytes();
            let new_offset = wanted.min(log_offsets.end).max(log_offsets.start);
            moves.push(StoredMove { topic_id, partition: partition.index, old_offset, new_offset });
            partitions.push(partition);
        }
        let response = self.reset_response(&moves);
        if !request.dry_run {
            self.discard_pending_offsets(&partitions);
            for (partition, moved) in partitions.into_iter().zip(&moves) {
                let offset = moved.new_offset;
                let time_ms = self.now.wall_ms;
                self.store_offset(partition, StoredOffset { offset, time_ms, ..StoredOffset::default() });
            }
            self.remember_request(&request.request_id, moves);
        }
        Ok(response)
    }

    fn nothing_to_shift(&self, partition: PartitionId) -> Error {
        let topic = self.context.image.topics.get(&partition.topic).map_or("", |topic| &topic.name);
        let message =
            format!("group {:?} has no offset for {topic}-{} to shift from", self.name, partition.index);
        Error::new(ErrorCode::NoCommittedOffset, message)
    }

    fn reset_response(&self, moves: &[StoredMove]) -> ResetOffsetsResponse {
        let named = |moved: &StoredMove| {
            let topic =
                self.context.image.topics.get(&TopicId::try_from(&moved.topic_id).ok()?)?.name.clone();
            let StoredMove { partition, old_offset, new_offset, .. } = *moved;
            Some(MovedOffset { topic, partition, old_offset, new_offset })
        };
        let mut offsets: Vec<_> = moves.iter().filter_map(named).collect();
        offsets.sort_by(|a, b| a.topic.cmp(&b.topic));
        ResetOffsetsResponse { offsets, ..Default::default() }
    }

    fn remember_request(&mut self, request_id: &str, moves: Vec<StoredMove>) {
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
        Ok(DeleteOffsetsResponse { deleted: by_topic(&covered, &self.context.image) })
    }

    pub(super) fn forget_offsets<'a>(&mut self, partitions: impl IntoIterator<Item = &'a PartitionId>) {
        let partitions: Vec<_> = partitions.into_iter().copied().collect();
        for partition in &partitions {
            if self.group.offsets.contains_key(partition) {
                self.write(Change::Offset(*partition, None));
            }
        }
        self.raise_baselines_past(&partitions);
        self.discard_pending_offsets(&partitions);
        self.schedule_expiry();
    }
}
