//! Reads and writes that go round the page cache.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use bytes::Bytes;
use rustix::fs::{OFlags, fcntl_setfl};

use super::DiskFile;
use super::real::RealFile;

/// A smaller read gains more from the kernel's read-ahead.
pub(super) const MIN_BYTES: usize = 128 << 10;
/// Of the position, the length and the buffer.
const ALIGNMENT: usize = 4096;

/// Reads exactly `len` bytes. It fails wherever the file system or the process cannot do so, and the caller then
/// falls back to an ordinary read.
pub(super) fn read(file: &File, position: u64, len: usize) -> io::Result<Bytes> {
    // The flag belongs to the open file, which appends and other reads share.
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let direct = File::options().read(true).custom_flags(libc::O_DIRECT).open(path)?;
    let lead = (position % ALIGNMENT as u64) as usize;
    let aligned_len = (lead + len).next_multiple_of(ALIGNMENT);
    let mut buffer = vec![0; aligned_len + ALIGNMENT];
    let start = buffer.as_ptr().addr().wrapping_neg() % ALIGNMENT;
    if direct.read_at(&mut buffer[start..][..aligned_len], position - lead as u64)? < lead + len {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(Bytes::from(buffer).slice(start + lead..start + lead + len))
}

/// A file whose writes are durable when they return. Where direct I/O is refused, they go through the page cache.
#[derive(Debug)]
pub(super) struct DirectFile(RealFile);

impl DirectFile {
    pub(super) fn create(path: &Path) -> io::Result<Self> {
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).custom_flags(libc::O_DSYNC).open(path)?;
        let _ = fcntl_setfl(&file, OFlags::DIRECT);
        Ok(Self(RealFile(file)))
    }
}

impl DiskFile for DirectFile {
    fn size(&self) -> io::Result<u64> {
        self.0.size()
    }

    fn read_at(&self, _: u64, _: usize) -> io::Result<Vec<u8>> {
        Err(io::Error::new(ErrorKind::Unsupported, "the file is open for direct writes"))
    }

    fn write_at(&self, position: u64, parts: &mut [IoSlice<'_>]) -> io::Result<()> {
        match self.0.write_at(position, &mut parts.to_vec()) {
            // The device's blocks are larger than ours.
            Err(error) if error.kind() == ErrorKind::InvalidInput => {
                fcntl_setfl(&self.0.0, OFlags::empty())?;
                self.0.write_at(position, parts)
            }
            outcome => outcome,
        }
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        self.0.truncate(len).and_then(|()| self.0.sync())
    }

    fn evict(&self) {
        self.0.evict();
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}
