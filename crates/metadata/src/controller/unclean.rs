//! Unclean elections, in which a replica that may lack committed records leads, and those records are given up.

use anabranch_api::NodeId;
use anabranch_cluster::image::Partition;

use super::leaders::{add_to_isr, clear_elr};
use super::rollbacks;

/// The live replica with the most complete log, as far as that is known.
pub(super) fn best_replica(partition: &Partition, is_live: impl Fn(NodeId) -> bool) -> Option<NodeId> {
    let rank = |id: &NodeId| {
        let end = partition.doubtful_replicas.get(id).copied().flatten();
        // A log that is known to be empty is worse than one of which nothing is known.
        (!is_known_empty(partition, *id), end, !partition.adding_replicas.contains(id))
    };
    partition.replicas.iter().rev().copied().filter(|id| is_live(*id)).max_by_key(rank)
}

fn is_known_empty(partition: &Partition, id: NodeId) -> bool {
    let end = partition.doubtful_replicas.get(&id).copied().flatten();
    end.is_some_and(|(_, offset)| offset == 0) || partition.emptied_replicas.contains(&id)
}

pub(super) fn elect(partition: &mut Partition, chosen: NodeId) {
    // The others may have records that the new leader lacks, and must never lead with them.
    clear_elr(partition);
    rollbacks::accept_loss(partition);
    partition.leader = Some(chosen);
    add_to_isr(partition, chosen);
}

/// What `unclean.leader.election.enable` does for a partition that no clean election gave a leader. It waits until the
/// live replicas have said where their logs end. It takes neither one that lost its whole log nor one that a
/// reassignment is adding, since all the others would then drop their logs.
pub(super) fn elect_automatically(partition: &mut Partition, is_live: impl Fn(NodeId) -> bool) {
    let awaits_report = partition.doubtful_replicas.iter().any(|(id, end)| end.is_none() && is_live(*id));
    let may_lead = |id| {
        is_live(id) && !partition.emptied_replicas.contains(&id) && !partition.adding_replicas.contains(&id)
    };
    if let Some(chosen) = best_replica(partition, may_lead).filter(|_| !awaits_report) {
        elect(partition, chosen);
    }
}
