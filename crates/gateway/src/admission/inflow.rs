//! What a gRPC connection has sent and no call has taken in yet: bytes parked in HTTP/2's window, and messages that are
//! not whole. They count against the budget, and the socket is not read while there is no room for more.
//!
//! hyper does not say what it buffers. So this counts the DATA frames that are read, less what the calls' bodies give
//! out. hyper also discards frames, of calls that have ended, so the count starts again whenever no body can hold any.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Context, Poll, Wake, Waker, ready};

use anabranch_transport::{CONNECTION_WINDOW_BYTES, MAX_MESSAGE_BYTES, STREAM_WINDOW_BYTES};
use bytes::Bytes;
use futures_util::task::AtomicWaker;
use http_body::{Body, Frame};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, ReadBuf};

use super::arrival::{Arrival, ORDINARY_BYTES};
use super::framing::Framing;
use super::{Link, Pool, SMALL_BYTES};

/// No client needs to have more than this unfinished, so one that does is closed when the budget is full.
const MAX_UNFINISHED_BYTES: usize = MAX_MESSAGE_BYTES + CONNECTION_WINDOW_BYTES as usize;

/// One for each gRPC connection to a client port. Every request has it among its extensions.
#[derive(Debug)]
pub struct Inflow {
    pool: Arc<Pool>,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    arrival: Arrival,
    frames: Framing<9>,
    /// In hyper's buffers.
    parked_bytes: usize,
    /// Of messages that calls have begun to read.
    partial_bytes: usize,
    /// Of whole messages that wait for room to be decoded.
    waiting_bytes: usize,
    /// The bodies that may have frames parked.
    unread_bodies: usize,
    /// Frames have been read that may belong to calls which hyper has yet to start.
    is_dispatching: bool,
    /// hyper has not asked for more since its last read. It may have stopped amid those frames, to wait for a write.
    is_parsing: bool,
    paused_reader: Option<Waker>,
}

impl State {
    fn bytes(&self) -> usize {
        self.parked_bytes + self.partial_bytes + self.waiting_bytes
    }

    fn awaits_client(&self) -> bool {
        self.parked_bytes + self.partial_bytes > SMALL_BYTES
    }
}

impl Inflow {
    pub(crate) fn new(pool: &Arc<Pool>, link: &Arc<Link>) -> Arc<Self> {
        let state = State {
            arrival: Arrival::new(pool, link),
            frames: Framing::http2(),
            parked_bytes: 0,
            partial_bytes: 0,
            waiting_bytes: 0,
            unread_bodies: 0,
            is_dispatching: false,
            is_parsing: false,
            paused_reader: None,
        };
        Arc::new(Self { pool: pool.clone(), state: Mutex::new(state) })
    }

    /// Goes on counting a whole message until the result is dropped.
    pub fn hold(&self, bytes: usize) -> impl Sized + Send + '_ {
        self.change(|state| state.waiting_bytes += bytes);
        Held { inflow: self, bytes }
    }

    /// Call it after each poll of the connection, by when hyper has started every call that it has parsed.
    pub(crate) fn note_dispatched(&self) {
        self.change(|state| state.is_dispatching = state.is_parsing);
    }

    /// What a connection may have unfinished with no wait. A producer within its credit then never waits here, where
    /// its pings would wait too. Once the pool is twice full, only small calls pass.
    fn allowance(&self) -> usize {
        if self.pool.used() < 2 * self.pool.limit() { ORDINARY_BYTES } else { SMALL_BYTES }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let state = &mut *self.state.lock();
        change(state);
        if !state.is_dispatching {
            let most = state.unread_bodies * STREAM_WINDOW_BYTES as usize + state.frames.unfinished_bytes();
            state.parked_bytes = state.parked_bytes.min(most);
        }
        let bytes = state.bytes();
        state.arrival.set_bytes(if bytes > SMALL_BYTES { bytes } else { 0 });
        if bytes <= self.allowance() {
            state.arrival.step_back();
            if let Some(reader) = state.paused_reader.take() {
                reader.wake();
            }
        }
        let awaits_client = state.awaits_client();
        state.arrival.set_awaits_client(awaits_client);
    }

    fn poll_room(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let state = &mut *self.state.lock();
        state.is_parsing = false;
        if state.bytes() <= self.allowance() {
            return Poll::Ready(Ok(()));
        }
        if state.bytes() > MAX_UNFINISHED_BYTES && self.pool.is_full() {
            return Poll::Ready(Err(io::Error::other("its unfinished requests fill --max-in-flight-bytes")));
        }
        let room = state.arrival.poll_room(cx, ORDINARY_BYTES);
        state.paused_reader = room.is_pending().then(|| cx.waker().clone());
        room.map(Ok)
    }
}

