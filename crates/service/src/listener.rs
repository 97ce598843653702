//! Binding a port, and serving gRPC on it with health, reflection, metrics and each request's caller.
//! A client port hands the connections that do not speak HTTP/2 to another protocol.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::{Error, ErrorCode, Result, transport};
use futures_util::future::BoxFuture;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tower::ServiceBuilder;

use crate::Caller;
use crate::cluster_check::ClusterCheck;
use crate::metrics::MetricsLayer;

/// How long calls in flight get to finish at shutdown. Streams that are still open are then cut.
const DRAIN_TIME: Duration = Duration::from_millis(200);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const SEND_BUFFER_BYTES: usize = 1 << 20;

/// How HTTP/2 begins. As the length of a Kafka request it would be over a gigabyte.
const HTTP2_OPENING: [u8; 4] = *b"PRI ";
/// Some clients connect long before they have anything to ask.
const OPENING_PATIENCE: Duration = Duration::from_secs(600);

/// A client's connection that does not speak HTTP/2.
#[derive(Debug)]
pub struct OtherConnection {
    pub socket: TcpStream,
    pub peer: SocketAddr,
    /// What has been read from it so far.
    pub opening: [u8; 4],
    pub shutdown: CancellationToken,
}

/// Serves the other protocol of a client port.
pub trait OtherProtocol: std::fmt::Debug + Send + Sync {
    fn serve(&self, connection: OtherConnection) -> BoxFuture<'static, ()>;
}

/// Who connects to a listener.
#[derive(Clone, Debug)]
pub enum Port {
    /// Anybody: the caller is whoever holds the connection.
    Client { cluster_id: Arc<str>, other: Arc<dyn OtherProtocol> },
    /// Other services, which may speak for a caller.
    Internal,
}

/// Listens on `address`, or says why not. `flag` is how the user would choose another.
pub async fn bind(address: &str, flag: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.map_err(|error| {
        let message = match error.kind() {
            io::ErrorKind::AddrInUse => {
                format!("{address} is already in use; stop what listens there, or give another {flag}")
            }
            _ => format!("cannot listen on {address} ({flag}): {error}"),
        };
        Error::new(ErrorCode::InvalidRequest, message)
    })
}

/// Serves `routes` until `shutdown`, and returns once every connection is closed.
pub async fn serve_grpc(
    listener: TcpListener,
    port: Port,
    routes: Routes,
    shutdown: CancellationToken,
) -> Result<()> {
    let (health, health_service) = tonic_health::server::health_reporter();
    let routes = with_reflection(routes.add_service(health_service), &port)?.prepare();
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            () = shutdown.cancelled() => break,
            Some(_) = connections.join_next() => {}
            accepted = listener.accept() => match accepted {
                Ok((socket, peer)) => {
                    connections.spawn(serve_connection(socket, peer, port.clone(), routes.clone(), shutdown.clone()));
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            },
        }
    }
    drop(listener);
    health.set_service_status("", tonic_health::ServingStatus::NotServing).await;
    while connections.join_next().await.is_some() {}
    Ok(())
}

fn with_reflection(routes: Routes, port: &Port) -> Result<Routes> {
    let api = match port {
        Port::Client { .. } => anabranch_api::FILE_DESCRIPTOR_SET,
        Port::Internal => anabranch_api::INTERNAL_FILE_DESCRIPTOR_SET,
    };
    let builder = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(api)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let broken = |error| Error::new(ErrorCode::Internal, format!("cannot offer reflection: {error}"));
    let routes = routes.add_service(builder().build_v1().map_err(broken)?);
    Ok(routes.add_service(builder().build_v1alpha().map_err(broken)?))
}

async fn serve_connection(
    mut socket: TcpStream,
    peer: SocketAddr,
    port: Port,
    routes: Routes,
    shutdown: CancellationToken,
) {
    if let Err(error) = socket.set_nodelay(true) {
        return tracing::debug!(%peer, "dropped a connection: {error}");
    }
    let (mut opening, mut filled) = ([0; 4], 0);
    while filled < opening.len() {
        let read = tokio::time::timeout(OPENING_PATIENCE, socket.read(&mut opening[filled..]));
        match shutdown.run_until_cancelled(read).await {
            Some(Ok(Ok(count @ 1..))) => filled += count,
            Some(_) if filled > 0 => {
                return tracing::warn!(%peer, "closed a connection: it sent only {filled} bytes");
            }
            // A probe of the port says nothing at all.
            _ => return,
        }
    }
    let cluster_id = match port {
        Port::Client { other, .. } if opening != HTTP2_OPENING => {
            return other.serve(OtherConnection { socket, peer, opening, shutdown }).await;
        }
        Port::Client { cluster_id, .. } => Some(cluster_id),
        Port::Internal => None,
    };
    let (incoming, outgoing) = socket.into_split();
    let socket = tokio::io::join(io::Cursor::new(opening).chain(incoming), outgoing);
    let is_internal = cluster_id.is_none();
    let identify = move |mut request: http::Request<Incoming>| {
        let forwarded = is_internal.then(|| Caller::forwarded(request.headers())).flatten();
        let caller = forwarded.unwrap_or_else(|| Caller::connected(peer.ip(), request.headers()));
        request.extensions_mut().insert(caller);
        request
    };
    let service = ServiceBuilder::new()
        .map_request(identify)
        .layer(MetricsLayer)
        .service(ClusterCheck { cluster_id, inner: routes });
    let connection = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .initial_stream_window_size(transport::STREAM_WINDOW_BYTES)
        .initial_connection_window_size(transport::CONNECTION_WINDOW_BYTES)
        .max_frame_size(transport::MAX_FRAME_BYTES)
        .max_concurrent_streams(transport::MAX_STREAMS_PER_CONNECTION)
        .max_send_buf_size(SEND_BUFFER_BYTES)
        .keep_alive_interval(transport::PING_INTERVAL)
        .keep_alive_timeout(transport::PING_TIMEOUT)
        .serve_connection(TokioIo::new(socket), TowerToHyperService::new(service));
    let mut connection = std::pin::pin!(connection);
    match shutdown.run_until_cancelled(connection.as_mut()).await {
        Some(Ok(())) => {}
        Some(Err(error)) => tracing::debug!(%peer, "a connection failed: {error}"),
        None => {
            connection.as_mut().graceful_shutdown();
            let _ = tokio::time::timeout(DRAIN_TIME, connection).await;
        }
    }
}
