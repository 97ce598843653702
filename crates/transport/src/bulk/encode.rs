//! Messages as the frames of an HTTP body.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use anabranch_api::{Result, v1};
use bytes::{BufMut, Bytes, BytesMut};
use futures_core::Stream;
use http_body::Frame;
use prost::{Message, length_delimiter_len};
use tonic::Status;

use super::PREFIX_BYTES;

/// A frame costs a system call, so a smaller batch is copied in with its neighbours.
const OWN_FRAME_BYTES: usize = 48 << 10;

/// A message that can be sent. Those that carry batches keep them out of the encoder's buffer.
pub trait Bulk: Message + Sized + 'static {
    fn write(self, out: &mut Pieces) {
        out.put(&self);
    }
}

impl Bulk for v1::InitProducerResponse {}
impl Bulk for v1::ProduceBatchesResponse {}
impl Bulk for v1::FetchBatchesRequest {}
impl Bulk for v1::ShareFetchRequest {}

impl Bulk for v1::ProduceBatchesRequest {
    fn write(mut self, out: &mut Pieces) {
        let batches = std::mem::take(&mut self.batches);
        out.reserve_for(batches.iter().map(|batch| &batch.batch));
        out.put(&self);
        batches
            .into_iter()
            .for_each(|mut batch| out.put_item(2, (5, std::mem::take(&mut batch.batch)), &batch));
    }
}

impl Bulk for v1::FetchBatchesResponse {
    fn write(mut self, out: &mut Pieces) {
        let chunks = std::mem::take(&mut self.chunks);
        out.reserve_for(chunks.iter().map(|chunk| &chunk.batches));
        out.put(&self);
        chunks
            .into_iter()
            .for_each(|mut chunk| out.put_item(1, (6, std::mem::take(&mut chunk.batches)), &chunk));
    }
}

#[cfg(feature = "internal")]
impl Bulk for anabranch_api::internal::ReplicateRequest {}

#[cfg(feature = "internal")]
impl Bulk for anabranch_api::internal::ReplicateResponse {
    fn write(self, out: &mut Pieces) {
        out.reserve_for(self.shipments.iter().map(|shipment| &shipment.batches));
        for mut shipment in self.shipments {
            out.put_item(1, (6, std::mem::take(&mut shipment.batches)), &shipment);
        }
    }
}

/// Encoded bytes, of which the large stretches are shared with the messages that they came from.
#[derive(Debug, Default)]
pub struct Pieces {
    done: VecDeque<Bytes>,
    open: BytesMut,
}

impl Pieces {
    fn put(&mut self, message: &impl Message) {
        message.encode(&mut self.open).expect("the buffer grows");
    }

    fn reserve_for<'a>(&mut self, payloads: impl Iterator<Item = &'a Bytes>) {
        const FIELDS_BYTES: usize = 64;
        self.open.reserve(
            payloads
                .map(|payload| {
                    FIELDS_BYTES + Some(payload.len()).filter(|len| *len < OWN_FRAME_BYTES).unwrap_or(0)
                })
                .sum(),
        );
    }

    /// One item of the repeated field `field`: its other fields, and then its payload. Both numbers are below 16.
    fn put_item(&mut self, field: u8, (payload_field, payload): (u8, Bytes), rest: &impl Message) {
        let payload_len =
            if payload.is_empty() { 0 } else { 1 + length_delimiter_len(payload.len()) + payload.len() };
        self.put_key_and_length(field, rest.encoded_len() + payload_len);
        self.put(rest);
        if !payload.is_empty() {
            self.put_key_and_length(payload_field, payload.len());
        }
        if payload.len() < OWN_FRAME_BYTES {
            self.open.extend_from_slice(&payload);
        } else {
            self.done.extend([self.open.split().freeze(), payload]);
        }
    }

    fn put_key_and_length(&mut self, field: u8, length: usize) {
        const LENGTH_DELIMITED: u8 = 2;
        self.open.put_u8(field << 3 | LENGTH_DELIMITED);
        prost::encode_length_delimiter(length, &mut self.open).expect("the buffer grows");
    }

    fn put_message(&mut self, message: impl Bulk) {
        self.open.reserve(PREFIX_BYTES);
        self.open.put_u8(0);
        self.open.put_u32(message.encoded_len() as u32);
        message.write(self);
        if !self.open.is_empty() {
            self.done.push_back(self.open.split().freeze());
        }
    }
}

type Source<M> = Pin<Box<dyn Stream<Item = Result<M>> + Send>>;

pub(super) struct Frames<M> {
    /// Absent once it has ended.
    messages: Option<Source<M>>,
    pieces: Pieces,
    /// A response ends with its status.
    with_status: bool,
}

impl<M> Frames<M> {
    pub(super) fn new(messages: Source<M>, with_status: bool) -> Self {
        Self { messages: Some(messages), pieces: Pieces::default(), with_status }
    }
}

impl<M: Bulk> http_body::Body for Frames<M> {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let status = loop {
            if let Some(piece) = self.pieces.done.pop_front() {
                return Poll::Ready(Some(Ok(Frame::data(piece))));
            }
            let Some(messages) = &mut self.messages else { return Poll::Ready(None) };
            match ready!(messages.as_mut().poll_next(cx)) {
                Some(Ok(message)) => self.pieces.put_message(message),
                Some(Err(error)) => break Status::from(error),
                None => break Status::ok(""),
            }
        };
        self.messages = None;
        let mut trailers = http::HeaderMap::new();
        status.add_header(&mut trailers).expect("a status's message is escaped");
        Poll::Ready(self.with_status.then(|| Ok(Frame::trailers(trailers))))
    }
}
