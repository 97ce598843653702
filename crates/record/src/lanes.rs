//! Which lane of a partition a record belongs to.

use twox_hash::XxHash64;

use crate::Offset;

/// How many lanes a partition is shown as.
///
/// Committed offsets mean something only while every record stays in its lane, so the rule is fixed for good. The
/// hash is one that no client partitions by, or a partition's keys would fill only some of its lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lanes(u16);

impl Default for Lanes {
    fn default() -> Self {
        Self::ONE
    }
}

impl Lanes {
    pub const MAX: usize = 256;
    /// The partition as a whole.
    pub const ONE: Self = Self(1);

    /// `None` unless `count` is from 1 to [`MAX`](Self::MAX).
    pub fn new(count: impl TryInto<usize>) -> Option<Self> {
        count.try_into().ok().filter(|count| (1..=Self::MAX).contains(count)).map(|count| Self(count as u16))
    }

    #[inline]
    pub fn count(self) -> usize {
        self.0.into()
    }

    /// The lane of a record, from 0.
    #[inline]
    pub fn slice_of(self, key: Option<&[u8]>, offset: Offset) -> u8 {
        (key.map_or(offset.0 as u64, |key| XxHash64::oneshot(0, key)) % u64::from(self.0)) as u8
    }

    /// Whether each of these lanes lies within one of `other`'s.
    pub fn refines(self, other: Self) -> bool {
        self.0.is_multiple_of(other.0)
    }

    /// The lanes of `other` that can have a record in common with this one.
    pub fn overlapping(self, slice: usize, other: Self) -> impl Iterator<Item = usize> {
        let mut step = self.count();
        let mut rest = other.count();
        while rest > 0 {
            (step, rest) = (rest, step % rest);
        }
        (slice % step..other.count()).step_by(step)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::partition_for_key;

    #[test]
    fn a_records_lane_never_changes() {
        // XXH64 of nothing is 0xef46db3751d8e999, and of "a" 0xd24ec4f1a98c6e5b.
        let all = Lanes::new(256).unwrap();
        let seven = Lanes::new(7).unwrap();
        assert_eq!([&b""[..], b"a"].map(|key| all.slice_of(Some(key), Offset(5))), [0x99, 0x5b]);
        assert_eq!(u64::from(seven.slice_of(Some(b"a"), Offset(5))), 0xd24e_c4f1_a98c_6e5b_u64 % 7);
        assert_eq!([0, 8, 13].map(|offset| seven.slice_of(None, Offset(offset))), [0, 1, 6]);
        assert_eq!([0, 257, -1].map(Lanes::new), [None; 3]);
    }

    #[test]
    fn the_keys_of_one_partition_fill_all_its_lanes_evenly() {
        let lanes = Lanes::new(16).unwrap();
        let mut counts = [0; 16];
        let keys = (0..256_000).map(|number| format!("user-{number}"));
        for key in keys.filter(|key| partition_for_key(key.as_bytes(), 16) == 3) {
            counts[usize::from(lanes.slice_of(Some(key.as_bytes()), Offset::ZERO))] += 1;
        }
        assert!(counts.iter().all(|count| (880..1120).contains(count)), "{counts:?}");
    }

    #[test]
    fn lanes_overlap_exactly_where_a_record_can_be_in_both() {
        for (one, other) in [(1, 16), (16, 1), (4, 16), (12, 18), (7, 5), (256, 256)] {
            let one = Lanes::new(one).unwrap();
            let other = Lanes::new(other).unwrap();
            let offsets = (0..(one.count() * other.count()) as i64).map(Offset);
            let pair = |offset| (one.slice_of(None, offset).into(), other.slice_of(None, offset).into());
            let seen: std::collections::BTreeSet<(usize, usize)> = offsets.map(pair).collect();
            let pairs = (0..one.count()).flat_map(|a| one.overlapping(a, other).map(move |b| (a, b)));
            assert!(pairs.eq(seen), "{one:?} and {other:?}");
        }
    }
}
