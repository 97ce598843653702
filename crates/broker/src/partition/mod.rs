//! One partition on this broker: its log and its role.

mod following;
mod watching;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering};

use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_cluster::config::TopicConfig;
use anabranch_cluster::{PartitionId, image};
use anabranch_log::{Appended, Log};
use anabranch_record::{LeaderEpoch, Offset};
use parking_lot::Mutex;

pub(crate) use self::following::{CaughtUp, Readable};
use crate::appender::{Acks, Reply, Stored};
use crate::inbox::Wakers;
use crate::leader::{self, LeaderAndIsr, Progress};
use crate::leader_lease::LeaderLease;
use crate::mirror::SourceView;
use crate::read::Deletions;
use crate::remote::{Cache, RemoteState};
use crate::replicas::UnreportedBytes;
use crate::watchers::Watchers;

pub(crate) type Leader = leader::Leader<(Reply, Stored)>;

pub(crate) struct Partition {
    pub(crate) id: PartitionId,
    pub(crate) topic: String,
    broker: NodeId,
    leader_lease: Arc<LeaderLease>,
    pub(crate) internal: bool,
    pub(crate) log: Arc<Log>,
    pub(crate) deletions: Deletions,
    pub(crate) remote: RemoteState,
    /// How many downloads its readers have been told of. It changes under `state`.
    downloads: AtomicU64,
    /// Of a mirrored partition. It is never held while `state` is taken.
    pub(crate) source: Mutex<SourceView>,
    /// See [`note_loss`](Self::note_loss).
    pub(crate) lost_before: AtomicI64,
    pub(crate) traffic: Arc<crate::metrics::Traffic>,
    pub(crate) unreported: UnreportedBytes,
    /// It is in each sync thread's queue.
    pub(crate) sync_queued: [AtomicBool; crate::SyncKind::ALL.len()],
    pub(crate) review_queued: AtomicBool,
    /// The last leader epoch in which it was a follower whose log the leader accepted, or -1.
    pub(crate) copied_in_epoch: AtomicI64,
    /// The last leader epoch whose leader lacked committed records of this log, or -1.
    pub(crate) conflict_in_epoch: AtomicI64,
    /// Its latest subscription. A stream that has been replaced may still be at work, and must leave the log alone.
    pub(crate) subscription: AtomicU64,
    /// Consumers have read it from a follower: this one, or one of this leader's.
    pub(crate) has_follower_reads: AtomicBool,
    /// That its log is offline has been logged.
    pub(crate) failure_logged: AtomicBool,
    /// Held across a change of role, and from checking the role until the log has been changed in its name. Taken
    /// before `state`, which is never held across I/O.
    pub(crate) changing: Mutex<()>,
    state: Mutex<State>,
}

enum Role {
    Idle,
    Follower { leader: NodeId, epoch: LeaderEpoch, is_in_sync: bool },
    Leader(Box<Leader>),
}

struct State {
    role: Role,
    config: Arc<TopicConfig>,
    /// Each is told once, by its cursor's id, when the high watermark moves or the role changes.
    readers: Watchers,
    /// The same for the streams to followers, which are told when the log grows.
    feeds: Watchers,
    /// The same for the readers of history, which are told when a download ends.
    downloading: Watchers,
    /// The offsets that a shipment carries, at the last tick. Followers are told when they change.
    last_shipped_offsets: [Offset; 3],
    caught_up: Option<CaughtUp>,
}

/// A partition as its leader sees it at one moment.
pub(crate) struct Leading {
    pub(crate) epoch: LeaderEpoch,
    pub(crate) high_watermark: Offset,
    /// The high watermark is at least any that an earlier leader showed.
    pub(crate) has_current_high_watermark: bool,
    pub(crate) in_sync: usize,
    pub(crate) min_in_sync: usize,
    pub(crate) takes_appends: bool,
    pub(crate) config: Arc<TopicConfig>,
}

