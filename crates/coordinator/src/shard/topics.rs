//! Keeps groups in step with the cluster's topics as those are created, grown and deleted.

use std::collections::BTreeSet;
use std::sync::Arc;

use anabranch_api::TopicId;
use anabranch_cluster::image::{Partition, Topic};
use anabranch_cluster::{Image, PartitionId};
use anabranch_record::Lanes;
use imbl::ordmap::DiffItem;

use super::group::Link;
use super::lanes::Plan;
use super::rebalance::Trigger;
use super::{Edit, Shard};
use crate::model::Time;
use crate::store::Change;
use crate::subscription::Matches;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Event {
    Created,
    Grown,
    Deleted,
}

impl Shard {
    pub fn set_image(&mut self, image: Arc<Image>, now: Time) {
        // An older image would make a new topic look deleted, and its offsets would go.
        if image.version <= self.context.image.version {
            return;
        }
        let old = std::mem::replace(&mut self.context.image, image.clone());
        let cluster = image.cluster_settings();
        self.context.limits = crate::limits::ConfiguredLimits::of(&image);
        let retention_ms = cluster.offsets_retention_ms;
        if std::mem::replace(&mut self.context.retention_ms, retention_ms) != retention_ms {
            self.edit_all(now, |edit| edit.schedule_expiry());
        }
        let event = |item| match item {
            DiffItem::<TopicId, Arc<Topic>>::Add(_, topic) => Some((Event::Created, topic)),
            DiffItem::Remove(_, topic) => Some((Event::Deleted, topic)),
            DiffItem::Update { old: (_, old), new: (_, new) } => {
                (old.partition_count() != new.partition_count()).then_some((Event::Grown, new))
            }
        };
        let events: Vec<_> = old.topics.diff(&image.topics).filter_map(event).collect();
        if !events.is_empty() {
            self.edit_all(now, |edit| edit.follow(&events));
        }
        let moved = topics_in_other_racks(&old, &image);
        if !moved.is_empty() {
            self.edit_all(now, |edit| edit.follow_racks(&moved));
        }
        self.follow_lanes(&old, now);
    }

    /// Has the groups reviewed whose configs have changed, or what brokers show them.
    fn follow_lanes(&mut self, old: &Image, now: Time) {
        let image = self.context.image.clone();
        if old.settings != image.settings || old.cluster_version() != image.cluster_version() {
            self.edit_all(now, |edit| edit.reconsider_lanes());
        }
        for item in old.group_configs.diff(&image.group_configs) {
            let (DiffItem::Add(name, _)
            | DiffItem::Remove(name, _)
            | DiffItem::Update { new: (name, _), .. }) = item;
            if self.groups.contains_key(name.as_str()) {
                self.edit(name, now, |edit| edit.reconsider_lanes());
            }
        }
        for item in old.topics.diff(&image.topics) {
            let DiffItem::Update { old: (_, before), new: (_, topic) } = item else { continue };
            if before.group_lanes.growth != topic.group_lanes.growth {
                self.edit_all(now, |edit| edit.reconsider_lanes());
            }
            for item in before.group_lanes.shown.diff(&topic.group_lanes.shown) {
                let (DiffItem::Add(name, _)
                | DiffItem::Remove(name, _)
                | DiffItem::Update { new: (name, _), .. }) = item;
                self.review_shown_lanes(name, topic, Lanes::ONE, now);
            }
        }
    }

    /// Takes over what brokers show this shard's groups, even those that it has no record of.
    pub(super) fn adopt_shown_lanes(&mut self, now: Time) {
        for topic in self.context.image.clone().topics.values() {
            for name in topic.group_lanes.shown.keys() {
                self.review_shown_lanes(name, topic, topic.group_lanes.width_shown_to(name), now);
            }
        }
    }

    fn review_shown_lanes(&mut self, group: &str, topic: &Topic, known_width: Lanes, now: Time) {
        if self.context.image.shard_of_group(group) == Ok(self.id) {
            self.edit(group, now, |edit| {
                edit.group.plans.entry(topic.id).or_insert_with(|| Plan::new(known_width, now.steady_ms));
                edit.steer_soon();
            });
        }
    }
}

/// The topics with a partition that is moving to other racks.
fn topics_in_other_racks(old: &Image, new: &Image) -> BTreeSet<TopicId> {
    let racks =
        |partition: &Partition| BTreeSet::from_iter(partition.target_replicas().map(|id| new.rack_of(id)));
    let mut moved = BTreeSet::new();
    for item in old.topics.diff(&new.topics) {
        let DiffItem::Update { old: (_, before), new: (_, topic) } = item else { continue };
        let has_moved = |(index, partition): (i32, &Partition)| {
            before
                .partition(index)
                .is_ok_and(|was| was.replicas != partition.replicas && racks(was) != racks(partition))
        };
        if topic.partitions.changed_since(&before.partitions).any(has_moved) {
            moved.extend(new.views_of(topic).map(|view| view.id));
        }
    }
    moved
}

