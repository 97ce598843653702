//! Deadlines: members that have gone quiet, and offsets, request ids and groups past their retention.

use std::collections::BTreeMap;

use anabranch_api::REDRIVE_GROUP_PREFIX;
use anabranch_api::internal::StoredOffset;
use anabranch_cluster::PartitionId;

use super::group::{Link, Member, TopicsInUse};
use super::pending::ENDED_TRANSACTION_RETENTION_MS;
use super::rebalance::Trigger;
use super::{Edit, Shard};
use crate::model::{GroupName, GroupTransaction, MemberId, Time};
use crate::store::Change;

/// How long a member that is not static has to come back after its stream breaks.
const GRACE_MS: i64 = 3000;
const COMPLETED_REQUEST_RETENTION_MS: i64 = 15 * 60_000;
/// Kafka's `offsets.retention.check.interval.ms`, for which it too still shows a group whose last offset was deleted.
const UNUSED_GROUP_RETENTION_MS: i64 = 10 * 60_000;
/// Expiry looks at all of a group's offsets, so it runs no more often than this.
const EXPIRY_INTERVAL_MS: i64 = 1000;
/// The steady clock stops while a machine sleeps, so a distant expiry is worked out afresh this often.
const LONGEST_EXPIRY_WAIT_MS: i64 = 3_600_000;

/// What a group has asked to be woken for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    /// The first deadline of a member of a consumer group.
    Member(MemberId),
    /// The end of a classic member's session, or of a pending member's time to join.
    Session(MemberId),
    /// The end of a classic group's wait for joins or for syncs.
    Phase,
    /// The end of the session of a share group's member.
    ShareMember(MemberId),
    Expiry,
    /// The next review of the group's lanes.
    Steering,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timeout {
    Disconnected,
    Silent,
    KeptPartitions,
}

impl Member {
    fn deadline(&self) -> (i64, Timeout) {
        let profile = &self.profile;
        let liveness = &self.liveness;
        let mut first = (liveness.heard_ms + i64::from(profile.session_timeout_ms), Timeout::Silent);
        if let Link::Broken { at_ms } = liveness.link
            && !self.is_static()
        {
            first = first.min((at_ms + GRACE_MS, Timeout::Disconnected));
        }
        if let Some(since_ms) = liveness.revoking_since_ms {
            first = first.min((since_ms + i64::from(profile.progress_timeout_ms), Timeout::KeptPartitions));
        }
        first
    }

    fn fault(&self) -> String {
        match self.deadline().1 {
            Timeout::Disconnected => "lost its connection".to_owned(),
            Timeout::Silent => format!("was not heard from for {} ms", self.profile.session_timeout_ms),
            Timeout::KeptPartitions => {
                format!("kept a revoked partition for {} ms", self.profile.progress_timeout_ms)
            }
        }
    }
}

impl GroupTransaction {
    fn expiry(&self) -> Option<i64> {
        Some(self.end_time_ms?.saturating_add(ENDED_TRANSACTION_RETENTION_MS))
    }
}

impl Shard {
    /// When [`tick`](Self::tick) next has work, by the steady clock.
    pub(crate) fn next_deadline_ms(&self) -> Option<i64> {
        self.context.timers.first().map(|(at_ms, ..)| *at_ms)
    }

    pub fn tick(&mut self, now: Time) {
        let mut due = BTreeMap::<GroupName, Vec<Timer>>::new();
        for (_, name, timer) in self.context.timers.iter().take_while(|(at_ms, ..)| *at_ms <= now.steady_ms) {
            due.entry(name.clone()).or_default().push(timer.clone());
        }
        for (name, timers) in due {
            self.edit(&name, now, |edit| edit.fire(&timers));
        }
    }
}

