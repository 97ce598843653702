//! Why a batch cannot be read or accepted.

/// Why a batch cannot be read or accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BatchError {
    /// The bytes were damaged: a wrong checksum, length or framing.
    #[error("the record batch is corrupt: {0}")]
    Corrupt(&'static str),
    #[error("the record batch has format version {0}, and only version 2 is supported")]
    UnsupportedMagic(i8),
    /// A batch that arrived as it was sent, and that a client may not send. Sending it again cannot help.
    #[error("the record batch is not allowed: {0}")]
    Invalid(&'static str),
    #[error("the record batch is {size} bytes, over the limit of {limit} bytes")]
    TooLarge { size: usize, limit: usize },
    #[error(
        "the record batch is {size} bytes in the topic's compression.type, over the limit of {limit} bytes"
    )]
    TooLargeRecompressed { size: usize, limit: usize },
    #[error("the record batch decompresses to more than the limit of {limit} bytes")]
    ExpandsTooFar { limit: usize },
    #[error("record {index} of the batch has no key, which a compacted topic requires")]
    MissingKey { index: i32 },
    #[error("record {index} of the batch has timestamp {timestamp}, outside the allowed {min} to {max}")]
    BadTimestamp { index: i32, timestamp: i64, min: i64, max: i64 },
    #[error("record {index} of the batch is refused: {}", RecordFault::BadDelay)]
    BadDelay { index: i32 },
    /// A [`ValueRule`](crate::ValueRule) refused it.
    #[error("record {index} of the batch is refused")]
    BadValue { index: i32 },
}

/// One record for which its batch is refused (KIP-467).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecordError {
    /// Its place in the batch.
    pub index: i32,
    pub fault: RecordFault,
}

/// The rule of a topic that a record breaks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecordFault {
    #[error("the record has no key, which a compacted topic requires")]
    MissingKey,
    #[error("the record's timestamp is outside the range that the topic allows")]
    BadTimestamp,
    #[error("the header anabranch.deliver-at must hold milliseconds since 1970, as decimal text")]
    BadDelay,
    #[error("{0}")]
    BadValue(String),
}
