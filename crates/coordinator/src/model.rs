//! The small types common to the assignor, the state machine and the stored format.

use std::collections::BTreeMap;
use std::sync::Arc;

use anabranch_api::internal::{Inspected, RecordCount, StoredOffset};
use anabranch_api::{Error, Result};
use anabranch_cluster::PartitionId;
use anabranch_record::TransactionNumber;
use uuid::Uuid;
use uuid::fmt::Hyphenated;

use crate::limits::MAX_ID_BYTES;

/// The protocol type of every consumer group, and of the classic groups whose members read topics.
pub(crate) const CONSUMER_PROTOCOL_TYPE: &str = "consumer";
pub(crate) const SHARE_PROTOCOL_TYPE: &str = "share";
/// The assignor that Kafka Streams offers.
pub(crate) const STREAMS_PROTOCOL: &str = "stream";

/// Kafka's clients may commit a negative offset, and get it back. KafkaJS commits this one to start from the first
/// record. To our own clients any other is no offset.
pub(crate) const EARLIEST_OFFSET: i64 = -2;

pub(crate) type GroupName = Arc<str>;
pub(crate) type MemberId = Arc<str>;

/// The time on two clocks. What is stored goes by the first, and timeouts by the second, which never jumps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Time {
    pub wall_ms: i64,
    pub steady_ms: i64,
    /// The wall clock may be wrong, so nothing expires by it.
    pub wall_is_doubted: bool,
}

impl Time {
    /// How long ago a stored time was.
    pub(crate) fn since(self, wall_ms: i64) -> i64 {
        self.wall_ms.saturating_sub(wall_ms).max(0)
    }
}

/// What an operator chooses for all of a coordinator's shards.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    pub(crate) initial_rebalance_delay_ms: i64,
}

/// Where a Kafka client's call came from.
#[derive(Debug)]
pub(crate) struct Origin {
    pub(crate) client_id: String,
    pub(crate) host: String,
    /// Empty below cluster version 2, whose records have no field for it.
    pub(crate) principal: String,
    /// Unique to the call, since the state machine has no randomness of its own.
    pub(crate) nonce: Uuid,
}

impl Origin {
    /// An id that begins with the member's instance id, or else its client id. Classic assignors sort by it.
    pub(crate) fn new_member_id(&self, instance_id: &str) -> MemberId {
        let label = if instance_id.is_empty() { &self.client_id } else { instance_id };
        let label = &label[..label.floor_char_boundary(MAX_ID_BYTES - Hyphenated::LENGTH - 1)];
        format!("{label}-{}", self.nonce).into()
    }
}

/// Names a call whose answer may have to wait for other members. A later call has a greater id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct CallId(pub(crate) u64);

/// Names one native `JoinGroup` call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamId(pub u64);

/// Counts the changes to one member's assignment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct MemberEpoch(pub(crate) i32);

impl MemberEpoch {
    pub(crate) fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

/// A member's ownership of a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ownership {
    pub(crate) assigned: MemberEpoch,
    /// The epoch whose assignment left the partition out. The member owns it until it acknowledges that.
    pub(crate) revoked: Option<MemberEpoch>,
}

/// A member's current and target assignment, as in KIP-848.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct MemberAssignment {
    pub(crate) epoch: MemberEpoch,
    /// Sorted.
    pub(crate) target: Vec<PartitionId>,
    pub(crate) owned: BTreeMap<PartitionId, Ownership>,
}

impl MemberAssignment {
    /// Whether the member may read the partition.
    pub(crate) fn reads(&self, partition: &PartitionId) -> bool {
        self.owned.get(partition).is_some_and(|ownership| ownership.revoked.is_none())
    }

    /// The partitions that the member may read, in order.
    pub(crate) fn readable(&self) -> impl Iterator<Item = &PartitionId> {
        self.owned.iter().filter(|(_, ownership)| ownership.revoked.is_none()).map(|(partition, _)| partition)
    }

    /// Whether the member owns its target and nothing else.
    pub(crate) fn is_reconciled(&self) -> bool {
        self.owned.len() == self.target.len() && !self.is_waiting()
    }

    pub(crate) fn is_waiting(&self) -> bool {
        !self.target.iter().all(|partition| self.reads(partition))
    }

    pub(crate) fn is_revoking(&self) -> bool {
        self.owned.values().any(|ownership| ownership.revoked.is_some())
    }
}

/// A producer's latest transaction with offsets for this group.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct GroupTransaction {
    pub(crate) number: TransactionNumber,
    pub(crate) end_time_ms: Option<i64>,
    /// The highest sequence number among its offset commits.
    pub(crate) sequence: u64,
    /// The pending offsets, each with its order among other transactions' pending offsets for the partition.
    pub(crate) offsets: BTreeMap<PartitionId, (StoredOffset, u64)>,
}

/// What an operator has done to a running group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Controls {
    pub(crate) is_paused: bool,
    pub(crate) restarts: BTreeMap<PartitionId, Restart>,
}

/// `StoredRestart` in `group_store.proto` describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Restart {
    pub(crate) is_released: bool,
    pub(crate) keeps_progress: bool,
}

/// A partition's log start offset, high watermark and last stable offset, from its leader.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PartitionOffsets {
    pub(crate) start: i64,
    pub(crate) end: i64,
    pub(crate) stable: i64,
    /// The offset and timestamp of the record that was asked for, if there is one.
    pub(crate) found: Option<(i64, i64)>,
    pub(crate) count: Option<RecordCount>,
    /// The answer to a translation.
    pub(crate) new_offsets: Vec<i64>,
}

impl PartitionOffsets {
    /// Where an offset moves to, given the answer about the first unread record. `slice` picks from a translation.
    pub(crate) fn past_gap(&self, offset: i64, slice: usize) -> i64 {
        let found = self.found.map_or(self.end, |(next, _)| next);
        self.new_offsets.get(slice).copied().unwrap_or(found).max(offset)
    }
}

impl TryFrom<Inspected> for PartitionOffsets {
    type Error = Error;

    fn try_from(inspected: Inspected) -> Result<Self> {
        if let Some(error) = inspected.error {
            return Err(error.into());
        }
        Ok(Self {
            start: inspected.log_start_offset,
            end: inspected.high_watermark,
            stable: inspected.stable_offset,
            found: inspected.found.map(|record| (record.offset, record.timestamp_ms)),
            count: inspected.count,
            new_offsets: inspected.new_offsets,
        })
    }
}
