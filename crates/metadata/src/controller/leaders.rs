//! The rules by which a partition's leader and in-sync set change. `docs/internals/replication.md` says why they are safe.

use std::collections::BTreeMap;

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::proposal::Change as Proposed;
use anabranch_api::internal::{Holding, ProposeRequest, Role};
use anabranch_api::{Error, ErrorCode, NodeId, Result, TopicId};
use anabranch_cluster::PartitionId;
use anabranch_cluster::image::Partition;

use super::{Controller, Draft, rollbacks};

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
pub(super) fn amend(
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
    let is_live = |id| draft.image().live_node(Role::Broker, id).is_some();
    let detects_rollbacks = draft.image().detects_rollbacks();
    let mut next = before.clone();
    let ends_epoch = change(&mut next);
    // A leader that steps down and is chosen again may have a shorter log, so it still gets a new epoch.
    let vacated = next.leader != before.leader;
    // During a restore, a broker that has yet to register may hold a longer log than any that is known.
    if !(draft.image().is_restoring() && super::restore::is_restored(&next)) {
        settle(&mut next, configured, is_live);
        // The last replica in sync may come back wrong, so it goes on alone only once it has asked to.
        let enough_in_sync = next.min_in_sync(configured).max(if detects_rollbacks { 2 } else { 1 });
        if next.in_sync_replicas.len() >= enough_in_sync {
            release_keepers(&mut next);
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
    check_invariants(&before, &next);
    if ends_epoch || next != before {
        next.partition_epoch += 1;
        draft.push(Kind::Partition(next.to_info(topic, index)));
    }
}

fn check_invariants(before: &Partition, next: &Partition) {
    assert!(next.leader_epoch >= before.leader_epoch, "a leader epoch went back: {next:?}");
    assert!(next.keepers().all(|id| next.replicas.contains(&id)), "a keeper is no replica: {next:?}");
    assert!(
        next.leader.is_none_or(|leader| next.in_sync_replicas.contains(&leader)),
        "the leader is not in sync: {next:?}"
    );
    assert!(
        next.leader.is_none() || next.rolled_back_replica.is_none(),
        "a partition leads before an operator has decided: {next:?}"
    );
}

fn settle(partition: &mut Partition, configured: Option<usize>, is_live: impl Fn(NodeId) -> bool) {
    for id in partition.in_sync_replicas.clone().into_iter().filter(|id| !is_live(*id)) {
        step_out(partition, id);
    }
    if partition.leader.is_none() {
        partition.leader = choose_leader(partition, is_live);
        partition.leader.into_iter().for_each(|leader| step_in(partition, leader));
    }
    finish_move(partition, configured);
}

/// From here the high watermark can move, and leave every replica behind that is not in sync.
pub(super) fn release_keepers(partition: &mut Partition) {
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

pub(super) fn step_in(partition: &mut Partition, id: NodeId) {
    if !partition.in_sync_replicas.contains(&id) {
        partition.in_sync_replicas.push(id);
    }
    partition.emptied_replicas.retain(|other| *other != id);
    partition.eligible_replicas.retain(|other| *other != id);
    partition.doubtful_replicas.remove(&id);
}

/// Takes a replica out of the in-sync set, with all that is committed so far.
fn step_out(partition: &mut Partition, id: NodeId) {
    if partition.in_sync_replicas.contains(&id) {
        disown(partition, id);
        partition.eligible_replicas.push(id);
    }
}

/// Stops counting on a replica's log.
pub(super) fn disown(partition: &mut Partition, id: NodeId) {
    partition.in_sync_replicas.retain(|other| *other != id);
    partition.eligible_replicas.retain(|other| *other != id);
    partition.doubtful_replicas.remove(&id);
    partition.leader.take_if(|leader| *leader == id);
}

/// Takes a broker out of a partition, and lets it delete its copy.
pub(super) fn remove_replica(partition: &mut Partition, id: NodeId) {
    disown(partition, id);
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

/// The last replica that is counted on stays so even if it is damaged: clients then hear which file to restore.
fn note_damage(partition: &mut Partition, id: NodeId) {
    if partition.keepers().any(|other| other != id) {
        note_emptied(partition, id);
        disown(partition, id);
    }
}

fn come_back(
    partition: &mut Partition,
    id: NodeId,
    loss: Loss,
    holding: Option<&Holding>,
    is_restoring: bool,
) {
    let end = holding.and_then(|holding| holding.end).map_or((-1, 0), |end| (end.last_epoch, end.offset));
    // After a restore the logs may be ahead of the metadata.
    partition.leader_epoch = partition.leader_epoch.max(if partition.leader.is_none() { end.0 } else { 0 });
    let is_gone = holding.map_or(loss == Loss::Anything, |holding| holding.damaged);
    if is_gone {
        note_emptied(partition, id);
    }
    if !partition.keepers().any(|keeper| keeper == id) {
        return;
    }
    step_out(partition, id);
    // A cut counts even after a clean stop: a log that was offline then was not synced with the others.
    let is_whole = loss == Loss::Nothing && !holding.is_some_and(|holding| holding.cut);
    if !is_whole || partition.doubtful_replicas.contains_key(&id) {
        disown(partition, id);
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
    pub(super) fn elect_leaders(&self, draft: &mut Draft, fenced: &[NodeId]) {
        for key in fenced.iter().flat_map(|&broker| self.holdings.of(broker)) {
            amend(draft, key, |_| false);
        }
    }

    /// Revisits the partitions of a broker whose session began in this draft.
    pub(super) fn welcome(
        &self,
        draft: &mut Draft,
        id: NodeId,
        loss: Loss,
        holdings: &BTreeMap<PartitionId, &Holding>,
    ) {
        let is_restoring = draft.image().is_restoring();
        for key in self.holdings.of(id) {
            amend(draft, key, |partition| {
                come_back(partition, id, loss, holdings.get(&key).copied(), is_restoring);
                false
            });
        }
    }

    /// Makes those of a broker's proposals that still apply.
    pub fn propose(&mut self, draft: &mut Draft, request: ProposeRequest) -> Result<()> {
        self.holdings.catch_up(draft.image());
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
            amend(draft, PartitionId::new(TopicId::try_from(&key.topic_id)?, key.partition), |partition| {
                let leads = partition.leader == Some(sender);
                match proposal.change.filter(|_| proposal.partition_epoch == partition.partition_epoch) {
                    Some(Proposed::InSync(change)) if leads => {
                        for joining in change.joining {
                            let id = NodeId(joining.id);
                            if image.is_current(id, joining.epoch) && partition.replicas.contains(&id) {
                                step_in(partition, id);
                            }
                        }
                        let leaving = change.leaving.into_iter().map(NodeId).filter(|id| *id != sender);
                        leaving.for_each(|id| step_out(partition, id));
                    }
                    Some(Proposed::Successor(id)) if leads => {
                        partition.leader = Some(NodeId(id))
                            .filter(|id| partition.in_sync_replicas.contains(id))
                            .or(Some(sender));
                    }
                    Some(Proposed::Release(_)) if leads => release_keepers(partition),
                    Some(Proposed::Damaged(_)) => note_damage(partition, sender),
                    Some(Proposed::Conflict(end)) if image.detects_rollbacks() => {
                        rollbacks::note_conflict(partition, sender, end)
                    }
                    Some(Proposed::LogEnd(end)) => rollbacks::note_log_end(partition, sender, end),
                    _ => return false,
                }
                true
            });
        }
        rollbacks::note_stored_version(draft, sender, request.stored_version);
        Ok(())
    }
}
