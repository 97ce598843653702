//! The task that runs one shard: it loads the state machine, feeds it calls and the time, writes its records,
//! and only then lets its answers out.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::transport::Backoff;
use anabranch_api::v1::join_group_request::Request;
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_record::Offset;
use anabranch_service::now_ms;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, timeout};

use super::log::{LoadError, ShardLog};
use super::stream::Outlet;
use super::unavailable;
use crate::batches::Backlog;
use crate::model::{Settings, StreamId, Ticket, Time};
use crate::shard::{Answer, Joiner, Notice, Shard};

/// A shard that nobody asks for loads after this long, so that start-up does not wait on a claim for each.
const LOAD_DELAY: Duration = Duration::from_secs(1);
/// How long a call is held while its shard loads.
const LOAD_PATIENCE: Duration = Duration::from_secs(2);
const QUEUED_COMMANDS: usize = 1024;
/// No more commands are taken while this much waits for the append in flight.
const MAX_BACKLOG_BYTES: usize = 8 << 20;
const MAX_WAITING_REPLIES: usize = 16_384;

type Reply = Box<dyn FnOnce() + Send>;
type Call = Box<dyn FnOnce(&mut Shard, Time) -> Reply + Send>;
type Wait = Box<dyn FnOnce(&mut Shard, Ticket, Time) -> Result<()> + Send>;

pub(super) enum Command {
    Call(Call),
    Wait(Wait, oneshot::Sender<Result<Answer>>),
    Join(StreamId, Box<Joiner>, Outlet, oneshot::Sender<Result<()>>),
    Hear(StreamId, Request),
    Disconnect(StreamId),
}

/// The way to a shard's task. Each load has a queue of its own, so nothing outlives the state that it was for.
#[derive(Clone, Debug)]
pub(super) struct ShardHandle {
    serving: watch::Receiver<Option<mpsc::Sender<Command>>>,
    shared: Arc<Shared>,
}

#[derive(Debug)]
struct Shared {
    name: String,
    wanted: Notify,
    /// Why the last load or write failed, until a load succeeds.
    trouble: Mutex<Option<Error>>,
}

impl ShardHandle {
    /// The queue of the loaded shard.
    pub(super) async fn queue(&self) -> Result<mpsc::Sender<Command>> {
        self.shared.wanted.notify_one();
        let mut serving = self.serving.clone();
        let is_open =
            |queue: &Option<mpsc::Sender<Command>>| queue.as_ref().is_some_and(|queue| !queue.is_closed());
        let loaded = timeout(LOAD_PATIENCE, serving.wait_for(is_open)).await;
        let loading = |_| Error::new(ErrorCode::CoordinatorLoading, self.interrupted().message());
        loaded.map_err(loading)?.ok().and_then(|queue| queue.clone()).ok_or_else(|| self.interrupted())
    }

    /// Runs a handler, and returns its answer once all that it did or saw is committed.
    pub(super) async fn call<T: Send + 'static>(
        &self,
        handler: impl FnOnce(&mut Shard, Time) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let call: Call = Box::new(move |shard, now| {
            let outcome = handler(shard, now);
            Box::new(move || drop(reply.send(outcome)))
        });
        self.queue().await?.send(Command::Call(call)).await.map_err(|_| self.interrupted())?;
        answer.await.map_err(|_| self.interrupted())?
    }

    /// Runs a handler whose answer the shard may give much later. It has no deadline of its own.
    pub(super) async fn wait(
        &self,
        handler: impl FnOnce(&mut Shard, Ticket, Time) -> Result<()> + Send + 'static,
    ) -> Result<Answer> {
        let (reply, answer) = oneshot::channel();
        self.queue()
            .await?
            .send(Command::Wait(Box::new(handler), reply))
            .await
            .map_err(|_| self.interrupted())?;
        answer.await.map_err(|_| self.interrupted())?
    }

    /// The error for a call that the shard did not see through.
    pub(super) fn interrupted(&self) -> Error {
        let name = &self.shared.name;
        match &*self.shared.trouble.lock() {
            Some(trouble) => unavailable(format!("the coordinator cannot use {name}: {trouble}")),
            None => unavailable(format!("the groups in {name} are loading or moving to another coordinator")),
        }
    }
}