struct Held<'a> {
    inflow: &'a Inflow,
    bytes: usize,
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.inflow.change(|state| state.waiting_bytes -= self.bytes);
    }
}

/// A connection's socket, from its first byte.
#[derive(Debug)]
pub(crate) struct CountedReader<R> {
    pub(crate) inner: R,
    pub(crate) inflow: Arc<Inflow>,
}

impl<R: AsyncRead + Unpin> AsyncRead for CountedReader<R> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { inner, inflow } = self.get_mut();
        ready!(inflow.poll_room(cx))?;
        let before = into.filled().len();
        ready!(Pin::new(inner).poll_read(cx, into))?;
        inflow.change(|state| {
            state.is_dispatching = true;
            state.is_parsing = true;
            state.parked_bytes += state.frames.count_data(&into.filled()[before..]);
        });
        Poll::Ready(Ok(()))
    }
}

/// A request's body. Wrap it as soon as hyper starts the call.
pub(crate) struct CountedBody<B> {
    body: B,
    messages: Framing<5>,
    call: Arc<Call>,
}

/// Stands in for a body's waker, to learn that frames have come for it. Its fields change under the inflow's lock.
struct Call {
    inflow: Arc<Inflow>,
    task: AtomicWaker,
    wakes: AtomicU64,
    is_unread: AtomicBool,
    has_ended: AtomicBool,
}

impl Call {
    fn set_unread(&self, state: &mut State, is_unread: bool) {
        let is_unread = is_unread && !self.has_ended.load(Relaxed);
        match (self.is_unread.swap(is_unread, Relaxed), is_unread) {
            (false, true) => state.unread_bodies += 1,
            (true, false) => state.unread_bodies -= 1,
            _ => {}
        }
    }

    fn end(&self, state: &mut State) {
        self.has_ended.store(true, Relaxed);
        self.set_unread(state, false);
    }
}

impl Wake for Call {
    fn wake(self: Arc<Self>) {
        self.inflow.change(|state| {
            self.wakes.fetch_add(1, Relaxed);
            self.set_unread(state, true);
        });
        self.task.wake();
    }
}

impl<B> CountedBody<B> {
    pub(crate) fn new(body: B, inflow: &Arc<Inflow>) -> Self {
        let call = Call {
            inflow: inflow.clone(),
            task: AtomicWaker::new(),
            wakes: AtomicU64::new(0),
            is_unread: AtomicBool::new(false),
            has_ended: AtomicBool::new(false),
        };
        inflow.change(|state| call.set_unread(state, true));
        Self { body, messages: Framing::grpc(), call: Arc::new(call) }
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for CountedBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let Self { body, messages, call } = self.get_mut();
        call.task.register(cx.waker());
        let wakes = call.wakes.load(Relaxed);
        let polled = Pin::new(body).poll_frame(&mut Context::from_waker(&Waker::from(call.clone())));
        call.inflow.change(|state| match &polled {
            Poll::Pending => call.set_unread(state, call.wakes.load(Relaxed) != wakes),
            Poll::Ready(Some(Ok(frame))) => {
                let data = frame.data_ref().map_or(&[][..], |data| data);
                state.parked_bytes = state.parked_bytes.saturating_sub(data.len());
                state.partial_bytes -= messages.unfinished_bytes();
                messages.follow(data);
                state.partial_bytes += messages.unfinished_bytes();
                call.set_unread(state, true);
            }
            Poll::Ready(None | Some(Err(_))) => call.end(state),
        });
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}

impl<B> Drop for CountedBody<B> {
    fn drop(&mut self) {
        self.call.inflow.change(|state| {
            state.partial_bytes -= self.messages.unfinished_bytes();
            self.call.end(state);
        });
    }
}
