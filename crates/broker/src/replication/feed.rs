//! A leader's end of the stream from one follower: it checks where each log meets its own, and sends on from there.

#![expect(
    clippy::disallowed_methods,
    reason = "a follower copies the log as it is, beyond the high watermark"
)]

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use anabranch_api::internal::shipment::Order;
use anabranch_api::internal::{
    BrokerSession, EpochEnd, EpochStart, FollowerReport, FollowerSubscription, ReplicateRequest,
    ReplicateResponse, Shipment,
};
use anabranch_api::{NodeId, Result};
use anabranch_cluster::PartitionId;
use anabranch_log::{Log, ReadError};
use anabranch_record::{LeaderEpoch, Offset};
use bytes::Bytes;

use crate::Replicas;
use crate::inbox::{Inbox, Wakers};
use crate::leader::{Link, Progress};
use crate::partition::{Leader, Partition};
use crate::watchers::next_watcher_id;

/// How much one response holds for followers that are in sync, and how much more for those that are catching up.
const RESPONSE_BYTES: usize = 1 << 20;
const MAX_SHIPMENTS: usize = 4096;
const QUICK_SHIPMENTS: usize = 64;
/// A larger producer snapshot would not fit in a message. It takes some 40,000 busy producers on one partition.
const MAX_PRODUCER_SNAPSHOT_BYTES: usize = 24 << 20;

#[derive(Debug)]
struct Cursor {
    partition: Arc<Partition>,
    epoch: LeaderEpoch,
    /// The end of the follower's log, once it has all that was sent.
    next: Offset,
    /// What lies before this was there when the follower subscribed, and is throttled during a move.
    history_end: Offset,
    /// The log's producer snapshot, and the offset at which it is to be sent.
    producer_snapshot: Option<(Offset, Bytes)>,
    /// The high watermark, the replicated offset, and the starts of the log and of its history, when last sent.
    last_sent: Option<[Offset; 4]>,
    /// It is in one of the feed's lists, and so not watching its partition.
    listed: bool,
}

/// What a cursor read.
struct Step {
    /// The log's start.
    start: Offset,
    batches: Bytes,
    /// Where the follower's log ends with them.
    next: Offset,
    /// There is nothing more before this offset.
    searched: Offset,
}

#[derive(Debug)]
pub struct Feed {
    replicas: Arc<Replicas>,
    follower: NodeId,
    follower_epoch: u64,
    id: u64,
    /// By subscription.
    cursors: BTreeMap<u64, Cursor>,
    subscriptions: BTreeMap<PartitionId, u64>,
    /// Subscriptions that cannot be answered yet.
    parked: BTreeMap<PartitionId, FollowerSubscription>,
    orders: VecDeque<Shipment>,
    /// The cursors that may have something to send: of followers that are in sync, and of the others.
    ready: [VecDeque<u64>; 2],
    /// Those that wait for the next tick.
    paused: Vec<u64>,
    woken: Arc<Inbox<u64>>,
}

impl Feed {
    pub fn new(replicas: Arc<Replicas>, follower: BrokerSession) -> Self {
        Self {
            replicas,
            follower: NodeId(follower.id),
            follower_epoch: follower.epoch,
            id: next_watcher_id(),
            cursors: BTreeMap::new(),
            subscriptions: BTreeMap::new(),
            parked: BTreeMap::new(),
            orders: VecDeque::new(),
            ready: Default::default(),
            paused: Vec::new(),
            woken: Arc::default(),
        }
    }

    fn link(&self, subscription: u64) -> Link {
        Link { broker_epoch: self.follower_epoch, subscription }
    }

