//! The shell around the scheduler: it spawns and cancels the attempts, and keeps the time.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::task::{AbortHandle, Id, JoinError, JoinSet, coop};
use tokio::time::{Instant, sleep_until};

use super::Run;
use super::attempt::Attempts;
use super::scheduler::{Actions, Job, Limits, Outcome, RecordId, Scheduler};
use crate::buffer::Buffer;
use crate::{Error, ErrorCode, Result};

pub(super) async fn run(Run { consumer, handler, limits, policy, stop }: Run) -> Result<()> {
    let attempts = Arc::new(Attempts { shared: consumer.handle().0, handler, policy });
    let outcome = async {
        attempts.prepare().await?;
        schedule(&attempts, limits, stop).await
    };
    let outcome = outcome.await;
    let closed = consumer.abandon().await;
    outcome.and(closed.map_err(|error| error.context("the last commit failed")))
}

async fn schedule(attempts: &Arc<Attempts>, limits: Limits, stop: BoxFuture<'static, ()>) -> Result<()> {
    let shared = &attempts.shared;
    shared.with(Buffer::hand_to_scheduler);
    let mut scheduler = Scheduler::new(limits, shared.settings.progress_timeout, Instant::now().into_std());
    let mut tasks = Tasks::default();
    let mut actions = Actions::default();
    let mut stop = stop.fuse();
    let mut timer = std::pin::pin!(sleep_until(Instant::now()));
    loop {
        tokio::select! {
            biased;
            () = &mut stop => scheduler.stop(),
            Some(joined) = tasks.running.join_next_with_id() => tasks.collect(joined),
            () = poll_fn(|cx| shared.with(|buffer| buffer.poll_news(cx.waker()))) => {}
            () = &mut timer => {}
        }
        while let Some(joined) = tasks.running.try_join_next_with_id() {
            tasks.collect(joined);
        }
        let now = Instant::now().into_std();
        shared.with(|buffer| scheduler.step(buffer, now, tasks.ended.drain(..), &mut actions));
        if let Some(outcome) = actions.end.take() {
            return outcome;
        }
        tasks.carry_out(&mut actions, attempts);
        let wake_at = scheduler.wake_at().into();
        if timer.deadline() != wake_at {
            timer.as_mut().reset(wake_at);
        }
        coop::consume_budget().await;
    }
}

/// The attempts under way. Dropping it cancels them.
#[derive(Default)]
struct Tasks {
    running: JoinSet<Outcome>,
    records: HashMap<Id, (RecordId, AbortHandle)>,
    /// Those that the scheduler has not heard of yet.
    ended: Vec<(RecordId, Outcome)>,
}

impl Tasks {
    fn carry_out(&mut self, actions: &mut Actions, attempts: &Arc<Attempts>) {
        if !actions.cancel.is_empty() {
            let cancelled =
                self.records.values().filter(|(record_id, _)| actions.cancel.contains(&record_id.slot));
            cancelled.for_each(|(_, task)| task.abort());
            actions.cancel.clear();
        }
        for Job { record_id, record, attempt } in actions.start.drain(..) {
            let task = self.running.spawn(attempts.clone().make(record, attempt));
            self.records.insert(task.id(), (record_id, task));
        }
    }

    fn collect(&mut self, joined: Result<(Id, Outcome), JoinError>) {
        // The scheduler ignores those that it cancelled. Any other ended in a way that says nothing of its record.
        let (id, outcome) = joined.unwrap_or_else(|error| {
            (error.id(), Outcome::Fatal(Error::new(ErrorCode::Internal, format!("a handler's {error}"))))
        });
        let (record_id, _) = self.records.remove(&id).expect("every task has a record");
        self.ended.push((record_id, outcome));
    }
}
