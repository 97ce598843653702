//! The set of logs in one directory. Kafka's `LogManager`.

pub(crate) mod append_clock;
mod deletion;
pub(crate) mod env;
pub(crate) mod pending;
pub(crate) mod registry;
pub(crate) mod set_aside;
mod truncation;

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use anabranch_record::Offset;
use parking_lot::{Mutex, RwLock};

use crate::durability::checkpoint::Checkpoint;
use crate::durability::journal::{self, Journal};
use crate::durability::sync;
use crate::error::{Context, Result};
use crate::layout::CUT_MARKER;
use crate::maintenance::Maintainer;
use crate::maintenance::cleaning::Cleaning;
use crate::store::env::StoreEnv;
use crate::store::registry::Registry;
use crate::{
    AllowedCleanup, CleanupOwner, Disk, Log, LogConfig, LogId, SetAside, StoreError, StoreOptions,
    SyncFailure, TruncatedTail, recovery,
};

pub(crate) const CLOSED: &str = "the broker is shutting down";

/// The disk is short of space once it is this close to the least that the store leaves free.
const SPACE_MARGIN_BYTES: u64 = 16 << 20;

/// The logs in one directory. The caller makes sure that only one store has it open.
pub struct Store {
    pub(crate) env: Arc<StoreEnv>,
    pub(crate) registry: RwLock<Registry>,
    pub(crate) journal: Mutex<Journal>,
    maintainer: Mutex<Maintainer>,
    cleaning: Mutex<Cleaning>,
    /// The compacted logs that maintenance has visited since the cleaner last looked.
    pub(crate) compaction_candidates: Mutex<BTreeSet<LogId>>,
    pub(crate) checkpoint: Mutex<Checkpoint>,
    /// Keeps a truncation from running during a sync.
    pub(crate) syncing: RwLock<()>,
    /// Lets one deletion run at a time, and none while the store closes.
    deleting: Mutex<()>,
}

impl Store {
    /// Recovers every log in `dir`, which is created if it is missing. Its parent must exist.
    ///
    /// A damaged log comes back offline. This fails only for what all logs share.
    pub fn open(disk: Arc<dyn Disk>, dir: impl Into<PathBuf>, options: StoreOptions) -> Result<Arc<Self>> {
        let env = StoreEnv::new(disk, dir.into(), options);
        let (registry, journal, checkpoint) = recovery::recover(&env)?;
        Ok(Arc::new(Self {
            env,
            registry: RwLock::new(registry),
            journal: Mutex::new(journal),
            maintainer: Mutex::default(),
            cleaning: Mutex::default(),
            compaction_candidates: Mutex::default(),
            checkpoint: Mutex::new(checkpoint),
            syncing: RwLock::new(()),
            deleting: Mutex::new(()),
        }))
    }

    pub fn dir(&self) -> &Path {
        &self.env.dir
    }

    /// The tails that recovery truncated, for the caller to report.
    pub fn truncated_tails(&self) -> Vec<TruncatedTail> {
        self.registry.read().truncated_tails().to_vec()
    }

    /// Whether a recovery since the last [`clear_truncated_tails`](Self::clear_truncated_tails) may have shortened
    /// this log. After a power failure, damage to the records that were synced last can look the same as a write
    /// that never finished.
    pub fn may_be_truncated(&self, id: LogId) -> bool {
        self.registry.read().may_be_truncated(id)
    }

    /// Clears the record of what recovery truncated, once the owner has acted on it. If the `cut` file cannot be
    /// removed, every log counts as possibly truncated after the next start, which is safe.
    pub fn clear_truncated_tails(&self) {
        let were_any = self.registry.write().clear_truncated_tails();
        if were_any {
            let _ = self.env.remove_file(&self.env.dir.join(CUT_MARKER));
        }
    }

    /// Every log, offline ones too, in the order of their ids.
    pub fn logs(&self) -> Vec<Arc<Log>> {
        self.registry.read().logs().values().cloned().collect()
    }

    /// The log with this id, if there is one.
    pub fn get(&self, id: LogId) -> Option<Arc<Log>> {
        self.registry.read().logs().get(&id).cloned()
    }

    /// Gets or creates a log, and sets its config. This does no I/O: the files appear at the first append,
    /// and a log that never had one is not there after a restart.
    pub fn log(&self, id: LogId, topic_name: &str, config: LogConfig) -> Arc<Log> {
        let mut registry = self.registry.write();
        let log = registry.get_or_create(&self.env, id, topic_name);
        log.set_config(config);
        log.clone()
    }

    /// The logs that have been [marked as changed](Log::mark_changed) since the last call. The store marks a log
    /// itself for changes that its owner did not ask for: when its log start offset advances, a checkpoint syncs it,
    /// or it goes offline.
    pub fn take_changed_logs(&self) -> BTreeSet<LogId> {
        self.env.changed_logs.take()
    }

    /// Makes everything that was appended to `logs` before the call durable, and advances their synced
    /// offsets. Returns the logs for which it failed.
    pub fn sync(&self, logs: &[Arc<Log>]) -> Vec<SyncFailure> {
        sync::sync(self, logs)
    }

    /// As [`sync`](Self::sync), in the logs' own files. It does not hold up a sync of other logs on another thread.
    pub fn flush(&self, logs: &[Arc<Log>]) -> Vec<SyncFailure> {
        sync::flush_in_place(self, logs)
    }

