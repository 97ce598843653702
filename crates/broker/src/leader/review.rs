//! What a leader asks of the metadata service: changes to its in-sync set, leave to go on alone, and a successor.

use anabranch_api::NodeId;

use super::{CLOSE_TICKS, Follower, Leader};

/// How long a preferred replica must have been in sync before it is given the lead.
const STEADY_TICKS: u32 = 20;
/// How long appends are held up for a handover, and how long to wait before trying again.
const HANDOVER_TICKS: u32 = 4;
const HANDOVER_PAUSE_TICKS: u32 = 60;
/// How long an idle partition goes on counting on a replica that is away. The brokers of a cluster that is being shut
/// down stop within this time, and either of the last two can then lead.
const RELEASE_TICKS: u32 = 120;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Proposal {
    /// Each joiner comes with its broker's epoch.
    InSync {
        joining: Vec<(NodeId, u64)>,
        leaving: Vec<NodeId>,
    },
    /// To commit without the replicas that may lead and are out of sync.
    Release,
    Successor(NodeId),
}

/// The cluster's settings for leaders, and how their broker stands.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReviewContext<'a> {
    pub(crate) max_lag_ticks: u32,
    pub(crate) returns_to_preferred: bool,
    pub(crate) reaches_metadata: bool,
    pub(crate) full_disks: &'a [NodeId],
    /// The version of the metadata that the data directory has recorded.
    pub(crate) stored_version: u64,
}

impl<T> Leader<T> {
    /// A follower lags only while there is something that it lacks, so an idle partition needs no heartbeats.
    pub(crate) fn tick(&mut self) {
        for follower in &mut self.followers {
            let reached = follower.progress.map(|progress| self.leader_and_isr.durable(progress));
            follower.catching_up_to = match follower.catching_up_to {
                Some((goal, ticks)) if reached < Some(goal) => Some((goal, ticks.saturating_add(1))),
                _ => (reached < Some(self.own.written)).then_some((self.own.written, 0)),
            };
            follower.is_about_to_join &= follower.lag_ticks() <= CLOSE_TICKS;
            follower.ticks_in_sync = follower.ticks_in_sync.saturating_add(1);
        }
        self.ticks_until_handover = self.ticks_until_handover.saturating_sub(1);
        self.handing_over = self.handing_over.map(|(successor, ticks)| (successor, ticks + 1));
        // A successor that has been proposed may lead already, and would lack whatever was appended here.
        if !self.has_named_successor() {
            self.give_up_late_handover();
        }
        let is_held = self.leader_and_isr.partition.has_candidates_outside_isr();
        self.ticks_with_keepers_out_of_sync =
            if is_held { self.ticks_with_keepers_out_of_sync.saturating_add(1) } else { 0 };
    }

    fn give_up_late_handover(&mut self) {
        if self.handing_over.take_if(|(_, ticks)| *ticks > HANDOVER_TICKS).is_some() {
            self.proposal.take_if(|proposal| matches!(proposal, Proposal::Successor(_)));
            self.ticks_until_handover = HANDOVER_PAUSE_TICKS;
        }
    }

    /// Whether enough replicas are in sync to commit, and it is time to stop counting on the others.
    pub(crate) fn wants_release(&self) -> bool {
        self.leader_and_isr.partition.has_candidates_outside_isr()
            && self.can_commit()
            && (self.own.written > self.high_watermark
                || self.ticks_with_keepers_out_of_sync >= RELEASE_TICKS)
    }

    /// Whether ticks and reviews would do nothing, for as long as nothing else is done to it.
    pub(crate) fn is_idle(&self) -> bool {
        let is_level = |follower: &Follower| {
            self.leader_and_isr.is_in_sync(follower.id)
                && self.reached(follower) >= Some(self.own.written)
                && follower.catching_up_to.is_none()
                && follower.ticks_in_sync >= STEADY_TICKS
        };
        let partition = &self.leader_and_isr.partition;
        self.followers.iter().all(is_level)
            && (self.high_watermark == self.own.written && self.waiting.is_empty())
            && (partition.replicas.first() == Some(&self.id) && !partition.is_moving())
            && partition.successor.is_none()
            && (self.proposal.is_none() && self.handing_over.is_none() && self.ticks_until_handover == 0)
    }

    /// Whether [`review`](Self::review) may have something new, ahead of the next tick.
    pub(crate) fn wants_review(&self) -> bool {
        self.proposal.is_none()
            && (self
                .followers
                .iter()
                .any(|follower| follower.is_about_to_join && self.has_caught_up(follower))
                || self.handing_over.is_some() && self.is_drained()
                || self.wants_release())
    }

