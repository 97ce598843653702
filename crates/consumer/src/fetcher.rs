//! The task that gives each partition a position and a cursor at a replica, and mends them when they fail.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use anabranch_client::OffsetSpec;
use anabranch_client::routing::{BrokerAddress, QUICK_CALL_TIMEOUT, RetryLog, Route};
use anabranch_transport::Backoff;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Duration, Instant, sleep_until};

use crate::buffer::{Buffer, Place, Position, SlotId};
use crate::handle::Shared;
use crate::link::{self, Cursors, Ended};
use crate::read_replicas::{ReadReplicas, Target};
use crate::{Error, ErrorCode};

const WAITING_ENDINGS: usize = 256;
/// A failure that comes this long after the last one is a new trouble. It is longer than a silent connection takes to fail,
/// so that one which fails again and again is logged.
pub(crate) const CALM: Duration = Duration::from_secs(30);

pub(crate) struct Fetcher {
    shared: Arc<Shared>,
    routes: HashMap<String, Route>,
    links: HashMap<BrokerAddress, watch::Sender<Cursors>>,
    running: JoinSet<(BrokerAddress, Error)>,
    endings: mpsc::Sender<Ended>,
    read_replicas: ReadReplicas,
    last_cursor: u64,
    /// Nothing that failed is tried again before this.
    retry_at: Option<Instant>,
    failed_at: Instant,
    backoff: Backoff,
    retry_log: RetryLog,
}

impl Fetcher {
    /// Runs until it is dropped.
    pub(crate) async fn run(shared: Arc<Shared>) {
        let (endings, mut ended) = mpsc::channel(WAITING_ENDINGS);
        let mut this = Self {
            shared: shared.clone(),
            routes: HashMap::new(),
            links: HashMap::new(),
            running: JoinSet::new(),
            endings,
            read_replicas: ReadReplicas::default(),
            last_cursor: 0,
            retry_at: None,
            failed_at: Instant::now(),
            backoff: Backoff::default(),
            retry_log: RetryLog::default(),
        };
        loop {
            this.place_cursors();
            if this.retry_at.is_none() {
                this.find_positions().await;
                this.find_routes().await;
                this.place_cursors();
            }
            let pause_end = this.read_replicas.next_deadline();
            tokio::select! {
                () = shared.wake_fetcher.notified() => {}
                () = sleep_until(this.retry_at.unwrap_or_else(Instant::now)), if this.retry_at.is_some() => this.retry_at = None,
                () = sleep_until(pause_end.unwrap_or_else(Instant::now)), if pause_end.is_some() => this.try_followers_again(),
                Some(ending) = ended.recv() => {
                    this.on_ended(ending);
                    while let Ok(ending) = ended.try_recv() {
                        this.on_ended(ending);
                    }
                }
                Some(Ok((broker, error))) = this.running.join_next() => {
                    let cursors = this.links.remove(&broker).map(|link| link.send_replace(Cursors::new()));
                    for (cursor, (slot, _)) in cursors.into_iter().flatten() {
                        this.on_ended(Ended { slot, cursor, outcome: Err(error.clone()) });
                    }
                }
            }
        }
    }

    fn try_later(&mut self, error: &Error) {
        let now = Instant::now();
        if now > std::mem::replace(&mut self.failed_at, now) + CALM {
            self.backoff.reset();
            self.retry_log.clear();
        }
        self.retry_log.report(error);
        if self.retry_at.is_none() {
            self.retry_at = Some(now + self.backoff.next_pause());
        }
    }

    /// Handles an error that concerns these slots of one topic.
    fn on_error(&mut self, slots: impl IntoIterator<Item = SlotId>, error: Error) {
        // A group takes a deleted topic's partitions away by itself.
        let is_member = self.shared.with(|buffer| !buffer.identity.member_id.is_empty());
        if error.is_retriable() || is_member && error.code() == ErrorCode::UnknownTopic {
            self.shared.client.doubt_current();
            return self.try_later(&error);
        }
        self.shared.with(|buffer| slots.into_iter().for_each(|slot| buffer.fail(slot, error.clone())));
    }

    /// What was read ahead stays, and the new cursors go on behind it.
    fn try_followers_again(&mut self) {
        let slots = self.read_replicas.end_pauses(Instant::now());
        self.shared.with(|buffer| {
            for id in slots {
                buffer.slots.entry(id).and_modify(|slot| slot.cursor = None);
            }
        });
    }

    fn on_ended(&mut self, Ended { slot: id, cursor, outcome }: Ended) {
        let shared = self.shared.clone();
        let current = shared.with(|buffer| {
            let slot = buffer.slots.get_mut(&id).filter(|slot| slot.cursor == Some(cursor))?;
            slot.cursor = None;
            Some(slot.partition.clone())
        });
        let Some(partition) = current else { return };
        let error = match outcome {
            Ok((follower, offset)) => return self.read_replicas.redirect(id, follower, offset),
            Err(error) => error,
        };
        if self.read_replicas.fail(id, Instant::now()) {
            self.routes.remove(partition.topic());
            return tracing::debug!("going back to the leader: {error}");
        }
        if error.code() == ErrorCode::OffsetOutOfRange {
            shared.with(|buffer| buffer.reset(id, &shared.settings, error.clone()));
            return tracing::warn!("{error}; going by the reset policy, {:?}", shared.settings.start_from);
        }
        self.routes.remove(partition.topic());
        self.on_error([id], error);
    }

