//! The group calls that Kafka's clients make. Like the others, each goes to the coordinator of the group's shard.

use std::collections::BTreeMap;

use anabranch_api::internal::kafka_group_service_client::KafkaGroupServiceClient;
use anabranch_api::internal::{
    CommitKafkaOffsetsRequest, CommitKafkaOffsetsResponse, DeleteKafkaOffsetsRequest,
    DeleteKafkaOffsetsResponse, DescribeClassicRequest, DescribeClassicResponse, DescribeConsumerRequest,
    DescribeConsumerResponse, FetchKafkaOffsetsRequest, FetchKafkaOffsetsResponse, HeartbeatClassicRequest,
    HeartbeatClassicResponse, HeartbeatConsumerRequest, HeartbeatConsumerResponse, JoinClassicRequest,
    JoinClassicResponse, LeaveClassicRequest, LeaveClassicResponse, SyncClassicRequest, SyncClassicResponse,
};
use anabranch_api::{ErrorCode, NodeId, Result, TopicId};
use anabranch_cluster::Caller;
use anabranch_cluster::security::{Operation, Resource};
use anabranch_server::{GrpcCaller, Peers};
use anabranch_transport::sized;
use tonic::transport::Channel;
use tonic::{Request, Response, Status};

use super::Gateway;
use super::groups::{answer_of, answer_whenever};
use crate::audit::Action;
use crate::recent_clients::{Activity, group_checksum};

type Stub = KafkaGroupServiceClient<Channel>;

/// Passes a request to the coordinator's call of this name, by way of `$how`, if the caller has `$right` on its group.
macro_rules! forward {
    ($gateway:expr, $how:ident, $name:ident, $right:ident, $caller:expr, $request:expr) => {{
        let group = $request.group.clone();
        $gateway.authorize($caller, Operation::$right, Resource::Group(&group))?;
        let call = |mut stub: Stub, request| async move { stub.$name(request).await };
        $gateway.$how(&group, $caller.request($request), call).await
    }};
}

/// Operations that do nothing else.
macro_rules! forwarded {
    ($how:ident: $($right:ident $name:ident($request:ty) -> $response:ty;)*) => {$(
        pub async fn $name(&self, caller: &Caller, request: $request) -> Result<$response> {
            forward!(self, $how, $name, $right, caller, request)
        }
    )*};
}

impl Gateway {
    pub async fn join_classic(
        &self,
        caller: &Caller,
        request: JoinClassicRequest,
    ) -> Result<JoinClassicResponse> {
        self.note_member(caller, &request.group);
        forward!(self, await_rebalance, join_classic, Read, caller, request)
    }

    forwarded! { await_rebalance:
        Read sync_classic(SyncClassicRequest) -> SyncClassicResponse;
    }

    forwarded! { ask_coordinator:
        Read leave_classic(LeaveClassicRequest) -> LeaveClassicResponse;
        Describe describe_classic(DescribeClassicRequest) -> DescribeClassicResponse;
    }

    pub async fn heartbeat_classic(
        &self,
        caller: &Caller,
        request: HeartbeatClassicRequest,
    ) -> Result<HeartbeatClassicResponse> {
        self.note_member(caller, &request.group);
        forward!(self, ask_coordinator, heartbeat_classic, Read, caller, request)
    }

    fn note_member(&self, caller: &Caller, group: &str) {
        if self.allows(caller, Operation::Read, Resource::Group(group)) {
            self.recent_clients.note(caller, Activity::Member { group: group_checksum(group) });
        }
    }

    fn note_commit(&self, caller: &Caller, request: &CommitKafkaOffsetsRequest) {
        let image = self.broker.image();
        let group = group_checksum(&request.group);
        for run in request.offsets.chunk_by(|a, b| a.topic == b.topic) {
            if let Some(&topic) = image.topic_ids.get(&run[0].topic) {
                self.recent_clients.note(caller, Activity::Committed { topic, group });
            }
        }
    }

    pub async fn heartbeat_consumer(
        &self,
        caller: &Caller,
        request: HeartbeatConsumerRequest,
    ) -> Result<HeartbeatConsumerResponse> {
        self.authorize(caller, Operation::Read, Resource::Group(&request.group))?;
        self.authorize_topics(
            caller,
            Operation::Describe,
            request.topics.iter().flat_map(|asked| &asked.names),
        )?;
        self.note_member(caller, &request.group);
        let mut response = forward!(self, ask_coordinator, heartbeat_consumer, Read, caller, request)?;
        // The coordinator matches a pattern against every topic.
        if let Some(assignment) = &mut response.assignment {
            let is_refused = |id| self.denies_topic_id(caller, Operation::Describe, id);
            assignment.topics.retain(|held| !TopicId::try_from(&held.topic_id).is_ok_and(is_refused));
        }
        Ok(response)
    }

    pub async fn describe_consumer(
        &self,
        caller: &Caller,
        request: DescribeConsumerRequest,
    ) -> Result<DescribeConsumerResponse> {
        let mut response = forward!(self, ask_coordinator, describe_consumer, Describe, caller, request)?;
        self.hide_members_topics(caller, &mut response);
        Ok(response)
    }

