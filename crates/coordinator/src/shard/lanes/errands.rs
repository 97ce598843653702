//! What a shard needs of other services for its groups' lanes. The shell runs each errand and reports back, once.

use std::collections::BTreeSet;

use anabranch_api::internal::inspection::Query;
use anabranch_api::internal::{
    ClientActivity, Inspection, ListRecentClientsRequest, RecentClient, RecordCount, ShownLanes, Translation,
};
use anabranch_api::{Error, ErrorCode, Result, TopicId};
use anabranch_cluster::PartitionId;
use anabranch_cluster::image::Topic;
use anabranch_record::Lanes;

use super::plan::Findings;
use super::readers::Audience;
use super::{Plan, View, position_of};
use crate::model::{GroupName, PartitionOffsets, Time};
use crate::shard::group::Group;
use crate::shard::{Edit, Shard};

/// After a failure to have a width shown.
const SHOW_RETRY_MS: i64 = 2000;

#[derive(Clone, Debug)]
pub enum Errand {
    Show(Box<Show>),
    Survey(Survey),
}

/// Has every broker show a group the lanes of a topic, or stop that.
#[derive(Clone, Debug)]
pub struct Show {
    pub lanes: ShownLanes,
    pub partitions: i32,
    /// This must pass first.
    pub rule_check: Option<RuleCheck>,
}

/// Finds out whether a group's `lanes.client.ids` matches others than its members.
#[derive(Clone, Debug)]
pub struct RuleCheck {
    pub request: ListRecentClientsRequest,
    /// The principal and client id of each member.
    members: BTreeSet<(String, String)>,
}

impl RuleCheck {
    /// `clients` are the answers of all brokers.
    pub fn judge(&self, clients: &[RecentClient]) -> Result<()> {
        let key = |client: &RecentClient| (client.principal.clone(), client.client_id.clone());
        let recent_members: BTreeSet<_> =
            clients.iter().filter(|client| client.activity() == ClientActivity::Member).map(key).collect();
        let is_member = |client| self.members.contains(&key(client)) || recent_members.contains(&key(client));
        for client in clients {
            let deed = match client.activity() {
                ClientActivity::Wrote => "written to",
                ClientActivity::CommittedElsewhere => "read, in another group,",
                ClientActivity::Fetched if !is_member(client) => "read, without being a member,",
                ClientActivity::Fetched | ClientActivity::Member | ClientActivity::Unspecified => continue,
            };
            let message = format!(
                "lanes.client.ids matches client id {:?} of {}, which has {deed} a topic of this group in the last 5 \
                 minutes; give the group's consumers a client.id or a user of their own",
                client.client_id, client.principal
            );
            return Err(Error::new(ErrorCode::InvalidConfig, message));
        }
        Ok(())
    }
}

/// Asks a topic's leaders where a group's offsets would be at another width.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Survey {
    group: GroupName,
    source: TopicId,
    from: View,
    to: Lanes,
    count_up_to: i64,
    /// By stored partition, and then by lane.
    old_offsets: Vec<Vec<i64>>,
}

impl Survey {
    /// One for each stored partition.
    pub fn inspections(&self) -> Vec<Inspection> {
        let new_width = self.to.count() as i32;
        let inspection = |(index, old_offsets): (i32, &Vec<i64>)| {
            let translation =
                Translation { old_offsets: old_offsets.clone(), new_width, count_up_to: self.count_up_to };
            Inspection {
                partition: Some(PartitionId::new(self.source, index).into()),
                lane: None,
                query: Some(Query::Translate(translation)),
            }
        };
        (0..).zip(&self.old_offsets).map(inspection).collect()
    }

    /// Whether the two ask the same, perhaps of different offsets.
    pub(super) fn is_like(&self, other: Option<&Self>) -> bool {
        other.is_some_and(|other| {
            (self.from, self.to, self.count_up_to) == (other.from, other.to, other.count_up_to)
        })
    }

