//! The frames of an HTTP body as messages.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use anabranch_api::{Error, ErrorCode, Result};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_core::Stream;
use http_body::Body as _;
use prost::Message;
use tonic::body::Body;
use tonic::{Code, Status};

use super::PREFIX_BYTES;
use crate::MAX_MESSAGE_BYTES;

/// Smaller frames are copied together, so that a peer cannot make us keep a great many.
const KEPT_FRAME_BYTES: usize = 4 << 10;
/// An empty item takes two bytes on the wire and forty times that in memory.
const MAX_FIELDS: usize = 500_000;

/// Bytes that arrived in pieces. What lies within one piece is taken without a copy.
#[derive(Clone, Debug, Default)]
struct Rope {
    pieces: VecDeque<Bytes>,
    /// Comes after `pieces`.
    small: BytesMut,
    len: usize,
}

impl Rope {
    fn push(&mut self, piece: Bytes) {
        self.len += piece.len();
        if piece.len() < KEPT_FRAME_BYTES {
            return self.small.extend_from_slice(&piece);
        }
        if !self.small.is_empty() {
            self.pieces.push_back(self.small.split().freeze());
        }
        self.pieces.push_back(piece);
    }
}

impl Buf for Rope {
    fn remaining(&self) -> usize {
        self.len
    }

    fn chunk(&self) -> &[u8] {
        self.pieces.front().map_or(&self.small, |piece| piece)
    }

    fn advance(&mut self, mut count: usize) {
        self.len -= count;
        while let Some(piece) = self.pieces.pop_front_if(|piece| piece.len() <= count) {
            count -= piece.len();
        }
        match self.pieces.front_mut() {
            Some(piece) => piece.advance(count),
            None => self.small.advance(count),
        }
    }

    fn copy_to_bytes(&mut self, count: usize) -> Bytes {
        if let Some(shared) =
            self.pieces.front().filter(|piece| piece.len() >= count).map(|piece| piece.slice(..count))
        {
            self.advance(count);
            return shared;
        }
        let mut copy = BytesMut::with_capacity(count);
        copy.put(self.take(count));
        copy.freeze()
    }
}

/// Walks a message's own fields. What is malformed is left for the decoder to report.
fn has_too_many_fields(mut message: impl Buf) -> bool {
    let mut skip_field = || {
        let mut varint = || prost::decode_length_delimiter(&mut message).ok();
        let len = match varint()? & 7 {
            0 => varint().map(|_| 0)?,
            1 => 8,
            2 => varint()?,
            5 => 4,
            _ => 0,
        };
        (len <= message.remaining()).then(|| message.advance(len))
    };
    (0..=MAX_FIELDS).all(|_| skip_field().is_some())
}

/// The messages of one side of a call. It ends after the first error.
#[derive(Debug)]
pub struct Messages<M> {
    /// Absent once it has ended.
    body: Option<Body>,
    rope: Rope,
    /// The length of the message whose prefix has been read.
    expected: Option<usize>,
    /// A response must end with a status.
    needs_status: bool,
    max_bytes: usize,
    message: PhantomData<fn() -> M>,
}

impl<M: Message + Default> Messages<M> {
    /// What a client sends.
    pub fn requests(body: Body) -> Self {
        Self {
            body: Some(body),
            rope: Rope::default(),
            expected: None,
            needs_status: false,
            max_bytes: MAX_MESSAGE_BYTES,
            message: PhantomData,
        }
    }

    /// Lowers the limit on a message's size.
    #[must_use]
    pub fn at_most(self, bytes: usize) -> Self {
        Self { max_bytes: self.max_bytes.min(bytes), ..self }
    }

    pub(super) fn responses(body: Body) -> Self {
        Self { needs_status: true, ..Self::requests(body) }
    }

    fn take_message(&mut self) -> Result<Option<M>> {
        let invalid = |message| Error::new(ErrorCode::InvalidRequest, message);
        if self.expected.is_none() && self.rope.len >= PREFIX_BYTES {
            let compressed = self.rope.get_u8();
            let len = self.rope.get_u32() as usize;
            if compressed != 0 {
                return Err(invalid("a message is compressed, and the call has no grpc-encoding".to_owned()));
            }
            if len > self.max_bytes {
                return Err(invalid(format!(
                    "a message of {len} bytes is over the limit of {}",
                    self.max_bytes
                )));
            }
            self.expected = Some(len);
        }
        let Some(len) = self.expected.take_if(|len| *len <= self.rope.len) else { return Ok(None) };
        if len > 2 * MAX_FIELDS && has_too_many_fields(self.rope.clone().take(len)) {
            return Err(invalid(format!("a message may hold at most {MAX_FIELDS} items")));
        }
        M::decode((&mut self.rope).take(len)).map(Some).map_err(|error| invalid(error.to_string()))
    }

    fn poll_message(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<M>>> {
        loop {
            if let Some(message) = self.take_message()? {
                return Poll::Ready(Ok(Some(message)));
            }
            let Some(body) = &mut self.body else { return Poll::Ready(Ok(None)) };
            let status =
                match ready!(Pin::new(body).poll_frame(cx)).transpose()?.map(|frame| frame.into_data()) {
                    Some(Ok(piece)) => {
                        self.rope.push(piece);
                        continue;
                    }
                    Some(Err(frame)) => frame.trailers_ref().and_then(Status::from_header_map),
                    None => None,
                };
            let cut_short =
                self.expected.is_some() || self.rope.len > 0 || self.needs_status && status.is_none();
            return Poll::Ready(match status {
                Some(status) if status.code() != Code::Ok => Err(status.into()),
                _ if cut_short => Err(Error::new(ErrorCode::Unavailable, "the stream was cut short")),
                _ => Ok(None),
            });
        }
    }
}

impl<M: Message + Default> Stream for Messages<M> {
    type Item = Result<M>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<M>>> {
        let next = ready!(self.poll_message(cx)).transpose();
        if !matches!(next, Some(Ok(_))) {
            self.body = None;
            self.rope = Rope::default();
            self.expected = None;
        }
        Poll::Ready(next)
    }
}
