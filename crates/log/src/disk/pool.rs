//! Keeps a bounded number of files open, and reopens the others on demand.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::error::{Context, Result};
use crate::{Disk, DiskFile, StoreError};

#[derive(Debug)]
pub(crate) struct Pool {
    disk: Arc<dyn Disk>,
    capacity: usize,
    /// The open files, oldest first. One that was used since it last came up gets a second chance.
    open: Mutex<VecDeque<Weak<Slot>>>,
}

#[derive(Debug, Default)]
struct Slot {
    handle: Mutex<Option<Arc<dyn DiskFile>>>,
    used: AtomicBool,
}

impl Pool {
    pub(crate) fn new(disk: Arc<dyn Disk>, capacity: usize) -> Arc<Self> {
        Arc::new(Self { disk, capacity: capacity.max(1), open: Mutex::default() })
    }

    /// Names a file without touching the disk.
    pub(crate) fn file(self: &Arc<Self>, path: PathBuf) -> PooledFile {
        PooledFile { pool: self.clone(), path, slot: Arc::default() }
    }

    fn admit(&self, slot: &Arc<Slot>) {
        let mut open = self.open.lock();
        let mut chances = open.len();
        let mut evicted = None;
        while open.len() >= self.capacity {
            let Some(oldest) = open.pop_front().and_then(|oldest| oldest.upgrade()) else { continue };
            if chances > 0 && oldest.used.swap(false, Relaxed) {
                chances -= 1;
                open.push_back(Arc::downgrade(&oldest));
            } else {
                evicted = oldest.handle.lock().take();
            }
        }
        open.push_back(Arc::downgrade(slot));
        // Closing can be slow, so it comes after the lock is released.
        drop(open);
        drop(evicted);
    }
}

/// Whether a read from the disk should fill the page cache.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Caching {
    Keep,
    Bypass,
}

/// A file that is open only while the pool has room for it. Its errors name it.
#[derive(Debug)]
pub(crate) struct PooledFile {
    pool: Arc<Pool>,
    path: PathBuf,
    slot: Arc<Slot>,
}

impl PooledFile {
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    fn handle(&self, create: bool) -> Result<Arc<dyn DiskFile>> {
        if let Some(handle) = &*self.slot.handle.lock() {
            self.slot.used.store(true, Relaxed);
            return Ok(handle.clone());
        }
        let disk = &self.pool.disk;
        let opened = if create { disk.create(&self.path) } else { disk.open(&self.path) };
        let opened = opened.context("open", &self.path)?;
        let mut slot = self.slot.handle.lock();
        if let Some(raced) = &*slot {
            return Ok(raced.clone());
        }
        *slot = Some(opened.clone());
        drop(slot);
        self.pool.admit(&self.slot);
        Ok(opened)
    }

    /// A handle that stays usable even if the file is removed.
    pub(crate) fn opened(&self) -> Result<Arc<dyn DiskFile>> {
        self.handle(false)
    }

    /// Creates the file unless it exists.
    pub(crate) fn create(&self) -> Result<()> {
        self.handle(true).map(drop)
    }

    /// Reads `len` bytes. A file that ends before that is damaged.
    pub(crate) fn read(&self, position: u64, len: usize) -> Result<Vec<u8>> {
        self.read_as(Caching::Keep, position, len).map(Vec::from)
    }

    pub(crate) fn read_as(&self, caching: Caching, position: u64, len: usize) -> Result<Bytes> {
        let file = self.handle(false)?;
        let bytes = match caching {
            Caching::Keep => file.read_at(position, len).map(Bytes::from),
            Caching::Bypass => file.read_uncached(position, len),
        };
        let bytes = bytes.context("read", &self.path)?;
        if bytes.len() < len {
            return Err(self.damaged(format!("it ends before byte {}", position + len as u64)));
        }
        Ok(bytes)
    }

    pub(crate) fn write(&self, position: u64, parts: &mut [IoSlice<'_>]) -> Result<()> {
        self.handle(position == 0)?.write_at(position, parts).context("write", &self.path)
    }

    pub(crate) fn truncate(&self, len: u64) -> Result<()> {
        self.handle(false)?.truncate(len).context("truncate", &self.path)
    }

    pub(crate) fn start_sync(&self) {
        if let Ok(handle) = self.handle(false) {
            handle.start_sync();
        }
    }

    pub(crate) fn sync(&self) -> Result<()> {
        self.handle(false)?.sync().context("sync", &self.path)
    }

    pub(crate) fn close(&self) {
        let handle = self.slot.handle.lock().take();
        drop(handle);
    }

    /// Removes the file if it exists.
    pub(crate) fn remove(&self) -> Result<()> {
        self.close();
        match self.pool.disk.remove_file(&self.path).context("remove", &self.path) {
            Err(error) if error.is_not_found() => Ok(()),
            result => result,
        }
    }

    pub(crate) fn damaged(&self, detail: impl Into<String>) -> StoreError {
        StoreError::damaged(&self.path, detail)
    }
}
