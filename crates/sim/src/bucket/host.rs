//! Runs a broker's tasks for the bucket in virtual time. Their calls go over the simulated network.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use anabranch_api::internal::{CutRequest, CutResponse, EditBucketRequest};
use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_broker::Replicas;
use anabranch_broker::remote::{self, Host, Sizes};
use anabranch_bucket::{Bucket, Objects};
use anabranch_cluster::BucketUrl;
use bytes::Bytes;
use fastrand::Rng;
use futures_util::future::{BoxFuture, LocalBoxFuture, join};
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryFutureExt};
use parking_lot::Mutex;

use super::{Request, Response};
use crate::net::{Address, Call, Message, Net};

const TIMEOUT_MS: u64 = 2_000;
/// Small, so that a few hundred records make many objects and a tree of some depth.
const SIZES: Sizes =
    Sizes { object_bytes: 1500, min_object_bytes: 500, max_tail_age_ms: 20_000, block_bytes: 500, fanout: 3 };

#[derive(Clone, Debug)]
pub(crate) enum Reply {
    Bucket(Response),
    Cut(CutResponse),
    /// With the version of the metadata that shows it.
    Edited(u64),
}

#[derive(Debug, Default)]
struct Mailbox {
    now_ms: u64,
    last_call: Call,
    outgoing: Vec<(Address, Message)>,
    /// The calls that are awaited.
    replies: BTreeMap<Call, Option<Result<Reply>>>,
    wakers: Vec<Waker>,
}

/// A process's end of the network.
#[derive(Clone, Debug)]
struct Line(Arc<Mutex<Mailbox>>);

impl Line {
    /// Waits until `look` finds something, or for `time_ms`.
    async fn wait<T>(&self, time_ms: u64, mut look: impl FnMut(&mut Mailbox) -> Option<T>) -> Result<T> {
        let until_ms = self.0.lock().now_ms + time_ms;
        poll_fn(|cx| {
            let mut mailbox = self.0.lock();
            match look(&mut mailbox) {
                Some(found) => Poll::Ready(Ok(found)),
                None if mailbox.now_ms >= until_ms => {
                    Poll::Ready(Err(Error::new(ErrorCode::TimedOut, "no answer")))
                }
                None => {
                    mailbox.wakers.push(cx.waker().clone());
                    Poll::Pending
                }
            }
        })
        .await
    }

    async fn call(&self, to: Address, message: impl FnOnce(Call) -> Message) -> Result<Reply> {
        let call = {
            let mailbox = &mut *self.0.lock();
            mailbox.last_call += 1;
            mailbox.outgoing.push((to, message(mailbox.last_call)));
            mailbox.replies.insert(mailbox.last_call, None);
            mailbox.last_call
        };
        let reply = self.wait(TIMEOUT_MS, |mailbox| mailbox.replies.get_mut(&call)?.take()).await;
        self.0.lock().replies.remove(&call);
        reply?
    }

    async fn ask_bucket(&self, request: Request) -> Result<Response> {
        match self.call(Address::Bucket, |call| Message::ToBucket(call, request)).await? {
            Reply::Bucket(response) => Ok(response),
            other => unreachable!("the bucket answered {other:?}"),
        }
    }
}

/// The calls of [`Objects`], as requests.
pub(super) trait Asks: std::fmt::Debug + Send + Sync {
    fn ask(&self, request: Request) -> BoxFuture<'_, Result<Response>>;
}

impl Asks for Line {
    fn ask(&self, request: Request) -> BoxFuture<'_, Result<Response>> {
        self.ask_bucket(request).boxed()
    }
}

#[derive(Debug)]
pub(super) struct Through<T>(pub(super) T);

