//! The id of a partition, as every server knows it.

use std::ops::RangeInclusive;

use anabranch_api::internal::{PartitionKey, StoredPartition};
use anabranch_api::{Error, ErrorCode, Result, TopicId};

/// A partition of a topic, by the topic's id. Kafka's name for it is `TopicIdPartition`.
///
/// Ids sort by topic and then by index, which [`PartitionId::all_of`] and stored lists rely on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PartitionId {
    pub topic: TopicId,
    pub index: i32,
}

impl PartitionId {
    pub const fn new(topic: TopicId, index: i32) -> Self {
        Self { topic, index }
    }

    /// Every partition that `topic` could have.
    pub fn all_of(topic: TopicId) -> RangeInclusive<Self> {
        Self::new(topic, 0)..=Self::new(topic, i32::MAX)
    }
}

impl From<PartitionId> for PartitionKey {
    fn from(id: PartitionId) -> Self {
        Self { topic_id: id.topic.to_bytes(), partition: id.index }
    }
}

impl TryFrom<Option<PartitionKey>> for PartitionId {
    type Error = Error;

    fn try_from(key: Option<PartitionKey>) -> Result<Self> {
        let key =
            key.ok_or_else(|| Error::new(ErrorCode::InvalidRequest, "the request names no partition"))?;
        Ok(Self { topic: TopicId::try_from(&key.topic_id)?, index: key.partition })
    }
}

impl From<PartitionId> for StoredPartition {
    fn from(id: PartitionId) -> Self {
        Self { topic_id: id.topic.to_bytes(), partition: id.index }
    }
}

impl TryFrom<&StoredPartition> for PartitionId {
    type Error = Error;

    fn try_from(stored: &StoredPartition) -> Result<Self> {
        Ok(Self { topic: TopicId::try_from(&stored.topic_id)?, index: stored.partition })
    }
}
