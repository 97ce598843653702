//! One group's state, and the only code that changes its durable part.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anabranch_api::TopicId;
use anabranch_api::internal::{StoredGroup, StoredLastCommit, StoredMember, StoredOffset, StoredReceipt};

use crate::model::{MemberId, Partition, Share, StreamId};
use crate::store::Change;
use crate::subscription::{Matches, Subscription};

#[derive(Debug, Default)]
pub(super) struct Group {
    /// Absent once the group is deleted, while its receipts remain.
    pub(super) info: Option<StoredGroup>,
    pub(super) members: BTreeMap<MemberId, Member>,
    pub(super) offsets: BTreeMap<Partition, StoredOffset>,
    /// A topic's partitions from this index on were added after the group took it up.
    pub(super) baselines: BTreeMap<TopicId, i32>,
    pub(super) receipts: BTreeMap<String, StoredReceipt>,

    // These four follow from the members.
    pub(super) owners: BTreeMap<Partition, MemberId>,
    pub(super) heirs: BTreeMap<Partition, MemberId>,
    pub(super) instances: BTreeMap<String, MemberId>,
    pub(super) interests: BTreeMap<Arc<Subscription>, Interest>,

    /// The topics subscribed to, with their partition counts, as of the last rebalance or load.
    pub(super) subscribed: BTreeMap<TopicId, usize>,
    pub(super) timer_ms: Option<i64>,
}

/// The members that have one and the same subscription.
#[derive(Debug, Default)]
pub(super) struct Interest {
    pub(super) members: BTreeSet<MemberId>,
    /// Worked out at the next rebalance, and kept up to date from then on.
    pub(super) matches: Option<Matches>,
}

#[derive(Debug, Default)]
pub(super) struct Member {
    /// Its topics and pattern are in `subscription` instead.
    pub(super) profile: StoredMember,
    pub(super) subscription: Arc<Subscription>,
    pub(super) share: Share,
    pub(super) last_commit: Option<StoredLastCommit>,
    pub(super) presence: Presence,
}

/// What only this coordinator knows of a member. Times are on the steady clock.
#[derive(Debug, Default)]
pub(super) struct Presence {
    pub(super) link: Link,
    pub(super) heard_ms: i64,
    pub(super) revoking_since_ms: Option<i64>,
    pub(super) timer_ms: Option<i64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Link {
    /// It has not been in touch since the shard was loaded.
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
}

impl Group {
    /// Changes may come in any order that compaction can leave: an offset before its group, a share before
    /// its member, or the removal of something that is not there.
    pub(super) fn apply(&mut self, change: Change) {
        match change {
            Change::Info(info) => self.info = info,
            Change::Member(id, profile) => self.put_member(id, profile),
            Change::Share(id, share) => self.put_share(id, share),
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
            Change::Receipt(id, receipt) => put(&mut self.receipts, id, receipt),
        }
    }

    fn put_member(&mut self, id: MemberId, profile: Option<StoredMember>) {
        if let Some(old) = self.members.get(&id) {
            unindex(&mut self.instances, &old.profile.instance_id, &id);
            if let Some(interest) = self.interests.get_mut(&old.subscription) {
                interest.members.remove(&id);
                if interest.members.is_empty() {
                    self.interests.remove(&old.subscription);
                }
            }
        }
        let Some(mut profile) = profile else {
            self.put_share(id.clone(), None);
            self.members.remove(&id);
            return;
        };
        if !profile.instance_id.is_empty() {
            self.instances.insert(profile.instance_id.clone(), id.clone());
        }
        let (topics, pattern) = (std::mem::take(&mut profile.topics), std::mem::take(&mut profile.pattern));
        let interest = self.interests.entry(Arc::new(Subscription { topics, pattern }));
        let member = self.members.entry(id.clone()).or_default();
        (member.profile, member.subscription) = (profile, interest.key().clone());
        interest.or_default().members.insert(id);
    }

    fn put_share(&mut self, id: MemberId, share: Option<Share>) {
        if let Some(member) = self.members.get_mut(&id) {
            let old = std::mem::take(&mut member.share);
            old.held.keys().for_each(|partition| unindex(&mut self.owners, partition, &id));
            old.target.iter().for_each(|partition| unindex(&mut self.heirs, partition, &id));
        }
        if let Some(share) = share {
            self.owners.extend(share.held.keys().map(|partition| (*partition, id.clone())));
            self.heirs.extend(share.target.iter().map(|partition| (*partition, id.clone())));
            self.members.entry(id).or_default().share = share;
        }
    }

    /// Whether nothing at all is stored for it.
    pub(super) fn is_vacant(&self) -> bool {
        self.info.is_none()
            && self.members.is_empty()
            && self.offsets.is_empty()
            && self.baselines.is_empty()
            && self.receipts.is_empty()
    }

    pub(super) fn epoch(&self) -> i32 {
        self.info.as_ref().map_or(0, |info| info.epoch)
    }

    pub(super) fn has_offsets_for(&self, topic: TopicId) -> bool {
        self.offsets.range(Partition::all_of(topic)).next().is_some()
    }
}

fn put<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
}

/// Removes an entry unless another member has taken it over.
fn unindex<K: Ord>(index: &mut BTreeMap<K, MemberId>, key: &K, member: &MemberId) {
    if index.get(key) == Some(member) {
        index.remove(key);
    }
}
