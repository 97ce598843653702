//! A share group's members (KIP-932): ShareGroupHeartbeat and ShareGroupDescribe.

use anabranch_api::internal::{
    ConsumerMember, DescribeConsumerResponse, PartitionSet, PartitionsOfTopic, ShareHeartbeatRequest,
    ShareHeartbeatResponse, TopicNames,
};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::security::{Operation, Resource};
use kafka_protocol::messages::share_group_describe_response::{self as described, DescribedGroup, Member};
use kafka_protocol::messages::share_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::{
    ShareGroupDescribeRequest, ShareGroupDescribeResponse, ShareGroupHeartbeatRequest,
    ShareGroupHeartbeatResponse, TopicName,
};

use super::admin::state_name;
use super::consumer::{heartbeat_code, id_of};
use super::{code, for_each_group, nullable, operations};
use crate::call::{Call, message};

/// The length of a UUID with its hyphens.
const MAX_MEMBER_ID_LENGTH: usize = 36;

/// As in Kafka, it counts UTF-16 units.
pub(crate) fn check_share_member_id(id: &str) -> Result<()> {
    if (1..=MAX_MEMBER_ID_LENGTH).contains(&id.encode_utf16().count()) {
        return Ok(());
    }
    let message = format!("a share group's member id has from 1 to {MAX_MEMBER_ID_LENGTH} characters");
    Err(Error::new(ErrorCode::InvalidRequest, message))
}

pub(super) async fn share_heartbeat(
    call: &Call,
    request: ShareGroupHeartbeatRequest,
) -> ShareGroupHeartbeatResponse {
    let response = ShareGroupHeartbeatResponse::default();
    match forward_heartbeat(call, &request).await {
        Ok(answer) => response
            .with_member_id(Some(request.member_id))
            .with_member_epoch(answer.member_epoch)
            .with_heartbeat_interval_ms(answer.heartbeat_interval_ms)
            .with_assignment(answer.assignment.map(assignment)),
        Err(error) => {
            response.with_error_code(heartbeat_code(error.code())).with_error_message(message(&error))
        }
    }
}

async fn forward_heartbeat(
    call: &Call,
    request: &ShareGroupHeartbeatRequest,
) -> Result<ShareHeartbeatResponse> {
    call.gateway.authorize(&call.caller, Operation::Read, Resource::Group(&request.group_id))?;
    check_share_member_id(&request.member_id)?;
    let names =
        |names: &Vec<TopicName>| TopicNames { names: names.iter().map(|name| name.to_string()).collect() };
    let heartbeat = ShareHeartbeatRequest {
        group: request.group_id.to_string(),
        member_id: request.member_id.to_string(),
        member_epoch: request.member_epoch,
        rack: request.rack_id.as_ref().map(|rack| rack.to_string()),
        topics: request.subscribed_topic_names.as_ref().map(names),
    };
    call.gateway.share_heartbeat(&call.caller, heartbeat).await
}

fn assignment(set: PartitionSet) -> Assignment {
    let topic = |of: PartitionsOfTopic| {
        TopicPartitions::default().with_topic_id(id_of(&of)).with_partitions(of.partitions)
    };
    Assignment::default().with_topic_partitions(set.topics.into_iter().map(topic).collect())
}

pub(super) async fn share_describe(
    call: &Call,
    request: ShareGroupDescribeRequest,
) -> ShareGroupDescribeResponse {
    let asked = request.group_ids.into_iter().map(|group| (group, ()));
    let outcomes =
        for_each_group(
            asked,
            |group, ()| async move { call.gateway.describe_share(&call.caller, &group).await },
        );
    let groups = outcomes.await.into_iter().map(|(group, outcome)| {
        let described = match outcome {
            Ok(found) => {
                let operations = operations(call, &group, request.include_authorized_operations);
                describe(found).with_authorized_operations(operations)
            }
            Err(error) => DescribedGroup::default()
                .with_error_code(code(error.code()))
                .with_error_message(message(&error)),
        };
        described.with_group_id(group)
    });
    ShareGroupDescribeResponse::default().with_groups(groups.collect())
}

fn describe(group: DescribeConsumerResponse) -> DescribedGroup {
    DescribedGroup::default()
        .with_group_state(state_name(group.state()).into())
        .with_group_epoch(group.epoch)
        .with_assignment_epoch(group.epoch)
        .with_assignor_name(group.assignor.into())
        .with_members(group.members.into_iter().map(describe_member).collect())
}

fn describe_member(member: ConsumerMember) -> Member {
    let topic = |of: PartitionsOfTopic| {
        let topic = described::TopicPartitions::default().with_topic_id(id_of(&of));
        topic.with_topic_name(TopicName(of.topic.into())).with_partitions(of.partitions)
    };
    let assigned = member.assignment.unwrap_or_default().topics.into_iter().map(topic);
    let subscribed =
        member.subscription.unwrap_or_default().topics.into_iter().map(|name| TopicName(name.into()));
    Member::default()
        .with_member_id(member.member_id.into())
        .with_rack_id(nullable(member.rack))
        .with_member_epoch(member.member_epoch)
        .with_client_id(member.client_id.into())
        .with_client_host(format!("/{}", member.host).into())
        .with_subscribed_topic_names(subscribed.collect())
        .with_assignment(described::Assignment::default().with_topic_partitions(assigned.collect()))
}
