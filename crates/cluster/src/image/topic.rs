//! What the metadata says of one topic.

use std::collections::BTreeMap;
use std::sync::Arc;

use anabranch_api::{Error, ErrorCode, Result, TopicId, internal};
use anabranch_record::Lanes;

use super::{GroupLanes, LaneView, Partition, Partitions};

#[derive(Clone, Debug, PartialEq)]
pub struct Topic {
    pub id: TopicId,
    pub name: String,
    pub internal: bool,
    pub configs: BTreeMap<String, String>,
    /// Those that brokers store, so none in a lane topic. [`Image::shown`](super::Image::shown) gives those that clients see.
    pub partitions: Partitions,
    pub view: Option<LaneView>,
    pub group_lanes: GroupLanes,
    /// Present if a mirror created it.
    pub mirror: Option<Arc<internal::TopicMirror>>,
}

impl Topic {
    /// An ordinary topic, with no partitions or configs yet.
    pub fn new(id: TopicId, name: &str) -> Self {
        Self {
            id,
            name: name.to_owned(),
            internal: false,
            configs: BTreeMap::new(),
            partitions: Partitions::default(),
            view: None,
            group_lanes: GroupLanes::default(),
            mirror: None,
        }
    }

    /// How many partitions it shows for each that is stored.
    pub fn lanes(&self) -> Lanes {
        self.view.map_or(Lanes::ONE, |view| view.lanes)
    }

    /// How many partitions clients see.
    pub fn partition_count(&self) -> usize {
        self.view.map_or(self.partitions.len(), |view| view.partition_count)
    }

    /// Fails unless clients see a partition with this index.
    pub fn check_partition(&self, index: i32) -> Result<()> {
        let exists = usize::try_from(index).is_ok_and(|index| index < self.partition_count());
        if exists { Ok(()) } else { Err(self.no_partition(index)) }
    }

    fn no_partition(&self, index: i32) -> Error {
        let last = self.partition_count().saturating_sub(1);
        let message = format!("topic {:?} has no partition {index}; it has 0 to {last}", self.name);
        Error::new(ErrorCode::UnknownPartition, message)
    }

    /// The stored partition, or the error for one that does not exist.
    pub fn partition(&self, index: i32) -> Result<&Partition> {
        let found = usize::try_from(index).ok().and_then(|index| self.partitions.get(index));
        found.ok_or_else(|| self.no_partition(index))
    }

    /// The stored partitions with their indexes.
    pub fn indexed(&self) -> impl Iterator<Item = (i32, &Partition)> {
        (0..).zip(self.partitions.iter())
    }

    pub fn to_info(&self) -> internal::TopicInfo {
        internal::TopicInfo {
            id: self.id.to_bytes(),
            name: self.name.clone(),
            internal: self.internal,
            configs: self.configs.clone(),
            lanes: self.view.map(LaneView::to_info),
            has_shown_lanes: self.group_lanes.has_shown,
            growth: self.group_lanes.growth.as_deref().cloned(),
            mirror: self.mirror.as_deref().cloned(),
        }
    }
}
