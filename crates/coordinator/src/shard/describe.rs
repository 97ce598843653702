//! Groups as others see them: a member's assignment, a listing and a description.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::internal::inspection::Query;
use anabranch_api::internal::{
    ClassicPhase, ConsumerMember, DescribeConsumerResponse, Inspection, PartitionSet, PartitionsOfTopic,
};
use anabranch_api::v1::{
    self, AssignedPartition, AssignedTopic, Assignment, DescribeGroupResponse, GroupMember, GroupState,
    GroupSummary, PartitionLag, Rebalance, Subscription, TopicPartitions, TopicWidth,
};
use anabranch_api::{Result, TopicId};
use anabranch_cluster::{Image, PartitionId};

use super::group::{Group, Member};
use super::group_type::GroupType;
use super::lanes::UNREAD;
use super::{Shard, unknown_group};
use crate::assignor::simple;
use crate::model::{CONSUMER_PROTOCOL_TYPE, MemberId, SHARE_PROTOCOL_TYPE, Time};

/// A group's description, but for where it is served and what only leaders know.
#[derive(Debug)]
pub(crate) struct Description {
    /// It has no rows yet.
    pub(crate) response: DescribeGroupResponse,
    pub(crate) rows: Vec<Row>,
}

/// One partition or lane, and the question that completes it.
#[derive(Debug)]
pub(crate) struct Row {
    pub(crate) lag: PartitionLag,
    pub(crate) inspection: Inspection,
    /// How long its offset has stood still, if members should be moving it.
    pub(crate) unmoved_ms: Option<i64>,
    pub(crate) queue: Option<QueueRow>,
}

