//! Limits each message of a client's call, and counts its memory, before it is decoded. An empty item takes two bytes on
//! the wire and fifty times that in memory, so a message's size alone does not say what it will cost.

use std::convert::Infallible;
use std::sync::{Arc, Weak};

use anabranch_api::v1::{batch_service_server, record_service_server};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_transport::MAX_MESSAGE_BYTES;
use bytes::{Bytes, BytesMut};
use futures_util::stream;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use parking_lot::Mutex;
use prost::encoding::{WireType, decode_key, decode_varint};
use tonic::Status;
use tonic::body::Body;
use tower::{Service, ServiceExt};

use super::compression::{ACCEPT_ENCODING, ACCEPTED, Encoding};
use super::{MAX_PLAIN_REQUEST_BYTES, invalid};
use crate::admission::{Admission, Inflow, Lease, Link, SMALL_BYTES};

/// A flag for compression, and the length.
const PREFIX_BYTES: usize = 5;
const MAX_ITEMS: usize = 1_000_000;
/// About the largest that an item is when decoded.
const ITEM_BYTES: usize = 128;
/// A message's length is believed once it is at most this many times what has arrived.
const TRUST_FACTOR: usize = 16;

/// Keeps a request's lease until its call is answered.
type Held = Mutex<Option<Lease>>;

/// Serves a call on a client port, whose request has the connection's link and inflow among its extensions.
pub(crate) async fn serve_limited(
    routes: impl Service<http::Request<Body>, Response = http::Response<Body>, Error = Infallible>,
    mut request: http::Request<Body>,
    admission: &Arc<Admission>,
) -> http::Response<Body> {
    let encoding = match Encoding::take(request.headers_mut()) {
        Ok(encoding) => encoding,
        Err(error) => {
            let mut refusal = Status::from(error).into_http();
            refusal.headers_mut().insert(ACCEPT_ENCODING, ACCEPTED);
            return refusal;
        }
    };
    let held = Arc::default();
    let Ok(response) =
        routes.oneshot(limit_messages(request, encoding, admission, Arc::downgrade(&held))).await;
    response
}

fn limit_messages(
    request: http::Request<Body>,
    encoding: Option<Encoding>,
    admission: &Arc<Admission>,
    held: Weak<Held>,
) -> http::Request<Body> {
    let (max_bytes, depth) = match request.uri().path().split('/').nth(1) {
        // The batch streams have a decoder of their own, which counts items and copies no batch.
        Some(batch_service_server::SERVICE_NAME) if encoding.is_none() => return request,
        Some(batch_service_server::SERVICE_NAME) => (MAX_MESSAGE_BYTES, None),
        // Below a record lie its key and value, which may look like messages and are not decoded.
        Some(record_service_server::SERVICE_NAME) => (MAX_PLAIN_REQUEST_BYTES, Some(2)),
        _ => (MAX_PLAIN_REQUEST_BYTES, Some(3)),
    };
    let link = request.extensions().get::<Arc<Link>>().expect("a client's request has a link").clone();
    let inflow = request.extensions().get::<Arc<Inflow>>().expect("a client's request has an inflow").clone();
    let is_stranger = admission.authenticator.is_some() && !link.is_authenticated();
    let max_bytes = admission.limits.request_bytes.min(if is_stranger { SMALL_BYTES } else { max_bytes });
    request.map(|body| {
        let limited = LimitedBody {
            body,
            buffer: BytesMut::new(),
            encoding,
            max_bytes,
            depth,
            admission: admission.clone(),
            link,
            inflow,
            held,
            streamed: None,
        };
        let next = async |mut limited: LimitedBody| {
            Ok::<_, Status>(limited.next().await?.map(|bytes| (Frame::data(bytes), limited)))
        };
        Body::new(StreamBody::new(stream::try_unfold(limited, next)))
    })
}

struct LimitedBody {
    body: Body,
    buffer: BytesMut,
    encoding: Option<Encoding>,
    /// Of one message, compressed or not.
    max_bytes: usize,
    /// How deep a message's items are counted, if at all.
    depth: Option<usize>,
    admission: Arc<Admission>,
    link: Arc<Link>,
    inflow: Arc<Inflow>,
    held: Weak<Held>,
    /// The lease of the last message of a call that has begun its answer. It lasts until the call asks for the next.
    streamed: Option<Lease>,
}

