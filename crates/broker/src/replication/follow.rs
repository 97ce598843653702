//! A follower's end of the stream to one leader: it subscribes to the partitions led there, does as the leader says,
//! and reports how far it has got.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use anabranch_api::internal::shipment::Order;
use anabranch_api::internal::{
    BrokerSession, EpochEnd, FollowerReport, FollowerSubscription, ReplicateRequest, ReplicateResponse,
    Shipment,
};
use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_cluster::PartitionId;
use anabranch_log::Log;
use anabranch_record::{BatchHeader, LeaderEpoch, Offset};

use crate::inbox::{Inbox, Wakers};
use crate::leader::Progress;
use crate::log_ids::log_end;
use crate::partition::{CaughtUp, Partition};
use crate::{Replicas, errors};

/// How long to wait after a write has failed, as on a full disk.
const RETRY_TICKS: u32 = 4;
const MAX_ITEMS_PER_REQUEST: usize = 20_000;

#[derive(Debug)]
struct Subscription {
    id: u64,
    partition: Arc<Partition>,
    epoch: LeaderEpoch,
    damaged: bool,
    /// Where the leader's log starts. Absent until the leader has accepted this.
    leader_start: Option<Offset>,
    reported: Option<Progress>,
}

#[derive(Debug)]
pub struct Follow {
    replicas: Arc<Replicas>,
    leader: NodeId,
    /// Goes in the first request.
    session: Option<BrokerSession>,
    subscriptions: BTreeMap<PartitionId, Subscription>,
    partitions: BTreeMap<u64, PartitionId>,
    /// The partitions that may need a subscription or a report.
    to_report: BTreeSet<PartitionId>,
    /// The partitions that are left out, each for this many more ticks.
    paused: BTreeMap<PartitionId, u32>,
    woken: Arc<Inbox<PartitionId>>,
}

impl Follow {
    /// For a new stream, in place of any earlier one to this leader. `epoch` is that of this broker's session.
    pub fn new(replicas: Arc<Replicas>, leader: NodeId, epoch: u64) -> Self {
        let woken = Arc::<Inbox<_>>::default();
        replicas.followed.lock().insert(leader, woken.clone());
        Self {
            session: Some(BrokerSession { id: replicas.id().0, epoch }),
            to_report: replicas.all().iter().map(|partition| partition.id).collect(),
            replicas,
            leader,
            subscriptions: BTreeMap::new(),
            partitions: BTreeMap::new(),
            paused: BTreeMap::new(),
            woken,
        }
    }

    /// Ready when [`request`](Self::request) may have something.
    pub fn poll_ready(&mut self, cx: &Context<'_>) -> Poll<()> {
        while let Poll::Ready(woken) = self.woken.poll_take(cx) {
            self.to_report.extend(woken);
        }
        if self.to_report.is_empty() { Poll::Pending } else { Poll::Ready(()) }
    }

    /// What to send now. It does no I/O.
    pub fn request(&mut self) -> Option<ReplicateRequest> {
        let mut request = ReplicateRequest::default();
        while request.subscriptions.len() + request.reports.len() < MAX_ITEMS_PER_REQUEST {
            let Some(id) = self.to_report.pop_first() else { break };
            self.visit(id, &mut request);
        }
        if request.subscriptions.is_empty() && request.reports.is_empty() {
            return None;
        }
        if let Some(session) = self.session.take() {
            request.cluster_id = self.replicas.image().cluster_id().to_owned();
            request.follower = Some(session);
        }
        Some(request)
    }

    fn visit(&mut self, id: PartitionId, request: &mut ReplicateRequest) {
        let partition = self.replicas.get(id);
        let followed = partition.as_ref().and_then(|partition| partition.following());
        let Some((partition, (_, epoch))) =
            partition.zip(followed.filter(|(leader, _)| *leader == self.leader))
        else {
            return self.unsubscribe(id);
        };
        let log = &partition.log;
        let damaged = partition.log.offline_reason().is_some();
        let is_current = |old: &&mut Subscription| {
            Arc::ptr_eq(&old.partition, &partition) && (old.epoch, old.damaged) == (epoch, damaged)
        };
        match self.subscriptions.get_mut(&id).filter(is_current) {
            Some(Subscription { leader_start: None, .. }) => {}
            // What a crash could still take back is not reported, however much of it is synced.
            Some(_) if log.awaits_checkpoint() => drop(self.paused.insert(id, 1)),
            Some(subscription) => {
                let progress = partition.progress();
                if subscription.reported.replace(progress) != Some(progress) {
                    request.reports.push(FollowerReport {
                        subscription: subscription.id,
                        received_offset: progress.written.0,
                        synced_offset: progress.synced.0,
                        log_start_offset: progress.start.0,
                        has_consumers: partition.has_follower_reads.load(Relaxed),
                    });
                }
            }
            None if self.paused.contains_key(&id) => {}
            None => {
                self.unsubscribe(id);
                let number = self.replicas.subscriptions.fetch_add(1, Relaxed);
                request.subscriptions.push(FollowerSubscription {
                    id: number,
                    partition: Some(id.into()),
                    leader_epoch: epoch.0,
                    end_offset: log.log_end_offset().0,
                    last_epoch: log.latest_epoch().map(|epoch| epoch.0),
                    resumes: partition.copied_in_epoch.load(Relaxed) == i64::from(epoch.0),
                    damaged,
                });
                partition.subscription.store(number, Relaxed);
                self.partitions.insert(number, id);
                let subscription = Subscription {
                    id: number,
                    partition,
                    epoch,
                    damaged,
                    leader_start: None,
                    reported: None,
                };
                self.subscriptions.insert(id, subscription);
            }
        }
    }

