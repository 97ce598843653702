//! Commits that a Kafka program sends again after its indexes have changed.
//!
//! Many programs keep every offset that they ever committed, and send them all each time. Java answers each refusal by
//! joining again, so such a program would rebalance its group for ever after a switch. And once the topic has grown, a
//! remembered index stands for a lane of another partition, whose records the old offset would skip.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anabranch_api::v1::CommittedOffset;
use anabranch_api::{Error, ErrorCode, TopicId};
use anabranch_cluster::PartitionId;
use anabranch_cluster::image::Topic;
use anabranch_record::Lanes;

use super::position_of;
use crate::model::MemberId;
use crate::shard::Edit;
use crate::shard::group::Group;

/// The refusals of an index that a member does not hold.
const NOT_HELD: [ErrorCode; 3] =
    [ErrorCode::RebalanceInProgress, ErrorCode::StaleMemberEpoch, ErrorCode::UnknownPartition];

/// An offset of a Kafka commit, with its partition or the reason to refuse it.
pub(in crate::shard) type CheckedOffset = (CommittedOffset, Result<PartitionId, ErrorCode>);

/// Each member's last commit for each index. It is not stored.
#[derive(Debug, Default)]
pub(in crate::shard) struct SeenCommits(BTreeMap<MemberId, BTreeMap<PartitionId, SeenCommit>>);

#[derive(Clone, Copy, Debug)]
struct SeenCommit {
    offset: i64,
    was_stored: bool,
    /// The partition count by which the member read the index. Absent if it may have been an earlier one.
    partitions: Option<i32>,
}

impl SeenCommit {
    /// Whether the index may have meant another partition's lane when the member committed this.
    fn is_renumbered(&self, index: i32, partitions: i32) -> bool {
        self.partitions.is_none_or(|then| then != partitions && index >= then)
    }
}

impl Group {
    fn has_had_lanes(&self, topic: &Topic) -> bool {
        topic.group_lanes.has_shown || self.plans.contains_key(&topic.id)
    }

    /// The count by which members read the topic's indexes.
    fn numbered_partitions(&self, topic: &Topic) -> i32 {
        self.wide_layout(topic.id).unwrap_or(topic.layout(Lanes::ONE)).partitions
    }

    /// Whether the group has lanes of the topic, or may have had, and the topic has grown since the group first used it.
    fn may_be_renumbered(&self, topic: &Topic) -> bool {
        // A baseline of 0 says only that the group was there first.
        let has_grown = self
            .baselines
            .get(&topic.id)
            .is_some_and(|first| (1..self.numbered_partitions(topic)).contains(first));
        has_grown && self.plans.contains_key(&topic.id)
            || self.layouts.get(&topic.id).is_some_and(|layout| layout.was_renumbered)
    }

    fn would_advance(&self, topic: &Topic, asked: &CommittedOffset) -> bool {
        let stored_partition = asked.partition.rem_euclid(topic.partition_count() as i32);
        let index = if self.wide_layout(topic.id).is_some() { asked.partition } else { stored_partition };
        self.folded_offset(topic, index).as_ref().and_then(position_of) < Some(asked.offset)
    }

    fn note_commit(&mut self, member: &MemberId, id: PartitionId, seen: SeenCommit) {
        let by_member = &mut self.seen_commits.0;
        if !by_member.contains_key(member) {
            by_member.retain(|id, _| self.members.contains_key(id) || self.classic.members.contains_key(id));
        }
        by_member.entry(member.clone()).or_default().insert(id, seen);
    }
}

