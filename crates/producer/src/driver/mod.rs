//! The producer's background task: it moves closed batches into their partitions' pipelines, sends them to
//! their leaders, and keeps routes and streams up to date.

mod answers;
mod lookups;
mod overdue;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::message;
use anabranch_api::v1::ProducedBatch;
use anabranch_client::routing::{BrokerAddress, RetryLog, Route};
use anabranch_record::{ProducerEpoch, ProducerId};
use anabranch_transport::Backoff;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::{BoxStream, FuturesUnordered};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};
use tokio_stream::StreamMap;

use self::lookups::Lookup;
use crate::accumulator::Key;
use crate::delivery::Outcome;
use crate::link::{self, Event, Link};
use crate::pipeline::{Completions, Pipeline};
use crate::producer::Shared;

/// A topic in use is looked up again this often, to learn of new partitions.
const ROUTE_LIFETIME: Duration = Duration::from_secs(5);

pub(crate) enum Command {
    /// Asks for the outcomes of all batches taken so far.
    Flush(oneshot::Sender<Vec<Arc<Outcome>>>),
    /// A transaction has ended, and the next has this identity.
    Restart(ProducerId, ProducerEpoch, oneshot::Sender<()>),
}

struct Topic {
    name: Arc<str>,
    id: Bytes,
    route: Arc<Route>,
    routed_at: Instant,
    looking_up: bool,
    backoff: Backoff,
    /// For each partition, its place in `Driver::partitions` once it has been used.
    slots: Vec<Option<usize>>,
}

struct Partition {
    key: Key,
    pipeline: Pipeline,
    /// It is in `Driver::sendable`.
    listed: bool,
    /// The producer id that it last took.
    producer_id: Option<ProducerId>,
}

pub(crate) struct Driver {
    shared: Arc<Shared>,
    topics: Vec<Topic>,
    partitions: Vec<Partition>,
    /// Partitions with batches to send, in the order of their turns.
    sendable: VecDeque<usize>,
    /// The open batches that have lingered, by when they were opened. An entry may outlive its batch.
    overdue: Vec<(Instant, Key)>,
    links: HashMap<BrokerAddress, Link>,
    events: StreamMap<BrokerAddress, BoxStream<'static, Event>>,
    lookups: FuturesUnordered<BoxFuture<'static, Lookup>>,
    identity: Option<(ProducerId, ProducerEpoch)>,
    identifying: bool,
    identity_backoff: Backoff,
    /// The memory that the pipelines hold.
    held_bytes: usize,
    completions: Completions,
    next_check: Instant,
    retry_log: RetryLog,
}