impl Edit<'_> {
    /// Rebalances only if that would bring some partition nearer to its reader.
    fn follow_racks(&mut self, moved: &BTreeSet<TopicId>) {
        let is_concerned = self.group.subscribed.keys().any(|topic| moved.contains(topic))
            && self.group.members.values().any(|member| !member.profile.rack.is_empty());
        if is_concerned && !self.compute_target_assignment().is_empty() {
            self.rebalance(Trigger::Topics, "replicas moved to other racks".to_owned());
        }
    }

    fn follow(&mut self, events: &[(Event, &Arc<Topic>)]) {
        self.follow_as_classic(events);
        let mut last = None;
        for &(event, topic) in events {
            for (subscription, subscribers) in &mut self.group.subscribers_by_subscription {
                let concerned = subscribers.matches.as_mut().is_some_and(|matches| match event {
                    Event::Created => matches.offer(subscription, topic),
                    Event::Grown => matches.topics.contains(&topic.id),
                    Event::Deleted => matches.topics.remove(&topic.id),
                });
                last = concerned.then_some((event, topic)).or(last);
            }
            if self.group.share.subscribes_to(&topic.name) {
                last = Some((event, topic));
            }
            if event == Event::Deleted {
                // A member may still be letting go of a topic that nobody subscribes to any more.
                let is_held = self.group.owners.range(PartitionId::all_of(topic.id)).next().is_some();
                last = is_held.then_some((event, topic)).or(last);
                self.forget_topic(topic.id);
            }
        }
        if let Some((event, topic)) = last {
            let happened = match event {
                Event::Created => "was created".to_owned(),
                Event::Grown => format!("grew to {} partitions", topic.partition_count()),
                Event::Deleted => "was deleted".to_owned(),
            };
            let cause = format!("topic {} {happened}", topic.name);
            if self.group.is_share() {
                self.rebalance_share(Trigger::Topics, cause);
            } else {
                self.rebalance(Trigger::Topics, cause);
            }
        }
        if events.iter().any(|(_, topic)| self.group.baselines.contains_key(&topic.id)) {
            self.steer();
        }
    }

    fn reconsider_lanes(&mut self) {
        self.group.plans.values_mut().for_each(Plan::reconsider);
        self.steer_soon();
    }

    /// A classic group rebalances when its leader notices a change, so only the baselines are ours to keep.
    fn follow_as_classic(&mut self, events: &[(Event, &Arc<Topic>)]) {
        let subscribed = self.group.classic_topics(&self.context.image).unwrap_or_default();
        for &(event, topic) in events {
            if event == Event::Created && subscribed.contains(&topic.id) {
                self.record_zero_baseline(topic.id);
            }
        }
    }

    /// Resumes a group that was just replayed.
    pub(super) fn resume(&mut self) {
        for id in self.group.members.keys().cloned().collect::<Vec<_>>() {
            if let Some(member) = self.group.members.get_mut(&id) {
                member.liveness.revoking_since_ms =
                    member.assignment.is_revoking().then_some(self.now.steady_ms);
                if member.profile.away {
                    member.liveness.link = Link::Away;
                }
            }
            self.touch(&id);
        }
        self.resume_classic();
        let known = self
            .group
            .offsets
            .keys()
            .map(|partition| &partition.topic)
            .chain(self.group.baselines.keys())
            .chain(&self.group.own_topics)
            .chain(self.group.layouts.keys());
        let known = known.copied().chain(self.group.share.topics());
        let gone: BTreeSet<_> = known.filter(|id| !self.context.image.topics.contains_key(id)).collect();
        gone.into_iter().for_each(|topic| self.forget_topic(topic));
        self.resume_share();
        self.remove_stray_lane_offsets();
        self.update_subscribed_topics(Trigger::Topics);
        let is_steered = self.review();
        self.steer_soon();
        if self.compute_target_assignment().is_empty() {
            if is_steered {
                self.assign_as_steered();
            }
            self.assign_all_unowned();
            self.schedule_expiry();
        } else {
            self.rebalance(Trigger::Topics, "topics changed while the group had no coordinator".to_owned());
            self.assign_as_steered();
        }
    }

    fn forget_topic(&mut self, topic: TopicId) {
        self.remove_offsets_of(topic);
        self.forget_share_topic(topic);
        self.disown(topic);
        self.group.plans.remove(&topic);
        if self.group.baselines.contains_key(&topic) {
            self.write(Change::Baseline(topic, None));
        }
    }

    /// Finds the topics of each subscription that is new.
    pub(super) fn match_topics(&mut self) {
        for (subscription, subscribers) in &mut self.group.subscribers_by_subscription {
            subscribers.matches.get_or_insert_with(|| Matches::find(subscription, &self.context.image));
        }
    }

    /// Works out what the group subscribes to now, and notes how large each new topic is.
    pub(super) fn update_subscribed_topics(&mut self, trigger: Trigger) {
        self.match_topics();
        let matches = self
            .group
            .subscribers_by_subscription
            .values()
            .filter_map(|subscribers| subscribers.matches.as_ref());
        let topics: BTreeSet<_> = matches.flat_map(|matches| &matches.topics).copied().collect();
        let count = |id| Some((id, self.context.image.topics.get(&id)?.partition_count()));
        self.group.subscribed = topics.iter().copied().filter_map(count).collect();
        for topic in topics {
            match trigger {
                Trigger::Members => self.record_baseline(topic),
                Trigger::Topics => self.record_zero_baseline(topic),
            }
        }
        self.drop_idle_baselines();
    }
}
