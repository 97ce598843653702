//! A share group's start offsets: DescribeShareGroupOffsets, AlterShareGroupOffsets and DeleteShareGroupOffsets.

use std::collections::BTreeMap;

use anabranch_api::internal::{AlterShareOffsetsRequest, DeleteShareOffsetsRequest};
use anabranch_api::v1::{CommittedOffset, DescribeGroupRequest, GroupType, PartitionLag};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::Image;
use anabranch_cluster::security::Operation;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_share_group_offsets_response::{
    AlterShareGroupOffsetsResponsePartition, AlterShareGroupOffsetsResponseTopic,
};
use kafka_protocol::messages::delete_share_group_offsets_response::DeleteShareGroupOffsetsResponseTopic;
use kafka_protocol::messages::describe_share_group_offsets_request::DescribeShareGroupOffsetsRequestTopic as AskedTopic;
use kafka_protocol::messages::describe_share_group_offsets_response::{
    DescribeShareGroupOffsetsResponseGroup as DescribedGroup,
    DescribeShareGroupOffsetsResponsePartition as DescribedPartition,
    DescribeShareGroupOffsetsResponseTopic as DescribedTopic,
};
use kafka_protocol::messages::{
    AlterShareGroupOffsetsRequest, AlterShareGroupOffsetsResponse, DeleteShareGroupOffsetsRequest,
    DeleteShareGroupOffsetsResponse, DescribeShareGroupOffsetsRequest, DescribeShareGroupOffsetsResponse,
    TopicName,
};
use uuid::Uuid;

use super::{code, for_each_group};
use crate::call::{Call, message, text, uuid};
use crate::errors::leader_code;

const NO_OFFSET: i64 = -1;

pub(super) async fn describe_share_offsets(
    call: &Call,
    request: DescribeShareGroupOffsetsRequest,
) -> DescribeShareGroupOffsetsResponse {
    let asked = request.groups.into_iter().map(|asked| (asked.group_id, asked.topics));
    let outcomes = for_each_group(asked, |group, topics| describe_topics(call, group, topics));
    let groups = outcomes.await.into_iter().map(|(group, outcome)| {
        let described = DescribedGroup::default().with_group_id(group);
        match outcome {
            Ok(topics) => described.with_topics(topics),
            Err(error) => described.with_error_code(code(error.code())).with_error_message(message(&error)),
        }
    });
    DescribeShareGroupOffsetsResponse::default().with_groups(groups.collect())
}

/// With no topics asked for, it gives all that the group has taken up.
async fn describe_topics(
    call: &Call,
    group: String,
    asked: Option<Vec<AskedTopic>>,
) -> Result<Vec<DescribedTopic>> {
    let image = call.image();
    image.require_share_groups()?;
    let request = DescribeGroupRequest { group, with_lag_history: false };
    // As in Kafka, a group that is missing or of another type merely has no offsets.
    let rows = match call.gateway.describe_group(&call.caller, &call.network, request).await {
        Ok(described) if described.r#type() == GroupType::Share => described.partitions,
        Err(error) if error.code() != ErrorCode::UnknownGroup => return Err(error),
        _ => Vec::new(),
    };
    let Some(asked) = asked else {
        let topic = |rows: &[PartitionLag]| {
            DescribedTopic::default()
                .with_topic_name(TopicName(text(&rows[0].topic)))
                .with_topic_id(id_of(&image, &rows[0].topic))
                .with_partitions(rows.iter().map(describe_partition).collect())
        };
        return Ok(rows.chunk_by(|a, b| a.topic == b.topic).map(topic).collect());
    };

    let rows: BTreeMap<_, _> = rows.iter().map(|row| ((row.topic.as_str(), row.partition), row)).collect();
    let topic = |asked: AskedTopic| {
        let name = asked.topic_name.as_str();
        let refusal = call.check_topic(&image, name, Operation::Describe).err();
        let partition = |&index: &i32| match (refusal, rows.get(&(name, index))) {
            (Some(refusal), _) => not_begun(index).with_error_code(refusal.code()),
            (None, Some(row)) => describe_partition(row),
            (None, None) => not_begun(index),
        };
        DescribedTopic::default()
            .with_topic_id(if refusal.is_none() { id_of(&image, name) } else { Uuid::nil() })
            .with_partitions(asked.partitions.iter().map(partition).collect())
            .with_topic_name(asked.topic_name)
    };
    Ok(asked.into_iter().map(topic).collect())
}

