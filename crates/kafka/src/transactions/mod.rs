//! Transactions, in Kafka's older flow and in KIP-890's. A request's version says which. Any broker forwards them.

mod admin;
mod producer;

use anabranch_api::v1::TransactionalProducer;
use anabranch_api::{Error, ErrorCode};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, DescribeProducersRequest, DescribeTransactionsRequest,
    EndTxnRequest, InitProducerIdRequest, ListTransactionsRequest, ProducerId, TransactionalId,
    TxnOffsetCommitRequest, WriteTxnMarkersRequest,
};

use self::admin::{describe_producers, describe_transactions, list_transactions, write_markers};
use self::producer::{add_offsets, add_partitions, commit_offsets, end_transaction, init_producer_id};
use crate::apis::{Api, api};
use crate::groups;
use crate::shape::Shape::{self, FewRows, List, Rows, Since, Text};
use crate::shape::{BOOL, I16, I32, I64};

const PARTITIONS: Shape = Rows(&[Text, List(&I32)]);
const INIT: &[Shape] = &[Text, I32, Since(3, &I64), Since(3, &I16)];
const OFFSETS: Shape = Rows(&[Text, Rows(&[I32, I64, Since(2, &I32), Text])]);
const COMMIT: &[Shape] = &[Text, Text, I64, I16, Since(3, &I32), Since(3, &Text), Since(3, &Text), OFFSETS];
const LIST: &[Shape] = &[List(&Text), List(&I64), Since(1, &I64), Since(2, &Text)];

/// AddPartitionsToTxn's later versions are for Kafka's brokers among themselves.
pub(crate) const APIS: &[Api] = &[
    api!(InitProducerId, InitProducerIdRequest, 0..=5, INIT, init_producer_id),
    api!(AddPartitionsToTxn, AddPartitionsToTxnRequest, 0..=3, &[Text, I64, I16, PARTITIONS], add_partitions),
    api!(AddOffsetsToTxn, AddOffsetsToTxnRequest, 0..=4, &[Text, I64, I16, Text], add_offsets),
    api!(TxnOffsetCommit, TxnOffsetCommitRequest, 0..=5, COMMIT, commit_offsets),
    api!(EndTxn, EndTxnRequest, 0..=5, &[Text, I64, I16, BOOL], end_transaction),
    api!(
        WriteTxnMarkers,
        WriteTxnMarkersRequest,
        1..=1,
        &[FewRows(&[I64, I16, BOOL, PARTITIONS, I32])],
        write_markers
    ),
    api!(DescribeProducers, DescribeProducersRequest, 0..=0, &[PARTITIONS], describe_producers),
    api!(DescribeTransactions, DescribeTransactionsRequest, 0..=0, &[List(&Text)], describe_transactions),
    api!(ListTransactions, ListTransactionsRequest, 0..=2, LIST, list_transactions),
];

fn producer_of(id: &TransactionalId, producer_id: ProducerId, epoch: i16) -> TransactionalProducer {
    TransactionalProducer {
        transactional_id: id.to_string(),
        producer_id: producer_id.0,
        producer_epoch: epoch.into(),
    }
}

/// Kafka's code for an error from a coordinator. Each API has had PRODUCER_FENCED since a version of its own.
fn code(error: &Error, knows_fenced: bool) -> i16 {
    use ResponseError as Kafka;
    let kafka = match error.code() {
        ErrorCode::ProducerFenced | ErrorCode::TransactionAborted if knows_fenced => Kafka::ProducerFenced,
        ErrorCode::ProducerFenced | ErrorCode::TransactionAborted => Kafka::InvalidProducerEpoch,
        ErrorCode::UnknownTransactionalId => Kafka::InvalidProducerIdMapping,
        ErrorCode::InvalidTransactionTimeout => Kafka::InvalidTransactionTimeout,
        ErrorCode::NotInTransaction | ErrorCode::InvalidTransactionState => Kafka::InvalidTxnState,
        ErrorCode::TransactionEnding => Kafka::ConcurrentTransactions,
        ErrorCode::Unauthenticated => Kafka::TransactionalIdAuthorizationFailed,
        other => return groups::code(other),
    };
    kafka.code()
}
