//! The operating system's file system.

use std::fs::{self, File};
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use rustix::buffer::spare_capacity;
use rustix::io::retry_on_intr;

use super::{DirEntry, Disk, DiskFile};

/// A thread is started only for this many syncs, so the few of an ordinary round pay for none.
const SYNCS_PER_THREAD: usize = 16;
const MAX_SYNC_THREADS: usize = 16;

/// The operating system's file system, through the page cache.
#[derive(Clone, Copy, Debug, Default)]
pub struct RealDisk;

#[derive(Debug)]
pub(super) struct RealFile(pub(super) File);

fn open(path: &Path, create: bool) -> io::Result<Arc<dyn DiskFile>> {
    let file = File::options().read(true).write(true).create(create).truncate(false).open(path)?;
    // Otherwise each read that follows a write changes the inode. It is refused for another user's file.
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::NOATIME);
    Ok(Arc::new(RealFile(file)))
}

impl Disk for RealDisk {
    fn open(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        open(path, false)
    }

    fn create(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        open(path, true)
    }

    #[cfg(target_os = "linux")]
    fn create_direct(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        Ok(Arc::new(super::direct::DirectFile::create(path)?))
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        match fs::create_dir(path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            result => result,
        }
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<DirEntry>> {
        let describe = |entry: io::Result<fs::DirEntry>| {
            let entry = entry?;
            let size = if entry.file_type()?.is_dir() { None } else { Some(entry.metadata()?.len()) };
            Ok(DirEntry { name: entry.file_name().to_string_lossy().into_owned(), size })
        };
        fs::read_dir(dir)?.map(describe).collect()
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        fs::remove_dir(path)
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        File::open(dir)?.sync_all()
    }

    fn overlap(&self, count: usize, work: &(dyn Fn(usize) + Sync)) {
        let next = AtomicUsize::new(0);
        let take_turns = || {
            std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
                .take_while(|number| *number < count)
                .for_each(work)
        };
        thread::scope(|scope| {
            for _ in 1..(count / SYNCS_PER_THREAD).min(MAX_SYNC_THREADS) {
                // If a thread cannot be started, the others do its work.
                let _ = thread::Builder::new().name("flush".to_owned()).spawn_scoped(scope, take_turns);
            }
            take_turns();
        });
    }

    fn available_bytes(&self, dir: &Path) -> io::Result<u64> {
        let stats = rustix::fs::statvfs(dir)?;
        Ok(stats.f_bavail.saturating_mul(stats.f_frsize))
    }
}

impl DiskFile for RealFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.metadata()?.len())
    }

    fn read_at(&self, position: u64, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(len);
        while bytes.len() < len {
            let at = position + bytes.len() as u64;
            if retry_on_intr(|| rustix::io::pread(&self.0, spare_capacity(&mut bytes), at))? == 0 {
                break;
            }
        }
        bytes.truncate(len);
        Ok(bytes)
    }

    #[cfg(target_os = "linux")]
    fn read_uncached(&self, position: u64, len: usize) -> io::Result<bytes::Bytes> {
        let through_cache = || self.read_at(position, len).map(bytes::Bytes::from);
        // Either end may be in memory only because a header was looked at.
        if len < super::direct::MIN_BYTES || self.is_cached(position + len as u64 / 2) {
            return through_cache();
        }
        super::direct::read(&self.0, position, len).or_else(|_| through_cache())
    }

    #[cfg(target_os = "linux")]
    fn is_cached(&self, position: u64) -> bool {
        use rustix::io::{Errno, ReadWriteFlags, preadv2};
        let read = preadv2(&self.0, &mut [io::IoSliceMut::new(&mut [0])], position, ReadWriteFlags::NOWAIT);
        read != Err(Errno::AGAIN)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.as_fd())
    }

    fn write_at(&self, mut position: u64, mut parts: &mut [IoSlice<'_>]) -> io::Result<()> {
        // Advancing by nothing drops empty parts, which would read as a write that made no progress.
        IoSlice::advance_slices(&mut parts, 0);
        while !parts.is_empty() {
            let written = retry_on_intr(|| rustix::io::pwritev(&self.0, parts, position))?;
            if written == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            position += written as u64;
            IoSlice::advance_slices(&mut parts, written);
        }
        Ok(())
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        self.0.set_len(len)
    }

    /// The safe alternative, `fadvise(DONTNEED)`, also evicts the pages that consumers are about to read.
    /// `docs/internals/storage.md` has the measured gain.
    #[cfg(target_os = "linux")]
    #[allow(unsafe_code)]
    fn start_sync(&self) {
        use std::os::fd::AsRawFd;
        // SAFETY: the call takes no pointers, and the descriptor stays open while `self` is borrowed.
        // With this flag alone it consumes no write error: those are left for `sync` to report.
        unsafe { libc::sync_file_range(self.0.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
    }

    #[cfg(target_os = "linux")]
    fn evict(&self) {
        let _ = rustix::fs::fadvise(&self.0, 0, None, rustix::fs::Advice::DontNeed);
    }

    fn sync(&self) -> io::Result<()> {
        self.0.sync_data()
    }
}