fn not_begun(index: i32) -> DescribedPartition {
    DescribedPartition::default().with_partition_index(index).with_start_offset(NO_OFFSET)
}

fn describe_partition(row: &PartitionLag) -> DescribedPartition {
    let Some(start_offset) = row.committed_offset else { return not_begun(row.partition) };
    let error = row.error.clone().map(Error::from);
    not_begun(row.partition)
        .with_start_offset(start_offset)
        .with_leader_epoch(row.committed_leader_epoch.unwrap_or(0))
        .with_lag(row.lag.unwrap_or(NO_OFFSET))
        .with_error_code(error.as_ref().map_or(0, leader_code))
        .with_error_message(error.as_ref().and_then(message))
}

fn id_of(image: &Image, topic: &str) -> Uuid {
    image.topic_ids.get(topic).map_or(Uuid::nil(), |id| uuid(*id))
}

pub(super) async fn alter_share_offsets(
    call: &Call,
    request: AlterShareGroupOffsetsRequest,
) -> AlterShareGroupOffsetsResponse {
    let offsets = request.topics.iter().flat_map(|topic| {
        topic.partitions.iter().map(|partition| CommittedOffset {
            topic: topic.topic_name.to_string(),
            partition: partition.partition_index,
            offset: partition.start_offset,
            ..CommittedOffset::default()
        })
    });
    let alter = AlterShareOffsetsRequest { group: request.group_id.to_string(), offsets: offsets.collect() };
    let response = AlterShareGroupOffsetsResponse::default();
    let altered = match call.gateway.alter_share_offsets(&call.caller, alter).await {
        Ok(altered) => altered,
        Err(error) => {
            return response.with_error_code(code(error.code())).with_error_message(message(&error));
        }
    };

    let image = call.image();
    let mut codes = (0..).map(|place| altered.get_refused(place).map_or(0, code));
    let mut topics = Vec::new();
    for topic in request.topics {
        let partitions = topic.partitions.iter().zip(&mut codes).map(|(asked, code)| {
            AlterShareGroupOffsetsResponsePartition::default()
                .with_partition_index(asked.partition_index)
                .with_error_code(code)
        });
        let partitions: Vec<_> = partitions.collect();
        // A caller who may not read the topic is not told its id.
        let is_allowed = partitions
            .first()
            .is_some_and(|first| first.error_code != ResponseError::TopicAuthorizationFailed.code());
        let id = if is_allowed { id_of(&image, &topic.topic_name) } else { Uuid::nil() };
        let answer = AlterShareGroupOffsetsResponseTopic::default().with_topic_name(topic.topic_name);
        topics.push(answer.with_topic_id(id).with_partitions(partitions));
    }
    response.with_responses(topics)
}

pub(super) async fn delete_share_offsets(
    call: &Call,
    request: DeleteShareGroupOffsetsRequest,
) -> DeleteShareGroupOffsetsResponse {
    let topics = request.topics.iter().map(|topic| topic.topic_name.to_string()).collect();
    let delete = DeleteShareOffsetsRequest { group: request.group_id.to_string(), topics };
    let response = DeleteShareGroupOffsetsResponse::default();
    let deleted = match call.gateway.delete_share_offsets(&call.caller, delete).await {
        Ok(deleted) => deleted,
        Err(error) => {
            return response.with_error_code(code(error.code())).with_error_message(message(&error));
        }
    };

    let image = call.image();
    let topics = (0..).zip(request.topics).map(|(place, topic)| {
        let answer = DeleteShareGroupOffsetsResponseTopic::default();
        let answer = match deleted.get_refused(place) {
            None => answer.with_topic_id(id_of(&image, &topic.topic_name)),
            Some(refusal @ ErrorCode::UnknownPartition) => answer
                .with_error_code(code(refusal))
                .with_error_message(Some("the group has no offsets for this topic".into())),
            Some(refusal) => answer.with_error_code(code(refusal)),
        };
        answer.with_topic_name(topic.topic_name)
    });
    response.with_responses(topics.collect())
}
