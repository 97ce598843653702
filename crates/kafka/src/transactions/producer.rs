//! What a producer asks, from its id to the end of a transaction.

use anabranch_api::internal::hold_offsets_request::Commit;
use anabranch_api::internal::{CommitKafkaOffsetsRequest, EndRequest, Ending, ProducerIdentity};
use anabranch_api::{Error, ErrorCode};
use anabranch_cluster::PartitionId;
use anabranch_cluster::security::{Operation, Resource};
use anabranch_gateway::produce::TransactionFlow;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddOffsetsToTxnResponse, AddPartitionsToTxnRequest, AddPartitionsToTxnResponse,
    EndTxnRequest, EndTxnResponse, InitProducerIdRequest, InitProducerIdResponse, TxnOffsetCommitRequest,
    TxnOffsetCommitResponse,
};

use super::{code, producer_of};
use crate::call::Call;
use crate::errors::leader_code;
use crate::groups;

/// EndTxn and TxnOffsetCommit follow KIP-890 from here on.
const FIRST_VERSION_OF_NEW_FLOW: i16 = 5;

pub(super) async fn init_producer_id(call: &Call, request: InitProducerIdRequest) -> InitProducerIdResponse {
    let gateway = &call.gateway;
    let id = request.producer_id.0;
    let epoch = request.producer_epoch.into();
    let given = match &request.transactional_id {
        _ if (id == -1) != (epoch == -1) => Err(ResponseError::InvalidRequest.code()),
        Some(name) => {
            let current = (id != -1).then_some(ProducerIdentity { id, epoch });
            let given =
                gateway.init_transactions(&call.caller, name, request.transaction_timeout_ms, current).await;
            given.map_err(|error| code(&error, call.version >= 4))
        }
        None => match gateway.init_producer(&call.caller).await {
            Ok(id) => Ok(ProducerIdentity { id: id.0, epoch: 0 }),
            Err(error) if error.is_retriable() => Err(ResponseError::CoordinatorLoadInProgress.code()),
            Err(error) => Err(leader_code(&error)),
        },
    };
    let response = InitProducerIdResponse::default();
    match given {
        Ok(given) => response.with_producer_id(given.id.into()).with_producer_epoch(given.epoch as i16),
        Err(code) => response.with_producer_epoch(-1).with_error_code(code),
    }
}

/// All of the partitions are added, or none.
pub(super) async fn add_partitions(
    call: &Call,
    request: AddPartitionsToTxnRequest,
) -> AddPartitionsToTxnResponse {
    let image = call.image();
    let id = &request.v3_and_below_transactional_id;
    let allowed = call.gateway.authorize(&call.caller, Operation::Write, Resource::TransactionalId(id));
    let find = |name: &str, index| {
        let topic = call.topic_named(&image, name, Operation::Write)?;
        match topic.check_partition(index) {
            Err(_) if image.refuse_write_to_lane(&call.caller, topic, index).is_err() => {
                Err(ResponseError::InvalidTopicException)
            }
            Err(_) => Err(ResponseError::UnknownTopicOrPartition),
            Ok(()) if topic.internal || topic.view.is_some() => Err(ResponseError::InvalidTopicException),
            Ok(()) => Ok(PartitionId { topic: topic.id, index }),
        }
    };
    let asked = request.v3_and_below_topics.iter();
    let found: Vec<_> =
        asked.flat_map(|topic| topic.partitions.iter().map(|index| find(&topic.name, *index))).collect();
    let shared_code = match (&allowed, found.iter().copied().collect::<Result<Vec<_>, _>>()) {
        (Err(error), _) => code(error, false),
        (_, Err(_)) => ResponseError::OperationNotAttempted.code(),
        (_, Ok(partitions)) => {
            let producer =
                producer_of(id, request.v3_and_below_producer_id, request.v3_and_below_producer_epoch);
            let added = call
                .gateway
                .add_to_transaction(&call.caller, &producer, &partitions, None, TransactionFlow::AddPartition)
                .await;
            added.map_or_else(|error| code(&error, call.version >= 2), |_| 0)
        }
    };
    let mut codes = found
        .iter()
        .map(|one| one.err().filter(|_| allowed.is_ok()).map_or(shared_code, |error| error.code()));
    let topics = request.v3_and_below_topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(&mut codes).map(|(index, code)| {
            AddPartitionsToTxnPartitionResult::default()
                .with_partition_index(*index)
                .with_partition_error_code(code)
        });
        let result = AddPartitionsToTxnTopicResult::default().with_name(topic.name.clone());
        result.with_results_by_partition(partitions.collect())
    });
    AddPartitionsToTxnResponse::default().with_results_by_topic_v3_and_below(topics.collect())
}

