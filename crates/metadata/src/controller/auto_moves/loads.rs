//! How large and how busy each partition is, as the brokers have reported it since planning began.
//!
//! Traffic is summed by partition, whichever broker served it, so that a move or a new leader does not change it.

use std::collections::BTreeMap;
use std::time::Duration;

use anabranch_api::NodeId;
use anabranch_api::internal::LoadReport;
use anabranch_cluster::{Image, PartitionId};

/// The first may have begun under another leader, and has no traffic if it did not.
const ROUNDS_NEEDED: u32 = 2;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Load {
    pub(super) size_bytes: u64,
    pub(super) written_bytes: u64,
    pub(super) read_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Reporter {
    rounds: u32,
    capacity_bytes: u64,
}

#[derive(Debug)]
pub(super) struct Loads {
    pub(super) since: Duration,
    partitions: BTreeMap<PartitionId, Load>,
    brokers: BTreeMap<NodeId, Reporter>,
}

impl Loads {
    pub(super) fn new(now: Duration) -> Self {
        Self { since: now, partitions: BTreeMap::new(), brokers: BTreeMap::new() }
    }

    pub(super) fn add(&mut self, broker: NodeId, report: LoadReport) {
        for reported in report.partitions {
            let Ok(id) = reported.partition.try_into() else { continue };
            let load = self.partitions.entry(id).or_default();
            load.size_bytes = reported.size_bytes.unwrap_or(load.size_bytes);
            load.written_bytes = load.written_bytes.saturating_add(reported.written_bytes);
            load.read_bytes = load.read_bytes.saturating_add(reported.read_bytes);
        }
        if let Some(capacity_bytes) = report.capacity_bytes {
            let reporter = self.brokers.entry(broker).or_default();
            *reporter = Reporter { rounds: reporter.rounds.saturating_add(1), capacity_bytes };
        }
    }

    pub(super) fn forget_deleted(&mut self, image: &Image) {
        self.partitions.retain(|id, _| image.topics.contains_key(&id.topic));
        self.brokers.retain(|id, _| image.brokers.get(id).is_some_and(|broker| broker.live));
    }

    pub(super) fn is_complete(&self, image: &Image) -> bool {
        let mut live = image.brokers.iter().filter(|(_, broker)| broker.live);
        live.all(|(id, _)| self.brokers.get(id).is_some_and(|reporter| reporter.rounds >= ROUNDS_NEEDED))
    }

    pub(super) fn of(&self, id: PartitionId) -> Load {
        self.partitions.get(&id).copied().unwrap_or_default()
    }

    pub(super) fn capacity_bytes(&self, broker: NodeId) -> u64 {
        self.brokers.get(&broker).map_or(0, |reporter| reporter.capacity_bytes)
    }
}
