//! The rules by which a partition's leader and in-sync set change. `docs/internals/replication.md` says why they are safe.

use std::collections::BTreeMap;

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::proposal::Change as Proposed;
use anabranch_api::internal::{LogReport, ProposeRequest, Role};
use anabranch_api::v1::MoveReason;
use anabranch_api::{Error, ErrorCode, NodeId, Result, TopicId};
use anabranch_cluster::PartitionId;
use anabranch_cluster::image::Partition;

use super::{Controller, Draft, rollbacks, unclean};

/// What a broker that registers may have lost since its last session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Loss {
    Nothing,
    /// It did not stop cleanly. Nothing tells a crash from a snapshot that was taken while the broker ran.
    Unknown,
    /// Its data directory is an older copy.
    RolledBack,
    /// It has another data directory.
    Anything,
}

/// Changes a partition, and then whatever follows from that. `change` says whether the partition's epoch must end
/// even if nothing else is different.
pub(super) fn change_partition(
    draft: &mut Draft,
    PartitionId { topic, index }: PartitionId,
    change: impl FnOnce(&mut Partition) -> bool,
) {
    let Some(before) =
        draft.image().topics.get(&topic).and_then(|topic| topic.partition(index).ok()).cloned()
    else {
        return;
    };
    let configured = draft.config_of(topic).min_insync_replicas;
    // The configs of a restore may be older than the operator's last word.
    let allows_unclean = draft.config_of(topic).unclean_leader_election && !draft.image().is_restoring();
    let is_live = |id| draft.image().live_node(Role::Broker, id).is_some();
    let detects_rollbacks = draft.image().detects_rollbacks();
    let mut next = before.clone();
    let ends_epoch = change(&mut next);
    // A leader that steps down and is chosen again may have a shorter log, so it still gets a new epoch.
    let vacated = next.leader != before.leader;
    // During a restore, a broker that has yet to register may hold a longer log than any that is known.
    if !(draft.image().is_restoring() && super::restore::is_restored(&next)) {
        update_leader_and_isr(&mut next, configured, is_live);
        if next.leader.is_none() && allows_unclean {
            unclean::elect_automatically(&mut next, is_live);
        }
        // The last replica in sync may come back wrong, so it goes on alone only once it has asked to.
        let enough_in_sync = next.min_in_sync(configured).max(if detects_rollbacks { 2 } else { 1 });
        if next.in_sync_replicas.len() >= enough_in_sync {
            clear_elr(&mut next);
        }
    }
    if detects_rollbacks && next.leader.is_some() {
        // These copy from the leader, which may count on them if its metadata is old. They say again where they end
        // once there is no leader.
        next.doubtful_replicas.values_mut().for_each(|end| *end = None);
    }
    if !detects_rollbacks {
        next.unclean_leader_epoch = 0;
    }
    if vacated || next.leader != before.leader {
        next.leader_epoch = next.leader_epoch.max(before.leader_epoch) + 1;
        next.successor = None;
    }
    next.successor.take_if(|id| !next.in_sync_replicas.contains(id));
    if !next.is_moving() {
        next.move_reason = MoveReason::Unspecified;
    }
    check_invariants(&before, &next);
    if ends_epoch || next != before {
        next.partition_epoch += 1;
        draft.push(Kind::Partition(next.to_info(topic, index)));
    }
}

fn check_invariants(before: &Partition, next: &Partition) {
    assert!(next.leader_epoch >= before.leader_epoch, "a leader epoch went back: {next:?}");
    assert!(
        next.leader_candidates().all(|id| next.replicas.contains(&id)),
        "a leader candidate is no replica: {next:?}"
    );
    assert!(
        next.leader.is_none_or(|leader| next.in_sync_replicas.contains(&leader)),
        "the leader is not in sync: {next:?}"
    );
    assert!(
        next.leader.is_none() || next.rolled_back_replica.is_none(),
        "a partition leads before an operator has decided: {next:?}"
    );
}

/// Removes fenced brokers from the ISR, elects a leader if there is none, and completes a reassignment that is ready.
fn update_leader_and_isr(
    partition: &mut Partition,
    configured: Option<usize>,
    is_live: impl Fn(NodeId) -> bool,
) {
    for id in partition.in_sync_replicas.clone().into_iter().filter(|id| !is_live(*id)) {
        move_to_elr(partition, id);
    }
    if partition.leader.is_none() {
        partition.leader = choose_leader(partition, is_live);
        partition.leader.into_iter().for_each(|leader| add_to_isr(partition, leader));
    }
    finish_move(partition, configured);
}

