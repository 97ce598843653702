//! The one error type of the API, and the only place where it maps to and from gRPC.

use std::fmt;
use std::sync::Arc;

use tonic::metadata::MetadataValue;
use tonic::{Code, Status};

use crate::{ErrorCode, v1};

const CODE_TRAILER: &str = "anabranch-error";
const RETRIABLE_TRAILER: &str = "anabranch-retriable";
const CODE_PREFIX: &str = "ERROR_CODE_";

/// Messages quote what callers sent, and travel in HTTP/2 trailers, which peers cap at 8 KiB.
const MAX_MESSAGE_BYTES: usize = 2048;

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, with a stable code, a message that names the cause, and whether a retry can help.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    code: ErrorCode,
    retriable: bool,
    message: Arc<str>,
}

impl Error {
    /// An error with the retry class of its code.
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        let mut message = message.into();
        if message.len() > MAX_MESSAGE_BYTES {
            message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
            message.push_str("...");
        }
        Self { code, retriable: code.is_retriable(), message: message.into() }
    }

    /// What went wrong, for programs.
    pub fn code(&self) -> ErrorCode {
        self.code
    }

    /// What went wrong, for people.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// Whether the same request may succeed later.
    pub fn is_retriable(&self) -> bool {
        self.retriable
    }

    /// The same error, with `context` and a colon before its message.
    #[must_use]
    pub fn context(self, context: impl fmt::Display) -> Self {
        Self { retriable: self.retriable, ..Self::new(self.code, format!("{context}: {}", self.message)) }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl ErrorCode {
    /// Whether a request that failed with this code may succeed later.
    pub fn is_retriable(self) -> bool {
        matches!(
            self,
            Self::Unavailable
                | Self::TimedOut
                | Self::NotEnoughBrokers
                | Self::NotLeader
                | Self::LeaderNotAvailable
                | Self::EarlierBatchFailed
                | Self::DiskFull
                | Self::NotEnoughReplicas
                | Self::OffsetNotAvailable
                | Self::CoordinatorNotAvailable
                | Self::CoordinatorLoading
                | Self::NotMetadataLeader
                | Self::TransactionEnding
                | Self::OffsetsPending
                | Self::TokenExpired
                | Self::UnexpectedOffset
        )
    }

    /// The code's name as trailers give it, such as `UNKNOWN_TOPIC`.
    pub fn name(self) -> &'static str {
        self.as_str_name().trim_start_matches(CODE_PREFIX)
    }

    fn status_code(self) -> Code {
        match self {
            Self::Unspecified => Code::Unknown,
            Self::Internal => Code::Internal,
            Self::InvalidRequest
            | Self::InvalidTopic
            | Self::InvalidPartitions
            | Self::InvalidReplicationFactor
            | Self::InvalidPlacement
            | Self::InvalidConfig
            | Self::CorruptBatch
            | Self::RecordTooLarge
            | Self::InvalidRecord
            | Self::InvalidTimestamp
            | Self::InvalidGroup
            | Self::InvalidSessionTimeout
            | Self::InvalidPattern
            | Self::OffsetMetadataTooLarge
            | Self::UnsupportedAssignor => Code::InvalidArgument,
            Self::Unsupported => Code::Unimplemented,
            Self::Unavailable
            | Self::NotEnoughBrokers
            | Self::NotLeader
            | Self::LeaderNotAvailable
            | Self::NotEnoughReplicas
            | Self::OffsetNotAvailable
            | Self::CoordinatorNotAvailable
            | Self::CoordinatorLoading
            | Self::NotMetadataLeader => Code::Unavailable,
            Self::TimedOut => Code::DeadlineExceeded,
            Self::NotAllowed
            | Self::TopicNotAuthorized
            | Self::GroupNotAuthorized
            | Self::ClusterNotAuthorized
            | Self::TransactionalIdNotAuthorized => Code::PermissionDenied,
            Self::Unauthenticated | Self::TokenExpired | Self::TlsFailed => Code::Unauthenticated,
            Self::UnknownUser | Self::UnknownMirror | Self::UnknownSchema => Code::NotFound,
            Self::UserExists | Self::MirrorExists => Code::AlreadyExists,
            Self::MirrorSourceFailed => Code::FailedPrecondition,
            Self::Closed => Code::Cancelled,
            Self::HandlerFailed | Self::UnexpectedOffset | Self::InvalidRecordState => Code::Aborted,
            Self::UnknownTopic | Self::UnknownPartition | Self::UnknownGroup | Self::UnknownNode => {
                Code::NotFound
            }
            Self::TopicExists => Code::AlreadyExists,
            Self::OffsetOutOfRange => Code::OutOfRange,
            Self::OutOfOrderSequence
            | Self::GroupNotEmpty
            | Self::PartitionNotOwned
            | Self::NoCommittedOffset
            | Self::InconsistentGroupProtocol
            | Self::InstanceInUse
            | Self::ChangeRefused
            | Self::NoMoveInProgress
            | Self::ElectionNotNeeded
            | Self::NoCandidate
            | Self::NodeRefused => Code::FailedPrecondition,
            Self::ProducerFenced
            | Self::EarlierBatchFailed
            | Self::MemberFenced
            | Self::InstanceFenced
            | Self::RebalanceInProgress
            | Self::StaleGeneration
            | Self::StaleMemberEpoch
            | Self::NodeFenced
            | Self::WriterFenced => Code::Aborted,
            Self::DiskFull | Self::GroupFull => Code::ResourceExhausted,
            Self::StorageFailed => Code::DataLoss,
            Self::UnknownTransactionalId => Code::NotFound,
            Self::InvalidTransactionTimeout => Code::InvalidArgument,
            Self::TransactionAborted => Code::Aborted,
            Self::NotInTransaction | Self::InvalidTransactionState => Code::FailedPrecondition,
            Self::TransactionEnding | Self::OffsetsPending => Code::Unavailable,
        }
    }
}

