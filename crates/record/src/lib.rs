//! Kafka's v2 record batch, the form in which Anabranch sends and stores records.
//!
//! **This crate promises nothing.** It is published because Anabranch's SDKs need it, and any release may
//! change any part of it.
//!
//! ```
//! use anabranch_record::{BatchBuilder, Compression, Limits, Records, validate};
//!
//! let mut builder = BatchBuilder::with_capacity(1024);
//! builder.push(1_700_000_000_000, Some(b"key"), Some(b"value"), &[]);
//! let batch = validate(builder.finish(Compression::Lz4, None), &Limits::default())?;
//!
//! let records = Records::decode(batch.into_bytes(), 1 << 20)?;
//! for record in records.iter() {
//!     assert_eq!(record?.value, Some(&b"value"[..]));
//! }
//! # Ok::<(), anabranch_record::BatchError>(())
//! ```

mod batch;
mod budget;
mod builder;
mod compression;
mod delay;
mod error;
mod gap;
mod hash;
mod ids;
mod lanes;
mod marker;
mod records;
mod validate;
#[doc(hidden)]
pub mod varint;

pub use batch::{Batch, BatchHeader, Batches, HEADER_LEN, batches};
pub use budget::limit_decompression;
pub use builder::{BatchBuilder, Header, restamp};
pub use compression::{Compression, UnknownCompression};
pub use delay::{DELIVER_AT_HEADER, parse_deliver_at};
pub use error::{BatchError, RecordError, RecordFault};
pub use gap::{drop_gap_fillers, gap_fillers};
pub use hash::{crc32c, murmur2, partition_for_key};
pub use ids::{
    LeaderEpoch, Offset, ProducerEpoch, ProducerId, ProducerStamp, TransactionNumber, sequence_after,
};
pub use lanes::Lanes;
pub use marker::{Marker, gap_marker};
pub use records::{HeaderRef, Headers, RecordIter, RecordRef, Records};
pub use validate::{
    Limits, TargetCompression, ValidBatch, ValueRule, record_errors, validate, validate_with,
};

/// The largest batch, whatever `max.message.bytes` says. It leaves room in a gRPC message for what surrounds a batch.
pub const MAX_BATCH_BYTES: usize = 32 << 20;
/// The most that a compressed batch may expand to.
pub const MAX_EXPANDED_BATCH_BYTES: usize = 64 << 20;
