//! The task that runs one shard: it loads the state machine, feeds it calls and the time, writes its records,
//! and only then lets its answers out.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::Image;
use anabranch_record::Offset;
use anabranch_server::clock::Clock;
use anabranch_transport::Backoff;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, timeout};

use super::log::{LoadError, ShardLog};
use super::unavailable;
use crate::batches::{Backlog, Replayed};
use crate::model::{Settings, Time};
use crate::store::Record;

/// A shard that nobody asks for loads after this long, so that start-up does not wait on a claim for each.
const LOAD_DELAY: Duration = Duration::from_secs(1);
/// How long a call is held while its shard loads.
const LOAD_TIMEOUT: Duration = Duration::from_secs(2);
const QUEUED_COMMANDS: usize = 1024;
/// No more commands are taken while this much waits for the append in flight.
const MAX_BACKLOG_BYTES: usize = 8 << 20;
const MAX_WAITING_REPLIES: usize = 16_384;

pub(super) type Reply = Box<dyn FnOnce() + Send>;
pub(super) type Call<M> = Box<dyn FnOnce(&mut M, Time) -> Reply + Send>;

/// One load of a state machine, with whatever its callers have open on it. Dropping it fails them all.
pub(super) trait Host: Sized + Send + 'static {
    type Machine;
    type Replay: Replayed + Send;
    /// What it is sent besides plain calls.
    type Request: Send;
    /// What waits for a write besides replies.
    type Held: Default + Send;
    const TOPIC: &str;
    /// What a shard holds, for messages.
    const CONTENTS: &str;

    fn new(replay: Self::Replay, log: &ShardLog, settings: Settings, queue: &Queue<Self>, now: Time) -> Self;
    fn machine(&mut self) -> &mut Self::Machine;
    fn set_image(&mut self, image: Arc<Image>, now: Time);
    fn handle(&mut self, request: Self::Request, now: Time, replies: &mut Vec<Reply>);
    /// By the steady clock.
    fn next_deadline_ms(&self) -> Option<i64>;
    fn tick(&mut self, now: Time, replies: &mut Vec<Reply>);
    /// Does what is best done once for all the calls that one write covers.
    fn prepare_write(&mut self, _: Time) {}
    fn take_records(&mut self) -> Vec<Record>;
    /// Takes what must wait for the records so far.
    fn hold(&mut self, replies: &mut Vec<Reply>) -> Self::Held;
    fn release(&mut self, held: Self::Held);
}

pub(super) enum Command<H: Host> {
    Call(Call<H::Machine>),
    Request(H::Request),
}

impl<H: Host> std::fmt::Debug for Command<H> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Command")
    }
}

pub(super) type Queue<H> = mpsc::Sender<Command<H>>;

/// The way to a shard's task. Each load has a queue of its own, so nothing outlives the state that it was for.
#[derive(Debug)]
pub(super) struct Handle<H: Host> {
    serving: watch::Receiver<Option<Queue<H>>>,
    shared: Arc<Shared>,
}

impl<H: Host> Clone for Handle<H> {
    fn clone(&self) -> Self {
        Self { serving: self.serving.clone(), shared: self.shared.clone() }
    }
}

#[derive(Debug)]
struct Shared {
    name: String,
    wanted: Notify,
    /// Why the last load or write failed, until a load succeeds.
    trouble: Mutex<Option<Error>>,
}

impl<H: Host> Handle<H> {
    /// The queue of the loaded shard.
    pub(super) async fn queue(&self) -> Result<Queue<H>> {
        self.shared.wanted.notify_one();
        let mut serving = self.serving.clone();
        let is_open = |queue: &Option<Queue<H>>| queue.as_ref().is_some_and(|queue| !queue.is_closed());
        let loaded = timeout(LOAD_TIMEOUT, serving.wait_for(is_open)).await;
        let loading = |_| Error::new(ErrorCode::CoordinatorLoading, self.interrupted().message());
        loaded.map_err(loading)?.ok().and_then(|queue| queue.clone()).ok_or_else(|| self.interrupted())
    }

    /// Runs a handler, and returns its answer once all that it did or saw is committed.
    pub(super) async fn call<T: Send + 'static>(
        &self,
        handler: impl FnOnce(&mut H::Machine, Time) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.call_as(Command::Call, handler).await
    }

    /// As [`call`](Self::call), in a command that may have the handler wait.
    pub(super) async fn call_as<T: Send + 'static>(
        &self,
        command: impl FnOnce(Call<H::Machine>) -> Command<H>,
        handler: impl FnOnce(&mut H::Machine, Time) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.ask(|reply| {
            command(Box::new(move |machine, now| {
                let outcome = handler(machine, now);
                Box::new(move || drop(reply.send(outcome)))
            }))
        })
        .await
    }

    /// Sends a command, and waits for what comes back on its channel.
    pub(super) async fn ask<T>(
        &self,
        command: impl FnOnce(oneshot::Sender<Result<T>>) -> Command<H>,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.queue().await?.send(command(reply)).await.map_err(|_| self.interrupted())?;
        answer.await.map_err(|_| self.interrupted())?
    }

    /// The error for a call that the shard did not see through.
    pub(super) fn interrupted(&self) -> Error {
        let name = &self.shared.name;
        match &*self.shared.trouble.lock() {
            Some(trouble) => unavailable(format!("the coordinator cannot use {name}: {trouble}")),
            None => unavailable(format!(
                "the {} in {name} are loading or moving to another coordinator",
                H::CONTENTS
            )),
        }
    }
}

