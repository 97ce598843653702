//! One group's state, and the only code that changes its durable part.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anabranch_api::internal::{
    StoredCompletedRequest, StoredGroup, StoredLastCommit, StoredLayout, StoredMember, StoredOffset,
};
use anabranch_api::{Error, ErrorCode, TopicId};
use anabranch_cluster::{Image, LaneId, PartitionId};
use anabranch_record::ProducerId;

use super::classic::Classic;
use super::expiry::Timer;
use super::group_type::GroupType;
use super::heartbeats::AWAY;
use super::lanes::{Plan, SeenCommits, Steering};
use super::share::Share;
use crate::assignor::Assignor;
use crate::model::{Controls, GroupTransaction, MemberAssignment, MemberEpoch, MemberId, StreamId};
use crate::store::Change;
use crate::subscription::{Matches, Subscription};

#[derive(Debug, Default)]
pub(super) struct Group {
    /// Absent once the group is deleted, while its completed requests are remembered.
    pub(super) info: Option<StoredGroup>,
    /// The members of a consumer group. While there are any, `classic` has none.
    pub(super) members: BTreeMap<MemberId, Member>,
    pub(super) classic: Classic,
    pub(super) share: Share,
    /// Of stored partitions, and of the partitions of lane topics.
    pub(super) offsets: BTreeMap<PartitionId, StoredOffset>,
    pub(super) layouts: BTreeMap<TopicId, StoredLayout>,
    pub(super) lane_offsets: BTreeMap<(TopicId, LaneId), StoredOffset>,
    pub(super) controls: Controls,
    /// A topic's partitions from this index on were added after the group first used the topic.
    pub(super) baselines: BTreeMap<TopicId, i32>,
    /// The mirrored topics that it has read here.
    pub(super) own_topics: BTreeSet<TopicId>,
    pub(super) completed_requests: BTreeMap<String, StoredCompletedRequest>,
    pub(super) transactions: BTreeMap<ProducerId, GroupTransaction>,
    /// Each partition that has a pending transactional offset, with the producer of that offset.
    pub(super) pending: BTreeSet<(PartitionId, ProducerId)>,

    // These four follow from the members.
    pub(super) owners: BTreeMap<PartitionId, MemberId>,
    pub(super) target_owners: BTreeMap<PartitionId, MemberId>,
    pub(super) instances: BTreeMap<String, MemberId>,
    pub(super) subscribers_by_subscription: BTreeMap<Arc<Subscription>, Subscribers>,

    /// The topics subscribed to, with their partition counts, as of the last rebalance or load.
    pub(super) subscribed: BTreeMap<TopicId, usize>,
    /// Members have come or gone since the targets were worked out.
    pub(super) awaits_targets: bool,
    /// By stored topic.
    pub(super) plans: BTreeMap<TopicId, Plan>,
    pub(super) seen_commits: SeenCommits,
    pub(super) steering: Steering,
    /// For each offset that was committed again as it was, the wall time of its first commit.
    pub(super) unmoved_since_ms: BTreeMap<PartitionId, i64>,
    /// For each mirrored topic, when consumers were last about to go on from its offsets, by the steady clock.
    pub(super) fresh_imports_ms: BTreeMap<TopicId, i64>,
    /// When each of its timers is due, by the steady clock.
    pub(super) timers: BTreeMap<Timer, i64>,
}

/// The topics whose offsets a group's members need. `None` is for members that do not tell, and so means all.
#[derive(Debug)]
pub(super) struct TopicsInUse(Option<BTreeSet<TopicId>>);

impl TopicsInUse {
    pub(super) fn has(&self, topic: TopicId) -> bool {
        self.0.as_ref().is_none_or(|topics| topics.contains(&topic))
    }
}

/// The members that have one and the same subscription.
#[derive(Debug, Default)]
pub(super) struct Subscribers {
    pub(super) members: BTreeSet<MemberId>,
    /// Worked out at the next rebalance, and kept up to date from then on.
    pub(super) matches: Option<Matches>,
}