impl Partition {
    pub(crate) fn new(
        id: PartitionId,
        topic: &image::Topic,
        broker: NodeId,
        log: Arc<Log>,
        config: Arc<TopicConfig>,
        leader_lease: Arc<LeaderLease>,
        cache: Arc<Cache>,
    ) -> Self {
        // Until the other replicas have been heard of.
        log.set_replicated_offset(Offset::ZERO);
        let state = State {
            role: Role::Idle,
            config,
            readers: Watchers::default(),
            feeds: Watchers::default(),
            downloading: Watchers::default(),
            last_shipped_offsets: [Offset::ZERO; 3],
            caught_up: None,
        };
        Self {
            id,
            topic: topic.name.clone(),
            broker,
            leader_lease,
            internal: topic.internal,
            deletions: Deletions::load(&log),
            log,
            remote: RemoteState::new(cache),
            downloads: AtomicU64::new(0),
            source: Mutex::default(),
            lost_before: AtomicI64::new(0),
            traffic: crate::metrics::Traffic::of(&topic.name),
            unreported: UnreportedBytes::default(),
            sync_queued: Default::default(),
            review_queued: AtomicBool::new(false),
            copied_in_epoch: AtomicI64::new(-1),
            conflict_in_epoch: AtomicI64::new(-1),
            subscription: AtomicU64::new(0),
            has_follower_reads: AtomicBool::new(false),
            failure_logged: AtomicBool::new(false),
            changing: Mutex::new(()),
            state: Mutex::new(state),
        }
    }

    /// Fails unless this broker leads, and is sure that it has not been replaced.
    pub(crate) fn leading(&self) -> Result<Leading> {
        let state = self.state.lock();
        let Role::Leader(leader) = &state.role else { return Err(self.not_leader()) };
        self.check_confirmed(leader)?;
        Ok(Leading {
            epoch: leader.epoch(),
            high_watermark: leader.high_watermark(),
            has_current_high_watermark: leader.has_current_high_watermark(),
            in_sync: leader.leader_and_isr().partition.in_sync_replicas.len(),
            min_in_sync: leader.leader_and_isr().min_in_sync,
            takes_appends: leader.takes_appends(),
            config: state.config.clone(),
        })
    }

    fn check_confirmed(&self, leader: &Leader) -> Result<()> {
        if leader.has_named_successor() {
            return Err(Error::new(
                ErrorCode::NotLeader,
                format!("broker {} is handing {self} over", self.broker),
            ));
        }
        let Some(silent) =
            self.leader_lease.first_unconfirmed(self.id, leader.epoch(), leader.possible_successors())
        else {
            return Ok(());
        };
        let message = format!(
            "broker {} may no longer lead {self}: neither the metadata service nor broker {silent} confirms it",
            self.broker
        );
        Err(Error::new(ErrorCode::NotLeader, message))
    }

    fn not_leader(&self) -> Error {
        Error::new(ErrorCode::NotLeader, format!("broker {} does not lead {self}", self.broker))
    }

    /// As [`leading`](Self::leading), and its log is loaded and in working order.
    pub(crate) fn serving(&self) -> Result<Leading> {
        let leading = self.leading()?;
        self.check_loaded()?;
        match self.log.offline_reason() {
            Some(reason) => {
                Err(self
                    .explain(Error::new(ErrorCode::StorageFailed, format!("the log is offline: {reason}"))))
            }
            None => Ok(leading),
        }
    }

    pub(crate) fn config(&self) -> Arc<TopicConfig> {
        self.state.lock().config.clone()
    }

    /// The leader that it follows, and in which epoch.
    pub(crate) fn following(&self) -> Option<(NodeId, LeaderEpoch)> {
        match self.state.lock().role {
            Role::Follower { leader, epoch, .. } => Some((leader, epoch)),
            _ => None,
        }
    }

    /// Names this partition in an error from its log. A log that has failed is the client's concern only if no
    /// other replica can take over.
    pub(crate) fn explain(&self, error: Error) -> Error {
        match &self.state.lock().role {
            _ if error.code() != ErrorCode::StorageFailed => error.context(self),
            Role::Leader(leader) if leader.leader_and_isr().partition.leader_candidates().count() == 1 => {
                error.context(self)
            }
            _ => self.not_leader(),
        }
    }