/// A handle, and the task behind it. The task ends when it is fenced, and fails on a log that it cannot read.
pub(super) fn start(
    log: ShardLog,
    settings: Settings,
) -> (ShardHandle, impl Future<Output = Result<()>> + Send + 'static) {
    let (publisher, serving) = watch::channel(None);
    let shared = Arc::new(Shared { name: log.to_string(), wanted: Notify::new(), trouble: Mutex::default() });
    (ShardHandle { serving, shared: shared.clone() }, run(log, settings, publisher, shared))
}

async fn run(
    log: ShardLog,
    settings: Settings,
    serving: watch::Sender<Option<mpsc::Sender<Command>>>,
    shared: Arc<Shared>,
) -> Result<()> {
    let _ = timeout(LOAD_DELAY, shared.wanted.notified()).await;
    let mut backoff = Backoff::default();
    loop {
        // It is dropped after the trouble is noted, so that the calls which that fails can name the cause.
        let mut driver = None;
        let error = match log.load().await {
            Err(LoadError::Unreadable(error)) => return Err(error.context(format!("cannot load {log}"))),
            Err(LoadError::Broker(error)) => error,
            Ok((replay, next)) => {
                tracing::debug!("loaded {log} up to offset {next}");
                *shared.trouble.lock() = None;
                let (queue, commands) = mpsc::channel(QUEUED_COMMANDS);
                let (origin, image) = (Instant::now(), log.images.borrow().clone());
                let driver =
                    driver.insert(Driver::new(replay.finish(image, settings, time_since(origin)), origin));
                serving.send_replace(Some(queue));
                let error = driver.serve(&log, next, commands, &mut backoff).await;
                tracing::warn!("cannot write to {log}, so its groups must be loaded again: {error}");
                error
            }
        };
        let is_news =
            shared.trouble.lock().replace(error.clone()).is_none_or(|old| old.code() != error.code());
        if error.code() == ErrorCode::WriterFenced {
            tracing::info!("another coordinator has taken over {log}");
            return Ok(());
        }
        if is_news && driver.is_none() {
            // A leader that is still starting is no cause for alarm.
            match error.code() {
                ErrorCode::NotLeader | ErrorCode::LeaderNotAvailable => {
                    tracing::debug!("cannot load {log} yet: {error}")
                }
                _ => tracing::warn!("cannot load {log} yet: {error}"),
            }
        }
        drop(driver);
        backoff.wait().await;
    }
}

fn time_since(origin: Instant) -> Time {
    Time { wall_ms: now_ms(), steady_ms: origin.elapsed().as_millis() as i64 }
}

/// One load of a shard. Dropping it fails every call and stream that is waiting on it.
struct Driver {
    shard: Shard,
    origin: Instant,
    backlog: Backlog,
    /// These wait for the backlog.
    replies: Vec<Reply>,
    /// These wait for the append in flight.
    held: (Vec<Reply>, Vec<(StreamId, Notice)>),
    outlets: HashMap<StreamId, Outlet>,
    /// The calls that the shard has yet to answer: at most a join and a sync for each classic member.
    waiting: HashMap<Ticket, oneshot::Sender<Result<Answer>>>,
    next_ticket: u64,
}

impl Driver {
    fn new(shard: Shard, origin: Instant) -> Self {
        let (backlog, replies, held, outlets, waiting) = Default::default();
        Self { shard, origin, backlog, replies, held, outlets, waiting, next_ticket: 0 }
    }

