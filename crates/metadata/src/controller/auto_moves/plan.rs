//! Chooses which replicas move where.
//!
//! A broker's load has four measures: replicas, preferred leaders, bytes and traffic. The unevenness of the cluster is
//! the sum of the squares of every broker's measures, each as a part of its mean, and of its count in each topic. A
//! move's *gain* is how much it lowers that sum.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::time::Duration;

use anabranch_api::v1::MoveReason;
use anabranch_api::{NodeId, TopicId};
use anabranch_cluster::image::Partition;
use anabranch_cluster::{Image, PartitionId};

use super::loads::{Load, Loads};
use crate::controller::operations::partition_at;
use crate::controller::placement::keeps_rack_spread;
use crate::controller::replica_index::ReplicaIndex;

/// The rest is planned once these have started.
const MAX_PLANNED: usize = 5_000;
/// Of more partitions, each plan looks at a sample, since the controller does nothing else meanwhile.
const MAX_CANDIDATES: usize = 10_000;
/// A move is good enough with this part of the highest gain. To insist on the highest would take quadratic time.
const GOOD_ENOUGH: f64 = 0.9;
/// Below this a gain is a rounding error.
const MIN_GAIN: f64 = 1e-12;
/// A mean below these is noise, and does not count for as much as a real one.
const MIN_MEAN_BYTES: f64 = (1 << 20) as f64;
const MIN_MEAN_BYTES_PER_SECOND: f64 = (16 << 10) as f64;
/// No move may fill a broker's disk beyond this.
const MAX_DISK_SHARE: f64 = 0.85;

/// Replicas, preferred leaders, bytes, and bytes a second.
type Measures = [f64; 4];
const BYTES: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Move {
    pub(super) partition: PartitionId,
    pub(super) from: NodeId,
    pub(super) to: NodeId,
    pub(super) size_bytes: u64,
}

#[derive(Debug, Default)]
pub(super) struct Plan {
    /// In the order in which they are to start.
    pub(super) moves: Vec<Move>,
    /// What the first replica that must move, and cannot, waits for.
    pub(super) obstacle: Option<String>,
}

#[derive(Debug, Default)]
struct TopicCounts {
    by_broker: BTreeMap<NodeId, f64>,
    /// What the square of a count is multiplied by.
    scale: f64,
}

/// The cluster as it will be once the moves in progress, and those planned so far, are done.
pub(super) struct Planner<'a> {
    image: &'a Image,
    loads: &'a Loads,
    seconds: f64,
    brokers: BTreeMap<NodeId, Measures>,
    /// What the square of each measure is multiplied by.
    scales: Measures,
    topics: BTreeMap<TopicId, TopicCounts>,
}

impl<'a> Planner<'a> {
    pub(super) fn new(image: &'a Image, loads: &'a Loads, now: Duration) -> Self {
        let seconds = (now - loads.since).as_secs_f64().max(1.0);
        let mut planner = Self {
            image,
            loads,
            seconds,
            brokers: BTreeMap::new(),
            scales: [0.0; 4],
            topics: BTreeMap::new(),
        };
        for topic in image.topics.values() {
            let mut counts = TopicCounts::default();
            for (index, partition) in topic.indexed() {
                let load = loads.of(PartitionId::new(topic.id, index));
                for broker in partition.target_replicas() {
                    let measures = planner.measures(load, partition, broker);
                    add(planner.brokers.entry(broker).or_default(), measures, 1.0);
                    *counts.by_broker.entry(broker).or_default() += 1.0;
                }
            }
            planner.topics.insert(topic.id, counts);
        }
        let brokers = usable_brokers(image).count().max(1) as f64;
        let floors = [1.0, 1.0, MIN_MEAN_BYTES, MIN_MEAN_BYTES_PER_SECOND];
        let means: Measures = std::array::from_fn(|measure| {
            (planner.brokers.values().map(|load| load[measure]).sum::<f64>() / brokers).max(floors[measure])
        });
        planner.scales = means.map(|mean| mean.powi(-2));
        // All the topics together weigh as much as the count of replicas does.
        for topic in planner.topics.values_mut() {
            topic.scale = 1.0 / (means[0] * (topic.by_broker.values().sum::<f64>() / brokers).max(1.0));
        }
        planner
    }

    /// Moves to the new brokers from the others, for as long as one gains. No replica can therefore move twice.
    pub(super) fn share(mut self, newcomers: &[NodeId]) -> Plan {
        let givers: BTreeSet<_> = usable_brokers(self.image).filter(|id| !newcomers.contains(id)).collect();
        let movable = || partitions(self.image).filter(|(_, one)| !one.is_moving() && !one.is_pinned);
        let stride = movable().count().div_ceil(MAX_CANDIDATES).max(1);
        let movable = movable().skip(self.image.version as usize % stride).step_by(stride);
        let replicas = movable.flat_map(|(id, one)| one.replicas.iter().map(move |from| (id, *from)));
        // Gains are positive, so their bits have their order.
        let mut candidates: BinaryHeap<_> = replicas
            .filter(|(_, from)| givers.contains(from))
            .filter_map(|(id, from)| Some((self.gainful_taker(id, from, newcomers)?.0.to_bits(), id, from)))
            .collect();

        // A gain only falls as the plan grows, so the one that a candidate is filed under is a bound.
        let mut planned = BTreeSet::new();
        let mut plan = Plan::default();
        while let Some((_, id, from)) = candidates.pop().filter(|_| plan.moves.len() < MAX_PLANNED) {
            let Some((gain, to)) = self.gainful_taker(id, from, newcomers).filter(|_| !planned.contains(&id))
            else {
                continue;
            };
            if candidates.peek().is_some_and(|(bound, ..)| gain < GOOD_ENOUGH * f64::from_bits(*bound)) {
                candidates.push((gain.to_bits(), id, from));
            } else {
                planned.insert(id);
                plan.moves.push(self.make(id, from, to));
            }
        }
        plan
    }

