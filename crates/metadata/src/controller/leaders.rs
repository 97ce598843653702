//! Elects partition leaders when brokers come and go.

use std::collections::BTreeSet;

use anabranch_api::NodeId;
use anabranch_api::internal::Role;
use anabranch_api::internal::change::Change as Kind;
use anabranch_service::image::Partition;

use super::{Controller, Draft};

impl Controller {
    /// Revisits the partitions of brokers whose sessions began or ended in this draft.
    pub(super) fn elect_leaders(&self, draft: &mut Draft, changed: &[NodeId]) {
        let affected: BTreeSet<_> = changed.iter().flat_map(|&broker| self.holdings.of(broker)).collect();
        for (topic, index) in affected {
            let image = draft.image();
            let is_live = |broker| image.live_node(Role::Broker, broker).is_some();
            let partition = image.topics.get(&topic).and_then(|topic| topic.partition(index).ok());
            if let Some(next) = partition.and_then(|partition| elect(partition, changed, is_live)) {
                draft.push(Kind::Partition(next.to_info(topic, index)));
            }
        }
    }
}

/// The partition's next state, if it differs. Only a replica that is in sync ever leads.
fn elect(partition: &Partition, changed: &[NodeId], is_live: impl Fn(NodeId) -> bool) -> Option<Partition> {
    let mut in_sync_replicas: Vec<_> =
        partition.in_sync_replicas.iter().copied().filter(|&id| is_live(id)).collect();
    let eligible = |id: &NodeId| in_sync_replicas.contains(id);
    let leader =
        partition.leader.filter(eligible).or_else(|| partition.replicas.iter().copied().find(eligible));
    if leader.is_none() {
        // The last in-sync set is kept: it says whom the partition waits for.
        in_sync_replicas.clone_from(&partition.in_sync_replicas);
    }
    // A leader that registered again may have lost its unsynced tail, so its old epoch must end.
    let new_epoch = leader != partition.leader || leader.is_some_and(|id| changed.contains(&id));
    (new_epoch || in_sync_replicas != partition.in_sync_replicas).then(|| Partition {
        replicas: partition.replicas.clone(),
        in_sync_replicas,
        leader,
        leader_epoch: partition.leader_epoch + i32::from(new_epoch),
        partition_epoch: partition.partition_epoch + 1,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_that_is_out_of_sync_never_leads() {
        let [a, b, c] = [1, 2, 3].map(NodeId);
        let (replicas, in_sync_replicas) = (vec![a, b, c], vec![a, c]);
        let first =
            Partition { replicas, in_sync_replicas, leader: Some(a), leader_epoch: 0, partition_epoch: 0 };

        let second = elect(&first, &[a], |id| id != a).unwrap();
        assert_eq!((second.leader, &second.in_sync_replicas, second.leader_epoch), (Some(c), &vec![c], 1));
        let third = elect(&second, &[c], |id| id == b).unwrap();
        assert_eq!((third.leader, &third.in_sync_replicas, third.leader_epoch), (None, &vec![c], 2));
        assert_eq!(elect(&third, &[a], |id| id != c), None);
    }
}
