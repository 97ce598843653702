//! Ends a gRPC stream with its token. A later call on the same connection, with a newer token for the same principal
//! and groups, renews the stream as a Kafka client's re-authentication does (KIP-368).

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use anabranch_cluster::Caller;
use anabranch_server::authentication::expired;
use bytes::Bytes;
use http::HeaderMap;
use http_body::Frame;
use parking_lot::Mutex;
use tokio::time::{Instant, Sleep, sleep_until};
use tonic::Status;
use tonic::body::Body;

/// A principal and its groups.
type Holder = (Arc<str>, Arc<[String]>);

/// Those of one connection that have calls under way.
#[derive(Debug, Default)]
pub(crate) struct TokenSessions(Mutex<HashMap<Holder, Weak<Mutex<Instant>>>>);

/// The deadline that one holder's calls share.
#[derive(Clone, Debug)]
pub(crate) struct TokenSession(Arc<Mutex<Instant>>);

impl TokenSessions {
    /// The session of a new call, whose token counts until `deadline`.
    pub(crate) fn renew(&self, caller: &Caller, deadline: Instant) -> TokenSession {
        let mut sessions = self.0.lock();
        let holder = (caller.principal.clone(), caller.groups.clone());
        if let Some(session) = sessions.get(&holder).and_then(Weak::upgrade) {
            let latest = deadline.max(*session.lock());
            *session.lock() = latest;
            return TokenSession(session);
        }
        if sessions.len() == sessions.capacity() {
            sessions.retain(|_, session| session.strong_count() > 0);
        }
        let session = Arc::new(Mutex::new(deadline));
        sessions.insert(holder, Arc::downgrade(&session));
        TokenSession(session)
    }
}

impl TokenSession {
    pub(crate) fn limit_requests(&self, body: Body) -> Body {
        self.limit(body, Err)
    }

    pub(crate) fn limit_responses(&self, body: Body) -> Body {
        self.limit(body, |status| {
            let mut trailers = HeaderMap::new();
            status.add_header(&mut trailers).map(|()| Frame::trailers(trailers))
        })
    }

    fn limit(&self, body: Body, last_frame: LastFrame) -> Body {
        let timer = Box::pin(sleep_until(*self.0.lock()));
        Body::new(Expiring { body, session: self.clone(), timer, has_begun: false, last_frame })
    }
}

type LastFrame = fn(Status) -> Result<Frame<Bytes>, Status>;

struct Expiring {
    body: Body,
    session: TokenSession,
    timer: Pin<Box<Sleep>>,
    has_begun: bool,
    last_frame: LastFrame,
}

impl Expiring {
    fn poll_expired(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            ready!(self.timer.as_mut().poll(cx));
            let deadline = *self.session.0.lock();
            if deadline <= self.timer.deadline() {
                return Poll::Ready(());
            }
            self.timer.as_mut().reset(deadline);
        }
    }
}

impl http_body::Body for Expiring {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = Pin::new(&mut self.body).poll_frame(cx);
        // A call that was carried out gets its one answer, even if its token has expired meanwhile.
        let is_streaming = match &frame {
            Poll::Pending => true,
            Poll::Ready(Some(Ok(frame))) => frame.is_data() && std::mem::replace(&mut self.has_begun, true),
            Poll::Ready(_) => false,
        };
        if is_streaming && self.poll_expired(cx).is_ready() {
            self.body = Body::empty();
            return Poll::Ready(Some((self.last_frame)(expired().into())));
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