    pub(super) fn hide_members_topics(&self, caller: &Caller, response: &mut DescribeConsumerResponse) {
        for member in &mut response.members {
            let mut reads_hidden = false;
            for held in member.assignment.iter_mut().chain(&mut member.target_assignment) {
                reads_hidden |= self.keep_visible(caller, &mut held.topics, |held| &held.topic);
            }
            self.hide_in_subscription(caller, &mut member.subscription, reads_hidden);
        }
    }

    pub async fn commit_kafka_offsets(
        &self,
        caller: &Caller,
        mut request: CommitKafkaOffsetsRequest,
    ) -> Result<CommitKafkaOffsetsResponse> {
        let denied = self.take_refused(caller, Operation::Read, &mut request.offsets, |offset| &offset.topic);
        self.note_commit(caller, &request);
        let response = forward!(self, ask_coordinator, commit_kafka_offsets, Read, caller, request)?;
        let denied = denied.into_iter().map(|(place, _, error)| (place as u32, error.code()));
        Ok(CommitKafkaOffsetsResponse { refused: merge_refusals(response.refused, denied.collect()) })
    }

    /// It leaves out the topics that the caller may not describe.
    pub async fn fetch_kafka_offsets(
        &self,
        caller: &Caller,
        mut request: FetchKafkaOffsetsRequest,
    ) -> Result<FetchKafkaOffsetsResponse> {
        let image = self.broker.image();
        for topic in request.topics.iter().filter_map(|asked| image.topic(&asked.topic)) {
            request.partition_counts.insert(topic.name.clone(), topic.partition_count() as i32);
        }
        let mut response = forward!(self, ask_coordinator, fetch_kafka_offsets, Describe, caller, request)?;
        self.keep_visible(caller, &mut response.offsets, |offset| &offset.topic);
        Ok(response)
    }

    pub async fn delete_kafka_offsets(
        &self,
        caller: &Caller,
        mut request: DeleteKafkaOffsetsRequest,
    ) -> Result<DeleteKafkaOffsetsResponse> {
        let mut denied = BTreeMap::new();
        let mut place = 0;
        request.topics.retain(|named| {
            let places = place..place + named.partitions.len() as u32;
            place = places.end;
            let allowed = self.authorize(caller, Operation::Read, Resource::Topic(&named.topic));
            allowed.map_err(|error| denied.extend(places.map(|place| (place, error.code())))).is_ok()
        });
        let action =
            Action::on("DeleteOffsets", Resource::Group(&request.group)).with_topics(&request.topics);
        let attempt = self.attempt(caller, action);
        let deleted =
            async { forward!(self, ask_coordinator, delete_kafka_offsets, Delete, caller, request) };
        let response = attempt.finish(deleted.await)?;
        Ok(DeleteKafkaOffsetsResponse { refused: merge_refusals(response.refused, denied) })
    }

    fn kafka_stub(&self, group: &str, peers: &Peers) -> Result<(NodeId, Stub)> {
        let (id, channel) = self.coordinator_channel(group, peers)?;
        Ok((id, sized!(KafkaGroupServiceClient::new(channel))))
    }

    async fn ask_coordinator<Req, Res, F>(
        &self,
        group: &str,
        request: Request<Req>,
        call: impl FnOnce(Stub, Request<Req>) -> F,
    ) -> Result<Res>
    where
        F: Future<Output = Result<Response<Res>, Status>>,
    {
        let replaced = self.coordinator_replaced(group)?;
        let (id, stub) = self.kafka_stub(group, &self.peers)?;
        tokio::select! {
            biased;
            answer = answer_of(id, call(stub, request)) => answer,
            error = replaced => Err(error),
        }
    }

    /// For a call that lasts as long as the members' own timeouts allow. It ends early only if the coordinator is
    /// lost or replaced, and it keeps off the connection that the heartbeats which would end it need.
    async fn await_rebalance<Req, Res, F>(
        &self,
        group: &str,
        request: Request<Req>,
        call: impl FnOnce(Stub, Request<Req>) -> F,
    ) -> Result<Res>
    where
        F: Future<Output = Result<Response<Res>, Status>>,
    {
        let replaced = self.coordinator_replaced(group)?;
        let (id, stub) = self.kafka_stub(group, &self.bulk_peers)?;
        tokio::select! {
            answer = answer_whenever(id, call(stub, request)) => answer,
            error = replaced => Err(error),
        }
    }
}

/// The coordinator numbers its refusals by the items that it saw, which lack those that were `denied`.
pub(super) fn merge_refusals(
    refused: BTreeMap<u32, i32>,
    denied: BTreeMap<u32, ErrorCode>,
) -> BTreeMap<u32, i32> {
    let count = refused.last_key_value().map_or(0, |(last, _)| *last as usize + 1);
    let places: Vec<u32> = (0..).filter(|place| !denied.contains_key(place)).take(count).collect();
    let refused = refused.into_iter().map(|(seen, code)| (places[seen as usize], code));
    refused.chain(denied.into_iter().map(|(place, code)| (place, code.into()))).collect()
}
