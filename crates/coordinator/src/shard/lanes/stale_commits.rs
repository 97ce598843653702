//! Commits that a Kafka program sends again after its indexes have changed.
//!
//! Many programs keep every offset that they ever committed, and send them all each time. Java answers each refusal by
//! joining again, so such a program would rebalance its group for ever after a switch. And once the topic has grown, a
//! remembered index stands for a lane of another partition.

use std::collections::BTreeMap;

use anabranch_api::v1::CommittedOffset;
use anabranch_cluster::PartitionId;
use anabranch_record::Lanes;

use super::position_of;
use crate::model::MemberId;
use crate::shard::Edit;

/// Each member's last commit for each index. It is not stored.
#[derive(Debug, Default)]
pub(in crate::shard) struct SeenCommits(BTreeMap<MemberId, BTreeMap<PartitionId, SeenCommit>>);

#[derive(Clone, Copy, Debug)]
struct SeenCommit {
    offset: i64,
    was_stored: bool,
    /// The topic's count at the time.
    partitions: i32,
}

impl Edit<'_> {
    /// Notes a member's commit. Returns true if it only repeats an old one, and is to be answered without being stored.
    pub(in crate::shard) fn is_stale_repeat(
        &mut self,
        member: &MemberId,
        asked: &CommittedOffset,
        is_valid: bool,
    ) -> bool {
        let group = &mut *self.group;
        let topic = self.context.image.topic(&asked.topic);
        let Some(topic) =
            topic.filter(|topic| topic.group_lanes.has_shown || group.plans.contains_key(&topic.id))
        else {
            return false;
        };
        let layout = topic.layout(Lanes::ONE);
        let Some(lane) = layout.lane_at(asked.partition) else { return false };
        let id = PartitionId::new(topic.id, asked.partition);
        let seen = group.seen_commits.0.get(member).and_then(|seen| seen.get(&id));
        if let Some(seen) = seen.filter(|seen| seen.offset == asked.offset) {
            let is_renumbered = seen.partitions != layout.partitions && asked.partition >= seen.partitions;
            let index = if group.wide_layout(topic.id).is_some() { asked.partition } else { lane.partition };
            let position = || group.folded_offset(topic, index).as_ref().and_then(position_of);
            if is_renumbered || !is_valid && (seen.was_stored || position() >= Some(asked.offset)) {
                return true;
            }
        }
        if !group.seen_commits.0.contains_key(member) {
            group
                .seen_commits
                .0
                .retain(|id, _| group.members.contains_key(id) || group.classic.members.contains_key(id));
        }
        let seen = SeenCommit { offset: asked.offset, was_stored: is_valid, partitions: layout.partitions };
        group.seen_commits.0.entry(member.clone()).or_default().insert(id, seen);
        false
    }
}
