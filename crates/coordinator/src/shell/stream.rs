//! One member's `JoinGroup` stream: its requests go to the shard, and the shard's latest word goes back.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anabranch_api::v1::join_group_request::Request;
use anabranch_api::v1::join_group_response::{Alive, Response};
use anabranch_api::v1::{Assignment, JoinGroupRequest, JoinGroupResponse};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::Caller;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use super::Coordinator;
use super::driver::Queue;
use super::groups::{GroupRequest, Groups, ShardHandle};
use crate::limits::invalid;
use crate::model::StreamId;
use crate::shard::{Joiner, Notice};

/// How long a stream may stay open before its join, or unread after its end.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

static NEXT_STREAM: AtomicU64 = AtomicU64::new(0);

pub(super) type Responses = ReceiverStream<Result<JoinGroupResponse, Status>>;

/// What a member has yet to be sent. A newer assignment replaces an older, so a slow reader costs no more.
#[derive(Debug, Default)]
struct Unsent {
    assignment: Option<Assignment>,
    alive: bool,
    end: Option<Result<()>>,
    /// The shard has let go of the stream.
    abandoned: bool,
}

#[derive(Debug, Default)]
struct Mailbox {
    unsent: Mutex<Unsent>,
    filled: Notify,
    abandoned: Notify,
}

/// The shard's end of a stream. Dropping it ends the stream.
#[derive(Debug)]
pub(super) struct Outlet(Arc<Mailbox>);

impl Outlet {
    fn put(&self, change: impl FnOnce(&mut Unsent)) {
        change(&mut self.0.unsent.lock());
        self.0.filled.notify_one();
    }

    pub(super) fn tell(&self, notice: Notice) {
        self.put(|unsent| match notice {
            Notice::Assign(assignment) => unsent.assignment = Some(assignment),
            Notice::End(outcome) => unsent.end = Some(outcome),
        });
    }

    pub(super) fn answer_heartbeat(&self) {
        self.put(|unsent| unsent.alive = true);
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        self.put(|unsent| unsent.abandoned = true);
        self.0.abandoned.notify_one();
    }
}

impl Mailbox {
    /// The next response, or `None` at a clean end.
    async fn next(&self, shard: &ShardHandle) -> Result<Option<Response>> {
        loop {
            {
                let mut unsent = self.unsent.lock();
                if let Some(outcome) = unsent.end.take() {
                    return outcome.map(|()| None);
                } else if let Some(assignment) = unsent.assignment.take() {
                    return Ok(Some(Response::Assignment(assignment)));
                } else if unsent.abandoned {
                    return Err(shard.interrupted());
                } else if std::mem::take(&mut unsent.alive) {
                    return Ok(Some(Response::Alive(Alive {})));
                }
            }
            self.filled.notified().await;
        }
    }
}

impl Coordinator {
    pub(super) async fn open_stream(
        &self,
        caller: Caller,
        mut requests: Streaming<JoinGroupRequest>,
    ) -> Result<Responses> {
        let first = timeout(IDLE_TIMEOUT, requests.message()).await;
        let first = first.map_err(|_| Error::new(ErrorCode::TimedOut, "the stream sent no join"))??;
        let Some(Request::Join(join)) = first.and_then(|first| first.request) else {
            return Err(invalid("the first request of a stream must be a join"));
        };
        let joiner = Joiner::checked(join, &caller.client_id, caller.address.to_string())?;
        let shard = self.shard_of(&joiner.group).await?;
        self.refresh_mirrored_offsets(&shard, &joiner.group, || joiner.subscription.clone()).await?;
        let queue = shard.queue().await?;

        let stream = StreamId(NEXT_STREAM.fetch_add(1, Ordering::Relaxed));
        let mailbox = Arc::<Mailbox>::default();
        let (reply, joined) = oneshot::channel();
        let (sender, responses) = mpsc::channel(1);
        let join = GroupRequest::Join(stream, Box::new(joiner), Outlet(mailbox.clone()), reply).into();
        queue.send(join).await.map_err(|_| shard.interrupted())?;
        // With no await since the join was queued, the shard hears of the end even if this call is cancelled.
        let handle = shard.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = speak(&mailbox, &handle, &sender) => {}
                () = async {
                    listen(stream, requests, &queue).await;
                    let _ = queue.send(GroupRequest::Disconnect(stream).into()).await;
                    std::future::pending().await
                } => {}
                () = async {
                    mailbox.abandoned.notified().await;
                    tokio::time::sleep(IDLE_TIMEOUT).await;
                } => {}
            }
            let _ = queue.send(GroupRequest::Disconnect(stream).into()).await;
        });
        joined.await.map_err(|_| shard.interrupted())??;
        Ok(ReceiverStream::new(responses))
    }
}

async fn listen(stream: StreamId, mut requests: Streaming<JoinGroupRequest>, queue: &Queue<Groups>) {
    while let Ok(Some(JoinGroupRequest { request })) = requests.message().await {
        // A request of a kind newer than this build is passed over.
        let Some(request) = request else { continue };
        if queue.send(GroupRequest::Hear(stream, request).into()).await.is_err() {
            return;
        }
    }
}

async fn speak(
    mailbox: &Mailbox,
    shard: &ShardHandle,
    sender: &mpsc::Sender<Result<JoinGroupResponse, Status>>,
) {
    while let Ok(permit) = sender.reserve().await {
        let next = tokio::select! {
            next = mailbox.next(shard) => next,
            () = sender.closed() => return,
        };
        match next {
            Ok(None) => return,
            Ok(response) => permit.send(Ok(JoinGroupResponse { response })),
            Err(error) => return permit.send(Err(error.into())),
        }
    }
}
