//! What brokers ask each other once they have lost the metadata service: whether they still lead their partitions.

use std::collections::BTreeSet;

use anabranch_api::internal::{
    ConfirmLeadershipRequest, ConfirmLeadershipResponse, FollowedPartition, NewerMetadata,
};
use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_cluster::Image;

use super::Replicas;
use crate::partition::Leader;

/// Besides its followers, a broker asks at most this many others, to learn whether it is cut off.
const MAX_OTHER_PEERS: usize = 8;

impl Replicas {
    /// The question, and whom to ask it now. Call it about twice a second.
    pub fn confirmations_to_ask(&self) -> Option<(ConfirmLeadershipRequest, BTreeSet<NodeId>)> {
        if !self.leader_lease.needs_confirmations() {
            return None;
        }
        let image = self.image();
        let mut peers: BTreeSet<_> = self.live_peers(&image).take(MAX_OTHER_PEERS).collect();
        for partition in self.all() {
            partition.as_leader(|leader: &Leader| peers.extend(leader.possible_successors()));
        }
        let request = ConfirmLeadershipRequest {
            cluster_id: image.cluster_id().to_owned(),
            broker_id: self.id.0,
            broker_epoch: self.last_epoch(),
            image_version: image.version,
        };
        Some((request, peers))
    }

    /// From the next id on, so that not every broker asks the same ones.
    fn live_peers(&self, image: &Image) -> impl Iterator<Item = NodeId> {
        let brokers = image.brokers.range(self.id..).chain(image.brokers.range(..self.id));
        brokers.filter(|(id, node)| node.live && **id != self.id).map(|(id, _)| *id)
    }

    /// Answers a peer's question.
    pub fn confirm_leadership(
        &self,
        request: &ConfirmLeadershipRequest,
    ) -> Result<ConfirmLeadershipResponse> {
        let image = self.applied_image();
        if request.cluster_id != image.cluster_id() {
            let message = format!(
                "broker {} belongs to cluster {}, not {}",
                self.id,
                image.cluster_id(),
                request.cluster_id
            );
            return Err(Error::new(ErrorCode::NodeRefused, message));
        }
        if image.version <= request.image_version {
            return Ok(ConfirmLeadershipResponse { newer: None });
        }
        let caller = NodeId(request.broker_id);
        let followed = self.all().into_iter().filter_map(|partition| {
            let state = image.topics.get(&partition.id.topic)?.partition(partition.id.index).ok()?;
            let followed =
                FollowedPartition { partition: Some(partition.id.into()), leader_epoch: state.leader_epoch };
            (state.leader == Some(caller)).then_some(followed)
        });
        let session_has_ended = !image.is_current(caller, request.broker_epoch);
        Ok(ConfirmLeadershipResponse {
            newer: Some(NewerMetadata { session_has_ended, followed: followed.collect() }),
        })
    }

    /// Takes a peer's answer to a question that was sent at this time, by the steady clock.
    pub fn record_confirmation(&self, peer: NodeId, sent_ms: i64, response: ConfirmLeadershipResponse) {
        self.leader_lease.record_confirmation(peer, sent_ms, response);
    }

    /// Why this broker's metadata would send clients to it in vain, if it would.
    pub(crate) fn cut_off_cause(&self) -> Option<&'static str> {
        self.leader_lease.cut_off_cause().filter(|_| self.live_peers(&self.image()).next().is_some())
    }
}
