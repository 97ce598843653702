//! What the internal port and the client ports share: accepting connections, the TLS handshake, and HTTP/2 with health,
//! reflection and metrics.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_transport::KeptAlive;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::service::Routes;
use tonic_health::ServingStatus;
use tower::{Layer, Service};

use crate::metrics::MetricsLayer;
use crate::tls::{self, Incoming, Opened, Outgoing, Tls};

/// How long calls in flight get to finish at shutdown. Streams that are still open are then cut.
const DRAIN_TIME: Duration = Duration::from_millis(200);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// How much HTTP/2 buffers for one stream.
pub const SEND_BUFFER_BYTES: usize = 1 << 20;

/// How HTTP/2 begins. As the length of a Kafka request it would be over a gigabyte.
pub const HTTP2_OPENING: [u8; 4] = *b"PRI ";
/// Some clients connect long before they have anything to ask.
const OPENING_TIMEOUT: Duration = Duration::from_secs(600);

/// With the default of 128, the rest of a group that starts at once would wait a second to try again.
const BACKLOG: i32 = 4096;

/// Listens on `address`, or says why not. `flag` is how the user would choose another.
pub async fn bind(address: &str, flag: &str) -> Result<TcpListener> {
    let deepen = |listener| Ok(rustix::net::listen(&listener, BACKLOG).map(|()| listener)?);
    TcpListener::bind(address).await.and_then(deepen).map_err(|error| {
        let message = match error.kind() {
            io::ErrorKind::AddrInUse => {
                format!("{address} is already in use; stop what listens there, or give another {flag}")
            }
            _ => format!("cannot listen on {address} ({flag}): {error}"),
        };
        Error::new(ErrorCode::InvalidRequest, message)
    })
}

/// The next connection. It outlasts a shortage of descriptors.
pub(crate) async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) => tracing::warn!("cannot accept a connection: {error}"),
        }
        tokio::time::sleep(ACCEPT_PAUSE).await;
    }
}

/// Adds health to `routes`, and reflection on the encoded `FileDescriptorSet` in `api`. The health check knows the
/// server as a whole, and `services` by name. Then it runs `serve` for each connection until `shutdown`, and returns once every
/// connection is closed.
pub async fn serve_connections<F: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    routes: Routes,
    api: &'static [u8],
    services: &[&str],
    shutdown: CancellationToken,
    serve: impl Fn(TcpStream, Connection, Routes) -> F,
) -> Result<()> {
    let (health, health_service) = tonic_health::server::health_reporter();
    for service in services {
        health.set_service_status(service, ServingStatus::Serving).await;
    }
    let routes = with_reflection(routes.add_service(health_service), api)?.prepare();
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            () = shutdown.cancelled() => break,
            Some(_) = connections.join_next() => {}
            (socket, peer) = accept(&listener) => {
                connections.spawn(serve(socket, Connection { peer, shutdown: shutdown.clone() }, routes.clone()));
            }
        }
    }
    drop(listener);
    for service in services.iter().chain(&[""]) {
        health.set_service_status(service, ServingStatus::NotServing).await;
    }
    while connections.join_next().await.is_some() {}
    Ok(())
}

fn with_reflection(routes: Routes, api: &'static [u8]) -> Result<Routes> {
    let builder = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(api)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let broken = |error| Error::new(ErrorCode::Internal, format!("cannot offer reflection: {error}"));
    let routes = routes.add_service(builder().build_v1().map_err(broken)?);
    Ok(routes.add_service(builder().build_v1alpha().map_err(broken)?))
}

/// The answer to every call on a plaintext connection to a port with TLS.
pub fn needs_tls() -> Error {
    Error::new(ErrorCode::TlsFailed, "this port needs TLS, and the connection is plaintext")
}

/// A connection that has been accepted.
#[derive(Debug)]
pub struct Connection {
    pub peer: SocketAddr,
    pub shutdown: CancellationToken,
}

