//! Cuts a connection's bytes into requests.

use std::io::ErrorKind;
use std::sync::Arc;

use anabranch_service::admission::{Admission, Lease, Link, SMALL_BYTES};
use anabranch_service::tls::Incoming;
use bytes::{Buf, Bytes, BytesMut};
use tokio::io::AsyncReadExt;

use crate::errors::Fault;

/// An API key, a version and a correlation id.
const MIN_REQUEST_BYTES: usize = 8;
const SIZE_BYTES: usize = 4;
/// A request's size is believed this far. Beyond it, the buffer grows only as the bytes arrive.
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
    /// Room for the request that is on its way.
    lease: Option<Lease>,
}

impl Frames {
    pub(crate) fn new(
        socket: Incoming,
        opening: [u8; SIZE_BYTES],
        admission: Arc<Admission>,
        link: Arc<Link>,
    ) -> Self {
        Self { socket, buffer: BytesMut::from(&opening[..]), admission, link, lease: None }
    }

    /// The next request, without its size and with what it counts against, or `None` if the client has closed. It is
    /// cancel-safe.
    pub(crate) async fn next(&mut self) -> Result<Option<(Bytes, Lease)>, Fault> {
        let (limits, is_known) = (self.admission.limits, self.link.is_authenticated());
        let max = if is_known { limits.request_bytes } else { limits.unauthenticated_bytes };
        if let Some(rested) = self.lease.take_if(|lease| !lease.is_held_up()) {
            self.lease = Some(rested.held_up_by(&self.link));
        }
        loop {
            let size = self.buffer.first_chunk().map(|prefix| check_size(prefix, max)).transpose()?;
            // A stranger gets no room that others would wait for.
            if let Some(size) = size.filter(|size| *size > SMALL_BYTES && is_known && self.lease.is_none()) {
                self.lease = Some(self.admission.requests.acquire(size).await.held_up_by(&self.link));
            }
            let missing = (SIZE_BYTES + size.unwrap_or(0)).saturating_sub(self.buffer.len());
            if let Some(size) = size.filter(|_| missing == 0) {
                self.buffer.advance(SIZE_BYTES);
                let frame = self.buffer.split_to(size).freeze();
                // A connection that goes quiet must not keep a large buffer.
                if self.buffer.is_empty() && size > SMALL_READ_BYTES {
                    self.buffer = BytesMut::new();
                }
                let mut lease = self.lease.take().unwrap_or_else(|| self.admission.requests.charge(size));
                lease.release_client();
                return Ok(Some((frame, lease)));
            }
            let step = missing.min(self.buffer.len().max(TRUSTED_BYTES));
            if self.buffer.capacity() - self.buffer.len() < step.min(TRUSTED_BYTES) {
                self.grow(step + size.unwrap_or(0).clamp(SMALL_READ_BYTES, READ_AHEAD_BYTES));
            }
            // Few clients say goodbye in TLS, and a request that is cut short is found out anyway.
            let read =
                self.socket.read_buf(&mut self.buffer).await.inspect(|bytes| self.link.note_received(*bytes));
            if read
                .or_else(|error| if error.kind() == ErrorKind::UnexpectedEof { Ok(0) } else { Err(error) })?
                == 0
            {
                return if self.buffer.is_empty() { Ok(None) } else { Err(Fault::Truncated { missing }) };
            }
        }
    }

    /// Until the next call of [`next`](Self::next), it is the broker that holds up a request which is half read.
    pub(crate) fn rest(&mut self) {
        self.lease.iter_mut().for_each(Lease::release_client);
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
        (_, [0x16, 0x03, ..]) => Err(Fault::Tls),
        _ => Err(Fault::Size { size, min: MIN_REQUEST_BYTES, max }),
    }
}
