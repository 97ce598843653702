//! A broker's client port. It serves gRPC, and hands the connections that do not begin HTTP/2 to another protocol.

mod calls;
mod cluster_check;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use anabranch_api::{FILE_DESCRIPTOR_SET, Result};
use anabranch_cluster::Caller;
use anabranch_server::HTTP2_OPENING;
use anabranch_server::listener::{Connection, serve_connections};
use anabranch_server::tls::{Incoming, Opened, Outgoing};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

use self::calls::Calls;
use self::cluster_check::ClusterCheck;
use crate::admission::grpc::{GrpcClient, UnauthenticatedLimit};
use crate::admission::inflow::CountedReader;
use crate::admission::{Admission, Inflow, Link};
use crate::{Gateway, Network, grpc};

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

/// One listener's sockets all share this.
#[derive(Clone, Debug)]
pub struct ClientPort {
    cluster_id: Arc<str>,
    routes: Routes,
    other: Arc<dyn OtherProtocol>,
    admission: Arc<Admission>,
    skips_tls: bool,
    /// While this is true, every connection is closed, so that its client asks another broker.
    is_cut_off: watch::Receiver<bool>,
}

impl ClientPort {
    /// With `skips_tls` it is plaintext even if the broker has a certificate.
    pub fn new(
        gateway: &Arc<Gateway>,
        network: Network,
        other: Arc<dyn OtherProtocol>,
        skips_tls: bool,
    ) -> Self {
        Self {
            cluster_id: gateway.image().cluster_id().into(),
            routes: grpc::routes(gateway, network),
            other,
            admission: gateway.admission.clone(),
            skips_tls,
            is_cut_off: gateway.broker.is_cut_off(),
        }
    }

    /// Serves until `shutdown`, and returns once every connection is closed.
    pub async fn serve(self, listener: TcpListener, shutdown: CancellationToken) -> Result<()> {
        let port = Arc::new(self);
        let routes = port.routes.clone();
        let admit = move |socket, connection, routes| port.clone().admit(socket, connection, routes);
        serve_connections(listener, routes, FILE_DESCRIPTOR_SET, &grpc::SERVICES, shutdown, admit).await
    }

    /// Serves a connection for as long as the limits let it stay.
    async fn admit(self: Arc<Self>, socket: TcpStream, connection: Connection, routes: Routes) {
        let mut is_cut_off = self.is_cut_off.clone();
        if *is_cut_off.borrow() {
            // It is reset, since clients take a plain close before the first answer to mean that they need SASL.
            let _ = socket.set_zero_linger();
            return;
        }
        let peer = connection.peer;
        let Some(slot) = self.admission.acquire_slot(peer) else { return };
        let deadline = Instant::now() + self.admission.limits.handshake_timeout;
        let client = Admitted { port: &self, connection, link: slot.link.clone(), routes };
        tokio::select! {
            biased;
            () = client.serve(socket, deadline) => {}
            reason = slot.until_lost(deadline) => tracing::warn!(%peer, "closed a connection: {reason}"),
            Ok(_) = is_cut_off.wait_for(|is_cut_off| *is_cut_off) => {}
        }
    }
}

/// A connection that is within the limits.
struct Admitted<'a> {
    port: &'a ClientPort,
    connection: Connection,
    link: Arc<Link>,
    routes: Routes,
}

impl Admitted<'_> {
    async fn serve(self, socket: TcpStream, handshake_deadline: Instant) {
        let tls = self.port.admission.tls.as_deref().filter(|_| !self.port.skips_tls);
        let stranger = || Caller::anonymous(self.connection.peer.ip(), &[]);
        let refused = |cause: &str| self.port.admission.audit_trail.record_failed_login(&stranger(), cause);
        let Some((opened, opening)) = self.connection.open(socket, tls, handshake_deadline, refused).await
        else {
            return;
        };
        if opened.lacks_tls {
            let refusing = Box::pin(self.serve_grpc(opened, Bytes::copy_from_slice(&opening), None));
            let _ = timeout_at(handshake_deadline, refusing).await;
            return;
        }
        if opening == HTTP2_OPENING {
            return Box::pin(self.serve_grpc(opened, Bytes::copy_from_slice(&opening), None)).await;
        }
        let connection = OtherConnection {
            incoming: opened.incoming,
            outgoing: opened.outgoing,
            peer: self.connection.peer,
            subject: opened.subject,
            opening,
            admission: self.port.admission.clone(),
            link: self.link.clone(),
            shutdown: self.connection.shutdown.clone(),
        };
        if let Some(LoggedIn { incoming, outgoing, opening, user }) = self.port.other.serve(connection).await
        {
            let opened = Opened { incoming, outgoing, subject: None, lacks_tls: false };
            Box::pin(self.serve_grpc(opened, opening, Some(user))).await;
        }
    }

    async fn serve_grpc(self, opened: Opened, opening: Bytes, user: Option<Caller>) {
        let Self { port, connection, link, routes } = self;
        let Opened { incoming, outgoing, subject, lacks_tls } = opened;
        let admission = port.admission.clone();
        let inflow = Inflow::new(&admission.requests, &link);
        let token_sessions = Default::default();
        let client =
            Arc::new(GrpcClient { admission, link, subject, user, inflow: inflow.clone(), token_sessions });

        let incoming = UnauthenticatedLimit::new(io::Cursor::new(opening).chain(incoming), &client);
        let incoming = CountedReader { inner: incoming, inflow: inflow.clone() };
        let routes = ClusterCheck { cluster_id: port.cluster_id.clone(), inner: routes };
        let calls = Calls { peer: connection.peer.ip(), lacks_tls, client, routes };
        connection.serve_http2(incoming, outgoing, calls, move || inflow.note_dispatched()).await;
    }
}
