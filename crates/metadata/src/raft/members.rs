//! What an operator sees of the quorum, and putting a new data directory in the place of a lost one.

use openraft::async_runtime::WatchReceiver;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anabranch_api::v1::VersionRange;
use anabranch_api::{Error, ErrorCode, NodeId, Result, internal as pb};
use anabranch_cluster::{MAX_CLUSTER_VERSION, MIN_CLUSTER_VERSION};
use openraft::{ChangeMembers, Instant};

use super::Node;
use super::quorum::Quorum;
use super::types::{Membership, Store};

/// It is below a broker's timeout. A change that takes longer goes on when the call is repeated.
pub(super) const CHANGE_TIMEOUT: Duration = Duration::from_secs(7);

/// Many heartbeats long.
const SILENCE: Duration = Duration::from_secs(5);

pub(super) const VERSIONS: VersionRange = VersionRange { min: MIN_CLUSTER_VERSION, max: MAX_CLUSTER_VERSION };

pub(super) fn refused(message: String) -> Error {
    Error::new(ErrorCode::ChangeRefused, message)
}

impl Node {
    pub(super) async fn membership(&self) -> Result<Membership> {
        let membership =
            self.raft.with_raft_state(|state| state.membership_state.effective().membership().clone());
        membership.await.map_err(|_| self.not_leader())
    }

    pub(super) fn quorum_of(&self, membership: &Membership) -> Quorum {
        Quorum::new(membership, self.peer_ids())
    }

    /// As Raft last published it, which takes no wait.
    pub(super) fn quorum(&self) -> Quorum {
        self.quorum_of(self.raft.server_metrics().borrow_watched().membership_config.membership())
    }

    /// The ids of the nodes that should be running.
    pub(crate) fn expected_nodes(&self) -> impl Iterator<Item = NodeId> + use<> {
        self.quorum().expected().into_iter().map(|id| NodeId(id as i32))
    }

    /// What this node knows of itself, without asking any other.
    pub(crate) async fn describe(&self, leads: bool) -> Result<pb::DescribeNodeResponse> {
        let id = self.member.node_id;
        let membership = self.membership().await?;
        let metrics = self.raft.metrics().borrow_watched().clone();
        Ok(pb::DescribeNodeResponse {
            term: metrics.vote.leader_id.term,
            logged_entries: metrics.last_log_index.map_or(0, |index| index + 1),
            applied_entries: metrics.last_applied.map_or(0, |id| id.index + 1),
            id: id as i32,
            leads,
            empty: !self.raft.is_initialized().await.map_err(|_| self.not_leader())?,
            votes: membership.voter_ids().any(|voter| voter == id)
                && membership.get_node(&id) == Some(&self.log.store()),
            image_version: self.applied.image().version,
            versions: Some(VERSIONS),
            peers: self
                .peers
                .iter()
                .map(|(id, connections)| (id as i32, connections.address.clone()))
                .collect(),
            non_members: self.quorum_of(&membership).non_members().iter().map(|id| *id as i32).collect(),
            ..Default::default()
        })
    }

    /// A node that has not answered this leader lately, if there is one.
    pub(crate) fn silent_peer(&self) -> Option<NodeId> {
        let metrics = self.raft.metrics();
        let metrics = metrics.borrow_watched();
        let mut peers = metrics.heartbeat.iter().flatten().filter(|(id, _)| **id != self.member.node_id);
        let (id, _) = peers.find(|(_, heard_at)| heard_at.is_none_or(|at| at.elapsed() > SILENCE))?;
        Some(NodeId(*id as i32))
    }

    /// The cluster versions that each metadata node can run at. All must answer.
    pub(crate) async fn version_ranges(&self) -> Result<BTreeMap<NodeId, VersionRange>> {
        let mut ranges = BTreeMap::from([(NodeId(self.member.node_id as i32), VERSIONS)]);
        let expected = self.quorum().expected();
        for (id, connections) in self.peers.iter().filter(|(id, _)| expected.contains(id)) {
            let answer = self.probe_peer(id, connections).await.map_err(refused)?;
            ranges.insert(NodeId(id as i32), answer.versions.unwrap_or_default());
        }
        Ok(ranges)
    }

    /// Makes the store that now runs as node `id` a voter. This node must lead.
    ///
    /// The lost store is voted out by the others before the new one hears anything, and the new one gets its vote
    /// only after it has their log. So no two stores ever count as the same voter. Each step can be resumed.
    pub(crate) async fn replace(&self, id: NodeId) -> Result<()> {
        let unknown = || Error::new(ErrorCode::UnknownNode, format!("there is no metadata node {id}"));
        let raft_id = u64::try_from(id.0).map_err(|_| unknown())?;
        if raft_id == self.member.node_id {
            return Ok(());
        }
        let connections = self.peers.get(raft_id).ok_or_else(unknown)?;
        let replace = async {
            let _turn = self.changing.acquire().await;
            let membership = self.membership().await?;
            self.quorum_of(&membership).check_replacement(raft_id).map_err(refused)?;
            let answer = self.probe_peer(raft_id, connections).await;
            let answer = answer
                .map_err(|why| refused(format!("{why}; start it with an empty data directory first")))?;
            self.admit(&membership, &answer).await
        };
        let slow = |_| Error::new(ErrorCode::TimedOut, format!("metadata node {id} is still catching up"));
        tokio::time::timeout(CHANGE_TIMEOUT, replace).await.map_err(slow)?
    }

    async fn admit(&self, membership: &Membership, answer: &pb::ProbeResponse) -> Result<()> {
        let pb::RaftMember { node_id: id, store_id } = answer.member.unwrap_or_default();
        let store = Store(store_id);
        let voters = self.quorum_of(membership).voters;
        if let Some(other) = voters.iter().find(|voter| !answer.peer_ids.contains(voter)) {
            return Err(refused(format!("metadata node {id} lacks node {other} in its --peers")));
        }
        let only = || BTreeSet::from([id]);
        if membership.get_node(&id) != Some(&store) {
            if !answer.empty {
                return Err(refused(format!(
                    "metadata node {id} has a data directory that is neither empty nor this cluster's"
                )));
            }
            self.change_members(ChangeMembers::RemoveVoters(only())).await?;
            self.change_members(ChangeMembers::RemoveNodes(only())).await?;
        } else if voters.contains(&id) && membership.get_joint_config().len() == 1 {
            return Ok(());
        }
        self.add_learner(id, store).await?;
        self.change_members(ChangeMembers::AddVoterIds(only())).await?;
        tracing::info!("metadata node {id} is replaced");
        Ok(())
    }

    /// Returns once the store has caught up.
    pub(super) async fn add_learner(&self, id: u64, store: Store) -> Result<()> {
        let added = self.raft.add_learner(id, store, false).await.map_err(interrupted)?;
        // openraft's own wait would accept a learner that is thousands of entries behind.
        let mut metrics = self.raft.metrics();
        loop {
            let matched =
                metrics.borrow_watched().replication.as_ref().map(|all| all.get(&id).copied().flatten());
            match matched {
                None => return Err(self.not_leader()),
                Some(matched) if matched >= Some(added.log_id) => return Ok(()),
                Some(_) => metrics.changed().await.map_err(|_| self.not_leader())?,
            }
        }
    }

    pub(super) async fn change_members(&self, change: ChangeMembers<u64, Store>) -> Result<()> {
        self.raft.change_membership(change, false).await.map(drop).map_err(interrupted)
    }
}

fn interrupted(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::Unavailable, format!("the change of the quorum was interrupted: {cause}"))
}
