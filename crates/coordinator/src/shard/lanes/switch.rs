//! A switch from one view of a topic to another: revoke, wait for pending offsets, translate the offsets, assign.

use anabranch_api::TopicId;
use anabranch_api::internal::{StoredLayout, StoredOffset};
use anabranch_cluster::image::Topic;
use anabranch_cluster::{LaneId, PartitionId};
use anabranch_record::Lanes;

use super::goal::Goal;
use super::plan::{Findings, Stage, Switch};
use super::readers::Audience;
use super::{Plan, View, position_of};
use crate::limits::check_write;
use crate::shard::Edit;
use crate::store::Change;

/// How often the folded offsets are brought up to date, while the group commits.
const FOLDING_INTERVAL_MS: i64 = 10_000;
/// How often a group that waits to narrow looks for its moment, while it commits.
const NARROWING_INTERVAL_MS: i64 = 1000;
/// The same, while it does not. Retention may yet remove what would repeat.
const IDLE_NARROWING_INTERVAL_MS: i64 = 60_000;

impl Edit<'_> {
    /// Says whether the group has just switched to its goal.
    pub(super) fn advance_switch(
        &mut self,
        source: &Topic,
        current: View,
        goal: Goal,
        audience: &Audience,
        plan: &mut Plan,
    ) -> bool {
        let image = self.context.image.clone();
        let has_offsets = self.group.has_offsets_for(current.topic);
        if goal.view == current {
            plan.switch = None;
            if has_offsets && audience.count > 0 && self.group.wide_layout(current.topic).is_some() {
                let survey = self.group.survey(self.name, source, current, Lanes::ONE, 0);
                self.survey_if_due(survey, FOLDING_INTERVAL_MS, None, plan);
            }
            return false;
        }
        let is_exact = goal.view.lanes.refines(current.lanes) || !has_offsets;
        let mut switch = match plan.switch {
            Some(switch) if switch.to == goal.view => switch,
            Some(switch) if is_exact || goal.is_forced => {
                Switch { stage: switch.stage, ..Switch::new(goal.view) }
            }
            _ => Switch::new(goal.view),
        };
        let count_up_to = if goal.is_forced { i64::MAX } else { 1 };
        let survey =
            (!is_exact).then(|| self.group.survey(self.name, source, current, goal.view.lanes, count_up_to));
        let needs_showing =
            goal.view.topic == source.id && audience.count > 0 && goal.view.lanes > plan.shown;
        let is_wise = is_exact
            || goal.is_forced
            || switch.stage == Stage::Revoking
            || self.now.steady_ms >= switch.next_attempt_ms
                && plan
                    .findings
                    .as_ref()
                    .is_some_and(|found| found.survey.is_like(survey.as_ref()) && found.repeats_nothing());
        let is_possible = !needs_showing || plan.is_showing && plan.show_failure.is_none();
        switch.stage = match switch.stage {
            _ if !is_wise || !is_possible => Stage::Waiting,
            Stage::Revoking => Stage::Revoking,
            _ if needs_showing || !self.group.are_all_hurried() => Stage::Announcing,
            _ => Stage::Revoking,
        };

        let is_released = switch.stage == Stage::Revoking
            && !needs_showing
            && !self.is_in_use(&image.topics[&current.topic]);
        let findings = plan.findings.as_ref().filter(|found| Some(&found.survey) == survey.as_ref());
        if is_released
            && (is_exact || findings.is_some_and(|found| goal.is_forced || found.repeats_nothing()))
        {
            let findings = plan.findings.take().filter(|_| !is_exact);
            self.switch_view(source, current, goal.view, findings.as_ref());
            plan.switch = None;
            return true;
        }
        let has_failed = plan.findings.is_none() && !plan.is_surveying;
        if is_released && !is_exact && !goal.is_forced && (findings.is_some() || has_failed) {
            switch.back_off(self.now.steady_ms);
        }
        match survey {
            Some(survey) if is_released && switch.stage == Stage::Revoking => {
                let interval_ms = if plan.findings.is_some() { 0 } else { NARROWING_INTERVAL_MS };
                self.survey_if_due(survey, interval_ms, None, plan);
            }
            Some(survey) if switch.stage == Stage::Waiting && !goal.is_forced => {
                if plan.obstacle.is_empty() {
                    plan.obstacle =
                        "narrowing would repeat records, so it waits until the lanes are level".to_owned();
                }
                self.survey_if_due(survey, NARROWING_INTERVAL_MS, Some(IDLE_NARROWING_INTERVAL_MS), plan);
                self.review_by(switch.next_attempt_ms);
            }
            _ => {}
        }
        plan.switch = Some(switch);
        false
    }

    /// Stores the group's place in `to`, and then forgets it in `from`. Without findings, `to` refines `from`, or the
    /// group has no offsets.
    fn switch_view(&mut self, source: &Topic, from: View, to: View, findings: Option<&Findings>) {
        let now_ms = self.now.wall_ms;
        let mut offsets: Vec<_> = source
            .layout(to.lanes)
            .lanes()
            .filter_map(|lane| Some((lane, self.translate(source, from, to, lane, findings)?)))
            .collect();
        let metadata_bytes = offsets.iter().map(|(_, stored)| stored.metadata.len()).sum();
        if check_write(self.name, offsets.len(), metadata_bytes).is_err() {
            offsets.iter_mut().for_each(|(_, stored)| stored.metadata.clear());
        }
        self.create_group();
        self.record_baseline(to.topic);
        if to.topic != from.topic {
            self.remove_offsets_of(to.topic);
        }
        let mut partitions: Vec<_> =
            offsets.iter().map(|(lane, _)| PartitionId::new(source.id, lane.partition)).collect();
        partitions.dedup();
        for (lane, stored) in offsets {
            let stored = Some(StoredOffset { time_ms: now_ms, ..stored });
            self.write(match to.own_partition(source.id, lane) {
                Some(partition) => Change::Offset(partition, stored),
                None => Change::LaneOffset(source.id, lane, stored),
            });
        }

        let repeats = findings.filter(|found| !found.repeats_nothing()).map(|found| found.repeats);
        self.forget_indexes_of(from.topic);
        if to.topic == source.id && self.context.image.cluster_version() >= 2 {
            let layout = StoredLayout {
                width: to.lanes.count() as i32,
                partitions: source.partitions.len() as i32,
                repeated_records: repeats.map(|count| count.records),
                repeated_records_estimated: repeats.is_some_and(|count| count.estimated),
                was_renumbered: self.group.layouts.get(&source.id).is_some_and(|old| old.was_renumbered),
            };
            self.write(Change::Layout(
                source.id,
                (to.lanes > Lanes::ONE || repeats.is_some()).then_some(layout),
            ));
        }
        if to.topic == from.topic {
            for partition in 0..source.partitions.len() as i32 {
                self.remove_lane_offsets(PartitionId::new(source.id, partition), |lane| {
                    lane.width != to.lanes
                });
            }
        } else {
            partitions
                .into_iter()
                .filter(|_| to.topic == source.id)
                .for_each(|partition| self.fold(partition, 0, now_ms));
            self.remove_offsets_of(from.topic);
            self.drop_idle_baselines();
        }
        self.schedule_expiry();

        let name = &self.context.image.topics[&to.topic].name;
        let repeating = repeats.map_or_else(String::new, |count| {
            format!(
                ", which repeats {}{} records",
                if count.estimated { "about " } else { "" },
                count.records
            )
        });
        let event = format!("topic {name} is now read at width {}{repeating}", to.lanes.count());
        if repeats.is_some() {
            tracing::warn!(group = %self.name, "{event}");
        }
        self.note_rebalance_cause(event);
    }

    /// Where there was no commit, there is none.
    fn translate(
        &self,
        source: &Topic,
        from: View,
        to: View,
        lane: LaneId,
        findings: Option<&Findings>,
    ) -> Option<StoredOffset> {
        let mut old =
            lane.overlapping(from.lanes).filter_map(|old| self.group.offset_in(source.id, from, old));
        // A stray commit or reset in another view must not erase the place that the group has in this one.
        let is_unread = |old| self.group.offset_in(source.id, from, old).is_none();
        if to.topic != from.topic && lane.overlapping(from.lanes).any(is_unread) {
            let own =
                self.group.folded_offset(&self.context.image.topics[&to.topic], to.id_of(source, lane).index);
            let whole = || self.group.offsets.get(&PartitionId::new(source.id, lane.partition)).cloned();
            if let Some(kept) = own.or_else(|| whole().filter(|_| to.topic == source.id)) {
                return Some(kept);
            }
        }
        let stored = match findings {
            None => old.next().cloned(),
            Some(findings) => old.find_map(position_of).map(|_| {
                let offset = findings.new_offsets[lane.partition as usize][usize::from(lane.slice)];
                StoredOffset { offset, ..StoredOffset::default() }
            }),
        };
        // Another topic has a baseline of its own, which does not show that this partition was added later.
        let mut old_ids = lane.overlapping(from.lanes).map(|old| from.id_of(source, old));
        let is_added = to.topic != from.topic && old_ids.any(|id| self.group.is_added_later(id));
        stored.or(is_added.then(StoredOffset::default))
    }

    /// Drops what is kept by index, since the topic's indexes are about to change.
    pub(super) fn forget_indexes_of(&mut self, topic: TopicId) {
        self.group.unmoved_since_ms.retain(|id, _| id.topic != topic);
        self.change_controls(|controls| controls.restarts.retain(|id, _| id.topic != topic));
    }
}
