//! A share group as others see it.

use std::collections::BTreeMap;

use anabranch_api::Result;
use anabranch_api::internal::inspection::Query;
use anabranch_api::internal::{
    ConsumerMember, DescribeConsumerResponse, Inspection, ShareSummary, StoredMember,
};
use anabranch_api::v1::{GroupMember, PartitionLag, QueueState, Subscription};
use anabranch_cluster::{Image, PartitionId};

use crate::assignor::simple;
use crate::model::MemberId;
use crate::shard::Shard;
use crate::shard::describe::{QueueRow, Row, by_topic, partition_set};
use crate::shard::group::Group;
use crate::shard::group_type::GroupType;

impl Shard {
    pub(crate) fn describe_share(&self, name: &str) -> Result<DescribeConsumerResponse> {
        let group = self.group_of_type(name, GroupType::Share)?;
        let member = |(id, member): (&MemberId, &StoredMember)| ConsumerMember {
            member_id: id.to_string(),
            rack: member.rack.clone(),
            member_epoch: group.epoch(),
            client_id: member.client_id.clone(),
            host: member.host.clone(),
            subscription: Some(subscription_of(member)),
            assignment: Some(partition_set(group.share.assignment(id), &self.context.image)),
            ..ConsumerMember::default()
        };
        Ok(DescribeConsumerResponse {
            state: group.state().into(),
            epoch: group.epoch(),
            assignor: simple::NAME.to_owned(),
            members: group.share.members.iter().map(member).collect(),
        })
    }
}

impl Group {
    pub(in crate::shard) fn share_members(&self, image: &Image) -> Vec<GroupMember> {
        let member = |(id, member): (&MemberId, &StoredMember)| {
            let assignment = by_topic(self.share.assignment(id), image);
            GroupMember {
                member_id: id.to_string(),
                client_id: member.client_id.clone(),
                host: member.host.clone(),
                member_epoch: self.epoch(),
                subscription: Some(subscription_of(member)),
                target_assignment: assignment.clone(),
                assignment,
                ..GroupMember::default()
            }
        };
        self.share.members.iter().map(member).collect()
    }

    /// A row for each partition of the topics that the group has taken up.
    pub(in crate::shard) fn share_rows(&self, image: &Image) -> Vec<Row> {
        let mut readers = BTreeMap::new();
        for (id, assignment) in self.share.assignments.iter().rev() {
            readers.extend(assignment.target.iter().map(|partition| (*partition, id)));
        }
        let row = |id: PartitionId| {
            let topic = &image.topics[&id.topic];
            let summary = self.share.summary(id);
            let stored_epoch = self.share.states.get(&id).map(|state| state.leader_epoch);
            // Locks end with their leader's epoch.
            let has_locks = stored_epoch == topic.partition(id.index).ok().map(|placed| placed.leader_epoch);
            let start_offset = summary.as_ref().map(|summary| summary.start_offset);
            let lag = PartitionLag {
                topic: topic.name.clone(),
                partition: id.index,
                committed_offset: start_offset,
                committed_leader_epoch: stored_epoch,
                member_id: readers.get(&id).map(ToString::to_string).unwrap_or_default(),
                queue: summary.as_ref().map(|summary| queue_state(summary, has_locks)),
                ..PartitionLag::default()
            };
            let queue = summary.map(|summary| QueueRow {
                end_offset: summary.end_offset,
                unfinished: summary.unfinished,
                backlog: (summary.delayed > 0)
                    .then(|| record_at(id, summary.backlog_offset.or(Some(summary.end_offset)))),
            });
            Row { lag, inspection: record_at(id, start_offset), unmoved_ms: None, queue }
        };
        let mut rows: Vec<_> = self.share.partitions(image).map(row).collect();
        rows.sort_by(|a, b| a.lag.topic.cmp(&b.lag.topic));
        rows
    }
}

fn subscription_of(member: &StoredMember) -> Subscription {
    Subscription { topics: member.topics.clone(), pattern: String::new() }
}

fn record_at(partition: PartitionId, offset: Option<i64>) -> Inspection {
    Inspection { partition: Some(partition.into()), lane: None, query: offset.map(Query::Offset) }
}

/// It lacks what only the partition's leader knows.
fn queue_state(summary: &ShareSummary, has_locks: bool) -> QueueState {
    QueueState {
        waiting: None,
        in_flight: if has_locks { summary.in_flight } else { 0 },
        delayed: summary.delayed,
        blocked: summary.blocked,
        dead_letters_pending: summary.dead_letters_pending,
        is_full: summary.is_full,
        dead_letter_error: summary.dead_letter_error.clone(),
        retried: summary.retried,
        dead_lettered: summary.dead_lettered,
        discarded: summary.discarded,
        expired: summary.expired,
        backlog_ms: None,
    }
}
