//! Makes the connections of a gRPC channel over TLS.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, ready};

use anabranch_api::{Error, ErrorCode, Result};
use http::Uri;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tonic::transport::{Channel, Endpoint};

use super::{DISTRUSTED, SEND_BUFFER_BYTES, Socket, cause_of};
use crate::dial::{channel_with, unreachable};
use crate::dns_check::Rechecked;

/// In TLS 1.3 a server refuses a client's certificate only after the client's handshake is over, and the gRPC library
/// then reports a closed connection. So the cause is kept here, and is the outcome of the channel's next try.
type Refusal = Arc<Mutex<Option<String>>>;

#[derive(Clone)]
pub struct Connector {
    config: Arc<dyn Fn() -> Arc<ClientConfig> + Send + Sync>,
    /// What a failure of TLS itself is reported as.
    failure: ErrorCode,
    /// A likely reason for a server to refuse our certificate. Its alert gives none.
    weakness: Option<Arc<str>>,
}

impl std::fmt::Debug for Connector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Connector").finish_non_exhaustive()
    }
}

impl Connector {
    /// `config` is asked at each connection.
    pub fn new(config: impl Fn() -> Arc<ClientConfig> + Send + Sync + 'static, failure: ErrorCode) -> Self {
        Self { config: Arc::new(config), failure, weakness: None }
    }

    #[must_use]
    pub fn with_weakness(self, weakness: Option<String>) -> Self {
        Self { weakness: weakness.map(Arc::from), ..self }
    }

    pub(crate) fn channel(&self, endpoint: Endpoint, rechecks: bool) -> Channel {
        let mut origin = endpoint.uri().clone().into_parts();
        origin.scheme = Some(http::uri::Scheme::HTTPS);
        let origin = Uri::from_parts(origin).unwrap_or_else(|_| endpoint.uri().clone());
        let connector = self.clone();
        let refusal = Refusal::default();
        let connect = move |socket, host| connector.clone().connect(socket, host, refusal.clone(), rechecks);
        channel_with(&endpoint.origin(origin), connect)
    }

    /// Starts TLS for another protocol than HTTP/2.
    pub async fn secure(
        &self,
        socket: TcpStream,
        host: String,
    ) -> Result<impl AsyncRead + AsyncWrite + use<>> {
        let mut config = ClientConfig::clone(&(self.config)());
        config.alpn_protocols.clear();
        let config = Arc::new(config);
        let connector = Self { config: Arc::new(move || config.clone()), ..self.clone() };
        connector.connect(socket, host, Refusal::default(), false).await
    }

    async fn connect(
        self,
        socket: TcpStream,
        host: String,
        refusal: Refusal,
        rechecks: bool,
    ) -> Result<Rechecked<Session>> {
        let failed = |cause: &str| match self.weakness.as_ref().filter(|_| cause == DISTRUSTED) {
            Some(weakness) => Error::new(self.failure, format!("TLS failed: {cause}: {weakness}")),
            None => Error::new(self.failure, format!("TLS failed: {cause}")),
        };
        if let Some(cause) = refusal.lock().unwrap_or_else(PoisonError::into_inner).take() {
            return Err(failed(&cause));
        }
        let name =
            ServerName::try_from(host.clone()).map_err(|_| failed("no certificate can bear its name"))?;
        let peer = socket.peer_addr().map_err(|error| unreachable(&error))?;
        let handshake =
            TlsConnector::from((self.config)()).connect_with(name, Socket::new(socket), |session| {
                session.set_buffer_limit(Some(SEND_BUFFER_BYTES))
            });
        let stream = handshake.await.map_err(|error| match cause_of(&error) {
            Some(cause) => failed(&cause),
            None => Error::new(
                ErrorCode::Unavailable,
                "it hung up in the TLS handshake, as a plaintext port does",
            ),
        })?;
        let session = Session { stream, refusal: Some(refusal) };
        Ok(Rechecked::new(session, rechecks.then_some(&host), peer))
    }
}

struct Session {
    stream: TlsStream<Socket>,
    /// Present until the server has sent something.
    refusal: Option<Refusal>,
}

impl AsyncRead for Session {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let outcome = ready!(Pin::new(&mut self.stream).poll_read(cx, into));
        if let (Some(refusal), Err(error)) = (self.refusal.take(), &outcome) {
            *refusal.lock().unwrap_or_else(PoisonError::into_inner) = cause_of(error);
        }
        Poll::Ready(outcome)
    }
}

impl AsyncWrite for Session {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