    /// Takes the role that this version of the metadata gives this broker, if any.
    pub(crate) fn set_role(
        &self,
        assigned: Option<(&image::Partition, u64)>,
        config: Option<Arc<TopicConfig>>,
    ) {
        let mut wakers = Wakers::default();
        let _changing = self.changing.lock();
        let link = config.as_ref().and_then(|config| config.mirror.as_ref());
        if let Some(&offset) = link.and_then(|link| link.promoted_at.get(self.id.index as usize)) {
            self.log.forget_producers_before(Offset(offset));
        }
        if let Some(loss) = link.and_then(|link| link.last_seen.get(&self.id.index)?.loss) {
            self.note_loss(Offset(loss.end_offset));
        }
        let mut state = self.state.lock();
        if let Some(config) = config {
            // Those that wait beyond the end, for the mirror, now wait in vain.
            if state.config.mirrored().is_some() && config.mirrored().is_none() {
                state.readers.notify(&mut wakers);
            }
            if state.config != config {
                self.remote.set_wanted_start(Offset::ZERO);
            }
            state.config = config;
        }
        let led = assigned.filter(|(assigned, _)| assigned.leader == Some(self.broker));
        let leader_and_isr = led.map(|(assigned, image_version)| LeaderAndIsr {
            partition: assigned.clone(),
            image_version,
            min_in_sync: assigned.min_in_sync(state.config.min_insync_replicas),
            write_caching: state.config.write_caching,
        });
        match (&mut state.role, leader_and_isr) {
            (Role::Leader(leader), Some(leader_and_isr))
                if leader.epoch().0 == leader_and_isr.partition.leader_epoch =>
            {
                leader.set_leader_and_isr(leader_and_isr)
            }
            (role, leader_and_isr) => {
                // Only the epoch that appended may acknowledge: a later one may have other records at those offsets.
                if let Role::Leader(leader) = role {
                    let message = format!(
                        "broker {} stopped leading {self} before the write was acknowledged",
                        self.broker
                    );
                    abandon(leader, &Error::new(ErrorCode::TimedOut, message), &mut wakers);
                }
                self.prepare_role(leader_and_isr.is_some());
                let followed = assigned
                    .and_then(|(assigned, _)| Some((assigned.leader?, LeaderEpoch(assigned.leader_epoch))));
                let is_in_sync =
                    assigned.is_some_and(|(assigned, _)| assigned.in_sync_replicas.contains(&self.broker));
                *role = match (leader_and_isr, followed) {
                    (Some(leader_and_isr), _) => Role::Leader(Box::new(Leader::new(
                        self.broker,
                        leader_and_isr,
                        self.progress(),
                        self.log.high_watermark(),
                    ))),
                    (None, Some((leader, epoch))) => Role::Follower { leader, epoch, is_in_sync },
                    (None, None) => Role::Idle,
                };
                state.readers.notify(&mut wakers);
                state.downloading.notify(&mut wakers);
            }
        }
        state.feeds.notify(&mut wakers);
        self.advance(&mut state, &mut wakers);
    }

    /// Does something with the leader's state, if this broker leads, and then whatever follows from that.
    pub(crate) fn with_leader<R>(
        &self,
        wakers: &mut Wakers,
        action: impl FnOnce(&mut Leader) -> R,
    ) -> Option<R> {
        let mut state = self.state.lock();
        let Role::Leader(leader) = &mut state.role else { return None };
        let outcome = action(leader);
        self.advance(&mut state, wakers);
        Some(outcome)
    }

    /// Looks at the leader's state, if this broker leads.
    pub(crate) fn as_leader<R>(&self, look: impl FnOnce(&Leader) -> R) -> Option<R> {
        match &self.state.lock().role {
            Role::Leader(leader) => Some(look(leader)),
            _ => None,
        }
    }