impl Driver {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            topics: Vec::new(),
            partitions: Vec::new(),
            sendable: VecDeque::new(),
            overdue: Vec::new(),
            links: HashMap::new(),
            events: StreamMap::new(),
            lookups: FuturesUnordered::new(),
            identity: None,
            identifying: false,
            identity_backoff: Backoff::default(),
            held_bytes: 0,
            completions: Completions::default(),
            next_check: Instant::now(),
            retry_log: RetryLog::default(),
        }
    }

    /// Runs until every handle is gone and every batch is completed.
    pub(crate) async fn run(mut self, mut orders: mpsc::Receiver<Command>) {
        let shared = self.shared.clone();
        let mut timer = std::pin::pin!(sleep(Duration::ZERO));
        let mut abandoned = false;
        loop {
            let now = Instant::now();
            self.check_timeouts(now);
            let lingered_at = self.collect(now, abandoned);
            let retry_at = self.send(now);
            if abandoned && self.held_bytes == 0 {
                return;
            }
            let check_at = (self.held_bytes > 0).then_some(self.next_check);
            let wake_at = [lingered_at, retry_at, check_at].into_iter().flatten().min();
            // Moving a timer earlier costs a system call, and waking early costs less.
            if let Some(at) = wake_at.filter(|at| timer.is_elapsed() || *at < timer.deadline()) {
                timer.as_mut().reset(at);
            }
            tokio::select! {
                () = shared.wake_driver.notified() => {}
                () = &mut timer, if wake_at.is_some() => {}
                Some((broker, event)) = self.events.next() => self.on_event(&broker, event),
                Some(lookup) = self.lookups.next() => self.on_lookup(lookup),
                order = orders.recv(), if !abandoned => match order {
                    Some(order) => self.obey(order),
                    None => abandoned = true,
                },
            }
        }
    }

    fn obey(&mut self, order: Command) {
        let now = Instant::now();
        self.collect(now, true);
        match order {
            Command::Flush(reply) => {
                drop(reply.send(self.partitions.iter().flat_map(|p| p.pipeline.outcomes()).collect()))
            }
            Command::Restart(id, epoch, done) => {
                for partition in &mut self.partitions {
                    partition.pipeline.restart(id, epoch, &mut self.completions);
                }
                self.identity = Some((id, epoch));
                self.completions.failure = None;
                *self.shared.failure.lock() = None;
                let _ = done.send(());
            }
        }
    }

    /// Gives back freed memory, and takes the batches that are ready, or `everything`. Returns when the next
    /// open batch will have lingered.
    fn collect(&mut self, now: Instant, everything: bool) -> Option<Instant> {
        let shared = self.shared.clone();
        let linger = shared.settings.linger;
        let freed = std::mem::take(&mut self.completions.bytes);
        self.publish_failure();
        self.held_bytes -= freed;

        let mut accumulator = shared.accumulator.lock();
        accumulator.release(freed, &mut self.completions.buffer_pool);
        let starved = accumulator.starved > 0;
        // Sending half-filled batches helps only if they are what holds the memory.
        let hurry = everything || starved && accumulator.open_bytes(self.held_bytes) > self.held_bytes;
        let opened_by = if hurry { Instant::now() } else { now.checked_sub(linger).unwrap_or(now) };
        self.overdue.extend(std::iter::from_fn(|| accumulator.pop_lingered(opened_by)));
        self.close_overdue(&mut accumulator, now, everything);
        let routes = std::mem::take(&mut accumulator.new_routes);
        let batches = accumulator.take_closed(self.held_bytes);
        let lingered_at = accumulator.oldest_lingering().map(|opened_at| opened_at + linger);
        accumulator.news = false;
        drop(accumulator);

        if freed > 0 && starved {
            shared.memory_freed.notify_one();
        }
        routes.into_iter().for_each(|(index, name, route)| self.set_route(index, name, route, now));
        for batch in batches {
            let slot = self.slot(batch.key);
            if now > self.topics[batch.key.topic].routed_at + ROUTE_LIFETIME {
                self.refresh(batch.key.topic);
            }
            self.held_bytes += batch.charged_bytes;
            self.partitions[slot].pipeline.push(batch);
            self.partitions[slot].pipeline.seal_last(&shared.settings);
            self.list(slot);
        }
        lingered_at
    }

    fn publish_failure(&mut self) {
        if let Some(failure) = self.completions.failure.take() {
            self.shared.failure.lock().get_or_insert(failure);
        }
    }

    fn slot(&mut self, key: Key) -> usize {
        *self.topics[key.topic].slots[key.partition].get_or_insert_with(|| {
            self.partitions.push(Partition {
                key,
                pipeline: Pipeline::default(),
                listed: false,
                producer_id: None,
            });
            self.partitions.len() - 1
        })
    }

    fn list(&mut self, slot: usize) {
        let partition = &mut self.partitions[slot];
        if !partition.listed && partition.pipeline.has_unsent() {
            partition.listed = true;
            self.sendable.push_back(slot);
        }
    }

    /// Gives each sendable partition a turn. Returns when the next retry is due.
    fn send(&mut self, now: Instant) -> Option<Instant> {
        let mut retry_at: Option<Instant> = None;
        let mut served = Vec::new();
        for _ in 0..self.sendable.len() {
            let slot = self.sendable.pop_front()?;
            let due = self.partitions[slot].pipeline.retry_at.filter(|at| *at > now);
            retry_at = retry_at.into_iter().chain(due).min();
            let sent = due.is_none() && self.send_partition(slot, now);
            match (self.partitions[slot].pipeline.has_unsent(), sent) {
                (false, _) => self.partitions[slot].listed = false,
                (true, false) => self.sendable.push_back(slot),
                (true, true) => served.push(slot),
            }
        }
        self.sendable.extend(served);
        self.links.values_mut().for_each(|link| link.send(&self.shared.settings));
        if self.completions.bytes > 0 { Some(now) } else { retry_at }
    }

    /// Sends as many of a partition's batches as its leader has room for, and says whether there were any.
    fn send_partition(&mut self, slot: usize, now: Instant) -> bool {
        let identified = self.identify(slot);
        let settings = &self.shared.settings;
        let Partition { key, pipeline, .. } = &mut self.partitions[slot];
        let key = *key;
        let topic = &self.topics[key.topic];
        let broker = match topic.route.leader(&topic.name, key.partition as i32) {
            Ok(leader) => &leader.broker,
            Err(error) if error.is_retriable() => {
                self.retry_log.report(&error);
                pipeline.note(&error);
                self.look_up(key.topic);
                return false;
            }
            Err(error) => {
                pipeline.fail_all(&error, now, &mut self.completions);
                return false;
            }
        };
        let Some(link) = self.links.get_mut(broker) else {
            self.events.insert(broker.clone(), link::open(self.shared.client.clone(), broker.clone()));
            self.links.insert(broker.clone(), Link::default());
            return false;
        };
        let before = pipeline.in_flight();
        while identified && pipeline.has_unsent() && link.has_room() {
            let (attempt, batch) = pipeline.send_next(settings, now);
            let id = (slot as u64) << 32 | u64::from(attempt);
            let topic_id = topic.id.clone();
            let partition = key.partition as i32;
            let round = pipeline.round;
            link.push(message!(ProducedBatch { id, topic_id, partition, round, batch }), settings);
        }
        pipeline.in_flight() > before
    }
}

fn broker_of(route: &Route, key: Key) -> Option<&BrokerAddress> {
    Some(&route.leaders.get(key.partition)?.as_ref()?.broker)
}
