//! Writes responses: what is in memory with vectored writes, and what is in a file with `sendfile`. Over TLS
//! both go through the session.

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::time::Duration;

use anabranch_gateway::admission::{Link, Pool};
use anabranch_gateway::fetch::{FileRecords, Payload};
use anabranch_server::tls::Outgoing;
use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::apis::Header;
use crate::errors::Fault;

/// How long one write may wait for the client to read.
const WRITE_TIMEOUT: Duration = Duration::from_secs(600);
/// Less than this is copied in with its neighbours.
const COPY_BELOW_BYTES: usize = 4 << 10;
/// The most slices that one system call takes.
const MAX_SLICES: usize = 1024;
/// How much of a file is read at a time to be encrypted.
const TLS_READ_BYTES: usize = 128 << 10;

#[derive(Debug)]
pub(crate) struct Output {
    socket: Outgoing,
    pool: Arc<Pool>,
    link: Arc<Link>,
    payloads: Vec<Payload>,
    /// What comes after `payloads`.
    tail: BytesMut,
}

impl Output {
    pub(crate) fn new(socket: Outgoing, pool: Arc<Pool>, link: Arc<Link>) -> Self {
        Self { socket, pool, link, payloads: Vec::new(), tail: BytesMut::new() }
    }

    pub(crate) fn into_socket(self) -> Outgoing {
        self.socket
    }

    /// Queues a response until the next [`flush`](Self::flush).
    pub(crate) fn push(&mut self, header: Header, body: &[Payload]) -> Result<(), Fault> {
        header.encode(body.iter().map(Payload::size).sum(), &mut self.tail)?;
        for payload in body {
            match payload {
                Payload::Memory(bytes) if bytes.len() < COPY_BELOW_BYTES => {
                    self.tail.extend_from_slice(bytes)
                }
                _ => {
                    self.seal_tail();
                    self.payloads.push(payload.clone());
                }
            }
        }
        Ok(())
    }

    pub(crate) fn push_bytes(&mut self, header: Header, body: Bytes) -> Result<(), Fault> {
        self.push(header, &[Payload::Memory(body)])
    }

    /// Queues a SASL token, which has a size and no header.
    pub(crate) fn push_token(&mut self, token: &[u8]) {
        self.tail.extend_from_slice(&(token.len() as u32).to_be_bytes());
        self.tail.extend_from_slice(token);
    }

    fn seal_tail(&mut self) {
        if !self.tail.is_empty() {
            self.payloads.push(Payload::Memory(self.tail.split().freeze()));
        }
    }

    /// If it is cancelled or fails, the connection must be closed.
    pub(crate) async fn flush(&mut self) -> Result<(), Fault> {
        self.seal_tail();
        self.tail = BytesMut::new();
        let payloads = std::mem::take(&mut self.payloads);
        let link = &*self.link;
        let in_memory =
            payloads.iter().filter(|payload| matches!(payload, Payload::Memory(_))).map(Payload::size);
        let _lease = self.pool.charge(in_memory.sum()).held_up_by(&self.link);
        let socket = match &mut self.socket {
            Outgoing::Left(plain) => &Plain { socket: (*plain).as_ref(), link },
            session => return encrypt(session, &payloads, link).await,
        };
        let mut slices = Vec::new();
        for payload in &payloads {
            match payload {
                Payload::Memory(bytes) => slices.push(IoSlice::new(bytes)),
                Payload::File(records) => {
                    send_slices(socket, &mut slices, true).await?;
                    slices.clear();
                    send_file(socket, records).await?;
                }
            }
        }
        send_slices(socket, &mut slices, false).await
    }
}

async fn encrypt(session: &mut Outgoing, payloads: &[Payload], link: &Link) -> Result<(), Fault> {
    let mut send = async |bytes: &[u8]| {
        timeout(WRITE_TIMEOUT, session.write_all(bytes)).await.or(Err(Fault::Stalled))??;
        link.note_progress();
        Ok::<_, Fault>(())
    };
    for payload in payloads {
        for start in (0..payload.size()).step_by(TLS_READ_BYTES) {
            let len = TLS_READ_BYTES.min(payload.size() - start);
            match payload {
                Payload::Memory(bytes) => send(&bytes[start..start + len]).await?,
                Payload::File(records) => match records.file.read_at(records.position + start as u64, len)? {
                    bytes if bytes.len() == len => send(&bytes).await?,
                    _ => return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
                },
            }
        }
    }
    Ok(timeout(WRITE_TIMEOUT, session.flush()).await.or(Err(Fault::Stalled))??)
}

struct Plain<'a> {
    socket: &'a TcpStream,
    link: &'a Link,
}

/// Makes one write, once the socket has room, and returns how much it took.
async fn write(to: &Plain<'_>, call: impl FnMut() -> io::Result<usize>) -> Result<usize, Fault> {
    let written = timeout(WRITE_TIMEOUT, to.socket.async_io(Interest::WRITABLE, call)).await;
    to.link.note_progress();
    match written.map_err(|_| Fault::Stalled)?? {
        0 => Err(Fault::Internal("a segment file ends before the batches that it should hold".to_owned())),
        written => Ok(written),
    }
}

/// With `more`, the kernel holds a short packet back for what follows.
async fn send_slices(to: &Plain<'_>, mut slices: &mut [IoSlice<'_>], more: bool) -> Result<(), Fault> {
    use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};
    #[cfg(target_os = "linux")]
    let flags = if more { SendFlags::MORE } else { SendFlags::empty() };
    #[cfg(not(target_os = "linux"))]
    let flags = SendFlags::empty();
    #[cfg(not(target_os = "linux"))]
    let _ = more;
    while !slices.is_empty() {
        let some = &slices[..slices.len().min(MAX_SLICES)];
        let written = write(to, || Ok(sendmsg(to.socket, some, &mut SendAncillaryBuffer::default(), flags)?));
        let written = written.await?;
        IoSlice::advance_slices(&mut slices, written);
    }
    Ok(())
}

async fn send_file(to: &Plain<'_>, records: &FileRecords) -> Result<(), Fault> {
    #[cfg(target_os = "linux")]
    if let Some(file) = records.file.descriptor() {
        let mut sent = 0;
        while sent < records.len {
            let mut position = records.position + sent as u64;
            let len = records.len - sent;
            sent +=
                write(to, || Ok(rustix::fs::sendfile(to.socket, file, Some(&mut position), len)?)).await?;
        }
        return Ok(());
    }
    let bytes = records.file.read_at(records.position, records.len)?;
    if bytes.len() < records.len {
        return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
    }
    send_slices(to, &mut [IoSlice::new(&bytes)], false).await
}
