//! Binding a port, and serving gRPC on it with health, reflection, metrics and each request's caller.
//! A client port hands the connections that do not speak HTTP/2 to another protocol.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::{Error, ErrorCode, Result, transport};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tower::Layer;

use crate::Caller;
use crate::admission::grpc::{Rationed, Visitor};
use crate::admission::inflow::CountedReader;
use crate::admission::{Admission, Inflow, Link};
use crate::calls::Calls;
use crate::cluster_check::ClusterCheck;
use crate::metrics::MetricsLayer;
use crate::tls::{self, Incoming, Opened, Outgoing, Tls};

/// How long calls in flight get to finish at shutdown. Streams that are still open are then cut.
const DRAIN_TIME: Duration = Duration::from_millis(200);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const INTERNAL_HANDSHAKE_PATIENCE: Duration = Duration::from_secs(10);
pub(crate) const SEND_BUFFER_BYTES: usize = 1 << 20;

/// How HTTP/2 begins. As the length of a Kafka request it would be over a gigabyte.
pub const HTTP2_OPENING: [u8; 4] = *b"PRI ";
/// Some clients connect long before they have anything to ask.
const OPENING_PATIENCE: Duration = Duration::from_secs(600);

/// A client's connection that does not speak HTTP/2.
#[derive(Debug)]
pub struct OtherConnection {
    pub incoming: Incoming,
    pub outgoing: Outgoing,
    pub peer: SocketAddr,
    /// The subject of the certificate that it showed.
    pub subject: Option<String>,
    pub admission: Arc<Admission>,
    pub link: Arc<Link>,
    /// What has been read from it so far.
    pub opening: [u8; 4],
    pub shutdown: CancellationToken,
}

/// A connection that logged in with the other protocol's SASL, and then began HTTP/2. That is how a gRPC client
/// proves a password without sending it.
#[derive(Debug)]
pub struct LoggedIn {
    pub incoming: Incoming,
    pub outgoing: Outgoing,
    /// What has been read of HTTP/2 so far.
    pub opening: Bytes,
    pub user: Caller,
}

/// Serves the other protocol of a client port.
pub trait OtherProtocol: std::fmt::Debug + Send + Sync {
    fn serve(&self, connection: OtherConnection) -> BoxFuture<'static, Option<LoggedIn>>;
}

/// Who connects to a listener.
#[derive(Clone, Debug)]
pub enum Port {
    /// Anybody whom `admission` lets in.
    Client {
        cluster_id: Arc<str>,
        other: Arc<dyn OtherProtocol>,
        admission: Arc<Admission>,
        skips_tls: bool,
        /// While this is true, every connection is closed, so that its client asks another broker.
        is_cut_off: watch::Receiver<bool>,
    },
    /// Other services, which may speak for a caller.
    Internal,
}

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
            (socket, peer) = accept(&listener) => {
                connections.spawn(serve_connection(socket, peer, port.clone(), routes.clone(), shutdown.clone()));
            }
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

/// A connection that has been accepted.
struct Accepted {
    peer: SocketAddr,
    port: Port,
    /// Absent on an internal port.
    link: Option<Arc<Link>>,
    routes: Routes,
    shutdown: CancellationToken,
}

async fn serve_connection(
    socket: TcpStream,
    peer: SocketAddr,
    port: Port,
    routes: Routes,
    shutdown: CancellationToken,
) {
    let Port::Client { admission, skips_tls, is_cut_off, .. } = &port else {
        let accepted = Accepted { peer, port, link: None, routes, shutdown };
        return accepted
            .serve(socket, tls::INTERNAL.get().cloned(), Instant::now() + INTERNAL_HANDSHAKE_PATIENCE)
            .await;
    };
    if *is_cut_off.borrow() {
        // It is reset, since clients take a plain close before the first answer to mean that they need SASL.
        let _ = socket.set_zero_linger();
        return;
    }
    let mut is_cut_off = is_cut_off.clone();
    let Some(seat) = admission.seat(peer) else { return };
    let tls = admission.tls.clone().filter(|_| !skips_tls);
    let deadline = Instant::now() + admission.limits.handshake_timeout;
    let accepted = Accepted { peer, port, link: Some(seat.link.clone()), routes, shutdown };
    tokio::select! {
        biased;
        () = accepted.serve(socket, tls, deadline) => {}
        reason = seat.until_lost(deadline) => tracing::warn!(%peer, "closed a connection: {reason}"),
        Ok(_) = is_cut_off.wait_for(|is_cut_off| *is_cut_off) => {}
    }
}

