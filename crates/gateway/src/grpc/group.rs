//! `GroupService`.

use anabranch_api::v1::group_service_server::GroupService;
use anabranch_api::v1::*;
use futures_util::StreamExt;
use tonic::{Request, Response, Status, Streaming};

use super::{Api, Responses, first_request, passed_on, split};

type Answer<T> = Result<Response<T>, Status>;

/// Calls the operation of the same name.
macro_rules! forward {
    ($api:expr, $method:ident, $request:expr) => {{
        let (caller, request) = split($request);
        Ok(Response::new($api.gateway.$method(&caller, request).await?))
    }};
}

#[tonic::async_trait]
impl GroupService for Api {
    type JoinGroupStream = Responses<JoinGroupResponse>;

    async fn join_group(
        &self,
        request: Request<Streaming<JoinGroupRequest>>,
    ) -> Answer<Self::JoinGroupStream> {
        let (caller, mut requests) = split(request);
        let first = first_request(&mut requests).await?;
        let responses = self.gateway.join_group(caller, first, passed_on(requests)).await?;
        Ok(Response::new(responses.map(|response| Ok(response?)).boxed()))
    }

    async fn commit_offsets(&self, request: Request<CommitOffsetsRequest>) -> Answer<CommitOffsetsResponse> {
        forward!(self, commit_offsets, request)
    }

    async fn fetch_offsets(&self, request: Request<FetchOffsetsRequest>) -> Answer<FetchOffsetsResponse> {
        forward!(self, fetch_offsets, request)
    }

    async fn list_groups(&self, request: Request<ListGroupsRequest>) -> Answer<ListGroupsResponse> {
        Ok(Response::new(self.gateway.list_groups(&split(request).0).await?))
    }

    async fn describe_group(&self, request: Request<DescribeGroupRequest>) -> Answer<DescribeGroupResponse> {
        let (caller, request) = split(request);
        Ok(Response::new(self.gateway.describe_group(&caller, &self.network, request).await?))
    }

    async fn reset_offsets(&self, request: Request<ResetOffsetsRequest>) -> Answer<ResetOffsetsResponse> {
        forward!(self, reset_offsets, request)
    }

    async fn pause_group(&self, request: Request<PauseGroupRequest>) -> Answer<PauseGroupResponse> {
        forward!(self, pause_group, request)
    }

    async fn resume_group(&self, request: Request<ResumeGroupRequest>) -> Answer<ResumeGroupResponse> {
        forward!(self, resume_group, request)
    }

    async fn narrow_group(&self, request: Request<NarrowGroupRequest>) -> Answer<NarrowGroupResponse> {
        forward!(self, narrow_group, request)
    }

    async fn delete_offsets(&self, request: Request<DeleteOffsetsRequest>) -> Answer<DeleteOffsetsResponse> {
        forward!(self, delete_offsets, request)
    }

    async fn delete_group(&self, request: Request<DeleteGroupRequest>) -> Answer<DeleteGroupResponse> {
        let (caller, request) = split(request);
        Ok(Response::new(self.gateway.delete_group(&caller, request).await?))
    }
}
