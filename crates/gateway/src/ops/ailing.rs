//! The partitions that lack a leader or replicas, and which of them a status lists.

use anabranch_api::v1;
use anabranch_cluster::Image;
use anabranch_cluster::image::{Partition, Topic};

use super::cluster::numbers;

const MAX_LISTED: usize = 100;

/// Worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Ailment {
    Offline,
    BelowMinimum,
    UnderReplicated,
}

pub(super) struct Ailing<'a> {
    ailment: Ailment,
    topic: &'a Topic,
    index: i32,
    partition: &'a Partition,
}

impl<'a> Ailing<'a> {
    /// `None` if the partition is well.
    pub(super) fn check(
        topic: &'a Topic,
        index: i32,
        partition: &'a Partition,
        min_insync_replicas: Option<usize>,
    ) -> Option<Self> {
        let lags = |id| !partition.in_sync_replicas.contains(id) && !partition.adding_replicas.contains(id);
        let ailment = if partition.leader.is_none() {
            Ailment::Offline
        } else if partition.in_sync_replicas.len() < partition.min_in_sync(min_insync_replicas) {
            Ailment::BelowMinimum
        } else if partition.replicas.iter().any(lags) {
            Ailment::UnderReplicated
        } else {
            return None;
        };
        Some(Self { ailment, topic, index, partition })
    }

    fn describe(&self, image: &Image) -> v1::AilingPartition {
        let is_offline = self.ailment == Ailment::Offline;
        v1::AilingPartition {
            topic: self.topic.name.clone(),
            partition: self.index,
            replicas: numbers(&self.partition.replicas),
            in_sync_replicas: numbers(&self.partition.in_sync_replicas),
            waits_for: if is_offline { image.awaited_by(self.partition) } else { String::new() },
            internal: self.topic.internal,
        }
    }
}

/// A list for each [`Ailment`], given all such partitions in order of topic and index.
pub(super) fn list(
    image: &Image,
    mut all: Vec<Ailing<'_>>,
    skipped: Option<u32>,
) -> [v1::AilingPartitions; 3] {
    all.sort_by_key(|one| (one.topic.internal, one.ailment));
    let page = skipped.map(|skipped| skipped as usize..(skipped as usize).saturating_add(MAX_LISTED));
    let mut lists = <[v1::AilingPartitions; 3]>::default();
    for (place, one) in all.iter().enumerate() {
        let list = &mut lists[one.ailment as usize];
        list.count += 1;
        if page.as_ref().map_or(list.first.len() < MAX_LISTED, |page| page.contains(&place)) {
            list.first.push(one.describe(image));
        }
    }
    lists
}
