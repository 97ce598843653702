//! The even and sticky assignor.
//!
//! Members keep what they had, and what is left goes to the least loaded subscriber. Partitions then move
//! from the most loaded members until nobody could take one from a member that has two more. Among equally
//! good choices, the one that spreads a topic more widely wins.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::TopicId;
use anabranch_cluster::PartitionId;

use super::Candidate;

/// Spreading is worth only so much search for each partition that is placed.
const TOPICS_COMPARED: usize = 32;
const MEMBERS_COMPARED: usize = 8;

pub(super) fn assign(
    counts: &BTreeMap<TopicId, usize>,
    subscriptions: &[&BTreeSet<TopicId>],
    candidates: &[Candidate<'_>],
) -> Vec<Vec<PartitionId>> {
    let ids: Vec<_> = counts.keys().copied().collect();
    let mut subscribers = vec![Vec::new(); ids.len()];
    for (subscription, topics) in subscriptions.iter().enumerate() {
        topics
            .iter()
            .filter_map(|id| ids.binary_search(id).ok())
            .for_each(|t| subscribers[t].push(subscription));
    }
    let mut taken: Vec<_> = counts.values().map(|&count| vec![false; count]).collect();
    let mut balancer =
        Balancer { subscribers, by_load: vec![BTreeSet::new(); subscriptions.len()], members: Vec::new() };

    for (member, candidate) in candidates.iter().enumerate() {
        let mut state = MemberState { subscription: candidate.subscription, ..MemberState::default() };
        for run in candidate.previous.chunk_by(|a, b| a.topic == b.topic) {
            let Ok(topic) = ids.binary_search(&run[0].topic) else { continue };
            if !subscriptions[state.subscription].contains(&run[0].topic) {
                continue;
            }
            for partition in run {
                if let Some(taken @ false) = taken[topic].get_mut(partition.index as usize) {
                    *taken = true;
                    state.topics.entry(topic).or_default().push(partition.index);
                    state.load += 1;
                }
            }
        }
        balancer.by_load[state.subscription].insert((state.load, member));
        balancer.members.push(state);
    }

    // Topics with the fewest readers go first, since the others can fill in around them.
    let mut order: Vec<_> = (0..ids.len()).filter(|&topic| taken[topic].contains(&false)).collect();
    order.sort_by_cached_key(|&t| {
        balancer.subscribers[t].iter().map(|&s| balancer.by_load[s].len()).sum::<usize>()
    });
    for topic in order {
        for (index, _) in (0..).zip(&taken[topic]).filter(|(_, taken)| !**taken) {
            if let Some(member) = balancer.least_loaded_subscriber(topic) {
                balancer.give(member, topic, index);
            }
        }
    }
    while balancer.even_out() {}

    let partitions = |state: MemberState| {
        let mut all = Vec::with_capacity(state.load);
        for (topic, mut indexes) in state.topics {
            indexes.sort_unstable();
            all.extend(indexes.into_iter().map(|index| PartitionId { topic: ids[topic], index }));
        }
        all
    };
    balancer.members.into_iter().map(partitions).collect()
}

/// A member's partitions so far. Topics and members go by their indexes here.
#[derive(Default)]
struct MemberState {
    subscription: usize,
    load: usize,
    /// No list is empty.
    topics: BTreeMap<usize, Vec<i32>>,
    /// Where the search for a topic to give from begins.
    cursor: usize,
}

impl MemberState {
    fn count(&self, topic: usize) -> usize {
        self.topics.get(&topic).map_or(0, Vec::len)
    }
}

struct Balancer {
    /// For each topic, the subscriptions that include it.
    subscribers: Vec<Vec<usize>>,
    /// For each subscription, its members with their loads.
    by_load: Vec<BTreeSet<(usize, usize)>>,
    members: Vec<MemberState>,
}

impl Balancer {
    /// The least loaded member that subscribes to `topic`.
    fn least_loaded_subscriber(&self, topic: usize) -> Option<usize> {
        let ranks = || self.subscribers[topic].iter().map(|&subscription| &self.by_load[subscription]);
        let least = ranks().filter_map(BTreeSet::first).min()?.0;
        let tied = ranks().flat_map(|rank| rank.iter().take_while(|(load, _)| *load == least));
        tied.take(MEMBERS_COMPARED).map(|&(_, member)| member).min_by_key(|&m| self.members[m].count(topic))
    }

    fn set_load(&mut self, member: usize, load: usize) {
        let state = &mut self.members[member];
        self.by_load[state.subscription].remove(&(state.load, member));
        self.by_load[state.subscription].insert((load, member));
        state.load = load;
    }

    fn give(&mut self, member: usize, topic: usize, index: i32) {
        self.members[member].topics.entry(topic).or_default().push(index);
        self.set_load(member, self.members[member].load + 1);
    }

    fn take(&mut self, member: usize, topic: usize) -> i32 {
        let state = &mut self.members[member];
        let indexes = state.topics.get_mut(&topic).expect("the member has the topic");
        let index = indexes.pop().expect("no list is empty");
        if indexes.is_empty() {
            state.topics.remove(&topic);
        }
        state.cursor = topic + 1;
        self.set_load(member, self.members[member].load - 1);
        index
    }

    /// The topic that `donor` should give a partition of, and to whom.
    fn best_move(&self, donor: usize) -> Option<(usize, usize)> {
        let state = &self.members[donor];
        let topics = state.topics.range(state.cursor..).chain(state.topics.range(..state.cursor));
        let moves = topics.filter_map(|(&topic, _)| Some((topic, self.least_loaded_subscriber(topic)?)));
        let useful = moves.filter(|&(_, taker)| self.members[taker].load + 2 <= state.load);
        useful.take(TOPICS_COMPARED).min_by_key(|&(topic, taker)| {
            let taker = &self.members[taker];
            (taker.load, Reverse(state.count(topic) as isize - taker.count(topic) as isize))
        })
    }

    /// Lets each member give until it cannot, the most loaded first. Says whether anything moved.
    fn even_out(&mut self) -> bool {
        let mut donors: BTreeSet<_> = self.by_load.iter().flatten().copied().collect();
        let Some(&(least, _)) = donors.first() else { return false };
        let mut moved = false;
        while let Some((load, donor)) = donors.pop_last().filter(|&(load, _)| load >= least + 2) {
            let Some((topic, taker)) = self.best_move(donor) else { continue };
            donors.remove(&(self.members[taker].load, taker));
            let index = self.take(donor, topic);
            self.give(taker, topic, index);
            donors.extend([(load - 1, donor), (self.members[taker].load, taker)]);
            moved = true;
        }
        moved
    }
}