/// What a share group's lag in a partition is worked out from.
#[derive(Debug)]
pub(crate) struct QueueRow {
    /// The group has not come to the records from here on.
    pub(crate) end_offset: i64,
    /// How many records before those are unfinished.
    pub(crate) unfinished: i64,
    /// Asks for the first of those records, if earlier ones wait on purpose.
    pub(crate) backlog: Option<Inspection>,
}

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
                stored_partition: self.lane(**partition).map(|lane| lane.partition),
                committed_offset: self
                    .offset(partition)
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
            GroupType::Share => SHARE_PROTOCOL_TYPE.to_owned(),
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
            ..GroupMember::default()
        };
        self.members.iter().map(member).collect()
    }

    /// Kafka's tools expect a partition to have one owner, or they count its lag twice. That is its first lane's.
    pub(super) fn partition_led_by(&self, id: PartitionId) -> Option<PartitionId> {
        self.lane(id).is_none_or(|lane| lane.slice == 0).then(|| self.stored_partition(id))
    }

    /// Puts stored partitions in place of the lanes among `topics`, and returns those lanes.
    fn fold_lanes(&self, topics: &mut [TopicPartitions], image: &Image) -> Vec<TopicPartitions> {
        let mut lanes = Vec::new();
        for one in topics {
            let Some(&topic) = image.topic_ids.get(&one.topic).filter(|id| self.wide_layout(**id).is_some())
            else {
                continue;
            };
            lanes.push(one.clone());
            let stored = one
                .partitions
                .iter()
                .map(|&index| self.stored_partition(PartitionId::new(topic, index)).index);
            one.partitions = BTreeSet::from_iter(stored).into_iter().collect();
        }
        lanes
    }

    fn widths(&self, image: &Image) -> Vec<TopicWidth> {
        let topics: BTreeSet<_> = self.layouts.keys().chain(self.plans.keys()).collect();
        let width = |id: &TopicId| {
            let layout = self.layouts.get(id);
            let plan = self.plans.get(id);
            let width = layout.map_or(1, |layout| layout.width);
            let described = TopicWidth {
                topic: image.topics.get(id)?.name.clone(),
                width,
                wanted_width: plan.map_or(width, |plan| plan.wanted.count() as i32),
                obstacle: plan.map(|plan| plan.obstacle.clone()).unwrap_or_default(),
                unmatched_members: plan
                    .iter()
                    .flat_map(|plan| &plan.unmatched)
                    .map(ToString::to_string)
                    .collect(),
                repeated_records: layout.and_then(|layout| layout.repeated_records),
                repeated_records_estimated: layout.is_some_and(|layout| layout.repeated_records_estimated),
            };
            (layout.is_some() || described.wanted_width > 1).then_some(described)
        };
        let mut widths: Vec<_> = topics.into_iter().filter_map(width).collect();
        widths.sort_by(|a, b| a.topic.cmp(&b.topic));
        widths
    }

    /// A row for each partition or lane that has an offset or an owner, or is sure to be read from its start.
    fn rows(&self, members: &[GroupMember], image: &Image, now: Time) -> Vec<Row> {
        let owners = self.owners_among(members, image);
        let in_use = self.topics_in_use(image);
        // With no member to read them, nothing else would show their lag.
        let added =
            self.unread_added_partitions(image).flat_map(|partition| self.assignable_within(partition));
        let waiting: BTreeSet<_> = added.filter(|id| !owners.contains_key(id)).collect();
        let row = |id: PartitionId| {
            let topic = image.topics.get(&id.topic)?;
            let stored = self.offset(&id);
            let lane = self.lane(id);
            // The folded offset takes a lane with no commit as unread, so its lag does too.
            let is_unread = lane.is_some() && self.offsets.contains_key(&self.stored_partition(id));
            let committed_offset =
                self.position(&id).or(is_unread.then_some(UNREAD)).or(waiting.contains(&id).then_some(0));
            let lag = PartitionLag {
                topic: topic.name.clone(),
                lane: topic.view.is_some() || lane.is_some(),
                partition: id.index,
                stored_partition: lane.map(|lane| lane.partition),
                committed_offset,
                committed_leader_epoch: stored.and_then(|stored| stored.leader_epoch),
                member_id: owners.get(&id).copied().unwrap_or_default().to_owned(),
                since_last_commit_ms: stored.map(|stored| now.since(stored.time_ms)),
                ..PartitionLag::default()
            };
            let should_move = !members.is_empty() && in_use.has(id.topic) && !self.controls.is_paused;
            let moved_ms =
                stored.map(|stored| self.unmoved_since_ms.get(&id).copied().unwrap_or(stored.time_ms));
            let unmoved_ms = moved_ms.filter(|_| should_move).map(|moved_ms| now.since(moved_ms));
            let inspection = self.inspection(id, committed_offset.map(Query::Lag));
            Some(Row { lag, inspection, unmoved_ms, queue: None })
        };
        let committed = self.offsets.keys().flat_map(|partition| self.assignable_within(*partition));
        let ids: BTreeSet<_> =
            committed.chain(owners.keys().copied()).chain(waiting.iter().copied()).collect();
        let mut rows: Vec<_> = ids.into_iter().filter_map(row).collect();
        rows.sort_by(|a, b| a.lag.topic.cmp(&b.lag.topic));
        rows
    }

    /// Who has each partition or lane that exists. A classic leader may have assigned others too.
    fn owners_among<'a>(&self, members: &'a [GroupMember], image: &Image) -> BTreeMap<PartitionId, &'a str> {
        let mut owners = BTreeMap::new();
        for member in members {
            for assigned in &member.assignment {
                let Some(topic) = image.topic(&assigned.topic) else { continue };
                let exists = |id: &PartitionId| match self.wide_layout(topic.id) {
                    Some(_) => self.lane(*id).is_some(),
                    None => topic.check_partition(id.index).is_ok(),
                };
                let ids = assigned.partitions.iter().map(|&index| PartitionId::new(topic.id, index));
                owners.extend(ids.filter(exists).map(|id| (id, &*member.member_id)));
            }
        }
        owners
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

    pub(crate) fn describe(&self, name: &str, now: Time) -> Result<Description> {
        let found = self.groups.get(name).and_then(|group| Some((group, group.info.as_ref()?)));
        let (group, info) = found.ok_or_else(|| unknown_group(name))?;
        let image = &self.context.image;
        let (mut members, assignor) = match group.group_type() {
            GroupType::Consumer => (group.consumer_members(image, now), group.assignor().name()),
            GroupType::Classic => (group.classic_members(now), group.stable_protocol().unwrap_or_default()),
            GroupType::Share => (group.share_members(image), simple::NAME),
        };
        let rows = if group.is_share() { group.share_rows(image) } else { group.rows(&members, image, now) };
        for member in &mut members {
            member.lanes = group.fold_lanes(&mut member.assignment, image);
            group.fold_lanes(&mut member.target_assignment, image);
        }
        let response = DescribeGroupResponse {
            group: name.to_owned(),
            state: group.state().into(),
            epoch: info.epoch,
            assignor: assignor.to_owned(),
            members,
            widths: group.widths(image),
            paused: group.controls.is_paused,
            last_rebalance: (!info.rebalance_cause.is_empty())
                .then(|| Rebalance { cause: info.rebalance_cause.clone(), time_ms: info.rebalance_time_ms }),
            r#type: v1::GroupType::from(group.group_type()).into(),
            protocol_type: group.protocol_type(),
            ..DescribeGroupResponse::default()
        };
        Ok(Description { response, rows })
    }

    pub(crate) fn describe_consumer(&self, name: &str) -> Result<DescribeConsumerResponse> {
        let group = self.group_of_type(name, GroupType::Consumer)?;
        let image = &self.context.image;
        let folded = |ids: &mut dyn Iterator<Item = &PartitionId>| {
            partition_set(&ids.filter_map(|id| group.partition_led_by(*id)).collect::<BTreeSet<_>>(), image)
        };
        let member = |(id, member): (&MemberId, &Member)| ConsumerMember {
            member_id: id.to_string(),
            instance_id: member.profile.instance_id.clone(),
            rack: member.profile.rack.clone(),
            member_epoch: member.epoch(),
            client_id: member.profile.client_id.clone(),
            host: member.profile.host.clone(),
            subscription: Some(subscription_of(member)),
            assignment: Some(folded(&mut member.assignment.readable())),
            target_assignment: Some(folded(&mut member.assignment.target.iter())),
        };
        Ok(DescribeConsumerResponse {
            state: group.state().into(),
            epoch: group.epoch(),
            assignor: group.assignor().name().to_owned(),
            members: group.members.iter().map(member).collect(),
        })
    }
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
