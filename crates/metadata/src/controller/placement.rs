//! Chooses brokers for new partitions, and coordinators for shards.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::internal::Role;
use anabranch_api::v1::Placement;
use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_cluster::Image;
use anabranch_cluster::image::Partitions;

use super::Draft;
use super::replica_index::{Load, ReplicaIndex};

#[derive(Debug)]
struct Candidate {
    id: NodeId,
    rack: String,
    live: bool,
    in_topic: Load,
    in_cluster: Load,
}

/// Chooses replicas for one topic's partitions, among the brokers that are not draining.
#[derive(Debug)]
pub(super) struct ReplicaPlacer {
    candidates: Vec<Candidate>,
    racks: BTreeMap<NodeId, String>,
    placed: usize,
}

impl ReplicaPlacer {
    /// `partitions` are those that the topic has.
    pub(super) fn new(draft: &Draft, replica_index: &ReplicaIndex, partitions: &Partitions) -> Self {
        let brokers = &draft.image().brokers;
        let rack = |id| brokers[id].details.as_ref().map(|details| details.rack.clone()).unwrap_or_default();
        let candidates =
            brokers.iter().filter(|(_, broker)| !broker.draining).map(|(id, broker)| Candidate {
                id: *id,
                rack: rack(id),
                live: broker.live,
                in_topic: Load::default(),
                in_cluster: replica_index.load(*id),
            });
        let racks = brokers.keys().map(|id| (*id, rack(id))).collect();
        let mut placer = Self { candidates: candidates.collect(), racks, placed: 0 };
        placer.start_topic(partitions);
        placer
    }

    /// Goes on to the topic that has these partitions. What was placed so far still counts in the cluster.
    pub(super) fn start_topic(&mut self, partitions: &Partitions) {
        let mut in_topic: BTreeMap<NodeId, Load> = BTreeMap::new();
        for (place, id) in partitions.iter().flat_map(|partition| partition.target_replicas().enumerate()) {
            in_topic.entry(id).or_default().add(place);
        }
        for candidate in &mut self.candidates {
            candidate.in_topic = in_topic.get(&candidate.id).copied().unwrap_or_default();
        }
        self.placed = partitions.len();
    }

    /// Adds brokers to `replicas` until there are `factor`, or no more. Leaders go round the live brokers. The others
    /// go to another rack if there is one, and then to the broker that holds least.
    pub(super) fn complete(&mut self, mut replicas: Vec<NodeId>, factor: usize) -> Vec<NodeId> {
        let count = self.candidates.len().max(1);
        while replicas.len() < factor {
            // It varies from round to round, so that one broker's partitions do not all fail over to the same one.
            let turn = replicas.len().min(1) * (self.placed + self.placed / count);
            let rank = |(place, one): &(usize, &mut Candidate)| {
                let in_rack = replicas.iter().filter(|id| self.racks.get(id) == Some(&one.rack)).count();
                let leads =
                    if replicas.is_empty() { (one.in_topic.leads, one.in_cluster.leads) } else { (0, 0) };
                let rotated = (place + count - turn % count) % count;
                (!one.live, leads, in_rack, one.in_topic.replicas, one.in_cluster.replicas, rotated)
            };
            let unused =
                self.candidates.iter_mut().enumerate().filter(|(_, one)| !replicas.contains(&one.id));
            let Some((_, chosen)) = unused.min_by_key(rank) else { break };
            chosen.in_topic.add(replicas.len());
            chosen.in_cluster.add(replicas.len());
            replicas.push(chosen.id);
        }
        self.placed += 1;
        replicas
    }
}

/// Whether `to` may replace `from` among `replicas`: it is not one of them, and its rack has no more of the others.
pub(super) fn keeps_rack_spread(image: &Image, replicas: &[NodeId], from: NodeId, to: NodeId) -> bool {
    let others = || replicas.iter().filter(|other| **other != from);
    let beside = |id| others().filter(|other| image.rack_of(**other) == image.rack_of(id)).count();
    !replicas.contains(&to) && beside(to) <= beside(from)
}

/// Checks that a partition can have these replicas.
pub(super) fn check_replicas(image: &Image, replicas: &[NodeId]) -> Result<()> {
    let fault = if let Some(id) = replicas.iter().find(|id| !image.brokers.contains_key(*id)) {
        format!("there is no broker {id}")
    } else if replicas.iter().collect::<BTreeSet<_>>().len() < replicas.len() {
        "a partition names a broker twice".to_owned()
    } else if replicas.is_empty() {
        "a partition needs at least one replica".to_owned()
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorCode::InvalidPlacement, fault))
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
        check_replicas(image, &replicas)?;
        let fault = if replicas.len() != factor {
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
    let quota = |rank| owners.len() / live.len() + usize::from(rank < owners.len() % live.len());
    let mut room: BTreeMap<_, _> =
        ranked.into_iter().enumerate().map(|(rank, node)| (node, quota(rank))).collect();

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
    fn shards_stay_even_and_move_only_to_a_joiner_or_from_a_leaver() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut owners = vec![None; 16];
        let mut live = Vec::new();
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
