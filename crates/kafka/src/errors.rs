//! Our errors as Kafka's codes, and the faults that end a connection.

use std::io;

use anabranch_api::{Error, ErrorCode};
use anabranch_gateway::{PartitionError, Rejection};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::StrBytes;

use crate::call::{message, text};

/// Why a connection is closed. Kafka's protocol has no answer to a request that cannot be read.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("it sent an HTTP/1 request, and this port serves gRPC and Kafka's protocol; see --http-listen")]
    Http,
    #[error(
        "it began HTTP/2 after Kafka's protocol, which only a client that has logged in with SASL may do"
    )]
    Http2,
    #[error("it began a TLS handshake, and this port is plaintext")]
    Tls,
    #[error("it announced a request of {size} bytes, and a request has from {min} to {max}")]
    Size { size: i32, min: usize, max: usize },
    #[error("it ended {missing} bytes before the end of a request")]
    Truncated { missing: usize },
    #[error("it asked for API {key}{}, which is not served", name.map(|name| format!(" ({name:?})")).unwrap_or_default())]
    UnknownApi { key: i16, name: Option<ApiKey> },
    #[error("it asked for version {version} of {api:?}, and {min} to {max} are served")]
    UnknownVersion { api: ApiKey, version: i16, min: i16, max: i16 },
    #[error("its {what} is malformed: {cause}")]
    Malformed { what: String, cause: String },
    #[error("a write with acks=0 failed, and closing is the only way to say so: {0}")]
    Unacknowledged(String),
    #[error("it asked for {0:?} before it had authenticated; this port needs SASL")]
    Unauthenticated(ApiKey),
    #[error("{0}")]
    Refused(String),
    /// The authenticator has logged it.
    #[error("its login was refused")]
    LoginRefused,
    #[error("it has not read its responses for ten minutes")]
    Stalled,
    #[error("cannot answer it: {0}")]
    Internal(String),
    #[error("{0}")]
    Io(#[from] io::Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Internal(error.to_string())
    }
}

/// A failure of one item in a request.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub(crate) code: i16,
    pub(crate) message: Option<StrBytes>,
}

impl Refusal {
    pub(crate) fn new(error: ResponseError, message: &str) -> Self {
        Self { code: error.code(), message: Some(text(message)) }
    }

    /// The code and message of an outcome.
    pub(crate) fn of<T>(outcome: &Result<T, Self>) -> (i16, Option<StrBytes>) {
        outcome.as_ref().map_or_else(|refusal| (refusal.code, refusal.message.clone()), |_| (0, None))
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { code: code(&error), message: message(&error) }
    }
}

impl From<ResponseError> for Refusal {
    fn from(error: ResponseError) -> Self {
        Self { code: error.code(), message: None }
    }
}

/// The code for an error about topics and partitions.
pub(crate) fn code(error: &Error) -> i16 {
    use ResponseError as Kafka;
    let kafka = match error.code() {
        ErrorCode::InvalidRequest | ErrorCode::Unsupported | ErrorCode::InvalidGroup => Kafka::InvalidRequest,
        ErrorCode::NotAllowed | ErrorCode::ChangeRefused => Kafka::PolicyViolation,
        ErrorCode::TopicNotAuthorized => Kafka::TopicAuthorizationFailed,
        ErrorCode::GroupNotAuthorized => Kafka::GroupAuthorizationFailed,
        ErrorCode::ClusterNotAuthorized | ErrorCode::Unauthenticated => Kafka::ClusterAuthorizationFailed,
        ErrorCode::TransactionalIdNotAuthorized => Kafka::TransactionalIdAuthorizationFailed,
        ErrorCode::UnknownUser => Kafka::ResourceNotFound,
        ErrorCode::NoMoveInProgress => Kafka::NoReassignmentInProgress,
        ErrorCode::ElectionNotNeeded => Kafka::ElectionNotNeeded,
        ErrorCode::NoCandidate => Kafka::EligibleLeadersNotAvailable,
        ErrorCode::InvalidTopic => Kafka::InvalidTopicException,
        ErrorCode::UnknownTopic | ErrorCode::UnknownPartition => Kafka::UnknownTopicOrPartition,
        ErrorCode::TopicExists => Kafka::TopicAlreadyExists,
        ErrorCode::InvalidPartitions => Kafka::InvalidPartitions,
        ErrorCode::InvalidReplicationFactor | ErrorCode::NotEnoughBrokers => Kafka::InvalidReplicationFactor,
        ErrorCode::InvalidPlacement => Kafka::InvalidReplicaAssignment,
        ErrorCode::InvalidConfig => Kafka::InvalidConfig,
        ErrorCode::NotLeader => Kafka::NotLeaderOrFollower,
        ErrorCode::LeaderNotAvailable => Kafka::LeaderNotAvailable,
        ErrorCode::OffsetOutOfRange => Kafka::OffsetOutOfRange,
        ErrorCode::CorruptBatch => Kafka::CorruptMessage,
        ErrorCode::RecordTooLarge => Kafka::MessageTooLarge,
        ErrorCode::InvalidRecord => Kafka::InvalidRecord,
        ErrorCode::InvalidTimestamp => Kafka::InvalidTimestamp,
        ErrorCode::OutOfOrderSequence => Kafka::OutOfOrderSequenceNumber,
        ErrorCode::ProducerFenced | ErrorCode::TransactionAborted => Kafka::InvalidProducerEpoch,
        ErrorCode::UnknownTransactionalId => Kafka::InvalidProducerIdMapping,
        ErrorCode::NotInTransaction | ErrorCode::InvalidTransactionState => Kafka::InvalidTxnState,
        ErrorCode::DiskFull | ErrorCode::StorageFailed => Kafka::KafkaStorageError,
        ErrorCode::NotEnoughReplicas => Kafka::NotEnoughReplicas,
        ErrorCode::OffsetNotAvailable => Kafka::OffsetNotAvailable,
        ErrorCode::InvalidRecordState => Kafka::InvalidRecordState,
        _ if error.is_retriable() => Kafka::RequestTimedOut,
        _ => Kafka::UnknownServerError,
    };
    kafka.code()
}

/// The code for an error from a partition's leader. A broker that is stopping sends its clients elsewhere.
pub(crate) fn leader_code(error: &Error) -> i16 {
    match error.code() {
        ErrorCode::Unavailable => ResponseError::NotLeaderOrFollower.code(),
        _ => code(error),
    }
}

pub(crate) fn rejection(rejection: Rejection) -> ResponseError {
    match rejection {
        Rejection::TopicAuthorizationFailed => ResponseError::TopicAuthorizationFailed,
        Rejection::UnknownTopicId => ResponseError::UnknownTopicId,
        Rejection::UnknownTopicOrPartition => ResponseError::UnknownTopicOrPartition,
        Rejection::NotLeaderOrFollower => ResponseError::NotLeaderOrFollower,
        Rejection::FencedLeaderEpoch => ResponseError::FencedLeaderEpoch,
        Rejection::UnknownLeaderEpoch => ResponseError::UnknownLeaderEpoch,
    }
}

pub(crate) fn partition_code(error: &PartitionError) -> i16 {
    match error {
        PartitionError::Rejected(cause) => rejection(*cause).code(),
        PartitionError::Failed(error) => leader_code(error),
    }
}
