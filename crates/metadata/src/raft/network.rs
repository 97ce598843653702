//! Sends Raft's messages to the other metadata nodes.

use std::collections::BTreeMap;
use std::future::Future;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::append_entries_response::Shortfall;
use anabranch_api::internal::raft_service_client::RaftServiceClient;
use anabranch_api::internal::transfer_leader_response::Refusal;
use anabranch_api::{Error, internal as pb};
use bytes::Bytes;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderError,
    TransferLeaderRequest, TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{AnyError, RaftNetworkFactory, RaftNetworkV2};
use tonic::transport::Channel;
use tonic::{Response, Status};

use super::types::{Snapshot, Store, Types, Vote};
use super::vetting::Vetting;
use super::wire::{self, Malformed};

const SNAPSHOT_CHUNK_BYTES: usize = 256 << 10;
/// openraft offers one heartbeat interval, in which a large entry cannot always be sent and synced.
const APPEND_TIMEOUT: Duration = Duration::from_secs(5);

type Client = RaftServiceClient<Channel>;

/// Two connections to each other node, so that votes and heartbeats never queue behind entries.
#[derive(Clone)]
pub(super) struct Peers(BTreeMap<u64, Connections>);

#[derive(Clone)]
pub(super) struct Connections {
    pub(super) address: String,
    pub(super) control: Client,
    bulk: Client,
}

impl Peers {
    pub(super) fn new<'a>(others: impl Iterator<Item = (u64, &'a String)>) -> Result<Self, Error> {
        let connect = |(id, address): (u64, &String)| {
            let client = || anabranch_transport::channel(address).map(Client::new);
            Ok((id, Connections { address: address.clone(), control: client()?, bulk: client()? }))
        };
        others.map(connect).collect::<Result<_, _>>().map(Self)
    }

    pub(super) fn get(&self, id: u64) -> Option<&Connections> {
        self.0.get(&id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, &Connections)> {
        self.0.iter().map(|(&id, connections)| (id, connections))
    }
}

pub(super) struct Network {
    pub(super) peers: Peers,
    pub(super) vetting: Arc<Vetting>,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, node_id: u64, store: &Store) -> Link {
        let target = pb::RaftMember { node_id, store_id: store.0 };
        Link { target, connections: self.peers.get(node_id).cloned(), vetting: self.vetting.clone() }
    }
}

/// The way to one member.
pub(super) struct Link {
    target: pb::RaftMember,
    connections: Option<Connections>,
    vetting: Arc<Vetting>,
}

impl Link {
    fn connections(&self) -> Result<Connections, Unreachable<Types>> {
        self.connections.clone().ok_or_else(|| self.unreachable("it is not in --peers"))
    }

    fn unreachable(&self, cause: impl std::fmt::Display) -> Unreachable<Types> {
        Unreachable::new(&AnyError::error(format!("metadata node {}: {cause}", self.target.node_id)))
    }

    /// An answer counts for nothing if it shows that this node has gone back.
    fn hear(&self, progress: &[pb::StoreProgress]) -> Result<(), Malformed> {
        self.vetting.progress.hear(progress);
        if self.vetting.progress.has_gone_back() {
            return Err(Malformed("it answers a node that has gone back"));
        }
        Ok(())
    }

    async fn call<T, R>(
        &self,
        timeout: Duration,
        call: impl Future<Output = Result<Response<T>, Status>>,
        decode: impl FnOnce(T) -> Result<R, Malformed>,
    ) -> Result<R, Unreachable<Types>> {
        match tokio::time::timeout(timeout, call).await {
            Ok(Ok(response)) => decode(response.into_inner()).map_err(|error| self.unreachable(error)),
            Ok(Err(status)) => Err(self.unreachable(Error::from(status))),
            Err(_) => Err(self.unreachable(format_args!("no answer within {timeout:?}"))),
        }
    }

