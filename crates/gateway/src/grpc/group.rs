//! `GroupService`.

use anabranch_api::Error;
use anabranch_api::v1::group_service_server::GroupService;
use anabranch_api::v1::*;
use futures_util::{StreamExt, stream};
use tonic::{Request, Response, Status, Streaming};

use super::{Api, Responses, first_request, invalid, passed_on, split};

type Answer<T> = Result<Response<T>, Status>;

/// Passes a call on to the coordinator of the group that it names.
macro_rules! forward {
    ($api:expr, $method:ident, $request:expr) => {{
        let (caller, request) = split($request);
        let group = request.group.clone();
        let answer =
            $api.gateway.call_coordinator(&caller, &group, request, |mut stub, request| async move {
                stub.$method(request).await
            });
        Ok(Response::new(answer.await?))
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
        let Some(join_group_request::Request::Join(join)) = &first.request else {
            return Err(invalid("the first request must be `join`").into());
        };
        let (group, requests) = (join.group.clone(), stream::iter([first]).chain(passed_on(requests)));
        let mut replaced = Box::pin(self.gateway.coordinator_replaced(&group)?);
        let joined =
            self.gateway.call_coordinator(&caller, &group, requests, |mut stub, request| async move {
                stub.join_group(request).await
            });
        let responses = tokio::select! {
            joined = joined => joined?,
            error = &mut replaced => return Err(error.into()),
        };
        // A broken connection to the coordinator becomes an error worth a retry. `None` marks the end.
        let relayed =
            responses.map(|response| Some(response.map_err(Error::from))).chain(stream::iter([None]));
        let responses = stream::select(relayed, stream::once(replaced).map(|error| Some(Err(error))));
        let responses = tokio_stream::StreamExt::map_while(responses, |response| response);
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

    async fn delete_offsets(&self, request: Request<DeleteOffsetsRequest>) -> Answer<DeleteOffsetsResponse> {
        forward!(self, delete_offsets, request)
    }

    async fn delete_group(&self, request: Request<DeleteGroupRequest>) -> Answer<DeleteGroupResponse> {
        let (caller, request) = split(request);
        Ok(Response::new(self.gateway.delete_group(&caller, request).await?))
    }
}
