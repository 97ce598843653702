//! The group calls that Kafka's clients make. Like the others, each goes to the coordinator of the group's shard.

use anabranch_api::internal::kafka_group_service_client::KafkaGroupServiceClient;
use anabranch_api::internal::{
    CommitKafkaOffsetsRequest, CommitKafkaOffsetsResponse, DeleteKafkaOffsetsRequest,
    DeleteKafkaOffsetsResponse, DescribeClassicRequest, DescribeClassicResponse, DescribeConsumerRequest,
    DescribeConsumerResponse, FetchKafkaOffsetsRequest, FetchKafkaOffsetsResponse, HeartbeatClassicRequest,
    HeartbeatClassicResponse, HeartbeatConsumerRequest, HeartbeatConsumerResponse, JoinClassicRequest,
    JoinClassicResponse, LeaveClassicRequest, LeaveClassicResponse, SyncClassicRequest, SyncClassicResponse,
};
use anabranch_api::{NodeId, Result, sized};
use anabranch_service::{Caller, Peers};
use tonic::transport::Channel;
use tonic::{Request, Response, Status};

use super::Gateway;
use super::groups::{answer_of, answer_whenever};

type Stub = KafkaGroupServiceClient<Channel>;

/// Operations that pass their request to the coordinator's call of the same name, by way of `$how`.
macro_rules! forwarded {
    ($how:ident: $($name:ident($request:ty) -> $response:ty;)*) => {$(
        pub async fn $name(&self, caller: &Caller, request: $request) -> Result<$response> {
            let group = request.group.clone();
            self.$how(&group, caller.request(request), |mut stub, request| async move { stub.$name(request).await }).await
        }
    )*};
}

impl Gateway {
    forwarded! { await_rebalance:
        join_classic(JoinClassicRequest) -> JoinClassicResponse;
        sync_classic(SyncClassicRequest) -> SyncClassicResponse;
    }

    forwarded! { ask_coordinator:
        heartbeat_classic(HeartbeatClassicRequest) -> HeartbeatClassicResponse;
        leave_classic(LeaveClassicRequest) -> LeaveClassicResponse;
        describe_classic(DescribeClassicRequest) -> DescribeClassicResponse;
        heartbeat_consumer(HeartbeatConsumerRequest) -> HeartbeatConsumerResponse;
        describe_consumer(DescribeConsumerRequest) -> DescribeConsumerResponse;
        commit_kafka_offsets(CommitKafkaOffsetsRequest) -> CommitKafkaOffsetsResponse;
        fetch_kafka_offsets(FetchKafkaOffsetsRequest) -> FetchKafkaOffsetsResponse;
        delete_kafka_offsets(DeleteKafkaOffsetsRequest) -> DeleteKafkaOffsetsResponse;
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
