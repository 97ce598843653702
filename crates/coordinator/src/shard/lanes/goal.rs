//! Chooses the view through which a group should read a topic.

use std::collections::BTreeMap;

use anabranch_api::TopicId;
use anabranch_cluster::config::LaneMode;
use anabranch_cluster::image::Topic;
use anabranch_cluster::{Layout, PartitionId};
use anabranch_record::Lanes;

use super::readers::Audience;
use super::{Plan, View};
use crate::limits::check_write;
use crate::shard::Edit;

/// Work is shared evenly if the busiest member has at most this much of the mean, in percent.
const EVEN_PERCENT: usize = 125;

#[derive(Clone, Copy, Debug)]
pub(super) struct Goal {
    pub(super) view: View,
    /// Nobody could read if the group stayed as it is, or an operator has said so. It switches even if records repeat.
    pub(super) is_forced: bool,
}

fn is_even(layout: Layout, members: usize) -> bool {
    100 * layout.lane_count().div_ceil(members) * members <= EVEN_PERCENT * layout.lane_count()
}

/// The width for `lanes=auto`. `widths` has those that are possible, narrowest first.
fn automatic_width(widths: &[Layout], present: Layout, members: usize, has_settled: bool) -> Lanes {
    if members <= present.lane_count() && !has_settled {
        return present.width;
    }
    if members <= present.partitions as usize {
        return Lanes::ONE;
    }
    let even = widths.iter().find(|layout| layout.lane_count() >= members && is_even(**layout, members));
    even.or(widths.last()).map_or(Lanes::ONE, |layout| layout.width)
}

impl Edit<'_> {
    /// The view that holds the group's place: the one that members read, or else the one with the latest commit.
    pub(super) fn current_view(&self, source: &Topic, audiences: &BTreeMap<TopicId, Audience>) -> View {
        let group = &*self.group;
        let mut views: Vec<_> = self
            .context
            .image
            .views_of(source)
            .filter(|view| group.baselines.contains_key(&view.id))
            .collect();
        if views.len() > 1 {
            views.sort_by_cached_key(|view| {
                let commits =
                    group.offsets.range(PartitionId::all_of(view.id)).map(|(_, stored)| stored.time_ms);
                (self.is_in_use(view), commits.max(), audiences.contains_key(&view.id), view.id == source.id)
            });
        }
        group.view_through(views.last().unwrap_or(&source))
    }

    /// Also notes in `plan` what the group's config calls for, and what stands in the way.
    pub(super) fn choose_goal(
        &self,
        source: &Topic,
        current: View,
        audiences: &BTreeMap<TopicId, Audience>,
        plan: &mut Plan,
    ) -> Goal {
        let image = &self.context.image;
        let subscribed = image.views_of(source).filter(|view| audiences.contains_key(&view.id));
        let topic =
            subscribed.min_by_key(|view| view.id != current.topic).unwrap_or(&image.topics[&current.topic]);
        let moves = topic.id != current.topic;
        plan.wanted = Lanes::ONE;
        plan.obstacle.clear();
        plan.unmatched.clear();
        if topic.id != source.id {
            return Goal { view: self.group.view_through(topic), is_forced: moves };
        }

        let nobody = Audience::default();
        let audience = audiences.get(&source.id).unwrap_or(&nobody);
        let present = if moves { Lanes::ONE } else { current.lanes };
        let fits = |layout: &Layout| {
            layout.width == Lanes::ONE || check_write(self.name, layout.lane_count(), 0).is_ok()
        };
        let widths: Vec<_> = source.layout(present).widths().filter(fits).collect();
        let widest = widths.last().map_or(Lanes::ONE, |layout| layout.width);
        let mode = if source.internal { LaneMode::OFF } else { image.lane_mode(self.name) };
        let has_settled = self.now.steady_ms >= plan.settles_at_ms();
        let mut width = match mode {
            _ if audience.count == 0 && !self.group.has_offsets_for(source.id) => Lanes::ONE,
            LaneMode::Fixed(width) if audience.count == 0 => width.min(present),
            LaneMode::Fixed(width) => width,
            // The lanes of a lane topic carry over to the same width without a repeat.
            LaneMode::Auto if moves && current.lanes.count().is_power_of_two() => current.lanes,
            LaneMode::Auto => automatic_width(&widths, source.layout(present), audience.count, has_settled),
        };
        plan.wanted = width;
        if width > widest {
            plan.obstacle = format!(
                "a topic with {} partitions has room for width {}",
                source.partitions.len(),
                widest.count()
            );
            width = widest;
        }

        if present.max(width) > Lanes::ONE {
            plan.unmatched = audience.unmatched.clone();
        }
        let mut must_narrow = present > widest;
        if let Some(reason) = self.group.reason_against_lanes().filter(|_| present.max(width) > Lanes::ONE) {
            plan.obstacle = format!("the group cannot have lanes: {reason}");
            width = Lanes::ONE;
            must_narrow = true;
        } else if !plan.unmatched.is_empty() {
            let unmatched = plan.unmatched.len();
            plan.obstacle =
                format!("lanes.client.ids does not match {unmatched} of its {} members", audience.count);
            must_narrow |= unmatched == audience.count;
            width = if unmatched == audience.count { Lanes::ONE } else { width.min(present) };
        } else if let Some((failure, _)) = plan.show_failure.as_ref().filter(|_| width > plan.shown) {
            plan.obstacle = failure.clone();
            // Members that have moved here read nothing until the switch is done.
            width = if moves { Lanes::ONE } else { width };
        }
        plan.is_forced &= width < present;
        Goal {
            view: View { topic: source.id, lanes: width },
            is_forced: moves || must_narrow || plan.is_forced,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn width(partitions: i32, present: usize, members: usize, has_settled: bool) -> usize {
        let present = Layout { partitions, width: Lanes::new(present).unwrap() };
        automatic_width(&Vec::from_iter(present.widths()), present, members, has_settled).count()
    }

    #[test]
    fn auto_takes_the_least_width_that_shares_the_work_evenly() {
        let members = [1, 2, 3, 4, 6, 11, 12, 48, 5000];
        assert_eq!(members.map(|members| width(3, 1, members, false)), [1, 1, 1, 4, 2, 16, 4, 16, 256]);
    }

    #[test]
    fn auto_switches_at_once_only_for_a_member_that_would_be_idle() {
        assert_eq!([3, 11, 12, 13].map(|members| width(3, 4, members, false)), [4, 4, 4, 8]);
        assert_eq!([0, 3, 6, 11, 12].map(|members| width(3, 4, members, true)), [1, 1, 2, 16, 4]);
    }
}