impl Edit<'_> {
    fn fire(&mut self, timers: &[Timer]) {
        let mut causes = Vec::new();
        for timer in timers {
            if let Timer::Member(id) = timer {
                causes.push(self.evict(id, &self.group.members[id].fault()));
            }
        }
        match &causes[..] {
            [] => {}
            [cause] => self.rebalance(Trigger::Members, cause.clone()),
            [cause, others @ ..] => {
                self.rebalance(Trigger::Members, format!("{cause}, and {} more timed out", others.len()))
            }
        }
        for timer in timers {
            // One that fired before it may have stopped it or put it off.
            if self.group.timers.get(timer).is_some_and(|at_ms| *at_ms <= self.now.steady_ms) {
                self.set_timer(timer.clone(), None);
                match timer {
                    Timer::Member(_) => {}
                    Timer::Session(id) => self.end_session(id),
                    Timer::Phase => self.end_phase(),
                    Timer::ShareMember(id) => self.remove_share_member(id, "missed its session timeout"),
                    Timer::Expiry => self.expire(),
                    Timer::Steering => self.steer_soon(),
                }
            }
        }
    }

    /// Starts, moves or stops a timer.
    pub(super) fn set_timer(&mut self, timer: Timer, at_ms: Option<i64>) {
        if let Some(old_ms) = self.group.timers.remove(&timer) {
            self.context.timers.remove(&(old_ms, self.name.clone(), timer.clone()));
        }
        if let Some(at_ms) = at_ms {
            self.group.timers.insert(timer.clone(), at_ms);
            self.context.timers.insert((at_ms, self.name.clone(), timer));
        }
    }

    pub(super) fn set_member_timer(&mut self, id: &MemberId) {
        let at_ms = self.group.members.get(id).map(|member| member.deadline().0);
        self.set_timer(Timer::Member(id.clone()), at_ms);
    }

    /// Makes sure that expiry runs by `wall_ms`. Running early does no harm.
    pub(super) fn expire_by(&mut self, wall_ms: i64) {
        let wait_ms =
            wall_ms.saturating_sub(self.now.wall_ms).clamp(EXPIRY_INTERVAL_MS, LONGEST_EXPIRY_WAIT_MS);
        let at_ms = self.now.steady_ms + wait_ms;
        if self.group.timers.get(&Timer::Expiry).is_none_or(|set_ms| at_ms < *set_ms) {
            self.set_timer(Timer::Expiry, Some(at_ms));
        }
    }

    pub(super) fn schedule_expiry(&mut self) {
        let in_use = self.group.topics_in_use(&self.context.image);
        let offsets = self
            .group
            .offsets
            .iter()
            .filter_map(|(partition, offset)| self.offset_expiry(partition, offset, &in_use));
        let completed_requests = self
            .group
            .completed_requests
            .values()
            .map(|completed| completed.time_ms.saturating_add(COMPLETED_REQUEST_RETENTION_MS));
        let ended = self.group.transactions.values().filter_map(GroupTransaction::expiry);
        // A deleted topic can take a group's last offset at any time, so look in now and then regardless.
        let first_ms = offsets
            .chain(completed_requests)
            .chain(ended)
            .chain(self.group_expiry(self.now.wall_ms.saturating_add(UNUSED_GROUP_RETENTION_MS)))
            .min()
            .unwrap_or(i64::MAX);
        self.expire_by(first_ms);
    }

    /// When the last member went, if there was one and there is none now.
    fn empty_since(&self) -> Option<i64> {
        let info = self.group.info.as_ref().filter(|info| info.epoch > 0 && self.group.member_count() == 0);
        info.map(|info| info.rebalance_time_ms)
    }

    fn offset_expiry(
        &self,
        partition: &PartitionId,
        offset: &StoredOffset,
        in_use: &TopicsInUse,
    ) -> Option<i64> {
        let from_ms = self.empty_since().map_or(offset.time_ms, |since_ms| since_ms.max(offset.time_ms));
        let is_kept = in_use.has(partition.topic) || self.is_redrive_of(partition);
        (!is_kept).then(|| from_ms.saturating_add(self.context.retention_ms))
    }

    /// A redrive that had lost its offsets would send every dead letter again.
    fn is_redrive_of(&self, partition: &PartitionId) -> bool {
        let topic = self.name.strip_prefix(REDRIVE_GROUP_PREFIX);
        topic.is_some_and(|topic| self.context.image.topic_ids.get(topic) == Some(&partition.topic))
    }

    /// When a group that holds nothing goes. One that never had a member goes at `unused_at_ms`. As in Kafka, a share
    /// group stays until it is deleted.
    fn group_expiry(&self, unused_at_ms: i64) -> Option<i64> {
        let group = &*self.group;
        let is_bare = group.info.is_some()
            && !group.is_share()
            && group.member_count() == 0
            && group.offsets.is_empty()
            && group.pending.is_empty();
        let after_members = |since_ms: i64| since_ms.saturating_add(self.context.retention_ms);
        is_bare.then(|| self.empty_since().map_or(unused_at_ms, after_members))
    }

    fn expire(&mut self) {
        if self.now.wall_is_doubted {
            return self.expire_by(self.now.wall_ms);
        }
        let now_ms = self.now.wall_ms;
        let in_use = self.group.topics_in_use(&self.context.image);
        let is_due = |at_ms: Option<i64>| at_ms.is_some_and(|at_ms| at_ms <= now_ms);
        let expired: Vec<_> = self
            .group
            .offsets
            .iter()
            .filter(|(partition, offset)| is_due(self.offset_expiry(partition, offset, &in_use)))
            .map(|(partition, _)| *partition)
            .collect();
        let completed_requests =
            self.group.completed_requests.iter().filter(|(_, completed)| {
                is_due(completed.time_ms.checked_add(COMPLETED_REQUEST_RETENTION_MS))
            });
        let ended = self.group.transactions.iter().filter(|(_, transaction)| is_due(transaction.expiry()));
        let removals: Vec<_> = completed_requests
            .map(|(id, _)| Change::CompletedRequest(id.clone(), None))
            .chain(ended.map(|(producer, _)| Change::Transaction(*producer, None)))
            .collect();
        expired.iter().for_each(|partition| self.remove_offset(*partition));
        removals.into_iter().for_each(|change| self.write(change));
        self.raise_baselines_past(&expired);
        if is_due(self.group_expiry(now_ms)) {
            self.remove_group();
        }
        self.schedule_expiry();
    }
}
