//! Replicas that come back without records that they had committed, and an operator's decision to give those up.

use anabranch_api::NodeId;
use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{LogEnd, Node, RegisterRequest};
use anabranch_cluster::PartitionId;
use anabranch_cluster::image::Partition;

use super::Draft;
use super::leaders::{change_partition, remove_candidate};

/// Whether a broker's directory has seen less of the metadata than it once had.
pub(super) fn is_older_copy(known: &Node, request: &RegisterRequest) -> bool {
    request.stored_version.is_some_and(|stored| stored < known.stored_version)
}

/// Remembers how much a broker's directory has seen: once in each session, and along with any change that the broker
/// has proposed in this draft. So a copy from before a broker went on alone is always noticed.
pub(super) fn note_stored_version(draft: &mut Draft, broker: NodeId, stored_version: u64) {
    let node = &draft.image().brokers[&broker];
    // A lower one was read at the start, perhaps from a page that never reached the disk.
    let is_of_this_session = (node.epoch..=draft.image().version).contains(&stored_version);
    let is_due = node.stored_version < node.epoch || draft.version_so_far() > draft.image().version;
    if draft.image().detects_rollbacks()
        && is_of_this_session
        && is_due
        && stored_version > node.stored_version
    {
        draft.push(Kind::Node(Node { stored_version, ..Node::clone(node) }));
    }
}

/// A leader candidate is an older copy, which ends at `end`.
pub(super) fn note_older_copy(partition: &mut Partition, id: NodeId, end: (i32, i64)) {
    if partition.leader_candidates().all(|candidate| candidate == id) {
        wait_for_operator(partition, id);
        partition.doubtful_replicas.insert(id, Some(end));
    } else if partition.rolled_back_replica.is_none() {
        remove_candidate(partition, id);
    }
}

/// The same during a restore. It stays a candidate, since the restored metadata may be wrong about the others.
pub(super) fn note_older_copy_in_restore(partition: &mut Partition, id: NodeId) {
    let Some(before) = &mut partition.before_restore else { return };
    if before.leader_candidates == [id.0] {
        partition.rolled_back_replica = Some(id);
    }
    before.leader_candidates.retain(|candidate| *candidate != id.0);
}

/// A follower has committed records that its leader lacks.
pub(super) fn note_conflict(partition: &mut Partition, follower: NodeId, end: LogEnd) {
    if let Some(leader) = partition.leader
        && partition.replicas.contains(&follower)
        && !partition.has_given_up(end.last_epoch)
    {
        wait_for_operator(partition, leader);
    }
}

/// No replica is known to be whole. Each is to say where its log ends, so that an unclean election can choose.
fn wait_for_operator(partition: &mut Partition, rolled_back: NodeId) {
    for id in partition.replicas.clone() {
        remove_candidate(partition, id);
        partition.doubtful_replicas.insert(id, None);
    }
    partition.rolled_back_replica = Some(rolled_back);
}

pub(super) fn note_log_end(partition: &mut Partition, id: NodeId, end: LogEnd) {
    if let Some(unknown @ None) = partition.doubtful_replicas.get_mut(&id) {
        *unknown = Some((end.last_epoch, end.offset));
    }
}

/// Lets the followers cut whatever the next leader lacks.
pub(super) fn accept_loss(partition: &mut Partition) {
    partition.unclean_leader_epoch = partition.leader_epoch + 1;
    partition.rolled_back_replica = None;
}

/// An operator has given up the disk of a broker that may have had the only whole replica.
pub(super) fn accept_loss_of(partition: &mut Partition, broker: NodeId) {
    if partition.rolled_back_replica.is_none_or(|id| id == broker) {
        accept_loss_so_far(partition);
    }
}

/// As [`accept_loss`], for the present leader if there is one.
fn accept_loss_so_far(partition: &mut Partition) {
    match partition.leader {
        Some(_) => partition.unclean_leader_epoch = partition.leader_epoch,
        None => accept_loss(partition),
    }
}

/// Version 1 records no unclean election, and a replica that is out of sync may have missed one.
pub(super) fn accept_unrecorded_losses(draft: &mut Draft) {
    let image = draft.image().clone();
    for topic in image.topics.values() {
        for (index, _) in topic.indexed().filter(|(_, one)| one.in_sync_replicas.len() < one.replicas.len()) {
            change_partition(draft, PartitionId::new(topic.id, index), |partition| {
                accept_loss_so_far(partition);
                false
            });
        }
    }
}
