//! The task that keeps a member in its group: it joins, sends heartbeats, and joins again when its stream breaks.

use std::sync::Arc;
use std::time::Duration;

use anabranch_api::message;
use anabranch_api::v1::group_service_client::GroupServiceClient;
use anabranch_api::v1::join_group_request::{Acknowledgement, Heartbeat, Join, Leave, Request};
use anabranch_api::v1::join_group_response::Response;
use anabranch_api::v1::{Assignment, JoinGroupRequest, JoinGroupResponse, Subscription};
use anabranch_client::routing::{QUICK_CALL_TIMEOUT, Trouble, outbox, unique_id};
use anabranch_transport::{Backoff, sized};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tonic::Streaming;

use crate::buffer::Buffer;
use crate::handle::Shared;
use crate::{Error, ErrorCode, Result};

const QUEUED_REQUESTS: usize = 16;
const LONGEST_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const MAX_CLIENT_ID_CHARS: usize = 40;

/// What the session knows of the member's place in the group.
#[derive(Clone, Debug, Default)]
pub(crate) struct Standing {
    /// Rises each time that the member loses all that it had.
    pub(crate) term: u64,
    pub(crate) member_id: String,
    /// Absent until the coordinator has answered in this term.
    pub(crate) assignment: Option<Arc<Assignment>>,
    /// Why the member is out of touch, or out for good.
    pub(crate) trouble: Option<Error>,
}

/// What the rest of the consumer wants to tell the coordinator.
#[derive(Clone, Debug, Default)]
pub(crate) struct Wishes {
    pub(crate) subscription: Subscription,
    /// The term and epoch of the last assignment that was carried out.
    pub(crate) acknowledged: Option<(u64, i32)>,
    pub(crate) leave: bool,
}

pub(crate) struct Session {
    shared: Arc<Shared>,
    standing: watch::Sender<Standing>,
    wishes: watch::Receiver<Wishes>,
    member_epoch: i32,
    heard_at: Instant,
    /// The application's count of polls when it was last seen to move or to have nothing to do, and when that was.
    progress: (u64, Instant),
    backoff: Backoff,
    trouble: Trouble,
}

impl Session {
    pub(crate) fn new(
        shared: Arc<Shared>,
        standing: watch::Sender<Standing>,
        wishes: watch::Receiver<Wishes>,
    ) -> Self {
        standing.send_modify(|standing| standing.member_id = new_member_id(&shared));
        let now = Instant::now();
        let backoff = Backoff::default();
        let trouble = Trouble::default();
        Self {
            shared,
            standing,
            wishes,
            member_epoch: 0,
            heard_at: now,
            progress: (0, now),
            backoff,
            trouble,
        }
    }

    /// Runs until the member has left, or can no longer be in the group.
    pub(crate) async fn run(mut self) {
        loop {
            let Err(error) = self.attend().await else { return };
            let fenced = error.code() == ErrorCode::MemberFenced;
            let silent = self.heard_at.elapsed() > self.shared.settings.session_timeout;
            let for_good = !fenced && !error.is_retriable();
            if fenced {
                tracing::warn!("lost this member's partitions: {error}");
                self.member_epoch = 0;
            } else if !for_good {
                self.trouble.report(&error);
            }
            let lost = fenced || silent || for_good;
            if lost {
                // The rebalancer removes them, but it may be busy in a hook.
                self.shared.with(Buffer::suspend_all);
            }
            self.standing.send_modify(|standing| {
                if lost && standing.assignment.take().is_some() {
                    standing.term += 1;
                }
                if fenced {
                    standing.member_id = new_member_id(&self.shared);
                }
                standing.trouble = Some(error);
            });
            if for_good || self.wishes.borrow().leave {
                return;
            }
            self.backoff.wait().await;
            // A member that was put out for making no progress comes back only when its application does.
            while self.stalled_for() >= self.shared.settings.progress_timeout {
                if self.wishes.borrow().leave {
                    return;
                }
                sleep(self.heartbeat_interval() / 10).await;
            }
        }
    }

    fn heartbeat_interval(&self) -> Duration {
        let settings = &self.shared.settings;
        (settings.session_timeout.min(settings.progress_timeout) / 4).min(LONGEST_HEARTBEAT_INTERVAL)
    }

    fn stalled_for(&mut self) -> Duration {
        let (polls, has_work) = self.shared.with(|buffer| (buffer.polls, buffer.has_work()));
        if polls != self.progress.0 || !has_work {
            self.progress = (polls, Instant::now());
        }
        self.progress.1.elapsed()
    }

