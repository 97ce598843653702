//! Lane topics in the image. One has no state of its own: each of its partitions is a slice of a source's.

use std::sync::Arc;

use anabranch_api::internal::LaneInfo;
use anabranch_api::{Error, ErrorCode, Result, TopicId, v1};
use anabranch_record::Lanes;

use crate::config::LANE_COMPRESSION;
use crate::image::{Image, Partition, Topic, broken};
use crate::{Caller, LaneId};

/// What makes a topic a lane topic. The source exists for as long as it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneView {
    pub source: TopicId,
    pub lanes: Lanes,
    /// It follows the source's, so that whoever compares two images sees the lane topic grow.
    pub(crate) partition_count: usize,
}

/// The stored partition behind one that a client named.
#[derive(Clone, Copy, Debug)]
pub struct Located<'a> {
    pub source: &'a Topic,
    pub index: i32,
    pub state: &'a Partition,
    /// Which of how many lanes was named; the only one if the partition itself was.
    pub lanes: Lanes,
    pub slice: u8,
}

impl LaneView {
    pub(crate) fn new(info: &LaneInfo, image: &Image) -> Result<Self> {
        let source = image.topics.get(&TopicId::try_from(&info.source_id)?);
        let (source, lanes) = (source.filter(|source| source.view.is_none()))
            .zip(Lanes::new(info.lanes_per_partition))
            .ok_or_else(|| broken("a lane topic has no source, or a bad number of lanes"))?;
        Ok(Self { source: source.id, lanes, partition_count: source.partitions.len() * lanes.count() })
    }

    pub(crate) fn to_info(self) -> LaneInfo {
        LaneInfo { source_id: self.source.to_bytes(), lanes_per_partition: self.lanes.count() as i32 }
    }
}

impl Image {
    /// The topic that stores the records of `topic`, which is that topic itself unless it is a lane topic.
    pub fn source_of<'a>(&'a self, topic: &'a Topic) -> &'a Topic {
        topic.view.map_or(topic, |view| &self.topics[&view.source])
    }

    pub fn lanes_of(&self, source: TopicId) -> impl Iterator<Item = &Arc<Topic>> {
        let all = (source, TopicId([0; 16]))..=(source, TopicId([u8::MAX; 16]));
        self.lane_topics.range(all).map(|(_, id)| &self.topics[id])
    }

    /// Every topic, in an order in which they can be created.
    pub fn sources_first(&self) -> impl Iterator<Item = &Arc<Topic>> {
        let sources = self.topics.values().filter(|topic| topic.view.is_none());
        sources.chain(self.lane_topics.iter().map(|(_, id)| &self.topics[id]))
    }

    pub(crate) fn grow_lanes_of(&mut self, source: TopicId) {
        for id in self.lanes_of(source).map(|topic| topic.id).collect::<Vec<_>>() {
            if let Some(view) = &mut Arc::make_mut(&mut self.topics[&id]).view {
                view.partition_count += view.lanes.count();
            }
        }
    }

    /// As [`shown`](Self::shown), and then the lanes that this Kafka client's group reads.
    pub fn shown_to<'a>(
        &'a self,
        caller: &Caller,
        topic: &'a Topic,
    ) -> impl Iterator<Item = (i32, &'a Partition)> {
        let width = self.lanes_shown_to(caller, topic).map_or(1, |shown| shown.width as usize);
        let once_for_each_lane =
            std::iter::repeat_n(topic, 2 * width - 1).flat_map(|topic| self.shown(topic));
        (0..).zip(once_for_each_lane.map(|(_, partition)| partition))
    }

    /// The partitions that all clients see, with their indexes.
    pub fn shown<'a>(&'a self, topic: &'a Topic) -> impl Iterator<Item = (i32, &'a Partition)> {
        let stored = self.source_of(topic).partitions.iter();
        let lanes = topic.lanes().count();
        (0..).zip(stored.flat_map(move |partition| std::iter::repeat_n(partition, lanes)))
    }

    /// Finds a partition or lane that some client sees, or gives the error for one that does not exist.
    pub fn locate<'a>(&'a self, topic: &'a Topic, index: i32) -> Result<Located<'a>> {
        if let Some(LaneId { partition: index, width: lanes, slice }) = topic.shown_lane(index) {
            return Ok(Located { source: topic, index, state: topic.partition(index)?, lanes, slice });
        }
        topic.check_partition(index)?;
        let source = self.source_of(topic);
        let lanes = topic.lanes().count() as i32;
        let slice = (index % lanes) as u8;
        let index = index / lanes;
        Ok(Located { source, index, state: source.partition(index)?, lanes: topic.lanes(), slice })
    }

    /// The topics that show the same records as `topic`, and that topic itself. Their source is first.
    pub fn views_of<'a>(&'a self, topic: &'a Topic) -> impl Iterator<Item = &'a Topic> {
        let source = self.source_of(topic);
        std::iter::once(source).chain(self.lanes_of(source.id).map(Arc::as_ref))
    }

    /// Whether lanes that are read through `topic` are compressed as their source's batches are.
    pub fn compresses_lanes_of(&self, topic: &Topic) -> bool {
        let is_turned_off =
            topic.configs.get(LANE_COMPRESSION).is_some_and(|codec| codec.trim() == "uncompressed");
        // Until then a lane topic could not turn it off.
        self.cluster_version() >= 2 && !(topic.view.is_some() && is_turned_off)
    }

    /// Refuses a lane topic. `remedy` is what to do to its source instead, as in "write to".
    pub fn refuse_lanes(&self, topic: &Topic, remedy: &str) -> Result<()> {
        if topic.view.is_none() {
            return Ok(());
        }
        let name = &topic.name;
        let source = &self.source_of(topic).name;
        let message = format!("{name:?} is a lane topic, a read-only view; {remedy} its source, {source:?}");
        Err(Error::new(ErrorCode::NotAllowed, message))
    }

    pub fn describe_lanes(&self, topic: &Topic) -> Option<v1::LaneView> {
        let lanes_per_partition = topic.view?.lanes.count() as i32;
        Some(v1::LaneView { source: self.source_of(topic).name.clone(), lanes_per_partition })
    }
}
