//! What goes into a share-partition, and what comes out.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use anabranch_api::internal::{DeadLetterCause, ShareSummary};
use bytes::Bytes;

use crate::LockId;

#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// For delays and backoff, which outlast a leader.
    pub wall_ms: i64,
    /// For locks, which do not.
    pub steady_ms: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AcknowledgeType {
    /// The member found no record at the offset.
    Gap,
    Accept,
    Release,
    Reject,
    /// The lock's time begins again (KIP-1222).
    Renew,
    /// No work on the record has begun, so the delivery is not counted. Kafka has no such type.
    GiveBack,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Acknowledgement {
    pub offsets: RangeInclusive<i64>,
    pub kind: AcknowledgeType,
}

/// How a member stopped fetching.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    /// It said that it is done.
    Closed,
    /// Its connection broke, so it may still be handling its records.
    Disconnected,
}

#[derive(Clone, Copy, Debug)]
pub struct AcquireLimits {
    pub max_records: usize,
    /// Without it, `max_records` may be passed to finish a batch (KIP-1206).
    pub is_record_limit: bool,
    pub max_bytes: usize,
    /// The response has no record yet, so it takes one of any size.
    pub is_first: bool,
}

/// Records under one lock, whose time has not begun.
#[derive(Clone, Debug)]
pub struct Acquisition {
    pub lock: LockId,
    /// In order of offset, and at least one.
    pub records: Vec<AcquiredRecord>,
    /// It is a record's last attempt, so the response takes no other.
    pub is_alone: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AcquiredRecord {
    pub offset: i64,
    /// With this delivery.
    pub delivery_count: u16,
    pub bytes: u32,
}

/// Consecutive records with the same delivery count.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AcquiredRecords {
    pub offsets: RangeInclusive<i64>,
    pub delivery_count: u16,
}

impl AcquiredRecords {
    pub fn ranges_of(records: &[AcquiredRecord]) -> Vec<Self> {
        let runs = records
            .chunk_by(|one, next| next.offset == one.offset + 1 && next.delivery_count == one.delivery_count);
        let range = |run: &[AcquiredRecord]| Self {
            offsets: run[0].offset..=run[run.len() - 1].offset,
            delivery_count: run[0].delivery_count,
        };
        runs.map(range).collect()
    }
}

/// The part of the log that a share-partition needs to hear of next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScanRequest {
    pub from: i64,
    /// About how many records. The rest of a batch may come too.
    pub records: usize,
}

/// Every record that the group may see, from a request's first offset to `next_offset`.
#[derive(Clone, Debug)]
pub struct Scan {
    pub records: Vec<ScannedRecord>,
    pub next_offset: i64,
}

#[derive(Clone, Copy, Debug)]
pub struct ScannedRecord {
    pub offset: i64,
    /// Absent if it has no key. Two keys with one hash merely wait for each other.
    pub key_hash: Option<u64>,
    pub deliver_at_ms: Option<i64>,
    pub bytes: u32,
    pub starts_batch: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PendingDeadLetter {
    pub offset: i64,
    pub delivery_count: u16,
    pub cause: DeadLetterCause,
    pub bytes: u32,
}

/// What must be stored for the stored state to be the present one.
#[derive(Clone, Debug)]
pub struct Changes {
    pub summary: ShareSummary,
    /// An empty chunk is to be removed.
    pub chunks: BTreeMap<i64, Bytes>,
}