#[derive(Debug, Default)]
pub(super) struct Member {
    /// Its topics, pattern and assignor are in `subscription` instead.
    pub(super) profile: StoredMember,
    pub(super) subscription: Arc<Subscription>,
    pub(super) assignment: MemberAssignment,
    pub(super) last_commit: Option<StoredLastCommit>,
    pub(super) liveness: Liveness,
}

/// What only this coordinator knows of a member. Times are on the steady clock.
#[derive(Debug, Default)]
pub(super) struct Liveness {
    pub(super) link: Link,
    pub(super) heard_ms: i64,
    pub(super) revoking_since_ms: Option<i64>,
    /// The epoch in the latest heartbeat of a KIP-848 member.
    pub(super) confirmed: MemberEpoch,
    /// Such a member was last told to send heartbeats often.
    pub(super) is_hurried: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Link {
    /// It has not been in touch since the shard was loaded, or it is a KIP-848 member and has no stream.
    #[default]
    Awaited,
    Open(StreamId),
    Broken {
        at_ms: i64,
    },
    /// A static member that has said goodbye, and so reads nothing.
    Away,
}

impl Member {
    pub(super) fn is_static(&self) -> bool {
        !self.profile.instance_id.is_empty()
    }

    /// Its epoch as Kafka's clients know it.
    pub(super) fn epoch(&self) -> i32 {
        if self.profile.away { AWAY } else { self.assignment.epoch.0 }
    }

    pub(super) fn may_be_reading(&self) -> bool {
        if self.profile.uses_kafka_protocol {
            !self.profile.away
        } else {
            matches!(self.liveness.link, Link::Open(_))
        }
    }

    pub(super) fn stale_epoch(&self, id: &str, claimed: i32) -> Error {
        Error::new(
            ErrorCode::StaleMemberEpoch,
            format!("member {id} has epoch {}, not {claimed}", self.epoch()),
        )
    }
}

impl Group {
    /// Changes may come in any order that compaction can leave: an offset before its group, an assignment
    /// before its member, or the removal of something that is not there.
    pub(super) fn apply(&mut self, change: Change) {
        match change {
            Change::Info(info) => self.info = info,
            Change::Member(id, profile) => self.put_member(id, profile),
            Change::Assignment(id, assignment) => self.put_assignment(id, assignment),
            Change::LastCommit(id, Some(last)) => {
                self.members.entry(id).or_default().last_commit = Some(last)
            }
            Change::LastCommit(id, None) => {
                if let Some(member) = self.members.get_mut(&id) {
                    member.last_commit = None;
                }
            }
            Change::Offset(partition, offset) => put(&mut self.offsets, partition, offset),
            Change::Baseline(topic, count) => put(&mut self.baselines, topic, count),
            Change::CompletedRequest(id, completed) => put(&mut self.completed_requests, id, completed),
            Change::ClassicMember(id, member) => self.classic.put_member(id, member),
            Change::Transaction(producer, transaction) => self.put_transaction(producer, transaction),
            Change::Layout(topic, layout) => put(&mut self.layouts, topic, layout),
            Change::LaneOffset(topic, lane, offset) => put(&mut self.lane_offsets, (topic, lane), offset),
            Change::Controls(controls) => self.controls = controls.unwrap_or_default(),
            Change::OwnTopic(topic, true) => _ = self.own_topics.insert(topic),
            Change::OwnTopic(topic, false) => _ = self.own_topics.remove(&topic),
            Change::Share(change) => self.share.apply(change),
        }
    }

    fn put_transaction(&mut self, producer: ProducerId, transaction: Option<GroupTransaction>) {
        for partition in self.transactions.get(&producer).iter().flat_map(|old| old.offsets.keys()) {
            self.pending.remove(&(*partition, producer));
        }
        self.pending
            .extend(transaction.iter().flat_map(|new| new.offsets.keys()).map(|one| (*one, producer)));
        put(&mut self.transactions, producer, transaction);
    }

