//! Writes responses: what is in memory with vectored writes, and what is in a file with `sendfile`.

use std::io::{self, IoSlice};
use std::time::Duration;

use anabranch_broker::{Extent, Piece};
use bytes::{Bytes, BytesMut};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::net::tcp::OwnedWriteHalf;

use crate::apis::Header;
use crate::errors::Fault;

/// How long one write may wait for the client to read.
const WRITE_PATIENCE: Duration = Duration::from_secs(600);
/// Less than this is copied in with its neighbours.
const COPY_BELOW_BYTES: usize = 4 << 10;
/// The most slices that one system call takes.
const MAX_SLICES: usize = 1024;

#[derive(Debug)]
pub(crate) struct Output {
    socket: OwnedWriteHalf,
    pieces: Vec<Piece>,
    /// What comes after `pieces`.
    tail: BytesMut,
}

impl Output {
    pub(crate) fn new(socket: OwnedWriteHalf) -> Self {
        Self { socket, pieces: Vec::new(), tail: BytesMut::new() }
    }

    /// Queues a response until the next [`flush`](Self::flush).
    pub(crate) fn push(&mut self, header: Header, body: &[Piece]) -> Result<(), Fault> {
        header.encode(body.iter().map(Piece::size).sum(), &mut self.tail)?;
        for piece in body {
            match piece {
                Piece::Memory(bytes) if bytes.len() < COPY_BELOW_BYTES => self.tail.extend_from_slice(bytes),
                _ => {
                    self.seal_tail();
                    self.pieces.push(piece.clone());
                }
            }
        }
        Ok(())
    }

    pub(crate) fn push_bytes(&mut self, header: Header, body: Bytes) -> Result<(), Fault> {
        self.push(header, &[Piece::Memory(body)])
    }

    fn seal_tail(&mut self) {
        if !self.tail.is_empty() {
            self.pieces.push(Piece::Memory(self.tail.split().freeze()));
        }
    }

    /// If it is cancelled or fails, the connection must be closed.
    pub(crate) async fn flush(&mut self) -> Result<(), Fault> {
        self.seal_tail();
        self.tail = BytesMut::new();
        let (pieces, socket) = (std::mem::take(&mut self.pieces), self.socket.as_ref());
        let mut slices = Vec::new();
        for piece in &pieces {
            match piece {
                Piece::Memory(bytes) => slices.push(IoSlice::new(bytes)),
                Piece::File(extent) => {
                    send_slices(socket, &mut slices, true).await?;
                    slices.clear();
                    send_extent(socket, extent).await?;
                }
            }
        }
        send_slices(socket, &mut slices, false).await
    }
}

/// Makes one write, once the socket has room, and returns how much it took.
async fn write(socket: &TcpStream, call: impl FnMut() -> io::Result<usize>) -> Result<usize, Fault> {
    let written = tokio::time::timeout(WRITE_PATIENCE, socket.async_io(Interest::WRITABLE, call)).await;
    match written.map_err(|_| Fault::Stalled)?? {
        0 => Err(Fault::Internal("a segment file ends before the batches that it should hold".to_owned())),
        written => Ok(written),
    }
}

/// With `more`, the kernel holds a short packet back for what follows.
async fn send_slices(socket: &TcpStream, mut slices: &mut [IoSlice<'_>], more: bool) -> Result<(), Fault> {
    use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};
    #[cfg(target_os = "linux")]
    let flags = if more { SendFlags::MORE } else { SendFlags::empty() };
    #[cfg(not(target_os = "linux"))]
    let (flags, _) = (SendFlags::empty(), more);
    while !slices.is_empty() {
        let some = &slices[..slices.len().min(MAX_SLICES)];
        let written =
            write(socket, || Ok(sendmsg(socket, some, &mut SendAncillaryBuffer::default(), flags)?));
        let written = written.await?;
        IoSlice::advance_slices(&mut slices, written);
    }
    Ok(())
}

async fn send_extent(socket: &TcpStream, extent: &Extent) -> Result<(), Fault> {
    #[cfg(target_os = "linux")]
    if let Some(file) = extent.file.descriptor() {
        let mut sent = 0;
        while sent < extent.len {
            let (mut position, len) = (extent.position + sent as u64, extent.len - sent);
            sent +=
                write(socket, || Ok(rustix::fs::sendfile(socket, file, Some(&mut position), len)?)).await?;
        }
        return Ok(());
    }
    let bytes = extent.file.read_at(extent.position, extent.len)?;
    if bytes.len() < extent.len {
        return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
    }
    send_slices(socket, &mut [IoSlice::new(&bytes)], false).await
}