    /// The offsets at the new width by stored partition, and the repeats, given the answers to its inspections.
    pub(crate) fn outcome(&self, answers: Vec<PartitionOffsets>) -> (Vec<Vec<i64>>, RecordCount) {
        let mut repeats = RecordCount::default();
        let mut new_offsets = Vec::new();
        for (answer, old) in answers.into_iter().zip(&self.old_offsets) {
            let count = answer.count.unwrap_or(RecordCount { records: 0, estimated: true });
            repeats.records += count.records;
            repeats.estimated |= count.estimated;
            if answer.new_offsets.len() == self.to.count() {
                new_offsets.push(answer.new_offsets);
                continue;
            }
            // A leader of the first release does not translate. This skips nothing either, and may repeat more.
            let lowest =
                |slice| self.to.overlapping(slice, self.from.lanes).map(|other| old[other].max(0)).min();
            new_offsets.push((0..self.to.count()).filter_map(lowest).collect());
        }
        (new_offsets, repeats)
    }
}

impl Group {
    pub(in crate::shard) fn survey(
        &self,
        name: &GroupName,
        source: &Topic,
        from: View,
        to: Lanes,
        count_up_to: i64,
    ) -> Survey {
        let partitions = source.indexed().map(|(index, _)| PartitionId::new(source.id, index));
        let old_offsets = partitions.map(|partition| self.places(partition, from)).collect();
        Survey { group: name.clone(), source: source.id, from, to, count_up_to, old_offsets }
    }
}

impl Shard {
    /// Like notices, they may go out only when every record so far is committed.
    pub fn take_errands(&mut self) -> Vec<Errand> {
        std::mem::take(&mut self.context.errands)
    }

    /// With `Ok`, every live broker has applied the change.
    pub fn shown(&mut self, show: &Show, outcome: Result<()>, now: Time) {
        let topic = TopicId::try_from(&show.lanes.topic_id).expect("a shard gives whole topic ids");
        self.edit(&show.lanes.group, now, |edit| {
            let Some(plan) = edit.group.plans.get_mut(&topic) else { return };
            plan.is_showing = false;
            match outcome {
                Ok(()) => {
                    let width = Lanes::new(show.lanes.width).unwrap_or_default();
                    plan.show_failure = None;
                    if std::mem::replace(&mut plan.shown, width) < width {
                        edit.group.classic.lanes_shown_in = Some(edit.group.phase());
                    }
                }
                Err(error) => plan.show_failure = Some((error.message().to_owned(), now.steady_ms)),
            }
            edit.steer_soon();
        });
    }

    pub fn surveyed(&mut self, survey: Survey, answers: Result<Vec<PartitionOffsets>>, now: Time) {
        self.edit(&survey.group.clone(), now, |edit| {
            let source = survey.source;
            let findings = answers.ok().map(|answers| {
                let (new_offsets, repeats) = survey.outcome(answers);
                Findings { survey, new_offsets, repeats }
            });
            if let Some(findings) = &findings {
                edit.fold_by(findings);
            }
            if let Some(plan) = edit.group.plans.get_mut(&source) {
                plan.is_surveying = false;
                plan.surveyed_ms = Some(now.steady_ms);
                plan.findings = findings;
                edit.steer_soon();
            }
        });
    }
}