impl Accepted {
    async fn serve(self, socket: TcpStream, tls: Option<Arc<Tls>>, handshake_deadline: Instant) {
        let peer = self.peer;
        // The large futures are boxed, so that a connection pays only for the stage and protocol that it is in.
        let opened = timeout_at(handshake_deadline, Box::pin(tls::open(socket, tls.as_deref())));
        let mut opened = match self.shutdown.run_until_cancelled(opened).await {
            Some(Ok(Ok(opened))) => opened,
            Some(Ok(Err(Some(cause)))) => return tracing::warn!(%peer, "a TLS handshake failed: {cause}"),
            Some(Err(_)) => {
                return tracing::warn!(%peer, "closed a connection: its TLS handshake took too long");
            }
            Some(Ok(Err(None))) | None => return,
        };
        let Some(opening) = self.read_opening(&mut opened.incoming).await else { return };
        if opened.lacks_tls {
            tracing::warn!(%peer, "refused a connection: it is plaintext, and this port needs TLS");
        }
        match (&self.port, &self.link) {
            _ if opened.lacks_tls && opening != HTTP2_OPENING => {}
            // gRPC, unlike Kafka's protocol, has a way to say why.
            _ if opened.lacks_tls => {
                let refusing = Box::pin(self.serve_http2(opened, Bytes::copy_from_slice(&opening), None));
                drop(timeout_at(handshake_deadline, refusing).await)
            }
            (Port::Client { other, admission, .. }, Some(link)) if opening != HTTP2_OPENING => {
                let Opened { incoming, outgoing, subject, .. } = opened;
                let connection = OtherConnection {
                    incoming,
                    outgoing,
                    peer,
                    subject,
                    opening,
                    admission: admission.clone(),
                    link: link.clone(),
                    shutdown: self.shutdown.clone(),
                };
                if let Some(LoggedIn { incoming, outgoing, opening, user }) = other.serve(connection).await {
                    let opened = Opened { incoming, outgoing, subject: None, lacks_tls: false };
                    Box::pin(self.serve_http2(opened, opening, Some(user))).await;
                }
            }
            _ => Box::pin(self.serve_http2(opened, Bytes::copy_from_slice(&opening), None)).await,
        }
    }

    async fn read_opening(&self, incoming: &mut Incoming) -> Option<[u8; 4]> {
        let (mut opening, mut filled) = ([0; 4], 0);
        while filled < opening.len() {
            let read = tokio::time::timeout(OPENING_PATIENCE, incoming.read(&mut opening[filled..]));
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

    async fn serve_http2(self, opened: Opened, opening: Bytes, user: Option<Caller>) {
        let (Self { peer, port, link, routes, shutdown }, Opened { incoming, outgoing, subject, lacks_tls }) =
            (self, opened);
        let (cluster_id, visitor) = match (port, link) {
            (Port::Client { cluster_id, admission, .. }, Some(link)) => {
                let inflow = Inflow::new(&admission.requests, &link);
                (Some(cluster_id), Some(Arc::new(Visitor { admission, link, subject, user, inflow })))
            }
            _ => (None, None),
        };
        let incoming = Rationed::new(io::Cursor::new(opening).chain(incoming), visitor.as_deref());
        let inflow = visitor.as_ref().map(|visitor| visitor.inflow.clone());
        let incoming = CountedReader { inner: incoming, inflow: inflow.clone() };
        let routes = ClusterCheck { cluster_id, inner: routes };
        let calls = Calls { peer: peer.ip(), lacks_tls, visitor, routes };
        let (socket, service) = (tokio::io::join(incoming, outgoing), MetricsLayer.layer(calls));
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
        let served = std::future::poll_fn(|cx| {
            let polled = connection.as_mut().poll(cx);
            if let Some(inflow) = &inflow {
                inflow.note_dispatched();
            }
            polled
        });
        match shutdown.run_until_cancelled(served).await {
            Some(Ok(())) => {}
            Some(Err(error)) => tracing::debug!(%peer, "a connection failed: {error}"),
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
