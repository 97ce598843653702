//! Groups as others see them: a member's assignment, a listing and a description.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::Result;
use anabranch_api::internal::{
    ClassicPhase, ConsumerMember, DescribeConsumerResponse, PartitionSet, PartitionsOfTopic,
};
use anabranch_api::v1::{
    self, AssignedPartition, AssignedTopic, Assignment, DescribeGroupResponse, GroupMember, GroupState,
    GroupSummary, PartitionLag, Rebalance, Subscription, TopicPartitions,
};
use anabranch_cluster::{Image, PartitionId};

use super::group::{Group, Member};
use super::group_type::GroupType;
use super::{Shard, unknown_group};
use crate::model::{CONSUMER_PROTOCOL_TYPE, MemberId, Time};

impl Group {
    pub(super) fn native_assignment(&self, id: &MemberId, image: &Image) -> Option<Assignment> {
        let assignment = &self.members.get(id)?.assignment;
        let readable: Vec<_> =
            assignment.owned.iter().filter(|(_, ownership)| ownership.revoked.is_none()).collect();
        let mut topics = Vec::new();
        for run in readable.chunk_by(|(a, _), (b, _)| a.topic == b.topic) {
            let Some(topic) = image.topics.get(&run[0].0.topic) else { continue };
            let partitions = run.iter().map(|(partition, ownership)| AssignedPartition {
                partition: partition.index,
                committed_offset: self
                    .offsets
                    .get(partition)
                    .map(|stored| stored.offset)
                    .filter(|offset| *offset >= 0),
                added_later: self.starts_at_first_record(**partition),
                assigned_epoch: ownership.assigned.0,
            });
            topics.push(AssignedTopic {
                topic: topic.name.clone(),
                topic_id: topic.id.to_bytes(),
                partitions: partitions.collect(),
            });
        }
        topics.sort_by(|a, b| a.topic.cmp(&b.topic));
        Some(Assignment { member_epoch: assignment.epoch.0, topics, more_to_come: assignment.is_waiting() })
    }

    pub(super) fn state(&self) -> GroupState {
        match self.phase() {
            ClassicPhase::Preparing => GroupState::PreparingRebalance,
            ClassicPhase::Completing => GroupState::CompletingRebalance,
            _ if self.member_count() == 0 => GroupState::Empty,
            _ if self.awaits_targets => GroupState::Reconciling,
            _ if self.members.values().all(|member| member.assignment.is_reconciled()) => GroupState::Stable,
            _ => GroupState::Reconciling,
        }
    }

    fn protocol_type(&self) -> String {
        match self.group_type() {
            GroupType::Consumer => CONSUMER_PROTOCOL_TYPE.to_owned(),
            GroupType::Classic => self.classic_state().protocol_type.clone(),
        }
    }

    fn consumer_members(&self, image: &Image, now: Time) -> Vec<GroupMember> {
        let member = |(id, member): (&MemberId, &Member)| GroupMember {
            member_id: id.to_string(),
            instance_id: member.profile.instance_id.clone(),
            client_id: member.profile.client_id.clone(),
            host: member.profile.host.clone(),
            member_epoch: member.epoch(),
            subscription: Some(subscription_of(member)),
            assignment: by_topic(member.assignment.owned.keys(), image),
            target_assignment: by_topic(&member.assignment.target, image),
            since_last_commit_ms: member.last_commit.map(|last| now.since(last.time_ms)),
        };
        self.members.iter().map(member).collect()
    }
}

fn subscription_of(member: &Member) -> Subscription {
    Subscription { topics: member.subscription.topics.clone(), pattern: member.subscription.pattern.clone() }
}

impl Shard {
    pub(crate) fn list(&self) -> Vec<GroupSummary> {
        let existing = self.groups.iter().filter(|(_, group)| group.info.is_some());
        let summaries = existing.map(|(name, group)| GroupSummary {
            group: name.to_string(),
            state: group.state().into(),
            members: group.member_count() as i32,
            r#type: v1::GroupType::from(group.group_type()).into(),
            protocol_type: group.protocol_type(),
        });
        summaries.collect()
    }

