//! Imposes the group's steering on the assignment that a classic group's leader makes.
//!
//! The coordinator shares the lanes itself, and takes out whatever is withheld. A cooperative member keeps reading
//! through a rebalance, and says in its JoinGroup what it owns. So a lane goes to another member only in a second
//! rebalance, once the first has taken it away (KIP-429).

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use anabranch_api::TopicId;
use anabranch_api::internal::{ClassicPhase, MemberIdentity, StoredClassicMember};
use anabranch_api::v1::{CommittedOffset, TopicPartitions};
use anabranch_cluster::image::Topic;
use anabranch_cluster::{Image, PartitionId};
use anabranch_record::Lanes;
use bytes::Bytes;

use super::consumer_protocol;
use crate::model::MemberId;
use crate::shard::Edit;
use crate::shard::group::Group;
use crate::shard::lanes::{Sharing, Steering};

/// How long the members' SyncGroup calls wait for a switch that is about to end. That saves them a rebalance.
const SWITCH_WAIT_MS: i64 = 2000;
/// In place of a hash: a member has yet to give something up, so another rebalance must follow.
const INCOMPLETE: u64 = 1;

type Shares = BTreeMap<MemberId, BTreeSet<PartitionId>>;

/// The leader's assignments, until they are stored.
#[derive(Debug)]
pub(super) struct Proposal {
    assignments: BTreeMap<String, Bytes>,
    until_ms: i64,
}

fn identified(topics: Vec<TopicPartitions>, image: &Image) -> BTreeSet<PartitionId> {
    let known =
        topics.into_iter().filter_map(|one| Some((*image.topic_ids.get(&one.topic)?, one.partitions)));
    known
        .flat_map(|(topic, indexes)| indexes.into_iter().map(move |index| PartitionId::new(topic, index)))
        .collect()
}

/// For a group that cannot be steered, and whose leader another group's rule has matched.
fn remove_lanes(assignment: &mut Bytes, image: &Image) {
    let assigned = consumer_protocol::assignment(assignment).unwrap_or_default();
    let mut topics = assigned.clone();
    for one in &mut topics {
        if let Some(topic) = image.topic(&one.topic).filter(|topic| topic.group_lanes.has_shown) {
            one.partitions.retain(|index| topic.check_partition(*index).is_ok());
        }
    }
    if topics != assigned {
        *assignment = consumer_protocol::with_partitions(assignment, &topics);
    }
}

impl Group {
    fn claimed_by(&self, member: &StoredClassicMember) -> Vec<TopicPartitions> {
        self.metadata_of(member).and_then(|metadata| consumer_protocol::owned(metadata)).unwrap_or_default()
    }

    fn assigned_to(&self, member: &StoredClassicMember) -> Vec<TopicPartitions> {
        consumer_protocol::assignment(&member.assignment)
            .filter(|_| self.has_classic_consumers())
            .unwrap_or_default()
    }

    /// Whether a member of this generation may have asked for metadata before the brokers showed the lanes. Sarama asks
    /// only before it joins, and would wait for ten minutes at an index that it has not heard of.
    fn may_not_know_lanes(&self) -> bool {
        let has_newcomer = || self.classic.members.values().any(|member| member.assignment.is_empty());
        self.classic.lanes_shown_in.is_some_and(|phase| phase != ClassicPhase::Stable || has_newcomer())
    }

    /// Once all members have joined, each reads only what it said it owns.
    pub(in crate::shard) fn classic_members_hold(&self, topic: &Topic) -> bool {
        let names = |topics: Vec<TopicPartitions>| topics.iter().any(|one| one.topic == topic.name);
        self.classic.members.values().any(|member| {
            names(self.claimed_by(member))
                || self.classic.proposal.is_none() && names(self.assigned_to(member))
        })
    }

    /// What a member was assigned, and what it may still be giving up.
    pub(in crate::shard) fn classic_holdings(&self, id: &MemberId, image: &Image) -> BTreeSet<PartitionId> {
        let member = &self.classic.members[id];
        identified([self.claimed_by(member), self.assigned_to(member)].concat(), image)
    }
}

