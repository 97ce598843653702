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

pub(crate) use self::review::{Proposal, Rules};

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
pub(crate) struct Terms {
    pub(crate) partition: Partition,
    pub(crate) image_version: u64,
    pub(crate) min_in_sync: usize,
    pub(crate) write_caching: bool,
}

impl Terms {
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
    chasing: Option<(Offset, u32)>,
    /// It is about to catch up, and the high watermark waits for it so that it can.
    closing: bool,
    ticks_in_sync: u32,
}

#[derive(Debug)]
pub(crate) struct Leader<T> {
    id: NodeId,
    terms: Terms,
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
    pub(crate) fn new(id: NodeId, terms: Terms, own: Progress, high_watermark: Offset) -> Self {
        assert!(high_watermark <= own.written, "a log's high watermark is past its end");
        let mut leader = Self {
            id,
            terms: terms.clone(),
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
        leader.set_terms(terms);
        leader
    }

    /// Takes newer terms of the same leader epoch.
    pub(crate) fn set_terms(&mut self, terms: Terms) {
        assert_eq!(terms.partition.leader_epoch, self.terms.partition.leader_epoch, "a leader has one epoch");
        assert!(terms.is_in_sync(self.id), "a leader is in sync");
        if terms.partition.successor.is_some() && terms.partition.successor != self.terms.partition.successor
        {
            self.ticks_until_handover = 0;
        }
        self.proposal.take_if(|_| terms.partition.partition_epoch != self.terms.partition.partition_epoch);
        self.followers.retain(|follower| terms.partition.replicas.contains(&follower.id));
        for &id in &terms.partition.replicas {
            if id != self.id && self.follower(id).is_none() {
                self.followers.push(Follower::new(id, None, self.epoch_start));
            }
        }
        for follower in &mut self.followers {
            if terms.is_in_sync(follower.id) != self.terms.is_in_sync(follower.id) {
                (follower.closing, follower.ticks_in_sync) = (false, 0);
            }
        }
        self.terms = terms;
    }

    pub(crate) fn terms(&self) -> &Terms {
        &self.terms
    }

    pub(crate) fn epoch(&self) -> LeaderEpoch {
        LeaderEpoch(self.terms.partition.leader_epoch)
    }

    pub(crate) fn high_watermark(&self) -> Offset {
        self.high_watermark
    }

    /// Whether no earlier leader can have shown a higher high watermark.
    pub(crate) fn is_settled(&self) -> bool {
        self.high_watermark >= self.epoch_start
    }

    pub(crate) fn can_commit(&self) -> bool {
        self.terms.partition.in_sync_replicas.len() >= self.terms.min_in_sync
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
        self.terms.is_in_sync(id)
            || matches!(&self.proposal, Some(Proposal::InSync { joining, .. }) if joins(joining))
    }

    /// Whether the metadata service may choose this follower to lead, as its log is now.
    pub(crate) fn counts_on(&self, id: NodeId) -> bool {
        self.may_be_in_sync(id) || self.terms.partition.leader_candidates().any(|keeper| keeper == id)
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
        follower.map(|follower| *follower = Follower { chasing: follower.chasing, ..fresh }).is_some()
    }

    /// Takes in a follower's report. `may_join` says that its broker is live in the session of its link.
    pub(crate) fn report(&mut self, id: NodeId, link: Link, progress: Progress, may_join: bool) {
        let (reached, end) = (self.terms.durable(progress), self.own.written);
        let Some(follower) = self.followers.iter_mut().find(|one| one.id == id && one.link == Some(link))
        else {
            return;
        };
        follower.progress = Some(progress);
        let (goal, ticks) = follower.chasing.unwrap_or((end, 0));
        if reached >= goal {
            let is_close = ticks <= CLOSE_TICKS || reached >= self.high_watermark;
            follower.closing =
                is_close && may_join && reached >= follower.joins_from && !self.terms.is_in_sync(id);
            follower.chasing = (reached < end).then_some((end, 0));
        } else {
            follower.chasing = Some((goal, ticks));
        }
    }

    /// Raises the high watermark as far as the logs allow, and says whether it moved.
    pub(crate) fn advance(&mut self, own: Progress) -> bool {
        assert!(own.synced <= own.written, "more is synced than written: {own:?}");
        self.own = own;
        let awaited =
            self.followers.iter().filter(|follower| follower.closing || self.may_be_in_sync(follower.id));
        let reached =
            awaited.map(|follower| self.reached(follower)).fold(Some(self.terms.durable(own)), Option::min);
        // Such a keeper may be elected, and would lack whatever was committed from here on.
        let is_held = self.terms.partition.has_candidates_outside_isr();
        let moves = self.can_commit() && !is_held && reached > Some(self.high_watermark);
        self.high_watermark = reached.filter(|_| moves).unwrap_or(self.high_watermark);
        moves
    }

    fn reached(&self, follower: &Follower) -> Option<Offset> {
        follower.progress.map(|progress| self.terms.durable(progress))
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
            .map(|follower| (follower.id, follower.progress, self.terms.is_in_sync(follower.id)))
    }

    /// Whether every in-sync follower has all that was appended.
    pub(crate) fn is_drained(&self) -> bool {
        let mut in_sync = self.followers.iter().filter(|follower| self.terms.is_in_sync(follower.id));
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
        Self { id, link, progress: None, joins_from, chasing: None, closing: false, ticks_in_sync: 0 }
    }
}
