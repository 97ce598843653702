//! Tells the metadata service how large and how busy each partition is, while it plans moves.

use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anabranch_api::internal::{LoadReport, PartitionLoad};
use anabranch_cluster::PartitionId;

use super::Replicas;
use crate::partition::Partition;

/// It keeps a heartbeat under about 100 KiB.
const REPLICAS_PER_REPORT: usize = 2000;
const MAINTENANCE_ROUNDS_PER_REPORT: u64 = 2;

/// The bytes that clients have written to one replica and read from it, since it was last reported.
#[derive(Debug, Default)]
pub(crate) struct UnreportedBytes {
    pub(crate) written: AtomicU64,
    pub(crate) read: AtomicU64,
}

/// How far the reports have got since the metadata service began to ask.
#[derive(Debug, Default)]
pub(super) struct LoadReports {
    maintenance_rounds: u64,
    /// The last replica that this round has reported.
    after: Option<PartitionId>,
    /// The counts of the first round go back for an unknown time, and are dropped.
    has_finished_round: bool,
    /// It waits for the next heartbeat.
    pub(super) unsent: Option<LoadReport>,
}

impl Replicas {
    /// Prepares the next report, if one is wanted and due. It may wait for the disk.
    pub(super) fn measure_loads(&self) {
        let (after, counts_traffic) = {
            let mut reports = self.load_reports.lock();
            let Some(reports) = reports.as_mut().filter(|reports| reports.unsent.is_none()) else { return };
            reports.maintenance_rounds += 1;
            if !reports.maintenance_rounds.is_multiple_of(MAINTENANCE_ROUNDS_PER_REPORT) {
                return;
            }
            (reports.after, reports.has_finished_round)
        };
        let rest = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        let replicas: Vec<Arc<Partition>> = self
            .partitions
            .read()
            .range(rest)
            .take(REPLICAS_PER_REPORT)
            .map(|(_, one)| one.clone())
            .collect();
        let ends_round = replicas.len() < REPLICAS_PER_REPORT;
        let report = LoadReport {
            partitions: replicas.iter().filter_map(|replica| take_load(replica, counts_traffic)).collect(),
            capacity_bytes: ends_round.then(|| self.space.capacity_bytes()),
        };
        if let Some(reports) = self.load_reports.lock().as_mut() {
            reports.after = replicas.last().map(|last| last.id).filter(|_| !ends_round);
            reports.has_finished_round |= ends_round;
            reports.unsent = Some(report);
        }
    }
}

/// Absent for a follower that nobody has read.
fn take_load(replica: &Partition, counts_traffic: bool) -> Option<PartitionLoad> {
    let take = |count: &AtomicU64| Some(count.swap(0, Relaxed)).filter(|_| counts_traffic).unwrap_or(0);
    let written_bytes = take(&replica.unreported.written);
    let read_bytes = take(&replica.unreported.read);
    let size_bytes = replica.as_leader(|_| ()).map(|()| replica.log.size_bytes());
    let load = PartitionLoad { partition: Some(replica.id.into()), size_bytes, written_bytes, read_bytes };
    (size_bytes.is_some() || written_bytes > 0 || read_bytes > 0).then_some(load)
}
