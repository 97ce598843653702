//! The passing of time, and what the partitions ask of the metadata service.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use anabranch_api::internal::proposal::Change;
use anabranch_api::internal::{self, BrokerSession, InSyncChange, ProposeRequest};
use anabranch_cluster::{Image, PartitionId, image};

use super::{Replicas, TICK};
use crate::inbox::Wakers;
use crate::leader::{Proposal, ReviewContext};
use crate::log_ids::{log_end, partition_of};
use crate::partition::{Leader, Partition};

const MAX_OFFLINE_LOGS_NAMED: usize = 10;

impl Replicas {
    pub(crate) fn move_bytes_per_tick(&self) -> i64 {
        let bytes = self.image().move_bytes_per_second(self.id) as f64 * TICK.as_secs_f64();
        (bytes as i64).max(1)
    }

    /// Lets one [`TICK`] pass for the partitions whose logs have changed. Returns all that is to be proposed, including
    /// what has been proposed before.
    pub fn tick(&self) -> Option<ProposeRequest> {
        let changed = self.store.take_changed_logs().into_iter();
        let partitions: Vec<_> = changed.filter_map(|id| self.get(partition_of(id))).collect();
        let mut wakers = Wakers::default();
        let per_tick = self.move_bytes_per_tick();
        let _ = self.move_credit_bytes.fetch_update(Relaxed, Relaxed, |left| Some(left.min(0) + per_tick));
        let mut offline_logs = Vec::new();
        for partition in &partitions {
            if let Some(reason) = partition.log.offline_reason() {
                if offline_logs.len() < MAX_OFFLINE_LOGS_NAMED {
                    offline_logs.push(format!("its log of {partition} is offline: {reason}"));
                }
                if !partition.failure_logged.swap(true, Relaxed) {
                    tracing::error!("{partition} is offline: {reason}");
                }
                partition.failed(&reason, &mut wakers);
                self.wake_follower(partition, &mut wakers);
                // Its damage is proposed again at each tick.
                partition.log.mark_changed();
            }
            partition.tick(&mut wakers);
        }
        *self.offline_logs.lock() = offline_logs;
        self.release_readers_without_lease(&mut wakers);
        self.lane_views.tick(|| self.image());
        self.review_all(&partitions)
    }

    /// A follower stops serving when the lease ends, which nothing else would tell the readers of an idle partition.
    fn release_readers_without_lease(&self, wakers: &mut Wakers) {
        let reaches_metadata = self.leader_lease.reaches_metadata();
        if self.reached_metadata.swap(reaches_metadata, Relaxed) && !reaches_metadata {
            let followers = self.all().into_iter().filter(|partition| partition.following().is_some());
            followers.for_each(|partition| partition.notify_readers(wakers));
        }
    }

    /// Has the partition reviewed ahead of the next tick, if that may lead to something.
    pub(crate) fn ask_for_review(&self, partition: &Partition, wakers: &mut Wakers) {
        let wants_review = partition.as_leader(Leader::wants_review) == Some(true);
        if (wants_review || partition.log.offline_reason().is_some())
            && !partition.review_queued.swap(true, Relaxed)
        {
            self.reviews.put(partition.id, wakers);
        }
    }

    /// The partitions to pass to [`review`](Self::review), once there are any.
    pub fn poll_reviews(&self, cx: &Context<'_>) -> Poll<Vec<PartitionId>> {
        self.reviews.poll_take(cx)
    }

    /// What these partitions propose.
    pub fn review(&self, partitions: &[PartitionId]) -> Option<ProposeRequest> {
        let partitions: Vec<_> = partitions.iter().filter_map(|id| self.get(*id)).collect();
        partitions.iter().for_each(|partition| partition.review_queued.store(false, Relaxed));
        self.review_all(&partitions)
    }

