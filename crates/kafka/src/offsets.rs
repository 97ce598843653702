//! Places in a partition: finding them by time or by leader epoch, and moving its start.

use std::collections::HashMap;

use anabranch_api::internal::Inspected;
use anabranch_api::v1;
use anabranch_cluster::names;
use anabranch_cluster::security::Operation;
use anabranch_gateway::{OffsetSpec, PartitionRef, TopicRef};
use anabranch_record::LeaderEpoch;
use futures_util::{StreamExt, stream};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::{
    DeleteRecordsRequest, DeleteRecordsResponse, ListOffsetsRequest, ListOffsetsResponse,
    OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse,
};

use crate::apis::{Api, api};
use crate::call::{Call, known_epoch};
use crate::errors::{code, partition_code};
use crate::shape::Shape::{self, Rows, Since, Text};
use crate::shape::{I8, I32, I64};
use crate::topics::AT_ONCE;

const LIST_OFFSETS: &[Shape] =
    &[I32, Since(2, &I8), Rows(&[Text, Rows(&[I32, Since(4, &I32), I64])]), Since(10, &I32)];
const FOR_EPOCH: &[Shape] = &[Since(3, &I32), Rows(&[Text, Rows(&[I32, I32, I32])])];
const DELETE_RECORDS: &[Shape] = &[Rows(&[Text, Rows(&[I32, I64])]), I32];

pub(crate) const APIS: &[Api] = &[
    api!(ListOffsets, ListOffsetsRequest, 1..=10, LIST_OFFSETS, list_offsets),
    api!(OffsetForLeaderEpoch, OffsetForLeaderEpochRequest, 2..=4, FOR_EPOCH, offset_for_leader_epoch),
    api!(DeleteRecords, DeleteRecordsRequest, 0..=2, DELETE_RECORDS, delete_records),
];

// What a negative timestamp asks for.
const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const MAX_TIMESTAMP: i64 = -3;
const EARLIEST_LOCAL: i64 = -4;
const LATEST_TIERED: i64 = -5;

type Question = Result<(PartitionRef, OffsetSpec), ResponseError>;

fn partition_ref(topic: &TopicRef, index: i32, current_leader_epoch: i32) -> PartitionRef {
    PartitionRef { topic: topic.clone(), index, current_leader_epoch: known_epoch(current_leader_epoch) }
}

/// One answer, or error code, for each question.
async fn ask(call: &Call, questions: Vec<Question>) -> impl Iterator<Item = Result<Inspected, i16>> {
    let valid = questions.iter().flatten().cloned().collect();
    let mut answers = call.gateway.list_local_offsets(&call.caller, valid).await.into_iter();
    questions.into_iter().map(move |question| {
        question.map_err(|error| error.code())?;
        answers.next().expect("each valid question has an answer").map_err(|error| partition_code(&error))
    })
}

