//! One epoch of a partition's leadership: how far the followers have got, where the high watermark stands, which
//! appends wait for it, and what to ask of the metadata service.
//!
//! It does no I/O, and counts time in ticks, so a broker that was paused blames nobody for the pause. `T` is
//! whatever the caller needs to answer an append.

mod review;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use anabranch_api::NodeId;
use anabranch_cluster::image::Partition;
use anabranch_record::{LeaderEpoch, Offset};

pub(crate) use self::review::{Proposal, ReviewContext};

/// A follower that reaches where the leader's log ended at most this many ticks ago is about to catch up.
const CLOSE_TICKS: u32 = 4;

/// How far a log has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Progress {
    pub(crate) start: Offset,
    pub(crate) written: Offset,
    pub(crate) synced: Offset,
}

/// What the metadata says of the partition.
#[derive(Clone, Debug)]
pub(crate) struct LeaderAndIsr {
    pub(crate) partition: Partition,
    pub(crate) image_version: u64,
    pub(crate) min_in_sync: usize,
    pub(crate) write_caching: bool,
}

impl LeaderAndIsr {
    fn durable(&self, progress: Progress) -> Offset {
        if self.write_caching { progress.written } else { progress.synced }
    }

    fn is_in_sync(&self, id: NodeId) -> bool {
        self.partition.in_sync_replicas.contains(&id)
    }
}

/// One subscription of a follower. A later one is greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Link {
    pub(crate) broker_epoch: u64,
    pub(crate) subscription: u64,
}

#[derive(Clone, Debug)]
struct Follower {
    id: NodeId,
    link: Option<Link>,
    /// Absent until it has reported on this link.
    progress: Option<Progress>,
    /// It may not join the in-sync set before it has got this far.
    joins_from: Offset,
    /// While it is behind: an end that the leader's log has had, and for how many ticks the follower has lacked it.
    catching_up_to: Option<(Offset, u32)>,
    /// It is about to catch up, and the high watermark waits for it so that it can.
    is_about_to_join: bool,
    ticks_in_sync: u32,
}

#[derive(Debug)]
pub(crate) struct Leader<T> {
    id: NodeId,
    leader_and_isr: LeaderAndIsr,
    /// Where the log ended when this epoch began. An earlier leader's high watermark may have got that far.
    epoch_start: Offset,
    own: Progress,
    high_watermark: Offset,
    followers: Vec<Follower>,
    /// What has been asked for at the present partition epoch. It may be granted at any moment until that ends.
    proposal: Option<Proposal>,
    /// The successor for which appends are held up, and for how many ticks they have been.
    handing_over: Option<(NodeId, u32)>,
    ticks_until_handover: u32,
    /// For how long the metadata has counted on a replica that is out of sync.
    ticks_with_keepers_out_of_sync: u32,
    /// By the offset that each needs the high watermark to reach, lowest first.
    waiting: VecDeque<(Offset, T)>,
}

impl<T> Leader<T> {
    pub(crate) fn new(
        id: NodeId,
        leader_and_isr: LeaderAndIsr,
        own: Progress,
        high_watermark: Offset,
    ) -> Self {
        assert!(high_watermark <= own.written, "a log's high watermark is past its end");
        let mut leader = Self {
            id,
            leader_and_isr: leader_and_isr.clone(),
            epoch_start: own.written,
            own,
            high_watermark,
            followers: Vec::new(),
            proposal: None,
            handing_over: None,
            ticks_until_handover: 0,
            ticks_with_keepers_out_of_sync: 0,
            waiting: VecDeque::new(),
        };
        leader.set_leader_and_isr(leader_and_isr);
        leader
    }

