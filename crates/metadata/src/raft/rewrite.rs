//! Writes sled's files again before they are opened, since nothing proves that what they read as is on disk.
//!
//! After a failed sync Linux marks the pages clean. They still read from the cache, and a later sync succeeds without
//! writing them. The node would build on those pages, and find a hole in its log after the next reboot.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use super::disk::{LOCK_TIMEOUT, sync_path};
use super::frame::naming;

const CHUNK_BYTES: u64 = 1 << 20;

/// Makes everything in sled's directory durable as it reads now. `db_path` is the file that sled locks.
pub(super) fn make_durable(dir: &Path, db_path: &Path) -> io::Result<()> {
    let db = match File::open(db_path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        opened => opened.map_err(naming(db_path))?,
    };
    lock(&db).map_err(naming(db_path))?;
    rewrite_dir(dir)
}

/// Waits for the background jobs of a store that this process has just closed, which may still write.
fn lock(db: &File) -> io::Result<()> {
    let deadline = Instant::now() + LOCK_TIMEOUT;
    loop {
        match db.try_lock() {
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(2));
            }
            locked => return locked.map_err(io::Error::from),
        }
    }
}

fn rewrite_dir(dir: &Path) -> io::Result<()> {
    for entry in fs::read_dir(dir).map_err(naming(dir))? {
        let path = entry.map_err(naming(dir))?.path();
        if path.is_dir() {
            rewrite_dir(&path)?;
        } else {
            rewrite_file(&path).map_err(naming(&path))?;
        }
    }
    sync_path(dir)
}

/// Holes are left as they are, so that this needs no free space.
fn rewrite_file(path: &Path) -> io::Result<()> {
    let file = File::options().read(true).write(true).open(path)?;
    let mut position = 0;
    loop {
        let start = match seek(&file, SeekFrom::Data(position)) {
            Err(Errno::NXIO) => return file.sync_all(),
            found => found?,
        };
        position = seek(&file, SeekFrom::Hole(start))?.min(start + CHUNK_BYTES);
        let mut chunk = vec![0; (position - start) as usize];
        file.read_exact_at(&mut chunk, start)?;
        file.write_all_at(&chunk, start)?;
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn a_file_keeps_its_bytes_and_its_holes() {
        let dir = tempfile::TempDir::new().unwrap();
        let path = dir.path().join("db");
        let file = File::create(&path).unwrap();
        file.write_all_at(&vec![1; 2 * CHUNK_BYTES as usize + 7], 0).unwrap();
        file.write_all_at(b"after the hole", 32 << 20).unwrap();
        let before = fs::read(&path).unwrap();

        make_durable(dir.path(), &path).unwrap();
        assert!(fs::read(&path).unwrap() == before);
        assert!(file.metadata().unwrap().blocks() * 512 < 16 << 20);
    }
}