impl<T: Asks> Objects for Through<T> {
    fn put(&self, path: String, content: Vec<Bytes>) -> BoxFuture<'_, Result<()>> {
        self.0.ask(Request::Put(path, content.concat().into())).map_ok(drop).boxed()
    }

    fn get(&self, path: String, range: Option<Range<u64>>) -> BoxFuture<'_, Result<Option<Bytes>>> {
        self.0.ask(Request::Get(path, range)).map_ok(|response| response.content).boxed()
    }

    fn list(&self, dir: String) -> BoxStream<'_, Result<String>> {
        let listed = self.0.ask(Request::List(dir));
        listed.map_ok(|response| stream::iter(response.names).map(Ok)).try_flatten_stream().boxed()
    }

    fn delete(&self, paths: Vec<String>) -> BoxFuture<'_, Result<()>> {
        self.0.ask(Request::Delete(paths)).map_ok(drop).boxed()
    }

    fn copy(&self, _: String, _: String) -> BoxFuture<'_, Result<bool>> {
        unreachable!("only a restored cluster copies")
    }
}

struct Simulated {
    replicas: Arc<Replicas>,
    line: Line,
    random: RefCell<Rng>,
}

impl Host for Simulated {
    fn replicas(&self) -> &Arc<Replicas> {
        &self.replicas
    }

    fn sizes(&self) -> Sizes {
        SIZES
    }

    fn open(&self, url: &BucketUrl) -> Result<Bucket> {
        Ok(Bucket::new(url.clone(), Arc::new(Through(self.line.clone()))))
    }

    fn random(&self) -> u64 {
        self.random.borrow_mut().u64(..)
    }

    async fn sleep(&self, ms: u64) {
        let _ = self.line.wait(ms, |_| None::<()>).await;
    }

    /// Other things happen before some of this work, as they do while a thread is found for it.
    async fn blocking<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        if self.random().is_multiple_of(8) {
            self.sleep(1).await;
        }
        Ok(work())
    }

    async fn edit(&self, request: EditBucketRequest) -> Result<()> {
        match self.line.call(Address::Metadata, |call| Message::EditBucket(call, request)).await? {
            Reply::Edited(version) => {
                self.line.wait(TIMEOUT_MS, |_| (self.replicas.image().version >= version).then_some(())).await
            }
            other => unreachable!("the metadata service answered {other:?}"),
        }
    }

    async fn cut(&self, broker: NodeId, request: CutRequest) -> Result<CutResponse> {
        match self.line.call(Address::Broker(broker.0 as usize), |call| Message::Cut(call, request)).await? {
            Reply::Cut(response) => Ok(response),
            other => unreachable!("a broker answered {other:?}"),
        }
    }
}

pub(crate) struct Tasks {
    line: Line,
    running: LocalBoxFuture<'static, ()>,
}

impl Tasks {
    pub(crate) fn start(net: &mut Net, replicas: &Arc<Replicas>) -> Self {
        // No reply that was meant for an earlier process may fit a call of this one.
        let line =
            Line(Arc::new(Mutex::new(Mailbox { last_call: net.unique() << 24, ..Mailbox::default() })));
        let host = Simulated {
            replicas: replicas.clone(),
            line: line.clone(),
            random: RefCell::new(net.random.fork()),
        };
        let running = async move {
            join(remote::maintain(&host), remote::download(&host)).await;
        };
        Self { line, running: running.boxed_local() }
    }

    pub(crate) fn take_reply(&mut self, call: Call, reply: Result<Reply>) {
        if let Some(awaited) = self.line.0.lock().replies.get_mut(&call) {
            *awaited = Some(reply);
        }
    }

    /// Lets the tasks go as far as they can.
    pub(crate) fn poll(&mut self, net: &mut Net, address: Address) {
        self.line.0.lock().now_ms = net.now_ms;
        let wakers = std::mem::take(&mut self.line.0.lock().wakers);
        wakers.into_iter().for_each(Waker::wake);
        let _ = self.running.poll_unpin(&mut Context::from_waker(Waker::noop()));
        for (to, message) in std::mem::take(&mut self.line.0.lock().outgoing) {
            net.send(address, to, message);
        }
    }
}

impl std::fmt::Debug for Tasks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tasks").finish_non_exhaustive()
    }
}