    async fn join(
        &mut self,
        subscription: Subscription,
    ) -> Result<(mpsc::Sender<JoinGroupRequest>, Streaming<JoinGroupResponse>)> {
        let Shared { client, settings, .. } = &*self.shared;
        let millis = |timeout: Duration| i32::try_from(timeout.as_millis()).unwrap_or(i32::MAX);
        let dropped_partitions = self.standing.borrow().assignment.is_none();
        let join = message!(Join {
            group: settings.group.clone().unwrap_or_default(),
            member_id: self.standing.borrow().member_id.clone(),
            member_epoch: self.member_epoch,
            instance_id: settings.instance_id.clone(),
            subscription: Some(subscription),
            session_timeout_ms: millis(settings.session_timeout),
            progress_timeout_ms: millis(settings.progress_timeout),
            dropped_partitions,
        });
        let (requests, outbox) = outbox(QUEUED_REQUESTS);
        send(&requests, Request::Join(join))?;
        let request = client.request(outbox);
        let call =
            |channel| async move { sized!(GroupServiceClient::new(channel)).join_group(request).await };
        Ok((requests, client.call_once(QUICK_CALL_TIMEOUT, call).await?))
    }

    /// Keeps one stream going. It returns `Ok` once the member has left.
    async fn attend(&mut self) -> Result<()> {
        let mut told =
            Wishes { subscription: self.wishes.borrow().subscription.clone(), ..Wishes::default() };
        let client = self.shared.client.clone();
        let interval = self.heartbeat_interval();
        let address = client.current_address();
        // Silence counts from when the next heartbeat is due.
        let until_fenced = || async {
            sleep(interval).await;
            client.until_fenced(&address).await.context(format_args!("the broker at {address}"))
        };
        let (requests, mut responses) = self.join(told.subscription.clone()).await?;
        let opened_at = Instant::now();
        let mut heartbeat_at = Instant::now() + self.heartbeat_interval();
        let mut fenced = std::pin::pin!(until_fenced());
        self.wishes.mark_changed();
        loop {
            tokio::select! {
                biased;
                response = responses.message() => match response? {
                    Some(response) => {
                        self.on_response(response);
                        fenced.set(until_fenced());
                    }
                    None if told.leave => return Ok(()),
                    None => return Err(Error::new(ErrorCode::Unavailable, "the coordinator ended the stream")),
                },
                error = &mut fenced => return Err(error),
                Ok(()) = self.wishes.changed() => {
                    let wishes = self.wishes.borrow_and_update().clone();
                    self.tell(&requests, &told, &wishes)?;
                    told = wishes;
                }
                () = sleep_until(heartbeat_at) => {
                    let timeout = self.shared.settings.session_timeout;
                    if self.heard_at.max(opened_at).elapsed() > timeout {
                        return Err(Error::new(ErrorCode::TimedOut, format!("no word from the coordinator for {timeout:?}")));
                    }
                    heartbeat_at = Instant::now() + self.heartbeat_interval();
                    let stalled_ms = self.stalled_for().as_millis() as i64;
                    if !told.leave {
                        send(&requests, Request::Heartbeat(message!(Heartbeat { stalled_ms })))?;
                    }
                }
            }
        }
    }

    fn tell(&self, requests: &mpsc::Sender<JoinGroupRequest>, told: &Wishes, wishes: &Wishes) -> Result<()> {
        if wishes.subscription != told.subscription {
            send(requests, Request::Subscription(wishes.subscription.clone()))?;
        }
        let current = |(term, _): &(u64, i32)| *term == self.standing.borrow().term;
        if let Some((_, member_epoch)) =
            wishes.acknowledged.filter(current).filter(|_| wishes.acknowledged != told.acknowledged)
        {
            send(requests, Request::Acknowledgement(message!(Acknowledgement { member_epoch })))?;
        }
        if wishes.leave && !told.leave {
            send(requests, Request::Leave(Leave::default()))?;
        }
        Ok(())
    }

    fn on_response(&mut self, response: JoinGroupResponse) {
        self.heard_at = Instant::now();
        if let Some(Response::Assignment(assignment)) = response.response {
            self.member_epoch = assignment.member_epoch;
            self.backoff.reset();
            self.trouble.clear();
            self.standing.send_modify(|standing| {
                standing.assignment = Some(Arc::new(assignment));
                standing.trouble = None;
            });
        }
    }
}

/// A stream that has closed says why on its response side, so only one that is jammed is an error here.
fn send(requests: &mpsc::Sender<JoinGroupRequest>, request: Request) -> Result<()> {
    match requests.try_send(message!(JoinGroupRequest { request: Some(request) })) {
        Err(mpsc::error::TrySendError::Full(_)) => {
            Err(Error::new(ErrorCode::Unavailable, "the coordinator is not reading"))
        }
        _ => Ok(()),
    }
}

fn new_member_id(shared: &Shared) -> String {
    format!(
        "{}-{}",
        shared.client.client_id().chars().take(MAX_CLIENT_ID_CHARS).collect::<String>(),
        unique_id()
    )
}
