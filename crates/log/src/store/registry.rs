//! The logs that a store has, and those that it has deleted.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::ops::Bound::Unbounded;
use std::path::PathBuf;
use std::sync::Arc;

use crate::layout::{Serial, log_dir_name};
use crate::log::snapshot::LogSnapshot;
use crate::recovery::RecoveredLogs;
use crate::store::CLOSED;
use crate::store::env::StoreEnv;
use crate::{Log, LogId, TruncatedTail};

#[derive(Debug)]
pub(crate) struct Registry {
    logs: BTreeMap<LogId, Arc<Log>>,
    next_serial: Serial,
    /// Deleted logs' directories. Each stays, empty, until a checkpoint no longer names its log: that is
    /// how recovery tells a deleted log from a lost one.
    deleted: BTreeMap<Serial, PathBuf>,
    closed: bool,
    /// In the order of their logs' ids.
    truncated_tails: Vec<TruncatedTail>,
    /// Recovery may have truncated something, and it is not known in which logs.
    any_may_be_truncated: bool,
}

impl Registry {
    pub(crate) fn new(recovered: RecoveredLogs) -> Self {
        let RecoveredLogs { logs, next_serial, deleted, mut truncated_tails, any_may_be_truncated } =
            recovered;
        truncated_tails.sort_by_key(|tail| tail.log);
        Self { logs, next_serial, deleted, closed: false, truncated_tails, any_may_be_truncated }
    }

    pub(crate) fn logs(&self) -> &BTreeMap<LogId, Arc<Log>> {
        &self.logs
    }

    /// The logs from `from` on that need maintenance, in the order of their ids.
    pub(crate) fn maintained_logs(&self, from: Bound<LogId>) -> impl Iterator<Item = &Arc<Log>> {
        self.logs.range((from, Unbounded)).map(|(_, log)| log).filter(|log| log.needs_maintenance())
    }

    /// A new log gets the next serial. Once the store is closed, every log that this returns is offline.
    pub(crate) fn get_or_create(&mut self, env: &Arc<StoreEnv>, id: LogId, topic_name: &str) -> &Arc<Log> {
        let log = self.logs.entry(id).or_insert_with(|| {
            let serial = self.next_serial;
            self.next_serial += 1;
            let dir_name = log_dir_name(id, topic_name, serial);
            Arc::new(Log::new(env, id, serial, &dir_name, LogSnapshot::empty()))
        });
        if self.closed {
            log.take_offline(&CLOSED);
        }
        log
    }

    pub(crate) fn next_serial(&self) -> Serial {
        self.next_serial
    }

    /// Removes a log, and remembers its renamed directory if it had one.
    pub(crate) fn remove(&mut self, log: &Log, deleted_dir: Option<PathBuf>) {
        self.logs.remove(&log.id());
        self.deleted.extend(deleted_dir.map(|dir| (log.serial, dir)));
    }

    pub(crate) fn deleted_dirs(&self) -> &BTreeMap<Serial, PathBuf> {
        &self.deleted
    }

    /// Notes that a deleted log's directory is gone.
    pub(crate) fn remove_deleted_dir(&mut self, serial: Serial) {
        self.deleted.remove(&serial);
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed
    }

    /// Returns whether the store was open until now.
    pub(crate) fn close(&mut self) -> bool {
        !std::mem::replace(&mut self.closed, true)
    }

    pub(crate) fn truncated_tails(&self) -> &[TruncatedTail] {
        &self.truncated_tails
    }

    pub(crate) fn may_be_truncated(&self, id: LogId) -> bool {
        self.any_may_be_truncated || self.truncated_tails.binary_search_by_key(&id, |tail| tail.log).is_ok()
    }

    /// Returns whether any log counted as truncated.
    pub(crate) fn clear_truncated_tails(&mut self) -> bool {
        let had_unknown_logs = std::mem::take(&mut self.any_may_be_truncated);
        let tails = std::mem::take(&mut self.truncated_tails);
        had_unknown_logs || !tails.is_empty()
    }
}