    async fn request_vote(
        &self,
        request: VoteRequest<Types>,
        pre_vote: bool,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        if !self.vetting.may_stand_for_election() {
            return Err(self
                .unreachable("it is not asked, since this node may lack committed changes")
                .into());
        }
        let request = pb::RequestVoteRequest {
            progress: self.vetting.progress.all(),
            target: Some(self.target),
            vote: Some(wire::encode_vote(request.vote)),
            last_log_id: request.last_log_id.map(wire::encode_log_id),
            pre_vote,
            leadership_transfer: request.leadership_transfer_from.is_some(),
        };
        let decode = |response: pb::RequestVoteResponse| {
            self.hear(&response.progress)?;
            let last_log_id = response.last_log_id.map(wire::decode_log_id);
            Ok(VoteResponse::new(wire::required_vote(response.vote)?, last_log_id, response.granted))
        };
        let mut client = self.connections()?.control;
        Ok(self.call(option.soft_ttl(), client.request_vote(request), decode).await?)
    }
}

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = Bytes;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        let connections = self.connections()?;
        let mut client = if request.entries.is_empty() { connections.control } else { connections.bulk };
        let prev_log_id = request.prev_log_id;
        let last_log_id = request.entries.last().map(|entry| entry.log_id).or(prev_log_id);
        let request = pb::AppendEntriesRequest {
            target: Some(self.target),
            vote: Some(wire::encode_vote(request.vote)),
            prev_log_id: request.prev_log_id.map(wire::encode_log_id),
            entries: request.entries.into_iter().map(wire::encode_entry).collect(),
            leader_commit: request.leader_commit.map(wire::encode_log_id),
            progress: self.vetting.progress.all(),
        };
        let decode_shortfall = |shortfall| match shortfall {
            None => Ok(Ok(last_log_id)),
            Some(Shortfall::Partial(partial)) => Ok(Ok(partial.last_log_id.map(wire::decode_log_id))),
            Some(Shortfall::Conflict(_)) => {
                let log_id = prev_log_id.ok_or(Malformed("a conflict at the start of the log"))?;
                Ok(Err(AppendError::Conflict { log_id, hint: None }))
            }
            Some(Shortfall::HigherVote(vote)) => Ok(Err(AppendError::HigherVote(wire::decode_vote(vote)))),
        };
        let decode = |response: pb::AppendEntriesResponse| {
            self.hear(&response.progress)?;
            decode_shortfall(response.shortfall)
        };
        Ok(self.call(APPEND_TIMEOUT, client.append_entries(request), decode).await?)
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.request_vote(request, false, option).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.request_vote(request, true, option).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let target = Some(self.target);
        let vote = Some(wire::encode_vote(vote));
        let content = snapshot.snapshot;
        let chunks = (0..content.len()).step_by(SNAPSHOT_CHUNK_BYTES).map(move |start| {
            let chunk = content.slice(start..content.len().min(start + SNAPSHOT_CHUNK_BYTES));
            pb::InstallSnapshotRequest { target, vote, chunk }
        });
        let decode = |response: pb::InstallSnapshotResponse| {
            wire::required_vote(response.vote).map(SnapshotResponse::new)
        };
        let mut client = self.connections()?.bulk;
        let sent = self.call(option.soft_ttl(), client.install_snapshot(tokio_stream::iter(chunks)), decode);
        tokio::select! {
            response = sent => Ok(response?),
            closed = cancel => Err(closed.into()),
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        option: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let from_leader = *request.from_leader();
        let last_log_id = request.last_log_id().copied();
        let request = pb::TransferLeaderRequest {
            target: Some(self.target),
            from_leader: Some(wire::encode_vote(from_leader)),
            to_node_id: *request.to_node_id(),
            last_log_id: last_log_id.map(wire::encode_log_id),
        };
        let decode = move |response: pb::TransferLeaderResponse| {
            Ok(match response.refusal {
                None => Ok(()),
                Some(Refusal::OtherVote(vote)) => Err(TransferLeaderError::VoteChanged {
                    expected: from_leader,
                    actual: wire::decode_vote(vote),
                }),
                Some(Refusal::Behind(behind)) => Err(TransferLeaderError::LogNotFlushed {
                    expected: last_log_id,
                    actual: behind.last_log_id.map(wire::decode_log_id),
                }),
            })
        };
        let mut client = self.connections()?.control;
        Ok(self.call(option.soft_ttl(), client.transfer_leader(request), decode).await?)
    }
}
