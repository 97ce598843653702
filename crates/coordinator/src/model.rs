//! The small types that the assignor, the state machine and the stored format share.

use std::collections::BTreeMap;
use std::sync::Arc;

use anabranch_api::TopicId;

pub(crate) type GroupName = Arc<str>;
pub(crate) type MemberId = Arc<str>;

/// The time on two clocks. What is stored goes by the first, and timeouts by the second, which never jumps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Time {
    pub(crate) wall_ms: i64,
    pub(crate) steady_ms: i64,
}

/// Names one `JoinGroup` call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct StreamId(pub(crate) u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Partition {
    pub(crate) topic: TopicId,
    pub(crate) index: i32,
}

impl Partition {
    /// Every partition that `topic` could have.
    pub(crate) fn all_of(topic: TopicId) -> std::ops::RangeInclusive<Self> {
        Self { topic, index: 0 }..=Self { topic, index: i32::MAX }
    }
}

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
pub(crate) struct Hold {
    pub(crate) assigned: MemberEpoch,
    /// The epoch whose assignment left the partition out. The member owns it until it acknowledges that.
    pub(crate) revoked: Option<MemberEpoch>,
}

/// What a member owns, and what it is meant to own.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Share {
    pub(crate) epoch: MemberEpoch,
    /// Sorted.
    pub(crate) target: Vec<Partition>,
    pub(crate) held: BTreeMap<Partition, Hold>,
}

impl Share {
    /// Whether the member may read the partition.
    pub(crate) fn reads(&self, partition: &Partition) -> bool {
        self.held.get(partition).is_some_and(|hold| hold.revoked.is_none())
    }

    pub(crate) fn is_waiting(&self) -> bool {
        !self.target.iter().all(|partition| self.reads(partition))
    }

    pub(crate) fn is_revoking(&self) -> bool {
        self.held.values().any(|hold| hold.revoked.is_some())
    }
}