    fn unsubscribe(&mut self, id: PartitionId) {
        if let Some(subscription) = self.subscriptions.remove(&id) {
            self.partitions.remove(&subscription.id);
        }
    }

    /// Whether [`tick`](Self::tick) has anything to do.
    pub fn wants_tick(&self) -> bool {
        !self.paused.is_empty()
    }

    /// It may wait for the disk.
    pub fn tick(&mut self) {
        self.paused.values_mut().for_each(|ticks| *ticks -= 1);
        for (id, _) in self.paused.extract_if(.., |_, ticks| *ticks == 0) {
            self.subscriptions.get(&id).into_iter().for_each(Subscription::trim);
            self.to_report.insert(id);
        }
    }

    /// Does as the leader says. It waits for the disk.
    pub fn receive(&mut self, response: ReplicateResponse) {
        let now_ms = self.replicas.clock.now_ms();
        let mut unsynced = Vec::new();
        let mut divergent = Vec::new();
        let mut wakers = Wakers::default();
        for shipment in response.shipments {
            let Some(&id) = self.partitions.get(&shipment.subscription) else { continue };
            let subscription = self.subscriptions.get_mut(&id).expect("the two maps agree");
            let partition = subscription.partition.clone();
            let epoch = subscription.epoch;
            self.to_report.insert(id);
            let same_role = partition.changing.lock();
            // The same role may be back by the next shipment, which must not be appended without this one.
            if !is_current_subscription(&partition, self.leader, epoch, shipment.subscription) {
                self.unsubscribe(id);
                continue;
            }
            let committed = partition.log.high_watermark();
            let outcome = match shipment.order {
                None => copy(&self.replicas, &partition, &shipment, now_ms).map(|()| {
                    partition.copied_in_epoch.store(epoch.0.into(), Relaxed);
                    subscription.leader_start = Some(Offset(shipment.log_start_offset));
                    subscription.trim();
                    let lacks_nothing = partition.log.log_end_offset().0 >= shipment.high_watermark;
                    let caught_up =
                        lacks_nothing.then_some(CaughtUp { subscription: subscription.id, epoch });
                    partition.note_shipment(
                        caught_up,
                        partition.log.high_watermark() > committed,
                        &mut wakers,
                    );
                    if partition.needs_sync() {
                        unsynced.push(partition.clone());
                    } else {
                        self.replicas.write_behind_if_due(&partition);
                    }
                }),
                Some(Order::Diverges(shared)) => {
                    let offset = last_shared_offset(&partition.log, shared);
                    if self.replicas.must_keep(&partition, offset, Offset(shipment.log_start_offset)) {
                        report_conflict(&partition, self.leader, epoch, offset);
                        self.paused.insert(id, RETRY_TICKS);
                    } else {
                        divergent.push((partition.clone(), epoch, shipment.subscription, offset));
                    }
                    Ok(())
                }
                Some(Order::Forgotten(_)) => Ok(()),
                Some(Order::Outdated(_)) => {
                    partition.log.take_offline(
                        &"it was away while its leader dropped tombstones, and will be rebuilt",
                    );
                    Ok(())
                }
                Some(Order::Rebuild(_)) => {
                    drop(same_role);
                    tracing::warn!("rebuilding {partition} from broker {}", self.leader);
                    self.replicas.rebuild_from_empty(&partition)
                }
            };
            if shipment.order.is_some() || outcome.is_err() {
                self.unsubscribe(id);
            }
            if let Err(error) = outcome {
                tracing::warn!("cannot follow {partition}: {error}");
                self.paused.insert(id, RETRY_TICKS);
            }
        }
        self.replicas.queue_syncs(unsynced);
        self.truncate(divergent);
    }

