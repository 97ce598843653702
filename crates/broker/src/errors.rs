//! The one place where errors of the log and the batch codec become errors of the API.

use anabranch_api::{Error, ErrorCode};
use anabranch_log::{AppendError, ReadError, StoreError};
use anabranch_record::{BatchError, MAX_BATCH_BYTES};

pub(crate) fn from_batch(error: BatchError) -> Error {
    let (code, remedy) = match error {
        BatchError::Corrupt(_) | BatchError::UnsupportedMagic(_) => (ErrorCode::CorruptBatch, ""),
        BatchError::Invalid(_)
        | BatchError::MissingKey { .. }
        | BatchError::BadDelay { .. }
        | BatchError::BadValue { .. } => (ErrorCode::InvalidRecord, ""),
        BatchError::TooLarge { limit: MAX_BATCH_BYTES, .. }
        | BatchError::TooLargeRecompressed { limit: MAX_BATCH_BYTES, .. } => {
            (ErrorCode::RecordTooLarge, "; no batch may be larger, whatever max.message.bytes says")
        }
        BatchError::TooLarge { .. } | BatchError::TooLargeRecompressed { .. } => {
            (ErrorCode::RecordTooLarge, "; raise the topic's max.message.bytes")
        }
        BatchError::ExpandsTooFar { .. } => (ErrorCode::RecordTooLarge, "; send smaller batches"),
        BatchError::BadTimestamp { .. } => (
            ErrorCode::InvalidTimestamp,
            "; see the topic's message.timestamp.before.max.ms and message.timestamp.after.max.ms",
        ),
    };
    Error::new(code, format!("{error}{remedy}"))
}

pub(crate) fn from_append(error: AppendError) -> Error {
    let code = match error {
        AppendError::OutOfOrderSequence { .. } => ErrorCode::OutOfOrderSequence,
        AppendError::StaleProducerEpoch { .. } => ErrorCode::ProducerFenced,
        AppendError::OutsideTransaction { .. } | AppendError::NoOpenTransaction { .. } => {
            ErrorCode::InvalidTransactionState
        }
        AppendError::FencedWriter { .. } => ErrorCode::WriterFenced,
        AppendError::StaleLeaderEpoch { .. } => ErrorCode::NotLeader,
        AppendError::DiskFull => ErrorCode::DiskFull,
        AppendError::Io(_) => ErrorCode::Unavailable,
        AppendError::Offline(_) => ErrorCode::StorageFailed,
    };
    Error::new(code, error.to_string())
}

pub(crate) fn from_read(error: ReadError) -> Error {
    let code = match error {
        ReadError::OutOfRange { .. } => ErrorCode::OffsetOutOfRange,
        ReadError::Io(_) => ErrorCode::Unavailable,
        ReadError::Offline(_) => ErrorCode::StorageFailed,
    };
    Error::new(code, error.to_string())
}

pub(crate) fn from_store(error: StoreError) -> Error {
    let code = match error {
        StoreError::BeyondHighWatermark { .. } => ErrorCode::OffsetOutOfRange,
        _ if error.is_disk_full() => ErrorCode::DiskFull,
        _ => ErrorCode::StorageFailed,
    };
    Error::new(code, error.to_string())
}

pub(crate) fn offset_not_available(partition: &impl std::fmt::Display) -> Error {
    let message = format!("the new leader of {partition} waits for its followers to show what is committed");
    Error::new(ErrorCode::OffsetNotAvailable, message)
}

pub(crate) fn stopping() -> Error {
    Error::new(ErrorCode::Unavailable, "the broker is shutting down")
}

/// Runs disk work off the async threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|error| match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(_) => stopping(),
    })
}