    /// All but where the group is served and what only leaders know, with the partition behind each row.
    pub(crate) fn describe(
        &self,
        name: &str,
        now: Time,
    ) -> Result<(DescribeGroupResponse, Vec<PartitionId>)> {
        let found = self.groups.get(name).and_then(|group| Some((group, group.info.as_ref()?)));
        let (group, info) = found.ok_or_else(|| unknown_group(name))?;
        let image = &self.context.image;
        let (members, assignor) = match group.group_type() {
            GroupType::Consumer => (group.consumer_members(image, now), group.assignor().name()),
            GroupType::Classic => (group.classic_members(now), group.stable_protocol().unwrap_or_default()),
        };
        let owners = owners(&members, image);
        // With no member to read them, nothing else would show their lag.
        let waiting: BTreeSet<_> = group
            .unread_added_partitions(image)
            .filter(|partition| !owners.contains_key(partition))
            .collect();
        let row = |partition: &PartitionId| {
            let stored = group.offsets.get(partition);
            let topic = image.topics.get(&partition.topic)?;
            let lag = PartitionLag {
                topic: topic.name.clone(),
                lane: topic.view.is_some(),
                partition: partition.index,
                committed_offset: group.position(partition).or(waiting.contains(partition).then_some(0)),
                committed_leader_epoch: stored.and_then(|stored| stored.leader_epoch),
                member_id: owners.get(partition).copied().unwrap_or_default().to_owned(),
                since_last_commit_ms: stored.map(|stored| now.since(stored.time_ms)),
                ..PartitionLag::default()
            };
            Some((lag, *partition))
        };
        let partitions: BTreeSet<_> = group.offsets.keys().chain(owners.keys()).chain(&waiting).collect();
        let mut rows: Vec<_> = partitions.into_iter().filter_map(row).collect();
        rows.sort_by(|(a, _), (b, _)| a.topic.cmp(&b.topic));
        let (rows, partitions) = rows.into_iter().unzip();
        let description = DescribeGroupResponse {
            group: name.to_owned(),
            state: group.state().into(),
            epoch: info.epoch,
            assignor: assignor.to_owned(),
            members,
            partitions: rows,
            last_rebalance: (!info.rebalance_cause.is_empty())
                .then(|| Rebalance { cause: info.rebalance_cause.clone(), time_ms: info.rebalance_time_ms }),
            r#type: v1::GroupType::from(group.group_type()).into(),
            protocol_type: group.protocol_type(),
            ..DescribeGroupResponse::default()
        };
        Ok((description, partitions))
    }

    pub(crate) fn describe_consumer(&self, name: &str) -> Result<DescribeConsumerResponse> {
        let group = self.group_of_type(name, GroupType::Consumer)?;
        let image = &self.context.image;
        let member = |(id, member): (&MemberId, &Member)| ConsumerMember {
            member_id: id.to_string(),
            instance_id: member.profile.instance_id.clone(),
            rack: member.profile.rack.clone(),
            member_epoch: member.epoch(),
            client_id: member.profile.client_id.clone(),
            host: member.profile.host.clone(),
            subscription: Some(subscription_of(member)),
            assignment: Some(partition_set(member.assignment.readable(), image)),
            target_assignment: Some(partition_set(&member.assignment.target, image)),
        };
        Ok(DescribeConsumerResponse {
            state: group.state().into(),
            epoch: group.epoch(),
            assignor: group.assignor().name().to_owned(),
            members: group.members.iter().map(member).collect(),
        })
    }
}

/// Who has each partition that exists. A classic leader may have assigned others too.
fn owners<'a>(members: &'a [GroupMember], image: &Image) -> BTreeMap<PartitionId, &'a str> {
    let mut owners = BTreeMap::new();
    for member in members {
        for assigned in &member.assignment {
            let Some(topic) = image.topic(&assigned.topic) else { continue };
            let existing = assigned.partitions.iter().filter(|&&index| topic.check_partition(index).is_ok());
            owners
                .extend(existing.map(|&index| (PartitionId { topic: topic.id, index }, &*member.member_id)));
        }
    }
    owners
}

/// As [`by_topic`], with the topics' ids.
pub(super) fn partition_set<'a>(
    partitions: impl IntoIterator<Item = &'a PartitionId>,
    image: &Image,
) -> PartitionSet {
    let identified = |TopicPartitions { topic, partitions }| {
        Some(PartitionsOfTopic { topic_id: image.topic_ids.get(&topic)?.to_bytes(), partitions, topic })
    };
    PartitionSet { topics: by_topic(partitions, image).into_iter().filter_map(identified).collect() }
}

/// Gathers sorted partitions under their topics' names, in order of name.
pub(crate) fn by_topic<'a>(
    partitions: impl IntoIterator<Item = &'a PartitionId>,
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