/// Empties the ELR and the last known ELR (KIP-966). The high watermark may then move past replicas outside the ISR.
pub(super) fn clear_elr(partition: &mut Partition) {
    partition.eligible_replicas.clear();
    partition.doubtful_replicas.clear();
}

fn choose_leader(partition: &Partition, is_live: impl Fn(NodeId) -> bool) -> Option<NodeId> {
    let mut live = partition.replicas.iter().copied().filter(|id| is_live(*id));
    let doubtful = &partition.doubtful_replicas;
    if partition.rolled_back_replica.is_some() {
        None
    } else if !partition.in_sync_replicas.is_empty() {
        live.find(|id| partition.in_sync_replicas.contains(id))
    } else if !partition.eligible_replicas.is_empty() {
        live.find(|id| partition.eligible_replicas.contains(id))
    } else if doubtful.values().all(Option::is_some) {
        let longest = doubtful.values().max()?;
        live.find(|id| doubtful.get(id) == Some(longest))
    } else {
        None
    }
}

/// The leader hands over by itself if it is to go, so that none of its writes is left behind.
fn finish_move(partition: &mut Partition, configured: Option<usize>) {
    let is_in_sync = |id: &NodeId| partition.in_sync_replicas.contains(id);
    let target = Partition { replicas: partition.target_replicas().collect(), ..Partition::default() };
    let is_ready = partition.is_moving()
        && partition.adding_replicas.iter().all(is_in_sync)
        && partition.leader.is_some_and(|leader| target.replicas.contains(&leader))
        && target.replicas.iter().filter(|id| is_in_sync(id)).count() >= target.min_in_sync(configured);
    if is_ready {
        partition.adding_replicas.clear();
        partition.removing_replicas.clone().into_iter().for_each(|id| remove_replica(partition, id));
    }
}

pub(super) fn add_to_isr(partition: &mut Partition, id: NodeId) {
    if !partition.in_sync_replicas.contains(&id) {
        partition.in_sync_replicas.push(id);
    }
    partition.emptied_replicas.retain(|other| *other != id);
    partition.eligible_replicas.retain(|other| *other != id);
    partition.doubtful_replicas.remove(&id);
}

/// Moves a replica from the ISR to the ELR, since it has every record that is committed so far.
fn move_to_elr(partition: &mut Partition, id: NodeId) {
    if partition.in_sync_replicas.contains(&id) {
        remove_candidate(partition, id);
        partition.eligible_replicas.push(id);
    }
}

/// Removes a replica from the ISR, the ELR and the last known ELR, and as leader.
pub(super) fn remove_candidate(partition: &mut Partition, id: NodeId) {
    partition.in_sync_replicas.retain(|other| *other != id);
    partition.eligible_replicas.retain(|other| *other != id);
    partition.doubtful_replicas.remove(&id);
    partition.leader.take_if(|leader| *leader == id);
}

/// Takes a broker out of a partition, and lets it delete its copy.
pub(super) fn remove_replica(partition: &mut Partition, id: NodeId) {
    remove_candidate(partition, id);
    for list in [&mut partition.replicas, &mut partition.adding_replicas, &mut partition.removing_replicas] {
        list.retain(|other| *other != id);
    }
    partition.emptied_replicas.retain(|other| *other != id);
    partition.former_replicas.push(id);
}

fn note_emptied(partition: &mut Partition, id: NodeId) {
    if partition.replicas.contains(&id) && !partition.emptied_replicas.contains(&id) {
        partition.emptied_replicas.push(id);
    }
}

/// The last leader candidate stays one even if it is damaged: clients then hear which file to restore.
fn note_damage(partition: &mut Partition, id: NodeId) {
    if partition.leader_candidates().any(|other| other != id) {
        note_emptied(partition, id);
        remove_candidate(partition, id);
    }
}

