//! What an operator sees of the quorum, and putting a new data directory in the place of a lost one.

use openraft::async_runtime::WatchReceiver;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anabranch_api::v1::VersionRange;
use anabranch_api::{Error, ErrorCode, NodeId, Result, internal as pb};
use anabranch_cluster::{MAX_CLUSTER_VERSION, MIN_CLUSTER_VERSION};
use openraft::ChangeMembers;

use super::Node;
use super::types::{Membership, Store};

/// It is below a broker's timeout. A replacement that takes longer goes on when the call is repeated.
const REPLACE_TIMEOUT: Duration = Duration::from_secs(7);

pub(super) const VERSIONS: VersionRange = VersionRange { min: MIN_CLUSTER_VERSION, max: MAX_CLUSTER_VERSION };

fn refused(message: String) -> Error {
    Error::new(ErrorCode::ChangeRefused, message)
}

impl Node {
    pub(super) async fn membership(&self) -> Result<Membership> {
        let membership =
            self.raft.with_raft_state(|state| state.membership_state.effective().membership().clone());
        membership.await.map_err(|_| self.not_leader())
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
            ..Default::default()
        })
    }

    /// The cluster versions that each metadata node can run at. All must answer.
    pub(crate) async fn version_ranges(&self) -> Result<BTreeMap<NodeId, VersionRange>> {
        let mut ranges = BTreeMap::from([(NodeId(self.member.node_id as i32), VERSIONS)]);
        for (id, connections) in self.peers.iter() {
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
        let (_, connections) = self.peers.iter().find(|(other, _)| *other == raft_id).ok_or_else(unknown)?;
        let replace = async {
            let _turn = self.replacing.acquire().await;
            let answer = self.probe_peer(raft_id, connections).await;
            let answer = answer
                .map_err(|why| refused(format!("{why}; start it with an empty data directory first")))?;
            self.admit(raft_id, Store(answer.member.unwrap_or_default().store_id), answer.empty).await
        };
        let slow = |_| Error::new(ErrorCode::TimedOut, format!("metadata node {id} is still catching up"));
        tokio::time::timeout(REPLACE_TIMEOUT, replace).await.map_err(slow)?
    }

    async fn admit(&self, id: u64, store: Store, is_empty: bool) -> Result<()> {
        let membership = self.membership().await?;
        let voters = membership.get_joint_config().last().cloned().unwrap_or_default();
        if let Some(other) = self.peer_ids().into_iter().find(|other| *other != id && !voters.contains(other))
        {
            return Err(refused(format!("metadata node {other} is half replaced; replace that one first")));
        }
        let only = || BTreeSet::from([id]);
        if membership.get_node(&id) != Some(&store) {
            if !is_empty {
                return Err(refused(format!(
                    "metadata node {id} has a data directory that is neither empty nor this cluster's"
                )));
            }
            self.change_members(ChangeMembers::RemoveVoters(only())).await?;
            self.change_members(ChangeMembers::RemoveNodes(only())).await?;
        } else if voters.contains(&id) && membership.get_joint_config().len() == 1 {
            return Ok(());
        }
        self.raft.add_learner(id, store, true).await.map_err(interrupted)?;
        self.change_members(ChangeMembers::AddVoterIds(only())).await?;
        tracing::info!("metadata node {id} is replaced");
        Ok(())
    }

    async fn change_members(&self, change: ChangeMembers<u64, Store>) -> Result<()> {
        self.raft.change_membership(change, false).await.map(drop).map_err(interrupted)
    }
}

fn interrupted(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::Unavailable, format!("the replacement was interrupted: {cause}"))
}
