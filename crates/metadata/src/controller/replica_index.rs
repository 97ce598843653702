//! An index of the replicas on each broker, so that no change has to read every topic.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::internal::Delta;
use anabranch_api::internal::change::Change as Kind;
use anabranch_api::{NodeId, TopicId};
use anabranch_cluster::{Image, PartitionId};

/// How many replicas a broker has, and how many of those are their partition's first.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Load {
    pub(super) replicas: usize,
    pub(super) leads: usize,
}

impl Load {
    /// Counts a replica that has this place in its partition's list.
    pub(super) fn add(&mut self, place: usize) {
        self.replicas += 1;
        self.leads += usize::from(place == 0);
    }
}

/// It is derived from the image, and is rebuilt whenever it is found at another version.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct ReplicaIndex {
    version: u64,
    partitions: usize,
    by_broker: BTreeMap<NodeId, BTreeSet<PartitionId>>,
    leads: BTreeMap<NodeId, usize>,
}

impl ReplicaIndex {
    /// The number of partitions in the cluster.
    pub(super) fn partitions(&self) -> usize {
        self.partitions
    }

    pub(super) fn load(&self, broker: NodeId) -> Load {
        let replicas = self.by_broker.get(&broker).map_or(0, BTreeSet::len);
        Load { replicas, leads: self.leads.get(&broker).copied().unwrap_or(0) }
    }

    pub(super) fn of(&self, broker: NodeId) -> impl Iterator<Item = PartitionId> {
        self.by_broker.get(&broker).into_iter().flatten().copied()
    }

    pub(super) fn catch_up(&mut self, image: &Image) {
        if self.version == image.version {
            return;
        }
        *self = Self { version: image.version, ..Self::default() };
        for topic in image.topics.values() {
            for (index, partition) in topic.indexed() {
                self.add(PartitionId::new(topic.id, index), partition.replicas.iter().copied());
            }
        }
    }

    pub(super) fn follow(&mut self, before: &Image, delta: &Delta) {
        if self.version != before.version {
            return;
        }
        self.version = delta.version;
        let mut seen = BTreeSet::new();
        let mut seen_deleted = BTreeSet::new();
        // Only the last change to a partition counts.
        for change in delta.changes.iter().rev() {
            match &change.change {
                Some(Kind::Partition(info)) => {
                    let Ok(id) = TopicId::try_from(&info.topic_id) else { continue };
                    let partition = PartitionId::new(id, info.index);
                    if !seen.insert(partition) {
                        continue;
                    }
                    let old =
                        before.topics.get(&id).and_then(|topic| topic.partitions.get(info.index as usize));
                    if let Some(old) = old {
                        self.remove(partition, &old.replicas);
                    }
                    self.add(partition, info.replicas.iter().copied().map(NodeId));
                }
                Some(Kind::TopicDeleted(deleted)) => {
                    let topic = TopicId::try_from(&deleted.id).ok().and_then(|id| before.topics.get(&id));
                    let Some(topic) = topic.filter(|topic| seen_deleted.insert(topic.id)) else { continue };
                    for (index, partition) in topic.indexed() {
                        self.remove(PartitionId::new(topic.id, index), &partition.replicas);
                    }
                }
                _ => {}
            }
        }
    }

    fn add(&mut self, partition: PartitionId, replicas: impl Iterator<Item = NodeId>) {
        self.partitions += 1;
        for (place, broker) in replicas.enumerate() {
            if place == 0 {
                *self.leads.entry(broker).or_default() += 1;
            }
            self.by_broker.entry(broker).or_default().insert(partition);
        }
    }

    fn remove(&mut self, partition: PartitionId, replicas: &[NodeId]) {
        assert!(self.partitions > 0, "partition {partition:?} was never counted");
        self.partitions -= 1;
        if let Some((broker, leads)) = replicas.first().and_then(|first| self.leads.remove_entry(first)) {
            self.leads.extend((leads > 1).then_some((broker, leads - 1)));
        }
        for broker in replicas {
            if self.by_broker.get_mut(broker).is_some_and(|held| held.remove(&partition) && held.is_empty()) {
                self.by_broker.remove(broker);
            }
        }
    }
}
