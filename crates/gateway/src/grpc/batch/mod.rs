//! `BatchService`: routes its two streams, or relays them to the broker that they are meant for.

mod fetch;
mod produce;
mod window;

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use anabranch_api::v1::{self, InitProducerRequest, InitProducerResponse};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::Caller;
use anabranch_server::GrpcCaller;
use anabranch_transport::bulk::{self, Bulk, FETCH_BATCHES, INIT_PRODUCER, Messages, PRODUCE_BATCHES};
use futures_util::future::BoxFuture;
use futures_util::{Stream, StreamExt, stream};
use tonic::body::Body;
use tonic::codegen::{Service, http};
use tonic::{Request, Status};

use super::{passed_on, relay_for, split};
use crate::Gateway;
use crate::admission::SMALL_BYTES;

type Start<Req, S> = fn(Arc<Gateway>, Caller, Messages<Req>) -> S;

/// It is routed by hand, since the generated server would copy every batch.
#[derive(Clone, Debug)]
pub(super) struct BatchServer(pub(super) Arc<Gateway>);

impl tonic::server::NamedService for BatchServer {
    const NAME: &str = v1::batch_service_server::SERVICE_NAME;
}

impl Service<http::Request<Body>> for BatchServer {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let server = self.clone();
        let uri = request.uri().clone();
        let request = Request::from_http(request);
        Box::pin(async move {
            let response = match uri.path() {
                INIT_PRODUCER => server.init_producer(request).await,
                PRODUCE_BATCHES => server.serve(PRODUCE_BATCHES, request, produce::start).await,
                FETCH_BATCHES => server.serve(FETCH_BATCHES, request, fetch::start).await,
                _ => Err(Error::new(ErrorCode::Unsupported, "BatchService has no such method")),
            };
            Ok(response.unwrap_or_else(|error| Status::from(error).into_http()))
        })
    }
}

impl BatchServer {
    async fn init_producer(&self, request: Request<Body>) -> Result<http::Response<Body>> {
        let (caller, body) = split(request);
        // Read to its end, or dropping it would reset the call.
        let mut requests = Messages::<InitProducerRequest>::requests(body).at_most(SMALL_BYTES);
        while requests.next().await.transpose()?.is_some() {}
        let producer_id = self.0.init_producer(&caller).await?.0;
        Ok(bulk::respond(stream::iter([Ok(InitProducerResponse { producer_id, producer_epoch: 0 })])))
    }

    /// Serves a stream here, or relays it to the broker that it is meant for.
    async fn serve<
        Req: Bulk + Default,
        Res: Bulk + Default,
        S: Stream<Item = Result<Res>> + Send + 'static,
    >(
        &self,
        path: &'static str,
        request: Request<Body>,
        start: Start<Req, S>,
    ) -> Result<http::Response<Body>> {
        let relay = relay_for(&self.0, request.metadata())?;
        let (caller, body) = split(request);
        let requests = Messages::requests(body).at_most(self.0.admission.limits.request_bytes);
        Ok(match relay {
            Some(channel) => {
                bulk::respond(bulk::call::<_, Res>(channel, path, caller.request(passed_on(requests))).await?)
            }
            None => bulk::respond(start(self.0.clone(), caller, requests)),
        })
    }
}
