//! Space held back in a ballast file, so that a node can still start and delete topics on a full disk.

use std::fs::File;
use std::io;
use std::path::Path;

const FILE_NAME: &str = "reserve";
const RESERVE_BYTES: u64 = 16 << 20;
/// How much free space [`Reserve::make_room`] keeps.
const ROOM_BYTES: u64 = 2 << 20;
/// The ballast is taken only from a disk with this much free.
const PLENTY_BYTES: u64 = 2 * RESERVE_BYTES;

/// The ballast file of one data directory. Its contents mean nothing. Every method blocks on the disk.
#[derive(Debug)]
pub struct Reserve {
    file: File,
}

impl Reserve {
    /// Opens the ballast in `dir`, and makes room as [`Reserve::make_room`] does.
    pub fn open(dir: &Path) -> io::Result<Self> {
        let reserve = Self { file: File::options().create(true).append(true).open(dir.join(FILE_NAME))? };
        reserve.make_room()?;
        Ok(reserve)
    }

    /// Gives back some ballast if the disk is nearly full, or takes it again once there is plenty.
    /// Returns the bytes that are free afterwards.
    pub fn make_room(&self) -> io::Result<u64> {
        self.make_room_for(0)
    }

    /// As [`Reserve::make_room`], before a write of `bytes` that may not fit in the room that it keeps.
    pub fn make_room_for(&self, bytes: u64) -> io::Result<u64> {
        let free = self.free_bytes()?;
        let held = self.file.metadata()?.len();
        if free < ROOM_BYTES.max(bytes) && held > 0 {
            self.file.set_len(held.saturating_sub(ROOM_BYTES.max(bytes.saturating_sub(free))))?;
            // A journalling file system hands freed blocks out again only after a commit.
            self.file.sync_all()?;
        } else if free > PLENTY_BYTES.saturating_add(bytes) && held < RESERVE_BYTES {
            self.fill(held)?;
        } else {
            return Ok(free);
        }
        self.free_bytes()
    }

    fn free_bytes(&self) -> io::Result<u64> {
        let stats = rustix::fs::fstatvfs(&self.file)?;
        Ok(stats.f_bavail.saturating_mul(stats.f_frsize))
    }

    fn fill(&self, held: u64) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        if rustix::fs::fallocate(&self.file, rustix::fs::FallocateFlags::empty(), 0, RESERVE_BYTES).is_ok() {
            return Ok(());
        }
        io::copy(&mut io::Read::take(io::repeat(1), RESERVE_BYTES - held), &mut &self.file).map(drop)
    }
}
