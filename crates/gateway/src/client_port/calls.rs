//! The tower service that gives each gRPC call of a connection its caller, or refuses it.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use anabranch_server::listener::needs_tls;
use futures_util::future::BoxFuture;
use hyper::body::Incoming;
use tonic::Status;
use tonic::body::Body;
use tonic::service::Routes;
use tower::Service;

use super::cluster_check::ClusterCheck;
use crate::admission::grpc::GrpcClient;
use crate::admission::inflow::CountedBody;
use crate::grpc::serve_limited;

#[derive(Clone, Debug)]
pub(crate) struct Calls {
    pub(crate) peer: IpAddr,
    /// The port has TLS, and this connection does not.
    pub(crate) lacks_tls: bool,
    pub(crate) client: Arc<GrpcClient>,
    pub(crate) routes: ClusterCheck<Routes>,
}

impl Service<http::Request<Incoming>> for Calls {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Incoming>) -> Self::Future {
        let request = request.map(|body| Body::new(CountedBody::new(body, &self.client.inflow)));
        Box::pin(self.clone().serve(request))
    }
}

impl Calls {
    async fn serve(self, mut request: http::Request<Body>) -> Result<http::Response<Body>, Infallible> {
        let Self { peer, lacks_tls, client, routes } = self;
        let identified = if lacks_tls {
            Err(needs_tls())
        } else {
            client.identify(peer, request.uri().path(), request.headers()).await
        };
        let (caller, token_session) = match identified {
            Ok(identified) => identified,
            Err(error) => return Ok(Status::from(error).into_http()),
        };
        request.extensions_mut().insert(caller);
        request.extensions_mut().insert(client.link.clone());
        request.extensions_mut().insert(client.inflow.clone());
        if let Some(session) = &token_session {
            request = request.map(|body| session.limit_requests(body));
        }
        let mut response = serve_limited(routes, request, &client.admission).await;
        if let Some(session) = &token_session {
            response = response.map(|body| session.limit_responses(body));
        }
        Ok(response.map(|body| client.meter(body)))
    }
}
