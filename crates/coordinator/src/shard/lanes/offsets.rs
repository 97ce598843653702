//! A group's offsets in lanes, and their folding into one for the partition.
//!
//! While a group reads in lanes, a partition's own offset record holds the *folded offset*: no lane has an unread record
//! below it. Tools that follow `__consumer_offsets` see that record, and the lanes' offsets expire with it.

use std::ops::RangeInclusive;

use anabranch_api::internal::inspection::Query;
use anabranch_api::internal::{Inspection, Slice, StoredOffset, Translation};
use anabranch_api::{Error, ErrorCode, Result, TopicId};
use anabranch_cluster::image::Topic;
use anabranch_cluster::{Image, LaneId, PartitionId};
use anabranch_record::Lanes;

use super::View;
use crate::model::EARLIEST_OFFSET;
use crate::shard::Edit;
use crate::shard::group::Group;
use crate::store::Change;

/// In a [`Translation`], a lane that has read nothing.
pub(in crate::shard) const UNREAD: i64 = -1;
/// A folded offset that has not moved is stored again only this often, for the sake of its expiry.
const REFOLD_INTERVAL_MS: i64 = 1000;

fn lanes_of(partition: PartitionId) -> RangeInclusive<(TopicId, LaneId)> {
    let widest = Lanes::new(Lanes::MAX).expect("the most lanes are a width");
    let last = LaneId { partition: partition.index, width: widest, slice: u8::MAX };
    (partition.topic, LaneId::whole(partition.index))..=(partition.topic, last)
}

/// Where a group goes on, if this is a place.
pub(in crate::shard) fn position_of(stored: &StoredOffset) -> Option<i64> {
    match stored.offset {
        EARLIEST_OFFSET => Some(0),
        offset => (offset >= 0).then_some(offset),
    }
}

impl Group {
    /// The offset of a partition, or of a lane at the group's width.
    pub(in crate::shard) fn offset(&self, id: &PartitionId) -> Option<&StoredOffset> {
        match self.lane(*id) {
            Some(lane) => self.lane_offsets.get(&(id.topic, lane)),
            None => self.offsets.get(id),
        }
    }

    /// As [`offset`](Self::offset), for a caller who may name a lane of any width.
    pub(in crate::shard) fn folded_offset(&self, topic: &Topic, index: i32) -> Option<StoredOffset> {
        let lane = topic.layout(Lanes::ONE).lane_at(index).filter(|lane| lane.width > Lanes::ONE);
        let Some((layout, lane)) = self.wide_layout(topic.id).zip(lane) else {
            return self.offsets.get(&PartitionId::new(topic.id, index)).cloned();
        };
        let parts: Vec<_> =
            lane.overlapping(layout.width).map(|part| self.lane_offsets.get(&(topic.id, part))).collect();
        if let [only] = parts[..] {
            return only.cloned();
        }
        let time_ms = parts.iter().flatten().map(|stored| stored.time_ms).max()?;
        let offset = parts.iter().map(|part| part.and_then(position_of).unwrap_or(0)).min()?;
        Some(StoredOffset { offset, time_ms, ..StoredOffset::default() })
    }

    /// The offset of one lane of a view. `source` stores the view's records.
    pub(super) fn offset_in(&self, source: TopicId, view: View, lane: LaneId) -> Option<&StoredOffset> {
        match view.own_partition(source, lane) {
            Some(partition) => self.offsets.get(&partition),
            None => self.lane_offsets.get(&(source, lane)),
        }
    }

    /// The offsets of all the lanes of one stored partition in a view.
    pub(in crate::shard) fn places(&self, partition: PartitionId, view: View) -> Vec<i64> {
        let lanes = LaneId::whole(partition.index).overlapping(view.lanes);
        let offsets =
            lanes.map(|lane| self.offset_in(partition.topic, view, lane).map(|stored| stored.offset));
        offsets.map(|offset| offset.unwrap_or(UNREAD).max(UNREAD)).collect()
    }

    /// A question about a partition, or a lane at the group's width, that its leader can answer whatever it shows.
    pub(in crate::shard) fn inspection(&self, id: PartitionId, query: Option<Query>) -> Inspection {
        let lane =
            self.lane(id).map(|lane| Slice { width: lane.width.count() as i32, lane: lane.slice.into() });
        Inspection { partition: Some(self.stored_partition(id).into()), lane, query }
    }

    /// Finds the first unread record of a lane, or of a partition that is read in lanes. Most clients commit one past
    /// their last record, which in a lane would show as lag for ever.
    pub(in crate::shard) fn gap_inspection(
        &self,
        image: &Image,
        id: PartitionId,
    ) -> Option<(Inspection, usize)> {
        let topic = image.topics.get(&id.topic)?;
        let offset = self.folded_offset(topic, id.index)?.offset;
        if offset < 0 || self.has_outdated_indexes(topic) {
            return None;
        }
        if topic.view.is_some() || self.lane(id).is_some() {
            return Some((self.inspection(id, Some(Query::Offset(offset))), 0));
        }
        let layout = self.wide_layout(id.topic)?;
        let lane = layout.lane_at(id.index).filter(|lane| lane.width < layout.width)?;
        let partition = PartitionId::new(id.topic, lane.partition);
        let old_offsets = self.places(partition, self.view_through(topic));
        let translation = Translation { old_offsets, new_width: lane.width.count() as i32, count_up_to: 0 };
        Some((self.inspection(partition, Some(Query::Translate(translation))), lane.slice.into()))
    }