    /// Takes in a request. With subscriptions in it, this may wait for an append in progress.
    pub fn receive(&mut self, request: ReplicateRequest) -> Result<()> {
        let may_join = self.replicas.image().is_current(self.follower, self.follower_epoch);
        let mut wakers = Wakers::default();
        for report in request.reports {
            let FollowerReport {
                subscription,
                received_offset,
                synced_offset,
                log_start_offset,
                has_consumers,
            } = report;
            let Some(Cursor { partition, epoch, .. }) = self.cursors.get(&subscription) else { continue };
            let progress = Progress {
                start: Offset(log_start_offset),
                written: Offset(received_offset),
                synced: Offset(synced_offset),
            };
            if has_consumers {
                partition.note_consumers_on_followers(&mut wakers);
            }
            partition.with_leader(&mut wakers, |leader| {
                if leader.epoch() == *epoch {
                    leader.report(self.follower, self.link(subscription), progress, may_join);
                }
            });
            self.replicas.ask_for_review(partition, &mut wakers);
        }
        for subscription in request.subscriptions {
            let id = subscription.partition.clone().try_into()?;
            let replaced = self.subscriptions.remove(&id);
            replaced.into_iter().for_each(|old| self.close(old));
            self.parked.remove(&id);
            self.subscribe(id, subscription);
        }
        Ok(())
    }

    /// Call it at each tick, and whenever this broker has applied new metadata.
    pub fn retry(&mut self) {
        std::mem::take(&mut self.parked)
            .into_iter()
            .for_each(|(id, subscription)| self.subscribe(id, subscription));
        self.ready[1].extend(self.paused.drain(..));
    }

    fn subscribe(&mut self, id: PartitionId, subscription: FollowerSubscription) {
        let epoch = LeaderEpoch(subscription.leader_epoch);
        let link = self.link(subscription.id);
        let partition = self.replicas.get(id).filter(|partition| partition.log.offline_reason().is_none());
        let is_served = |leader: &Leader| {
            leader.epoch() == epoch && leader.leader_and_isr().partition.replicas.contains(&self.follower)
        };
        let Some(partition) = partition.filter(|partition| partition.as_leader(is_served) == Some(true))
        else {
            let image = self.replicas.image();
            let known = image.topics.get(&id.topic).and_then(|topic| topic.partition(id.index).ok());
            if known.is_none_or(|known| known.leader_epoch <= epoch.0)
                && !image.deleted_topics.contains_key(&id.topic)
            {
                self.parked.insert(id, subscription);
            }
            return;
        };
        // A follower that has lost its log can subscribe before this broker hears that it left the in-sync set.
        let is_known = self.replicas.image().is_current(self.follower, self.follower_epoch);
        let lacks_nothing = |leader: &Leader| {
            is_known
                && leader.may_be_in_sync(self.follower)
                && Offset(subscription.end_offset) >= leader.high_watermark()
        };
        let log = &partition.log;
        let in_sync = partition.as_leader(lacks_nothing);
        let order = if subscription.damaged { Some(Order::Rebuild(true)) } else { check(log, &subscription) };
        let producer_snapshot = (order.is_none() && in_sync == Some(false)).then(|| log.producer_snapshot());
        let producer_snapshot = producer_snapshot
            .filter(|(_, producer_snapshot)| producer_snapshot.len() <= MAX_PRODUCER_SNAPSHOT_BYTES)
            .map(|(at, producer_snapshot)| (at, producer_snapshot.into()));
        let joins_from = producer_snapshot.as_ref().map_or(Offset::ZERO, |(at, _)| *at);
        // Once the old link is gone the follower cannot come to be counted on, until it reports on a new one.
        let relink = |leader: &mut Leader| {
            (leader.epoch() == epoch && leader.link(self.follower, link, joins_from))
                .then(|| leader.counts_on(self.follower))
        };
        match (partition.with_leader(&mut Wakers::default(), relink).flatten(), order) {
            (None, _) => {}
            (Some(true), Some(Order::Rebuild(_))) => drop(self.parked.insert(id, subscription)),
            (Some(_), Some(order)) => {
                self.orders.push_back(Shipment {
                    subscription: subscription.id,
                    log_start_offset: log.log_start_offset().0,
                    order: Some(order),
                    ..Shipment::default()
                });
            }
            (Some(_), None) => {
                let next = Offset(subscription.end_offset);
                let history_end = log.log_end_offset();
                let cursor = Cursor {
                    partition,
                    epoch,
                    next,
                    history_end,
                    producer_snapshot,
                    last_sent: None,
                    listed: true,
                };
                self.cursors.insert(subscription.id, cursor);
                self.subscriptions.insert(id, subscription.id);
                self.ready[0].push_back(subscription.id);
            }
        }
    }

