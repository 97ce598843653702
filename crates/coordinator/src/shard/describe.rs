//! Groups as others see them: a member's assignment, a listing and a description.

use std::collections::BTreeSet;

use anabranch_api::Result;
use anabranch_api::v1::{
    AssignedPartition, AssignedTopic, Assignment, DescribeGroupResponse, GroupMember, GroupState,
    GroupSummary, PartitionLag, Rebalance, Subscription, TopicPartitions,
};
use anabranch_service::Image;

use super::group::{Group, Member};
use super::{Shard, unknown_group};
use crate::assignor;
use crate::model::{MemberId, Partition, Time};

impl Group {
    pub(super) fn assignment(&self, id: &MemberId, image: &Image) -> Option<Assignment> {
        let share = &self.members.get(id)?.share;
        let readable: Vec<_> = share.held.iter().filter(|(_, hold)| hold.revoked.is_none()).collect();
        let mut topics = Vec::new();
        for run in readable.chunk_by(|(a, _), (b, _)| a.topic == b.topic) {
            let Some(topic) = image.topics.get(&run[0].0.topic) else { continue };
            let baseline = self.baselines.get(&topic.id).copied().unwrap_or(i32::MAX);
            let partitions = run.iter().map(|(partition, hold)| AssignedPartition {
                partition: partition.index,
                committed_offset: self.offsets.get(partition).map(|stored| stored.offset),
                added_later: partition.index >= baseline,
                assigned_epoch: hold.assigned.0,
            });
            let (topic, topic_id) = (topic.name.clone(), topic.id.to_bytes());
            topics.push(AssignedTopic { topic, topic_id, partitions: partitions.collect() });
        }
        topics.sort_by(|a, b| a.topic.cmp(&b.topic));
        Some(Assignment { member_epoch: share.epoch.0, topics, more_to_come: share.is_waiting() })
    }

    fn state(&self) -> GroupState {
        if self.members.is_empty() {
            GroupState::Empty
        } else if self.members.values().any(|member| member.share.is_revoking() || member.share.is_waiting())
        {
            GroupState::Reconciling
        } else {
            GroupState::Stable
        }
    }
}

impl Shard {
    pub(crate) fn list(&self) -> Vec<GroupSummary> {
        let existing = self.groups.iter().filter(|(_, group)| group.info.is_some());
        let summaries = existing.map(|(name, group)| GroupSummary {
            group: name.to_string(),
            state: group.state().into(),
            members: group.members.len() as i32,
        });
        summaries.collect()
    }

    /// All but the coordinator's id and what only leaders know, with the partition behind each row.
    pub(crate) fn describe(&self, name: &str, now: Time) -> Result<(DescribeGroupResponse, Vec<Partition>)> {
        let found = self.groups.get(name).and_then(|group| Some((group, group.info.as_ref()?)));
        let ((group, info), image) = (found.ok_or_else(|| unknown_group(name))?, &self.world.image);
        let since = |time_ms: i64| now.wall_ms.saturating_sub(time_ms).max(0);
        let member = |(id, member): (&MemberId, &Member)| GroupMember {
            member_id: id.to_string(),
            instance_id: member.profile.instance_id.clone(),
            client_id: member.profile.client_id.clone(),
            host: member.profile.host.clone(),
            member_epoch: member.share.epoch.0,
            subscription: Some(Subscription {
                topics: member.subscription.topics.clone(),
                pattern: member.subscription.pattern.clone(),
            }),
            assignment: by_topic(member.share.held.keys(), image),
            target_assignment: by_topic(&member.share.target, image),
            since_last_commit_ms: member.last_commit.map(|last| since(last.time_ms)),
        };
        let row = |partition: &Partition| {
            let stored = group.offsets.get(partition);
            let lag = PartitionLag {
                topic: image.topics.get(&partition.topic)?.name.clone(),
                partition: partition.index,
                committed_offset: stored.map(|stored| stored.offset),
                member_id: group.owners.get(partition).map(MemberId::to_string).unwrap_or_default(),
                since_last_commit_ms: stored.map(|stored| since(stored.time_ms)),
                ..PartitionLag::default()
            };
            Some((lag, *partition))
        };
        let partitions: BTreeSet<_> = group.offsets.keys().chain(group.owners.keys()).collect();
        let mut rows: Vec<_> = partitions.into_iter().filter_map(row).collect();
        rows.sort_by(|(a, _), (b, _)| a.topic.cmp(&b.topic));
        let (rows, partitions) = rows.into_iter().unzip();
        let description = DescribeGroupResponse {
            group: name.to_owned(),
            state: group.state().into(),
            epoch: info.epoch,
            assignor: assignor::NAME.to_owned(),
            coordinator_id: 0,
            members: group.members.iter().map(member).collect(),
            partitions: rows,
            last_rebalance: (info.epoch > 0)
                .then(|| Rebalance { cause: info.rebalance_cause.clone(), time_ms: info.rebalance_time_ms }),
        };
        Ok((description, partitions))
    }
}

/// Gathers sorted partitions under their topics' names, in order of name.
pub(super) fn by_topic<'a>(
    partitions: impl IntoIterator<Item = &'a Partition>,
    image: &Image,
) -> Vec<TopicPartitions> {
    let partitions: Vec<_> = partitions.into_iter().collect();
    let named = partitions.chunk_by(|a, b| a.topic == b.topic).filter_map(|run| {
        let topic = image.topics.get(&run[0].topic)?.name.clone();
        Some(TopicPartitions { topic, partitions: run.iter().map(|partition| partition.index).collect() })
    });
    let mut topics: Vec<_> = named.collect();
    topics.sort_by(|a, b| a.topic.cmp(&b.topic));
    topics
}
