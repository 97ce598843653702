//! Why a batch cannot be read or accepted.

/// Why a batch cannot be read or accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BatchError {
    /// The bytes are not a batch: a wrong checksum, length or framing.
    #[error("the record batch is corrupt: {0}")]
    Corrupt(&'static str),
    #[error("the record batch has format version {0}, and only version 2 is supported")]
    UnsupportedMagic(i8),
    /// A well-formed batch that a client may not send.
    #[error("the record batch is not allowed: {0}")]
    Invalid(&'static str),
    #[error("the record batch is {size} bytes, over the limit of {limit} bytes")]
    TooLarge { size: usize, limit: usize },
    #[error("the record batch decompresses to more than the limit of {limit} bytes")]
    ExpandsTooFar { limit: usize },
    #[error("record {index} of the batch has no key, which a compacted topic requires")]
    MissingKey { index: i32 },
    #[error("record {index} of the batch has timestamp {timestamp}, outside the allowed {min} to {max}")]
    BadTimestamp { index: i32, timestamp: i64, min: i64, max: i64 },
}