    fn close(&mut self, subscription: u64) {
        if let Some(cursor) = self.cursors.remove(&subscription) {
            cursor.partition.unwatch((self.id, subscription));
            self.subscriptions.remove(&cursor.partition.id);
        }
    }

    /// Ready when [`ship`](Self::ship) may have something.
    pub fn poll_ready(&mut self, cx: &Context<'_>) -> Poll<()> {
        while let Poll::Ready(woken) = self.woken.poll_take(cx) {
            for id in woken {
                if self
                    .cursors
                    .get_mut(&id)
                    .is_some_and(|cursor| !std::mem::replace(&mut cursor.listed, true))
                {
                    self.ready[0].push_back(id);
                }
            }
        }
        if self.orders.is_empty() && self.ready.iter().all(VecDeque::is_empty) {
            Poll::Pending
        } else {
            Poll::Ready(())
        }
    }

    /// Whether [`ship`](Self::ship) has little to do, and will not wait for the disk.
    pub fn is_quick(&self) -> bool {
        let is_quick = |cursor: &Cursor| {
            cursor.producer_snapshot.is_none() && cursor.partition.log.is_in_memory(cursor.next)
        };
        let [in_sync, others] = &self.ready;
        others.is_empty()
            && in_sync.len() <= QUICK_SHIPMENTS
            && in_sync.iter().all(|id| self.cursors.get(id).is_none_or(is_quick))
    }

    /// Reads what is next. A follower that is catching up never holds up one that commits wait for.
    pub fn ship(&mut self) -> Option<ReplicateResponse> {
        let mut shipments: Vec<_> = self.orders.drain(..self.orders.len().min(MAX_SHIPMENTS)).collect();
        for list in 0..self.ready.len() {
            let mut bytes = 0;
            for _ in 0..self.ready[list].len().min(MAX_SHIPMENTS) {
                let Some(id) = self.ready[list].pop_front_if(|_| bytes < RESPONSE_BYTES / 2) else { break };
                if let Some(shipment) = self.ship_one(id, RESPONSE_BYTES - bytes) {
                    bytes += shipment.batches.len()
                        + shipment.producer_snapshot.len()
                        + shipment.deleted_lanes.len();
                    shipments.push(shipment);
                }
            }
        }
        (!shipments.is_empty()).then_some(ReplicateResponse { shipments })
    }