impl Edit<'_> {
    /// Sends the errand, if any, that brings the width which brokers show into line with what the group needs.
    pub(super) fn show_lanes(
        &mut self,
        source: &Topic,
        current: View,
        goal: View,
        audience: &Audience,
        plan: &mut Plan,
    ) {
        let width_in = |view: View| if view.topic == source.id { view.lanes } else { Lanes::ONE };
        let present = width_in(current);
        let needed = present.max(width_in(goal));
        let shown = source.group_lanes.width_shown_to(self.name);
        let has_lanes_out = present > Lanes::ONE && self.is_in_use(source);
        let must_close = source.group_lanes.growth.is_some() || self.group.has_outdated_indexes(source);
        let width = if must_close || audience.count == 0 {
            // Members that are only restarting then need no word from the metadata service.
            let may_return = !must_close && present > Lanes::ONE && self.now.steady_ms < plan.settles_at_ms();
            if has_lanes_out || may_return || shown == Lanes::ONE {
                return;
            }
            Lanes::ONE
        } else if needed > Lanes::ONE {
            // A lower count would make a classic group rebalance for nothing.
            let widest = source.layout(needed).widths().last().map_or(Lanes::ONE, |layout| layout.width);
            needed.max(shown).min(widest)
        } else {
            Lanes::ONE
        };
        let instance_ids: Vec<_> =
            audience.by_instance.keys().filter(|_| width > Lanes::ONE).cloned().collect();
        let told = source.group_lanes.shown.get(&**self.name).map_or(&[][..], |shown| &shown.instance_ids);
        let is_done = width == shown
            && width == plan.shown
            && instance_ids.iter().all(|id| told.binary_search(id).is_ok());
        if is_done || plan.is_showing {
            return;
        }
        if let Some((_, failed_ms)) =
            plan.show_failure.as_ref().filter(|(_, at_ms)| self.now.steady_ms < at_ms + SHOW_RETRY_MS)
        {
            return self.review_by(failed_ms + SHOW_RETRY_MS);
        }
        plan.is_showing = true;
        plan.shown = plan.shown.min(width);
        // A group that already has lanes could read nothing if it were refused.
        let is_first = present == Lanes::ONE && width > Lanes::ONE;
        let client_ids = self.context.image.lane_client_ids(self.name);
        let rule_check = is_first.then(|| self.rule_check(client_ids.to_owned(), &[source.id]));
        let lanes = ShownLanes {
            topic_id: source.id.to_bytes(),
            group: self.name.to_string(),
            width: width.count() as i32,
            instance_ids,
            version: self.context.image.version,
        };
        let show = Show { lanes, partitions: source.partitions.len() as i32, rule_check };
        self.context.errands.push(Errand::Show(Box::new(show)));
    }

    pub(in crate::shard) fn rule_check(&self, client_ids: String, topics: &[TopicId]) -> RuleCheck {
        let mut members = BTreeSet::new();
        let mut instance_ids = BTreeSet::new();
        self.group.for_each_reader(&self.context.image, |reader, _| {
            members.insert((reader.principal, reader.client_id));
            instance_ids.extend(Some(reader.instance_id).filter(|id| !id.is_empty()));
        });
        let request = ListRecentClientsRequest {
            group: self.name.to_string(),
            client_ids,
            instance_ids: instance_ids.into_iter().map(str::to_owned).collect(),
            topic_ids: topics.iter().map(|topic| topic.to_bytes()).collect(),
        };
        let members =
            members.into_iter().map(|(principal, client_id)| (principal.to_owned(), client_id.to_owned()));
        RuleCheck { request, members: members.collect() }
    }

    /// Sends `survey` once `interval_ms` has passed since the last. If it is the same as the last, it waits for
    /// `repeat_ms`, or is not sent.
    pub(super) fn survey_if_due(
        &mut self,
        survey: Survey,
        interval_ms: i64,
        repeat_ms: Option<i64>,
        plan: &mut Plan,
    ) {
        if plan.is_surveying {
            return;
        }
        let now_ms = self.now.steady_ms;
        let is_repeat = plan.findings.as_ref().is_some_and(|found| found.survey == survey);
        let wait_ms = if is_repeat { repeat_ms } else { Some(interval_ms) };
        let due_ms = wait_ms.map(|wait_ms| plan.surveyed_ms.map_or(now_ms, |last_ms| last_ms + wait_ms));
        if due_ms.is_some_and(|due_ms| due_ms <= now_ms) {
            plan.is_surveying = true;
            return self.context.errands.push(Errand::Survey(survey));
        }
        self.review_by(due_ms.unwrap_or(i64::MAX).min(match self.group.member_count() {
            0 => now_ms + repeat_ms.unwrap_or(interval_ms),
            // A commit does not have the group reviewed.
            _ => now_ms + interval_ms,
        }));
    }

    /// Raises the folded offsets to the first unread records that a survey found.
    fn fold_by(&mut self, findings: &Findings) {
        let Survey { source, from, old_offsets, .. } = &findings.survey;
        if self
            .group
            .wide_layout(*source)
            .is_none_or(|layout| *from != View { topic: *source, lanes: layout.width })
        {
            return;
        }
        for ((index, old), new) in (0..).zip(old_offsets).zip(&findings.new_offsets) {
            let partition = PartitionId::new(*source, index);
            let Some(folded) = self.group.offsets.get(&partition) else { continue };
            let first_unread = new.iter().copied().min().unwrap_or(0);
            let has_gone_back =
                self.group.places(partition, *from).iter().zip(old).any(|(now, then)| now < then);
            if !has_gone_back && position_of(folded).is_some_and(|folded| folded < first_unread) {
                self.fold(partition, first_unread, folded.time_ms);
            }
        }
    }
}
