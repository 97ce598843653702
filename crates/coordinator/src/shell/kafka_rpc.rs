//! `KafkaGroupService`: each call finds its shard and runs a handler there.

use anabranch_api::internal::kafka_group_service_server::KafkaGroupService;
use anabranch_api::internal::{
    CommitKafkaOffsetsRequest, CommitKafkaOffsetsResponse, DeleteKafkaOffsetsRequest,
    DeleteKafkaOffsetsResponse, DescribeClassicRequest, DescribeClassicResponse, DescribeConsumerRequest,
    DescribeConsumerResponse, FetchKafkaOffsetsRequest, FetchKafkaOffsetsResponse, HeartbeatClassicRequest,
    HeartbeatClassicResponse, HeartbeatConsumerRequest, HeartbeatConsumerResponse, JoinClassicRequest,
    JoinClassicResponse, LeaveClassicRequest, LeaveClassicResponse, SyncClassicRequest, SyncClassicResponse,
};
use anabranch_cluster::Caller;
use anabranch_server::GrpcCaller;
use tonic::{Request, Response, Status};
use uuid::Uuid;

use super::Coordinator;
use crate::model::Origin;
use crate::shard::{Answer, ClassicJoiner, Heartbeat};

type Reply<T> = Result<Response<T>, Status>;

impl Coordinator {
    fn origin<T>(&self, request: &Request<T>) -> Origin {
        let caller = Caller::of(request);
        let stores_principals = self.image().cluster_version() >= 2;
        Origin {
            client_id: caller.client_id.to_string(),
            host: caller.address.to_string(),
            principal: if stores_principals { caller.principal.to_string() } else { String::new() },
            nonce: Uuid::new_v4(),
        }
    }
}

#[tonic::async_trait]
impl KafkaGroupService for Coordinator {
    async fn join_classic(&self, request: Request<JoinClassicRequest>) -> Reply<JoinClassicResponse> {
        let origin = self.origin(&request);
        let request = request.into_inner();
        let shard = self.shard_of(&request.group).await?;
        let joiner = ClassicJoiner::checked(request, origin)?;
        self.refresh_mirrored_offsets(&shard, &joiner.group, || joiner.subscription()).await?;
        match shard.wait(|shard, call_id, now| shard.join_classic(call_id, joiner, now)).await? {
            Answer::Joined(response) => Ok(Response::new(response)),
            Answer::Synced(_) => unreachable!("a join gets a join's answer"),
        }
    }

    async fn sync_classic(&self, request: Request<SyncClassicRequest>) -> Reply<SyncClassicResponse> {
        let request = request.into_inner();
        let shard = self.shard_of(&request.group).await?;
        match shard.wait(|shard, call_id, now| shard.sync_classic(call_id, request, now)).await? {
            Answer::Synced(response) => Ok(Response::new(response)),
            Answer::Joined(_) => unreachable!("a sync gets a sync's answer"),
        }
    }

    async fn heartbeat_classic(
        &self,
        request: Request<HeartbeatClassicRequest>,
    ) -> Reply<HeartbeatClassicResponse> {
        let request = request.into_inner();
        let shard = self.shard_of(&request.group).await?;
        shard.call(|shard, now| shard.heartbeat_classic(request, now)).await?;
        Ok(Response::new(HeartbeatClassicResponse {}))
    }

    async fn leave_classic(&self, request: Request<LeaveClassicRequest>) -> Reply<LeaveClassicResponse> {
        let request = request.into_inner();
        let shard = self.shard_of(&request.group).await?;
        Ok(Response::new(shard.call(move |shard, now| shard.leave_classic(&request, now)).await?))
    }

    async fn describe_classic(
        &self,
        request: Request<DescribeClassicRequest>,
    ) -> Reply<DescribeClassicResponse> {
        let caller = Caller::of(&request);
        let group = request.into_inner().group;
        let shard = self.shard_of_any(&group).await?;
        Ok(Response::new(shard.call(move |shard, _| shard.describe_classic(&group, &caller)).await?))
    }

    async fn heartbeat_consumer(
        &self,
        request: Request<HeartbeatConsumerRequest>,
    ) -> Reply<HeartbeatConsumerResponse> {
        let origin = self.origin(&request);
        let shard = self.shard_of(&request.get_ref().group).await?;
        let beat = Heartbeat::checked(request.into_inner(), origin)?;
        self.refresh_mirrored_offsets(&shard, &beat.group, || beat.subscription()).await?;
        Ok(Response::new(shard.call(move |shard, now| shard.heartbeat_consumer(&beat, now)).await?))
    }

    async fn describe_consumer(
        &self,
        request: Request<DescribeConsumerRequest>,
    ) -> Reply<DescribeConsumerResponse> {
        let group = request.into_inner().group;
        let shard = self.shard_of(&group).await?;
        Ok(Response::new(shard.call(move |shard, _| shard.describe_consumer(&group)).await?))
    }

    async fn commit_kafka_offsets(
        &self,
        request: Request<CommitKafkaOffsetsRequest>,
    ) -> Reply<CommitKafkaOffsetsResponse> {
        let request = request.into_inner();
        let shard = self.shard_of_any(&request.group).await?;
        Ok(Response::new(shard.call(|shard, now| shard.commit_kafka_offsets(request, now)).await?))
    }

    async fn fetch_kafka_offsets(
        &self,
        request: Request<FetchKafkaOffsetsRequest>,
    ) -> Reply<FetchKafkaOffsetsResponse> {
        let request = request.into_inner();
        let shard = self.shard_of_any(&request.group).await?;
        let fetched = shard.read_latest(|shard, now| {
            let added =
                shard.added_partition_offsets(&request.group, &request.topics, &request.partition_counts);
            let group = request.group.clone();
            let response = shard.fetch_kafka_offsets(request, now)?;
            Ok((shard.gap_inspections(&group, &response.offsets), response, added))
        });
        let (gaps, mut response, added) = fetched.await?;
        let brokers = self.brokers();
        brokers.move_past_gaps(&mut response.offsets, gaps).await;
        brokers.include_added(&mut response.offsets, added).await;
        Ok(Response::new(response))
    }

    async fn delete_kafka_offsets(
        &self,
        request: Request<DeleteKafkaOffsetsRequest>,
    ) -> Reply<DeleteKafkaOffsetsResponse> {
        let request = request.into_inner();
        let shard = self.shard_of(&request.group).await?;
        Ok(Response::new(shard.call(move |shard, now| shard.delete_kafka_offsets(&request, now)).await?))
    }
}