impl From<Error> for v1::Error {
    fn from(error: Error) -> Self {
        Self { code: error.code.into(), message: error.message.to_string(), retriable: error.retriable }
    }
}

impl From<v1::Error> for Error {
    fn from(error: v1::Error) -> Self {
        Self { retriable: error.retriable, ..Self::new(error.code(), error.message) }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let mut status = Status::new(error.code.status_code(), &*error.message);
        let trailers = status.metadata_mut();
        trailers.insert(CODE_TRAILER, MetadataValue::from_static(error.code.name()));
        let retriable = if error.retriable { "true" } else { "false" };
        trailers.insert(RETRIABLE_TRAILER, MetadataValue::from_static(retriable));
        status
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let trailer = |name| status.metadata().get(name).and_then(|value| value.to_str().ok());
        if let Some(name) = trailer(CODE_TRAILER) {
            let code = ErrorCode::from_str_name(&format!("{CODE_PREFIX}{name}")).unwrap_or_default();
            let retriable = trailer(RETRIABLE_TRAILER) == Some("true");
            return Self { retriable, ..Self::new(code, status.message()) };
        }
        // No server of ours wrote this status: it tells of the connection, or of the gRPC library.
        let mut cause = std::error::Error::source(&status);
        while let Some(deeper) = cause.and_then(std::error::Error::source) {
            cause = Some(deeper);
        }
        if let Some(ours) = cause.and_then(|cause| cause.downcast_ref::<Self>()) {
            return ours.clone();
        }
        let code = match status.code() {
            Code::DeadlineExceeded => ErrorCode::TimedOut,
            Code::Unimplemented => ErrorCode::Unsupported,
            Code::InvalidArgument | Code::OutOfRange => ErrorCode::InvalidRequest,
            Code::PermissionDenied => ErrorCode::NotAllowed,
            Code::Unauthenticated => ErrorCode::Unauthenticated,
            _ => ErrorCode::Unavailable,
        };
        let message = cause.map_or_else(|| status.message().to_owned(), ToString::to_string);
        Self::new(code, if message.is_empty() { status.code().description().to_owned() } else { message })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_survives_a_status_and_a_message() {
        let codes: Vec<_> = (0..256).filter_map(|number| ErrorCode::try_from(number).ok()).collect();
        assert!(codes.len() > 30);
        for code in codes {
            let error = Error::new(code, "zoë");
            assert_eq!(Error::from(Status::from(error.clone())), error);
            assert_eq!(Error::from(v1::Error::from(error.clone())), error);
        }
    }

    #[test]
    fn a_code_from_a_newer_server_keeps_its_retry_class() {
        let error = Error::from(v1::Error { code: 9999, message: "later".into(), retriable: true });
        assert_eq!((error.code(), error.is_retriable()), (ErrorCode::Unspecified, true));
    }

    #[test]
    fn a_broken_connection_is_retriable() {
        assert!(Error::from(Status::unknown("transport error")).is_retriable());
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        let error = Error::new(ErrorCode::InvalidTopic, format!("a{}", "ë".repeat(5000)));
        assert!(error.message().len() <= MAX_MESSAGE_BYTES + 3 && error.message().ends_with("ë..."));
    }
}