impl LimitedBody {
    /// The next message with its prefix, uncompressed, once there is room to decode it.
    async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        self.streamed = None;
        // A unary call does not begin until its client has ended the request.
        self.change_held(|lease| Some(lease.held_up_by(&self.link)));
        let Some(prefix) = self.fill(PREFIX_BYTES).await? else {
            self.change_held(|mut lease| {
                lease.release_client();
                Some(lease)
            });
            return Ok(None);
        };
        let is_compressed = prefix[0] == 1;
        let len = u32::from_be_bytes([prefix[1], prefix[2], prefix[3], prefix[4]]) as usize;
        self.change_held(|_| None);
        if len > self.max_bytes {
            let limit = self.max_bytes;
            return Err(invalid(&format!("a message of {len} bytes is over the limit of {limit}")).into());
        }
        self.fill(PREFIX_BYTES + len).await?;
        let message = self.buffer.split_to(PREFIX_BYTES + len).freeze();
        if len > SMALL_BYTES {
            self.buffer = BytesMut::from(&self.buffer[..]);
        }
        if is_compressed {
            return Ok(Some(self.expand(message.slice(PREFIX_BYTES..)).await?));
        }
        if len > SMALL_BYTES {
            let cost = self.cost_of(&message)?;
            let inflow = self.inflow.clone();
            let _waiting = inflow.hold(len);
            let lease = self.admission.requests.acquire(cost).await;
            self.keep(lease);
        }
        Ok(Some(message))
    }

    /// Decompresses a message twice: first to learn its size, and then into memory that has been granted.
    async fn expand(&mut self, compressed: Bytes) -> Result<Bytes> {
        let encoding = self
            .encoding
            .ok_or_else(|| invalid("a message is compressed, and the call has no grpc-encoding"))?;
        let limit = self.max_bytes;
        if compressed.len() <= SMALL_BYTES
            && let Some(len) = encoding.measure(&compressed, SMALL_BYTES.min(limit))?
        {
            return encoding.expand(&compressed, len);
        }
        let inflow = self.inflow.clone();
        let _waiting = inflow.hold(compressed.len());
        let measured = compressed.clone();
        let len = off_thread(move || encoding.measure(&measured, limit)).await?;
        let len = len
            .ok_or_else(|| invalid(&format!("decompressed, a message is over the limit of {limit} bytes")))?;
        // Its items cannot be counted yet, so the most that it could hold are paid for until they have been.
        let most_items = if self.depth.is_some() { (len / 2).min(MAX_ITEMS) } else { 0 };
        let granted = self.admission.requests.acquire(cost(len, most_items)).await;
        let (message, _granted) =
            off_thread(move || Ok((encoding.expand(&compressed, len)?, granted))).await?;
        self.keep(self.admission.requests.charge(self.cost_of(&message)?));
        Ok(message)
    }

    /// `message` has its prefix.
    fn cost_of(&self, message: &[u8]) -> Result<usize> {
        let message = &message[PREFIX_BYTES..];
        let items = self.depth.map_or(0, |depth| count_items(message, depth));
        if items > MAX_ITEMS {
            return Err(invalid(&format!("a message may hold at most {MAX_ITEMS} items; send several")));
        }
        Ok(cost(message.len(), items))
    }

    fn keep(&mut self, lease: Lease) {
        match self.held.upgrade() {
            Some(held) => *held.lock() = Some(lease),
            None => self.streamed = Some(lease.held_up_by(&self.link)),
        }
    }

    fn change_held(&self, change: impl FnOnce(Lease) -> Option<Lease>) {
        if let Some(held) = self.held.upgrade() {
            let mut lease = held.lock();
            *lease = lease.take().and_then(change);
        }
    }

    /// Reads until there are this many bytes, unless the body ends before the first.
    async fn fill(&mut self, bytes: usize) -> Result<Option<&[u8]>, Status> {
        while self.buffer.len() < bytes {
            match self.body.frame().await.transpose()? {
                Some(frame) => {
                    let data = frame.into_data().unwrap_or_default();
                    if (self.buffer.len() + data.len()) * TRUST_FACTOR >= bytes {
                        self.buffer.reserve(bytes - self.buffer.len());
                    }
                    self.buffer.extend_from_slice(&data);
                }
                None if self.buffer.is_empty() => return Ok(None),
                None => return Err(invalid("the request ends in the middle of a message").into()),
            }
        }
        Ok(Some(&self.buffer))
    }
}

/// About the memory that a message takes, with what it decodes to.
fn cost(len: usize, items: usize) -> usize {
    2 * len + items * ITEM_BYTES
}

async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let stopping = |_| Error::new(ErrorCode::Unavailable, "the broker is stopping");
    tokio::task::spawn_blocking(work).await.map_err(stopping)?
}

/// The fields of a message and of those within it. What is malformed is left for the decoder to report.
fn count_items(mut message: &[u8], depth: usize) -> usize {
    let mut items = 0;
    while items <= MAX_ITEMS
        && let Ok((_, kind)) = decode_key(&mut message)
    {
        let len = match kind {
            WireType::Varint => decode_varint(&mut message).map(|_| 0),
            WireType::LengthDelimited => decode_varint(&mut message),
            WireType::SixtyFourBit => Ok(8),
            WireType::ThirtyTwoBit => Ok(4),
            WireType::StartGroup | WireType::EndGroup => Ok(0),
        };
        let Some(value) = len.ok().and_then(|len| message.split_off(..usize::try_from(len).ok()?)) else {
            break;
        };
        items += 1 + if depth > 1 && kind == WireType::LengthDelimited {
            count_items(value, depth - 1)
        } else {
            0
        };
    }
    items
}