    /// Takes a newer state of the same leader epoch.
    pub(crate) fn set_leader_and_isr(&mut self, leader_and_isr: LeaderAndIsr) {
        assert_eq!(
            leader_and_isr.partition.leader_epoch, self.leader_and_isr.partition.leader_epoch,
            "a leader has one epoch"
        );
        assert!(leader_and_isr.is_in_sync(self.id), "a leader is in sync");
        if leader_and_isr.partition.successor.is_some()
            && leader_and_isr.partition.successor != self.leader_and_isr.partition.successor
        {
            self.ticks_until_handover = 0;
        }
        self.proposal.take_if(|_| {
            leader_and_isr.partition.partition_epoch != self.leader_and_isr.partition.partition_epoch
        });
        self.followers.retain(|follower| leader_and_isr.partition.replicas.contains(&follower.id));
        for &id in &leader_and_isr.partition.replicas {
            if id != self.id && self.follower(id).is_none() {
                self.followers.push(Follower::new(id, None, self.epoch_start));
            }
        }
        for follower in &mut self.followers {
            if leader_and_isr.is_in_sync(follower.id) != self.leader_and_isr.is_in_sync(follower.id) {
                follower.is_about_to_join = false;
                follower.ticks_in_sync = 0;
            }
        }
        self.leader_and_isr = leader_and_isr;
    }

    pub(crate) fn leader_and_isr(&self) -> &LeaderAndIsr {
        &self.leader_and_isr
    }

    /// Whether every follower that is in sync has moved the start of its log to `offset`.
    pub(crate) fn has_started_everywhere(&self, offset: Offset) -> bool {
        let mut in_sync = self.followers().filter(|(_, _, in_sync)| *in_sync);
        in_sync.all(|(_, progress, _)| progress.is_some_and(|progress| progress.start >= offset))
    }

    pub(crate) fn epoch(&self) -> LeaderEpoch {
        LeaderEpoch(self.leader_and_isr.partition.leader_epoch)
    }

    pub(crate) fn high_watermark(&self) -> Offset {
        self.high_watermark
    }

    /// Whether no earlier leader can have shown a higher high watermark.
    pub(crate) fn has_current_high_watermark(&self) -> bool {
        self.high_watermark >= self.epoch_start
    }

    pub(crate) fn can_commit(&self) -> bool {
        self.leader_and_isr.partition.in_sync_replicas.len() >= self.leader_and_isr.min_in_sync
    }

    pub(crate) fn takes_appends(&self) -> bool {
        self.handing_over.is_none()
    }

    fn follower(&self, id: NodeId) -> Option<&Follower> {
        self.followers.iter().find(|follower| follower.id == id)
    }

    pub(crate) fn is_linked(&self, id: NodeId, link: Link) -> bool {
        self.follower(id).is_some_and(|follower| follower.link == Some(link))
    }

    /// Whether the follower is in the in-sync set, or may be by now.
    pub(crate) fn may_be_in_sync(&self, id: NodeId) -> bool {
        let joins = |joining: &[(NodeId, u64)]| joining.iter().any(|(joiner, _)| *joiner == id);
        self.leader_and_isr.is_in_sync(id)
            || matches!(&self.proposal, Some(Proposal::InSync { joining, .. }) if joins(joining))
    }

    /// Whether the metadata service may choose this follower to lead, as its log is now.
    pub(crate) fn counts_on(&self, id: NodeId) -> bool {
        self.may_be_in_sync(id)
            || self.leader_and_isr.partition.leader_candidates().any(|keeper| keeper == id)
    }

    pub(crate) fn possible_successors(&self) -> impl Iterator<Item = NodeId> {
        self.followers.iter().map(|follower| follower.id).filter(|id| self.counts_on(*id))
    }

    /// Whether it has asked for a follower to lead, which may then do so at any moment.
    pub(crate) fn has_named_successor(&self) -> bool {
        matches!(self.proposal, Some(Proposal::Successor(_)))
    }

    /// Forgets what a follower has reported, unless it has a later link than this one.
    pub(crate) fn link(&mut self, id: NodeId, link: Link, joins_from: Offset) -> bool {
        let follower =
            self.followers.iter_mut().find(|follower| follower.id == id && follower.link <= Some(link));
        let fresh = Follower::new(id, Some(link), joins_from.max(self.epoch_start));
        // One that only ever subscribes again still counts as lagging.
        follower
            .map(|follower| *follower = Follower { catching_up_to: follower.catching_up_to, ..fresh })
            .is_some()
    }