    /// Moves each replica of a broker that is down, where that can be done safely.
    pub(super) fn rebuild(mut self, replica_index: &ReplicaIndex, down: NodeId) -> Plan {
        let image = self.image;
        let takers: Vec<_> = usable_brokers(image).collect();
        let mut lost: Vec<_> = replica_index.of(down).map(|id| (id, partition_at(image, id))).collect();
        lost.retain(|(_, one)| {
            one.target_replicas().any(|id| id == down) && !one.adding_replicas.contains(&down)
        });
        // Those nearest to a loss come first. Then the large ones, so that the small ones can even them out.
        lost.sort_by_cached_key(|(id, one)| {
            (
                one.in_sync_replicas.len(),
                !image.topics[&id.topic].internal,
                Reverse(self.loads.of(*id).size_bytes),
            )
        });
        let mut plan = Plan::default();
        for (id, partition) in lost {
            let name = || format!("{}-{}", image.topics[&id.topic].name, id.index);
            if partition.leader.is_none() {
                plan.obstacle.get_or_insert_with(|| format!("a leader of {}, to copy from", name()));
            } else if partition.is_moving() && partition.move_reason == MoveReason::Unspecified {
                plan.obstacle
                    .get_or_insert_with(|| format!("the move of {} that an operator started", name()));
            } else if let Some((_, to)) = self.best_taker(id, down, &takers) {
                plan.moves.push(self.make(id, down, to));
            } else {
                plan.obstacle.get_or_insert_with(|| {
                    format!("a broker that has room for {}, and keeps its replicas in as many racks", name())
                });
            }
            if plan.moves.len() == MAX_PLANNED {
                break;
            }
        }
        plan
    }

    /// Every replica takes every write, and any may serve the reads.
    fn measures(&self, load: Load, partition: &Partition, broker: NodeId) -> Measures {
        let leads = partition.replicas[0] == broker;
        let traffic =
            load.written_bytes as f64 + load.read_bytes as f64 / partition.target_replicas().count() as f64;
        [1.0, f64::from(u8::from(leads)), load.size_bytes as f64, traffic / self.seconds]
    }

    fn load(&self, broker: NodeId) -> Measures {
        self.brokers.get(&broker).copied().unwrap_or_default()
    }

    fn make(&mut self, id: PartitionId, from: NodeId, to: NodeId) -> Move {
        let load = self.loads.of(id);
        let measures = self.measures(load, partition_at(self.image, id), from);
        for (broker, sign) in [(from, -1.0), (to, 1.0)] {
            add(self.brokers.entry(broker).or_default(), measures, sign);
            *self.topics.entry(id.topic).or_default().by_broker.entry(broker).or_default() += sign;
        }
        Move { partition: id, from, to, size_bytes: load.size_bytes }
    }

    fn gainful_taker(&self, id: PartitionId, from: NodeId, takers: &[NodeId]) -> Option<(f64, NodeId)> {
        self.best_taker(id, from, takers).filter(|(gain, _)| *gain > MIN_GAIN)
    }

    /// The broker that may take this replica with the highest gain, which may be a loss.
    fn best_taker(&self, id: PartitionId, from: NodeId, takers: &[NodeId]) -> Option<(f64, NodeId)> {
        let partition = partition_at(self.image, id);
        let measures = self.measures(self.loads.of(id), partition, from);
        let target: Vec<_> = partition.target_replicas().collect();
        let may_take = |to: &NodeId| {
            let has_room = self.load(*to)[BYTES] + measures[BYTES]
                <= MAX_DISK_SHARE * self.loads.capacity_bytes(*to) as f64;
            // A broker that has failed to learn its rack may be in any.
            let is_placed = !self.image.rack_of(*to).is_empty() || self.image.rack_of(from).is_empty();
            has_room && is_placed && keeps_rack_spread(self.image, &target, from, *to)
        };
        let topic = &self.topics[&id.topic];
        let in_topic = |broker| topic.by_broker.get(&broker).copied().unwrap_or(0.0);
        let giver = self.load(from);
        let gain = |to: NodeId| {
            let taker = self.load(to);
            let gains = measures
                .iter()
                .enumerate()
                .map(|(at, one)| self.scales[at] * one * (giver[at] - taker[at] - one));
            gains.sum::<f64>() + topic.scale * (in_topic(from) - in_topic(to) - 1.0)
        };
        let mut best = None;
        for to in takers {
            let gain = gain(*to);
            if best.is_none_or(|(highest, _)| gain > highest) && may_take(to) {
                best = Some((gain, *to));
            }
        }
        best
    }
}

fn add(totals: &mut Measures, measures: Measures, sign: f64) {
    totals.iter_mut().zip(measures).for_each(|(total, measure)| *total += sign * measure);
}

fn usable_brokers(image: &Image) -> impl Iterator<Item = NodeId> {
    image.brokers.iter().filter(|(_, broker)| broker.live && !broker.draining).map(|(id, _)| *id)
}

fn partitions(image: &Image) -> impl Iterator<Item = (PartitionId, &Partition)> {
    let topics = image.topics.values();
    topics.flat_map(|topic| topic.indexed().map(|(index, one)| (PartitionId::new(topic.id, index), one)))
}
