//! Works out a group's steering, after taking each topic's switch as far as it can go.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::TopicId;
use anabranch_api::internal::StoredLayout;
use anabranch_cluster::config::LaneMode;
use anabranch_cluster::image::Topic;
use anabranch_cluster::{Image, PartitionId};
use anabranch_record::Lanes;

use super::plan::Stage;
use super::readers::Audience;
use super::steering::Sharing;
use super::{Plan, Steering, View};
use crate::shard::Edit;
use crate::shard::expiry::Timer;
use crate::shard::group_type::GroupType;
use crate::store::Change;

impl Edit<'_> {
    /// Has [`steer`](Self::steer) run before the next write.
    pub(in crate::shard) fn steer_soon(&mut self) {
        self.context.unsteered.insert(self.name.clone());
    }

    /// Brings the members' assignments into line with the group's lanes and controls.
    pub(in crate::shard) fn steer(&mut self) {
        self.context.unsteered.remove(self.name);
        let has_changed = self.review();
        match self.group.active_type() {
            Some(GroupType::Classic) => self.steer_classic(),
            Some(GroupType::Consumer) if has_changed => self.assign_as_steered(),
            Some(GroupType::Consumer | GroupType::Share) | None => {}
        }
    }

    /// Updates the group's steering, and says whether that changed.
    pub(in crate::shard) fn review(&mut self) -> bool {
        let image = self.context.image.clone();
        self.review_restarts();
        let controls = &self.group.controls;
        let restarting = controls.restarts.iter().filter(|(_, restart)| !restart.is_released);
        let mut steering = Steering {
            is_paused: controls.is_paused,
            restarting: restarting.map(|(id, _)| *id).collect(),
            ..Steering::default()
        };
        self.group.plans.retain(|topic, _| image.topics.contains_key(topic));
        self.set_timer(Timer::Steering, None);
        let sources = self.sources_to_review(&image);
        if !sources.is_empty() {
            let audiences = self.group.audiences(&image, self.name);
            for source in sources {
                self.review_topic(&image.topics[&source], &audiences, &mut steering);
            }
        }
        let has_changed = steering != self.group.steering;
        self.group.steering = steering;
        has_changed
    }

    /// Has the group reviewed again by this time on the steady clock, if that is still to come.
    pub(in crate::shard) fn review_by(&mut self, at_ms: i64) {
        if at_ms > self.now.steady_ms
            && self.group.timers.get(&Timer::Steering).is_none_or(|set_ms| at_ms < *set_ms)
        {
            self.set_timer(Timer::Steering, Some(at_ms));
        }
    }

    /// The stored topics that the group reads in lanes or through a lane topic, or may come to.
    fn sources_to_review(&self, image: &Image) -> BTreeSet<TopicId> {
        let group = &*self.group;
        let has_lanes = image.lane_mode(self.name) != LaneMode::OFF;
        let may_matter = has_lanes || !image.lane_topics.is_empty();
        let used = group.baselines.keys().take_while(|_| may_matter).filter_map(|id| image.topics.get(id));
        let used =
            used.filter(|topic| has_lanes || topic.view.is_some()).map(|topic| image.source_of(topic).id);
        let known =
            group.layouts.keys().chain(group.plans.keys()).filter(|id| image.topics.contains_key(*id));
        used.chain(known.copied()).collect()
    }

    fn review_topic(
        &mut self,
        source: &Topic,
        audiences: &BTreeMap<TopicId, Audience>,
        steering: &mut Steering,
    ) {
        let now_ms = self.now.steady_ms;
        let nobody = Audience::default();
        let audience = audiences.get(&source.id).unwrap_or(&nobody);
        let mut plan = self.group.plans.remove(&source.id).unwrap_or_else(|| Plan::new(Lanes::ONE, now_ms));
        plan.count_readers(audience.count, now_ms);
        plan.shown = plan.shown.min(source.group_lanes.width_shown_to(self.name));
        self.renumber_lanes(source);

        let mut current = self.current_view(source, audiences);
        let goal = loop {
            let goal = self.choose_goal(source, current, audiences, &mut plan);
            self.show_lanes(source, current, goal.view, audience, &mut plan);
            if !self.advance_switch(source, current, goal, audience, &mut plan) {
                break goal;
            }
            current = goal.view;
        };
        self.forget_other_views(source, current);

        let others = self.context.image.views_of(source).map(|view| view.id);
        steering.closed.extend(others.filter(|id| *id != current.topic && audiences.contains_key(id)));
        let mut is_withheld = plan.stage() == Stage::Revoking;
        if let Some(layout) = self.group.wide_layout(current.topic).filter(|_| audience.count > 0) {
            is_withheld |= source.group_lanes.growth.is_some()
                || self.group.has_outdated_indexes(source)
                || plan.shown < layout.width;
            let told =
                source.group_lanes.shown.get(&**self.name).map_or(&[][..], |shown| &shown.instance_ids);
            let untold =
                audience.by_instance.iter().filter(|(instance, _)| told.binary_search(instance).is_err());
            let excluded = untold.map(|(_, id)| id).chain(&audience.unmatched).cloned().collect();
            let grain =
                if goal.view.topic == source.id { goal.view.lanes.min(layout.width) } else { layout.width };
            steering.shared.insert(source.id, Sharing { layout, grain, excluded });
        }
        steering.withheld.extend(is_withheld.then_some(current.topic));

        let has_lanes = current.lanes > Lanes::ONE && current.topic == source.id;
        if has_lanes {
            self.review_by(plan.settles_at_ms());
        }
        let is_shown = source.group_lanes.shown.contains_key(&**self.name);
        let may_widen = audience.count > 0 && self.context.image.lane_mode(self.name) != LaneMode::OFF;
        if has_lanes || is_shown || may_widen || plan.switch.is_some() || plan.has_errand() {
            self.group.plans.insert(source.id, plan);
        }
    }

    /// Once nothing goes by the old indexes, takes on those of a topic that has grown. The offsets stay as they are.
    fn renumber_lanes(&mut self, source: &Topic) {
        if self.group.has_outdated_indexes(source) && !self.is_in_use(source) {
            self.forget_indexes_of(source.id);
            let layout = StoredLayout {
                partitions: source.partitions.len() as i32,
                was_renumbered: true,
                ..self.group.layouts[&source.id]
            };
            self.write(Change::Layout(source.id, Some(layout)));
        }
    }

    /// Offsets that the group has left behind in another view would count as lag for ever.
    fn forget_other_views(&mut self, source: &Topic, current: View) {
        let image = self.context.image.clone();
        let has_stored = |id| self.group.has_offsets_for(id) || self.group.wide_layout(id).is_some();
        let left: Vec<_> =
            image.views_of(source).filter(|view| view.id != current.topic && has_stored(view.id)).collect();
        if left.is_empty()
            || !self.group.has_offsets_for(current.topic)
            || !self.is_in_use(&image.topics[&current.topic])
        {
            return;
        }
        for view in left {
            if !self.is_in_use(view) {
                self.remove_offsets_of(view.id);
                self.drop_idle_baselines();
            }
        }
    }

    /// Whether a member may be reading any of the topic, or an open transaction has an offset for it.
    pub(super) fn is_in_use(&self, topic: &Topic) -> bool {
        self.has_owner(topic) || self.group.has_pending_offsets_for(topic.id)
    }

    pub(in crate::shard) fn has_owner(&self, topic: &Topic) -> bool {
        self.group.owners.range(PartitionId::all_of(topic.id)).next().is_some()
            || self.group.classic_members_hold(topic)
    }
}
