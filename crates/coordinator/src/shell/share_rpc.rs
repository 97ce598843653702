//! `ShareGroupService` and `ShareStateService`: each call finds its shard and runs a handler there.

use anabranch_api::internal::share_group_service_server::ShareGroupService;
use anabranch_api::internal::share_state_service_server::ShareStateService;
use anabranch_api::internal::{
    AlterShareOffsetsRequest, AlterShareOffsetsResponse, DeleteShareOffsetsRequest,
    DeleteShareOffsetsResponse, DescribeShareRequest, DescribeShareResponse, LoadShareStateRequest,
    LoadShareStateResponse, ShareHeartbeatRequest, ShareHeartbeatResponse, WriteShareStateRequest,
    WriteShareStateResponse,
};
use anabranch_cluster::Caller;
use anabranch_server::{GrpcCaller, answer_each};
use futures_util::stream::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use super::Coordinator;

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl ShareGroupService for Coordinator {
    async fn share_heartbeat(
        &self,
        request: Request<ShareHeartbeatRequest>,
    ) -> Reply<ShareHeartbeatResponse> {
        let caller = Caller::of(&request);
        let host = caller.address.to_string();
        let request = request.into_inner();
        let shard = self.shard_of(&request.group).await?;
        if let Some(topics) = &request.topics {
            self.refresh_mirrored_start_offsets(&shard, &request.group, &topics.names).await?;
        }
        let response =
            shard.call(move |shard, now| shard.share_heartbeat(request, &caller.client_id, &host, now));
        Ok(Response::new(response.await?))
    }

    async fn describe_share(&self, request: Request<DescribeShareRequest>) -> Reply<DescribeShareResponse> {
        let group = request.into_inner().group;
        let shard = self.shard_of(&group).await?;
        let described = shard.call(move |shard, _| shard.describe_share(&group)).await?;
        Ok(Response::new(DescribeShareResponse { group: Some(described) }))
    }

    async fn alter_share_offsets(
        &self,
        request: Request<AlterShareOffsetsRequest>,
    ) -> Reply<AlterShareOffsetsResponse> {
        let request = request.into_inner();
        let shard = self.shard_of(&request.group).await?;
        Ok(Response::new(shard.call(move |shard, now| shard.alter_share_offsets(&request, now)).await?))
    }

    async fn delete_share_offsets(
        &self,
        request: Request<DeleteShareOffsetsRequest>,
    ) -> Reply<DeleteShareOffsetsResponse> {
        let request = request.into_inner();
        let shard = self.shard_of(&request.group).await?;
        Ok(Response::new(shard.call(move |shard, now| shard.delete_share_offsets(&request, now)).await?))
    }
}

#[tonic::async_trait]
impl ShareStateService for Coordinator {
    type WriteShareStateStream = BoxStream<'static, Result<WriteShareStateResponse, Status>>;

    async fn load_share_state(
        &self,
        request: Request<LoadShareStateRequest>,
    ) -> Reply<LoadShareStateResponse> {
        let request = request.into_inner();
        let shard = self.shard_of(&request.group).await?;
        Ok(Response::new(shard.read_latest(move |shard, now| shard.load_share_state(&request, now)).await?))
    }

    async fn write_share_state(
        &self,
        requests: Request<Streaming<WriteShareStateRequest>>,
    ) -> Reply<Self::WriteShareStateStream> {
        let coordinator = self.clone();
        Ok(answer_each(requests.into_inner(), move |request| write(coordinator.clone(), request)))
    }
}

async fn write(
    coordinator: Coordinator,
    request: WriteShareStateRequest,
) -> Result<WriteShareStateResponse, Status> {
    let shard = coordinator.shard_of(&request.group).await?;
    shard.call(|shard, now| shard.write_share_state(request, now)).await?;
    Ok(WriteShareStateResponse {})
}
