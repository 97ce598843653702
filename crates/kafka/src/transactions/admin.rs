//! What `kafka-transactions.sh` asks.

use std::collections::HashSet;

use anabranch_api::ErrorCode;
use anabranch_api::v1::{self, Transaction, TransactionState as State};
use anabranch_cluster::pattern::Pattern;
use anabranch_cluster::security::Operation;
use anabranch_server::now_ms;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_producers_response::{
    PartitionResponse, ProducerState, TopicResponse,
};
use kafka_protocol::messages::describe_transactions_response::{TopicData, TransactionState as Described};
use kafka_protocol::messages::list_transactions_response::TransactionState as Listed;
use kafka_protocol::messages::write_txn_markers_request::WritableTxnMarker;
use kafka_protocol::messages::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use kafka_protocol::messages::{
    DescribeProducersRequest, DescribeProducersResponse, DescribeTransactionsRequest,
    DescribeTransactionsResponse, ListTransactionsRequest, ListTransactionsResponse, TopicName,
    TransactionalId, WriteTxnMarkersRequest, WriteTxnMarkersResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::code;
use crate::call::Call;
use crate::errors::{Refusal, leader_code};

/// Kafka's last two never last long enough to be seen.
const STATE_NAMES: [&str; 8] = [
    "Empty",
    "Ongoing",
    "PrepareCommit",
    "PrepareAbort",
    "CompleteCommit",
    "CompleteAbort",
    "PrepareEpochFence",
    "Dead",
];

fn state_name(state: State) -> &'static str {
    (state as usize).checked_sub(1).map_or("Unknown", |place| STATE_NAMES[place])
}

/// Clients ask every broker and add up the answers, so each lists only the ids that it stands in for.
pub(super) async fn list_transactions(
    call: &Call,
    request: ListTransactionsRequest,
) -> ListTransactionsResponse {
    let response = ListTransactionsResponse::default();
    let pattern = request.transactional_id_pattern.filter(|pattern| !pattern.is_empty());
    let Ok(pattern) = pattern.as_deref().map(Pattern::for_ids).transpose() else {
        return response.with_error_code(ResponseError::InvalidRegularExpression.code());
    };
    let transactions = match call.gateway.list_transactions(&call.caller, Some(&call.network)).await {
        Ok(transactions) => transactions,
        Err(error) if error.is_retriable() => {
            return response.with_error_code(ResponseError::CoordinatorLoadInProgress.code());
        }
        Err(error) => return response.with_error_code(code(&error, true)),
    };
    let states: HashSet<_> = request.state_filters.iter().map(StrBytes::as_str).collect();
    let producers: HashSet<_> = request.producer_id_filters.iter().map(|id| id.0).collect();
    let listed = |transaction: Transaction| {
        let state = state_name(transaction.state());
        let age_ms = now_ms() - transaction.start_time_ms.unwrap_or(-1);
        let producer = transaction.producer?;
        let passes = (states.is_empty() || states.contains(state))
            && (producers.is_empty() || producers.contains(&producer.producer_id))
            && (request.duration_filter < 0 || age_ms > request.duration_filter)
            && pattern.as_ref().is_none_or(|pattern| pattern.matches(&producer.transactional_id));
        let listed =
            Listed::default().with_transactional_id(TransactionalId(producer.transactional_id.into()));
        passes.then(|| {
            listed.with_producer_id(producer.producer_id.into()).with_transaction_state(state.into())
        })
    };
    let unknown = request.state_filters.iter().filter(|name| !STATE_NAMES.contains(&name.as_str()));
    response
        .with_transaction_states(transactions.into_iter().filter_map(listed).collect())
        .with_unknown_state_filters(unknown.cloned().collect())
}

/// An id that is named twice is answered once, so that a small request cannot ask for many copies of a large answer.
pub(super) async fn describe_transactions(
    call: &Call,
    request: DescribeTransactionsRequest,
) -> DescribeTransactionsResponse {
    let mut seen = HashSet::new();
    let mut states = Vec::new();
    for id in request.transactional_ids {
        if !seen.insert(id.clone()) {
            continue;
        }
        let described = match call.gateway.describe_transaction(&call.caller, &id).await {
            Ok(transaction) => describe(transaction),
            Err(error) if error.code() == ErrorCode::UnknownTransactionalId => {
                Described::default().with_error_code(ResponseError::TransactionalIdNotFound.code())
            }
            Err(error) => Described::default().with_error_code(code(&error, true)),
        };
        states.push(described.with_transactional_id(id));
    }
    DescribeTransactionsResponse::default().with_transaction_states(states)
}

