//! Limits each message of a client's call, and counts its memory, before it is decoded. An empty item takes two bytes on
//! the wire and fifty times that in memory, so a message's size alone does not say what it will cost.

use std::sync::{Arc, Weak};

use anabranch_api::v1::{batch_service_server, record_service_server};
use bytes::{Bytes, BytesMut};
use futures_util::stream;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use parking_lot::Mutex;
use prost::encoding::{WireType, decode_key, decode_varint};
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http;
use tonic::service::Routes;
use tower::ServiceExt;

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

pub(super) fn with_message_limits(routes: Routes, admission: Arc<Admission>) -> Routes {
    let layer = tower::layer::layer_fn(move |route| {
        let admission = admission.clone();
        tower::service_fn(move |request: http::Request<_>| {
            let held = Arc::default();
            let request = limit_messages(request.map(Body::new), &admission, Arc::downgrade(&held));
            let answer = ServiceExt::oneshot(Clone::clone(&route), request);
            async move {
                let response = answer.await;
                drop(held);
                response
            }
        })
    });
    routes.into_axum_router().layer(layer).into()
}

fn limit_messages(
    request: http::Request<Body>,
    admission: &Arc<Admission>,
    held: Weak<Held>,
) -> http::Request<Body> {
    let service = request.uri().path().split('/').nth(1);
    let link = request.extensions().get::<Arc<Link>>();
    // The batch streams have a decoder of their own, which counts.
    let Some(link) = link.filter(|_| service != Some(batch_service_server::SERVICE_NAME)).cloned() else {
        return request;
    };
    let inflow = request.extensions().get::<Arc<Inflow>>().expect("a client's request has an inflow").clone();
    // Below a record lie its key and value, which may look like messages and are not decoded.
    let depth = if service == Some(record_service_server::SERVICE_NAME) { 2 } else { 3 };
    request.map(|body| {
        let limited = LimitedBody {
            body,
            buffer: BytesMut::new(),
            depth,
            admission: admission.clone(),
            link,
            inflow,
            held,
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
    depth: usize,
    admission: Arc<Admission>,
    link: Arc<Link>,
    inflow: Arc<Inflow>,
    held: Weak<Held>,
}

impl LimitedBody {
    /// The next message with its prefix, once there is room to decode it.
    async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        // A unary call does not begin until its client has ended the request.
        self.change_held(|lease| Some(lease.held_up_by(&self.link)));
        let Some(prefix) = self.fill(PREFIX_BYTES).await? else {
            self.change_held(|mut lease| {
                lease.release_client();
                Some(lease)
            });
            return Ok(None);
        };
        let len = u32::from_be_bytes([prefix[1], prefix[2], prefix[3], prefix[4]]) as usize;
        self.change_held(|_| None);
        let limit = self.admission.limits.request_bytes.min(MAX_PLAIN_REQUEST_BYTES);
        if len > limit {
            return Err(invalid(&format!("a message of {len} bytes is over the limit of {limit}")).into());
        }
        self.fill(PREFIX_BYTES + len).await?;
        let message = self.buffer.split_to(PREFIX_BYTES + len).freeze();
        if len > SMALL_BYTES {
            self.buffer = BytesMut::from(&self.buffer[..]);
            let items = count_items(&message[PREFIX_BYTES..], self.depth);
            if items > MAX_ITEMS {
                return Err(
                    invalid(&format!("a message may hold at most {MAX_ITEMS} items; send several")).into()
                );
            }
            let _waiting = self.inflow.hold(len);
            let lease = self.admission.requests.acquire(2 * len + items * ITEM_BYTES).await;
            self.held.upgrade().inspect(|held| *held.lock() = Some(lease));
        }
        Ok(Some(message))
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
