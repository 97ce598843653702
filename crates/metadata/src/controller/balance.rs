//! Evens out replicas and preferred leaders, within each topic and then over the cluster.
//!
//! A replica goes from a broker that has more than its share to one that has less, so little data is copied.
//! Changing a preferred leader copies nothing.

use std::collections::BTreeMap;

use anabranch_api::{NodeId, Result, TopicId};
use anabranch_cluster::{Image, PartitionId};

use super::leaders::change_partition;
use super::operations::Report;
use super::placement::keeps_rack_spread;
use super::{Draft, auto_moves, moves};

/// How often pairs of brokers are evened out, where not all can have their share.
const MAX_PAIRWISE_ROUNDS: usize = 8;

type Counts = BTreeMap<NodeId, usize>;

/// What is being evened out.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Measure {
    Replicas,
    Leaders,
}

struct Plan {
    topic: TopicId,
    /// Each partition's replicas, and whether they may change. One that is moving already is left alone.
    partitions: Vec<(Vec<NodeId>, bool)>,
}

struct Balancer<'a> {
    image: &'a Image,
    measure: Measure,
    /// It has an entry for each broker that takes part.
    in_cluster: Counts,
}

pub(super) fn balance(draft: &mut Draft, report: &mut Report) -> Result<()> {
    // The cluster's own balancing would undo some of this.
    auto_moves::stop_balancing(draft);
    let image = draft.image().clone();
    let plan = |topic: &TopicId| {
        let partitions = image.topics[topic].partitions.iter();
        let partitions =
            partitions.map(|one| (one.target_replicas().collect(), !one.is_moving() && one.leader.is_some()));
        Plan { topic: *topic, partitions: partitions.collect() }
    };
    let mut plans: Vec<_> = image.topic_ids.values().map(plan).collect();
    for measure in [Measure::Replicas, Measure::Leaders] {
        let brokers = image.brokers.iter().filter(|(_, broker)| broker.live && !broker.draining);
        let mut balancer =
            Balancer { image: &image, measure, in_cluster: brokers.map(|(id, _)| (*id, 0)).collect() };
        balancer.in_cluster = balancer.count(&plans);
        balancer.even_out(&mut plans);
    }
    for Plan { topic, partitions } in plans {
        for ((index, present), (target, _)) in image.topics[&topic].indexed().zip(partitions) {
            let id = PartitionId::new(topic, index);
            if present.is_pinned && !present.is_moving() {
                change_partition(draft, id, |partition| {
                    partition.is_pinned = false;
                    false
                });
            }
            if !present.target_replicas().eq(target.iter().copied()) {
                moves::start(draft, id, &target)?;
                report.changed(draft.image(), id);
            }
        }
    }
    Ok(())
}

/// The mean, rounded up and then down. First the brokers above it give, and then those below it are filled.
fn thresholds(counts: &Counts) -> [usize; 2] {
    let total = counts.values().sum::<usize>();
    let brokers = counts.len().max(1);
    [total.div_ceil(brokers), total / brokers]
}

impl Balancer<'_> {
    fn held<'a>(&self, replicas: &'a [NodeId]) -> &'a [NodeId] {
        if self.measure == Measure::Leaders { &replicas[..1] } else { replicas }
    }

    fn count(&self, plans: &[Plan]) -> Counts {
        let mut counts: Counts = self.in_cluster.keys().map(|id| (*id, 0)).collect();
        for id in plans.iter().flat_map(|plan| &plan.partitions).flat_map(|(replicas, _)| self.held(replicas))
        {
            counts.entry(*id).and_modify(|count| *count += 1);
        }
        counts
    }

    fn even_out(&mut self, plans: &mut [Plan]) {
        for plan in plans.iter_mut() {
            for threshold in thresholds(&self.count(std::slice::from_ref(plan))) {
                self.sweep(plan, |(from, _), (to, _)| from > threshold && to < threshold);
            }
            // Racks may keep two brokers from the topic's mean, and they can still be even with each other.
            self.sweep(plan, |(from, _), (to, _)| from > to + 1);
        }
        for threshold in thresholds(&self.in_cluster) {
            for plan in plans.iter_mut() {
                self.sweep(plan, |from, to| from.0 > to.0 && from.1 > threshold && to.1 < threshold);
            }
        }
        // Racks may keep a broker from its share, and one may have no partition in common with those that lead most.
        for _ in 0..MAX_PAIRWISE_ROUNDS {
            let before = self.in_cluster.clone();
            for plan in plans.iter_mut() {
                self.sweep(plan, |from, to| from.0 > to.0 && from.1 > to.1 + 1);
            }
            if self.in_cluster == before {
                break;
            }
        }
    }

    /// Makes each change to a topic that `helps`, which sees what two brokers have in the topic and in the cluster.
    fn sweep(&mut self, plan: &mut Plan, helps: impl Fn((usize, usize), (usize, usize)) -> bool) {
        let mut in_topic = self.count(std::slice::from_ref(plan));
        let mut least = self.least(&in_topic);
        for (replicas, _) in plan.partitions.iter_mut().filter(|(_, is_free)| *is_free) {
            for _ in 0..self.held(replicas).len() {
                let load = |id: &NodeId| Some((*in_topic.get(id)?, self.in_cluster[id]));
                let givers = self.held(replicas).iter().enumerate();
                let choices = givers.filter_map(|(place, from)| {
                    let giver = load(from).filter(|giver| helps(*giver, least))?;
                    let takers = self.in_cluster.keys().filter_map(|to| Some((load(to)?, *to)));
                    let takers =
                        takers.filter(|(taker, to)| helps(giver, *taker) && self.fits(replicas, *from, *to));
                    Some((giver, place, takers.min()?.1))
                });
                let Some((_, place, to)) = choices.max() else { break };
                let from = replicas[place];
                match replicas.iter().position(|id| *id == to) {
                    Some(other) => replicas.swap(place, other),
                    None => replicas[place] = to,
                }
                for counts in [&mut in_topic, &mut self.in_cluster] {
                    counts.entry(from).and_modify(|count| *count -= 1);
                    counts.entry(to).and_modify(|count| *count += 1);
                }
                least = self.least(&in_topic);
            }
        }
    }

    /// No broker has less, so one that could not give to this has no taker to look for.
    fn least(&self, in_topic: &Counts) -> (usize, usize) {
        let least = |counts: &Counts| counts.values().copied().min().unwrap_or(0);
        (least(in_topic), least(&self.in_cluster))
    }

    fn fits(&self, replicas: &[NodeId], from: NodeId, to: NodeId) -> bool {
        match self.measure {
            Measure::Leaders => replicas.contains(&to),
            Measure::Replicas => keeps_rack_spread(self.image, replicas, from, to),
        }
    }
}
