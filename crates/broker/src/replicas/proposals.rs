//! The passing of time, and what the partitions ask of the metadata service.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use anabranch_api::internal::proposal::Change;
use anabranch_api::internal::{self, BrokerSession, InSyncChange, ProposeRequest};
use anabranch_service::Image;

use super::{Replicas, TICK};
use crate::inbox::Wakers;
use crate::leader::{Proposal, Rules};
use crate::partition::{Leader, Partition, PartitionId};

/// A tick looks at the logs of about this many resting partitions, in turn.
const RESTING_PER_TICK: usize = 1024;
/// But it looks at each at least once in this many ticks.
const MAX_TICKS_PER_ROUND: usize = 8;

impl Replicas {
    /// The partitions for which this tick may do something.
    fn restless(&self) -> Vec<Arc<Partition>> {
        let partitions = self.partitions.read();
        let round = partitions.len().div_ceil(RESTING_PER_TICK).clamp(1, MAX_TICKS_PER_ROUND);
        let turn = self.ticks.fetch_add(1, Relaxed) % round;
        let is_restless = |(place, one): &(usize, &Arc<Partition>)| {
            one.is_stirred() || place % round == turn && one.has_drifted()
        };
        partitions.values().enumerate().filter(is_restless).map(|(_, one)| one.clone()).collect()
    }

    pub(crate) fn move_bytes_per_tick(&self) -> i64 {
        let bytes = self.image().cluster_settings().move_bytes_per_second as f64 * TICK.as_secs_f64();
        (bytes as i64).max(1)
    }

    /// Lets one [`TICK`] pass. Returns all that is to be proposed, including what has been proposed before.
    pub fn tick(&self) -> Option<ProposeRequest> {
        let (partitions, mut wakers) = (self.restless(), Wakers::default());
        let per_tick = self.move_bytes_per_tick();
        let _ = self.move_credit_bytes.fetch_update(Relaxed, Relaxed, |left| Some(left.min(0) + per_tick));
        for partition in &partitions {
            if let Some(reason) = partition.log.offline_reason() {
                if !partition.failure_logged.swap(true, Relaxed) {
                    tracing::error!("{partition} is offline: {reason}");
                }
                partition.failed(&reason, &mut wakers);
                self.nudge_follower(partition, &mut wakers);
            }
            let digest = |leader: &Leader| {
                let news =
                    [leader.high_watermark(), leader.replicated_offset(), partition.log.start_offset()];
                news.iter()
                    .fold(0_i64, |digest, offset| digest.wrapping_mul(1_000_003).wrapping_add(offset.0))
            };
            let stamp = partition.stamp();
            let news = partition.with_leader(&mut wakers, |leader| {
                leader.tick();
                digest(leader)
            });
            if news.is_some_and(|news| partition.last_news.swap(news, Relaxed) != news) {
                partition.tell_feeds(&mut wakers);
            }
            partition.try_to_rest(stamp, |leader| Some(digest(leader)) == news);
        }
        self.age_lanes();
        self.review_all(&partitions)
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
        let (epoch, image) = (self.session()?, self.image());
        let settings = image.cluster_settings();
        let rules = Rules {
            max_lag_ticks: (settings.max_replica_lag_ms / TICK.as_millis() as u64)
                .try_into()
                .unwrap_or(u32::MAX),
            returns_to_preferred: settings.returns_to_preferred_leaders && !self.stopping.load(Relaxed),
        };
        let proposals: Vec<_> = (partitions.iter())
            .filter_map(|partition| {
                let (partition_epoch, change) = self.review_one(partition, &image, rules)?;
                Some(internal::Proposal {
                    partition: Some(partition.id.into()),
                    partition_epoch,
                    change: Some(change),
                })
            })
            .collect();
        (!proposals.is_empty())
            .then_some(ProposeRequest { broker: Some(BrokerSession { id: self.id.0, epoch }), proposals })
    }

    fn review_one(&self, partition: &Partition, image: &Image, rules: Rules) -> Option<(i32, Change)> {
        if partition.log.offline_reason().is_some() {
            let state = image.topics.get(&partition.id.topic)?.partition(partition.id.index).ok()?;
            let can_go = state.keepers().any(|id| id == self.id) && state.keepers().count() > 1;
            return can_go.then_some((state.partition_epoch, Change::Damaged(true)));
        }
        // A lone replica, or one at rest, has nothing to ask, and need not wait for an append in progress.
        partition.as_leader(|leader| leader.followers().next().filter(|_| !leader.is_at_rest()))??;
        let _no_append = partition.changing.lock();
        let review = |leader: &mut Leader| {
            let change = match leader.review(rules, |id, epoch| image.is_current(id, epoch))? {
                Proposal::Successor(id) => Change::Successor(id.0),
                Proposal::InSync { joining, leaving } => Change::InSync(InSyncChange {
                    joining: joining.iter().map(|&(id, epoch)| BrokerSession { id: id.0, epoch }).collect(),
                    leaving: leaving.iter().map(|id| id.0).collect(),
                }),
            };
            Some((leader.terms().partition.partition_epoch, change))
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
