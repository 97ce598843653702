//! Resetting a group's offsets. The shell asks the leaders between the two halves.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::internal::inspection::Query;
use anabranch_api::internal::{Inspection, RecordCount, StoredMove, StoredOffset};
use anabranch_api::v1::offset_reset::Target;
use anabranch_api::v1::offset_spec::Spec;
use anabranch_api::v1::{
    MovedOffset, OffsetSpec, ResetOffsetsRequest, ResetOffsetsResponse, TopicPartitions,
};
use anabranch_api::{Error, ErrorCode, REDRIVE_METADATA_PREFIX, Result, TopicId};
use anabranch_cluster::image::Topic;
use anabranch_cluster::{Image, PartitionId};

use super::lanes::Survey;
use super::{Edit, Shard, unknown_group};
use crate::limits::{MAX_REQUEST_ID_BYTES, check_id, check_partition_count, check_write, invalid};
use crate::model::{PartitionOffsets, Time};

#[derive(Debug, PartialEq)]
pub(crate) enum ResetPlan {
    /// This request was carried out before.
    Done(ResetOffsetsResponse),
    Inspect(Vec<Inspection>),
}

/// What a request comes to.
#[derive(Debug, Default)]
struct Targets {
    /// Where it names a partition twice, the later target counts.
    partitions: BTreeMap<PartitionId, Target>,
    carries: Vec<Carry>,
}

/// A move from one view of a topic to another.
#[derive(Debug)]
struct Carry {
    from: TopicId,
    to: TopicId,
    survey: Survey,
}

/// One partition's or lane's new offset.
#[derive(Clone, Copy, Debug)]
struct Move {
    id: PartitionId,
    old_offset: Option<i64>,
    new_offset: i64,
    /// A lane or an owner that has got further stays there.
    keeps_progress: bool,
}

impl Shard {
    /// The first half of a reset, which changes nothing.
    pub(crate) fn plan_reset(&mut self, request: &ResetOffsetsRequest, now: Time) -> Result<ResetPlan> {
        self.edit(&request.group, now, |edit| match edit.earlier_reset(request)? {
            Some(response) => Ok(ResetPlan::Done(response)),
            None => Ok(ResetPlan::Inspect(edit.inspections_for(&edit.reset_targets(request)?))),
        })
    }

    /// The second half. It checks everything again, since the group may have changed in between.
    pub(crate) fn reset(
        &mut self,
        request: &ResetOffsetsRequest,
        answered: Vec<(Inspection, PartitionOffsets)>,
        now: Time,
    ) -> Result<ResetOffsetsResponse> {
        self.check_room(&request.group)?;
        self.edit(&request.group, now, |edit| edit.reset(request, answered))
    }
}