    /// Takes batches that were just appended, with `changing` still held. Says whether the log now needs a sync.
    pub(crate) fn appended(
        &self,
        appends: impl Iterator<Item = (Reply, Acks, Appended)>,
        wakers: &mut Wakers,
    ) -> bool {
        let state = &mut *self.state.lock();
        let Role::Leader(leader) = &mut state.role else {
            unreachable!("the role cannot change during an append")
        };
        // A sole replica's client expects an acknowledged record to be below the end offset, as it is in Kafka.
        let acks_1_waits =
            state.config.syncs_every_ack || leader.leader_and_isr().partition.replicas.len() == 1;
        for (reply, acks, appended) in appends {
            let stored = Stored {
                base_offset: appended.base_offset,
                log_append_time_ms: appended.log_append_time,
                log_start_offset: self.log_start_offset(),
            };
            if acks == Acks::Leader && !acks_1_waits {
                reply.send(Ok(stored), wakers);
            } else {
                leader.wait(appended.last_offset + 1, (reply, stored));
            }
        }
        state.feeds.notify(wakers);
        self.advance(state, wakers);
        !state.config.write_caching
    }

    /// Whether it leads with no follower, and acknowledges only what is synced.
    pub(crate) fn is_synced_alone(&self) -> bool {
        let state = self.state.lock();
        let Role::Leader(leader) = &state.role else { return false };
        !state.config.write_caching && leader.leader_and_isr().partition.replicas.len() == 1
    }

    pub(crate) fn needs_sync(&self) -> bool {
        !self.state.lock().config.write_caching && self.log.synced_offset() < self.log.log_end_offset()
    }

    /// The log has gone offline, so nothing that waits on it will ever be answered.
    pub(crate) fn failed(&self, cause: &dyn fmt::Display, wakers: &mut Wakers) {
        let mut state = self.state.lock();
        if let Role::Leader(leader) = &mut state.role {
            abandon(
                leader,
                &Error::new(ErrorCode::TimedOut, format!("{self}: the write may not be durable: {cause}")),
                wakers,
            );
        }
        state.readers.notify(wakers);
    }

    pub(crate) fn progress(&self) -> Progress {
        // In this order, so that no more is synced than written.
        let start = self.log.log_start_offset();
        let synced = self.log.synced_offset();
        Progress { start, synced, written: self.log.log_end_offset() }
    }

    /// Lets a tick pass, and asks for the next one unless that would do nothing.
    pub(crate) fn tick(&self, wakers: &mut Wakers) {
        let news = |leader: &Leader| {
            [leader.high_watermark(), leader.replicated_offset(), self.log.log_start_offset()]
        };
        let state = &mut *self.state.lock();
        let Role::Leader(leader) = &mut state.role else { return };
        leader.tick();
        if let Err(doubt) = self.check_confirmed(leader) {
            abandon(leader, &Error::new(ErrorCode::TimedOut, doubt.message()), wakers);
            state.readers.notify(wakers);
        }
        let told = news(leader);
        self.acknowledge_committed(state, wakers);
        if std::mem::replace(&mut state.last_shipped_offsets, told) != told {
            state.feeds.notify(wakers);
        }
        if matches!(&state.role, Role::Leader(leader) if !leader.is_idle() || news(leader) != told) {
            self.log.mark_changed();
        }
    }

    /// Does what follows from a change, and asks for a tick.
    fn advance(&self, state: &mut State, wakers: &mut Wakers) {
        self.log.mark_changed();
        self.acknowledge_committed(state, wakers);
    }

    fn acknowledge_committed(&self, state: &mut State, wakers: &mut Wakers) {
        let Role::Leader(leader) = &mut state.role else { return };
        if leader.advance(self.progress()) {
            self.log.set_high_watermark(leader.high_watermark());
            state.readers.notify(wakers);
            if self.has_follower_reads.load(Ordering::Relaxed) {
                state.feeds.notify(wakers);
            }
        }
        self.log.set_replicated_offset(leader.replicated_offset());
        while let Some((reply, stored)) = leader.pop_committed() {
            reply.send(Ok(stored), wakers);
        }
        if !leader.can_commit() {
            let message =
                format!("{self} fell below its min.insync.replicas before the write was acknowledged");
            abandon(leader, &Error::new(ErrorCode::TimedOut, message), wakers);
        }
    }
}

fn abandon(leader: &mut Leader, error: &Error, wakers: &mut Wakers) {
    leader.abandon().for_each(|(reply, _)| reply.send(Err(error.clone()), wakers));
}

/// As in `orders-3`.
impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.id.index)
    }
}

impl fmt::Debug for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Partition({self})")
    }
}
