//! OffsetCommit, OffsetFetch and OffsetDelete.

use std::collections::{BTreeMap, HashSet};

use anabranch_api::internal::{
    CommitKafkaOffsetsRequest, DeleteKafkaOffsetsRequest, FetchKafkaOffsetsRequest, FetchKafkaOffsetsResponse,
};
use anabranch_api::v1::{CommittedOffset, TopicPartitions};
use anabranch_api::{ErrorCode, Result};
use anabranch_cluster::security::Operation;
use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use kafka_protocol::messages::offset_fetch_request::{OffsetFetchRequestGroup, OffsetFetchRequestTopics};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions,
    OffsetFetchResponseTopic, OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{
    OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest, OffsetDeleteResponse, OffsetFetchRequest,
    OffsetFetchResponse, TopicName,
};
use kafka_protocol::protocol::StrBytes;

use super::{code, code_of, for_each_group, identity};
use crate::call::{Call, text};

const NONE: i32 = -1;
/// One byte more than a topic's name may have.
const OVERLONG_NAME_BYTES: usize = 250;

/// One offset of a commit, given with its leader epoch.
pub(crate) fn committed(
    topic: &str,
    partition: i32,
    (offset, epoch): (i64, i32),
    metadata: &Option<StrBytes>,
) -> CommittedOffset {
    CommittedOffset {
        // The name is copied for each partition. Cut to this length, one that was too long still is.
        topic: topic[..topic.ceil_char_boundary(OVERLONG_NAME_BYTES)].to_owned(),
        partition,
        offset,
        leader_epoch: (epoch >= 0).then_some(epoch),
        metadata: metadata.as_deref().unwrap_or("").to_owned(),
        topic_id: Bytes::new(),
    }
}

/// For a commit that failed as a whole. Kafka checks the rights on the group and the transaction, then each partition,
/// and only then asks the coordinator.
pub(crate) fn earlier_refusal<T>(call: &Call, outcome: &Result<T>, topic: &str, index: i32) -> Option<i16> {
    let checked_first =
        [ErrorCode::TransactionalIdNotAuthorized, ErrorCode::GroupNotAuthorized, ErrorCode::Unauthenticated];
    outcome.as_ref().err().filter(|error| !checked_first.contains(&error.code()))?;
    partition_refusal(call, topic, index)
}

/// Why no offset may be committed for a partition, whoever commits it.
pub(crate) fn partition_refusal(call: &Call, topic: &str, index: i32) -> Option<i16> {
    let refusal = match call.topic_named(&call.image(), topic, Operation::Read) {
        Ok(topic) if topic.shown_lane(index).is_some() => None,
        Ok(topic) => topic.check_partition(index).err().map(|_| ResponseError::UnknownTopicOrPartition),
        Err(error) => Some(error),
    };
    refusal.map(|error| error.code())
}

pub(super) async fn commit_offsets(call: &Call, request: OffsetCommitRequest) -> OffsetCommitResponse {
    let offsets = request.topics.iter().flat_map(|topic| {
        topic.partitions.iter().map(|one| {
            let place = (one.committed_offset, one.committed_leader_epoch);
            committed(&topic.name, one.partition_index, place, &one.committed_metadata)
        })
    });
    let commit = CommitKafkaOffsetsRequest {
        group: request.group_id.to_string(),
        member: Some(identity(&request.member_id, &request.group_instance_id)),
        generation: request.generation_id_or_member_epoch,
        offsets: offsets.collect(),
        knows_epochs: call.version >= 9,
    };
    let outcome = call.gateway.commit_kafka_offsets(&call.caller, commit).await;
    let mut codes = (0..).map(|place| match &outcome {
        Ok(committed) => committed.get_refused(place).map_or(0, code),
        Err(error) => code(error.code()),
    });
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(&mut codes).map(|(partition, code)| {
            let code =
                earlier_refusal(call, &outcome, &topic.name, partition.partition_index).unwrap_or(code);
            OffsetCommitResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(code)
        });
        OffsetCommitResponseTopic::default().with_partitions(partitions.collect()).with_name(topic.name)
    });
    OffsetCommitResponse::default().with_topics(topics.collect())
}

pub(super) async fn fetch_offsets(call: &Call, request: OffsetFetchRequest) -> OffsetFetchResponse {
    let require_stable = request.require_stable;
    if call.version >= 8 {
        let asked = request.groups.into_iter().map(|group| (group.group_id.clone(), group));
        let outcomes = for_each_group(asked, |_, group| fetch_group(call, group, require_stable)).await;
        let groups = outcomes.into_iter().map(|(group, outcome)| {
            let response =
                OffsetFetchResponseGroup::default().with_group_id(group).with_error_code(code_of(&outcome));
            response.with_topics(outcome.unwrap_or_default())
        });
        return OffsetFetchResponse::default().with_groups(groups.collect());
    }
    let asked: Option<Vec<_>> = request.topics.map(|topics| {
        let named = |name| OffsetFetchRequestTopics::default().with_name(name);
        topics
            .into_iter()
            .map(|topic| named(topic.name).with_partition_indexes(topic.partition_indexes))
            .collect()
    });
    let group = OffsetFetchRequestGroup::default().with_group_id(request.group_id).with_topics(asked.clone());
    let outcome = fetch_group(call, group, require_stable).await;
    let error_code = code_of(&outcome);
    // Version 1 has nowhere to put an error but on each partition.
    let topics =
        outcome.unwrap_or_else(|_| answers(asked.filter(|_| call.version < 2).unwrap_or_default(), &[]));
    let topics = topics.into_iter().map(|topic| {
        let partitions = topic.partitions.into_iter().map(|partition| {
            OffsetFetchResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_committed_offset(partition.committed_offset)
                .with_committed_leader_epoch(partition.committed_leader_epoch)
                .with_metadata(partition.metadata)
                .with_error_code(if error_code == 0 { partition.error_code } else { error_code })
        });
        OffsetFetchResponseTopic::default().with_name(topic.name).with_partitions(partitions.collect())
    });
    OffsetFetchResponse::default().with_topics(topics.collect()).with_error_code(error_code)
}

