//! Receives Raft's messages from the other metadata nodes.

use std::sync::atomic::Ordering::Relaxed;

use anabranch_api::internal as pb;
use anabranch_api::internal::append_entries_response::{Conflict, Partial, Shortfall};
use anabranch_api::internal::raft_service_server::RaftService;
use anabranch_api::internal::transfer_leader_response::{Behind, Refusal};
use openraft::LogIdOptionExt;
use openraft::raft::{
    AppendEntriesRequest, AppendError, TransferLeaderError, TransferLeaderRequest, VoteRequest,
};
use tonic::{Request, Response, Status, Streaming};

use super::types::{Entry, LogId, Snapshot, Types};
use super::wire::{self, Malformed};
use super::{Node, snapshot};

/// Many times the image of a cluster at its limits.
const MAX_SNAPSHOT_BYTES: usize = 1 << 30;

type Reply<T> = Result<Response<T>, Status>;

impl Node {
    fn check_target(&self, target: Option<pb::RaftMember>) -> Result<(), Status> {
        let target = target.ok_or(Malformed("no target"))?;
        let id = self.member.node_id;
        if target.node_id != id {
            let message = format!("this is metadata node {id}, not {}; check --peers", target.node_id);
            return Err(Status::failed_precondition(message));
        }
        if target != self.member {
            return Err(Status::failed_precondition(
                "its data directory is not the one with which it joined this cluster",
            ));
        }
        Ok(())
    }

    /// Takes in what the sender knows, and refuses if this node's directory is an older copy.
    async fn check_vetted(&self, progress: &[pb::StoreProgress]) -> Result<(), Status> {
        self.vetting.progress.hear(progress);
        if !self.vetting.may_take_part().await {
            return Err(Status::failed_precondition("its data directory is an older copy"));
        }
        Ok(())
    }
}

fn stopped(error: impl std::fmt::Display) -> Status {
    Status::unavailable(format!("Raft has stopped: {error}"))
}

/// openraft takes it on trust that a request's entries follow one another.
fn check_order(mut previous: Option<LogId>, entries: &[Entry]) -> Result<(), Malformed> {
    for entry in entries {
        let at_end = previous.index() == Some(u64::MAX);
        if at_end || entry.log_id.index != previous.next_index() || Some(entry.log_id) < previous {
            return Err(Malformed("the entries are not consecutive"));
        }
        previous = Some(entry.log_id);
    }
    Ok(())
}

#[tonic::async_trait]
impl RaftService for Node {
    async fn probe(&self, _: Request<pb::ProbeRequest>) -> Reply<pb::ProbeResponse> {
        let empty = !self.raft.is_initialized().await.map_err(stopped)?;
        Ok(Response::new(pb::ProbeResponse {
            leads: self.raft.is_leader(),
            member: Some(self.member),
            empty,
            peer_ids: self.peer_ids(),
            backup_fingerprint: self.backup_fingerprint,
            versions: Some(super::members::VERSIONS),
            progress: self.vetting.progress.all(),
            membership: Some(wire::encode_membership(&self.membership().await?)),
        }))
    }

    async fn append_entries(
        &self,
        request: Request<pb::AppendEntriesRequest>,
    ) -> Reply<pb::AppendEntriesResponse> {
        let request = request.into_inner();
        self.check_target(request.target)?;
        self.check_vetted(&request.progress).await?;
        self.has_heard_leader.store(true, Relaxed);
        let bytes = prost::Message::encoded_len(&request);
        let request = AppendEntriesRequest::<Types> {
            vote: wire::leader_vote(request.vote)?,
            prev_log_id: request.prev_log_id.map(wire::decode_log_id),
            entries: request.entries.into_iter().map(wire::decode_entry).collect::<Result<_, _>>()?,
            leader_commit: request.leader_commit.map(wire::decode_log_id),
        };
        check_order(request.prev_log_id, &request.entries)?;
        if !request.entries.is_empty() {
            self.space.require(bytes).await?;
        }
        let last_log_id = request.entries.last().map(|entry| entry.log_id).or(request.prev_log_id);
        let shortfall = match self.raft.append_entries(request).await.map_err(stopped)? {
            Ok(accepted) if accepted == last_log_id => None,
            Ok(accepted) => {
                Some(Shortfall::Partial(Partial { last_log_id: accepted.map(wire::encode_log_id) }))
            }
            Err(AppendError::Conflict { .. }) => Some(Shortfall::Conflict(Conflict {})),
            Err(AppendError::HigherVote(vote)) => Some(Shortfall::HigherVote(wire::encode_vote(vote))),
        };
        Ok(Response::new(pb::AppendEntriesResponse { shortfall, progress: self.vetting.progress.all() }))
    }

