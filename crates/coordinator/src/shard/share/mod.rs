//! Share groups (KIP-932). The coordinator keeps their `members`, and the `state` that each partition's leader stores of
//! their progress. The locks are the leader's alone. `offsets` are an operator's changes to that state.

mod describe;
mod members;
mod offsets;
mod state;

use std::collections::BTreeMap;

use anabranch_api::internal::{ShareSummary, StoredGroup, StoredMember, StoredShareState};
use anabranch_api::{Error, ErrorCode, Result, TopicId};
use anabranch_cluster::PartitionId;
use bytes::Bytes;

use super::group::{Group, put};
use super::{Edit, unknown_group};
use crate::model::{MemberAssignment, MemberId};
use crate::store::{Change, ShareChange};

/// What only a share group has. All of it is stored.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Share {
    members: BTreeMap<MemberId, StoredMember>,
    /// Each has only a target, and the group epoch in which that last changed.
    assignments: BTreeMap<MemberId, MemberAssignment>,
    /// A topic's partitions from this index on were added after the group took the topic up.
    baselines: BTreeMap<TopicId, i32>,
    states: BTreeMap<PartitionId, StoredShareState>,
    chunks: BTreeMap<(PartitionId, i64), Bytes>,
}

impl Share {
    pub(super) fn apply(&mut self, change: ShareChange) {
        match change {
            ShareChange::Member(id, member) => put(&mut self.members, id, member),
            ShareChange::Assignment(id, assignment) => put(&mut self.assignments, id, assignment),
            ShareChange::Baseline(topic, count) => put(&mut self.baselines, topic, count),
            ShareChange::State(partition, state) => put(&mut self.states, partition, state),
            ShareChange::Chunk(partition, index, chunk) => put(&mut self.chunks, (partition, index), chunk),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn member_count(&self) -> usize {
        self.members.len()
    }

    /// The topics that the group has taken up. It has state in no other.
    pub(super) fn topics(&self) -> impl Iterator<Item = TopicId> {
        self.baselines.keys().copied()
    }

    /// Absent if the group has yet to begin in the partition. One that was added later begins at its first record, or the
    /// group would skip what was written before a member noticed the partition.
    fn summary(&self, partition: PartitionId) -> Option<ShareSummary> {
        match self.states.get(&partition) {
            Some(state) => state.summary.clone(),
            None => (partition.index >= *self.baselines.get(&partition.topic)?).then(ShareSummary::default),
        }
    }

    pub(super) fn start_offset(&self, partition: PartitionId) -> Option<i64> {
        Some(self.summary(partition)?.start_offset)
    }

    fn chunks_of(&self, partition: PartitionId) -> impl Iterator<Item = (i64, &Bytes)> {
        let all = (partition, i64::MIN)..=(partition, i64::MAX);
        self.chunks.range(all).map(|((_, index), chunk)| (*index, chunk))
    }
}

impl Group {
    pub(super) fn is_share(&self) -> bool {
        self.info.as_ref().is_some_and(|info| info.share)
    }
}

impl Edit<'_> {
    fn write_share(&mut self, change: ShareChange) {
        self.write(Change::Share(change));
    }

    /// Refuses what only the other types of group can do.
    pub(super) fn refuse_share_group(&self, code: ErrorCode, to_do: &str) -> Result<()> {
        if self.group.is_share() {
            let message = format!("group {:?} is a share group, so it cannot {to_do}", self.name);
            return Err(Error::new(code, message));
        }
        Ok(())
    }

    /// Fails unless this is a share group, or its name is free for one.
    pub(super) fn check_may_be_share_group(&self) -> Result<()> {
        self.context.image.require_share_groups()?;
        let group = &*self.group;
        let is_taken =
            group.info.is_some() || !group.classic.pending_members.is_empty() || !group.pending.is_empty();
        if is_taken && !group.is_share() {
            let message = format!(
                "group {:?} is a {} group, and not a share group; use another name, or delete the group",
                self.name,
                group.group_type()
            );
            return Err(Error::new(ErrorCode::UnknownGroup, message));
        }
        Ok(())
    }

    fn require_share_group(&self) -> Result<()> {
        if self.group.is_share() {
            return Ok(());
        }
        self.check_may_be_share_group()?;
        Err(unknown_group(self.name))
    }

    /// Does nothing if the group exists.
    pub(super) fn create_share_group(&mut self) {
        if self.group.info.is_none() {
            self.write(Change::Info(Some(StoredGroup { share: true, ..StoredGroup::default() })));
        }
    }

    /// Does nothing if the group has taken up the topic before.
    fn take_up(&mut self, topic: TopicId, baseline: usize) {
        if !self.group.share.baselines.contains_key(&topic) {
            self.write_share(ShareChange::Baseline(topic, Some(baseline as i32)));
        }
    }

    fn put_share_state(&mut self, partition: PartitionId, state: StoredShareState) {
        self.take_up(partition.topic, self.context.image.topics[&partition.topic].partition_count());
        self.write_share(ShareChange::State(partition, Some(state)));
    }

    fn remove_chunks(&mut self, partition: PartitionId) {
        let indexes: Vec<_> = self.group.share.chunks_of(partition).map(|(index, _)| index).collect();
        for index in indexes {
            self.write_share(ShareChange::Chunk(partition, index, None));
        }
    }

    /// Removes all the group's state in a topic. The baseline goes last, so a removal that is cut short can be repeated.
    pub(super) fn forget_share_topic(&mut self, topic: TopicId) {
        let states = self.group.share.states.range(PartitionId::all_of(topic));
        for partition in states.map(|(partition, _)| *partition).collect::<Vec<_>>() {
            self.remove_chunks(partition);
            self.write_share(ShareChange::State(partition, None));
        }
        self.disown(topic);
        if self.group.share.baselines.contains_key(&topic) {
            self.write_share(ShareChange::Baseline(topic, None));
        }
    }
}