async fn fetch_group(
    call: &Call,
    asked: OffsetFetchRequestGroup,
    require_stable: bool,
) -> Result<Vec<OffsetFetchResponseTopics>> {
    let topics = asked.topics.iter().flatten().map(|topic| TopicPartitions {
        topic: topic.name.to_string(),
        partitions: topic.partition_indexes.clone(),
    });
    let fetch = FetchKafkaOffsetsRequest {
        group: asked.group_id.to_string(),
        topics: topics.collect(),
        member_id: asked.member_id.as_deref().unwrap_or("").to_owned(),
        member_epoch: asked.member_epoch,
        ..FetchKafkaOffsetsRequest::default()
    };
    let FetchKafkaOffsetsResponse { offsets, pending } =
        call.gateway.fetch_kafka_offsets(&call.caller, fetch).await?;
    let pending = pending.iter().filter(|_| require_stable);
    let pending: HashSet<_> =
        pending.flat_map(|of| of.partitions.iter().map(|index| (of.topic.as_str(), *index))).collect();
    let all = || {
        let topic = |run: &[CommittedOffset]| {
            let topic = OffsetFetchRequestTopics::default().with_name(TopicName(text(&run[0].topic)));
            topic.with_partition_indexes(run.iter().map(|committed| committed.partition).collect())
        };
        offsets.chunk_by(|a, b| a.topic == b.topic).map(topic).collect()
    };
    let image = call.image();
    let mut topics = answers(asked.topics.unwrap_or_else(all), &offsets);
    for topic in &mut topics {
        for partition in &mut topic.partitions {
            if pending.contains(&(topic.name.as_str(), partition.partition_index)) {
                partition.committed_offset = NONE.into();
                partition.committed_leader_epoch = NONE;
                partition.metadata = Some(StrBytes::new());
                partition.error_code = ResponseError::UnstableOffsetCommit.code();
            }
        }
        if let Err(error) = call.check_topic(&image, &topic.name, Operation::Describe) {
            topic.partitions.iter_mut().for_each(|partition| partition.error_code = error.code());
        }
    }
    Ok(topics)
}

/// One answer for each partition asked for, whether it has an offset or not.
fn answers(
    asked: Vec<OffsetFetchRequestTopics>,
    offsets: &[CommittedOffset],
) -> Vec<OffsetFetchResponseTopics> {
    let offsets: BTreeMap<_, _> =
        offsets.iter().map(|one| ((one.topic.as_str(), one.partition), one)).collect();
    let mut seen = BTreeMap::<TopicName, HashSet<i32>>::new();
    let topics = asked.into_iter().map(|topic| {
        let seen = seen.entry(topic.name.clone()).or_default();
        let partitions =
            topic.partition_indexes.into_iter().filter(|index| seen.insert(*index)).map(|index| {
                let committed = offsets.get(&(topic.name.as_str(), index));
                OffsetFetchResponsePartitions::default()
                    .with_partition_index(index)
                    .with_committed_offset(committed.map_or(NONE.into(), |committed| committed.offset))
                    .with_committed_leader_epoch(
                        committed.and_then(|committed| committed.leader_epoch).unwrap_or(NONE),
                    )
                    .with_metadata(Some(
                        committed.map_or(StrBytes::new(), |committed| text(&committed.metadata)),
                    ))
            });
        OffsetFetchResponseTopics::default().with_partitions(partitions.collect()).with_name(topic.name)
    });
    topics.collect()
}

pub(super) async fn delete_offsets(call: &Call, request: OffsetDeleteRequest) -> OffsetDeleteResponse {
    let topics = request.topics.iter().map(|topic| TopicPartitions {
        topic: topic.name.to_string(),
        partitions: topic.partitions.iter().map(|partition| partition.partition_index).collect(),
    });
    let delete = DeleteKafkaOffsetsRequest { group: request.group_id.to_string(), topics: topics.collect() };
    let deleted = match call.gateway.delete_kafka_offsets(&call.caller, delete).await {
        Ok(deleted) => deleted,
        Err(error) => return OffsetDeleteResponse::default().with_error_code(code(error.code())),
    };
    let mut codes = (0..).map(|place| match deleted.get_refused(place) {
        Some(ErrorCode::GroupNotEmpty) => ResponseError::GroupSubscribedToTopic.code(),
        refusal => refusal.map_or(0, code),
    });
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(&mut codes).map(|(partition, code)| {
            OffsetDeleteResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(code)
        });
        OffsetDeleteResponseTopic::default().with_name(topic.name).with_partitions(partitions.collect())
    });
    OffsetDeleteResponse::default().with_topics(topics.collect())
}