impl Edit<'_> {
    fn earlier_reset(&self, request: &ResetOffsetsRequest) -> Result<Option<ResetOffsetsResponse>> {
        check_id("a request id", &request.request_id, MAX_REQUEST_ID_BYTES)?;
        let completed = self.group.completed_requests.get(&request.request_id);
        Ok(completed.map(|completed| reset_response(&self.context.image, &completed.moves)))
    }

    fn resets_share_group(&self, request: &ResetOffsetsRequest) -> bool {
        request.share || self.group.is_share()
    }

    fn reset_targets(&self, request: &ResetOffsetsRequest) -> Result<Targets> {
        let is_live = self.group.member_count() > 0 && !request.dry_run;
        if self.resets_share_group(request) {
            self.check_share_reset(request)?;
        } else if is_live {
            self.check_steerable("be reset while it runs")?;
        }
        let mut targets = Targets::default();
        let mut count = 0;
        for reset in &request.resets {
            let named = reset.partitions.as_ref().filter(|asked| !asked.topic.is_empty());
            let target = reset
                .target
                .clone()
                .filter(|target| !matches!(target, Target::Spec(OffsetSpec { spec: None })));
            let target =
                target.ok_or_else(|| invalid("a reset needs a target, such as the earliest offset"))?;
            if let Target::FromTopic(other) = &target {
                if is_live {
                    self.require_empty("move it by hand, or just give them the other topic")?;
                }
                let carry = self.plan_carry(other, named)?;
                count += self.context.image.topics[&carry.to].partition_count();
                check_write(self.name, count, 0)?;
                targets.carries.push(carry);
                continue;
            }
            let partitions = match named {
                Some(asked) => self.indexes_of(asked, is_live)?,
                None if self.group.info.is_none() => return Err(unknown_group(self.name)),
                None => self.all_indexes(&target)?,
            };
            count +=
                partitions.iter().map(|id| self.group.assignable_within(*id).len()).sum::<usize>().max(1);
            check_write(self.name, count, 0)?;
            targets.partitions.extend(partitions.into_iter().map(|partition| (partition, target.clone())));
        }
        Ok(targets)
    }

    /// For a reset that names no topic. A partition with no commit is moved too if the group has offsets in its topic
    /// or subscribes to it, or its reader would start at the end. A relative target has nothing to go by there.
    fn all_indexes(&self, target: &Target) -> Result<Vec<PartitionId>> {
        let image = &self.context.image;
        let unread = self.group.unread_added_partitions(image);
        let share = &self.group.share;
        let begun = share.partitions(image).filter(|id| share.start_offset(*id).is_some());
        let known: Vec<_> = self.group.offsets.keys().copied().chain(unread).chain(begun).collect();
        for id in &known {
            self.group.check_index(&image.topics[&id.topic], id.index)?;
        }
        if !matches!(target, Target::Spec(_) | Target::Offset(_)) {
            return Ok(known);
        }
        let mut topics = BTreeSet::from_iter(known.iter().map(|id| id.topic).chain(share.topics()));
        let mut subscribed = BTreeSet::new();
        self.group.for_each_reader(image, |_, topic| subscribed.extend([topic]));
        // A group reads a topic's records through one view, which is the one that has its offsets.
        for topic in subscribed.into_iter().map(|id| &image.topics[&id]) {
            if !image.views_of(topic).any(|view| topics.contains(&view.id)) {
                self.group.check_index(topic, 0)?;
                topics.insert(topic.id);
            }
        }
        let whole = |topic: TopicId| {
            (0..image.topics[&topic].partition_count() as i32)
                .map(move |index| PartitionId::new(topic, index))
        };
        Ok(topics.into_iter().flat_map(whole).collect())
    }

    fn indexes_of(&self, asked: &TopicPartitions, is_live: bool) -> Result<Vec<PartitionId>> {
        let topic = self.context.image.require_topic(&asked.topic)?;
        let is_read_otherwise = |view: &Topic| view.id != topic.id && self.has_owner(view);
        if is_live && self.context.image.views_of(topic).any(is_read_otherwise) {
            let message = format!(
                "group {:?} reads the records of {:?} through another topic; reset that",
                self.name, topic.name
            );
            return Err(Error::new(ErrorCode::GroupNotEmpty, message));
        }
        if asked.partitions.is_empty() {
            return (0..topic.partition_count() as i32)
                .map(|index| self.group.check_index(topic, index))
                .collect();
        }
        check_partition_count(asked.partitions.len())?;
        asked.partitions.iter().map(|&index| self.group.check_index(topic, index)).collect()
    }

    fn plan_carry(&self, old: &str, new: Option<&TopicPartitions>) -> Result<Carry> {
        let image = &self.context.image;
        let new = new.filter(|asked| asked.partitions.is_empty());
        let new =
            new.ok_or_else(|| invalid("a group moves to one whole topic; name it, with no partitions"))?;
        let old = image.require_topic(old)?;
        let new = image.require_topic(&new.topic)?;
        let source = image.source_of(new);
        if old.id == new.id || image.source_of(old).id != source.id {
            return Err(invalid(format!(
                "{:?} and {:?} must be a topic and its lanes, or two lane topics of one source",
                old.name, new.name
            )));
        }
        if !self.group.has_offsets_for(old.id) {
            let message = format!("group {:?} has no offsets for topic {:?}", self.name, old.name);
            return Err(Error::new(ErrorCode::NoCommittedOffset, message));
        }
        self.group.check_index(new, 0)?;
        let to = self.group.view_through(new).lanes;
        let survey = self.group.survey(self.name, source, self.group.view_through(old), to, i64::MAX);
        Ok(Carry { from: old.id, to: new.id, survey })
    }

    /// One for each partition, and then those of each carry.
    fn inspections_for(&self, targets: &Targets) -> Vec<Inspection> {
        let inspection = |(&id, target): (&PartitionId, &Target)| {
            let gap = || self.group.gap_inspection(&self.context.image, id).map(|(inspection, _)| inspection);
            let (gap, query) = match target {
                Target::Spec(OffsetSpec { spec: Some(Spec::TimestampMs(time_ms)) }) => {
                    (None, Some(Query::TimestampMs(*time_ms)))
                }
                _ => (gap(), None),
            };
            // A lane of a width below the group's starts and ends where its partition does.
            let lane = self.group.wide_layout(id.topic).and_then(|layout| layout.lane_at(id.index));
            let asked = lane
                .filter(|_| self.group.lane(id).is_none())
                .map_or(id, |lane| PartitionId::new(id.topic, lane.partition));
            gap.unwrap_or_else(|| self.group.inspection(asked, query))
        };
        let of_carries = targets.carries.iter().flat_map(|carry| carry.survey.inspections());
        targets.partitions.iter().map(inspection).chain(of_carries).collect()
    }

    fn reset(
        &mut self,
        request: &ResetOffsetsRequest,
        answered: Vec<(Inspection, PartitionOffsets)>,
    ) -> Result<ResetOffsetsResponse> {
        if let Some(response) = self.earlier_reset(request)? {
            return Ok(response);
        }
        let targets = self.reset_targets(request)?;
        let inspections = self.inspections_for(&targets);
        let is_answer_to = |(asked, (answered, _)): (&Inspection, &(Inspection, PartitionOffsets))| {
            (&asked.partition, asked.lane) == (&answered.partition, answered.lane)
        };
        if inspections.len() != answered.len() || !inspections.iter().zip(&answered).all(is_answer_to) {
            return Err(Error::new(ErrorCode::Unavailable, "the partitions changed during the reset"));
        }
        let mut answers = answered.into_iter();
        let mut moves = Vec::new();
        for ((&id, target), (asked, log_offsets)) in targets.partitions.iter().zip(&mut answers) {
            let follows_gap = matches!(asked.query, Some(Query::Offset(_) | Query::Translate(_)));
            moves.push(self.plan_move(id, target, &log_offsets, follows_gap)?);
        }
        let mut answers = answers.map(|(_, log_offsets)| log_offsets);
        let repeats = targets
            .carries
            .iter()
            .map(|carry| self.plan_carried_moves(carry, &mut answers, &mut moves))
            .collect::<Result<Vec<_>>>()?;

        let stored_moves: Vec<_> = moves.iter().copied().map(Move::to_stored).collect();
        let mut response = reset_response(&self.context.image, &stored_moves);
        if !repeats.is_empty() {
            response.repeated_records = Some(repeats.iter().map(|count| count.records).sum());
            response.repeated_records_estimated = repeats.iter().any(|count| count.estimated);
        }
        if !request.dry_run {
            if self.resets_share_group(request) {
                self.make_share_moves(&moves);
            } else {
                moves.iter().try_for_each(|moved| self.check_not_pending(moved))?;
                targets.carries.iter().for_each(|carry| self.remove_offsets_of(carry.from));
                self.make_moves(&moves);
                self.drop_idle_baselines();
            }
            self.remember_request(&request.request_id, stored_moves);
        }
        Ok(response)
    }

    fn plan_move(
        &self,
        id: PartitionId,
        target: &Target,
        log_offsets: &PartitionOffsets,
        follows_gap: bool,
    ) -> Result<Move> {
        let topic = &self.context.image.topics[&id.topic];
        let committed =
            self.group.folded_offset(topic, id.index).as_ref().and_then(super::lanes::position_of);
        let committed = committed.or_else(|| self.group.share.start_offset(id));
        let slice = self
            .group
            .wide_layout(id.topic)
            .and_then(|layout| layout.lane_at(id.index))
            .map_or(0, |lane| lane.slice);
        let old_offset = committed
            .map(|offset| if follows_gap { log_offsets.past_gap(offset, slice.into()) } else { offset });
        let nothing_to_shift = || {
            let message =
                format!("group {:?} has no offset for {}-{} to shift from", self.name, topic.name, id.index);
            Error::new(ErrorCode::NoCommittedOffset, message)
        };
        let wanted = match target {
            Target::Offset(offset) => *offset,
            Target::ShiftBy(shift) => old_offset.ok_or_else(nothing_to_shift)?.saturating_add(*shift),
            Target::Skip(offset) => offset.saturating_add(1).max(old_offset.unwrap_or(0)),
            Target::FromTopic(_) => unreachable!("a carry has no target of its own"),
            Target::Current(_) if self.group.starts_at_first_record(id) => {
                old_offset.unwrap_or(log_offsets.start)
            }
            Target::Current(_) => old_offset.unwrap_or(log_offsets.end),
            Target::Spec(OffsetSpec { spec }) => match spec {
                Some(Spec::Earliest(_)) => log_offsets.start,
                Some(Spec::TimestampMs(_)) => log_offsets.found.map_or(log_offsets.end, |(offset, _)| offset),
                Some(Spec::Stable(_)) => log_offsets.stable,
                Some(Spec::Latest(_)) | None => log_offsets.end,
            },
        };
        let new_offset = wanted.min(log_offsets.end).max(log_offsets.start);
        let is_forward = matches!(target, Target::Skip(_) | Target::Current(_) | Target::ShiftBy(0..));
        // An offset past the log's end must come back to it. A member may have committed past the end that was seen.
        let is_in_range = old_offset.is_none_or(|old| old <= new_offset || self.group.member_count() > 0);
        Ok(Move { id, old_offset, new_offset, keeps_progress: is_forward && is_in_range })
    }

    /// A step forward from the stored offset would put a running group behind what its open transaction commits.
    fn check_not_pending(&self, moved: &Move) -> Result<()> {
        let is_pending =
            || self.group.assignable_within(moved.id).into_iter().any(|id| self.group.is_pending(id));
        if moved.keeps_progress && self.group.member_count() > 0 && is_pending() {
            let topic = &self.context.image.topics[&moved.id.topic].name;
            let message = format!("an open transaction has an offset for {topic}-{}", moved.id.index);
            return Err(Error::new(ErrorCode::OffsetsPending, message));
        }
        Ok(())
    }

    /// Returns how many records the carry repeats.
    fn plan_carried_moves(
        &self,
        carry: &Carry,
        answers: &mut impl Iterator<Item = PartitionOffsets>,
        moves: &mut Vec<Move>,
    ) -> Result<RecordCount> {
        let image = &self.context.image;
        let new = &image.topics[&carry.to];
        let source = image.source_of(new);
        let answers: Vec<_> = answers.take(source.partitions.len()).collect();
        let ranges: Vec<_> = answers.iter().map(|answer| answer.start..answer.end).collect();
        let (new_offsets, repeats) = carry.survey.outcome(answers);
        let view = self.group.view_through(new);
        for lane in source.layout(view.lanes).lanes() {
            let id = view.id_of(source, lane);
            let range = &ranges[lane.partition as usize];
            let new_offset =
                new_offsets[lane.partition as usize][usize::from(lane.slice)].min(range.end).max(range.start);
            let old_offset = self.group.position(&id);
            // Going back would repeat records that the count leaves out.
            if old_offset.is_some_and(|old| new_offset < old && old <= range.end) {
                return Err(invalid(format!(
                    "group {:?} has already got further in {:?} than in {:?}; to go back, first delete its offsets in {1:?}",
                    self.name, new.name, image.topics[&carry.from].name
                )));
            }
            moves.push(Move { id, old_offset, new_offset, keeps_progress: false });
        }
        Ok(repeats)
    }

    fn make_moves(&mut self, moves: &[Move]) {
        let mut restarts = Vec::new();
        for moved in moves {
            let stored = StoredOffset {
                offset: moved.new_offset,
                time_ms: self.now.wall_ms,
                ..StoredOffset::default()
            };
            let mut lanes = self.group.assignable_within(moved.id);
            if moved.keeps_progress {
                lanes
                    .retain(|id| self.group.position(id).is_none_or(|position| position <= moved.new_offset));
                for id in &lanes {
                    let metadata = self.redrive_marks(id);
                    self.store_offset(*id, StoredOffset { metadata, ..stored.clone() });
                }
            } else {
                self.store_offset(moved.id, stored);
            }
            restarts.extend(lanes.into_iter().map(|id| (id, moved.keeps_progress)));
        }
        let moved: Vec<_> = restarts.iter().map(|(id, _)| *id).collect();
        self.restart(restarts);
        self.discard_pending_offsets(&moved);
    }

    fn make_share_moves(&mut self, moves: &[Move]) {
        self.create_share_group();
        // A group that is asked to stay where it is keeps what it has acknowledged further on.
        let stays = |moved: &&Move| moved.keeps_progress && moved.old_offset == Some(moved.new_offset);
        for moved in moves.iter().filter(|moved| !stays(moved)) {
            self.restart_share_partition(moved.id, Some(moved.new_offset));
        }
    }

    /// A step forward keeps these, or the redrive would repeat the letters that it has sent past its offset.
    fn redrive_marks(&self, id: &PartitionId) -> String {
        let metadata = self.group.offsets.get(id).map(|stored| &stored.metadata);
        metadata.filter(|text| text.starts_with(REDRIVE_METADATA_PREFIX)).cloned().unwrap_or_default()
    }
}

impl Move {
    fn to_stored(self) -> StoredMove {
        let Self { id, old_offset, new_offset, .. } = self;
        StoredMove { topic_id: id.topic.to_bytes(), partition: id.index, old_offset, new_offset }
    }
}

fn reset_response(image: &Image, moves: &[StoredMove]) -> ResetOffsetsResponse {
    let named = |moved: &StoredMove| {
        let topic = image.topics.get(&TopicId::try_from(&moved.topic_id).ok()?)?.name.clone();
        let StoredMove { partition, old_offset, new_offset, .. } = *moved;
        Some(MovedOffset { topic, partition, old_offset, new_offset })
    };
    let mut offsets: Vec<_> = moves.iter().filter_map(named).collect();
    offsets.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
    ResetOffsetsResponse { offsets, ..Default::default() }
}
