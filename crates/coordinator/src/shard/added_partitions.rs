//! Partitions that were added after a group first used their topic. The group starts each at its first record, whatever
//! its reset policy, or it would skip what was written before a member noticed the partition.
//!
//! A topic's *baseline* is its partition count when the group first used it. Partitions from there on were added later.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::TopicId;
use anabranch_api::internal::StoredOffset;
use anabranch_api::v1::{CommittedOffset, TopicPartitions};
use anabranch_cluster::{Image, PartitionId};

use super::group::Group;
use super::lanes::position_of;
use super::{Edit, Shard};
use crate::model::EARLIEST_OFFSET;
use crate::store::Change;

impl Group {
    pub(super) fn is_added_later(&self, partition: PartitionId) -> bool {
        self.baselines
            .get(&partition.topic)
            .is_some_and(|baseline| self.stored_partition(partition).index >= *baseline)
    }

    /// Where the group goes on in a partition, if it has committed a place there.
    pub(super) fn position(&self, partition: &PartitionId) -> Option<i64> {
        position_of(self.offset(partition)?)
    }

    /// Whether a member with no offset to go on from starts at the first record, whatever its reset policy.
    pub(super) fn starts_at_first_record(&self, partition: PartitionId) -> bool {
        match self.offset(&partition) {
            Some(stored) if stored.offset < 0 => stored.offset == EARLIEST_OFFSET,
            _ => self.is_added_later(partition),
        }
    }

    /// The added partitions that have no committed offset, and so will be read from their start.
    pub(super) fn unread_added_partitions(&self, image: &Image) -> impl Iterator<Item = PartitionId> {
        let added = self.baselines.iter().flat_map(|(&topic, &baseline)| {
            let count = image.topics.get(&topic).map_or(0, |topic| topic.partition_count() as i32);
            (baseline..count).map(move |index| PartitionId { topic, index })
        });
        added.filter(|partition| !self.offsets.contains_key(partition))
    }
}

impl Shard {
    /// The added partitions that `topics` name by index and that have no committed offset, each with offset 0. A client
    /// that gets no native assignment can be told where to start in no other way.
    ///
    /// `counts_at_broker` are the topics' partition counts where the broker's metadata may be ahead of ours.
    pub(crate) fn added_partition_offsets(
        &self,
        group: &str,
        topics: &[TopicPartitions],
        counts_at_broker: &BTreeMap<String, i32>,
    ) -> Vec<CommittedOffset> {
        let Some(group) = self.groups.get(group) else { return Vec::new() };
        let mut seen = BTreeSet::new();
        let mut offsets = Vec::new();
        for asked in topics {
            let Some(topic) = self.context.image.topic(&asked.topic) else { continue };
            let count_at_broker = counts_at_broker.get(&asked.topic).copied().unwrap_or(0);
            let count = count_at_broker.max(topic.partition_count() as i32);
            for &index in &asked.partitions {
                let partition = PartitionId { topic: topic.id, index };
                if (index < count || group.lane(partition).is_some())
                    && group.is_added_later(partition)
                    && group.offset(&partition).is_none()
                    && seen.insert(partition)
                {
                    offsets.push(CommittedOffset {
                        topic: topic.name.clone(),
                        topic_id: topic.id.to_bytes(),
                        partition: index,
                        ..CommittedOffset::default()
                    });
                }
            }
        }
        offsets
    }
}

impl Edit<'_> {
    /// The group's members use `topic`. From now on, partitions that are added to it count as added later.
    pub(super) fn record_baseline(&mut self, topic: TopicId) {
        self.own_if_mirrored(topic);
        self.put_baseline(topic);
    }

    pub(super) fn put_baseline(&mut self, topic: TopicId) {
        if !self.group.baselines.contains_key(&topic) {
            let count = self.context.image.topics.get(&topic).map_or(0, |topic| topic.partition_count());
            self.write(Change::Baseline(topic, Some(count as i32)));
        }
    }

    /// The group subscribed before `topic` existed, so all its partitions count as added later.
    pub(super) fn record_zero_baseline(&mut self, topic: TopicId) {
        self.own_if_mirrored(topic);
        if !self.group.baselines.contains_key(&topic) {
            self.write(Change::Baseline(topic, Some(0)));
        }
    }

    /// Records baselines for classic members' topics now, since the members may read for long before they commit.
    pub(super) fn record_classic_baselines(&mut self) {
        for topic in self.group.classic_topics(&self.context.image).unwrap_or_default() {
            self.record_baseline(topic);
        }
        self.drop_idle_baselines();
    }

    /// Forgets the topics that the group neither subscribes to nor has offsets for.
    pub(super) fn drop_idle_baselines(&mut self) {
        let group = &*self.group;
        let mut idle: Vec<_> =
            group.baselines.keys().copied().filter(|id| !group.has_offsets_for(*id)).collect();
        if !idle.is_empty() {
            let in_use = group.topics_in_use(&self.context.image);
            idle.retain(|topic| !in_use.has(*topic));
        }
        for topic in idle {
            self.write(Change::Baseline(topic, None));
        }
    }

    /// Call it after offsets were deleted or have expired. Their partitions then follow the reset policy, as in Kafka,
    /// and are not read from the start again.
    pub(super) fn raise_baselines_past(&mut self, removed: &[PartitionId]) {
        self.drop_idle_baselines();
        let removed: BTreeSet<_> = removed.iter().copied().collect();
        for &last in removed.iter().rev() {
            if !self.group.is_added_later(last) {
                continue;
            }
            // Unread partitions that fall below the new baseline keep their start, as a committed offset.
            for index in self.group.baselines[&last.topic]..last.index {
                let partition = PartitionId { topic: last.topic, index };
                if !removed.contains(&partition) && !self.group.offsets.contains_key(&partition) {
                    self.put_offset(
                        partition,
                        StoredOffset { time_ms: self.now.wall_ms, ..StoredOffset::default() },
                    );
                }
            }
            self.write(Change::Baseline(last.topic, Some(last.index + 1)));
        }
    }
}
