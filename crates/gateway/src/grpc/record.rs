//! `RecordService`.

use anabranch_api::v1::record_service_server::RecordService;
use anabranch_api::v1::{ConsumeRequest, ConsumeResponse, ProduceRequest, ProduceResponse, consume_request};
use futures_util::StreamExt;
use tokio::sync::mpsc;
use tonic::{Request, Response, Status, Streaming};

use super::{Api, Responses, first_request, invalid, split};

#[tonic::async_trait]
impl RecordService for Api {
    type ConsumeStream = Responses<ConsumeResponse>;

    async fn produce(&self, request: Request<ProduceRequest>) -> Result<Response<ProduceResponse>, Status> {
        let (caller, request) = split(request);
        Ok(Response::new(self.gateway.produce(&caller, request).await?))
    }

    async fn consume(
        &self,
        request: Request<Streaming<ConsumeRequest>>,
    ) -> Result<Response<Self::ConsumeStream>, Status> {
        let (caller, mut requests) = split(request);
        let Some(consume_request::Request::Start(start)) = first_request(&mut requests).await?.request else {
            return Err(invalid("the first request must be `start`").into());
        };
        let session = self.gateway.consume(&caller, start).await?;
        let acks = requests.map(|request| match request?.request {
            Some(consume_request::Request::Ack(ack)) => Ok(ack),
            _ => Err(invalid("every request after the first must be an `ack`")),
        });
        // A task of its own, so that the acks are committed and the group is left even if the call is cancelled.
        let (sender, responses) = mpsc::channel(1);
        tokio::spawn(session.run(acks, sender));
        Ok(Response::new(self.within_memory(responses)))
    }
}