    /// Takes in a follower's report. `may_join` says that its broker is live in the session of its link.
    pub(crate) fn report(&mut self, id: NodeId, link: Link, progress: Progress, may_join: bool) {
        let reached = self.leader_and_isr.durable(progress);
        let end = self.own.written;
        let Some(follower) = self.followers.iter_mut().find(|one| one.id == id && one.link == Some(link))
        else {
            return;
        };
        follower.progress = Some(progress);
        let (goal, ticks) = follower.catching_up_to.unwrap_or((end, 0));
        if reached >= goal {
            let is_close = ticks <= CLOSE_TICKS || reached >= self.high_watermark;
            follower.is_about_to_join =
                is_close && may_join && reached >= follower.joins_from && !self.leader_and_isr.is_in_sync(id);
            follower.catching_up_to = (reached < end).then_some((end, 0));
        } else {
            follower.catching_up_to = Some((goal, ticks));
        }
    }

    /// Raises the high watermark as far as the logs allow, and says whether it moved.
    pub(crate) fn advance(&mut self, own: Progress) -> bool {
        assert!(own.synced <= own.written, "more is synced than written: {own:?}");
        self.own = own;
        let awaited = self
            .followers
            .iter()
            .filter(|follower| follower.is_about_to_join || self.may_be_in_sync(follower.id));
        let reached = awaited
            .map(|follower| self.reached(follower))
            .fold(Some(self.leader_and_isr.durable(own)), Option::min);
        // Such a keeper may be elected, and would lack whatever was committed from here on.
        let is_held = self.leader_and_isr.partition.has_candidates_outside_isr();
        let moves = self.can_commit() && !is_held && reached > Some(self.high_watermark);
        self.high_watermark = reached.filter(|_| moves).unwrap_or(self.high_watermark);
        moves
    }

    fn reached(&self, follower: &Follower) -> Option<Offset> {
        follower.progress.map(|progress| self.leader_and_isr.durable(progress))
    }

    /// Every replica has synced the records before this offset.
    pub(crate) fn replicated_offset(&self) -> Offset {
        let synced = |follower: &Follower| self.reached(follower).unwrap_or(Offset::ZERO);
        self.followers.iter().map(synced).min().unwrap_or(Offset::MAX)
    }

    /// What each follower has reported, and whether it is in sync.
    pub(crate) fn followers(&self) -> impl Iterator<Item = (NodeId, Option<Progress>, bool)> {
        self.followers
            .iter()
            .map(|follower| (follower.id, follower.progress, self.leader_and_isr.is_in_sync(follower.id)))
    }

    /// The followers that a consumer may be sent to: those that are in sync, have reported, and are keeping up.
    pub(crate) fn read_replicas(&self) -> impl Iterator<Item = NodeId> {
        let is_fit = |follower: &&Follower| {
            self.leader_and_isr.is_in_sync(follower.id)
                && follower.progress.is_some()
                && follower.lag_ticks() <= CLOSE_TICKS
        };
        self.followers.iter().filter(is_fit).map(|follower| follower.id)
    }

    /// Whether every in-sync follower has all that was appended.
    pub(crate) fn is_drained(&self) -> bool {
        let mut in_sync =
            self.followers.iter().filter(|follower| self.leader_and_isr.is_in_sync(follower.id));
        self.waiting.is_empty() && in_sync.all(|follower| self.reached(follower) >= Some(self.own.written))
    }

    /// Holds an append until the high watermark reaches `end`.
    pub(crate) fn wait(&mut self, end: Offset, append: T) {
        // A duplicate waits for its original, which may lie before others.
        let place = self.waiting.partition_point(|(waits_for, _)| *waits_for <= end);
        self.waiting.insert(place, (end, append));
    }

    /// The next append that the high watermark has passed.
    pub(crate) fn pop_committed(&mut self) -> Option<T> {
        self.waiting.pop_front_if(|(end, _)| *end <= self.high_watermark).map(|(_, append)| append)
    }

    pub(crate) fn abandon(&mut self) -> impl Iterator<Item = T> {
        self.waiting.drain(..).map(|(_, append)| append)
    }
}

impl Follower {
    fn new(id: NodeId, link: Option<Link>, joins_from: Offset) -> Self {
        Self {
            id,
            link,
            progress: None,
            joins_from,
            catching_up_to: None,
            is_about_to_join: false,
            ticks_in_sync: 0,
        }
    }

    fn lag_ticks(&self) -> u32 {
        self.catching_up_to.map_or(0, |(_, ticks)| ticks)
    }
}
