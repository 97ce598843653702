//! Computes each member's target assignment and reconciles the member with it: revoke, acknowledge, assign (KIP-848).

use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::internal::StoredGroup;
use anabranch_cluster::PartitionId;

use super::group::{Link, Member};
use super::{Edit, Shard};
use crate::assignor::{Candidate, Racks};
use crate::model::{MemberAssignment, MemberEpoch, MemberId, Ownership, Time};
use crate::store::{Change, Record};

/// What changed, which tells whether a topic that is new to the group is older or newer than its subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Trigger {
    Members,
    Topics,
}

impl Shard {
    /// Computes the target assignments that joins and leaves have deferred. Call it before taking the records and
    /// notices for a write. The assignor then runs once for all members that joined or left during the last write.
    pub fn prepare_write(&mut self, now: Time) {
        for name in std::mem::take(&mut self.context.awaiting_targets) {
            if self.groups.get(&name).is_some_and(|group| group.awaits_targets) {
                self.edit(&name, now, |edit| edit.update_target_assignment());
            }
        }
        // Steering one group may change it so that it needs steering again, but no other.
        while let Some(name) = self.context.unsteered.pop_first() {
            if self.groups.contains_key(&name) {
                self.edit(&name, now, |edit| edit.steer());
            }
        }
        if std::mem::take(&mut self.context.needs_probe) {
            self.context.records.push(Record::probe());
        }
    }
}