/// Decides whether the replica of a broker that has registered again is still a leader candidate.
fn rejoin_replica(
    partition: &mut Partition,
    id: NodeId,
    loss: Loss,
    log_report: Option<&LogReport>,
    is_restoring: bool,
) {
    let end =
        log_report.and_then(|log_report| log_report.end).map_or((-1, 0), |end| (end.last_epoch, end.offset));
    // After a restore the logs may be ahead of the metadata.
    partition.leader_epoch = partition.leader_epoch.max(if partition.leader.is_none() { end.0 } else { 0 });
    let is_gone = log_report.map_or(loss == Loss::Anything, |log_report| log_report.damaged);
    if is_gone {
        note_emptied(partition, id);
    }
    if !partition.leader_candidates().any(|candidate| candidate == id) {
        return;
    }
    move_to_elr(partition, id);
    // A cut counts even after a clean stop: a log that was offline then was not synced with the others.
    let is_whole = loss == Loss::Nothing && !log_report.is_some_and(|log_report| log_report.cut);
    if !is_whole || partition.doubtful_replicas.contains_key(&id) {
        remove_candidate(partition, id);
        partition.doubtful_replicas.insert(id, Some(end));
    }
    if is_gone {
        note_damage(partition, id);
    }
    match loss {
        Loss::RolledBack if is_restoring => rollbacks::note_older_copy_in_restore(partition, id),
        Loss::RolledBack => rollbacks::note_older_copy(partition, id, end),
        _ => {}
    }
}

impl Controller {
    /// Revisits the partitions of brokers whose sessions ended in this draft.
    pub(super) fn handle_brokers_fenced(&self, draft: &mut Draft, fenced: &[NodeId]) {
        for key in fenced.iter().flat_map(|&broker| self.replica_index.of(broker)) {
            change_partition(draft, key, |_| false);
        }
    }

    /// Revisits the partitions of a broker whose session began in this draft.
    pub(super) fn handle_broker_registered(
        &self,
        draft: &mut Draft,
        id: NodeId,
        loss: Loss,
        log_reports: &BTreeMap<PartitionId, &LogReport>,
    ) {
        let is_restoring = draft.image().is_restoring();
        for key in self.replica_index.of(id) {
            change_partition(draft, key, |partition| {
                rejoin_replica(partition, id, loss, log_reports.get(&key).copied(), is_restoring);
                false
            });
        }
    }

    /// Makes those of a broker's proposals that still apply.
    pub fn propose(&mut self, draft: &mut Draft, request: ProposeRequest) -> Result<()> {
        self.replica_index.catch_up(draft.image());
        let image = draft.image().clone();
        let session = request.broker.unwrap_or_default();
        let sender = NodeId(session.id);
        if !image.is_current(sender, session.epoch) {
            return Err(Error::new(
                ErrorCode::NodeFenced,
                format!("the session of broker {sender} has ended"),
            ));
        }
        for proposal in request.proposals {
            let key = proposal.partition.unwrap_or_default();
            change_partition(
                draft,
                PartitionId::new(TopicId::try_from(&key.topic_id)?, key.partition),
                |partition| {
                    let leads = partition.leader == Some(sender);
                    match proposal.change.filter(|_| proposal.partition_epoch == partition.partition_epoch) {
                        Some(Proposed::InSync(change)) if leads => {
                            for joining in change.joining {
                                let id = NodeId(joining.id);
                                if image.is_current(id, joining.epoch) && partition.replicas.contains(&id) {
                                    add_to_isr(partition, id);
                                }
                            }
                            let leaving = change.leaving.into_iter().map(NodeId).filter(|id| *id != sender);
                            leaving.for_each(|id| move_to_elr(partition, id));
                        }
                        Some(Proposed::Successor(id)) if leads => {
                            partition.leader = Some(NodeId(id))
                                .filter(|id| partition.in_sync_replicas.contains(id))
                                .or(Some(sender));
                        }
                        Some(Proposed::Release(_)) if leads => clear_elr(partition),
                        Some(Proposed::Damaged(_)) => note_damage(partition, sender),
                        Some(Proposed::Conflict(end)) if image.detects_rollbacks() => {
                            rollbacks::note_conflict(partition, sender, end)
                        }
                        Some(Proposed::LogEnd(end)) => rollbacks::note_log_end(partition, sender, end),
                        _ => return false,
                    }
                    true
                },
            );
        }
        rollbacks::note_stored_version(draft, sender, request.stored_version);
        Ok(())
    }
}
