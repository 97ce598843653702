//! The task that keeps a member in its group: it joins, sends heartbeats, and joins again when its stream breaks.

use std::sync::Arc;
use std::time::Duration;

use anabranch_api::message;
use anabranch_api::v1::group_service_client::GroupServiceClient;
use anabranch_api::v1::join_group_request::{Acknowledgement, Heartbeat, Join, Leave, Request};
use anabranch_api::v1::join_group_response::Response;
use anabranch_api::v1::{Assignment, JoinGroupRequest, JoinGroupResponse, Subscription};
use anabranch_client::routing::{QUICK_CALL_TIMEOUT, RetryLog, outbox, unique_id};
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
pub(crate) struct MemberState {
    /// Rises each time that the member loses all that it had.
    pub(crate) term: u64,
    pub(crate) member_id: String,
    /// Absent until the coordinator has answered in this term.
    pub(crate) assignment: Option<Arc<Assignment>>,
    /// Why the member cannot reach the coordinator, or can no longer be in the group.
    pub(crate) last_error: Option<Error>,
}

/// What the rest of the consumer wants to tell the coordinator.
#[derive(Clone, Debug, Default)]
pub(crate) struct Intent {
    pub(crate) subscription: Subscription,
    /// The term and epoch of the last assignment that was carried out.
    pub(crate) acknowledged: Option<(u64, i32)>,
    pub(crate) leave: bool,
}

pub(crate) struct Session {
    shared: Arc<Shared>,
    member_state: watch::Sender<MemberState>,
    intent: watch::Receiver<Intent>,
    member_epoch: i32,
    heard_at: Instant,
    /// The application's count of polls when it was last seen to move or to have nothing to do, and when that was.
    progress: (u64, Instant),
    backoff: Backoff,
    retry_log: RetryLog,
}

impl Session {
    pub(crate) fn new(
        shared: Arc<Shared>,
        member_state: watch::Sender<MemberState>,
        intent: watch::Receiver<Intent>,
    ) -> Self {
        member_state.send_modify(|member_state| member_state.member_id = new_member_id(&shared));
        let now = Instant::now();
        let backoff = Backoff::default();
        let retry_log = RetryLog::default();
        Self {
            shared,
            member_state,
            intent,
            member_epoch: 0,
            heard_at: now,
            progress: (0, now),
            backoff,
            retry_log,
        }
    }

    /// Runs until the member has left, or can no longer be in the group.
    pub(crate) async fn run(mut self) {
        loop {
            let Err(error) = self.run_stream().await else { return };
            let fenced = error.code() == ErrorCode::MemberFenced;
            let silent = self.heard_at.elapsed() > self.shared.settings.session_timeout;
            let is_fatal = !fenced && !error.is_retriable();
            if fenced {
                tracing::warn!("lost this member's partitions: {error}");
                self.member_epoch = 0;
            } else if !is_fatal {
                self.retry_log.report(&error);
            }
            let lost = fenced || silent || is_fatal;
            if lost {
                // The rebalancer removes them, but it may be busy in a hook.
                self.shared.with(Buffer::suspend_all);
            }
            self.member_state.send_modify(|member_state| {
                if lost && member_state.assignment.take().is_some() {
                    member_state.term += 1;
                }
                if fenced {
                    member_state.member_id = new_member_id(&self.shared);
                }
                member_state.last_error = Some(error);
            });
            if is_fatal || self.intent.borrow().leave {
                return;
            }
            self.backoff.wait().await;
            // A member that was put out for making no progress comes back only when its application does.
            while self.stalled_for() >= self.shared.settings.progress_timeout {
                if self.intent.borrow().leave {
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
        let dropped_partitions = self.member_state.borrow().assignment.is_none();
        let join = message!(Join {
            group: settings.group.clone().unwrap_or_default(),
            member_id: self.member_state.borrow().member_id.clone(),
            member_epoch: self.member_epoch,
            instance_id: settings.instance_id.clone(),
            subscription: Some(subscription),
            session_timeout_ms: millis(settings.session_timeout),
            progress_timeout_ms: millis(settings.progress_timeout),
            dropped_partitions,
            rack: settings.rack.clone(),
        });
        let (requests, outbox) = outbox(QUEUED_REQUESTS);
        send(&requests, Request::Join(join))?;
        let request = client.request(outbox);
        let call =
            |channel| async move { sized!(GroupServiceClient::new(channel)).join_group(request).await };
        Ok((requests, client.call_once(QUICK_CALL_TIMEOUT, call).await?))
    }

    /// Keeps one stream going. It returns `Ok` once the member has left.
    async fn run_stream(&mut self) -> Result<()> {
        let mut sent =
            Intent { subscription: self.intent.borrow().subscription.clone(), ..Intent::default() };
        let client = self.shared.client.clone();
        let interval = self.heartbeat_interval();
        let address = client.current_address();
        // Silence counts from when the next heartbeat is due.
        let until_fenced = || async {
            sleep(interval).await;
            client.until_fenced(&address).await.context(format_args!("the broker at {address}"))
        };
        let (requests, mut responses) = self.join(sent.subscription.clone()).await?;
        let opened_at = Instant::now();
        let mut heartbeat_at = Instant::now() + self.heartbeat_interval();
        let mut fenced = std::pin::pin!(until_fenced());
        self.intent.mark_changed();
        loop {
            tokio::select! {
                biased;
                response = responses.message() => match response? {
                    Some(response) => {
                        self.on_response(response);
                        fenced.set(until_fenced());
                    }
                    None if sent.leave => return Ok(()),
                    None => return Err(Error::new(ErrorCode::Unavailable, "the coordinator ended the stream")),
                },
                error = &mut fenced => return Err(error),
                Ok(()) = self.intent.changed() => {
                    let intent = self.intent.borrow_and_update().clone();
                    self.send_changes(&requests, &sent, &intent)?;
                    sent = intent;
                }
                () = sleep_until(heartbeat_at) => {
                    let timeout = self.shared.settings.session_timeout;
                    if self.heard_at.max(opened_at).elapsed() > timeout {
                        return Err(Error::new(ErrorCode::TimedOut, format!("no word from the coordinator for {timeout:?}")));
                    }
                    heartbeat_at = Instant::now() + self.heartbeat_interval();
                    let stalled_ms = self.stalled_for().as_millis() as i64;
                    if !sent.leave {
                        send(&requests, Request::Heartbeat(message!(Heartbeat { stalled_ms })))?;
                    }
                }
            }
        }
    }

    fn send_changes(
        &self,
        requests: &mpsc::Sender<JoinGroupRequest>,
        sent: &Intent,
        intent: &Intent,
    ) -> Result<()> {
        if intent.subscription != sent.subscription {
            send(requests, Request::Subscription(intent.subscription.clone()))?;
        }
        let current = |(term, _): &(u64, i32)| *term == self.member_state.borrow().term;
        if let Some((_, member_epoch)) =
            intent.acknowledged.filter(current).filter(|_| intent.acknowledged != sent.acknowledged)
        {
            send(requests, Request::Acknowledgement(message!(Acknowledgement { member_epoch })))?;
        }
        if intent.leave && !sent.leave {
            send(requests, Request::Leave(Leave::default()))?;
        }
        Ok(())
    }

    fn on_response(&mut self, response: JoinGroupResponse) {
        self.heard_at = Instant::now();
        if let Some(Response::Assignment(assignment)) = response.response {
            self.member_epoch = assignment.member_epoch;
            self.backoff.reset();
            self.retry_log.clear();
            self.member_state.send_modify(|member_state| {
                member_state.assignment = Some(Arc::new(assignment));
                member_state.last_error = None;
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