async fn list_offsets(call: &Call, request: ListOffsetsRequest) -> ListOffsetsResponse {
    let asked =
        || request.topics.iter().flat_map(|topic| topic.partitions.iter().map(move |one| (&topic.name, one)));
    let reads_committed = request.isolation_level == 1;
    let mut times_named: HashMap<_, usize> = HashMap::new();
    asked().for_each(|(name, one)| *times_named.entry((name, one.partition_index)).or_default() += 1);
    let mut questions = Vec::new();
    for topic in &request.topics {
        let name = TopicRef::Name(topic.name.as_str().into());
        for one in &topic.partitions {
            let spec = match (one.timestamp, call.version) {
                _ if times_named[&(&topic.name, one.partition_index)] > 1 => {
                    Err(ResponseError::InvalidRequest)
                }
                (0.., _) => Ok(OffsetSpec::Timestamp(one.timestamp)),
                (MAX_TIMESTAMP, 7..) => Ok(OffsetSpec::MaxTimestamp),
                (LATEST, _) => Ok(OffsetSpec::Latest),
                (EARLIEST, _) | (EARLIEST_LOCAL, 8..) | (LATEST_TIERED, 9..) => Ok(OffsetSpec::Earliest),
                _ => Err(ResponseError::UnsupportedVersion),
            };
            let partition = partition_ref(&name, one.partition_index, one.current_leader_epoch);
            questions.push(spec.map(|spec| (partition, spec)));
        }
    }
    let mut answers = ask(call, questions).await;

    let image = call.image();
    let topics = request.topics.iter().map(|topic| {
        let known = image.topic(topic.name.as_str());
        let partitions = topic.partitions.iter().zip(&mut answers).map(|(one, answer)| {
            let response = ListOffsetsPartitionResponse::default().with_partition_index(one.partition_index);
            let (offset, timestamp, epoch) = match (one.timestamp, answer) {
                // Clients this old do not know the code.
                (_, Err(code)) if code == ResponseError::OffsetNotAvailable.code() && call.version < 5 => {
                    return response.with_error_code(ResponseError::LeaderNotAvailable.code());
                }
                (_, Err(code)) => return response.with_error_code(code),
                (LATEST, Ok(log)) if reads_committed => (log.stable_offset, -1, log.stable_leader_epoch),
                (_, Ok(Inspected { found: Some(record), stable_offset, .. }))
                    if reads_committed && record.offset >= stable_offset =>
                {
                    return response;
                }
                (LATEST, Ok(log)) => (log.high_watermark, -1, Some(log.leader_epoch)),
                (EARLIEST_LOCAL, Ok(Inspected { local_start_offset: Some(offset), .. })) => {
                    (offset, -1, None)
                }
                (LATEST_TIERED, Ok(Inspected { tiered_end_offset: Some(end), .. })) => (end - 1, -1, None),
                (EARLIEST | EARLIEST_LOCAL, Ok(log)) => {
                    (log.log_start_offset, -1, log.start_leader_epoch.or(Some(log.leader_epoch)))
                }
                (_, Ok(Inspected { found: Some(record), .. })) => {
                    (record.offset, record.timestamp_ms, record.leader_epoch)
                }
                _ => return response,
            };
            if let Some(known) = known.filter(|_| one.timestamp == LATEST) {
                call.gateway.note_told_end(&call.caller, known, one.partition_index, offset);
            }
            let epoch = epoch.filter(|_| call.version >= 4).unwrap_or(-1);
            response.with_offset(offset).with_timestamp(timestamp).with_leader_epoch(epoch)
        });
        ListOffsetsTopicResponse::default()
            .with_name(topic.name.clone())
            .with_partitions(partitions.collect())
    });
    ListOffsetsResponse::default().with_topics(topics.collect())
}

async fn offset_for_leader_epoch(
    call: &Call,
    request: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let questions = request.topics.iter().flat_map(|topic| {
        let name = TopicRef::Name(topic.topic.as_str().into());
        topic.partitions.iter().map(move |one| {
            let partition = partition_ref(&name, one.partition, one.current_leader_epoch);
            Ok((partition, OffsetSpec::EndOfEpoch(LeaderEpoch(one.leader_epoch))))
        })
    });
    let mut answers = ask(call, questions.collect()).await;

    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(&mut answers).map(|(one, answer)| {
            let response = EpochEndOffset::default().with_partition(one.partition);
            match answer.map(|log| log.epoch_end) {
                Ok(Some(end)) => response.with_leader_epoch(end.epoch).with_end_offset(end.end_offset),
                Ok(None) => response,
                Err(code) => response.with_error_code(code),
            }
        });
        OffsetForLeaderTopicResult::default()
            .with_topic(topic.topic.clone())
            .with_partitions(partitions.collect())
    });
    OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
}

async fn delete_records(call: &Call, request: DeleteRecordsRequest) -> DeleteRecordsResponse {
    let mut response = DeleteRecordsResponse::default();
    for topic in request.topics {
        let name = topic.name.as_str();
        let partitions = stream::iter(topic.partitions).map(|one| async move {
            let result = DeleteRecordsPartitionResult::default().with_partition_index(one.partition_index);
            match delete_before(call, name, one.partition_index, one.offset).await {
                Ok(start) => result.with_low_watermark(start),
                Err(code) => result.with_low_watermark(-1).with_error_code(code),
            }
        });
        let partitions = partitions.buffered(AT_ONCE).collect().await;
        response
            .topics
            .push(DeleteRecordsTopicResult::default().with_name(topic.name).with_partitions(partitions));
    }
    response
}

async fn delete_before(call: &Call, topic: &str, partition: i32, offset: i64) -> Result<i64, i16> {
    call.check_leader(Operation::Delete, topic, partition).map_err(|error| error.code())?;
    if names::is_internal_topic(topic) {
        return Err(ResponseError::InvalidTopicException.code());
    }
    // It is out of range like one past the end, which is reported only if the topic's policy allows deleting.
    let offset = if offset < LATEST { i64::MAX } else { offset };
    let request =
        v1::DeleteRecordsRequest { topic: topic.to_owned(), partition, before_offset: Some(offset) };
    let deleted = call.gateway.delete_records(&call.caller, request).await;
    deleted.map(|deleted| deleted.log_start_offset).map_err(|error| code(&error))
}
