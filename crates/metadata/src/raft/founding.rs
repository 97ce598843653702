//! Forms a cluster from empty nodes, and keeps an empty node, or an older copy of one, from harming it.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anabranch_api::{Error, internal as pb};
use anabranch_transport::Backoff;
use futures_util::future::join_all;
use openraft::async_runtime::WatchReceiver;

use super::network::Connections;
use super::quorum::Quorum;
use super::types::Store;
use super::{Node, progress, wire};

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const VETTING_INTERVAL: Duration = Duration::from_millis(20);

impl Node {
    /// Returns once this node belongs to a cluster, or Raft has stopped.
    ///
    /// The node with the lowest id founds it, once every peer has answered that it is empty too. The
    /// others probe only to say what they wait for.
    pub(crate) async fn found_or_join(&self) {
        let mut backoff = Backoff::default();
        let mut reported = None;
        while self.raft.is_initialized().await == Ok(false) {
            let founder = self.peer_ids()[0];
            let reason = match self.probe_empty_peers().await {
                Ok(members) if founder == self.member.node_id => match self.raft.initialize(members).await {
                    Ok(()) => return,
                    Err(error) => error.to_string(),
                },
                Ok(_) => format!("metadata node {founder} has yet to found it"),
                Err(reason) => reason,
            };
            if reported.as_ref() != Some(&reason) {
                tracing::warn!("this metadata node is empty and waits for its cluster: {reason}");
                reported = Some(reason);
            }
            backoff.wait().await;
        }
    }

    /// Lets this node stand for election, once that is safe.
    ///
    /// A sole voter asks nobody for a vote, so the check of [`Vetting`](super::vetting::Vetting) is made here: its
    /// directory may be a copy from before the quorum grew. A node that is catching up waits too, since the log that it
    /// replays may name an earlier store of its id as the sole voter.
    pub(crate) async fn allow_elections(&self) {
        if self.is_alone() {
            return;
        }
        let id = self.member.node_id;
        let mut metrics = self.raft.server_metrics();
        while metrics.borrow_watched().membership_config.membership().get_node(&id) != Some(&self.log.store())
        {
            if metrics.changed().await.is_err() {
                return;
            }
        }
        let is_sole_voter = || self.quorum().voters == [id].into();
        while is_sole_voter() && !self.vetting.may_stand_for_election() {
            tokio::time::sleep(VETTING_INTERVAL).await;
        }
        self.raft.runtime_config().elect(true);
        if is_sole_voter() {
            // It fails only if Raft has stopped, which `failure` reports.
            let _ = self.raft.trigger().elect(false).await;
        }
    }

    /// Every node's store if all are empty, or else what stands in the way.
    async fn probe_empty_peers(&self) -> Result<BTreeMap<u64, Store>, String> {
        let mut members = BTreeMap::from([(self.member.node_id, Store(self.member.store_id))]);
        for (id, connections) in self.peers.iter() {
            let answer = self.probe_peer(id, connections).await?;
            let peer = format!("metadata node {id} at {}", connections.address);
            if answer.peer_ids != self.peer_ids() {
                let theirs = &answer.peer_ids;
                return Err(format!(
                    "{peer} has nodes {theirs:?} in its --peers; give every node the same list"
                ));
            }
            if !answer.empty && may_count_in(&answer, self.member) {
                return Err(format!("{peer} has joined it, and its leader has yet to call this node"));
            }
            if !answer.empty && is_complete_without(&answer, self.member.node_id) {
                return Err(format!(
                    "{peer} already belongs to one, and this node has yet to be added to it"
                ));
            }
            if !answer.empty {
                return Err(format!(
                    "{peer} already belongs to one. If this node has lost its data directory, it stays out until \
                     you run `anabranch cluster replace-metadata {}`",
                    self.member.node_id
                ));
            }
            // Any of them may be the first to lead.
            if answer.backup_fingerprint != self.backup_fingerprint {
                return Err(format!(
                    "{peer} and this node differ in what they restore; give each an empty directory, and run \
                     `anabranch cluster restore` on it with the same file"
                ));
            }
            members.insert(id, Store(answer.member.unwrap_or_default().store_id));
        }
        Ok(members)
    }

    /// Asks each peer how far it has seen this node get, until each has answered. Returns only if this node's directory
    /// turns out to be an older copy, then or later.
    pub(crate) async fn gone_back(&self, data_dir: PathBuf) -> io::Error {
        let ask = async |(id, connections)| {
            let mut backoff = Backoff::default();
            let mut answer = self.probe_peer(id, connections).await;
            self.vetting.peer_was_asked();
            while answer.is_err() {
                backoff.wait().await;
                answer = self.probe_peer(id, connections).await;
            }
            self.vetting.peer_has_answered();
        };
        let mut went_back = std::pin::pin!(self.vetting.progress.until_gone_back());
        tokio::select! {
            () = &mut went_back => {}
            _ = join_all(self.peers.iter().map(ask)) => went_back.await,
        }
        let condemned = tokio::task::spawn_blocking(move || progress::condemn(&data_dir)).await;
        condemned.unwrap_or_else(io::Error::other)
    }

    /// A peer's answer, if it is who `--peers` says, or else what is wrong.
    pub(super) async fn probe_peer(
        &self,
        id: u64,
        connections: &Connections,
    ) -> Result<pb::ProbeResponse, String> {
        let fault = |why: String| format!("metadata node {id} at {} {why}", connections.address);
        let mut client = connections.control.clone();
        let answer = tokio::time::timeout(PROBE_TIMEOUT, client.probe(pb::ProbeRequest {}))
            .await
            .map_err(|_| fault("does not answer".to_owned()))?
            .map_err(|status| fault(format!("cannot be reached: {}", Error::from(status))))?
            .into_inner();
        self.vetting.progress.hear(&answer.progress);
        let member = answer.member.unwrap_or_default();
        if member.node_id != id {
            Err(fault(format!("says that it is node {}; check --peers", member.node_id)))
        } else {
            Ok(answer)
        }
    }
}

/// Whether a peer's cluster has this very store as a member, or is so new that the peer does not yet know its members.
/// A node that has lost its directory has a new store, which no cluster knows.
fn may_count_in(answer: &pb::ProbeResponse, own: pb::RaftMember) -> bool {
    let membership = answer.membership.as_ref();
    membership.is_some_and(|membership| membership.members.is_empty() || membership.members.contains(&own))
}

/// Whether a peer's cluster has a whole quorum, of other nodes than `id`.
pub(super) fn is_complete_without(answer: &pb::ProbeResponse, id: u64) -> bool {
    let membership = answer.membership.clone().and_then(|one| wire::decode_membership(one).ok());
    membership.is_some_and(|membership| !Quorum::new(&membership, [id]).non_members().is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_a_stranger_only_to_a_cluster_that_does_not_know_its_store() {
        let own = pb::RaftMember { node_id: 2, store_id: 7 };
        let answer = |members: &[pb::RaftMember]| pb::ProbeResponse {
            membership: Some(pb::RaftMembership { members: members.to_vec(), ..Default::default() }),
            ..Default::default()
        };
        assert!(may_count_in(&answer(&[own]), own));
        assert!(may_count_in(&answer(&[]), own));
        assert!(!may_count_in(&answer(&[pb::RaftMember { store_id: 8, ..own }]), own));
        assert!(!may_count_in(&pb::ProbeResponse::default(), own));
    }
}
