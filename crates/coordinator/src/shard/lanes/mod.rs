//! A group's lanes: the width at which it reads each topic, and the switch from one width to another.
//!
//! `review` runs whenever a group has changed. For each topic it picks a `goal`, has the brokers show that width
//! (`errands`), and takes the `switch` as far as it can go. The outcome is the group's `Steering`, which says what
//! members may be assigned. A move between a topic and its lane topics is a switch too.
//!
//! Only the width and the `offsets` are stored, in one write. A new coordinator starts an unfinished switch again.

mod errands;
mod goal;
mod offsets;
mod plan;
mod readers;
mod review;
mod stale_commits;
mod starts;
mod steering;
mod switch;

use anabranch_api::TopicId;
use anabranch_cluster::image::Topic;
use anabranch_cluster::{LaneId, Layout, PartitionId};
use anabranch_record::Lanes;

pub use self::errands::{Errand, RuleCheck, Show, Survey};
pub(super) use self::offsets::{UNREAD, position_of};
pub(super) use self::plan::Plan;
pub(super) use self::stale_commits::SeenCommits;
pub(super) use self::steering::{Sharing, Steering};
use super::group::Group;

/// One way to read a stored topic: through it or one of its lane topics, with so many lanes to a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct View {
    pub(super) topic: TopicId,
    pub(super) lanes: Lanes,
}

impl Group {
    /// Absent unless the group reads the topic in lanes, under the topic's own name.
    pub(super) fn wide_layout(&self, topic: TopicId) -> Option<Layout> {
        let stored = self.layouts.get(&topic).filter(|stored| stored.width > 1)?;
        Some(Layout { partitions: stored.partitions, width: Lanes::new(stored.width)? })
    }

    pub(super) fn view_through(&self, topic: &Topic) -> View {
        View {
            topic: topic.id,
            lanes: self.wide_layout(topic.id).map_or(topic.lanes(), |layout| layout.width),
        }
    }

    /// The lane with this index, if it is of the width at which the group reads.
    pub(super) fn lane(&self, id: PartitionId) -> Option<LaneId> {
        let layout = self.wide_layout(id.topic)?;
        layout.lane_at(id.index).filter(|lane| lane.width == layout.width)
    }

    /// `id` itself, unless it is one of the group's lanes.
    pub(super) fn stored_partition(&self, id: PartitionId) -> PartitionId {
        self.lane(id).map_or(id, |lane| PartitionId::new(id.topic, lane.partition))
    }

    /// What members are assigned for `id`: that itself, or the lanes within it.
    pub(super) fn assignable_within(&self, id: PartitionId) -> Vec<PartitionId> {
        let Some(layout) = self.wide_layout(id.topic) else { return vec![id] };
        let lanes = layout.lane_at(id.index).into_iter().flat_map(|lane| lane.overlapping(layout.width));
        lanes.map(|lane| PartitionId::new(id.topic, layout.index_of(lane))).collect()
    }

    /// Whether the topic has grown since the group's lanes were numbered.
    pub(super) fn has_outdated_indexes(&self, topic: &Topic) -> bool {
        self.wide_layout(topic.id).is_some_and(|layout| layout.partitions as usize != topic.partition_count())
    }
}
