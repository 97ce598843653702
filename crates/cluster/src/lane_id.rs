//! How a group's lanes are numbered, as further partitions of their own topic.
//!
//! With P stored partitions, lane `s` of partition `p` at width L has the index `(L - 1 + s) * P + p`. Widths are powers
//! of two, so no two share an index, and width 1 is the partitions themselves. While P stays, an index means the same to
//! every caller.

use anabranch_record::Lanes;

use crate::config::MAX_PARTITIONS_PER_TOPIC;

/// One lane of a stored partition. Unlike its index, this keeps its meaning when the topic grows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LaneId {
    pub partition: i32,
    pub width: Lanes,
    pub slice: u8,
}

impl LaneId {
    pub const fn whole(partition: i32) -> Self {
        Self { partition, width: Lanes::ONE, slice: 0 }
    }

    /// The lanes of the same partition at `width` that have keys in common with this one.
    pub fn overlapping(self, width: Lanes) -> impl Iterator<Item = Self> {
        let slices = self.width.overlapping(self.slice.into(), width);
        slices.map(move |slice| Self { width, slice: slice as u8, ..self })
    }
}

/// A topic's partitions, each divided into the same number of lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub partitions: i32,
    pub width: Lanes,
}

impl Layout {
    /// The lane with this index, at whichever width.
    pub fn lane_at(self, index: i32) -> Option<LaneId> {
        let slot = u32::try_from(index).ok()?.checked_div(self.partitions as u32)? + 1;
        let width = 1 << slot.ilog2();
        Some(LaneId {
            partition: index % self.partitions,
            width: Lanes::new(width)?,
            slice: (slot - width) as u8,
        })
    }

    pub fn index_of(self, lane: LaneId) -> i32 {
        (lane.width.count() as i32 - 1 + i32::from(lane.slice)) * self.partitions + lane.partition
    }

    /// Its lanes, partition by partition.
    pub fn lanes(self) -> impl Iterator<Item = LaneId> {
        (0..self.partitions).flat_map(move |partition| LaneId::whole(partition).overlapping(self.width))
    }

    pub fn lane_count(self) -> usize {
        self.partitions as usize * self.width.count()
    }

    /// The partition count that takes in the indexes of this width, and so of every narrower one.
    pub fn shown_count(self) -> usize {
        2 * self.lane_count() - self.partitions as usize
    }

    /// The same partitions at each width that a topic has room for, narrowest first.
    pub fn widths(self) -> impl Iterator<Item = Self> {
        let all = (0..=Lanes::MAX.ilog2()).filter_map(|power| Lanes::new(1 << power));
        all.map(move |width| Self { width, ..self }).filter(|layout| {
            layout.width == Lanes::ONE || layout.shown_count() <= MAX_PARTITIONS_PER_TOPIC as usize
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lanes_of_all_widths_fill_the_indexes_once_each() {
        for partitions in [1, 3, 8] {
            let stored = Layout { partitions, width: Lanes::ONE };
            let mut indexes = Vec::new();
            for layout in stored.widths() {
                for lane in layout.lanes() {
                    assert_eq!(stored.lane_at(layout.index_of(lane)), Some(lane));
                    indexes.push(layout.index_of(lane));
                }
                indexes.sort_unstable();
                assert!(indexes.iter().copied().eq(0..layout.shown_count() as i32));
            }
            assert_eq!([-1, 511 * partitions, i32::MAX].map(|index| stored.lane_at(index)), [None; 3]);
        }
    }

    #[test]
    fn an_index_never_changes() {
        let layout = Layout { partitions: 3, width: Lanes::new(4).unwrap() };
        assert_eq!(layout.index_of(LaneId { partition: 1, width: layout.width, slice: 2 }), 16);
    }

    #[test]
    fn a_large_topic_has_fewer_widths() {
        let widest =
            |partitions| Layout { partitions, width: Lanes::ONE }.widths().last().unwrap().width.count();
        assert_eq!([195, 196, 33_333, 33_334, 100_000].map(widest), [256, 128, 2, 1, 1]);
    }
}