    fn review_all(&self, partitions: &[Arc<Partition>]) -> Option<ProposeRequest> {
        let epoch = self.session()?;
        let image = self.image();
        let settings = image.cluster_settings();
        let full_disks = self.full_disks.lock().clone();
        let context = ReviewContext {
            reaches_metadata: self.leader_lease.reaches_metadata(),
            full_disks: &full_disks,
            stored_version: self.stored_versions.lock().attempted,
            max_lag_ticks: (settings.max_replica_lag_ms / TICK.as_millis() as u64)
                .try_into()
                .unwrap_or(u32::MAX),
            returns_to_preferred: settings.returns_to_preferred_leaders && !self.stopping.load(Relaxed),
        };
        let proposals: Vec<_> = (partitions.iter())
            .filter_map(|partition| {
                let (partition_epoch, change) = self.review_one(partition, &image, context)?;
                Some(internal::Proposal {
                    partition: Some(partition.id.into()),
                    partition_epoch,
                    change: Some(change),
                })
            })
            .collect();
        let stored_version = self.stored_versions.lock().durable.unwrap_or(0);
        let is_unannounced = image.detects_rollbacks()
            && stored_version >= epoch
            && image.brokers.get(&self.id).is_some_and(|node| node.stored_version < epoch);
        let broker = Some(BrokerSession { id: self.id.0, epoch });
        (is_unannounced || !proposals.is_empty()).then_some(ProposeRequest {
            broker,
            proposals,
            stored_version,
        })
    }

    fn review_one(
        &self,
        partition: &Partition,
        image: &Image,
        context: ReviewContext<'_>,
    ) -> Option<(i32, Change)> {
        if partition.log.offline_reason().is_none() && partition.as_leader(|_| ()).is_some() {
            return self.review_leader(partition, image, context);
        }
        let state = image.topics.get(&partition.id.topic)?.partition(partition.id.index).ok()?;
        let change = self.report_on_log(partition, state)?;
        // It is proposed again at each tick, until the metadata shows it.
        partition.log.mark_changed();
        Some((state.partition_epoch, change))
    }

    /// What the metadata service has yet to hear of a log that is offline, or does not lead.
    fn report_on_log(&self, partition: &Partition, state: &image::Partition) -> Option<Change> {
        if partition.log.offline_reason().is_some() {
            let can_go =
                state.leader_candidates().any(|id| id == self.id) && state.leader_candidates().count() > 1;
            return can_go.then_some(Change::Damaged(true));
        }
        let end = log_end(&partition.log);
        if state.leader.is_none() {
            return (state.doubtful_replicas.get(&self.id) == Some(&None)).then_some(Change::LogEnd(end));
        }
        let is_in_conflict = partition.conflict_in_epoch.load(Relaxed) == i64::from(state.leader_epoch);
        (is_in_conflict && !state.has_given_up(end.last_epoch)).then_some(Change::Conflict(end))
    }

    fn review_leader(
        &self,
        partition: &Partition,
        image: &Image,
        context: ReviewContext<'_>,
    ) -> Option<(i32, Change)> {
        // A lone replica, or one at rest, has nothing to ask, and need not wait for an append in progress.
        let must_hand_over = context.full_disks.contains(&self.id);
        let may_ask =
            |leader: &Leader| leader.followers().next().is_some() && (must_hand_over || !leader.is_idle());
        if !partition.as_leader(may_ask)? {
            return None;
        }
        if must_hand_over {
            partition.log.mark_changed();
        }
        let _no_append = partition.changing.lock();
        let review = |leader: &mut Leader| {
            if leader.wants_release() && context.stored_version < leader.leader_and_isr().image_version {
                self.stored_versions.lock().awaited_by.insert(partition.id);
            }
            let change = match leader.review(context, |id, epoch| image.is_current(id, epoch))? {
                Proposal::Successor(id) => Change::Successor(id.0),
                Proposal::Release => Change::Release(true),
                Proposal::InSync { joining, leaving } => Change::InSync(InSyncChange {
                    joining: joining.iter().map(|&(id, epoch)| BrokerSession { id: id.0, epoch }).collect(),
                    leaving: leaving.iter().map(|id| id.0).collect(),
                }),
            };
            Some((leader.leader_and_isr().partition.partition_epoch, change))
        };
        partition.with_leader(&mut Wakers::default(), review)?
    }

    /// Turns appends away from now on. Says whether the in-sync followers have all that was appended, so that any of
    /// them can take over.
    pub fn drain(&self) -> bool {
        self.stopping.store(true, Relaxed);
        self.all().iter().all(|partition| {
            let _no_append = partition.changing.lock();
            partition.as_leader(Leader::is_drained).unwrap_or(true)
        })
    }
}