pub(super) async fn add_offsets(call: &Call, request: AddOffsetsToTxnRequest) -> AddOffsetsToTxnResponse {
    let producer = producer_of(&request.transactional_id, request.producer_id, request.producer_epoch);
    let added = call
        .gateway
        .add_to_transaction(
            &call.caller,
            &producer,
            &[],
            Some(&request.group_id),
            TransactionFlow::AddPartition,
        )
        .await;
    AddOffsetsToTxnResponse::default()
        .with_error_code(added.map_or_else(|error| code(&error, call.version >= 2), |_| 0))
}

pub(super) async fn commit_offsets(call: &Call, request: TxnOffsetCommitRequest) -> TxnOffsetCommitResponse {
    let offsets = request.topics.iter().flat_map(|topic| {
        topic.partitions.iter().map(|one| {
            let place = (one.committed_offset, one.committed_leader_epoch);
            groups::committed(&topic.name, one.partition_index, place, &one.committed_metadata)
        })
    });
    let commit = Commit::Kafka(CommitKafkaOffsetsRequest {
        group: request.group_id.to_string(),
        member: Some(groups::identity(&request.member_id, &request.group_instance_id)),
        generation: request.generation_id_or_member_epoch,
        offsets: offsets.collect(),
        knows_epochs: true,
    });
    let producer = producer_of(&request.transactional_id, request.producer_id, request.producer_epoch);
    let flow = if call.version >= FIRST_VERSION_OF_NEW_FLOW {
        TransactionFlow::AddPartition
    } else {
        TransactionFlow::VerifyOnly
    };
    // With nothing to commit, the group must not join the transaction, which would then count as begun.
    let has_no_offset = request.topics.iter().all(|topic| {
        topic
            .partitions
            .iter()
            .all(|one| groups::partition_refusal(call, &topic.name, one.partition_index).is_some())
    });
    let outcome = if has_no_offset {
        (call.gateway.authorize(
            &call.caller,
            Operation::Write,
            Resource::TransactionalId(&request.transactional_id),
        ))
        .and_then(|()| {
            call.gateway.authorize(&call.caller, Operation::Read, Resource::Group(&request.group_id))
        })
        .and(Err(Error::new(ErrorCode::UnknownPartition, "no partition of the request can take an offset")))
    } else {
        call.gateway.commit_transactional_offsets(&call.caller, &producer, commit, flow).await
    };
    let mut codes = (0..).map(|place| match &outcome {
        Ok(held) => held.get_refused(place).map_or(0, groups::code),
        Err(error) => commit_code(error, call.version),
    });
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(&mut codes).map(|(one, code)| {
            let code =
                groups::earlier_refusal(call, &outcome, &topic.name, one.partition_index).unwrap_or(code);
            TxnOffsetCommitResponsePartition::default()
                .with_partition_index(one.partition_index)
                .with_error_code(code)
        });
        TxnOffsetCommitResponseTopic::default().with_partitions(partitions.collect()).with_name(topic.name)
    });
    TxnOffsetCommitResponse::default().with_topics(topics.collect())
}

fn commit_code(error: &Error, version: i16) -> i16 {
    match error.code() {
        ErrorCode::NotInTransaction if version >= 4 => ResponseError::TransactionAbortable.code(),
        // Clients do not expect CONCURRENT_TRANSACTIONS from a group's coordinator.
        ErrorCode::TransactionEnding => ResponseError::CoordinatorLoadInProgress.code(),
        _ => code(error, false),
    }
}

pub(super) async fn end_transaction(call: &Call, request: EndTxnRequest) -> EndTxnResponse {
    let is_new_flow = call.version >= FIRST_VERSION_OF_NEW_FLOW;
    let end = EndRequest {
        transactional_id: request.transactional_id.to_string(),
        producer: Some(ProducerIdentity { id: request.producer_id.0, epoch: request.producer_epoch.into() }),
        commit: request.committed,
        ending: if is_new_flow { Ending::NewEpoch } else { Ending::SameEpoch }.into(),
        ..EndRequest::default()
    };
    let response = EndTxnResponse::default();
    match call.gateway.end_transaction(&call.caller, end).await {
        Ok(next) if is_new_flow => {
            response.with_producer_id(next.id.into()).with_producer_epoch(next.epoch as i16)
        }
        Ok(_) => response,
        Err(error) if is_new_flow && error.code() == ErrorCode::TransactionAborted => {
            response.with_error_code(ResponseError::InvalidTxnState.code())
        }
        Err(error) => response.with_error_code(code(&error, call.version >= 2)),
    }
}