impl Connection {
    /// Makes the TLS handshake, if the port has TLS, and reads the first four bytes, which tell the protocol.
    ///
    /// A connection that lacks TLS is returned only if it speaks gRPC, which unlike Kafka's protocol has a way to say
    /// why it is refused. The caller must answer it with [`needs_tls`] until `handshake_deadline`.
    pub async fn open(
        &self,
        socket: TcpStream,
        tls: Option<&Tls>,
        handshake_deadline: Instant,
        report_failed_handshake: impl FnOnce(&str),
    ) -> Option<(Opened, [u8; 4])> {
        let peer = self.peer;
        // The large futures are boxed, so that a connection pays only for the stage and protocol that it is in.
        let handshake = timeout_at(handshake_deadline, Box::pin(tls::open(socket, tls)));
        let mut opened = match self.shutdown.run_until_cancelled(handshake).await? {
            Ok(Ok(opened)) => opened,
            Ok(Err(None)) => return None,
            Ok(Err(Some(cause))) => {
                report_failed_handshake(&format!("a TLS handshake failed: {cause}"));
                return None;
            }
            Err(_) => {
                tracing::warn!(%peer, "closed a connection: its TLS handshake took too long");
                return None;
            }
        };
        let opening = self.read_opening(&mut opened.incoming).await?;
        if opened.lacks_tls {
            tracing::warn!(%peer, "refused a connection: it is plaintext, and this port needs TLS");
        }
        (!opened.lacks_tls || opening == HTTP2_OPENING).then_some((opened, opening))
    }

    async fn read_opening(&self, incoming: &mut Incoming) -> Option<[u8; 4]> {
        let mut opening = [0; 4];
        let mut filled = 0;
        while filled < opening.len() {
            let read = tokio::time::timeout(OPENING_TIMEOUT, incoming.read(&mut opening[filled..]));
            match self.shutdown.run_until_cancelled(read).await {
                Some(Ok(Ok(count @ 1..))) => filled += count,
                Some(_) if filled > 0 => {
                    tracing::warn!(peer = %self.peer, "closed a connection: it sent only {filled} bytes");
                    return None;
                }
                // A probe of the port says nothing at all.
                _ => return None,
            }
        }
        Some(opening)
    }

    /// Serves gRPC until the peer goes or the server stops. `after_poll` runs each time that HTTP/2 has handed on
    /// all that it has read.
    pub async fn serve_http2<S>(
        &self,
        incoming: impl AsyncRead + Unpin + Send + 'static,
        outgoing: Outgoing,
        service: S,
        after_poll: impl Fn(),
    ) where
        S: Service<http::Request<hyper::body::Incoming>, Response = http::Response<Body>, Error = Infallible>,
        S: Clone + Send + 'static,
        S::Future: Send,
    {
        let socket = TokioIo::new(KeptAlive::new(tokio::io::join(incoming, outgoing)));
        let connection = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .initial_stream_window_size(anabranch_transport::STREAM_WINDOW_BYTES)
            .initial_connection_window_size(anabranch_transport::CONNECTION_WINDOW_BYTES)
            .max_frame_size(anabranch_transport::MAX_FRAME_BYTES)
            .max_concurrent_streams(anabranch_transport::MAX_STREAMS_PER_CONNECTION)
            // Calls that time out together are reset together. The default of 20 would close their connection.
            .max_pending_accept_reset_streams(anabranch_transport::MAX_STREAMS_PER_CONNECTION as usize)
            .max_send_buf_size(SEND_BUFFER_BYTES)
            .keep_alive_interval(anabranch_transport::PING_INTERVAL)
            .keep_alive_timeout(anabranch_transport::PING_TIMEOUT)
            .serve_connection(socket, TowerToHyperService::new(MetricsLayer.layer(service)));
        let mut connection = std::pin::pin!(connection);
        let served = std::future::poll_fn(|cx| {
            let polled = connection.as_mut().poll(cx);
            after_poll();
            polled
        });
        match self.shutdown.run_until_cancelled(served).await {
            Some(Ok(())) => {}
            Some(Err(error)) => tracing::debug!(peer = %self.peer, "a connection failed: {error}"),
            None => {
                connection.as_mut().graceful_shutdown();
                let _ = tokio::time::timeout(DRAIN_TIME, connection).await;
            }
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[tokio::test]
    async fn hundreds_of_clients_can_connect_before_one_is_accepted() {
        let listener = bind("127.0.0.1:0", "--listen").await.unwrap();
        let connect = |_| {
            std::net::TcpStream::connect_timeout(&listener.local_addr().unwrap(), Duration::from_secs(30))
        };
        assert_eq!((0..300).map(connect).collect::<io::Result<Vec<_>>>().unwrap().len(), 300);
    }
}
