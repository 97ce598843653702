//! The port on which a service serves the other services. It trusts the caller that a request carries.

use std::convert::Infallible;
use std::io;
use std::net::IpAddr;
use std::task::{Context, Poll};
use std::time::Duration;

use anabranch_api::{INTERNAL_FILE_DESCRIPTOR_SET, Result};
use anabranch_cluster::Caller;
use futures_util::future::BoxFuture;
use hyper::body::Incoming;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::body::Body;
use tonic::service::Routes;
use tower::{Service, ServiceExt};

use crate::listener::{Connection, needs_tls, serve_connections};
use crate::tls::{self, Opened};
use crate::{GrpcCaller, caller};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Serves `routes` until `shutdown`, and returns once every connection is closed.
pub async fn serve_internal_port(
    listener: TcpListener,
    routes: Routes,
    shutdown: CancellationToken,
) -> Result<()> {
    serve_connections(listener, routes, INTERNAL_FILE_DESCRIPTOR_SET, &[], shutdown, serve).await
}

async fn serve(socket: TcpStream, connection: Connection, routes: Routes) {
    let deadline = Instant::now() + HANDSHAKE_TIMEOUT;
    let tls = tls::INTERNAL.get().map(AsRef::as_ref);
    let refused = |cause: &str| tracing::warn!(peer = %connection.peer, "{cause}");
    let Some((opened, opening)) = connection.open(socket, tls, deadline, refused).await else { return };
    let Opened { incoming, outgoing, lacks_tls, .. } = opened;
    let incoming = io::Cursor::new(opening).chain(incoming);
    let calls = InternalCalls { peer: connection.peer.ip(), lacks_tls, routes };
    let serving = Box::pin(connection.serve_http2(incoming, outgoing, calls, || ()));
    if lacks_tls {
        let _ = timeout_at(deadline, serving).await;
    } else {
        serving.await;
    }
}

/// Gives each call of one connection its caller.
#[derive(Clone, Debug)]
struct InternalCalls {
    peer: IpAddr,
    lacks_tls: bool,
    routes: Routes,
}

impl Service<http::Request<Incoming>> for InternalCalls {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: http::Request<Incoming>) -> Self::Future {
        if self.lacks_tls {
            return Box::pin(std::future::ready(Ok(Status::from(needs_tls()).into_http())));
        }
        let headers = request.headers();
        let path = request.uri().path();
        let caller =
            caller::forwarded(headers, path).unwrap_or_else(|| Caller::connected(self.peer, headers, path));
        request.extensions_mut().insert(caller);
        Box::pin(self.routes.clone().oneshot(request.map(Body::new)))
    }
}
