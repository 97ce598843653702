//! Closes a connection that a stale DNS answer led to the wrong server.
//!
//! When a pod moves, resolvers give its old address for a while, and another pod may have that address by then. Such a
//! connection works, so nothing else would ever make its channel look the name up again.

use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use http::Uri;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::resolver::resolve;

/// The pauses between lookups. Answers do not stay stale for longer, so an old connection costs none.
const PAUSES_SECONDS: [u64; 7] = [1, 2, 4, 8, 16, 32, 64];

pub(crate) struct Rechecked<S> {
    stream: S,
    /// Resolves to whether the name has left the stream's peer.
    moved: Option<Pin<Box<dyn Future<Output = bool> + Send>>>,
}

/// The host of `uri`, if it is a name whose address can change.
pub(crate) fn movable_host(uri: &Uri) -> Option<&str> {
    uri.host().filter(|host| *host != "localhost" && host.trim_matches(['[', ']']).parse::<IpAddr>().is_err())
}

impl<S> Rechecked<S> {
    /// With no `host` it only passes the stream on.
    pub(crate) fn new(stream: S, host: Option<&str>, peer: SocketAddr) -> Self {
        Self { stream, moved: host.map(|host| Box::pin(has_moved(host.to_owned(), peer)) as _) }
    }
}

async fn has_moved(host: String, peer: SocketAddr) -> bool {
    for pause in PAUSES_SECONDS {
        tokio::time::sleep(Duration::from_secs(pause)).await;
        // A resolver that fails says nothing against a connection that works.
        if let Ok(found) = resolve(&host).await
            && !found.contains(&peer.ip())
        {
            return true;
        }
    }
    false
}

impl<S: AsyncRead + Unpin> AsyncRead for Rechecked<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some(Poll::Ready(moved)) = self.moved.as_mut().map(|moved| moved.as_mut().poll(cx)) {
            self.moved = None;
            if moved {
                let cause = "its name now has another address";
                return Poll::Ready(Err(io::Error::new(io::ErrorKind::ConnectionAborted, cause)));
            }
        }
        Pin::new(&mut self.stream).poll_read(cx, into)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Rechecked<S> {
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
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
