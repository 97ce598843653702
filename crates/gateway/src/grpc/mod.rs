//! The public gRPC services. They only translate: what a call means is in `ops`.

mod admin;
mod batch;
mod cluster;
mod compression;
mod group;
mod message_limits;
mod mirror;
mod queue;
mod record;
mod schema;
mod security;
mod share;
mod transaction;

use std::sync::Arc;
use std::time::Duration;

use anabranch_api::v1::admin_service_server::AdminServiceServer;
use anabranch_api::v1::cluster_service_server::ClusterServiceServer;
use anabranch_api::v1::group_service_server::GroupServiceServer;
use anabranch_api::v1::mirror_service_server::MirrorServiceServer;
use anabranch_api::v1::queue_service_server::QueueServiceServer;
use anabranch_api::v1::record_service_server::RecordServiceServer;
use anabranch_api::v1::schema_service_server::SchemaServiceServer;
use anabranch_api::v1::security_service_server::SecurityServiceServer;
use anabranch_api::v1::share_service_server::ShareServiceServer;
use anabranch_api::v1::transaction_service_server::TransactionServiceServer;
use anabranch_api::{Error, ErrorCode, NodeId, Result, v1};
use anabranch_cluster::Caller;
use anabranch_server::GrpcCaller;
use anabranch_transport::BROKER_ID_HEADER;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::metadata::MetadataMap;
use tonic::service::Routes;
use tonic::transport::Channel;
use tonic::{Request, Status, Streaming};

pub(crate) use self::message_limits::serve_limited;
use crate::ops::{Gateway, Network};

/// How long a stream may take to send the request that says what it is for.
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// Decoded, a request takes several times its size, so this is well below the limit on batches.
const MAX_PLAIN_REQUEST_BYTES: usize = 8 << 20;

/// The names of the services in [`routes`].
pub(crate) const SERVICES: [&str; 11] = [
    v1::admin_service_server::SERVICE_NAME,
    v1::batch_service_server::SERVICE_NAME,
    v1::cluster_service_server::SERVICE_NAME,
    v1::group_service_server::SERVICE_NAME,
    v1::mirror_service_server::SERVICE_NAME,
    v1::queue_service_server::SERVICE_NAME,
    v1::record_service_server::SERVICE_NAME,
    v1::schema_service_server::SERVICE_NAME,
    v1::security_service_server::SERVICE_NAME,
    v1::share_service_server::SERVICE_NAME,
    v1::transaction_service_server::SERVICE_NAME,
];

type Responses<T> = BoxStream<'static, Result<T, Status>>;

/// The services of one listener.
#[derive(Clone, Debug)]
struct Api {
    gateway: Arc<Gateway>,
    network: Network,
}

impl Api {
    /// A plain call's responses, each held back while the broker has no memory for responses.
    fn within_memory<T: Send + 'static>(&self, responses: mpsc::Receiver<Result<T>>) -> Responses<T> {
        let pool = self.gateway.admission.responses.clone();
        let responses = ReceiverStream::new(responses).then(move |response| {
            let pool = pool.clone();
            async move { Ok((pool.acquire(0).await, response?).1) }
        });
        responses.boxed()
    }
}

/// The public gRPC services, for the clients on one network.
pub fn routes(gateway: &Arc<Gateway>, network: Network) -> Routes {
    let api = Api { gateway: gateway.clone(), network };
    Routes::new(AdminServiceServer::new(api.clone()))
        .add_service(ClusterServiceServer::new(api.clone()))
        .add_service(GroupServiceServer::new(api.clone()))
        .add_service(MirrorServiceServer::new(api.clone()))
        .add_service(QueueServiceServer::new(api.clone()))
        .add_service(SchemaServiceServer::new(api.clone()).max_decoding_message_size(MAX_PLAIN_REQUEST_BYTES))
        .add_service(SecurityServiceServer::new(api.clone()))
        .add_service(ShareServiceServer::new(api.clone()))
        .add_service(TransactionServiceServer::new(api.clone()))
        .add_service(batch::BatchServer(gateway.clone()))
        .add_service(RecordServiceServer::new(api).max_decoding_message_size(MAX_PLAIN_REQUEST_BYTES))
}

fn split<T>(request: Request<T>) -> (Caller, T) {
    (Caller::of(&request), request.into_inner())
}

fn invalid(message: &str) -> Error {
    Error::new(ErrorCode::InvalidRequest, message)
}

async fn first_request<T>(requests: &mut Streaming<T>) -> Result<T> {
    let first = tokio::time::timeout(FIRST_REQUEST_TIMEOUT, requests.message()).await;
    first.unwrap_or(Ok(None))?.ok_or_else(|| invalid("the stream sent no request"))
}

/// A client's requests, for passing on. A stream that breaks just ends.
fn passed_on<T, E>(requests: impl Stream<Item = Result<T, E>>) -> impl Stream<Item = T> {
    tokio_stream::StreamExt::map_while(requests, Result::ok)
}

/// The way to the broker that a stream is meant for, unless that is this one.
fn relay_for(gateway: &Gateway, headers: &MetadataMap) -> Result<Option<Channel>> {
    let Some(header) = headers.get(BROKER_ID_HEADER) else { return Ok(None) };
    let id = header.to_str().ok().and_then(|id| id.parse().ok());
    gateway.relay_to(NodeId(id.ok_or_else(|| invalid("the anabranch-broker-id header is not a number"))?))
}
