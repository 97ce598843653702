//! The lanes that groups are shown of a topic, under its own name.

use std::sync::Arc;

use anabranch_api::internal::ShownLanes;
use anabranch_api::v1::AddPartitionsRequest;
use anabranch_api::{Error, ErrorCode, Result, TopicId};
use anabranch_record::Lanes;
use imbl::OrdMap;

use super::{Image, Topic, broken};
use crate::{Caller, LaneId, LaneRule, Layout};

/// `TopicInfo` and `ShownLanes` in `cluster.proto` describe the fields.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GroupLanes {
    pub shown: OrdMap<String, Arc<ShownLanes>>,
    /// The greatest width in `shown`.
    widest: Lanes,
    pub has_shown: bool,
    pub growth: Option<Arc<AddPartitionsRequest>>,
}

impl GroupLanes {
    pub fn width_shown_to(&self, group: &str) -> Lanes {
        self.shown.get(group).and_then(|shown| Lanes::new(shown.width)).unwrap_or_default()
    }
}

impl Topic {
    pub fn layout(&self, width: Lanes) -> Layout {
        Layout { partitions: self.partition_count() as i32, width }
    }

    /// The lane with this index, if it is not a stored partition and some group is shown it.
    ///
    /// A topic grows only while no group is shown its lanes. So a broker that has yet to hear of a new partition does
    /// not take its index for a lane's.
    pub fn shown_lane(&self, index: i32) -> Option<LaneId> {
        let lane = self.layout(Lanes::ONE).lane_at(index)?;
        (Lanes::ONE < lane.width && lane.width <= self.group_lanes.widest).then_some(lane)
    }
}

impl Image {
    pub(super) fn put_shown_lanes(&mut self, shown: &ShownLanes) -> Result<()> {
        let topic = self.topics.get_mut(&TopicId::try_from(&shown.topic_id)?);
        let topic = topic.ok_or_else(|| broken("a group is shown the lanes of no topic"))?;
        let lanes = &mut Arc::make_mut(topic).group_lanes;
        if shown.width > 1 {
            lanes.shown.insert(shown.group.clone(), Arc::new(shown.clone()));
        } else {
            lanes.shown.remove(&shown.group);
        }
        lanes.widest = lanes.shown.values().filter_map(|one| Lanes::new(one.width)).max().unwrap_or_default();
        Ok(())
    }

    /// The widest lanes of `topic` that a Kafka client is shown, if it is one of a group's that has some.
    pub fn lanes_shown_to<'a>(&self, caller: &Caller, topic: &'a Topic) -> Option<&'a ShownLanes> {
        self.lane_groups_of(caller, topic).max_by_key(|shown| shown.width)
    }

    /// The groups with lanes of `topic` whose rules match a Kafka client.
    pub fn lane_groups_of<'a>(
        &self,
        caller: &Caller,
        topic: &'a Topic,
    ) -> impl Iterator<Item = &'a ShownLanes> {
        topic.group_lanes.shown.values().map(Arc::as_ref).filter(move |shown| {
            let client_ids = self.lane_client_ids(&shown.group);
            LaneRule { group: &shown.group, client_ids, instance_ids: &shown.instance_ids }
                .admits(self, caller)
        })
    }

    /// Refuses a write to the index of a lane that the caller is shown.
    pub fn refuse_write_to_lane(&self, caller: &Caller, topic: &Topic, index: i32) -> Result<()> {
        let Some(shown) = topic.shown_lane(index).and_then(|_| self.lanes_shown_to(caller, topic)) else {
            return Ok(());
        };
        let message = format!(
            "{}-{index} is a lane, and takes no writes. Client id {:?} sees it because lanes.client.ids of group {:?} \
             matches it; give the producer another client.id",
            topic.name, caller.client_id, shown.group
        );
        Err(Error::new(ErrorCode::NotAllowed, message))
    }
}
