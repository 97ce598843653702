//! One connection in Kafka's protocol, with no routing or retries, for tests that look at single requests.

pub mod groups;
pub mod requests;

use std::marker::PhantomData;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use kafka_protocol::messages::{RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::within_deadline;

const LENGTH_BYTES: usize = 4;

/// A request that has been sent. [`Wire::receive`] takes it.
#[derive(Debug)]
pub struct Pending<R> {
    pub correlation_id: i32,
    version: i16,
    request: PhantomData<fn() -> R>,
}

#[derive(Debug)]
pub struct Wire {
    stream: TcpStream,
    unread: BytesMut,
    client_id: StrBytes,
    last_correlation_id: i32,
}

impl Wire {
    pub async fn connect(address: &str) -> Self {
        let stream = within_deadline("a connection", TcpStream::connect(address)).await;
        let stream = stream.unwrap_or_else(|error| panic!("cannot connect to {address}: {error}"));
        stream.set_nodelay(true).expect("the socket takes options");
        Self { stream, unread: BytesMut::new(), client_id: "wire".into(), last_correlation_id: 0 }
    }

    /// In place of `wire`.
    #[must_use]
    pub fn client_id(self, client_id: &str) -> Self {
        Self { client_id: client_id.to_owned().into(), ..self }
    }

    pub async fn call<R: Request>(&mut self, version: i16, request: &R) -> R::Response {
        let pending = self.send(version, request).await;
        self.receive(pending).await
    }

    /// Sends a request, and does not wait for its response.
    pub async fn send<R: Request>(&mut self, version: i16, request: &R) -> Pending<R> {
        let (frame, pending) = self.encode(version, request);
        self.send_raw(&frame).await;
        pending
    }

    /// The bytes that [`send`](Self::send) would write, length included, for a test to alter.
    pub fn encode<R: Request>(&mut self, version: i16, request: &R) -> (Vec<u8>, Pending<R>) {
        self.last_correlation_id += 1;
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.last_correlation_id)
            .with_client_id(Some(self.client_id.clone()));
        let mut frame = vec![0; LENGTH_BYTES];
        header.encode(&mut frame, R::header_version(version)).expect("the header can be encoded");
        request.encode(&mut frame, version).expect("the request fits its version");
        let length = (frame.len() - LENGTH_BYTES) as u32;
        frame.as_mut_slice().put_u32(length);
        (frame, Pending { correlation_id: self.last_correlation_id, version, request: PhantomData })
    }

    /// Writes bytes as they are. The server may close the connection meanwhile, which the next read shows.
    pub async fn send_raw(&mut self, bytes: &[u8]) {
        let _ = within_deadline("the server to read", self.stream.write_all(bytes)).await;
    }

    /// Tells the server that nothing more will come.
    pub async fn finish_sending(&mut self) {
        let _ = self.stream.shutdown().await;
    }

    /// Reads the next response, which must answer `pending` and have no bytes to spare.
    pub async fn receive<R: Request>(&mut self, pending: Pending<R>) -> R::Response {
        let Pending { correlation_id, version, .. } = pending;
        let what = format!("the response to API {} v{version}", R::KEY);
        let frame = self.receive_raw().await;
        let mut frame = frame.unwrap_or_else(|| panic!("the server closed the connection before {what}"));
        let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version));
        let header = header.unwrap_or_else(|error| panic!("cannot decode the header of {what}: {error}"));
        assert_eq!(header.correlation_id, correlation_id, "another response came before {what}");
        let response = R::Response::decode(&mut frame, version);
        let response = response.unwrap_or_else(|error| panic!("cannot decode {what}: {error}"));
        assert!(frame.is_empty(), "{} bytes follow {what}", frame.len());
        response
    }

    /// The next frame without its length, or nothing if the server closes the connection first. It can be
    /// cancelled without losing bytes.
    pub async fn receive_raw(&mut self) -> Option<Bytes> {
        loop {
            if let Some(length) = self.unread.first_chunk().map(|bytes| u32::from_be_bytes(*bytes) as usize)
                && self.unread.len() >= LENGTH_BYTES + length
            {
                self.unread.advance(LENGTH_BYTES);
                return Some(self.unread.split_to(length).freeze());
            }
            self.unread.reserve(64 << 10);
            match within_deadline("a response or a close", self.stream.read_buf(&mut self.unread)).await {
                Ok(0) | Err(_) => return None,
                Ok(_) => {}
            }
        }
    }

    /// Waits for the server's next move: true if it closes the connection, false if it sends a frame.
    pub async fn is_closed(&mut self) -> bool {
        self.receive_raw().await.is_none()
    }
}