    /// All at once, since they can share a checkpoint.
    fn truncate(&self, mut divergent: Vec<(Arc<Partition>, LeaderEpoch, u64, Offset)>) {
        if divergent.is_empty() {
            return;
        }
        // Whoever holds several of these locks takes them in this order.
        divergent.sort_by_key(|(partition, ..)| partition.id);
        let _same_roles: Vec<_> = divergent.iter().map(|(partition, ..)| partition.changing.lock()).collect();
        let cuts = divergent
            .iter()
            .filter(|(partition, epoch, id, _)| is_current_subscription(partition, self.leader, *epoch, *id));
        let cuts = cuts.map(|(partition, .., offset)| {
            tracing::info!(
                "cutting {partition} back from offset {} to {offset}",
                partition.log.log_end_offset()
            );
            (partition.log.clone(), *offset)
        });
        self.replicas.make_room();
        self.replicas.store.truncate(&cuts.collect::<Vec<_>>());
    }
}

/// Up to where a log may be the same as its leader's, in which `shared` ends as given.
fn last_shared_offset(log: &Log, shared: EpochEnd) -> Offset {
    let own_end = log.end_offset_for_epoch(LeaderEpoch(shared.epoch)).map_or(Offset::ZERO, |(_, end)| end);
    own_end.min(Offset(shared.end_offset))
}

impl Replicas {
    /// Whether cutting a follower's log at `offset` would lose committed records that nobody has decided to give up.
    fn must_keep(&self, partition: &Partition, offset: Offset, leader_start: Offset) -> bool {
        let image = self.image();
        let topic = image.topics.get(&partition.id.topic);
        let state = topic.and_then(|topic| topic.partition(partition.id.index).ok());
        let last_epoch = log_end(&partition.log).last_epoch;
        partition.log.high_watermark() > offset.max(leader_start)
            && image.detects_rollbacks()
            && !state.is_some_and(|state| state.has_given_up(last_epoch))
    }
}

/// Has the next tick tell the metadata service.
fn report_conflict(partition: &Partition, leader: NodeId, epoch: LeaderEpoch, offset: Offset) {
    if partition.conflict_in_epoch.swap(epoch.0.into(), Relaxed) != i64::from(epoch.0) {
        tracing::error!(
            "broker {leader} leads {partition} without the committed records from offset {offset} to {}; this \
             replica keeps them",
            partition.log.high_watermark()
        );
    }
    partition.log.mark_changed();
}

fn is_current_subscription(
    partition: &Partition,
    leader: NodeId,
    epoch: LeaderEpoch,
    subscription: u64,
) -> bool {
    partition.following() == Some((leader, epoch)) && partition.subscription.load(Relaxed) == subscription
}

fn copy(replicas: &Replicas, partition: &Partition, shipment: &Shipment, now_ms: i64) -> Result<()> {
    let log: &Log = &partition.log;
    // The log itself takes any gap, since compaction leaves them.
    if let Some(expected) = shipment.from_offset.filter(|from| *from != log.log_end_offset().0) {
        let message =
            format!("its leader goes on from offset {expected}, but it ends at {}", log.log_end_offset());
        return Err(Error::new(ErrorCode::Unavailable, message));
    }
    let epochs: Vec<_> =
        shipment.epochs.iter().map(|one| (LeaderEpoch(one.epoch), Offset(one.start_offset))).collect();
    // The start may lie inside the first batch.
    let first = BatchHeader::parse(&shipment.batches).map_or(Offset::MAX, |header| header.base_offset);
    let begins = first.min(Offset(shipment.log_start_offset));
    let write = || {
        if begins > log.log_end_offset() && log.log_end_offset() > Offset::ZERO {
            log.take_offline(&"it ends before its leader's start, and will be rebuilt");
        } else if begins > log.log_end_offset() {
            log.start_at(begins, &epochs)?;
        }
        log.append_as_follower(&shipment.batches, &epochs, now_ms)?;
        if shipment.producer_snapshot.is_empty() {
            Ok(())
        } else {
            log.merge_producer_snapshot(&shipment.producer_snapshot)
        }
    };
    if !shipment.batches.is_empty() {
        replicas.admit(partition, shipment.batches.len())?;
    }
    write().map_err(errors::from_append)?;
    partition.deletions.adopt(log, &shipment.deleted_lanes);
    log.set_high_watermark(Offset(shipment.high_watermark));
    log.set_replicated_offset(Offset(shipment.replicated_offset));
    Ok(())
}

impl Subscription {
    /// Deletes the records that the leader has deleted.
    fn trim(&self) {
        let log = &self.partition.log;
        let start = self.leader_start.map(|start| start.min(log.high_watermark()));
        if let Some(start) = start.filter(|start| *start > log.log_start_offset() && !log.awaits_checkpoint())
            && let Err(error) = log.delete_records_before(start)
        {
            tracing::warn!("cannot delete the old records of {}: {error}", self.partition);
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.partition.note_unsubscribed(self.id, &mut Wakers::default());
    }
}

impl Drop for Follow {
    fn drop(&mut self) {
        let mut followed = self.replicas.followed.lock();
        if followed.get(&self.leader).is_some_and(|inbox| Arc::ptr_eq(inbox, &self.woken)) {
            followed.remove(&self.leader);
        }
    }
}
