//! A classic group as others see it: in its members' own bytes, or read into topics and partitions.

use std::collections::BTreeSet;

use anabranch_api::internal::{ClassicMember, ClassicPhase, DescribeClassicResponse, StoredClassicMember};
use anabranch_api::v1::{GroupMember, Subscription};
use anabranch_api::{Result, TopicId};
use anabranch_cluster::security::{Operation, Resource};
use anabranch_cluster::{Caller, Image, PartitionId};
use bytes::Bytes;

use super::{consumer_protocol, metadata_for};
use crate::model::{CONSUMER_PROTOCOL_TYPE, MemberId, Time};
use crate::shard::Shard;
use crate::shard::group::Group;
use crate::shard::group_type::GroupType;

impl Shard {
    /// Only a coordinator reads the members' bytes, so it is here that they lose the topics that are hidden from `caller`.
    pub(crate) fn describe_classic(&self, name: &str, caller: &Caller) -> Result<DescribeClassicResponse> {
        let group = self.group_of_type(name, GroupType::Classic)?;
        let protocol = group.stable_protocol();
        let is_visible = |topic: &str| {
            !group.has_classic_consumers()
                || self.context.image.allows(caller, Operation::Describe, Resource::Topic(topic))
        };
        let member = |(id, member): (&MemberId, &StoredClassicMember)| ClassicMember {
            member_id: id.to_string(),
            instance_id: member.instance_id.clone(),
            client_id: member.client_id.clone(),
            host: member.host.clone(),
            metadata: protocol
                .map(|protocol| {
                    consumer_protocol::visible_subscription(metadata_for(member, protocol), is_visible)
                })
                .unwrap_or_default(),
            assignment: consumer_protocol::visible_assignment(
                group.folded_assignment(member, &self.context.image),
                is_visible,
            ),
        };
        Ok(DescribeClassicResponse {
            state: group.state().into(),
            protocol_type: group.classic_state().protocol_type.clone(),
            protocol: protocol.unwrap_or_default().to_owned(),
            members: group.classic.members.iter().map(member).collect(),
        })
    }
}

impl Group {
    /// The protocol of the assignments that members hold. During a rebalance there is none.
    pub(in crate::shard) fn stable_protocol(&self) -> Option<&str> {
        (self.phase() == ClassicPhase::Stable).then_some(&self.classic_state().protocol)
    }

    pub(in crate::shard) fn has_classic_consumers(&self) -> bool {
        self.classic_state().protocol_type == CONSUMER_PROTOCOL_TYPE
    }

    /// What a consumer sent with the group's protocol, or with its own first choice if it does not offer that.
    pub(super) fn metadata_of<'a>(&self, member: &'a StoredClassicMember) -> Option<&'a Bytes> {
        let mut offered = member.protocols.iter().filter(|_| self.has_classic_consumers());
        let chosen = offered.clone().find(|protocol| protocol.name == self.classic_state().protocol);
        Some(&chosen.or_else(|| offered.next())?.metadata)
    }

    pub(in crate::shard) fn topics_of<'a>(&self, member: &'a StoredClassicMember) -> Option<Vec<&'a str>> {
        consumer_protocol::subscription(self.metadata_of(member)?)
    }

    /// Empty if it names none.
    pub(in crate::shard) fn rack_of<'a>(&self, member: &'a StoredClassicMember) -> &'a str {
        self.metadata_of(member).and_then(|bytes| consumer_protocol::rack(bytes)).unwrap_or_default()
    }

    /// A member's assignment as Kafka's tools are shown it.
    fn folded_assignment(&self, member: &StoredClassicMember, image: &Image) -> Bytes {
        let has_lanes = self.has_classic_consumers() && !self.steering.shared.is_empty();
        let Some(mut topics) = consumer_protocol::assignment(&member.assignment).filter(|_| has_lanes) else {
            return member.assignment.clone();
        };
        for one in &mut topics {
            let Some(&topic) = image.topic_ids.get(&one.topic) else { continue };
            let folded = one
                .partitions
                .iter()
                .filter_map(|&index| self.partition_led_by(PartitionId::new(topic, index)));
            one.partitions = folded.map(|partition| partition.index).collect();
        }
        topics.retain(|one| !one.partitions.is_empty());
        consumer_protocol::with_partitions(&member.assignment, &topics)
    }

    /// The existing topics that classic members subscribe to, or `None` if their bytes do not tell.
    pub(in crate::shard) fn classic_topics(&self, image: &Image) -> Option<BTreeSet<TopicId>> {
        let mut topics = BTreeSet::new();
        for member in self.classic.members.values() {
            topics.extend(self.topics_of(member)?.into_iter().filter_map(|name| image.topic_ids.get(name)));
        }
        Some(topics)
    }

    pub(in crate::shard) fn classic_members(&self, now: Time) -> Vec<GroupMember> {
        let member = |(id, member): (&MemberId, &StoredClassicMember)| GroupMember {
            member_id: id.to_string(),
            instance_id: member.instance_id.clone(),
            client_id: member.client_id.clone(),
            host: member.host.clone(),
            subscription: self.topics_of(member).map(|topics| Subscription {
                topics: BTreeSet::from_iter(topics).into_iter().map(str::to_owned).collect(),
                pattern: String::new(),
            }),
            assignment: Some(&member.assignment)
                .filter(|_| self.has_classic_consumers())
                .and_then(|bytes| consumer_protocol::assignment(bytes))
                .unwrap_or_default(),
            since_last_commit_ms: self.classic.last_commits_ms.get(id).map(|at_ms| now.since(*at_ms)),
            ..GroupMember::default()
        };
        self.classic.members.iter().map(member).collect()
    }
}