/// A handle, and the task behind it. The task ends when it is fenced, and fails on a log that it cannot read.
pub(super) fn start<H: Host>(
    log: ShardLog,
    settings: Settings,
) -> (Handle<H>, impl Future<Output = Result<()>> + Send + 'static) {
    let (publisher, serving) = watch::channel(None);
    let shared = Arc::new(Shared { name: log.to_string(), wanted: Notify::new(), trouble: Mutex::default() });
    (Handle { serving, shared: shared.clone() }, run(log, settings, publisher, shared))
}

async fn run<H: Host>(
    log: ShardLog,
    settings: Settings,
    serving: watch::Sender<Option<Queue<H>>>,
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
                let clocks = Clocks { wall: log.clock.clone(), origin: Instant::now() };
                let host = H::new(replay, &log, settings, &queue, clocks.now());
                let driver = driver.insert(Driver::new(host, clocks));
                serving.send_replace(Some(queue));
                let error = driver.serve(&log, next, commands, &mut backoff).await;
                tracing::warn!("cannot write to {log}, so its {} must be loaded again: {error}", H::CONTENTS);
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

struct Clocks {
    wall: Arc<Clock>,
    /// When the steady clock showed 0.
    origin: Instant,
}

impl Clocks {
    fn now(&self) -> Time {
        let trusted_ms = self.wall.trusted_now_ms();
        Time {
            wall_ms: trusted_ms.unwrap_or_else(|| self.wall.now_ms()),
            steady_ms: self.origin.elapsed().as_millis() as i64,
            wall_is_doubted: trusted_ms.is_none(),
        }
    }
}

/// One load of a shard. Dropping it fails every call and stream that is waiting on it.
struct Driver<H: Host> {
    host: H,
    clocks: Clocks,
    backlog: Backlog,
    /// These wait for the backlog.
    replies: Vec<Reply>,
    /// These wait for the append in flight.
    held: (H::Held, Vec<Reply>),
}

impl<H: Host> Driver<H> {
    fn new(host: H, clocks: Clocks) -> Self {
        Self { host, clocks, backlog: Backlog::default(), replies: Vec::new(), held: Default::default() }
    }

    /// Runs until a write fails.
    async fn serve(
        &mut self,
        log: &ShardLog,
        mut next: Offset,
        mut commands: mpsc::Receiver<Command<H>>,
        backoff: &mut Backoff,
    ) -> Error {
        let mut images = log.images.clone();
        images.mark_changed();
        let mut writing: Option<Pin<Box<_>>> = None;
        loop {
            self.collect_records();
            if writing.is_none() {
                self.host.prepare_write(self.clocks.now());
                self.collect_records();
                self.held = (self.host.hold(&mut self.replies), std::mem::take(&mut self.replies));
                match std::mem::take(&mut self.backlog) {
                    Backlog { bytes: 0, .. } => self.release(),
                    backlog => writing = Some(Box::pin(log.write(backlog, next))),
                }
            }
            let has_room = self.backlog.bytes < MAX_BACKLOG_BYTES && self.replies.len() < MAX_WAITING_REPLIES;
            // While commands are not being taken, a silent member may be one that we have not listened to.
            let deadline_ms = self.host.next_deadline_ms().filter(|_| has_room);
            let wait_ms = deadline_ms.map(|at_ms| (at_ms - self.clocks.now().steady_ms).max(0) as u64);
            tokio::select! {
                biased;
                Some(written) = async { Some(writing.as_mut()?.await) } => {
                    match written {
                        Ok(end) => { next = end; writing = None; }
                        Err(error) => return error,
                    }
                    backoff.reset();
                    self.release();
                }
                Ok(()) = images.changed() => {
                    let image = images.borrow_and_update().clone();
                    self.host.set_image(image, self.clocks.now());
                }
                Some(command) = commands.recv(), if has_room => {
                    self.handle(command, log);
                    if wait_ms == Some(0) {
                        self.tick_when_busy(&mut commands, log);
                    }
                }
                () = sleep(Duration::from_millis(wait_ms.unwrap_or(0))), if wait_ms.is_some() => {
                    self.host.tick(self.clocks.now(), &mut self.replies);
                }
                else => return unavailable("the coordinator is stopping"),
            }
        }
    }

    /// Keeps a busy queue from starving the timers. The heartbeats that are already in it count first.
    fn tick_when_busy(&mut self, commands: &mut mpsc::Receiver<Command<H>>, log: &ShardLog) {
        for _ in 0..commands.len() {
            self.collect_records();
            if self.backlog.bytes >= MAX_BACKLOG_BYTES {
                return;
            }
            let Ok(command) = commands.try_recv() else { break };
            self.handle(command, log);
        }
        self.collect_records();
        self.host.tick(self.clocks.now(), &mut self.replies);
    }

    fn collect_records(&mut self) {
        let records = self.host.take_records();
        if !records.is_empty() {
            self.backlog.push(&records, self.clocks.wall.now_ms());
        }
    }

    fn handle(&mut self, command: Command<H>, log: &ShardLog) {
        // The command may name a topic from an image that has only just come.
        let now = self.clocks.now();
        let image = log.images.borrow().clone();
        self.host.set_image(image, now);
        self.collect_records();
        match command {
            Command::Call(call) => self.replies.push(call(self.host.machine(), now)),
            Command::Request(request) => self.host.handle(request, now, &mut self.replies),
        }
    }

    fn release(&mut self) {
        let (held, replies) = std::mem::take(&mut self.held);
        self.host.release(held);
        replies.into_iter().for_each(|reply| reply());
    }
}
