//! Cuts a connection's bytes into requests.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use anabranch_gateway::admission::{Admission, Arrival, Lease, Link, SMALL_BYTES};
use anabranch_server::HTTP2_OPENING;
use anabranch_server::tls::Incoming;
use bytes::{Buf, Bytes, BytesMut};
use tokio::io::AsyncReadExt;

use crate::errors::Fault;

/// An API key, a version and a correlation id.
const MIN_REQUEST_BYTES: usize = 8;
const SIZE_BYTES: usize = 4;
/// Once the first small read is full, a request's size is believed this far. Beyond it, the buffer grows only as the
/// bytes arrive. What is allocated and not yet filled takes no memory.
const TRUSTED_BYTES: usize = 4 << 20;
const SMALL_READ_BYTES: usize = 4 << 10;
/// How far past a request to read. What is read of the next one may have to be copied.
const READ_AHEAD_BYTES: usize = 32 << 10;

#[derive(Debug)]
pub(crate) struct Frames {
    socket: Incoming,
    buffer: BytesMut,
    admission: Arc<Admission>,
    link: Arc<Link>,
    /// Counts the request that is on its way, unless that is small.
    arrival: Option<Arrival>,
}

impl Frames {
    pub(crate) fn new(
        socket: Incoming,
        opening: [u8; SIZE_BYTES],
        admission: Arc<Admission>,
        link: Arc<Link>,
    ) -> Self {
        Self { socket, buffer: BytesMut::from(&opening[..]), admission, link, arrival: None }
    }

    /// The socket, and what has been read from it and is no request.
    pub(crate) fn into_parts(self) -> (Incoming, Bytes) {
        (self.socket, self.buffer.freeze())
    }

    /// The next request, without its size and with what it counts against, or `None` if the client has closed. It is
    /// cancel-safe.
    pub(crate) async fn next(&mut self) -> Result<Option<(Bytes, Lease)>, Fault> {
        let limits = self.admission.limits;
        let is_known = self.link.is_authenticated();
        let max = if is_known { limits.request_bytes } else { limits.unauthenticated_bytes };
        loop {
            let size = self.buffer.first_chunk().map(|prefix| check_size(prefix, max)).transpose()?;
            let missing = (SIZE_BYTES + size.unwrap_or(0)).saturating_sub(self.buffer.len());
            if let Some(size) = size.filter(|_| missing == 0) {
                self.buffer.advance(SIZE_BYTES);
                let frame = self.buffer.split_to(size).freeze();
                // A connection that goes quiet must not keep a large buffer.
                if self.buffer.is_empty() && size > SMALL_READ_BYTES {
                    self.buffer = BytesMut::new();
                }
                let lease = self.admission.requests.charge(size);
                self.arrival = None;
                return Ok(Some((frame, lease)));
            }
            // A stranger gets no room that others would wait for.
            if is_known && size.is_some_and(|size| size > SMALL_BYTES) {
                let new = || Arrival::new(&self.admission.requests, &self.link);
                self.arrival.get_or_insert_with(new).set_bytes(self.buffer.len());
            }
            let read = poll_fn(|cx| self.poll_read(cx, size.unwrap_or(0), missing)).await;
            // Few clients say goodbye in TLS, and a request that is cut short is found out anyway.
            if read
                .or_else(|error| if error.kind() == ErrorKind::UnexpectedEof { Ok(0) } else { Err(error) })?
                == 0
            {
                return if self.buffer.is_empty() { Ok(None) } else { Err(Fault::Truncated { missing }) };
            }
        }
    }

    /// Reads more of a request of `size` bytes, once there is room for that.
    fn poll_read(&mut self, cx: &mut Context<'_>, size: usize, missing: usize) -> Poll<io::Result<usize>> {
        if let Some(arrival) = &mut self.arrival {
            ready!(arrival.poll_room(cx, missing));
            arrival.set_awaits_client(true);
        }
        let believed = if self.buffer.len() < SMALL_READ_BYTES { SMALL_READ_BYTES } else { TRUSTED_BYTES };
        let step = missing.min(self.buffer.len().max(believed));
        if self.buffer.capacity() - self.buffer.len() < step.min(believed) {
            self.grow(step + size.clamp(SMALL_READ_BYTES, READ_AHEAD_BYTES));
        }
        let bytes = ready!(pin!(self.socket.read_buf(&mut self.buffer)).poll(cx))?;
        self.link.note_received(bytes);
        Poll::Ready(Ok(bytes))
    }

    /// Until the next call of [`next`](Self::next), it is the broker that holds up a request which is half read.
    pub(crate) fn pause(&mut self) {
        if let Some(arrival) = &mut self.arrival {
            arrival.step_back();
            arrival.set_awaits_client(false);
        }
    }

    /// For a request that may wait for minutes. A small one must not keep records out meanwhile, and a large one
    /// costs its client the connection if it does.
    pub(crate) fn keep_if_large(&self, lease: Lease) -> Option<Lease> {
        (lease.bytes() > SMALL_BYTES).then(|| lease.held_up_by(&self.link))
    }

    /// Unlike `reserve`, it never doubles a buffer that requests in progress still share.
    fn grow(&mut self, additional: usize) {
        if !self.buffer.try_reclaim(additional) {
            let mut larger = BytesMut::with_capacity(self.buffer.len() + additional);
            larger.extend_from_slice(&self.buffer);
            self.buffer = larger;
        }
    }

    /// Resolves if the client closes its side, as far as a little reading ahead can tell.
    pub(crate) async fn closed(&mut self) {
        while self.buffer.len() < READ_AHEAD_BYTES {
            if self.buffer.capacity() == self.buffer.len() {
                self.grow(SMALL_READ_BYTES);
            }
            if !matches!(self.socket.read_buf(&mut self.buffer).await, Ok(1..)) {
                return;
            }
        }
        std::future::pending().await
    }
}

fn check_size(prefix: &[u8; SIZE_BYTES], max: usize) -> Result<usize, Fault> {
    let size = i32::from_be_bytes(*prefix);
    match (usize::try_from(size), prefix) {
        (Ok(size @ MIN_REQUEST_BYTES..), _) if size <= max => Ok(size),
        (_, b"GET " | b"HEAD" | b"POST" | b"PUT " | b"DELE" | b"OPTI" | b"PATC" | b"CONN") => {
            Err(Fault::Http)
        }
        (_, &HTTP2_OPENING) => Err(Fault::Http2),
        (_, [0x16, 0x03, ..]) => Err(Fault::Tls),
        _ => Err(Fault::Size { size, min: MIN_REQUEST_BYTES, max }),
    }
}
