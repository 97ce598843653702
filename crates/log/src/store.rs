//! The set of logs in one directory: opening, creating, deleting and closing them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::{Mutex, RwLock};

use crate::checkpoint::Checkpoint;
use crate::error::{Context, Result};
use crate::journal::Journal;
use crate::layout::{CUT_MARKER, DELETED_SUFFIX, Serial, log_dir_name};
use crate::maintain::Maintainer;
use crate::root::Root;
use crate::snapshot::Snapshot;
use crate::{Cut, Disk, Log, LogConfig, LogId, StoreError, StoreOptions, recovery};

pub(crate) const CLOSED: &str = "the broker is shutting down";

/// The logs in one directory. The caller makes sure that only one store has it open.
pub struct Store {
    pub(crate) root: Arc<Root>,
    /// Never held across I/O.
    pub(crate) registry: RwLock<Registry>,
    pub(crate) journal: Mutex<Journal>,
    /// Held across maintenance and closing.
    pub(crate) maintainer: Mutex<Maintainer>,
    /// Held across a checkpoint, and across a truncation. Taken after `maintainer`.
    pub(crate) checkpoint: Mutex<Checkpoint>,
    /// Held across a sync.
    pub(crate) syncing: Mutex<()>,
    /// Held across a deletion.
    deleting: Mutex<()>,
}

#[derive(Debug, Default)]
pub(crate) struct Registry {
    pub(crate) logs: BTreeMap<LogId, Arc<Log>>,
    pub(crate) next_serial: Serial,
    /// Deleted logs' directories. Each stays, empty, until a checkpoint no longer names its log: that is
    /// how recovery tells a deleted log from a lost one.
    pub(crate) deleted: BTreeMap<Serial, PathBuf>,
    pub(crate) closed: bool,
    pub(crate) cuts: Vec<Cut>,
    /// Something was cut, and it is not known of which logs.
    pub(crate) all_in_doubt: bool,
}

impl Store {
    /// Recovers every log in `dir`, which is created if it is missing. Its parent must exist.
    ///
    /// A damaged log comes back offline. This fails only for what all logs share.
    pub fn open(disk: Arc<dyn Disk>, dir: impl Into<PathBuf>, options: StoreOptions) -> Result<Arc<Self>> {
        let root = Root::new(disk, dir.into(), options);
        let (registry, journal, checkpoint) = recovery::recover(&root)?;
        Ok(Arc::new(Self {
            root,
            registry: RwLock::new(registry),
            journal: Mutex::new(journal),
            maintainer: Mutex::default(),
            checkpoint: Mutex::new(checkpoint),
            syncing: Mutex::new(()),
            deleting: Mutex::new(()),
        }))
    }

    pub fn dir(&self) -> &Path {
        &self.root.dir
    }

    /// What recovery cut off, for the caller to report.
    pub fn cuts(&self) -> Vec<Cut> {
        self.registry.read().cuts.clone()
    }

    /// Whether a recovery since the last [`forget_cuts`](Self::forget_cuts) may have shortened this log. After a
    /// power failure, damage to the records that were synced last can look the same as a write that never finished.
    pub fn may_be_cut(&self, id: LogId) -> bool {
        let registry = self.registry.read();
        registry.all_in_doubt || registry.cuts.binary_search_by_key(&id, |cut| cut.log).is_ok()
    }

    /// If the marker outlasts this, the next recovery merely doubts more than it need.
    pub fn forget_cuts(&self) {
        let mut registry = self.registry.write();
        let were_any =
            std::mem::take(&mut registry.all_in_doubt) | !std::mem::take(&mut registry.cuts).is_empty();
        drop(registry);
        if were_any {
            let _ = self.root.remove_file(&self.root.dir.join(CUT_MARKER));
        }
    }

    /// Makes compactions give up from now on, so that a long one does not hold up [`close`](Self::close).
    pub fn stop_compacting(&self) {
        self.root.stopping.store(true, SeqCst);
    }

    /// Every log, offline ones too, in the order of their ids.
    pub fn logs(&self) -> Vec<Arc<Log>> {
        self.registry.read().logs.values().cloned().collect()
    }

    /// The logs that have been [stirred](Log::stir) since the last call. The store stirs a log for whatever can happen
    /// without its owner asking: when its start moves, a checkpoint syncs it, or it goes offline.
    pub fn take_stirred(&self) -> BTreeSet<LogId> {
        self.root.stirred_logs.take()
    }

