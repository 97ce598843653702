//! Reads that go round the page cache.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

/// A smaller read gains more from the kernel's read-ahead.
pub(super) const MIN_BYTES: usize = 128 << 10;
/// Of the position, the length and the buffer.
const ALIGNMENT: usize = 4096;

/// Reads exactly `len` bytes. It fails wherever the file system or the process cannot do so, and the caller then
/// falls back to an ordinary read.
pub(super) fn read(file: &File, position: u64, len: usize) -> io::Result<Vec<u8>> {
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
    buffer.truncate(start + lead + len);
    buffer.drain(..start + lead);
    Ok(buffer)
}