fn describe(transaction: Transaction) -> Described {
    let state = state_name(transaction.state());
    let producer = transaction.producer.unwrap_or_default();
    let topics = transaction.partitions.into_iter().map(|held| {
        TopicData::default().with_topic(TopicName(held.topic.into())).with_partitions(held.partitions)
    });
    Described::default()
        .with_transaction_state(state.into())
        .with_transaction_timeout_ms(transaction.timeout_ms)
        .with_transaction_start_time_ms(transaction.start_time_ms.unwrap_or(-1))
        .with_producer_id(producer.producer_id.into())
        .with_producer_epoch(producer.producer_epoch as i16)
        .with_topics(topics.collect())
}

/// A partition that is named twice is answered once.
pub(super) async fn describe_producers(
    call: &Call,
    request: DescribeProducersRequest,
) -> DescribeProducersResponse {
    let mut seen = HashSet::new();
    let mut response = DescribeProducersResponse::default();
    for topic in request.topics {
        let mut partitions = Vec::new();
        for index in topic.partition_indexes {
            if seen.insert((topic.name.clone(), index)) {
                let producers = producers_of(call, &topic.name, index).await;
                let (error_code, error_message) = Refusal::of(&producers);
                let answer =
                    PartitionResponse::default().with_partition_index(index).with_error_code(error_code);
                partitions.push(
                    answer
                        .with_error_message(error_message)
                        .with_active_producers(producers.unwrap_or_default()),
                );
            }
        }
        response.topics.push(TopicResponse::default().with_name(topic.name).with_partitions(partitions));
    }
    response
}

async fn producers_of(call: &Call, topic: &str, index: i32) -> Result<Vec<ProducerState>, Refusal> {
    call.check_leader(Operation::Read, topic, index)?;
    let state = |one: v1::ProducerState| {
        ProducerState::default()
            .with_producer_id(one.producer_id.into())
            .with_producer_epoch(one.producer_epoch)
            .with_last_sequence(one.last_sequence.unwrap_or(-1))
            .with_last_timestamp(one.last_write_ms.unwrap_or(-1))
            .with_coordinator_epoch(one.coordinator_epoch.unwrap_or(-1))
            .with_current_txn_start_offset(one.transaction_start_offset.unwrap_or(-1))
    };
    Ok(call.gateway.list_producers(&call.caller, topic, index).await?.into_iter().map(state).collect())
}

/// Only for aborting a transaction that hangs. Coordinators do not send their markers this way.
pub(super) async fn write_markers(call: &Call, request: WriteTxnMarkersRequest) -> WriteTxnMarkersResponse {
    let mut response = WriteTxnMarkersResponse::default();
    for marker in &request.markers {
        let mut result = WritableTxnMarkerResult::default().with_producer_id(marker.producer_id);
        for topic in &marker.topics {
            let mut answer = WritableTxnMarkerTopicResult::default().with_name(topic.name.clone());
            for &index in &topic.partition_indexes {
                let code = abort(call, marker, &topic.name, index).await.err().unwrap_or(0);
                answer.partitions.push(
                    WritableTxnMarkerPartitionResult::default()
                        .with_partition_index(index)
                        .with_error_code(code),
                );
            }
            result.topics.push(answer);
        }
        response.markers.push(result);
    }
    response
}

async fn abort(call: &Call, marker: &WritableTxnMarker, topic: &str, index: i32) -> Result<(), i16> {
    call.check_cluster(Operation::Alter).map_err(|refusal| refusal.code)?;
    if marker.transaction_result {
        return Err(ResponseError::InvalidRequest.code());
    }
    let meant = (marker.producer_id.0, i32::from(marker.producer_epoch));
    let is_meant = |one: &v1::ProducerState| (one.producer_id, one.producer_epoch) == meant;
    call.gateway
        .abort_hanging_transaction(&call.caller, (topic, index), is_meant)
        .await
        .map_err(|error| leader_code(&error))
}
