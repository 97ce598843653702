//! Grows and shrinks the quorum by joint consensus, and tells a node whether it is in it.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anabranch_api::{Error, ErrorCode, Result, internal as pb};
use futures_util::future::join_all;
use openraft::ChangeMembers;

use super::Node;
use super::founding::is_complete_without;
use super::members::{CHANGE_TIMEOUT, refused};
use super::quorum::{Resize, listing};
use super::types::{Membership, Store};

/// The first cluster version at which every node can follow a change of the quorum.
const FIRST_VERSION: u32 = 2;
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

impl Node {
    pub(crate) fn can_resize(&self) -> bool {
        self.applied.image().cluster_version() >= FIRST_VERSION
    }

    /// Returns the voters once the change is committed. This node must lead. Each step can be resumed.
    pub(crate) async fn resize(&self, resize: &Resize) -> Result<BTreeSet<u64>> {
        if !self.can_resize() {
            return Err(refused(format!(
                "changing the metadata quorum needs cluster version {FIRST_VERSION}; run `anabranch cluster \
                 raise-version {FIRST_VERSION}`"
            )));
        }
        let slow = |_| {
            Error::new(ErrorCode::TimedOut, "the nodes of the new quorum are still catching up; ask again")
        };
        tokio::time::timeout(CHANGE_TIMEOUT, self.resize_in_turn(resize)).await.map_err(slow)?
    }

    async fn resize_in_turn(&self, resize: &Resize) -> Result<BTreeSet<u64>> {
        let _turn = self.changing.acquire().await;
        let membership = self.membership().await?;
        let quorum = self.quorum_of(&membership);
        let voters = quorum.after(resize).map_err(refused)?;
        let mut newcomers = BTreeMap::new();
        if voters != quorum.voters {
            for &id in voters.iter().filter(|id| **id != self.member.node_id) {
                let answer = self.ask_future_voter(id, &voters).await.map_err(refused)?;
                let store = check_store(&answer, &membership, &quorum.voters).map_err(refused)?;
                newcomers.extend((!quorum.voters.contains(&id)).then_some((id, store)));
            }
        }
        // The successor gets the call again. A leader that removed itself could not say how the change ended.
        if !voters.contains(&self.member.node_id) {
            self.hand_over_among(&voters).await;
            return Err(self.not_leader());
        }
        for (id, store) in newcomers {
            if membership.get_node(&id).is_some_and(|earlier| *earlier != store) {
                self.change_members(ChangeMembers::RemoveNodes([id].into())).await?;
            }
            self.add_learner(id, store).await?;
        }
        if *membership.get_joint_config() != [voters.clone()] {
            self.change_members(ChangeMembers::ReplaceAllVoters(voters.clone())).await?;
            tracing::info!("the metadata quorum now has nodes {}", listing(&voters));
        }
        // They may be the learners of a growth that was given up.
        if let Resize::Remove(ids) = resize
            && self.membership().await?.nodes().any(|(id, _)| ids.contains(id))
        {
            self.change_members(ChangeMembers::RemoveNodes(ids.clone())).await?;
        }
        Ok(voters)
    }

    /// The answer of a node that can be one of `voters`, or else what stands in the way.
    ///
    /// Each must have them all in its `--peers`. A node that lost its directory would otherwise found a second cluster.
    async fn ask_future_voter(&self, id: u64, voters: &BTreeSet<u64>) -> Result<pb::ProbeResponse, String> {
        let unlisted = |node: u64| {
            format!("restart metadata node {node} with nodes {} in its --peers first", listing(voters))
        };
        let connections = self.peers.get(id).ok_or_else(|| unlisted(self.member.node_id))?;
        let answer = self.probe_peer(id, connections).await;
        let answer = answer.map_err(|why| format!("{why}; every node of the new quorum must be running"))?;
        let versions = answer.versions.unwrap_or_default();
        let version = self.applied.image().cluster_version();
        if !(versions.min..=versions.max).contains(&version) {
            return Err(format!(
                "metadata node {id} cannot run at cluster version {version}; upgrade it first"
            ));
        }
        if !voters.iter().all(|voter| answer.peer_ids.contains(voter)) {
            return Err(unlisted(id));
        }
        Ok(answer)
    }

    /// Finishes a change that was interrupted, and notices whether this node is outside the quorum.
    pub(crate) async fn watch_quorum(&self) -> Infallible {
        while !self.is_alone() {
            if self.raft.is_leader() {
                self.set_non_member(false);
                self.leave_joint_consensus().await;
            } else if self.has_heard_leader.swap(false, Relaxed) {
                self.set_non_member(false);
            } else {
                let ask = async |(id, connections)| self.probe_peer(id, connections).await;
                let answers = join_all(self.peers.iter().map(ask)).await;
                if let Some(leader) = answers.into_iter().flatten().find(|answer| answer.leads) {
                    self.set_non_member(is_complete_without(&leader, self.member.node_id));
                }
            }
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
        std::future::pending().await
    }

    fn set_non_member(&self, is_non_member: bool) {
        if !self.is_non_member.swap(is_non_member, Relaxed) && is_non_member {
            tracing::warn!(
                "this metadata node is not in the quorum. Stop it if it was removed. To add it, run it with an empty \
                 data directory, and see `anabranch cluster add-metadata`"
            );
        }
    }

    async fn leave_joint_consensus(&self) {
        let Ok(_turn) = self.changing.try_acquire() else { return };
        let Ok(membership) = self.membership().await else { return };
        if let [_, .., voters] = membership.get_joint_config().as_slice() {
            let finish = self.change_members(ChangeMembers::ReplaceAllVoters(voters.clone()));
            if let Ok(Ok(())) = tokio::time::timeout(CHANGE_TIMEOUT, finish).await {
                tracing::info!("the metadata quorum now has nodes {}", listing(voters));
            }
        }
    }
}

/// A node's store, if it is the one in the membership, or an empty one of a node that has no vote yet.
fn check_store(
    answer: &pb::ProbeResponse,
    membership: &Membership,
    voters: &BTreeSet<u64>,
) -> Result<Store, String> {
    let pb::RaftMember { node_id: id, store_id } = answer.member.unwrap_or_default();
    if membership.get_node(&id) == Some(&Store(store_id)) || answer.empty && !voters.contains(&id) {
        Ok(Store(store_id))
    } else if voters.contains(&id) {
        Err(format!(
            "metadata node {id} has lost its data directory; run `anabranch cluster replace-metadata {id}` first"
        ))
    } else {
        Err(format!(
            "metadata node {id} was removed, or is of another cluster; start it with an empty data directory first"
        ))
    }
}
