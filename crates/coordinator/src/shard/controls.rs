//! What operators do to a group while it runs: pause it, restart partitions from new offsets, and narrow it.

use anabranch_api::internal::CheckLaneConfigsRequest;
use anabranch_api::v1::{NarrowGroupRequest, TopicWidth};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::PartitionId;

use super::group_type::GroupType;
use super::lanes::{RuleCheck, Survey};
use super::{Edit, Shard, unknown_group};
use crate::model::{Controls, Restart, Time};
use crate::store::Change;

impl Shard {
    pub fn set_paused(&mut self, group: &str, is_paused: bool, now: Time) -> Result<()> {
        self.edit(group, now, |edit| {
            edit.group.info.as_ref().ok_or_else(|| unknown_group(group))?;
            if edit.group.controls.is_paused == is_paused {
                return Ok(());
            }
            if is_paused {
                edit.refuse_share_group(
                    ErrorCode::InconsistentGroupProtocol,
                    "be paused; stop its members instead",
                )?;
                edit.check_steerable("be paused")?;
            }
            edit.change_controls(|controls| controls.is_paused = is_paused);
            edit.note_rebalance_cause(format!(
                "an operator {} it",
                if is_paused { "paused" } else { "resumed" }
            ));
            Ok(())
        })
    }

    /// The topics that wait to narrow, each with the survey that counts its repeats.
    pub fn narrow(&mut self, request: &NarrowGroupRequest, now: Time) -> Result<Vec<(TopicWidth, Survey)>> {
        self.edit(&request.group, now, |edit| {
            edit.group.info.as_ref().ok_or_else(|| unknown_group(edit.name))?;
            edit.steer();
            let image = edit.context.image.clone();
            let mut narrowing = Vec::new();
            for (id, plan) in &edit.group.plans {
                let topic = &image.topics[id];
                let view = edit.group.view_through(topic);
                if plan.wanted < view.lanes {
                    let survey = edit.group.survey(edit.name, topic, view, plan.wanted, i64::MAX);
                    let width = TopicWidth {
                        topic: topic.name.clone(),
                        width: view.lanes.count() as i32,
                        wanted_width: plan.wanted.count() as i32,
                        ..TopicWidth::default()
                    };
                    narrowing.push((width, survey));
                }
            }
            if !request.dry_run {
                edit.group.plans.values_mut().for_each(|plan| plan.is_forced = true);
                edit.steer_soon();
            }
            Ok(narrowing)
        })
    }

    /// Refuses lanes for a group that cannot have them. A new rule must still pass the check that this returns.
    pub(crate) fn check_lane_configs(
        &mut self,
        request: CheckLaneConfigsRequest,
        now: Time,
    ) -> Result<Option<RuleCheck>> {
        self.edit(&request.group, now, |edit| {
            if let Some(reason) = edit.group.reason_against_lanes().filter(|_| request.asks_for_lanes) {
                let message = format!("group {:?} cannot have lanes: {reason}", edit.name);
                return Err(Error::new(ErrorCode::InvalidConfig, message));
            }
            let topics: Vec<_> = edit.group.baselines.keys().copied().collect();
            Ok(request
                .client_ids
                .filter(|_| !topics.is_empty())
                .map(|client_ids| edit.rule_check(client_ids, &topics)))
        })
    }
}

impl Edit<'_> {
    /// Fails unless the coordinator can take partitions from this group's members.
    pub(super) fn check_steerable(&self, to_do: &str) -> Result<()> {
        let name = self.name;
        let fault = if let Some(reason) = self.group.reason_not_to_steer() {
            format!("group {name:?} cannot {to_do}: {reason}; stop its members first")
        } else if self.context.image.cluster_version() < 2 {
            format!(
                "group {name:?} cannot {to_do} before cluster version 2; run `anabranch cluster raise-version 2`"
            )
        } else {
            return Ok(());
        };
        let code =
            if self.group.member_count() > 0 { ErrorCode::GroupNotEmpty } else { ErrorCode::Unsupported };
        Err(Error::new(code, fault))
    }

    /// Stores the controls, if `change` alters them.
    pub(super) fn change_controls(&mut self, change: impl FnOnce(&mut Controls)) {
        let mut controls = self.group.controls.clone();
        change(&mut controls);
        if controls != self.group.controls {
            self.write(Change::Controls((controls != Controls::default()).then_some(controls)));
        }
    }

    /// Has these partitions' owners give them up, and then start again from the stored offsets.
    pub(super) fn restart(&mut self, partitions: impl IntoIterator<Item = (PartitionId, bool)>) {
        if self.group.member_count() == 0 {
            return;
        }
        self.change_controls(|controls| {
            for (id, keeps_progress) in partitions {
                // An old owner that an earlier reset has overtaken stays overtaken.
                let keeps_progress =
                    keeps_progress && controls.restarts.get(&id).is_none_or(|old| old.keeps_progress);
                controls.restarts.insert(id, Restart { is_released: false, keeps_progress });
            }
        });
        self.note_rebalance_cause("an operator reset offsets".to_owned());
    }

    /// Whether a member's commit was made before a reset that the member has yet to hear of. It is answered as stored,
    /// since the reset would have replaced it anyway, and an error would end many a program.
    pub(super) fn is_overtaken_by_reset(&self, id: PartitionId, offset: i64) -> bool {
        self.group.controls.restarts.get(&id).is_some_and(|restart| {
            let has_new_owner = restart.is_released && self.group.owners.contains_key(&id);
            let goes_further =
                restart.keeps_progress && self.group.position(&id).is_some_and(|position| offset > position);
            !has_new_owner && !goes_further
        })
    }

    /// A restart is released once its partition has no owner, and ends once that has a new one. For a classic group
    /// those steps are taken as its assignments are made.
    pub(super) fn review_restarts(&mut self) {
        if self.group.controls.restarts.is_empty() {
            return;
        }
        let in_use = self.group.topics_in_use(&self.context.image);
        let mut restarts = self.group.controls.restarts.clone();
        restarts.retain(|id, restart| match self.group.active_type() {
            Some(GroupType::Share) | None => false,
            Some(GroupType::Classic) => !restart.is_released || in_use.has(id.topic),
            Some(GroupType::Consumer) if self.group.owners.contains_key(id) => !restart.is_released,
            Some(GroupType::Consumer) => {
                restart.is_released = true;
                in_use.has(id.topic)
            }
        });
        self.change_controls(|controls| controls.restarts = restarts);
    }

    /// Says why the members are about to be assigned anew.
    pub(super) fn note_rebalance_cause(&mut self, cause: String) {
        match self.group.active_type() {
            Some(GroupType::Consumer) => self.bump_group_epoch(super::rebalance::Trigger::Members, cause),
            Some(GroupType::Classic) => self.group.classic.steering_cause = Some(cause),
            Some(GroupType::Share) | None => {}
        }
    }
}
