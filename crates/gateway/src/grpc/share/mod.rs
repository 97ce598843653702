//! `ShareService`.

mod fetch;

use anabranch_api::internal::{self, PartitionsOfTopic, TopicNames};
use anabranch_api::v1::share_heartbeat_response::{Assignment, Topic};
use anabranch_api::v1::share_service_client::ShareServiceClient;
use anabranch_api::v1::share_service_server::ShareService;
use anabranch_api::v1::{
    ShareFetchRequest, ShareFetchResponse, ShareHeartbeatRequest, ShareHeartbeatResponse, share_fetch_request,
};
use anabranch_server::GrpcCaller;
use anabranch_transport::sized;
use futures_util::StreamExt;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};

use self::fetch::FetchCall;
use super::{Api, Responses, first_request, invalid, passed_on, relay_for, split};
use crate::share::ShareMember;

#[tonic::async_trait]
impl ShareService for Api {
    type ShareFetchStream = Responses<ShareFetchResponse>;

    async fn share_heartbeat(
        &self,
        request: Request<ShareHeartbeatRequest>,
    ) -> Result<Response<ShareHeartbeatResponse>, Status> {
        let (caller, ShareHeartbeatRequest { group, member_id, member_epoch, topics }) = split(request);
        let topics = (!topics.is_empty()).then_some(TopicNames { names: topics });
        let request = internal::ShareHeartbeatRequest { group, member_id, member_epoch, rack: None, topics };
        let response = self.gateway.share_heartbeat(&caller, request).await?;
        let to_topic =
            |PartitionsOfTopic { topic, topic_id, partitions }| Topic { topic, topic_id, partitions };
        Ok(Response::new(ShareHeartbeatResponse {
            member_epoch: response.member_epoch,
            heartbeat_interval_ms: response.heartbeat_interval_ms,
            assignment: response
                .assignment
                .map(|set| Assignment { topics: set.topics.into_iter().map(to_topic).collect() }),
        }))
    }

    async fn share_fetch(
        &self,
        request: Request<Streaming<ShareFetchRequest>>,
    ) -> Result<Response<Self::ShareFetchStream>, Status> {
        let relay = relay_for(&self.gateway, request.metadata())?;
        let (caller, mut requests) = split(request);
        if let Some(channel) = relay {
            let request = caller.request(passed_on(requests));
            let responses = sized!(ShareServiceClient::new(channel)).share_fetch(request).await?;
            return Ok(Response::new(responses.into_inner().boxed()));
        }
        let gateway = self.gateway.clone();
        let (sender, responses) = mpsc::channel(1);
        // A task of its own, so that the locks are released even if the call is cancelled.
        tokio::spawn(async move {
            let group = match first_request(&mut requests).await.map(|first| first.request) {
                Ok(Some(share_fetch_request::Request::Start(start))) => start.group,
                other => {
                    let error = other.err().unwrap_or_else(|| invalid("the first request must be `start`"));
                    return drop(sender.send(Err(error)).await);
                }
            };
            // The end of a stream, which may be noticed late, must not release the locks of the member's next one.
            let member = ShareMember { group: group.into(), id: uuid::Uuid::new_v4().to_string().into() };
            let call =
                FetchCall { gateway, caller, member, responses: sender, ending: CancellationToken::new() };
            call.run(requests).await;
        });
        Ok(Response::new(ReceiverStream::new(responses).map(|response| Ok(response?)).boxed()))
    }
}
