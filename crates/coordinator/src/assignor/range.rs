//! Gives each subscriber of a topic one run of its partitions. Topics with the same subscribers and the same
//! partition count are thus split alike, which a join across them needs.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::TopicId;
use anabranch_cluster::PartitionId;

use super::Candidate;

pub(super) fn assign(
    counts: &BTreeMap<TopicId, usize>,
    subscriptions: &[&BTreeSet<TopicId>],
    candidates: &[Candidate<'_>],
) -> Vec<Vec<PartitionId>> {
    let mut order: Vec<_> = (0..candidates.len()).collect();
    order.sort_by_key(|&member| candidates[member].rank);
    let mut targets = vec![Vec::new(); candidates.len()];
    for (&topic, &count) in counts {
        let reads: Vec<_> = subscriptions.iter().map(|topics| topics.contains(&topic)).collect();
        let subscribers: Vec<_> =
            order.iter().filter(|&&member| reads[candidates[member].subscription]).collect();
        let mut partitions = (0..).map(|index| PartitionId { topic, index });
        for (place, &&member) in subscribers.iter().enumerate().take(count) {
            let length = count / subscribers.len() + usize::from(place < count % subscribers.len());
            targets[member].extend(partitions.by_ref().take(length));
        }
    }
    targets
}