    fn ship_one(&mut self, id: u64, mut max_bytes: usize) -> Option<Shipment> {
        let follower = self.follower;
        let link = self.link(id);
        let credit = &self.replicas.move_credit_bytes;
        let cursor = self.cursors.get_mut(&id)?;
        let partition = cursor.partition.clone();
        let epoch = cursor.epoch;
        let look = |leader: &Leader| {
            let is_new = leader.leader_and_isr().partition.adding_replicas.contains(&follower);
            let offsets = (leader.high_watermark(), leader.replicated_offset());
            (leader.epoch() == epoch && leader.is_linked(follower, link))
                .then(|| (offsets, leader.may_be_in_sync(follower), is_new))
        };
        let Some(((high_watermark, replicated), in_sync, is_new)) = partition.as_leader(look).flatten()
        else {
            self.close(id);
            // The follower may never see a change, as when a move is cancelled and started again.
            return Some(Shipment {
                subscription: id,
                order: Some(Order::Forgotten(true)),
                ..Shipment::default()
            });
        };
        let is_throttled = is_new && !in_sync && !partition.internal && cursor.next < cursor.history_end;
        if is_throttled {
            // The rate may have been lowered since the last tick.
            credit.fetch_min(self.replicas.move_bytes_per_tick(), Relaxed);
            max_bytes = max_bytes.min(credit.load(Relaxed).max(0) as usize);
        }
        let read = (max_bytes > 0).then(|| cursor.read(max_bytes).ok()).flatten();
        // A broker that was deposed meanwhile may have read records of its successor's.
        let Some(Step { start, batches, next, searched }) =
            read.filter(|_| partition.as_leader(look).flatten().is_some())
        else {
            self.paused.push(id);
            return None;
        };
        credit.fetch_sub(if is_throttled { batches.len() as i64 } else { 0 }, Relaxed);
        let from = std::mem::replace(&mut cursor.next, next);
        let producer_snapshot = cursor
            .producer_snapshot
            .take_if(|(at, _)| *at <= next)
            .filter(|(at, _)| *at == next)
            .map(|(_, producer_snapshot)| producer_snapshot);
        let offsets = [high_watermark, replicated, start, partition.log_start_offset()];
        let has_new_start = cursor.last_sent.is_none_or(|sent| sent[2..] != offsets[2..]);
        let has_changed =
            cursor.last_sent.replace(offsets) != Some(offsets) || next > from || producer_snapshot.is_some();
        cursor.listed = !partition.watch_end((self.id, id), searched, &self.woken);
        if cursor.listed {
            self.ready[usize::from(!in_sync)].push_back(id);
        }
        let epochs = if next > from { partition.log.epochs_between(from, next) } else { Vec::new() };
        has_changed.then(|| Shipment {
            subscription: id,
            from_offset: Some(from.0),
            high_watermark: high_watermark.0,
            log_start_offset: start.0,
            replicated_offset: replicated.0,
            epochs: epochs
                .into_iter()
                .map(|(epoch, start)| EpochStart { epoch: epoch.0, start_offset: start.0 })
                .collect(),
            batches,
            producer_snapshot: producer_snapshot.unwrap_or_default(),
            deleted_lanes: if has_new_start { partition.deletions.encode() } else { Bytes::new() },
            order: None,
        })
    }
}

impl Cursor {
    fn read(&mut self, max_bytes: usize) -> Result<Step, ReadError> {
        let log = &self.partition.log;
        let mut from = self.next;
        loop {
            let start = log.log_start_offset();
            let until = self.producer_snapshot.as_ref().map_or(log.log_end_offset(), |(at, _)| *at);
            from = from.max(start);
            // The batch before the snapshot's offset has been removed, so the follower would never end exactly there.
            if self.producer_snapshot.is_some() && from >= until && self.next.max(start) != until {
                let (at, producer_snapshot) = log.producer_snapshot();
                self.producer_snapshot = (producer_snapshot.len() <= MAX_PRODUCER_SNAPSHOT_BYTES)
                    .then(|| (at, producer_snapshot.into()));
                if at > until {
                    continue;
                }
            }
            match log.read_uncached(from, until, max_bytes, true) {
                Err(ReadError::OutOfRange { start, .. }) if from < start => {}
                Ok(read) if read.bytes.is_empty() && read.next_offset > from => from = read.next_offset,
                Ok(read) => {
                    let next = end_of(&read.bytes).unwrap_or(self.next.max(start));
                    return Ok(Step { start, batches: read.bytes, next, searched: read.next_offset });
                }
                Err(error) => return Err(error),
            }
        }
    }
}

fn end_of(bytes: &[u8]) -> Option<Offset> {
    anabranch_record::batches(bytes).flatten().last().map(|batch| batch.header().next_offset())
}

/// Why a follower's log cannot be continued as it is, if it cannot.
fn check(log: &Log, subscription: &FollowerSubscription) -> Option<Order> {
    let end = Offset(subscription.end_offset);
    if end == Offset::ZERO {
        return None;
    }
    let shared = subscription.last_epoch.and_then(|last| log.end_offset_for_epoch(LeaderEpoch(last)));
    let (epoch, epoch_end) = shared.map_or((-1, Offset::ZERO), |(epoch, end)| (epoch.0, end));
    if Some(epoch) != subscription.last_epoch || epoch_end < end {
        return Some(Order::Diverges(EpochEnd { epoch, end_offset: epoch_end.0 }));
    }
    (end < log.tombstones_removed_before() && !subscription.resumes).then_some(Order::Outdated(true))
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.cursors.iter().for_each(|(id, cursor)| cursor.partition.unwatch((self.id, *id)));
    }
}
