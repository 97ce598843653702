//! What a partition knows of its copy in the bucket.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI64};

use anabranch_api::internal::RemoteLogEdit;
use anabranch_api::internal::remote_log_edit::Edit;
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::image::RemoteLog;
use anabranch_record::{LeaderEpoch, Offset};
use parking_lot::{Mutex, RwLock};

use super::Cache;
use super::plan::Uploads;
use crate::inbox::Wakers;
use crate::partition::Partition;

const NO_HISTORY: i64 = -1;

#[derive(Debug)]
pub(crate) struct RemoteState {
    pub(crate) cache: Arc<Cache>,
    /// As the metadata has it. It is set before the partition takes a role, and before its log drops anything.
    log: RwLock<Option<Arc<RemoteLog>>>,
    /// The log start offset, if some records are only in the bucket.
    history_start: AtomicI64,
    /// The leader may not serve until it has loaded its log from the bucket.
    is_loading: AtomicBool,
    /// The local retention would drop the records before this offset.
    wanted_start: AtomicI64,
    /// While a restore point waits for the partition: its last stable offset at the cut. No object may pass that, and
    /// compaction waits.
    pub(super) cut_stable: Mutex<Option<Offset>>,
    pub(super) uploads: Mutex<Uploads>,
}

impl RemoteState {
    pub(crate) fn new(cache: Arc<Cache>) -> Self {
        Self {
            cache,
            log: RwLock::default(),
            history_start: AtomicI64::new(NO_HISTORY),
            is_loading: AtomicBool::new(false),
            wanted_start: AtomicI64::new(0),
            cut_stable: Mutex::default(),
            uploads: Mutex::default(),
        }
    }

    pub(crate) fn log(&self) -> Option<Arc<RemoteLog>> {
        self.log.read().clone()
    }

    #[inline]
    pub(crate) fn has_history(&self) -> bool {
        self.history_start.load(SeqCst) != NO_HISTORY
    }

    #[inline]
    pub(crate) fn is_loading(&self) -> bool {
        self.is_loading.load(SeqCst)
    }

    pub(super) fn finish_loading(&self) {
        self.is_loading.store(false, SeqCst);
    }

    /// Whether a restore point waits for the partition.
    pub(crate) fn is_cut(&self) -> bool {
        self.cut_stable.lock().is_some()
    }

    pub(crate) fn set_wanted_start(&self, offset: Offset) {
        self.wanted_start.store(offset.0, SeqCst);
    }

    pub(super) fn wanted_start(&self) -> Offset {
        Offset(self.wanted_start.load(SeqCst))
    }
}

impl Partition {
    /// The first offset that can be read, from the log or from the bucket.
    #[inline]
    pub(crate) fn log_start_offset(&self) -> Offset {
        // In this order, since the history is there before the log drops it.
        let local = self.log.log_start_offset();
        match self.remote.history_start.load(SeqCst) {
            NO_HISTORY => local,
            start => Offset(start),
        }
    }

    pub(crate) fn set_remote_log(&self, log: Option<Arc<RemoteLog>>) {
        let start = log.as_ref().filter(|log| log.has_history()).map_or(NO_HISTORY, |log| log.start.0);
        *self.remote.log.write() = log;
        if self.remote.history_start.swap(start, SeqCst) != start {
            // The followers are sent the note of which lanes have lost records.
            self.notify_feeds(&mut Wakers::default());
        }
    }

    /// Whether the log has the records at the end of the copy, or begins after them. An unclean election can undo that.
    pub(super) fn continues(&self, remote: &RemoteLog) -> bool {
        let log = &self.log;
        let end = remote.end();
        log.log_end_offset() >= end
            && (log.log_start_offset() >= end
                || log.epoch_for_offset(end - 1) == Some(LeaderEpoch(remote.copy.last_epoch)))
    }

    /// Call it before the partition takes a new role.
    pub(crate) fn prepare_role(&self, leads: bool) {
        let must_load =
            |log: Arc<RemoteLog>| log.load.is_some() || log.has_history() && !self.continues(&log);
        self.remote.is_loading.store(leads && self.remote.log().is_some_and(must_load), SeqCst);
    }

    #[inline]
    pub(crate) fn check_loaded(&self) -> Result<()> {
        if self.remote.is_loading() {
            return Err(Error::new(ErrorCode::NotLeader, format!("{self} is being loaded from the bucket")));
        }
        Ok(())
    }

    pub(super) fn edit(&self, epoch: LeaderEpoch, start: Offset, edit: Option<Edit>) -> RemoteLogEdit {
        RemoteLogEdit { partition: Some(self.id.into()), leader_epoch: epoch.0, start_offset: start.0, edit }
    }
}