    async fn find_positions(&mut self) {
        let mut questions: BTreeMap<_, Vec<_>> = BTreeMap::new();
        self.shared.with(|buffer| {
            for (id, slot) in buffer.slots.iter().filter(|(_, slot)| !slot.failed) {
                if let Position::Seeking(spec) = slot.position {
                    let question = questions.entry((slot.partition.topic().to_owned(), spec)).or_default();
                    question.push((*id, slot.partition.partition()));
                }
            }
        });
        for ((topic, spec), slots) in questions {
            let (ids, partitions): (Vec<_>, Vec<_>) = slots.into_iter().unzip();
            let answers = match self.list_offsets(&topic, &partitions, spec).await {
                Ok(answers) => answers,
                Err(error) => {
                    self.on_error(ids, error);
                    continue;
                }
            };
            for (id, answer) in ids.into_iter().zip(answers) {
                match answer {
                    Err(error) => self.on_error([id], error),
                    Ok(offset) => self.shared.with(|buffer| {
                        if buffer.slots.get(&id).is_some_and(|slot| slot.position == Position::Seeking(spec))
                        {
                            buffer.restart(id, |slot| slot.position = Position::At(Place::new(offset)));
                        }
                    }),
                }
            }
        }
    }

    async fn list_offsets(
        &self,
        topic: &str,
        partitions: &[i32],
        spec: OffsetSpec,
    ) -> crate::Result<Vec<crate::Result<i64>>> {
        let ask = |spec| self.shared.client.list_offsets_once(topic, partitions, spec, QUICK_CALL_TIMEOUT);
        let end = self.shared.settings.isolation.end();
        let spec = if spec == OffsetSpec::Latest { end } else { spec };
        // A time past every record stands for the end. That is read first, so no record slips between the two.
        let ends = if matches!(spec, OffsetSpec::Timestamp(_)) { ask(end).await? } else { Vec::new() };
        let mut ends = ends.into_iter();
        let answers = ask(spec).await?.into_iter().map(|found| {
            let end = ends.next().transpose()?.and_then(|end| end.offset);
            found?.offset.or(end).ok_or_else(|| Error::new(ErrorCode::Internal, "the broker gave no offset"))
        });
        Ok(answers.collect())
    }

    async fn find_routes(&mut self) {
        let mut unrouted: BTreeMap<String, Vec<SlotId>> = BTreeMap::new();
        self.shared.with(|buffer| {
            let topics: BTreeSet<_> = buffer.slots.values().map(|slot| slot.partition.topic()).collect();
            self.routes.retain(|topic, _| topics.contains(topic.as_str()));
            // A slot that still has no cursor found no use for the route that we had.
            for (id, slot) in buffer.slots.iter().filter(|(_, slot)| slot.wants_cursor_at().is_some()) {
                unrouted.entry(slot.partition.topic().to_owned()).or_default().push(*id);
            }
        });
        for (topic, ids) in unrouted {
            let route = match self.shared.client.route_once(&topic, false).await {
                Ok(route) => route,
                Err(error) => {
                    self.on_error(ids, error);
                    continue;
                }
            };
            for id in ids {
                let slot = self
                    .shared
                    .with(|buffer| buffer.slots.get(&id).map(|slot| (slot.topic_id, slot.stored_partition)));
                let fault = match slot {
                    Some((topic_id, _)) if topic_id != route.id => Some(Error::new(
                        ErrorCode::UnknownTopic,
                        format!("topic {topic:?} was deleted and created again"),
                    )),
                    Some((_, partition)) => route.leader(&topic, partition).err(),
                    None => None,
                };
                fault.into_iter().for_each(|error| self.on_error([id], error));
            }
            self.routes.insert(topic, route);
        }
    }

    /// Opens a cursor for each slot that wants one and has a known leader, and closes those of no more use.
    fn place_cursors(&mut self) {
        let shared = self.shared.clone();
        let mut opened: HashMap<BrokerAddress, Cursors> = HashMap::new();
        let in_use: BTreeSet<u64> = shared.with(|buffer: &mut Buffer| {
            self.read_replicas.retain(|id| buffer.slots.contains_key(id));
            for (id, slot) in &mut buffer.slots {
                let topic = slot.partition.topic();
                let partition = slot.stored_partition;
                let Some(offset) = slot.wants_cursor_at() else { continue };
                let Some(route) = self.routes.get(topic).filter(|route| route.id == slot.topic_id) else {
                    continue;
                };
                let Ok(leader) = route.leader(topic, partition) else { continue };
                let target = self.read_replicas.open(*id, offset);
                let broker = match target {
                    Target::Leader | Target::LeaderOnly => Some(&leader.broker),
                    Target::Follower(id) => route.brokers.iter().find(|broker| broker.id == id),
                };
                let Some(broker) = broker else {
                    // The route is older than the follower's session.
                    self.read_replicas.fail(*id, Instant::now());
                    self.routes.remove(topic);
                    shared.wake_fetcher.notify_one();
                    continue;
                };
                self.last_cursor += 1;
                let cursor =
                    link::cursor(self.last_cursor, slot, offset, leader.epoch, target, &shared.settings);
                opened.entry(broker.clone()).or_default().insert(self.last_cursor, (*id, cursor));
                slot.cursor = Some(self.last_cursor);
            }
            buffer.slots.values().filter_map(|slot| slot.cursor).collect()
        });
        for broker in
            opened.keys().filter(|broker| !self.links.contains_key(broker)).cloned().collect::<Vec<_>>()
        {
            let (link, wanted) = watch::channel(Cursors::new());
            let running = link::run(shared.clone(), broker.clone(), wanted, self.endings.clone());
            self.links.insert(broker.clone(), link);
            self.running.spawn(async move { (broker, running.await) });
        }
        for (broker, link) in &self.links {
            link.send_if_modified(|cursors| {
                let before = cursors.len();
                cursors.retain(|id, _| in_use.contains(id));
                let closed = cursors.len() < before;
                opened.remove(broker).map(|new| cursors.extend(new)).is_some() || closed
            });
        }
    }
}
