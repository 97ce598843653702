//! The tower service that gives each gRPC call of a connection its caller, or refuses it.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use anabranch_api::{Error, ErrorCode};
use futures_util::future::BoxFuture;
use hyper::body::Incoming;
use tonic::Status;
use tonic::body::Body;
use tonic::service::Routes;
use tower::{Service, ServiceExt};

use crate::Caller;
use crate::admission::grpc::Visitor;
use crate::admission::inflow::CountedBody;
use crate::cluster_check::ClusterCheck;

#[derive(Clone, Debug)]
pub(crate) struct Calls {
    pub(crate) peer: IpAddr,
    /// The port has TLS, and this connection does not.
    pub(crate) lacks_tls: bool,
    /// Absent on an internal port.
    pub(crate) visitor: Option<Arc<Visitor>>,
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
        let request = request.map(|body| match &self.visitor {
            Some(visitor) => Body::new(CountedBody::new(body, &visitor.inflow)),
            None => Body::new(body),
        });
        Box::pin(self.clone().serve(request))
    }
}

impl Calls {
    async fn serve(self, mut request: http::Request<Body>) -> Result<http::Response<Body>, Infallible> {
        let (Self { peer, lacks_tls, visitor, routes }, headers) = (self, request.headers());
        let caller = match &visitor {
            _ if lacks_tls => {
                Err(Error::new(ErrorCode::TlsFailed, "this port needs TLS, and the connection is plaintext"))
            }
            Some(visitor) => visitor.identify(peer, request.uri().path(), headers).await,
            None => Ok(Caller::forwarded(headers).unwrap_or_else(|| Caller::connected(peer, headers))),
        };
        match caller {
            Ok(caller) => request.extensions_mut().insert(caller),
            Err(error) => return Ok(Status::from(error).into_http()),
        };
        let Some(visitor) = visitor else { return routes.oneshot(request).await };
        request.extensions_mut().insert(visitor.link.clone());
        request.extensions_mut().insert(visitor.inflow.clone());
        Ok(routes.oneshot(request).await?.map(|body| visitor.meter(body)))
    }
}
