//! The socket under a TLS session.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

/// How much a session may encrypt ahead of its socket, and so how much one system call sends.
pub const SEND_BUFFER_BYTES: usize = 256 << 10;
const READ_AHEAD_BYTES: usize = 256 << 10;

/// rustls reads a few kilobytes at a time, which would be a system call for each. This reads ahead, into a buffer that
/// it keeps only while there is something to read.
#[derive(Debug)]
pub struct Socket {
    stream: TcpStream,
    ahead: BytesMut,
    /// The last read filled its buffer, so there is probably more.
    is_busy: bool,
}

impl Socket {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, ahead: BytesMut::new(), is_busy: false }
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { stream, ahead, is_busy } = self.get_mut();
        if ahead.is_empty() && !*is_busy {
            ready!(Pin::new(stream).poll_read(cx, into))?;
            *is_busy = into.remaining() == 0;
            return Poll::Ready(Ok(()));
        }
        if ahead.is_empty() {
            ahead.reserve(READ_AHEAD_BYTES);
            if pin!(stream.read_buf(ahead)).poll(cx)?.is_pending() {
                *ahead = BytesMut::new();
                *is_busy = false;
                return Poll::Pending;
            }
        }
        let count = ahead.len().min(into.remaining());
        into.put_slice(&ahead[..count]);
        ahead.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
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