impl Edit<'_> {
    /// The member, if it commits while a rebalance ends, and only for lanes that it said it owns when it joined. Those go
    /// to nobody else before the next rebalance. Kafka refuses such a commit, so a cooperative member that closes then
    /// has its last records read again.
    pub(in crate::shard) fn rejoining_owner(
        &self,
        who: &MemberIdentity,
        generation: i32,
        offsets: &[CommittedOffset],
    ) -> Option<MemberId> {
        let group = &*self.group;
        let is_late = generation == group.epoch() - 1
            || generation == group.epoch() && group.phase() == ClassicPhase::Completing;
        if !is_late || group.layouts.is_empty() {
            return None;
        }
        let id = self.identify(who).ok()?;
        let claimed = identified(group.claimed_by(&group.classic.members[&id]), &self.context.image);
        let is_own_lane = |asked: &CommittedOffset| {
            let topic = self.context.image.topic_ids.get(&asked.topic);
            let lane = topic.map(|topic| PartitionId::new(*topic, asked.partition));
            lane.is_some_and(|lane| group.lane(lane).is_some() && claimed.contains(&lane))
        };
        offsets.iter().all(is_own_lane).then_some(id)
    }

    /// Takes the leader's assignments. They are stored now, or when a switch has ended.
    pub(super) fn propose(&mut self, assignments: BTreeMap<String, Bytes>) {
        let until_ms = self
            .group
            .classic
            .proposal
            .as_ref()
            .map_or(self.now.steady_ms + SWITCH_WAIT_MS, |old| old.until_ms);
        self.group.classic.proposal = Some(Proposal { assignments, until_ms });
        self.steer();
    }

    pub(in crate::shard) fn steer_classic(&mut self) {
        if let Some(until_ms) = self.group.classic.proposal.as_ref().map(|proposal| proposal.until_ms) {
            if self.now.steady_ms < until_ms && self.is_about_to_switch() {
                return self.review_by(until_ms);
            }
            let Some(Proposal { mut assignments, .. }) = self.group.classic.proposal.take() else { return };
            let mut steering = 0;
            if self.group.reason_not_to_steer().is_none() {
                steering = self.impose_steering(&mut assignments);
            } else if self.group.has_classic_consumers() {
                assignments.values_mut().for_each(|bytes| remove_lanes(bytes, &self.context.image));
            }
            self.group.classic.steering_cause = None;
            self.store_assignments(&assignments, steering);
            return self.answer_syncs();
        }
        let imposed = self.group.classic_state().steering;
        let is_settled =
            self.group.phase() == ClassicPhase::Stable && self.group.classic.pending_sync.is_empty();
        let is_outdated = || imposed != self.steering_hash(false) && imposed != self.steering_hash(true);
        if is_settled && is_outdated() && self.group.reason_not_to_steer().is_none() {
            let cause = self.group.classic.steering_cause.take();
            self.prepare_rebalance(
                cause.unwrap_or_else(|| "the coordinator is moving partitions or lanes".to_owned()),
            );
        }
    }

    /// Whether a switch waits for other services, and not for a member.
    fn is_about_to_switch(&self) -> bool {
        self.group.plans.iter().any(|(id, plan)| {
            let source = &self.context.image.topics[id];
            let is_withheld = self.group.steering.withholds(&PartitionId::new(*id, 0));
            (plan.is_switching() || is_withheld)
                && !self.context.image.views_of(source).any(|view| self.has_owner(view))
        })
    }

    /// 0 if nothing is imposed. A leader that remembers lanes may not notice that their topic grows, so its group goes
    /// `with_counts`.
    fn steering_hash(&self, with_counts: bool) -> u64 {
        if !with_counts && self.group.steering == Steering::default() {
            return 0;
        }
        let mut hasher = DefaultHasher::new();
        self.group.steering.hash(&mut hasher);
        for topic in self
            .group
            .baselines
            .keys()
            .filter(|_| with_counts)
            .filter_map(|id| self.context.image.topics.get(id))
        {
            topic.partition_count().hash(&mut hasher);
        }
        hasher.finish().max(INCOMPLETE + 1)
    }

    /// Rewrites the assignments that the steering changes, and returns its hash.
    fn impose_steering(&mut self, assignments: &mut BTreeMap<String, Bytes>) -> u64 {
        let image = self.context.image.clone();
        let group = &*self.group;
        let has_shown_lanes =
            |id: &TopicId| image.topics.get(id).is_some_and(|topic| topic.group_lanes.has_shown);
        if group.steering == Steering::default()
            && group.controls.restarts.is_empty()
            && !group.baselines.keys().any(has_shown_lanes)
        {
            return 0;
        }
        let proposed_to =
            |id: &MemberId| assignments.get(&**id).and_then(|bytes| consumer_protocol::assignment(bytes));
        let proposed: Shares = group
            .classic
            .members
            .keys()
            .map(|id| (id.clone(), identified(proposed_to(id).unwrap_or_default(), &image)))
            .collect();

        // A leader that was shown lanes shares them out as partitions, though this group has none of them.
        let mut shared = group.steering.shared.clone();
        for id in proposed.values().flatten().filter(|id| has_shown_lanes(&id.topic)) {
            let layout = image.topics[&id.topic].layout(Lanes::ONE);
            if id.index >= layout.partitions {
                shared.entry(id.topic).or_insert_with(|| Sharing::of_partitions(layout));
            }
        }
        let with_counts = shared.len() > group.steering.shared.len();
        let mut shares = self.share(&proposed, &shared);
        let is_complete = self.withhold(&mut shares, &shared) && !self.group.may_not_know_lanes();
        self.group.classic.lanes_shown_in = None;
        let hash = if is_complete { self.steering_hash(with_counts) } else { INCOMPLETE };

        for (id, share) in shares.iter().filter(|(id, share)| proposed[*id] != **share) {
            // The leader may know of a topic that this coordinator has yet to hear of.
            let bytes = assignments.remove(&**id).unwrap_or_default();
            let mut topics = consumer_protocol::assignment(&bytes).unwrap_or_default();
            topics.retain(|one| !image.topic_ids.contains_key(&one.topic) && !self.group.steering.is_paused);
            topics.extend(crate::shard::by_topic(share, &image));
            assignments.insert(id.to_string(), consumer_protocol::with_partitions(&bytes, &topics));
        }
        let given: BTreeSet<_> = shares.values().flatten().collect();
        self.change_controls(|controls| {
            controls.restarts.retain(|id, _| !given.contains(id));
            controls.restarts.values_mut().for_each(|restart| restart.is_released = true);
        });
        hash
    }

    /// The leader's shares, with the coordinator's own for the topics in `shared`.
    fn share(&self, proposed: &Shares, shared: &BTreeMap<TopicId, Sharing>) -> Shares {
        let image = &self.context.image;
        let mut shares = proposed.clone();
        shares.values_mut().for_each(|share| share.retain(|id| !shared.contains_key(&id.topic)));
        let holdings: BTreeMap<_, _> =
            proposed.keys().map(|id| (id, self.group.classic_holdings(id, image))).collect();
        let mut readers = self.group.readers_of(image, |topic| shared.contains_key(&topic));
        for (&topic, sharing) in shared {
            let previous =
                |id: &MemberId| holdings[id].range(PartitionId::all_of(topic)).map(|one| one.index).collect();
            for (id, indexes) in
                sharing.share(image, topic, readers.remove(&topic).unwrap_or_default(), previous)
            {
                shares
                    .entry(id.clone())
                    .or_default()
                    .extend(indexes.into_iter().map(|index| PartitionId::new(topic, index)));
            }
        }
        shares
    }

    /// Takes out of the shares what no member may read yet. Returns false if a member's claim is in the way of any.
    fn withhold(&self, shares: &mut Shares, shared: &BTreeMap<TopicId, Sharing>) -> bool {
        let group = &*self.group;
        let mut claimants = BTreeMap::<PartitionId, Vec<&MemberId>>::new();
        for (id, member) in &group.classic.members {
            for claimed in identified(group.claimed_by(member), &self.context.image) {
                claimants.entry(claimed).or_default().push(id);
            }
        }
        let is_taken_away =
            |id: &PartitionId| group.steering.closes(id.topic) || group.steering.withholds(id);
        // A second reset could restore the same steering, whose hash would then call for no rebalance.
        let mut is_complete = group.steering.restarting.is_empty() && !claimants.keys().any(is_taken_away);
        // An index of another width, or of a topic that has since grown, shares keys with those that are given out now.
        let is_outdated = |id: &&PartitionId| {
            let topic = &self.context.image.topics[&id.topic];
            shared.contains_key(&id.topic)
                && group.lane(**id).is_none()
                && (group.wide_layout(id.topic).is_some() || topic.check_partition(id.index).is_err())
        };
        let outdated: BTreeSet<_> = claimants.keys().filter(is_outdated).map(|id| id.topic).collect();
        for (member, share) in shares {
            share.retain(|id| {
                let claimants = claimants.get(id).map_or(&[][..], Vec::as_slice);
                let is_restarting = group.controls.restarts.contains_key(id);
                let is_anothers =
                    shared.contains_key(&id.topic) && claimants.iter().any(|claimant| *claimant != member);
                let must_wait =
                    is_anothers || is_restarting && !claimants.is_empty() || outdated.contains(&id.topic);
                is_complete &= !must_wait;
                !must_wait && !is_taken_away(id)
            });
        }
        is_complete
    }
}