    /// Fails unless `index` is a stored partition, or a lane that is no finer than the group's.
    pub(in crate::shard) fn check_index(&self, topic: &Topic, index: i32) -> Result<PartitionId> {
        let id = PartitionId::new(topic.id, index);
        let Some(layout) = self.wide_layout(topic.id) else {
            return topic.check_partition(index).map(|()| id);
        };
        if self.has_outdated_indexes(topic) {
            let message = format!("topic {:?} has grown, and its lanes are getting new indexes", topic.name);
            return Err(Error::new(ErrorCode::CoordinatorLoading, message));
        }
        if usize::try_from(index).is_ok_and(|index| index < layout.shown_count()) {
            return Ok(id);
        }
        let last = layout.shown_count() - 1;
        let message =
            format!("topic {:?} has no partition or lane {index}; this group has 0 to {last}", topic.name);
        Err(Error::new(ErrorCode::UnknownPartition, message))
    }
}

impl View {
    /// The partition whose offset record serves for this lane, unless it has a lane's record.
    pub(super) fn own_partition(self, source: TopicId, lane: LaneId) -> Option<PartitionId> {
        let index = lane.partition * self.lanes.count() as i32 + i32::from(lane.slice);
        (self.topic != source || self.lanes == Lanes::ONE).then_some(PartitionId::new(self.topic, index))
    }

    /// The index by which members know this lane.
    pub(in crate::shard) fn id_of(self, source: &Topic, lane: LaneId) -> PartitionId {
        let shown = || PartitionId::new(source.id, source.layout(self.lanes).index_of(lane));
        self.own_partition(source.id, lane).unwrap_or_else(shown)
    }
}

impl Edit<'_> {
    /// Stores an offset for a partition or lane, and so for all the lanes within it.
    pub(in crate::shard) fn write_offset(&mut self, id: PartitionId, stored: StoredOffset) {
        let Some(layout) = self.group.wide_layout(id.topic) else {
            return self.write(Change::Offset(id, Some(stored)));
        };
        let named = layout.lane_at(id.index).expect("the index was checked");
        let position = position_of(&stored).unwrap_or(0);
        let mut goes_back = false;
        for lane in named.overlapping(layout.width) {
            let old = self.group.lane_offsets.get(&(id.topic, lane)).and_then(position_of);
            goes_back |= old.is_none_or(|old| position < old);
            self.write(Change::LaneOffset(id.topic, lane, Some(stored.clone())));
        }
        if named.width == Lanes::ONE {
            return self.write(Change::Offset(id, Some(stored)));
        }
        let partition = PartitionId::new(id.topic, named.partition);
        let folded = self.group.offsets.get(&partition).and_then(position_of).unwrap_or(0);
        // What a survey found still holds, unless this lane has gone back below it.
        self.fold(partition, if goes_back { folded.min(position) } else { folded }, stored.time_ms);
    }

    /// Stores a partition's folded offset: the lowest of its lanes', or `at_least` if that is more.
    pub(super) fn fold(&mut self, partition: PartitionId, at_least: i64, time_ms: i64) {
        let Some(layout) = self.group.wide_layout(partition.topic) else { return };
        let places = self.group.places(partition, View { topic: partition.topic, lanes: layout.width });
        let offset = places.into_iter().min().unwrap_or(0).max(at_least);
        let is_stored =
            |old: &StoredOffset| old.offset == offset && time_ms - old.time_ms < REFOLD_INTERVAL_MS;
        if !self.group.offsets.get(&partition).is_some_and(is_stored) {
            self.write(Change::Offset(
                partition,
                Some(StoredOffset { offset, time_ms, ..StoredOffset::default() }),
            ));
        }
    }

    /// Removes a stored partition's offset, with its lanes'.
    pub(in crate::shard) fn remove_offset(&mut self, partition: PartitionId) {
        self.remove_lane_offsets(partition, |_| true);
        if self.group.offsets.contains_key(&partition) {
            self.write(Change::Offset(partition, None));
        }
        for id in self.group.assignable_within(partition) {
            self.group.unmoved_since_ms.remove(&id);
        }
    }

    pub(super) fn remove_lane_offsets(
        &mut self,
        partition: PartitionId,
        is_removed: impl Fn(LaneId) -> bool,
    ) {
        let lanes = self.group.lane_offsets.range(lanes_of(partition)).map(|((_, lane), _)| *lane);
        for lane in lanes.filter(|lane| is_removed(*lane)).collect::<Vec<_>>() {
            self.write(Change::LaneOffset(partition.topic, lane, None));
        }
    }

    /// Removes all that the group has stored for a topic, but its baseline.
    pub(in crate::shard) fn remove_offsets_of(&mut self, topic: TopicId) {
        let partitions =
            self.group.offsets.range(PartitionId::all_of(topic)).map(|(partition, _)| *partition);
        for partition in partitions.collect::<Vec<_>>() {
            self.remove_offset(partition);
        }
        if self.group.layouts.contains_key(&topic) {
            self.write(Change::Layout(topic, None));
        }
    }

    /// A switch too large for one batch may have been cut short, and left offsets of the width that it did not end at.
    pub(in crate::shard) fn remove_stray_lane_offsets(&mut self) {
        let group = &*self.group;
        let is_stray = |(topic, lane): &&(TopicId, LaneId)| {
            group.wide_layout(*topic).is_none_or(|layout| layout.width != lane.width)
                || !group.offsets.contains_key(&PartitionId::new(*topic, lane.partition))
        };
        for (topic, lane) in group.lane_offsets.keys().filter(is_stray).copied().collect::<Vec<_>>() {
            self.write(Change::LaneOffset(topic, lane, None));
        }
    }
}
