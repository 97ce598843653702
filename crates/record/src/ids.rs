//! The newtypes for offsets, epochs and producers.

use std::fmt;
use std::ops::{Add, AddAssign, Sub};

/// A record's position in its partition. Arithmetic saturates, since offsets also come from the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Offset(pub i64);

impl Offset {
    /// The first offset of a new partition.
    pub const ZERO: Self = Self(0);
    /// Above every record's offset.
    pub const MAX: Self = Self(i64::MAX);
}

impl Add<i64> for Offset {
    type Output = Self;

    #[inline]
    fn add(self, count: i64) -> Self {
        Self(self.0.saturating_add(count))
    }
}

impl AddAssign<i64> for Offset {
    #[inline]
    fn add_assign(&mut self, count: i64) {
        *self = *self + count;
    }
}

impl Sub<i64> for Offset {
    type Output = Self;

    #[inline]
    fn sub(self, count: i64) -> Self {
        Self(self.0.saturating_sub(count))
    }
}

impl Sub for Offset {
    type Output = i64;

    #[inline]
    fn sub(self, other: Self) -> i64 {
        self.0.saturating_sub(other.0)
    }
}

/// Counts a partition's changes of leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LeaderEpoch(pub i32);

impl LeaderEpoch {
    /// The epoch of a batch that no leader has stamped.
    pub const NONE: Self = Self(-1);
}

/// Names an idempotent producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProducerId(pub i64);

impl ProducerId {
    /// The batch is not from an idempotent producer.
    pub const NONE: Self = Self(-1);
    /// The batch is a claim by a partition's only writer, and its base sequence is that writer's epoch.
    pub const WRITER_CLAIM: Self = Self(-2);
    /// The batch has no records, and stands for offsets that a mirror's source has none for.
    pub const GAP_FILLER: Self = Self(-3);
}

/// Counts the restarts of one producer id; a higher epoch fences a lower.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProducerEpoch(pub i16);

impl ProducerEpoch {
    /// The batch is not from an idempotent producer.
    pub const NONE: Self = Self(-1);
}

/// Counts one transactional id's transactions. It wraps as a sequence does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct TransactionNumber(pub i32);

impl TransactionNumber {
    pub fn next(self) -> Self {
        Self(sequence_after(self.0, 1))
    }

    pub fn previous(self) -> Self {
        Self(sequence_after(self.0, -1))
    }

    /// Whether this transaction came later. Numbers that are compared lie less than half the range apart.
    pub fn is_after(self, other: Self) -> bool {
        (1..1 << 30).contains(&sequence_after(self.0, other.0.wrapping_neg()))
    }
}

macro_rules! display_inner {
    ($($name:ident),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}
display_inner!(Offset, LeaderEpoch, ProducerId, ProducerEpoch);

/// What lets a broker recognise a batch that it has seen before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProducerStamp {
    pub id: ProducerId,
    pub epoch: ProducerEpoch,
    /// The sequence number of the batch's first record.
    pub base_sequence: i32,
}

impl ProducerStamp {
    pub const NONE: Self = Self { id: ProducerId::NONE, epoch: ProducerEpoch::NONE, base_sequence: -1 };

    /// The stamp that makes a batch a claim by the writer with this epoch.
    pub const fn writer_claim(writer_epoch: i32) -> Self {
        Self { id: ProducerId::WRITER_CLAIM, epoch: ProducerEpoch::NONE, base_sequence: writer_epoch }
    }
}

/// The sequence number `count` records after `sequence`. Sequences wrap from `i32::MAX` to 0.
#[inline]
pub const fn sequence_after(sequence: i32, count: i32) -> i32 {
    sequence.wrapping_add(count) & i32::MAX
}