    fn has_caught_up(&self, follower: &Follower) -> bool {
        self.reached(follower) >= Some(self.high_watermark.max(follower.joins_from))
    }

    /// What to ask for at the present partition epoch. No append may be in progress.
    pub(crate) fn review(
        &mut self,
        context: ReviewContext<'_>,
        is_current: impl Fn(NodeId, u64) -> bool,
    ) -> Option<&Proposal> {
        let session = |follower: &Follower| {
            follower
                .link
                .map(|link| (follower.id, link.broker_epoch))
                .filter(|(id, epoch)| is_current(*id, *epoch))
        };
        self.followers
            .iter_mut()
            .for_each(|follower| follower.is_about_to_join &= session(follower).is_some());
        // The partition must not stand still for as long as the quorum is lost.
        if !context.reaches_metadata {
            self.give_up_late_handover();
        }
        if self.proposal.is_some() {
            return self.proposal.as_ref();
        }
        let is_lagging = |follower: &&Follower| {
            let is_full = context.full_disks.contains(&follower.id);
            follower.lag_ticks()
                >= if is_full { CLOSE_TICKS.min(context.max_lag_ticks) } else { context.max_lag_ticks }
        };
        let inside = |one: &&Follower| self.leader_and_isr.is_in_sync(one.id);
        let outside = |one: &&Follower| !self.leader_and_isr.is_in_sync(one.id);
        let leaving: Vec<_> =
            self.followers.iter().filter(inside).filter(is_lagging).map(|one| one.id).collect();
        // Below the minimum the high watermark stands still, so having reached it shows no sign of life.
        let is_ready = |follower: &&Follower| {
            self.has_caught_up(follower) && follower.lag_ticks() < CLOSE_TICKS.min(context.max_lag_ticks)
        };
        let joining: Vec<_> =
            self.followers.iter().filter(outside).filter(is_ready).filter_map(session).collect();
        if !joining.is_empty() || !leaving.is_empty() {
            return Some(self.proposal.insert(Proposal::InSync { joining, leaving }));
        }
        // Once the directory has recorded that the others left, any copy of it that lacks their records is noticed.
        if self.wants_release() && context.stored_version >= self.leader_and_isr.image_version {
            return Some(self.proposal.insert(Proposal::Release));
        }
        for follower in self
            .followers
            .iter_mut()
            .filter(|follower| follower.lag_ticks() >= CLOSE_TICKS.min(context.max_lag_ticks))
        {
            follower.is_about_to_join = false;
        }
        if self.handing_over.is_none() && self.ticks_until_handover == 0 && context.reaches_metadata {
            self.handing_over = self.successor(context).map(|successor| (successor, 0));
        }
        self.handing_over.take_if(|(successor, _)| !self.leader_and_isr.is_in_sync(*successor));
        let (successor, _) = self.handing_over.filter(|_| self.is_drained())?;
        Some(self.proposal.insert(Proposal::Successor(successor)))
    }

    /// The replica that ought to lead instead, if it is ready to.
    fn successor(&self, context: ReviewContext<'_>) -> Option<NodeId> {
        let partition = &self.leader_and_isr.partition;
        let is_ready = |id: &NodeId| {
            self.leader_and_isr.is_in_sync(*id) && self.follower(*id).is_some_and(|one| one.lag_ticks() <= 1)
        };
        let has_room = |id: &NodeId| !context.full_disks.contains(id);
        if partition.successor.is_some() {
            partition.successor.filter(is_ready)
        } else if !self.can_commit() {
            None
        } else if !has_room(&self.id) && partition.target_replicas().any(|id| has_room(&id) && is_ready(&id))
        {
            partition.target_replicas().filter(has_room).find(is_ready)
        } else if partition.removing_replicas.contains(&self.id) {
            let has_arrived = partition.adding_replicas.iter().all(|id| self.leader_and_isr.is_in_sync(*id));
            partition.target_replicas().find(is_ready).filter(|_| has_arrived)
        } else {
            let is_steady =
                |id: &NodeId| self.follower(*id).is_some_and(|one| one.ticks_in_sync >= STEADY_TICKS);
            partition
                .replicas
                .first()
                .copied()
                .filter(|id| context.returns_to_preferred && has_room(id) && is_ready(id) && is_steady(id))
        }
    }
}
