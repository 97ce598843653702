//! The consumer: starting its background tasks, handing out records, and closing.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use anabranch_api::message;
use anabranch_api::v1::Subscription;
use anabranch_client::Selection;
use futures_core::Stream;
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinHandle, JoinSet, coop};
use tokio::time::timeout;

use crate::buffer::{Buffer, Position, Slot};
use crate::builder::Settings;
use crate::fetcher::Fetcher;
use crate::handle::Shared;
use crate::rebalancer::Rebalancer;
use crate::session::{Intent, MemberState, Session};
use crate::{Client, ConsumerBuilder, Error, ErrorCode, Handle, Record, Result, Seek, TopicPartition};

/// How long starting waits to learn where each partition begins. One without a leader catches up later.
const POSITION_TIMEOUT: Duration = Duration::from_secs(3);
/// How long closing waits for the group to confirm that the member has left.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);

/// Reads records, in offset order within each partition. It is also a [`Stream`] of them.
///
/// Broken connections and moved partitions are mended in the background, and logged through `tracing`. An error
/// that reaches the application concerns one partition, which then waits for a seek, unless the stream ends after it.
///
/// Dropping a consumer closes it in the background, but leaves the records that it handed out last unfinished,
/// so the group reads them again. That is the way to stop after a record could not be handled.
#[derive(Debug)]
pub struct Consumer {
    handle: Handle,
    /// Absent unless it is a group member.
    intent: Option<watch::Sender<Intent>>,
    /// Dropping this starts the closing.
    stop: Option<oneshot::Sender<()>>,
    closing: JoinHandle<Result<()>>,
}

impl Consumer {
    /// Settings for a consumer that uses `client`'s connections.
    pub fn builder(client: &Client) -> ConsumerBuilder {
        ConsumerBuilder { client: client.clone(), settings: Settings::default(), hooks: None }
    }

    pub(crate) async fn join(builder: ConsumerBuilder, subscription: Subscription) -> Result<Self> {
        let shared = Shared::new(builder.client, builder.settings);
        let (publisher, member_state) = watch::channel(MemberState::default());
        let (intent, told) = watch::channel(Intent { subscription, ..Intent::default() });
        let (joined, has_joined) = oneshot::channel();
        let (stop, stopped) = oneshot::channel();
        let handle = Handle(shared.clone());
        let rebalancer = Rebalancer {
            handle: handle.clone(),
            hooks: builder.hooks,
            member_state: member_state.clone(),
            intent: intent.clone(),
            term: 0,
            joined: Some(joined),
        };
        let helpers = start_helpers(&shared);
        let mut session = JoinSet::new();
        session.spawn(Session::new(shared.clone(), publisher, told).run());
        let closing = tokio::spawn(async move {
            let outcome = rebalancer.run(stopped).await;
            drop(helpers);
            let _ = timeout(LEAVE_TIMEOUT, session.join_next()).await;
            outcome
        });
        let consumer = Self { handle, intent: Some(intent), stop: Some(stop), closing };

        let time_limit = shared.client.request_timeout();
        if !matches!(timeout(time_limit, has_joined).await, Ok(Ok(()))) {
            let silence = || Error::new(ErrorCode::TimedOut, format!("no assignment within {time_limit:?}"));
            return Err(member_state
                .borrow()
                .last_error
                .clone()
                .unwrap_or_else(silence)
                .context("cannot join the group"));
        }
        let _ = timeout(POSITION_TIMEOUT, shared.until(Buffer::knows_positions)).await;
        Ok(consumer)
    }

    pub(crate) async fn assign(
        builder: ConsumerBuilder,
        partitions: Vec<(TopicPartition, Option<Seek>)>,
    ) -> Result<Self> {
        let ConsumerBuilder { client, settings, .. } = builder;
        let mut committed = BTreeMap::new();
        if let Some(group) = &settings.group {
            let selections =
                partitions.iter().map(|(one, _)| Selection::partition(one.topic(), one.partition()));
            for offset in client.stable_offsets(group, Vec::from_iter(selections)).await? {
                committed.insert(TopicPartition::new(&offset.topic, offset.partition), offset.offset);
            }
        }
        let shared = Shared::new(client, settings);
        let mut routes = BTreeMap::new();
        for (partition, seek) in partitions {
            let topic = partition.topic();
            if !routes.contains_key(topic) {
                routes.insert(topic.to_owned(), shared.client.route(topic, false).await?);
            }
            let route = &routes[topic];
            route
                .leader(topic, partition.partition())
                .err()
                .filter(|error| !error.is_retriable())
                .map_or(Ok(()), Err)?;
            if let Some(to @ Seek::Offset(_)) = seek {
                to.resolve(&shared, &partition).await?;
            }
            let mut slot = Slot::new(partition, route.id, seek.map_or(Position::Nowhere, Seek::position));
            slot.committed = committed.get(&slot.partition).copied();
            shared.with(|buffer| buffer.start(slot, &shared.settings));
        }
        shared.with(|buffer| buffer.assignment_is_complete = true);

        let (stop, stopped) = oneshot::channel();
        let handle = Handle(shared.clone());
        let helpers = start_helpers(&shared);
        let closing = tokio::spawn(async move {
            let _ = stopped.await;
            drop(helpers);
            shared.commit_on_leaving().await
        });
        let consumer = Self { handle, intent: None, stop: Some(stop), closing };
        let _ = timeout(POSITION_TIMEOUT, consumer.handle.0.until(Buffer::knows_positions)).await;
        Ok(consumer)
    }