    /// The log with this id, if there is one.
    pub fn get(&self, id: LogId) -> Option<Arc<Log>> {
        self.registry.read().logs.get(&id).cloned()
    }

    /// Gets or creates a log, and sets its config. This does no I/O: the files appear at the first append,
    /// and a log that never had one is not there after a restart.
    pub fn log(&self, id: LogId, topic_name: &str, config: LogConfig) -> Arc<Log> {
        let mut registry = self.registry.write();
        let Registry { logs, next_serial, closed, .. } = &mut *registry;
        let log = logs.entry(id).or_insert_with(|| {
            let serial = std::mem::replace(next_serial, *next_serial + 1);
            Arc::new(Log::new(
                &self.root,
                id,
                serial,
                &log_dir_name(id, topic_name, serial),
                Snapshot::empty(),
            ))
        });
        if *closed {
            log.take_offline(&CLOSED);
        }
        log.set_config(config);
        log.clone()
    }

    /// Deletes a log, if it exists, and frees its space. After a crash it is either whole or gone, and on
    /// return it is gone. Handles to it go offline.
    pub fn delete(&self, id: LogId) -> Result<()> {
        self.remove(id, |_| Ok(()))
    }

    /// As [`delete`](Self::delete), but the log's files are [set aside](Self::set_aside_dirs). A crash may leave
    /// the log offline, with its files set aside already.
    pub fn set_aside(&self, id: LogId) -> Result<()> {
        self.remove(id, |log| self.root.set_aside.move_log(log))
    }

    /// `save_files` is called once nothing writes to them any more.
    fn remove(&self, id: LogId, save_files: impl FnOnce(&Log) -> Result<()>) -> Result<()> {
        let _alone = self.deleting.lock();
        let Some(log) = self.get(id) else { return Ok(()) };
        if self.registry.read().closed {
            return Err(StoreError::Offline(CLOSED.into()));
        }
        let writer = log.writer.lock();
        log.take_offline(&"it was deleted");
        let has_dir = writer.has_dir;
        drop(writer);
        save_files(&log)?;
        log.segments.read().clone().iter().for_each(|segment| segment.retire());

        let grave = has_dir.then(|| self.bury(&log)).transpose()?;
        let mut registry = self.registry.write();
        registry.logs.remove(&id);
        registry.deleted.extend(grave.clone().map(|grave| (log.serial, grave)));
        drop(registry);
        self.root.sync_marks.forget(log.serial);
        match grave.map(|grave| self.root.empty_dir(&grave)) {
            // A checkpoint may have removed the directory already.
            Some(Err(error)) if !error.is_not_found() => Err(error),
            _ => Ok(()),
        }
    }

    /// Durably renames a log's directory to mark it as deleted.
    fn bury(&self, log: &Log) -> Result<PathBuf> {
        let mut grave = log.dir().as_os_str().to_owned();
        grave.push(DELETED_SUFFIX);
        let grave = PathBuf::from(grave);
        let rename = || self.root.disk.rename(log.dir(), &grave).context("rename", log.dir());
        match rename() {
            // The longer name needed a new block. A crash now leaves the log offline, to be deleted again.
            Err(error) if error.is_disk_full() => self.root.empty_dir(log.dir()).and_then(|()| rename())?,
            Err(error) if error.is_not_found() => {
                self.root.disk.create_dir(&grave).context("create", &grave)?
            }
            renamed => renamed?,
        }
        self.root.sync()?;
        Ok(grave)
    }

    /// The free space on the store's disk.
    pub fn available_bytes(&self) -> Result<u64> {
        self.root.disk.available_bytes(&self.root.dir).context("measure", &self.root.dir)
    }

    /// Syncs and checkpoints every log, so that the next [`open`](Self::open) reads no segment, and takes
    /// them offline. Stop the appends first. Dropping a store without this is the same as `kill -9`.
    pub fn close(&self) -> Result<()> {
        let (_no_maintenance, mut checkpoint) = (self.maintainer.lock(), self.checkpoint.lock());
        let _no_deletion = self.deleting.lock();
        if std::mem::replace(&mut self.registry.write().closed, true) {
            return Ok(());
        }
        let mut errors = Vec::new();
        let result = self.checkpoint_all(&mut checkpoint, &mut errors);
        for log in self.logs() {
            let _no_append = log.writer.lock();
            log.take_offline(&CLOSED);
            log.segments.read().iter().for_each(|segment| segment.retire());
        }
        result.and(errors.into_iter().next().map_or(Ok(()), Err))
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").field("dir", &self.root.dir).finish_non_exhaustive()
    }
}