    /// Runs until a write fails.
    async fn serve(
        &mut self,
        log: &ShardLog,
        mut next: Offset,
        mut commands: mpsc::Receiver<Command>,
        backoff: &mut Backoff,
    ) -> Error {
        let mut images = log.images.clone();
        images.mark_changed();
        let mut writing: Option<Pin<Box<_>>> = None;
        loop {
            self.collect_records();
            for (ticket, answer) in self.shard.take_answers() {
                self.answer(ticket, answer);
            }
            if writing.is_none() {
                self.held = (std::mem::take(&mut self.replies), self.shard.take_notices());
                match std::mem::take(&mut self.backlog) {
                    Backlog { bytes: 0, .. } => self.release(),
                    backlog => writing = Some(Box::pin(log.write(backlog, next))),
                }
            }
            let has_room = self.backlog.bytes < MAX_BACKLOG_BYTES && self.replies.len() < MAX_WAITING_REPLIES;
            // While commands are not being taken, a silent member may be one that we have not listened to.
            let deadline_ms = self.shard.next_deadline_ms().filter(|_| has_room);
            let wait_ms = deadline_ms.map(|at_ms| (at_ms - time_since(self.origin).steady_ms).max(0) as u64);
            tokio::select! {
                biased;
                Some(written) = async { Some(writing.as_mut()?.await) } => {
                    match written {
                        Ok(end) => (next, writing) = (end, None),
                        Err(error) => return error,
                    }
                    backoff.reset();
                    self.release();
                }
                Ok(()) = images.changed() => {
                    let image = images.borrow_and_update().clone();
                    self.shard.set_image(image, time_since(self.origin));
                }
                Some(command) = commands.recv(), if has_room => {
                    self.handle(command, log);
                    if wait_ms == Some(0) {
                        self.tick_when_busy(&mut commands, log);
                    }
                }
                () = sleep(Duration::from_millis(wait_ms.unwrap_or(0))), if wait_ms.is_some() => {
                    self.shard.tick(time_since(self.origin));
                }
                else => return unavailable("the coordinator is stopping"),
            }
        }
    }

    /// Keeps a busy queue from starving the timers. The heartbeats that are already in it count first.
    fn tick_when_busy(&mut self, commands: &mut mpsc::Receiver<Command>, log: &ShardLog) {
        for _ in 0..commands.len() {
            self.collect_records();
            if self.backlog.bytes >= MAX_BACKLOG_BYTES {
                return;
            }
            let Ok(command) = commands.try_recv() else { break };
            self.handle(command, log);
        }
        self.collect_records();
        self.shard.tick(time_since(self.origin));
    }

    fn collect_records(&mut self) {
        let records = self.shard.take_records();
        if !records.is_empty() {
            self.backlog.push(&records, now_ms());
        }
    }

    fn answer(&mut self, ticket: Ticket, answer: Result<Answer>) {
        if let Some(reply) = self.waiting.remove(&ticket) {
            self.replies.push(Box::new(move || drop(reply.send(answer))));
        }
    }

    fn handle(&mut self, command: Command, log: &ShardLog) {
        // The command may name a topic from an image that has only just come.
        let (now, image) = (time_since(self.origin), log.images.borrow().clone());
        self.shard.set_image(image, now);
        self.collect_records();
        match command {
            Command::Call(call) => self.replies.push(call(&mut self.shard, now)),
            Command::Wait(handler, reply) => {
                let ticket = Ticket(self.next_ticket);
                self.next_ticket += 1;
                self.waiting.insert(ticket, reply);
                if let Err(error) = handler(&mut self.shard, ticket, now) {
                    self.answer(ticket, Err(error));
                }
            }
            Command::Join(stream, joiner, outlet, reply) => {
                let outcome = self.shard.join(stream, *joiner, now);
                if outcome.is_ok() {
                    self.outlets.insert(stream, outlet);
                }
                self.replies.push(Box::new(move || drop(reply.send(outcome))));
            }
            Command::Hear(stream, request) => {
                let is_heartbeat = matches!(request, Request::Heartbeat(_));
                // The answer tells of nothing stored, so a slow disk need not make the member doubt us.
                if self.shard.hear(stream, request, now)
                    && is_heartbeat
                    && let Some(outlet) = self.outlets.get(&stream)
                {
                    outlet.answer_heartbeat();
                }
            }
            Command::Disconnect(stream) => self.shard.disconnect(stream, now),
        }
    }

    fn release(&mut self) {
        let (replies, notices) = std::mem::take(&mut self.held);
        for (stream, notice) in notices {
            let is_last = matches!(notice, Notice::End(_));
            if let Some(outlet) = self.outlets.get(&stream) {
                outlet.tell(notice);
            }
            if is_last {
                self.outlets.remove(&stream);
            }
        }
        replies.into_iter().for_each(|reply| reply());
    }
}