    /// Whether [`trim_journal`](Self::trim_journal) has work to do.
    pub fn is_journal_due_for_trim(&self) -> bool {
        self.journal.lock().is_due_for_trim()
    }

    /// If the journal has grown enough, flushes the logs that are in it and empties it. Returns what went wrong.
    pub fn trim_journal(&self) -> Vec<StoreError> {
        journal::trim(self)
    }

    /// Writes the journal in version 2 from now on, which a build that knows only version 1 refuses to open. `salt`
    /// must be one that no producer can guess.
    pub fn use_journal_version_2(&self, salt: u64) {
        self.journal.lock().use_version_2(salt);
    }

    /// Removes each log's batches that end after its offset, durably, and sets them aside if there is room. The
    /// caller must not append meanwhile. A log that cannot be truncated there, such as below its high watermark,
    /// goes offline.
    pub fn truncate(&self, targets: &[(Arc<Log>, Offset)]) {
        truncation::truncate(self, targets)
    }

    /// Does what is due: rolling old segments, retention, compaction, producer expiration, checkpoints and the
    /// scrub. Call it about once a second. It does no I/O when nothing is due.
    ///
    /// Returns what went wrong, to be logged. Failed work is tried again, unless it took its log offline.
    pub fn maintain(&self, now_ms: i64) -> Vec<StoreError> {
        let owner = &AllowedCleanup::CompactionAndRetention;
        let clean = |errors: &mut _| self.cleaning.lock().run(self, now_ms, owner, errors);
        self.maintainer.lock().run(self, now_ms, true, owner, clean)
    }

    /// As [`maintain`](Self::maintain), but leaves compaction to [`clean`](Self::clean), and removes from each log only
    /// what `owner` allows. Unless the clock is trusted, no segment or producer is removed because of its age.
    pub fn maintain_within(
        &self,
        now_ms: i64,
        trusts_clock: bool,
        owner: &dyn CleanupOwner,
    ) -> Vec<StoreError> {
        self.maintainer.lock().run(self, now_ms, trusts_clock, owner, |_| Vec::new())
    }

    /// Compacts those of the logs that maintenance has visited that are due, and that `owner` allows. A pass can take
    /// minutes, and maintenance goes on meanwhile. The time must be trusted, since it sets and ends delete horizons.
    pub fn clean(&self, now_ms: i64, owner: &dyn CleanupOwner) -> Vec<StoreError> {
        let mut errors = Vec::new();
        let mut cleaning = self.cleaning.lock();
        let compacted = cleaning.run(self, now_ms, owner, &mut errors);
        if !compacted.is_empty() {
            let checkpointed = self.checkpoint.lock().write_logs(self, &compacted, &mut errors);
            errors.extend(checkpointed.err());
        }
        errors
    }

    /// Stores appends without a time, until maintenance is called with a trusted clock.
    pub fn distrust_clock(&self) {
        self.env.append_clock.distrust_clock();
    }

    /// Aborts the cleaner's current pass and all later ones, so that a long pass does not hold up
    /// [`close`](Self::close).
    pub fn stop_cleaner(&self) {
        self.env.cleaner_stopped.store(true, SeqCst);
    }

    /// Deletes a log, if it exists, and frees its space. After a crash it is either whole or gone, and on
    /// return it is gone. Handles to it go offline.
    pub fn delete(&self, id: LogId) -> Result<()> {
        deletion::delete_log(self, id, |_| Ok(()))
    }

    /// As [`delete`](Self::delete), but the log's files are [set aside](Self::set_aside_dirs). A crash may leave
    /// the log offline, with its files set aside already.
    pub fn set_aside(&self, id: LogId) -> Result<()> {
        deletion::delete_log(self, id, |log| self.env.set_aside.move_log(log))
    }

    /// What is set aside, by this process or an earlier one. This does no I/O.
    pub fn set_aside_dirs(&self) -> Vec<SetAside> {
        self.env.set_aside.list()
    }

    /// Durably removes a directory that was set aside.
    pub fn remove_set_aside(&self, dir: &SetAside) -> Result<()> {
        self.env.set_aside.remove(&self.env, dir)?;
        self.env.sync()
    }

    /// The free space on the store's disk.
    pub fn available_bytes(&self) -> Result<u64> {
        self.env.disk.available_bytes(&self.env.dir).context("measure", &self.env.dir)
    }

    /// Whether writes are being refused for lack of space, or soon will be.
    pub fn is_short_of_space(&self) -> bool {
        let wanted = self.env.options.min_free_bytes.saturating_add(SPACE_MARGIN_BYTES);
        self.available_bytes().is_ok_and(|free| free < wanted)
    }

    /// Syncs and checkpoints every log, so that the next [`open`](Self::open) reads no segment, and takes
    /// them offline. Stop the appends first. Dropping a store without this is the same as `kill -9`.
    pub fn close(&self) -> Result<()> {
        let _no_maintenance = self.maintainer.lock();
        let _no_cleaning = self.cleaning.lock();
        let mut checkpoint = self.checkpoint.lock();
        let _no_deletion = self.deleting.lock();
        if !self.registry.write().close() {
            return Ok(());
        }
        let mut errors = Vec::new();
        let result = checkpoint.write_all(self, &mut errors);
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
        f.debug_struct("Store").field("dir", &self.env.dir).finish_non_exhaustive()
    }
}
