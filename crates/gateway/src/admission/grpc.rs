//! Admission for gRPC: who makes each call, how much a stranger may send, and what unread responses hold.

use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::{Caller, Proof};
use anabranch_server::GrpcCaller;
use anabranch_server::listener::SEND_BUFFER_BYTES;
use bytes::Bytes;
use http::HeaderMap;
use http_body::Frame;
use tokio::io::{AsyncRead, ReadBuf};
use tonic::Status;
use tonic::body::Body;

use super::token_sessions::TokenSessions;
use super::{Admission, Inflow, Lease, Link, Pool, SMALL_BYTES, TokenSession};

/// Load balancers ask this, and have no user.
const HEALTH_SERVICE: &str = "/grpc.health.v1.Health/";

/// One connection to a client port.
#[derive(Debug)]
pub(crate) struct GrpcClient {
    pub(crate) admission: Arc<Admission>,
    pub(crate) link: Arc<Link>,
    /// Of the certificate that it showed.
    pub(crate) subject: Option<String>,
    /// The user that it logged in as with SASL, before it began HTTP/2.
    pub(crate) user: Option<Caller>,
    pub(crate) inflow: Arc<Inflow>,
    pub(crate) token_sessions: TokenSessions,
}

impl GrpcClient {
    /// The caller, and its session if it gave a token. A header counts before a certificate, so that one connection
    /// can carry the calls of several users.
    pub(crate) async fn identify(
        &self,
        peer: IpAddr,
        path: &str,
        headers: &HeaderMap,
    ) -> Result<(Caller, Option<TokenSession>)> {
        let caller = Caller::connected(peer, headers, path);
        let Some(authenticator) = &self.admission.authenticator else { return Ok((caller, None)) };
        let mut session = None;
        let caller = if let Some(header) = headers.get(http::header::AUTHORIZATION) {
            let login =
                authenticator.log_in_with_header(&self.link.guessing, caller, header.as_bytes()).await?;
            session = login.expiry.map(|expiry| self.token_sessions.renew(&login.caller, expiry.deadline));
            login.caller
        } else if let Some(user) = &self.user {
            let record =
                |error: &Error| self.admission.audit_trail.record_failed_login(user, error.message());
            authenticator.check_still_exists(user).inspect_err(record)?;
            caller.proved(user.user(), user.proof)
        } else if let Some(subject) = &self.subject {
            caller.proved(subject, Proof::Certificate)
        } else if path.starts_with(HEALTH_SERVICE) {
            return Ok((Caller { proof: Proof::Missing, ..caller }, None));
        } else {
            let or_token = if authenticator.takes_tokens() { ", or a token" } else { "" };
            let message = format!("this broker requires a user name and password{or_token}");
            self.admission.audit_trail.record_failed_login(&caller, "it gave no credentials");
            return Err(Error::new(ErrorCode::Unauthenticated, message));
        };
        self.link.set_authenticated();
        Ok((caller, session))
    }

    pub(crate) fn meter(&self, body: Body) -> Body {
        Body::new(Metered {
            body,
            pool: self.admission.responses.clone(),
            link: self.link.clone(),
            lease: None,
            sent_bytes: 0,
        })
    }
}

/// Stops reading from a client that has not authenticated at its limit, until one of its calls has passed.
#[derive(Debug)]
pub(crate) struct UnauthenticatedLimit<R> {
    inner: R,
    link: Arc<Link>,
    /// Absent once there is no limit.
    bytes_left: Option<usize>,
}

impl<R> UnauthenticatedLimit<R> {
    pub(crate) fn new(inner: R, GrpcClient { admission, link, .. }: &GrpcClient) -> Self {
        let bytes_left = admission.authenticator.is_some().then_some(admission.limits.unauthenticated_bytes);
        Self { inner, link: link.clone(), bytes_left }
    }
}

impl<R: AsyncRead + Unpin> AsyncRead for UnauthenticatedLimit<R> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { inner, link, bytes_left } = self.get_mut();
        bytes_left.take_if(|_| {
            link.reader.register(cx.waker());
            link.is_authenticated()
        });
        match bytes_left {
            None => {
                let before = into.filled().len();
                ready!(Pin::new(inner).poll_read(cx, into))?;
                link.note_received(into.filled().len() - before);
                Poll::Ready(Ok(()))
            }
            Some(0) => Poll::Pending,
            Some(left) => {
                let mut part = ReadBuf::new(into.initialize_unfilled_to(into.remaining().min(*left)));
                ready!(Pin::new(inner).poll_read(cx, &mut part))?;
                let count = part.filled().len();
                into.advance(count);
                *left -= count;
                Poll::Ready(Ok(()))
            }
        }
    }
}

/// HTTP/2 asks for a response's next frame only once it has room for the last. Until then that frame counts as in
/// flight, with the send buffer that is full before it.
struct Metered {
    body: Body,
    pool: Arc<Pool>,
    link: Arc<Link>,
    lease: Option<Lease>,
    sent_bytes: usize,
}

impl http_body::Body for Metered {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        self.lease = None;
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        let bytes = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()).map_or(0, Bytes::len);
        self.sent_bytes = self.sent_bytes.saturating_add(bytes);
        if self.sent_bytes > SMALL_BYTES {
            self.lease =
                Some(self.pool.charge(bytes + self.sent_bytes.min(SEND_BUFFER_BYTES)).held_up_by(&self.link));
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
