//! Sets each member's target, and moves partitions towards it: revoke, acknowledge, then assign.

use std::collections::BTreeSet;

use anabranch_api::internal::StoredGroup;
use anabranch_cluster::PartitionId;

use super::group::{Link, Member};
use super::{Edit, Shard};
use crate::assignor::Candidate;
use crate::model::{Hold, MemberEpoch, MemberId, Share, Time};
use crate::store::{Change, Record};

/// What changed, which tells whether a topic that is new to the group is older or newer than its subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Trigger {
    Members,
    Topics,
}

impl Shard {
    /// Works out the targets that joins and leaves have left to do. Call it before taking the records and notices
    /// for a write. All who came or went during the last write then share one pass over their group.
    pub fn settle(&mut self, now: Time) {
        for name in std::mem::take(&mut self.world.unsettled) {
            if self.groups.get(&name).is_some_and(|group| group.awaits_targets) {
                self.edit(&name, now, |edit| edit.retarget());
            }
        }
        if std::mem::take(&mut self.world.needs_probe) {
            self.world.records.push(Record::probe());
        }
    }
}

impl Edit<'_> {
    pub(super) fn rebalance(&mut self, trigger: Trigger, cause: String) {
        self.begin_epoch(trigger, cause);
        self.retarget();
    }

    /// A rebalance whose targets wait for [`Shard::settle`]. If only its start is stored, the next load finishes it.
    pub(super) fn rebalance_soon(&mut self, cause: String) {
        self.begin_epoch(Trigger::Members, cause);
        self.group.awaits_targets = true;
        self.world.unsettled.insert(self.name.clone());
    }

    fn begin_epoch(&mut self, trigger: Trigger, cause: String) {
        let epoch = self.group.epoch().saturating_add(1);
        tracing::info!(group = %self.name, epoch, "rebalancing: {cause}");
        let info =
            StoredGroup { epoch, rebalance_cause: cause, rebalance_time_ms: self.now.wall_ms, classic: None };
        self.write(Change::Info(Some(info)));
        self.survey_topics(trigger);
    }

    fn retarget(&mut self) {
        self.group.awaits_targets = false;
        for (id, target) in self.new_targets() {
            let share = Share { target, ..self.group.members[&id].share.clone() };
            self.advance(&id, share);
        }
        self.hand_out_unowned();
        self.schedule_expiry();
    }

    /// The members whose target should change, and those that have had no assignment yet.
    pub(super) fn new_targets(&self) -> Vec<(MemberId, Vec<PartitionId>)> {
        let mut subscriptions = Vec::new();
        let mut shares = Vec::new();
        let mut candidates = Vec::new();
        for interest in self.group.interests.values() {
            let Some(matches) = &interest.matches else { continue };
            for id in &interest.members {
                let Member { share, profile, .. } = &self.group.members[id];
                // What a member has not begun to read costs nothing to move.
                let (mut previous, awaited): (Vec<_>, Vec<_>) =
                    share.target.iter().partition(|p| share.reads(p));
                previous.extend(awaited);
                candidates.push(Candidate {
                    subscription: subscriptions.len(),
                    previous,
                    rank: (&profile.instance_id, id),
                });
                shares.push((id, share));
            }
            subscriptions.push(&matches.topics);
        }
        let targets = self.group.assignor().assign(&self.group.subscribed, &subscriptions, &candidates);
        let outdated = |share: &Share, target: &Vec<PartitionId>| {
            share.target != *target
                || share.epoch == MemberEpoch::default()
                || share.held.iter().any(|(p, hold)| hold.revoked.is_some() && !self.exists(p))
        };
        let changed = shares.into_iter().zip(targets).filter(|((_, share), target)| outdated(share, target));
        changed.map(|((id, _), target)| (id.clone(), target)).collect()
    }

    fn exists(&self, partition: &PartitionId) -> bool {
        self.world.image.topics.contains_key(&partition.topic)
    }

    /// As [`step`](Self::step), except that a member that polls takes its steps in its own heartbeats.
    pub(super) fn advance(&mut self, id: &MemberId, mut share: Share) {
        let profile = &self.group.members[id].profile;
        if profile.polls && !profile.away {
            share.held.retain(|partition, hold| hold.revoked.is_none() || self.exists(partition));
            self.store_share(id, share);
        } else {
            self.step(id, share);
        }
    }

    /// Takes `share` as far towards its target as it can go now, and stores it.
    pub(super) fn step(&mut self, id: &MemberId, mut share: Share) {
        let member = &self.group.members[id];
        let epoch = share.epoch.next().max(MemberEpoch(self.group.epoch()));
        let mut changed = share.epoch == MemberEpoch::default();
        let is_away = member.presence.link == Link::Away;
        share.held.retain(|partition, hold| {
            if hold.revoked.is_none() && share.target.binary_search(partition).is_err() {
                hold.revoked = Some(epoch);
                changed = true;
            }
            // Nobody need wait for a partition that is gone, or for a member that is not reading.
            hold.revoked.is_none() || !is_away && self.exists(partition)
        });
        for partition in &share.target {
            let is_free = self.group.owners.get(partition).is_none_or(|owner| owner == id);
            // An assignment says where to start. A member that polls asks for that itself, and is made to wait then.
            let is_settled = member.profile.polls || !self.group.is_pending(*partition);
            if is_free && is_settled && !share.held.contains_key(partition) {
                share.held.insert(*partition, Hold { assigned: epoch, revoked: None });
                changed = true;
            }
        }
        if changed {
            share.epoch = epoch;
        }
        if let Link::Open(stream) = member.presence.link
            && (changed || share.is_waiting() != member.share.is_waiting())
        {
            self.world.outdated.insert(stream);
        }
        self.store_share(id, share);
    }

    fn store_share(&mut self, id: &MemberId, share: Share) {
        if share != self.group.members[id].share {
            let is_revoking = share.is_revoking();
            self.write(Change::Share(id.clone(), Some(share)));
            if let Some(member) = self.group.members.get_mut(id) {
                let since = &mut member.presence.revoking_since_ms;
                *since = is_revoking.then(|| since.unwrap_or(self.now.steady_ms));
            }
            self.set_member_timer(id);
        }
    }

    /// The member has dropped what it had at `epoch`, and will start from the stored offsets, as a new owner does. It has
    /// not seen what it was given since, so a repeat of this changes nothing.
    pub(super) fn assign_again(&mut self, id: &MemberId, epoch: MemberEpoch) {
        let mut share = self.group.members[id].share.clone();
        let dropped = share.held.extract_if(.., |_, hold| hold.revoked.is_none() && hold.assigned <= epoch);
        if dropped.count() > 0 {
            share.epoch = share.epoch.next();
            self.step(id, share);
        }
    }

    /// The member has let go of whatever was revoked up to `epoch`.
    pub(super) fn release(&mut self, id: &MemberId, epoch: MemberEpoch) {
        self.release_where(id, |_, hold| hold.revoked.is_some_and(|revoked| revoked <= epoch));
    }

    pub(super) fn release_where(&mut self, id: &MemberId, let_go: impl Fn(&PartitionId, &Hold) -> bool) {
        let Some(member) = self.group.members.get_mut(id) else { return };
        let mut share = member.share.clone();
        let freed: Vec<_> = share
            .held
            .extract_if(.., |partition, hold| let_go(partition, hold))
            .map(|(partition, _)| partition)
            .collect();
        if freed.is_empty() {
            return;
        }
        // It gets its full time for a later revoke, which it could not begin on until now.
        member.presence.revoking_since_ms = None;
        self.step(id, share);
        self.hand_out(&freed);
    }

    /// Gives those of these partitions that have no owner to the members that they are meant for.
    pub(super) fn hand_out<'a>(&mut self, partitions: impl IntoIterator<Item = &'a PartitionId>) {
        let unowned = partitions.into_iter().filter(|partition| !self.group.owners.contains_key(partition));
        self.advance_all(unowned.filter_map(|partition| self.group.heirs.get(partition)).cloned().collect());
    }

    pub(super) fn hand_out_unowned(&mut self) {
        let unowned =
            self.group.heirs.iter().filter(|(partition, _)| !self.group.owners.contains_key(partition));
        self.advance_all(unowned.map(|(_, heir)| heir.clone()).collect());
    }

    fn advance_all(&mut self, members: BTreeSet<MemberId>) {
        for id in members {
            self.advance(&id, self.group.members[&id].share.clone());
        }
    }
}
