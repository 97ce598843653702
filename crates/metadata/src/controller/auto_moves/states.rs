//! Each broker's [`AutoMoveState`], as registrations and operators change it.

use anabranch_api::NodeId;
use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{AutoMoveState, Node, Role};
use anabranch_api::v1::MoveReason;
use anabranch_cluster::Image;
use anabranch_cluster::image::Partition;

use crate::controller::Draft;

/// Completes the record of a node that is registering. `known` is its last one.
pub(in crate::controller) fn on_registration(image: &Image, known: Option<&Node>, mut node: Node) -> Node {
    let state = match known.map(Node::auto_move_state) {
        _ if node.role() != Role::Broker || image.cluster_version() < 2 => AutoMoveState::Unspecified,
        None if image.topics.is_empty() || image.is_restoring() => AutoMoveState::Unspecified,
        None | Some(AutoMoveState::AwaitsShare) => AutoMoveState::AwaitsShare,
        Some(AutoMoveState::Rebuilding) => {
            node.draining = false;
            AutoMoveState::AwaitsShare
        }
        Some(AutoMoveState::LeftAlone | AutoMoveState::Unspecified) => AutoMoveState::Unspecified,
    };
    node.set_auto_move_state(state);
    node
}

pub(super) fn awaiting_shares(image: &Image) -> Vec<NodeId> {
    let awaiting =
        image.brokers.iter().filter(|(_, node)| node.auto_move_state() == AutoMoveState::AwaitsShare);
    awaiting.map(|(id, _)| *id).collect()
}

pub(super) fn set(draft: &mut Draft, id: NodeId, state: AutoMoveState) {
    let broker = &draft.image().brokers[&id];
    if broker.auto_move_state() != state {
        draft.push(Kind::Node(Node { auto_move_state: state.into(), ..Node::clone(broker) }));
    }
}

/// Counts a broker that is down and has no replicas as drained, so that the cluster is healthy without it.
pub(super) fn retire(draft: &mut Draft, id: NodeId) {
    tracing::info!("broker {id} is down and has no replicas, so it counts as drained until it returns");
    let broker = Node::clone(&draft.image().brokers[&id]);
    draft.push(Kind::Node(Node {
        draining: true,
        auto_move_state: AutoMoveState::Rebuilding.into(),
        ..broker
    }));
}

/// No more replicas go to the brokers that are new now.
pub(in crate::controller) fn stop_balancing(draft: &mut Draft) {
    for id in awaiting_shares(draft.image()) {
        set(draft, id, AutoMoveState::Unspecified);
    }
}

/// An operator is giving a partition `target`. If that undoes an automatic move, the others of its kind do not start.
pub(in crate::controller) fn yield_to_operator(draft: &mut Draft, partition: &Partition, target: &[NodeId]) {
    let kept = partition.removing_replicas.iter().copied().filter(|id| target.contains(id));
    for id in kept {
        let is_rebuilding = draft.image().brokers[&id].auto_move_state() == AutoMoveState::Rebuilding;
        match partition.move_reason {
            MoveReason::Balance => stop_balancing(draft),
            MoveReason::Rebuild if is_rebuilding => set(draft, id, AutoMoveState::LeftAlone),
            MoveReason::Rebuild | MoveReason::Unspecified => {}
        }
    }
}