impl Edit<'_> {
    /// Notes a member's commit. Returns the places of the offsets that are to be answered without being stored.
    pub(in crate::shard) fn stale_repeats(
        &mut self,
        member: &MemberId,
        offsets: &[CheckedOffset],
    ) -> BTreeSet<usize> {
        let doubted = self.topics_of_unknown_numbering(member, offsets);
        let group = &mut *self.group;
        let mut stale = BTreeSet::new();
        for (place, (asked, checked)) in offsets.iter().enumerate() {
            let topic = self.context.image.topic(&asked.topic).filter(|topic| group.has_had_lanes(topic));
            let is_index = |topic: &&Arc<Topic>| topic.layout(Lanes::ONE).lane_at(asked.partition).is_some();
            let Some(topic) = topic.filter(is_index) else { continue };
            let id = PartitionId::new(topic.id, asked.partition);
            let partitions = group.numbered_partitions(topic);
            let is_stale = |seen: &SeenCommit| {
                seen.is_renumbered(id.index, partitions)
                    || checked.is_err() && (seen.was_stored || !group.would_advance(topic, asked))
            };
            let seen = group.seen_commits.0.get(member).and_then(|seen| seen.get(&id));
            if seen.is_some_and(|seen| seen.offset == asked.offset && is_stale(seen)) {
                stale.insert(place);
                continue;
            }
            let is_doubted = doubted.contains(&topic.id);
            if is_doubted {
                stale.insert(place);
            }
            let partitions = (!is_doubted).then_some(partitions);
            group.note_commit(
                member,
                id,
                SeenCommit { offset: asked.offset, was_stored: checked.is_ok(), partitions },
            );
        }
        stale
    }

    /// A new coordinator has not seen a member's earlier commits, and nor has any once a program has a new member id.
    /// If the first commit names what the member does not hold, the program remembers offsets, which in a topic that
    /// has grown may be of any age. They count once they move.
    fn topics_of_unknown_numbering(&self, member: &MemberId, offsets: &[CheckedOffset]) -> BTreeSet<TopicId> {
        let group = &*self.group;
        let is_first = |topic: &&Arc<Topic>| {
            let seen = group.seen_commits.0.get(member);
            seen.is_none_or(|seen| seen.range(PartitionId::all_of(topic.id)).next().is_none())
        };
        let unheld =
            offsets.iter().filter(|(_, checked)| checked.is_err_and(|code| NOT_HELD.contains(&code)));
        let topics = unheld.filter_map(|(asked, _)| self.context.image.topic(&asked.topic));
        topics.filter(is_first).filter(|topic| group.may_be_renumbered(topic)).map(|topic| topic.id).collect()
    }

    /// Notes the offsets of a member's transaction, or refuses them if they name all its old indexes and one has its old
    /// offset, which would skip records. A program that gets there by chance is refused until that lane has another record.
    pub(in crate::shard) fn note_transactional_offsets(
        &mut self,
        member: &MemberId,
        offsets: &[(PartitionId, CommittedOffset)],
    ) -> Result<(), Error> {
        let group = &mut *self.group;
        let topics = &self.context.image.topics;
        let with_lanes = offsets.iter().filter(|(id, _)| group.has_had_lanes(&topics[&id.topic]));
        let asked: BTreeMap<_, _> = with_lanes.map(|(id, asked)| (*id, asked)).collect();
        let is_old = |(id, seen): &(&PartitionId, &SeenCommit)| {
            let topic = topics.get(&id.topic);
            topic.is_some_and(|topic| seen.is_renumbered(id.index, group.numbered_partitions(topic)))
        };
        let old = || group.seen_commits.0.get(member).into_iter().flatten().filter(is_old);
        let would_skip = |(id, seen): (&PartitionId, &SeenCommit)| {
            asked[id].offset == seen.offset && group.would_advance(&topics[&id.topic], asked[id])
        };
        if old().all(|(id, _)| asked.contains_key(id)) && old().any(would_skip) {
            let message =
                "the offsets are from before their topic grew, when their indexes meant other lanes";
            return Err(Error::new(ErrorCode::StaleGeneration, message));
        }
        for (id, asked) in asked {
            let partitions = Some(group.numbered_partitions(&topics[&id.topic]));
            group.note_commit(member, id, SeenCommit { offset: asked.offset, was_stored: false, partitions });
        }
        Ok(())
    }
}
