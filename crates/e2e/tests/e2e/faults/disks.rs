//! The nodes' files: reading segments, flipping bits, and file systems that fill or whose syncs fail.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anabranch_testkit::history::Partition;
use fastrand::Rng;

fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Every file below `dir` that has content, in order.
pub(crate) fn files(dir: &Path) -> Vec<PathBuf> {
    let within = |path: PathBuf| if path.is_dir() { files(&path) } else { vec![path] };
    let mut found: Vec<_> = entries(dir).flat_map(within).collect();
    found.retain(|file| file.metadata().is_ok_and(|about| about.len() > 0));
    found.sort();
    found
}

pub(super) fn is_segment(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension == "log")
}

/// A replica's segments end to end, since brokers need not roll them at the same offsets.
pub(super) fn segment_bytes(data_dir: &Path, partition: Partition) -> Vec<u8> {
    let prefix = format!("{partition}.");
    let is_its = |dir: &PathBuf| dir.file_name().unwrap().to_string_lossy().starts_with(&prefix);
    let segments = entries(&data_dir.join("logs")).filter(is_its).flat_map(|dir| files(&dir));
    let read = |file| fs::read(file).unwrap_or_default();
    segments.filter(|file| is_segment(file)).map(read).collect::<Vec<_>>().concat()
}

/// Empties a data directory, as a new disk would.
pub(super) fn wipe(data_dir: &Path) {
    for path in entries(data_dir) {
        if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }.unwrap();
    }
}

pub(crate) fn copy(from: &Path, to: &Path) {
    run(Command::new("cp").arg("-R").arg(from.join(".")).arg(to));
}

fn run(command: &mut Command) {
    assert!(command.status().unwrap().success(), "{command:?} failed");
}

/// One bit that has been flipped.
#[derive(Debug)]
pub(super) struct Flip {
    pub(super) file: PathBuf,
    position: usize,
    /// The file up to and including the damage.
    damaged: Vec<u8>,
}

impl Flip {
    /// Spares the zeros that pad the end of some files.
    pub(super) fn make(file: PathBuf, random: &mut Rng) -> Self {
        let mut damaged = fs::read(&file).unwrap();
        let position = random.usize(..=damaged.iter().rposition(|byte| *byte != 0).unwrap_or(0));
        damaged.truncate(position + 1);
        damaged[position] ^= 1 << random.u8(..8);
        let writable = File::options().write(true).open(&file).unwrap();
        writable.write_all_at(&damaged[position..], position as u64).unwrap();
        Self { file, position, damaged }
    }

    pub(super) fn remains(&self) -> bool {
        fs::read(&self.file).is_ok_and(|bytes| bytes.starts_with(&self.damaged))
    }
}

impl std::fmt::Display for Flip {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a flipped bit in byte {} of {}", self.position, self.file.display())
    }
}

/// A tmpfs that holds one data directory. Mounting it needs root.
pub(crate) struct SmallDisk(PathBuf);

impl SmallDisk {
    pub(crate) fn mount(data_dir: &Path) -> Self {
        let disk = Self::mount_at(data_dir.with_extension("disk"));
        place_data_dir(data_dir, &disk.0);
        disk
    }

    fn mount_at(place: PathBuf) -> Self {
        let disk = Self(place);
        fs::create_dir(&disk.0).unwrap();
        let mounted =
            Command::new("mount").args(["-t", "tmpfs", "-o", "size=200m", "tmpfs"]).arg(&disk.0).status();
        assert!(mounted.unwrap().success(), "mounting a tmpfs needs root");
        disk
    }

    /// Takes every free byte, as another program might.
    pub(crate) fn fill(&self) {
        let mut hog = File::options().create(true).append(true).open(self.0.join("hog")).unwrap();
        let chunk = vec![1; 1 << 20];
        while hog.write_all(&chunk).is_ok() {}
    }

    pub(crate) fn free(&self) {
        fs::remove_file(self.0.join("hog")).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        unmount(&self.0);
    }
}

/// An ext4 file system on thinly provisioned storage: a loop device over a sparse file in a [`SmallDisk`]. While
/// that store is full, a write to a new block reaches the page cache, and its sync fails.
pub(super) struct ThinDisk {
    place: PathBuf,
    store: SmallDisk,
}

impl ThinDisk {
    pub(super) fn mount(data_dir: &Path) -> Self {
        let store = SmallDisk::mount_at(data_dir.with_extension("store"));
        let disk = Self { place: data_dir.with_extension("disk"), store };
        File::create(disk.image()).unwrap().set_len(190 << 20).unwrap();
        // The file system's own blocks come first and are provisioned, so that only the files' blocks can fail.
        run(Command::new("mkfs.ext4")
            .args(["-q", "-b", "4096", "-E", "packed_meta_blocks=1"])
            .arg(disk.image()));
        run(Command::new("fallocate").args(["--length", "32MiB"]).arg(disk.image()));
        fs::create_dir(&disk.place).unwrap();
        disk.attach();
        place_data_dir(data_dir, &disk.place);
        disk
    }

    fn image(&self) -> PathBuf {
        self.store.0.join("image")
    }

    fn attach(&self) {
        run(Command::new("mount").args(["-o", "loop"]).arg(self.image()).arg(&self.place));
    }

    pub(super) fn fill_store(&self) {
        run(Command::new("sync").arg("--file-system").arg(&self.place));
        run(Command::new("fstrim").arg(&self.place));
        self.store.fill();
    }

    pub(super) fn free_store(&self) {
        self.store.free();
    }

    /// Loses what is only in the page cache and is marked as written.
    pub(super) fn remount(&self) {
        run(Command::new("umount").arg(&self.place));
        self.attach();
    }
}

impl Drop for ThinDisk {
    fn drop(&mut self) {
        unmount(&self.place);
    }
}

fn place_data_dir(data_dir: &Path, disk: &Path) {
    fs::create_dir(disk.join("data")).unwrap();
    std::os::unix::fs::symlink(disk.join("data"), data_dir).unwrap();
}

/// A test that fails keeps a copy of the data.
fn unmount(disk: &Path) {
    let data = disk.join("data");
    if std::thread::panicking() && data.exists() {
        let _ = Command::new("cp").arg("-R").arg(data).arg(disk.with_extension("copy")).status();
    }
    let _ = Command::new("umount").arg("--lazy").arg(disk).status();
}