    /// The next record, or `None` if there will be no more. It is cancel-safe.
    pub async fn recv(&mut self) -> Result<Option<Record>> {
        std::future::poll_fn(|cx| Pin::new(&mut *self).poll_next(cx)).await.transpose()
    }

    /// Waits for a record, and returns those that have arrived, up to `max`. An empty result means that there
    /// will be no more. It is cancel-safe, and faster than taking records one at a time.
    pub async fn recv_batch(&mut self, max: usize) -> Result<Vec<Record>> {
        const USUAL_RECORDS: usize = 1024;
        let mut records = Vec::with_capacity(max.min(USUAL_RECORDS));
        std::future::poll_fn(|cx| self.poll_records(cx, max.max(1), |record| records.push(record))).await?;
        Ok(records)
    }

    #[inline]
    fn poll_records(
        &self,
        cx: &mut Context<'_>,
        max: usize,
        mut out: impl FnMut(Record),
    ) -> Poll<Result<bool>> {
        // An application that always finds records waiting must still let the background tasks run.
        let budget = ready!(coop::poll_proceed(cx));
        let outcome = ready!(self.handle.0.with(|buffer| buffer.poll(max, cx.waker(), &mut out)));
        budget.made_progress();
        Poll::Ready(outcome)
    }

    /// Says that every record handed out so far is [finished](crate#what-counts-as-finished), without asking for more.
    pub fn mark_finished(&mut self) {
        self.handle.0.with(Buffer::finish);
    }

    /// Replaces a group member's subscription. Its partitions follow in the background. A name that no topic can
    /// have ends the stream with an error.
    pub fn resubscribe(&mut self, topics: impl IntoIterator<Item = impl Into<String>>) -> Result<()> {
        let not_member =
            || Error::new(ErrorCode::InvalidRequest, "a consumer with assigned partitions cannot subscribe");
        let subscription = message!(Subscription { topics: topics.into_iter().map(Into::into).collect() });
        self.intent.as_ref().ok_or_else(not_member)?.send_modify(|intent| intent.subscription = subscription);
        Ok(())
    }

    /// A handle for committing, seeking and pausing from another task.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Takes every record handed out as finished, commits if commits are automatic, and leaves the group, which
    /// hands its partitions over at once. An error means that the last commit failed.
    pub async fn close(mut self) -> Result<()> {
        self.mark_finished();
        self.abandon().await
    }

    /// As dropping it, which leaves the records that it handed out last unfinished, but waits until it has left
    /// the group. That matters to a process which is about to exit.
    pub async fn abandon(mut self) -> Result<()> {
        self.handle.0.with(Buffer::abandon);
        self.stop = None;
        let stopped = |_| Error::new(ErrorCode::Closed, "the consumer's runtime has stopped");
        (&mut self.closing).await.map_err(stopped)?
    }
}

/// The tasks that every consumer has. They stop when the set is dropped.
fn start_helpers(shared: &Arc<Shared>) -> JoinSet<()> {
    let mut helpers = JoinSet::new();
    helpers.spawn(Fetcher::run(shared.clone()));
    if shared.settings.auto_commit && shared.settings.group.is_some() {
        helpers.spawn(shared.clone().commit_at_intervals());
    }
    if shared.settings.group.is_some() {
        helpers.spawn(shared.clone().anchor_starts());
    }
    helpers
}

impl Stream for Consumer {
    type Item = Result<Record>;

    #[inline]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let mut next = None;
        let outcome = ready!(self.poll_records(cx, 1, |record| next = Some(record)));
        Poll::Ready(outcome.map(|_| next).transpose())
    }
}

impl Deref for Consumer {
    type Target = Handle;

    fn deref(&self) -> &Handle {
        &self.handle
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.handle.0.with(Buffer::abandon);
    }
}
