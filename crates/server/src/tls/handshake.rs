//! Opens an accepted connection, with a TLS handshake where its port has one.

use std::time::Duration;

use anabranch_transport::tls::{self, SEND_BUFFER_BYTES, Socket};
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

use super::{Tls, subject};

const HANDSHAKE_RECORD: u8 = 0x16;
/// Closing on unread bytes resets a connection, and the peer would lose the alert that says why.
const LINGER: Duration = Duration::from_millis(500);

/// The halves of a connection: plaintext on the left, and TLS on the right.
pub type Incoming = Either<OwnedReadHalf, ReadHalf<TlsStream<Socket>>>;
pub type Outgoing = Either<OwnedWriteHalf, WriteHalf<TlsStream<Socket>>>;

/// A connection after its handshake.
#[derive(Debug)]
pub struct Opened {
    pub incoming: Incoming,
    pub outgoing: Outgoing,
    /// The subject of the certificate that the peer showed.
    pub subject: Option<String>,
    /// The port has TLS and the peer does not. It must be told so, and not served.
    pub lacks_tls: bool,
}

/// Fails with the cause, unless the peer just went away.
pub(crate) async fn open(socket: TcpStream, tls: Option<&Tls>) -> Result<Opened, Option<String>> {
    socket.set_nodelay(true).or(Err(None))?;
    let mut first = [0];
    if tls.is_some() && !matches!(socket.peek(&mut first).await, Ok(1)) {
        return Err(None);
    }
    let Some(tls) = tls.filter(|_| first == [HANDSHAKE_RECORD]) else {
        let (incoming, outgoing) = socket.into_split();
        let incoming = Either::Left(incoming);
        let outgoing = Either::Left(outgoing);
        return Ok(Opened { incoming, outgoing, subject: None, lacks_tls: tls.is_some() });
    };
    let acceptor = TlsAcceptor::from(tls.0.read().server.clone());
    let handshake = acceptor
        .accept_with(Socket::new(socket), |session| session.set_buffer_limit(Some(SEND_BUFFER_BYTES)));
    match handshake.into_fallible().await {
        Ok(stream) => {
            let subject =
                stream.get_ref().1.peer_certificates().and_then(|chain| subject::of(chain.first()?));
            let (incoming, outgoing) = tokio::io::split(stream);
            Ok(Opened {
                incoming: Either::Right(incoming),
                outgoing: Either::Right(outgoing),
                subject,
                lacks_tls: false,
            })
        }
        Err((error, mut socket)) => {
            let _ = socket.shutdown().await;
            let _ = tokio::time::timeout(LINGER, tokio::io::copy(&mut socket, &mut tokio::io::sink())).await;
            Err(Some(
                tls::cause_of(&error)
                    .unwrap_or_else(|| "it hung up, perhaps over our certificate".to_owned()),
            ))
        }
    }
}
