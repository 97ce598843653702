//! Takes brokers out of service: draining them, removing them, and giving up on their disks.

use std::sync::Arc;

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{AutoMoveState, BrokerConfigs, Node, NodeKey};
use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_cluster::{Image, PartitionId};

use super::leaders::{change_partition, remove_candidate};
use super::operations::{Report, elect_unclean, partition_at, refused};
use super::placement::ReplicaPlacer;
use super::restore::EMPTY_LOG;
use super::{Controller, Draft, invalid, moves, rollbacks};

fn known(image: &Image, id: Option<i32>) -> Result<Arc<Node>> {
    let id = NodeId(id.ok_or_else(|| invalid("the request must name a broker"))?);
    let unknown = || Error::new(ErrorCode::UnknownNode, format!("there is no broker {id}"));
    image.brokers.get(&id).cloned().ok_or_else(unknown)
}

pub(super) fn stopped(image: &Image, id: Option<i32>) -> Result<Arc<Node>> {
    let broker = known(image, id)?;
    if broker.live {
        return Err(refused(format!("broker {} is running; stop it first", broker.id)));
    }
    Ok(broker)
}

/// Whether an operator has accepted that its disk is lost. That lasts until it registers again.
pub(super) fn is_disk_loss_accepted(broker: &Node) -> bool {
    broker.details.as_ref().is_none_or(|details| details.directory_id.is_empty())
}

impl Controller {
    /// Each replica goes to another broker, which takes its place in the order. The internal topics shrink if they
    /// must, since they grow again by themselves.
    pub(super) fn drain(&self, draft: &mut Draft, id: Option<i32>, report: &mut Report) -> Result<()> {
        let broker = known(draft.image(), id)?;
        let id = NodeId(broker.id);
        let auto_move_state = AutoMoveState::Unspecified.into();
        draft.push(Kind::Node(Node { draining: true, auto_move_state, ..Node::clone(&broker) }));
        let image = draft.image().clone();
        let remaining = image.brokers.values().filter(|broker| !broker.draining).count();
        if remaining == 0 {
            return Err(refused(format!(
                "broker {id} cannot be drained, since no other broker would remain"
            )));
        }
        let mut placer = ReplicaPlacer::new(draft, &self.replica_index, &Default::default());
        let mut placing = None;
        for key in self.replica_index.of(id) {
            let topic = &image.topics[&key.topic];
            if placing.replace(topic.id) != Some(topic.id) {
                placer.start_topic(&topic.partitions);
            }
            let mut others: Vec<_> = partition_at(&image, key).target_replicas().collect();
            let Some(place) = others.iter().position(|other| *other == id) else { continue };
            let factor = others.len();
            others.remove(place);
            let mut target = placer.complete(others, factor);
            if target.len() == factor && image.brokers[&target[factor - 1]].live {
                target[place..].rotate_right(1);
            } else if target.len() == factor || !topic.internal {
                return Err(refused(format!(
                    "broker {id} cannot be drained: {}-{} has a replication factor of {factor}, and no other \
                     running broker can take a replica; add a broker, or give it fewer with `anabranch cluster move`",
                    topic.name, key.index
                )));
            }
            moves::start(draft, key, &target)?;
            report.changed(draft.image(), key);
        }
        Ok(())
    }

    pub(super) fn undrain(&self, draft: &mut Draft, id: Option<i32>, report: &mut Report) -> Result<()> {
        let broker = known(draft.image(), id)?;
        if !broker.draining {
            return Ok(());
        }
        // Otherwise a rebuild would take away what this gives back.
        let is_left_alone = !broker.live && draft.image().cluster_version() >= 2;
        let state = if is_left_alone { AutoMoveState::LeftAlone } else { AutoMoveState::Unspecified };
        draft.push(Kind::Node(Node {
            draining: false,
            auto_move_state: state.into(),
            ..Node::clone(&broker)
        }));
        for key in self.replica_index.of(NodeId(broker.id)) {
            let image = draft.image();
            let leaving = &partition_at(draft.image(), key).removing_replicas;
            // A move that also drains another broker goes on.
            if leaving.contains(&NodeId(broker.id)) && !leaving.iter().any(|id| image.brokers[id].draining) {
                moves::cancel(draft, key)?;
                report.changed(draft.image(), key);
            }
        }
        self.reconcile_cluster(draft);
        Ok(())
    }

    pub(super) fn remove_broker(&self, draft: &mut Draft, id: Option<i32>) -> Result<()> {
        let broker = stopped(draft.image(), id)?;
        let id = NodeId(broker.id);
        if let Some(PartitionId { topic, index }) = self.replica_index.of(id).next() {
            return Err(refused(format!(
                "broker {id} still has a replica of {}-{index}; run `anabranch cluster drain {id}` first",
                draft.image().topics[&topic].name
            )));
        }
        if draft.image().broker_configs.contains_key(&id) {
            draft.push(Kind::BrokerConfigs(BrokerConfigs { broker: id.0, ..Default::default() }));
        }
        draft.push(Kind::NodeRemoved(NodeKey { role: broker.role, id: broker.id }));
        Ok(())
    }

    /// No partition waits for this broker's log any more. One that has no other replica starts empty when it returns.
    pub(super) fn accept_disk_loss(&self, draft: &mut Draft, broker: &Node, report: &mut Report) {
        let id = NodeId(broker.id);
        let mut node = broker.clone();
        node.details.iter_mut().for_each(|details| details.directory_id.clear());
        draft.push(Kind::Node(node));
        for key in self.replica_index.of(id) {
            let partition = partition_at(draft.image(), key).clone();
            if !partition.leader_candidates().any(|candidate| candidate == id) {
                continue;
            }
            let mut whole = partition.in_sync_replicas.iter().chain(&partition.eligible_replicas);
            let is_safe = whole.any(|other| *other != id);
            let is_live = |draft: &Draft, other: &NodeId| draft.image().brokers[other].live;
            let is_emptied = |other: &NodeId| partition.emptied_replicas.contains(other);
            if partition.leader_candidates().count() > 1 {
                change_partition(draft, key, |partition| {
                    remove_candidate(partition, id);
                    false
                });
            } else if partition.replicas.len() > 1
                && !draft.image().is_restoring()
                && (partition.replicas.iter().all(|other| !is_live(draft, other) || is_emptied(other))
                    || elect_unclean(draft, key).is_err())
            {
                // All that have anything are down, so each will say where its log ends, and the most complete will lead.
                let is_lost = |other: &NodeId| is_disk_loss_accepted(&draft.image().brokers[other]);
                let with_end = |other: &NodeId| (*other, is_live(draft, other).then_some(EMPTY_LOG));
                let others: Vec<_> =
                    partition.replicas.iter().filter(|other| !is_lost(other)).map(with_end).collect();
                change_partition(draft, key, |partition| {
                    if !others.is_empty() {
                        remove_candidate(partition, id);
                        partition.doubtful_replicas.extend(others);
                    }
                    false
                });
            }
            if !is_safe {
                change_partition(draft, key, |partition| {
                    rollbacks::accept_loss_of(partition, id);
                    false
                });
                report.changed(draft.image(), key);
            }
        }
    }
}
