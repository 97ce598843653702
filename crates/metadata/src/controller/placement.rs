//! Chooses brokers for new partitions, and coordinators for shards.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use anabranch_api::internal::Role;
use anabranch_api::v1::Placement;
use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_service::Image;

/// What a broker holds. The order of the fields is the order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Load {
    pub(super) in_topic: usize,
    pub(super) in_cluster: usize,
    pub(super) broker: NodeId,
}

/// The brokers for a topic's next partitions: round-robin, starting with the least loaded.
pub(super) fn place(loads: impl IntoIterator<Item = Load>) -> impl Iterator<Item = NodeId> {
    let mut lightest: BinaryHeap<_> = loads.into_iter().map(Reverse).collect();
    std::iter::from_fn(move || {
        let Reverse(load) = &mut *lightest.peek_mut()?;
        load.in_topic += 1;
        load.in_cluster += 1;
        Some(load.broker)
    })
}

/// The replicas that a client chose for new partitions. Each needs `factor` of them, or as many as the first.
pub(super) fn check(
    image: &Image,
    placements: &[Placement],
    factor: Option<usize>,
) -> Result<Vec<Vec<NodeId>>> {
    let factor = factor.or(placements.first().map(|first| first.replicas.len())).unwrap_or(0);
    let check_one = |placement: &Placement| {
        let replicas: Vec<_> = placement.replicas.iter().copied().map(NodeId).collect();
        let fault = if let Some(id) = replicas.iter().find(|id| !image.brokers.contains_key(*id)) {
            format!("there is no broker {id}")
        } else if replicas.iter().collect::<BTreeSet<_>>().len() < replicas.len() {
            "a partition names a broker twice".to_owned()
        } else if replicas.len() != factor {
            format!("one partition has {} replicas, and another {factor}", replicas.len())
        } else if !replicas.iter().any(|id| image.live_node(Role::Broker, *id).is_some()) {
            "a partition has no replica on a running broker".to_owned()
        } else {
            return Ok(replicas);
        };
        Err(Error::new(ErrorCode::InvalidPlacement, fault))
    };
    placements.iter().map(check_one).collect()
}

/// New owners for shards, so that counts differ by at most one and as few shards as possible move.
pub(super) fn spread(owners: &[Option<NodeId>], live: &[NodeId]) -> Vec<Option<NodeId>> {
    let mut ranked = live.to_vec();
    // The larger shares go to those who hold the most already.
    ranked.sort_by_key(|&node| (Reverse(owners.iter().filter(|&&owner| owner == Some(node)).count()), node));
    let share = |rank| owners.len() / live.len() + usize::from(rank < owners.len() % live.len());
    let mut room: BTreeMap<_, _> =
        ranked.into_iter().enumerate().map(|(rank, node)| (node, share(rank))).collect();

    let mut keep =
        |node: &NodeId| room.get_mut(node).filter(|left| **left > 0).map(|left| *left -= 1).is_some();
    let kept: Vec<_> = owners.iter().map(|owner| owner.filter(&mut keep)).collect();
    let mut takers = room.into_iter().flat_map(|(node, left)| std::iter::repeat_n(node, left));
    kept.into_iter().map(|owner| owner.or_else(|| takers.next())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partitions_go_round_the_brokers_from_the_least_loaded() {
        let loads = [(1, 9), (2, 0), (3, 4)];
        let loads = loads.map(|(id, in_cluster)| Load { in_topic: 0, in_cluster, broker: NodeId(id) });
        assert_eq!(place(loads).take(7).map(|id| id.0).collect::<Vec<_>>(), [2, 3, 1, 2, 3, 1, 2]);
    }

    #[test]
    fn shards_stay_even_and_move_only_to_a_joiner_or_from_a_leaver() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut owners, mut live) = (vec![None; 16], Vec::new());
        for _ in 0..2_000 {
            let node = NodeId(random.i32(0..20));
            match live.iter().position(|&other| other == node) {
                Some(position) => drop(live.remove(position)),
                None => live.push(node),
            }
            let next = spread(&owners, &live);
            for (&before, &after) in owners.iter().zip(&next) {
                assert!(
                    before == after || before == Some(node) || after == Some(node),
                    "{owners:?} {next:?}"
                );
                assert!(after.map_or(live.is_empty(), |owner| live.contains(&owner)));
            }
            let counts =
                || live.iter().map(|&node| next.iter().filter(|&&owner| owner == Some(node)).count());
            assert!(counts().max().unwrap_or(0) - counts().min().unwrap_or(0) <= 1);
            owners = next;
        }
    }
}
