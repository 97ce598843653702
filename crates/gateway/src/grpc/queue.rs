//! `QueueService`.

use anabranch_api::v1::queue_service_server::QueueService;
use anabranch_api::v1::{ReceiveRequest, ReceiveResponse, receive_request};
use futures_util::StreamExt;
use tokio::sync::mpsc;
use tonic::{Request, Response, Status, Streaming};

use super::{Api, Responses, first_request, invalid, split};

#[tonic::async_trait]
impl QueueService for Api {
    type ReceiveStream = Responses<ReceiveResponse>;

    async fn receive(
        &self,
        request: Request<Streaming<ReceiveRequest>>,
    ) -> Result<Response<Self::ReceiveStream>, Status> {
        let (caller, mut requests) = split(request);
        let Some(receive_request::Request::Start(start)) = first_request(&mut requests).await?.request else {
            return Err(invalid("the first request must be `start`").into());
        };
        let session = self.gateway.receive(&caller, start).await?;
        let acknowledgements = requests.map(|request| match request?.request {
            Some(receive_request::Request::Acknowledge(acknowledge)) => Ok(acknowledge),
            _ => Err(invalid("every request after the first must be an `acknowledge`")),
        });
        // A task of its own, so that the group is left even if the call is cancelled.
        let (sender, responses) = mpsc::channel(1);
        tokio::spawn(session.run(acknowledgements, sender));
        Ok(Response::new(self.within_memory(responses)))
    }
}
