//! Tells a dead peer from a slow link.
//!
//! HTTP/2's ping and its answer queue behind all data that is on its way, so on a slow link a ping times out while bytes
//! pour in. Here any byte shows that the peer lives, and pings only give an idle peer something to send. A side that has
//! been only receiving for a while sends an empty frame, so that the sender hears from it too.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep_until};

/// A live peer answers a ping, which goes out after [`PING_INTERVAL`](crate::PING_INTERVAL), well within this.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a side may receive without sending anything.
const MAX_RECEIVE_ONLY: Duration = Duration::from_secs(2);
/// It has no payload, and a type that is not assigned. A peer must ignore it (RFC 9113, section 4.1).
const EMPTY_FRAME: &[u8] = &[0, 0, 0, 0x2a, 0, 0, 0, 0, 0];
const PROBE_BYTES: usize = 4 << 10;
const MAX_READ_AHEAD_BYTES: usize = 256 << 10;

/// The stream directly under HTTP/2. It fails once the peer has been silent for 15 seconds.
#[derive(Debug)]
pub struct KeptAlive<S> {
    stream: S,
    heard_at: Instant,
    /// It is moved on only when it rings.
    alarm: Pin<Box<Sleep>>,
    /// The first read since the last write.
    receiving_since: Option<Instant>,
    owes_frame: bool,
    /// What is left to write of an empty frame.
    unwritten: &'static [u8],
    is_write_blocked: bool,
    /// HTTP/2 may stop reading while it cannot write. This was read meanwhile, to learn whether the peer lives.
    ahead: BytesMut,
}

impl<S: AsyncRead + AsyncWrite + Unpin> KeptAlive<S> {
    pub fn new(stream: S) -> Self {
        let now = Instant::now();
        Self {
            stream,
            heard_at: now,
            alarm: Box::pin(sleep_until(now + SILENCE_TIMEOUT)),
            receiving_since: None,
            owes_frame: false,
            unwritten: &[],
            is_write_blocked: false,
            ahead: BytesMut::new(),
        }
    }

    fn note_read(&mut self) {
        let now = Instant::now();
        self.heard_at = now;
        self.owes_frame = now - *self.receiving_since.get_or_insert(now) >= MAX_RECEIVE_ONLY;
    }

    /// Waits in place of a read or write that is pending, and fails if the peer stays silent.
    fn poll_silence<T>(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<T>> {
        loop {
            ready!(self.alarm.as_mut().poll(cx));
            if self.heard_at.elapsed() >= SILENCE_TIMEOUT && !self.read_ahead(cx)? {
                let cause = format!("it has sent nothing for {SILENCE_TIMEOUT:?}");
                return Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, cause)));
            }
            self.alarm.as_mut().reset(self.heard_at + SILENCE_TIMEOUT);
        }
    }

    /// Whether bytes had come. It takes all that wait, so that they count as a sign of life only once.
    fn read_ahead(&mut self, cx: &mut Context<'_>) -> io::Result<bool> {
        let before = self.ahead.len();
        let mut space = [0; PROBE_BYTES];
        while self.ahead.len() < MAX_READ_AHEAD_BYTES {
            let mut probe = ReadBuf::new(&mut space);
            if Pin::new(&mut self.stream).poll_read(cx, &mut probe)?.is_pending() || probe.filled().is_empty()
            {
                break;
            }
            self.ahead.extend_from_slice(probe.filled());
            self.note_read();
            cx.waker().wake_by_ref();
        }
        Ok(self.ahead.len() > before)
    }

    /// Finishes any empty frame, and then does `write`.
    fn poll_write_with<T>(
        &mut self,
        cx: &mut Context<'_>,
        write: impl FnOnce(Pin<&mut S>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let written = match self.poll_unwritten(cx)? {
            Poll::Ready(()) => write(Pin::new(&mut self.stream), cx),
            Poll::Pending => Poll::Pending,
        };
        // Only the peer can have made room in a socket that was full.
        if std::mem::replace(&mut self.is_write_blocked, written.is_pending()) && written.is_ready() {
            self.heard_at = Instant::now();
        }
        if written.is_pending() { self.poll_silence(cx) } else { written }
    }

    fn poll_unwritten(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unwritten.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, self.unwritten))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => self.unwritten = &self.unwritten[count..],
            }
        }
        Poll::Ready(Ok(()))
    }

    fn note_write(&mut self) {
        self.receiving_since = None;
        self.owes_frame = false;
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for KeptAlive<S> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if !this.ahead.is_empty() {
            let count = this.ahead.len().min(into.remaining());
            into.put_slice(&this.ahead[..count]);
            this.ahead.advance(count);
            return Poll::Ready(Ok(()));
        }
        if Pin::new(&mut this.stream).poll_read(cx, into)?.is_pending() {
            return this.poll_silence(cx);
        }
        this.note_read();
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for KeptAlive<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.note_write();
        self.poll_write_with(cx, |stream, cx| stream.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.note_write();
        self.poll_write_with(cx, |stream, cx| stream.poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    /// HTTP/2 flushes after each round of reading, and only once it has written whole frames. So one of ours fits here.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.owes_frame && self.unwritten.is_empty() {
            self.note_write();
            self.unwritten = EMPTY_FRAME;
        }
        self.poll_write_with(cx, |stream, cx| stream.poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_write_with(cx, |stream, cx| stream.poll_shutdown(cx))
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

    use super::*;

    /// Our side, which has heard nothing for the whole timeout, and the peer's. Each way holds 16 bytes.
    fn after_silence() -> (KeptAlive<DuplexStream>, DuplexStream) {
        let (ours, peer) = duplex(16);
        let mut ours = KeptAlive::new(ours);
        ours.heard_at -= SILENCE_TIMEOUT;
        ours.alarm.as_mut().reset(Instant::now());
        (ours, peer)
    }

    #[tokio::test]
    async fn silence_fails_a_read_and_a_blocked_write() {
        let (mut ours, _peer) = after_silence();
        assert_eq!(ours.read_u8().await.unwrap_err().kind(), io::ErrorKind::TimedOut);
        let (mut ours, _peer) = after_silence();
        assert_eq!(ours.write_all(&[0; 17]).await.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }

    #[tokio::test]
    async fn bytes_that_wait_unread_keep_a_blocked_write_alive_and_are_not_lost() {
        let (mut ours, mut peer) = after_silence();
        peer.write_u8(7).await.unwrap();
        ours.write_all(&[0; 16]).await.unwrap();
        let read_ahead = std::future::poll_fn(|cx| {
            assert!(Pin::new(&mut ours).poll_write(cx, &[0]).is_pending());
            if ours.ahead.is_empty() { Poll::Pending } else { Poll::Ready(()) }
        });
        read_ahead.await;
        assert_eq!(ours.read_u8().await.unwrap(), 7);
    }

    #[tokio::test]
    async fn a_side_that_only_receives_sends_an_empty_frame_between_its_own() {
        let (mut ours, mut peer) = after_silence();
        peer.write_u8(7).await.unwrap();
        ours.receiving_since = Some(Instant::now() - MAX_RECEIVE_ONLY);
        ours.read_u8().await.unwrap();
        ours.flush().await.unwrap();
        ours.write_all(b"next").await.unwrap();
        ours.flush().await.unwrap();
        drop(ours);
        let mut sent = Vec::new();
        peer.read_to_end(&mut sent).await.unwrap();
        assert_eq!(sent, [EMPTY_FRAME, b"next"].concat());
    }
}
