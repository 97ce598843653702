//! A share group's assignor, after Kafka's `simple`. Every partition is read and every member reads, so members share
//! partitions when they outnumber them.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::TopicId;
use anabranch_cluster::PartitionId;

pub(crate) const NAME: &str = "simple";

/// One topic, and the places in `previous` of the members that subscribe to it, in order.
#[derive(Debug)]
pub(crate) struct Subscribed {
    pub(crate) partition_count: usize,
    pub(crate) members: Vec<usize>,
}

/// Each member's partitions, sorted. Topics that have the same subscribers are balanced together.
pub(crate) fn assign(
    topics: &BTreeMap<TopicId, Subscribed>,
    previous: &[&[PartitionId]],
) -> Vec<Vec<PartitionId>> {
    let mut by_subscribers = BTreeMap::<&[usize], Vec<PartitionId>>::new();
    for (&topic, subscribed) in topics {
        let partitions = (0..subscribed.partition_count as i32).map(|index| PartitionId::new(topic, index));
        by_subscribers.entry(&subscribed.members).or_default().extend(partitions);
    }
    let mut assignments = vec![Vec::new(); previous.len()];
    for (members, partitions) in by_subscribers {
        let previous: Vec<_> = members.iter().map(|member| previous[*member]).collect();
        for (member, places) in members.iter().zip(balance(&partitions, &previous)) {
            assignments[*member].extend(places.into_iter().map(|place| partitions[place]));
        }
    }
    assignments.iter_mut().for_each(|assignment| assignment.sort_unstable());
    assignments
}

/// Gives all of the sorted `partitions` equally many readers, and each member a number within one of every other's.
/// Returns each member's places in `partitions`.
fn balance(partitions: &[PartitionId], previous: &[&[PartitionId]]) -> Vec<BTreeSet<usize>> {
    let mut held = vec![BTreeSet::new(); previous.len()];
    if partitions.is_empty() || previous.is_empty() {
        return held;
    }
    let readers_each = previous.len().div_ceil(partitions.len());
    let mut vacancies = vec![readers_each; partitions.len()];
    let quota = partitions.len() * readers_each / previous.len();
    let mut spare = partitions.len() * readers_each % previous.len();

    // Each member keeps its quota before any keeps one more.
    for limit in [quota, quota + 1] {
        for (places, previous) in held.iter_mut().zip(previous) {
            for place in previous.iter().filter_map(|partition| partitions.binary_search(partition).ok()) {
                let is_extra = places.len() == quota;
                if places.len() == limit || is_extra && spare == 0 {
                    break;
                }
                if vacancies[place] > 0 && places.insert(place) {
                    vacancies[place] -= 1;
                    spare -= usize::from(is_extra);
                }
            }
        }
    }

    let mut by_load: BTreeSet<_> =
        held.iter().enumerate().map(|(member, places)| (places.len(), member)).collect();
    for (place, vacancies) in vacancies.into_iter().enumerate() {
        for _ in 0..vacancies {
            let least_loaded = by_load.iter().find(|(_, member)| !held[*member].contains(&place));
            let (load, member) =
                *least_loaded.expect("a partition has no more readers than there are members");
            by_load.remove(&(load, member));
            by_load.insert((load + 1, member));
            held[member].insert(place);
        }
    }
    held
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assign_one(partition_count: usize, previous: &[Vec<PartitionId>]) -> Vec<Vec<PartitionId>> {
        let subscribed = Subscribed { partition_count, members: (0..previous.len()).collect() };
        let previous: Vec<_> = previous.iter().map(Vec::as_slice).collect();
        assign(&[(TopicId([1; 16]), subscribed)].into(), &previous)
    }

    #[test]
    fn as_members_come_and_go_each_assignment_is_balanced_and_then_stays() {
        for partition_count in 1..=9 {
            let mut assignments = Vec::new();
            for member_count in (1..=20).chain((1..20).rev()) {
                if member_count < assignments.len() {
                    assignments.remove(member_count / 2);
                }
                assignments.resize(member_count, Vec::new());
                assignments = assign_one(partition_count, &assignments);

                let loads = || assignments.iter().map(Vec::len);
                let least = loads().min().unwrap();
                assert!(least >= 1 && loads().max().unwrap() <= least + 1, "{assignments:?}");
                for index in 0..partition_count as i32 {
                    let readers = assignments.iter().flatten().filter(|partition| partition.index == index);
                    assert_eq!(readers.count(), member_count.div_ceil(partition_count));
                }
                assert_eq!(assign_one(partition_count, &assignments), assignments);
            }
        }
    }

    #[test]
    fn a_new_member_takes_its_share_and_nothing_else_moves() {
        let mut before = assign_one(12, &[Vec::new(), Vec::new()]);
        before.push(Vec::new());
        let after = assign_one(12, &before);
        assert_eq!(after[0], before[0][..4]);
        assert_eq!(after[1], before[1][..4]);
    }

    #[test]
    fn a_member_gets_only_the_topics_that_it_subscribes_to() {
        let [common, rare] = [1, 2].map(|byte| TopicId([byte; 16]));
        let topics = [
            (common, Subscribed { partition_count: 1, members: vec![0, 1] }),
            (rare, Subscribed { partition_count: 1, members: vec![1] }),
        ];
        let [common, rare] = [common, rare].map(|topic| PartitionId::new(topic, 0));
        assert_eq!(assign(&topics.into(), &[&[rare], &[]]), [vec![common], vec![common, rare]]);
    }
}
