//! The broker's side of its session: what it registers with, and what its heartbeats say and hear.

use std::sync::Arc;

use anabranch_api::NodeId;
use anabranch_api::internal::{
    HeartbeatRequest, HeartbeatResponse, LogReport, ProposeRequest, RegisterResponse,
};
use anabranch_cluster::PartitionId;
use anabranch_log::Log;
use anabranch_server::SessionListener;

use super::Replicas;
use crate::log_ids::{log_end, partition_of};

/// How much of the metadata the data directory has seen.
#[derive(Debug, Default)]
pub(super) struct StoredVersions {
    /// Absent if the file that held it is damaged.
    pub(super) durable: Option<u64>,
    /// The last version that was stored, or could not be. A disk that fails must not hold up commits for ever.
    pub(super) attempted: u64,
    /// The partitions that have something to propose once a later version is stored.
    pub(super) awaited_by: std::collections::BTreeSet<PartitionId>,
}

impl SessionListener for Replicas {
    fn end_session(&self) -> Vec<LogReport> {
        self.set_session(None);
        let log_report = |log: Arc<Log>| LogReport {
            partition: Some(partition_of(log.id()).into()),
            end: Some(log_end(&log)),
            cut: self.store.may_be_truncated(log.id()),
            damaged: log.offline_reason().is_some(),
        };
        let is_news = |log_report: &LogReport| {
            log_report.cut || log_report.damaged || log_report.end.is_some_and(|end| end.offset > 0)
        };
        self.store.logs().into_iter().map(log_report).filter(is_news).collect()
    }

    fn begin_session(&self, granted: &RegisterResponse) {
        self.leader_lease.begin_session(granted.heartbeat_interval_ms);
        self.store.clear_truncated_tails();
        self.set_session(Some(granted.epoch));
        // The image may have come first. A failure is logged, and the next image tries again.
        let _ = self.delete_data();
    }

    fn stored_version(&self) -> Option<u64> {
        self.stored_versions.lock().durable
    }

    fn describe(&self, request: &mut HeartbeatRequest) {
        let problem = self.space.problem();
        request.disk_is_full = problem.is_some();
        request.problems.extend(problem);
        request.problems.extend_from_slice(&self.offline_logs.lock());
        request.bucket_problems = self.remote.problems();
        request.loads = self.load_reports.lock().as_mut().and_then(|reports| reports.unsent.take());
    }

    fn hear(&self, sent_ms: i64, response: &HeartbeatResponse) {
        self.leader_lease.renew(sent_ms);
        let mut load_reports = self.load_reports.lock();
        *load_reports = response.wants_loads.then(|| load_reports.take().unwrap_or_default());
        drop(load_reports);
        let full_disks: Vec<_> = response.brokers_with_full_disks.iter().copied().map(NodeId).collect();
        let before = std::mem::replace(&mut *self.full_disks.lock(), full_disks.clone());
        if full_disks.contains(&self.id) && !before.contains(&self.id) {
            // A partition at rest gets no tick, and would never be handed over.
            self.all().iter().for_each(|partition| partition.log.mark_changed());
        }
    }
}

impl Replicas {
    /// Notes that the data directory has recorded this version of the metadata, or has failed to. Returns what
    /// was waiting for that to be proposed.
    pub fn note_stored_version(&self, version: u64, is_durable: bool) -> Option<ProposeRequest> {
        let mut stored = self.stored_versions.lock();
        stored.attempted = version;
        if is_durable {
            stored.durable = Some(version);
        }
        let waiting = Vec::from_iter(std::mem::take(&mut stored.awaited_by));
        drop(stored);
        self.review(&waiting)
    }
}
