//! The one interface through which the store touches a disk.

#[cfg(target_os = "linux")]
mod direct;
mod memory;
pub(crate) mod pool;
mod real;

use std::fmt::Debug;
use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
pub use memory::MemoryDisk;
pub use real::RealDisk;

/// A file system. A change to a directory may be lost in a power failure until that directory is synced.
pub trait Disk: Debug + Send + Sync {
    /// Opens an existing file for reading and writing.
    fn open(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>>;
    /// Opens a file for reading and writing, and creates it if it is missing.
    fn create(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>>;
    /// As [`create`](Self::create), for a file whose every write is synced before the next and never read back. Its
    /// writes are whole blocks of 4 KiB, from aligned memory. Such a write may report the failure of its sync.
    fn create_direct(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        self.create(path)
    }
    /// Creates a directory unless it exists. Its parent must exist.
    fn create_dir(&self, path: &Path) -> io::Result<()>;
    /// A directory's entries, in any order.
    fn list(&self, dir: &Path) -> io::Result<Vec<DirEntry>>;
    /// Atomically renames a file or directory within its directory.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove_file(&self, path: &Path) -> io::Result<()>;
    /// Removes an empty directory.
    fn remove_dir(&self, path: &Path) -> io::Result<()>;
    /// Makes a directory's entries durable.
    fn sync_dir(&self, dir: &Path) -> io::Result<()>;
    /// Calls `work` once with each number below `count`, and returns when all are done. Each call syncs something
    /// of its own, so a disk that can serve several syncs with one flush makes them at the same time.
    fn overlap(&self, count: usize, work: &(dyn Fn(usize) + Sync)) {
        (0..count).for_each(work);
    }
    /// The free space of the file system that holds `dir`.
    fn available_bytes(&self, dir: &Path) -> io::Result<u64>;
}

/// An open file. A change may be lost in a power failure, wholly or in part, until the file is synced.
pub trait DiskFile: Debug + Send + Sync {
    /// The file's length.
    fn size(&self) -> io::Result<u64>;
    /// Reads `len` bytes, or fewer only where the file ends.
    fn read_at(&self, position: u64, len: usize) -> io::Result<Vec<u8>>;
    /// As [`read_at`](Self::read_at), for bytes that are not worth bringing into memory.
    fn read_uncached(&self, position: u64, len: usize) -> io::Result<Bytes> {
        self.read_at(position, len).map(Bytes::from)
    }
    /// Whether the byte at `position` is in memory, as far as can be told.
    fn is_cached(&self, _position: u64) -> bool {
        true
    }
    /// The operating system's descriptor, if the file has one.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
    /// Writes all of `parts`. After an error any prefix of them may have been written.
    fn write_at(&self, position: u64, parts: &mut [IoSlice<'_>]) -> io::Result<()>;
    /// Cuts the file to `len` bytes.
    fn truncate(&self, len: u64) -> io::Result<()>;
    /// Hints that [`sync`](Self::sync) is coming, so that several files can be written out at once.
    fn start_sync(&self) {}
    /// Hints that nothing which has been synced will be read again.
    fn evict(&self) {}
    /// Makes the contents and the length durable.
    fn sync(&self) -> io::Result<()>;
}

/// One entry of a directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DirEntry {
    pub name: String,
    /// The file's length, or `None` for a directory.
    pub size: Option<u64>,
}
