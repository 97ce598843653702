//! KIP-848's protocol: ConsumerGroupHeartbeat and ConsumerGroupDescribe.

use anabranch_api::internal::{
    ConsumerMember, DescribeConsumerRequest, DescribeConsumerResponse, HeartbeatConsumerRequest,
    PartitionSet, PartitionsOfTopic, TopicNames,
};
use anabranch_api::{ErrorCode, TopicId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::consumer_group_describe_response::{self as described, DescribedGroup, Member};
use kafka_protocol::messages::consumer_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, ConsumerGroupHeartbeatRequest,
    ConsumerGroupHeartbeatResponse, TopicName,
};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::admin::state_name;
use super::{code, for_each_group, nullable, operations};
use crate::call::{Call, message, uuid};

const UNCHANGED_TIMEOUT: i32 = -1;
/// As opposed to a classic member, which Kafka lets into such a group while it changes over.
const CONSUMER_MEMBER: i8 = 1;

pub(super) async fn consumer_heartbeat(
    call: &Call,
    request: ConsumerGroupHeartbeatRequest,
) -> ConsumerGroupHeartbeatResponse {
    let owned = request.topic_partitions.map(|topics| {
        let topics = topics.into_iter().map(|owned| PartitionsOfTopic {
            topic_id: TopicId(owned.topic_id.into_bytes()).to_bytes(),
            partitions: owned.partitions,
            topic: String::new(),
        });
        PartitionSet { topics: topics.collect() }
    });
    let names =
        |names: Vec<TopicName>| TopicNames { names: names.iter().map(|name| name.to_string()).collect() };
    let string = |text: Option<StrBytes>| text.map(|text| text.to_string());
    let beat = HeartbeatConsumerRequest {
        group: request.group_id.to_string(),
        member_id: request.member_id.to_string(),
        member_epoch: request.member_epoch,
        instance_id: string(request.instance_id),
        rack: string(request.rack_id),
        rebalance_timeout_ms: Some(request.rebalance_timeout_ms).filter(|ms| *ms != UNCHANGED_TIMEOUT),
        topics: request.subscribed_topic_names.map(names),
        pattern: string(request.subscribed_topic_regex),
        assignor: string(request.server_assignor),
        owned,
        takes_id: call.version == 0,
    };
    let response = ConsumerGroupHeartbeatResponse::default();
    match call.gateway.heartbeat_consumer(&call.caller, beat).await {
        Ok(answer) => response
            .with_member_id(Some(answer.member_id.into()))
            .with_member_epoch(answer.member_epoch)
            .with_heartbeat_interval_ms(answer.heartbeat_interval_ms)
            .with_assignment(answer.assignment.map(assignment)),
        Err(error) => {
            response.with_error_code(heartbeat_code(error.code())).with_error_message(message(&error))
        }
    }
}

pub(super) fn heartbeat_code(error: ErrorCode) -> i16 {
    match error {
        ErrorCode::StaleMemberEpoch => ResponseError::FencedMemberEpoch.code(),
        // What Kafka says when it is set not to convert a live classic group.
        ErrorCode::InconsistentGroupProtocol => ResponseError::GroupIdNotFound.code(),
        ErrorCode::InvalidGroup => ResponseError::InvalidRequest.code(),
        other => code(other),
    }
}

pub(super) fn id_of(topic: &PartitionsOfTopic) -> Uuid {
    TopicId::try_from(&topic.topic_id).map_or(Uuid::nil(), uuid)
}

fn assignment(set: PartitionSet) -> Assignment {
    let topic = |of: PartitionsOfTopic| {
        TopicPartitions::default().with_topic_id(id_of(&of)).with_partitions(of.partitions)
    };
    Assignment::default().with_topic_partitions(set.topics.into_iter().map(topic).collect())
}

pub(super) async fn consumer_describe(
    call: &Call,
    request: ConsumerGroupDescribeRequest,
) -> ConsumerGroupDescribeResponse {
    let outcomes = for_each_group(request.group_ids.into_iter().map(|group| (group, ())), |group, ()| {
        call.gateway.describe_consumer(&call.caller, DescribeConsumerRequest { group })
    });
    let groups = outcomes.await.into_iter().map(|(group, outcome)| {
        let described = match outcome {
            Ok(found) => describe(found).with_authorized_operations(operations(
                call,
                &group,
                request.include_authorized_operations,
            )),
            Err(error) => DescribedGroup::default()
                .with_error_code(code(error.code()))
                .with_error_message(message(&error)),
        };
        described.with_group_id(group)
    });
    ConsumerGroupDescribeResponse::default().with_groups(groups.collect())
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
    let assignment = |set: Option<PartitionSet>| {
        let topics = set.unwrap_or_default().topics.into_iter().map(topic);
        described::Assignment::default().with_topic_partitions(topics.collect())
    };
    let subscription = member.subscription.unwrap_or_default();
    Member::default()
        .with_member_id(member.member_id.into())
        .with_instance_id(nullable(member.instance_id))
        .with_rack_id(nullable(member.rack))
        .with_member_epoch(member.member_epoch)
        .with_client_id(member.client_id.into())
        .with_client_host(format!("/{}", member.host).into())
        .with_subscribed_topic_names(
            subscription.topics.into_iter().map(|name| TopicName(name.into())).collect(),
        )
        .with_subscribed_topic_regex(Some(subscription.pattern.into()))
        .with_assignment(assignment(member.assignment))
        .with_target_assignment(assignment(member.target_assignment))
        .with_member_type(CONSUMER_MEMBER)
}