    fn put_member(&mut self, id: MemberId, profile: Option<StoredMember>) {
        if let Some(old) = self.members.get(&id) {
            unindex(&mut self.instances, &old.profile.instance_id, &id);
            if let Some(subscribers) = self.subscribers_by_subscription.get_mut(&old.subscription) {
                subscribers.members.remove(&id);
                if subscribers.members.is_empty() {
                    self.subscribers_by_subscription.remove(&old.subscription);
                }
            }
        }
        let Some(mut profile) = profile else {
            self.put_assignment(id.clone(), None);
            self.members.remove(&id);
            return;
        };
        if !profile.instance_id.is_empty() {
            self.instances.insert(profile.instance_id.clone(), id.clone());
        }
        let topics = std::mem::take(&mut profile.topics);
        let pattern = std::mem::take(&mut profile.pattern);
        let assignor = Assignor::named(&std::mem::take(&mut profile.assignor)).ok();
        let matches_internal = profile.uses_kafka_protocol && !pattern.is_empty();
        let subscription = Subscription { topics, pattern, matches_internal, assignor };
        let subscribers = self.subscribers_by_subscription.entry(Arc::new(subscription));
        let member = self.members.entry(id.clone()).or_default();
        member.profile = profile;
        member.subscription = subscribers.key().clone();
        subscribers.or_default().members.insert(id);
    }

    fn put_assignment(&mut self, id: MemberId, assignment: Option<MemberAssignment>) {
        if let Some(member) = self.members.get_mut(&id) {
            let old = std::mem::take(&mut member.assignment);
            old.owned.keys().for_each(|partition| unindex(&mut self.owners, partition, &id));
            old.target.iter().for_each(|partition| unindex(&mut self.target_owners, partition, &id));
        }
        if let Some(assignment) = assignment {
            self.owners.extend(assignment.owned.keys().map(|partition| (*partition, id.clone())));
            self.target_owners.extend(assignment.target.iter().map(|partition| (*partition, id.clone())));
            self.members.entry(id).or_default().assignment = assignment;
        }
    }

    /// Whether there is nothing at all to remember of it.
    pub(super) fn is_vacant(&self) -> bool {
        self.info.is_none()
            && self.member_count() == 0
            && self.classic.pending_members.is_empty()
            && self.offsets.is_empty()
            && self.layouts.is_empty()
            && self.lane_offsets.is_empty()
            && self.controls == Controls::default()
            && self.plans.is_empty()
            && self.baselines.is_empty()
            && self.own_topics.is_empty()
            && self.completed_requests.is_empty()
            && self.transactions.is_empty()
            && self.share.is_empty()
    }

    pub(super) fn member_count(&self) -> usize {
        self.members.len() + self.classic.members.len() + self.share.member_count()
    }

    /// The assignor that most members of a consumer group ask for.
    pub(super) fn assignor(&self) -> Assignor {
        let mut votes = BTreeMap::<Assignor, usize>::new();
        for (subscription, subscribers) in &self.subscribers_by_subscription {
            if let Some(assignor) = subscription.assignor {
                *votes.entry(assignor).or_default() += subscribers.members.len();
            }
        }
        votes.into_iter().max_by_key(|(_, count)| *count).map(|(assignor, _)| assignor).unwrap_or_default()
    }

    pub(super) fn topics_in_use(&self, image: &Image) -> TopicsInUse {
        match self.active_type() {
            Some(GroupType::Classic) => TopicsInUse(self.classic_topics(image)),
            Some(GroupType::Share) => TopicsInUse((self.member_count() == 0).then(BTreeSet::new)),
            Some(GroupType::Consumer) | None => TopicsInUse(Some(self.subscribed.keys().copied().collect())),
        }
    }

    pub(super) fn epoch(&self) -> i32 {
        self.info.as_ref().map_or(0, |info| info.epoch)
    }

    pub(super) fn has_offsets_for(&self, topic: TopicId) -> bool {
        self.offsets.range(PartitionId::all_of(topic)).next().is_some()
    }
}

pub(super) fn put<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
}

/// Removes an entry unless another member has taken it over.
pub(super) fn unindex<K: Ord>(index: &mut BTreeMap<K, MemberId>, key: &K, member: &MemberId) {
    if index.get(key) == Some(member) {
        index.remove(key);
    }
}
