//! Shares one topic's lanes among its readers: evenly, moving few, and keeping each reader to few stored partitions.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::TopicId;
use anabranch_cluster::{LaneId, Layout, PartitionId};
use anabranch_record::Lanes;

use super::racks::{Racks, Terms};

/// `previous` has each reader's indexes so far, and so does the result.
///
/// The lanes that make up one lane of width `grain` stay together. Their one reader's commits then move in step, so that
/// the group can narrow to that width without a repeat.
pub(crate) fn assign_lanes(layout: Layout, grain: Lanes, previous: &[Vec<i32>]) -> Vec<Vec<i32>> {
    let readers = previous.len();
    if readers == 0 {
        return Vec::new();
    }
    let coarse = Layout { width: grain, ..layout };
    let mut free: BTreeSet<LaneId> = coarse.lanes().collect();
    let least = free.len() / readers;
    let mut extras = free.len() % readers;
    let mut shares = vec![Vec::<LaneId>::new(); readers];

    let mut held = BTreeMap::<(usize, LaneId), usize>::new();
    for (reader, indexes) in previous.iter().enumerate() {
        let lanes = indexes
            .iter()
            .filter_map(|index| layout.lane_at(*index))
            .filter(|lane| lane.width == layout.width);
        for unit in lanes.flat_map(|lane| lane.overlapping(grain)) {
            *held.entry((reader, unit)).or_default() += 1;
        }
    }
    let mut held: Vec<_> = held.into_iter().collect();
    held.sort_by_key(|(_, lanes)| Reverse(*lanes));
    for ((reader, unit), _) in held {
        let count = shares[reader].len();
        if (count < least || count == least && extras > 0) && free.remove(&unit) {
            extras -= usize::from(count == least);
            shares[reader].push(unit);
        }
    }

    for share in &mut shares {
        let takes_extra = share.len() <= least && extras > 0;
        extras -= usize::from(takes_extra);
        while share.len() < least + usize::from(takes_extra) {
            let near =
                LaneId { width: grain, ..LaneId::whole(share.last().map_or(0, |last| last.partition)) };
            let nearby = free.range(near..).next().filter(|unit| unit.partition == near.partition);
            let unit = *nearby.or(free.first()).expect("the shares add up to the lanes");
            free.remove(&unit);
            share.push(unit);
        }
    }

    let indexes = |share: Vec<LaneId>| {
        let lanes = share.into_iter().flat_map(|unit| unit.overlapping(layout.width));
        let mut indexes: Vec<_> = lanes.map(|lane| layout.index_of(lane)).collect();
        indexes.sort_unstable();
        indexes
    };
    shares.into_iter().map(indexes).collect()
}

/// Brings the result of [`assign_lanes`] nearer to the readers' racks.
pub(crate) fn prefer_racks_for_lanes(
    racks: &Racks<'_>,
    topic: TopicId,
    (layout, grain): (Layout, Lanes),
    previous: &[Vec<i32>],
    shares: &mut [Vec<i32>],
) {
    let identified =
        |indexes: &Vec<i32>| Vec::from_iter(indexes.iter().map(|index| PartitionId::new(topic, *index)));
    let previous: Vec<_> = previous.iter().map(|indexes| BTreeSet::from_iter(identified(indexes))).collect();
    let mut traded: Vec<_> = shares.iter().map(identified).collect();
    racks.trade(&mut traded, &previous, |_, id| {
        let lane = layout.lane_at(id.index).expect("the index is of this layout");
        Terms {
            class: (),
            key: lane.overlapping(grain).next(),
            stored: PartitionId::new(topic, lane.partition),
        }
    });
    for (share, traded) in shares.iter_mut().zip(traded) {
        *share = traded.into_iter().map(|id| id.index).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(partitions: i32, width: usize) -> Layout {
        Layout { partitions, width: Lanes::new(width).unwrap() }
    }

    #[test]
    fn every_lane_has_one_reader_and_a_join_moves_only_the_joiners_share() {
        for layout in [layout(3, 16), layout(1, 4), layout(5, 2)] {
            let mut shares = Vec::new();
            for readers in 1..=50 {
                shares.push(Vec::new());
                let next = assign_lanes(layout, layout.width, &shares);
                let mut all = next.concat();
                all.sort_unstable();
                let first = (layout.shown_count() - layout.lane_count()) as i32;
                assert!(all.into_iter().eq(first..layout.shown_count() as i32));
                let sizes = || next.iter().map(Vec::len);
                assert!(sizes().max().unwrap() - sizes().min().unwrap() <= 1);
                for (old, new) in shares.iter().zip(&next).take(readers - 1) {
                    assert!(new.iter().all(|index| old.contains(index)), "{old:?} became {new:?}");
                }
                assert_eq!(assign_lanes(layout, layout.width, &next), next);
                shares = next;
            }
        }
    }

    #[test]
    fn at_a_grain_of_one_each_partition_has_one_reader() {
        let layout = layout(3, 4);
        let spread = assign_lanes(layout, layout.width, &vec![Vec::new(); 12]);
        let gathered = assign_lanes(layout, Lanes::ONE, &spread);
        let busy: Vec<_> = gathered.into_iter().filter(|share| !share.is_empty()).collect();
        assert_eq!(busy, [[9, 12, 15, 18], [10, 13, 16, 19], [11, 14, 17, 20]]);
    }
}
