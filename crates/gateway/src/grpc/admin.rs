//! `AdminService`.

use anabranch_api::internal::alter_request::Request as Alteration;
use anabranch_api::v1::admin_service_server::AdminService;
use anabranch_api::v1::*;
use tonic::{Request, Response, Status};

use super::{Api, split};

type Answer<T> = Result<Response<T>, Status>;

impl Api {
    async fn alter<Req, Res: Default>(
        &self,
        request: Request<Req>,
        alteration: fn(Req) -> Alteration,
    ) -> Answer<Res> {
        let (caller, request) = split(request);
        self.gateway.alter(&caller, alteration(request)).await?;
        Ok(Response::new(Res::default()))
    }
}

#[tonic::async_trait]
impl AdminService for Api {
    async fn describe_cluster(
        &self,
        request: Request<DescribeClusterRequest>,
    ) -> Answer<DescribeClusterResponse> {
        Ok(Response::new(self.gateway.describe_cluster(&split(request).0, &self.network)))
    }

    async fn create_topic(&self, request: Request<CreateTopicRequest>) -> Answer<CreateTopicResponse> {
        let (caller, request) = split(request);
        Ok(Response::new(self.gateway.create_topic(&caller, request).await?.0))
    }

    async fn list_topics(&self, request: Request<ListTopicsRequest>) -> Answer<ListTopicsResponse> {
        let (caller, request) = split(request);
        Ok(Response::new(self.gateway.list_topics(&caller, &request)))
    }

    async fn describe_topic(&self, request: Request<DescribeTopicRequest>) -> Answer<DescribeTopicResponse> {
        let (caller, request) = split(request);
        Ok(Response::new(self.gateway.describe_topic(&caller, &self.network, request).await?))
    }

    async fn delete_topic(&self, request: Request<DeleteTopicRequest>) -> Answer<DeleteTopicResponse> {
        self.alter(request, Alteration::DeleteTopic).await
    }

    async fn add_partitions(&self, request: Request<AddPartitionsRequest>) -> Answer<AddPartitionsResponse> {
        self.alter(request, Alteration::AddPartitions).await
    }

    async fn describe_configs(
        &self,
        request: Request<DescribeConfigsRequest>,
    ) -> Answer<DescribeConfigsResponse> {
        let (caller, request) = split(request);
        Ok(Response::new(self.gateway.describe_configs(&caller, request)?))
    }

    async fn alter_configs(&self, request: Request<AlterConfigsRequest>) -> Answer<AlterConfigsResponse> {
        self.alter(request, Alteration::AlterConfigs).await
    }

    async fn list_offsets(&self, request: Request<ListOffsetsRequest>) -> Answer<ListOffsetsResponse> {
        let (caller, request) = split(request);
        Ok(Response::new(self.gateway.list_offsets(&caller, request).await?))
    }

    async fn delete_records(&self, request: Request<DeleteRecordsRequest>) -> Answer<DeleteRecordsResponse> {
        let (caller, request) = split(request);
        Ok(Response::new(self.gateway.delete_records(&caller, request).await?))
    }
}
