//! What a store's logs have in common: the disk, the store's directory, the options, and store-wide state.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::disk::pool::Pool;
use crate::durability::sync_marks::SyncMarks;
use crate::error::{Context, Result};
use crate::layout::SYNC_MARKS;
use crate::store::append_clock::AppendClock;
use crate::store::pending::PendingLogs;
use crate::store::set_aside::SetAsideDirs;
use crate::{DirEntry, Disk, StoreError, StoreOptions};

#[derive(Debug)]
pub(crate) struct StoreEnv {
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) dir: PathBuf,
    pub(crate) pool: Arc<Pool>,
    pub(crate) options: StoreOptions,
    pub(crate) sync_marks: SyncMarks,
    pub(crate) set_aside: SetAsideDirs,
    pub(crate) append_clock: AppendClock,
    /// Bytes appended to any log since the last full checkpoint.
    pub(crate) appended_bytes: AtomicU64,
    /// Set at shutdown, to abort a pass in progress.
    pub(crate) cleaner_stopped: AtomicBool,
    /// The logs for the next maintenance call to visit.
    pub(crate) dirty_logs: PendingLogs,
    /// The logs that have changed, for the store's owner to visit.
    pub(crate) changed_logs: PendingLogs,
    /// Numbers the changes to the directory, so that one sync serves all that came before it.
    changes: AtomicU64,
    dir_sync: Mutex<DirSyncState>,
}

#[derive(Debug, Default)]
struct DirSyncState {
    through: u64,
    /// Changes up to this one may have been lost by a failed sync, whatever later syncs say.
    failed: Option<(u64, StoreError)>,
}

impl StoreEnv {
    pub(crate) fn new(disk: Arc<dyn Disk>, dir: PathBuf, options: StoreOptions) -> Arc<Self> {
        let pool = Pool::new(disk.clone(), options.max_open_files);
        Arc::new(Self {
            sync_marks: SyncMarks::new(pool.file(dir.join(SYNC_MARKS))),
            set_aside: SetAsideDirs::default(),
            append_clock: AppendClock::default(),
            pool,
            disk,
            dir,
            options,
            appended_bytes: AtomicU64::new(0),
            cleaner_stopped: AtomicBool::new(false),
            dirty_logs: PendingLogs::default(),
            changed_logs: PendingLogs::default(),
            changes: AtomicU64::new(0),
            dir_sync: Mutex::default(),
        })
    }

    /// Numbers a change that was just made to the directory. Numbers start at 1.
    pub(crate) fn note_change(&self) -> u64 {
        self.changes.fetch_add(1, SeqCst) + 1
    }

    /// Makes a change to the directory durable, unless it already is.
    pub(crate) fn sync_through(&self, change: u64) -> Result<()> {
        let mut synced = self.dir_sync.lock();
        if let Some((_, error)) = synced.failed.as_ref().filter(|(through, _)| change <= *through) {
            return Err(error.clone());
        }
        if change > synced.through {
            let latest = self.changes.load(SeqCst);
            self.sync_dir(&self.dir).inspect_err(|error| {
                if !error.is_out_of_descriptors() {
                    synced.failed = Some((self.changes.load(SeqCst), error.clone()));
                }
            })?;
            synced.through = latest;
        }
        Ok(())
    }

    pub(crate) fn sync(&self) -> Result<()> {
        self.sync_through(self.note_change())
    }

    pub(crate) fn sync_dir(&self, dir: &Path) -> Result<()> {
        self.disk.sync_dir(dir).context("sync", dir)
    }

    /// Maps `items` in order, with their waits for the disk overlapped.
    pub(crate) fn overlap<T: Sync, R: Send + Sync>(
        &self,
        items: &[T],
        sync: impl Fn(&T) -> R + Sync,
    ) -> Vec<R> {
        let outcomes: Vec<_> = items.iter().map(|_| OnceLock::new()).collect();
        self.disk.overlap(items.len(), &|place| {
            let _ = outcomes[place].set(sync(&items[place]));
        });
        outcomes.into_iter().map(|outcome| outcome.into_inner().expect("the disk makes every call")).collect()
    }

    pub(crate) fn list(&self, dir: &Path) -> Result<Vec<DirEntry>> {
        let mut entries = self.disk.list(dir).context("list", dir)?;
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    }

    pub(crate) fn remove_file(&self, path: &Path) -> Result<()> {
        self.pool.file(path.to_owned()).remove()
    }

    /// Removes the files in a log's directory.
    pub(crate) fn empty_dir(&self, dir: &Path) -> Result<()> {
        self.list(dir)?.iter().try_for_each(|entry| self.remove_file(&dir.join(&entry.name)))
    }
}