    async fn request_vote(&self, request: Request<pb::RequestVoteRequest>) -> Reply<pb::RequestVoteResponse> {
        let request = request.into_inner();
        self.check_target(request.target)?;
        self.check_vetted(&request.progress).await?;
        // The request does not name the leader that asked for the transfer, so it overrides the lease of whichever
        // leader this node follows. That is safe because no read relies on a lease: each asks a quorum.
        let leadership_transfer_from = if request.leadership_transfer {
            Some(self.raft.with_raft_state(|state| *state.vote_ref()).await.map_err(stopped)?)
        } else {
            None
        };
        let ballot = VoteRequest {
            vote: wire::required_vote(request.vote)?,
            last_log_id: request.last_log_id.map(wire::decode_log_id),
            leadership_transfer_from,
        };
        let response =
            if request.pre_vote { self.raft.pre_vote(ballot).await } else { self.raft.vote(ballot).await };
        let response = response.map_err(stopped)?;
        Ok(Response::new(pb::RequestVoteResponse {
            vote: Some(wire::encode_vote(response.vote)),
            granted: response.vote_granted,
            progress: self.vetting.progress.all(),
            last_log_id: response.last_log_id.map(wire::encode_log_id),
        }))
    }

    async fn install_snapshot(
        &self,
        request: Request<Streaming<pb::InstallSnapshotRequest>>,
    ) -> Reply<pb::InstallSnapshotResponse> {
        let mut chunks = request.into_inner();
        let mut vote = None;
        let mut content = Vec::new();
        while let Some(part) = chunks.message().await? {
            self.check_target(part.target)?;
            if content.len() + part.chunk.len() > MAX_SNAPSHOT_BYTES {
                return Err(Malformed("the snapshot is over 1 GiB").into());
            }
            vote = part.vote;
            content.extend_from_slice(&part.chunk);
        }
        let vote = wire::leader_vote(vote)?;
        self.check_vetted(&[]).await?;
        // A snapshot that fails once Raft has taken it would stop the node, so it is checked first.
        let (meta, _) = snapshot::decode(&content)
            .map_err(|error| Status::data_loss(format!("the snapshot that arrived {error}")))?;
        self.space.require(content.len()).await?;
        let snapshot = Snapshot { meta, snapshot: content.into() };
        let response = self.raft.install_full_snapshot(vote, snapshot).await.map_err(stopped)?;
        Ok(Response::new(pb::InstallSnapshotResponse { vote: Some(wire::encode_vote(response.vote)) }))
    }

    async fn transfer_leader(
        &self,
        request: Request<pb::TransferLeaderRequest>,
    ) -> Reply<pb::TransferLeaderResponse> {
        let request = request.into_inner();
        self.check_target(request.target)?;
        let last_log_id = request.last_log_id.map(wire::decode_log_id);
        let from_leader = wire::leader_vote(request.from_leader)?;
        let request = TransferLeaderRequest::new(from_leader, request.to_node_id, last_log_id);
        let refusal = self.raft.handle_transfer_leader(request).await.map_err(stopped)?.err();
        let refusal = refusal.map(|refusal| match refusal {
            TransferLeaderError::VoteChanged { actual, .. } => Refusal::OtherVote(wire::encode_vote(actual)),
            TransferLeaderError::LogNotFlushed { actual, .. } => {
                Refusal::Behind(Behind { last_log_id: actual.map(wire::encode_log_id) })
            }
        });
        Ok(Response::new(pb::TransferLeaderResponse { refusal }))
    }
}
