//! A log's directory, and which changes to it are not durable yet.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::{Mutex, MutexGuard};

use crate::error::{Context, Result};
use crate::store::env::StoreEnv;

#[derive(Debug)]
pub(crate) struct LogDir {
    path: PathBuf,
    /// Held across a sync. The kernel reports a failure once, so a concurrent sync could miss it.
    flush_lock: Mutex<()>,
    /// The number of the change to the store's directory that created this one, or 0 once that is durable.
    unsynced_creation: AtomicU64,
    /// Whether a leader epoch file was created or removed since the directory was synced.
    has_unsynced_epoch_files: AtomicBool,
}

impl LogDir {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self {
            path,
            flush_lock: Mutex::new(()),
            unsynced_creation: AtomicU64::new(0),
            has_unsynced_epoch_files: AtomicBool::new(false),
        }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Keeps other threads from syncing the directory or its segments.
    pub(crate) fn lock_flush(&self) -> MutexGuard<'_, ()> {
        self.flush_lock.lock()
    }

    /// Creates the directory. It is durable after [`sync_creation`](Self::sync_creation).
    pub(crate) fn create(&self, env: &StoreEnv) -> Result<()> {
        env.disk.create_dir(&self.path).context("create", &self.path)?;
        self.unsynced_creation.store(env.note_change(), SeqCst);
        Ok(())
    }

    pub(crate) fn sync_creation(&self, env: &StoreEnv) -> Result<()> {
        let change = self.unsynced_creation.load(SeqCst);
        if change > 0 {
            env.sync_through(change)?;
            self.unsynced_creation.store(0, SeqCst);
        }
        Ok(())
    }

    pub(crate) fn set_unsynced_epoch_files(&self, unsynced: bool) {
        self.has_unsynced_epoch_files.store(unsynced, SeqCst);
    }

    /// Whether a flush must sync the directory for its leader epoch files. Clears the flag.
    pub(crate) fn take_unsynced_epoch_files(&self) -> bool {
        self.has_unsynced_epoch_files.swap(false, SeqCst)
    }

    /// Puts back the flag that a failed flush took.
    pub(crate) fn restore_unsynced_epoch_files(&self, taken: bool) {
        self.has_unsynced_epoch_files.fetch_or(taken, SeqCst);
    }
}