impl Edit<'_> {
    pub(super) fn rebalance(&mut self, trigger: Trigger, cause: String) {
        self.bump_group_epoch(trigger, cause);
        self.update_target_assignment();
    }

    /// A rebalance whose targets wait for [`Shard::prepare_write`]. If only its start is stored, the next load
    /// finishes it.
    pub(super) fn rebalance_soon(&mut self, cause: String) {
        self.bump_group_epoch(Trigger::Members, cause);
        self.group.awaits_targets = true;
        self.context.awaiting_targets.insert(self.name.clone());
    }

    pub(super) fn bump_group_epoch(&mut self, trigger: Trigger, cause: String) {
        let epoch = self.group.epoch().saturating_add(1);
        tracing::info!(group = %self.name, epoch, "rebalancing: {cause}");
        let info = StoredGroup {
            epoch,
            rebalance_cause: cause,
            rebalance_time_ms: self.now.wall_ms,
            classic: None,
            share: false,
        };
        self.write(Change::Info(Some(info)));
        self.update_subscribed_topics(trigger);
    }

    fn update_target_assignment(&mut self) {
        if self.review() { self.assign_as_steered() } else { self.assign_targets() }
    }

    /// The steering has changed, so even a member whose target stays may have to give something up.
    pub(super) fn assign_as_steered(&mut self) {
        self.assign_targets();
        self.reconcile_or_defer_all(self.group.members.keys().cloned().collect());
    }

    fn assign_targets(&mut self) {
        self.group.awaits_targets = false;
        for (id, target) in self.compute_target_assignment() {
            let assignment = MemberAssignment { target, ..self.group.members[&id].assignment.clone() };
            self.reconcile_or_defer(&id, assignment);
        }
        self.assign_all_unowned();
        self.schedule_expiry();
    }

    /// The members whose target should change, and those that have had no assignment yet.
    pub(super) fn compute_target_assignment(&self) -> Vec<(MemberId, Vec<PartitionId>)> {
        let mut subscriptions = Vec::new();
        let mut assignments = Vec::new();
        let mut candidates = Vec::new();
        let mut racks = Vec::new();
        for subscribers in self.group.subscribers_by_subscription.values() {
            let Some(matches) = &subscribers.matches else { continue };
            for id in &subscribers.members {
                let Member { assignment, profile, .. } = &self.group.members[id];
                // What a member has not begun to read costs nothing to move.
                let (mut previous, awaited): (Vec<_>, Vec<_>) =
                    assignment.target.iter().partition(|p| assignment.reads(p));
                previous.extend(awaited);
                candidates.push(Candidate {
                    subscription: subscriptions.len(),
                    previous,
                    rank: (&profile.instance_id, id),
                });
                assignments.push((id, assignment));
                racks.push(profile.rack.as_str());
            }
            subscriptions.push(&matches.topics);
        }
        let steering = &self.group.steering;
        let mut counts = self.group.subscribed.clone();
        counts.retain(|topic, _| !steering.closes(*topic) && !steering.shared.contains_key(topic));
        let assignor = self.group.assignor();
        let mut targets = assignor.assign(&counts, &subscriptions, &candidates);
        if let Some(racks) = Racks::new(&self.context.image, &racks) {
            assignor.prefer_racks(&racks, &counts, &subscriptions, &candidates, &mut targets);
        }
        // A classic group's lanes are shared as its leader's assignment comes in.
        if !steering.shared.is_empty() && !assignments.is_empty() {
            let mut lanes = self.share_lanes();
            for ((id, _), target) in assignments.iter().zip(&mut targets) {
                target.extend(lanes.remove(id).unwrap_or_default());
                target.sort_unstable();
            }
        }
        let outdated = |assignment: &MemberAssignment, target: &Vec<PartitionId>| {
            assignment.target != *target
                || assignment.epoch == MemberEpoch::default()
                || assignment
                    .owned
                    .iter()
                    .any(|(p, ownership)| ownership.revoked.is_some() && !self.exists(p))
        };
        let changed = assignments
            .into_iter()
            .zip(targets)
            .filter(|((_, assignment), target)| outdated(assignment, target));
        changed.map(|((id, _), target)| (id.clone(), target)).collect()
    }

    /// Each member's target in the topics that are read in lanes.
    fn share_lanes(&self) -> BTreeMap<&MemberId, Vec<PartitionId>> {
        let steering = &self.group.steering;
        let is_open = |topic| steering.shared.contains_key(&topic) && !steering.closes(topic);
        let mut targets = BTreeMap::<_, Vec<_>>::new();
        for (topic, readers) in self.group.readers_of(&self.context.image, is_open) {
            let previous = |id: &MemberId| {
                let target = self.group.members[id].assignment.target.iter();
                target.filter(|one| one.topic == topic).map(|one| one.index).collect()
            };
            for (id, indexes) in steering.shared[&topic].share(&self.context.image, topic, readers, previous)
            {
                targets
                    .entry(id)
                    .or_default()
                    .extend(indexes.into_iter().map(|index| PartitionId::new(topic, index)));
            }
        }
        targets
    }

    fn exists(&self, partition: &PartitionId) -> bool {
        self.context.image.topics.contains_key(&partition.topic)
    }

    /// As [`reconcile`](Self::step), but a KIP-848 member is reconciled only in its own heartbeats.
    pub(super) fn reconcile_or_defer(&mut self, id: &MemberId, mut assignment: MemberAssignment) {
        let profile = &self.group.members[id].profile;
        if profile.uses_kafka_protocol && !profile.away {
            assignment
                .owned
                .retain(|partition, ownership| ownership.revoked.is_none() || self.exists(partition));
            self.store_assignment(id, assignment);
        } else {
            self.reconcile(id, assignment);
        }
    }

    /// Takes `assignment` as far towards its target as it can go now, and stores it.
    pub(super) fn reconcile(&mut self, id: &MemberId, mut assignment: MemberAssignment) {
        let member = &self.group.members[id];
        let epoch = assignment.epoch.next().max(MemberEpoch(self.group.epoch()));
        let mut changed = assignment.epoch == MemberEpoch::default();
        let steering = &self.group.steering;
        let is_away = member.liveness.link == Link::Away;
        assignment.owned.retain(|partition, ownership| {
            let must_go =
                assignment.target.binary_search(partition).is_err() || steering.withholds(partition);
            if ownership.revoked.is_none() && must_go {
                ownership.revoked = Some(epoch);
                changed = true;
            }
            // Nobody need wait for a partition that is gone, or for a member that is not reading.
            ownership.revoked.is_none() || !is_away && self.exists(partition)
        });
        for partition in &assignment.target {
            let is_free = self.group.owners.get(partition).is_none_or(|owner| owner == id);
            // A native assignment carries the committed offset, so it waits for pending offsets. A KIP-848 member
            // fetches the offset itself, and waits there (KIP-447).
            let may_start = member.profile.uses_kafka_protocol || !self.group.is_pending(*partition);
            if is_free
                && may_start
                && !steering.withholds(partition)
                && !assignment.owned.contains_key(partition)
            {
                assignment.owned.insert(*partition, Ownership { assigned: epoch, revoked: None });
                changed = true;
            }
        }
        if changed {
            assignment.epoch = epoch;
        }
        if let Link::Open(stream) = member.liveness.link
            && (changed || assignment.is_waiting() != member.assignment.is_waiting())
        {
            self.context.outdated.insert(stream);
        }
        self.store_assignment(id, assignment);
    }

    fn store_assignment(&mut self, id: &MemberId, assignment: MemberAssignment) {
        if assignment != self.group.members[id].assignment {
            let is_revoking = assignment.is_revoking();
            self.write(Change::Assignment(id.clone(), Some(assignment)));
            if let Some(member) = self.group.members.get_mut(id) {
                let since = &mut member.liveness.revoking_since_ms;
                *since = is_revoking.then(|| since.unwrap_or(self.now.steady_ms));
            }
            self.set_member_timer(id);
        }
    }

    /// The member has dropped what it had at `epoch`, and will start from the stored offsets, as a new owner does. It has
    /// not seen what it was given since, so a repeat of this changes nothing.
    pub(super) fn assign_again(&mut self, id: &MemberId, epoch: MemberEpoch) {
        let mut assignment = self.group.members[id].assignment.clone();
        let dropped = assignment
            .owned
            .extract_if(.., |_, ownership| ownership.revoked.is_none() && ownership.assigned <= epoch);
        if dropped.count() > 0 {
            assignment.epoch = assignment.epoch.next();
            self.reconcile(id, assignment);
        }
    }

    /// The member has let go of whatever was revoked up to `epoch`.
    pub(super) fn release(&mut self, id: &MemberId, epoch: MemberEpoch) {
        self.release_where(id, |_, ownership| ownership.revoked.is_some_and(|revoked| revoked <= epoch));
    }

    pub(super) fn release_where(&mut self, id: &MemberId, let_go: impl Fn(&PartitionId, &Ownership) -> bool) {
        let Some(member) = self.group.members.get_mut(id) else { return };
        let mut assignment = member.assignment.clone();
        let freed: Vec<_> = assignment
            .owned
            .extract_if(.., |partition, ownership| let_go(partition, ownership))
            .map(|(partition, _)| partition)
            .collect();
        if freed.is_empty() {
            return;
        }
        // The member could not start on a later revocation until now, so its timeout starts again.
        member.liveness.revoking_since_ms = None;
        self.reconcile(id, assignment);
        self.assign_released(&freed);
    }

    /// Assigns each of these partitions that has no owner to its target owner.
    pub(super) fn assign_released<'a>(&mut self, partitions: impl IntoIterator<Item = &'a PartitionId>) {
        let unowned = partitions.into_iter().filter(|partition| !self.group.owners.contains_key(partition));
        self.reconcile_or_defer_all(
            unowned.filter_map(|partition| self.group.target_owners.get(partition)).cloned().collect(),
        );
    }

    pub(super) fn assign_all_unowned(&mut self) {
        let unowned = self
            .group
            .target_owners
            .iter()
            .filter(|(partition, _)| !self.group.owners.contains_key(partition));
        self.reconcile_or_defer_all(unowned.map(|(_, target_owner)| target_owner.clone()).collect());
    }

    fn reconcile_or_defer_all(&mut self, members: BTreeSet<MemberId>) {
        for id in members {
            self.reconcile_or_defer(&id, self.group.members[&id].assignment.clone());
        }
    }
}
