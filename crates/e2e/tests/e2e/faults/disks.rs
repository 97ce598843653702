//! The nodes' files: reading segments, flipping bits, and file systems small enough to fill.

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
pub(super) fn files(dir: &Path) -> Vec<PathBuf> {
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

pub(super) fn copy(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-R").arg(from.join(".")).arg(to).status().unwrap().success());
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
        let disk = Self(data_dir.with_extension("disk"));
        fs::create_dir(&disk.0).unwrap();
        let mounted =
            Command::new("mount").args(["-t", "tmpfs", "-o", "size=200m", "tmpfs"]).arg(&disk.0).status();
        assert!(mounted.unwrap().success(), "mounting a tmpfs needs root");
        fs::create_dir(disk.0.join("data")).unwrap();
        std::os::unix::fs::symlink(disk.0.join("data"), data_dir).unwrap();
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
        if std::thread::panicking() {
            let _ = Command::new("cp")
                .arg("-R")
                .arg(self.0.join("data"))
                .arg(self.0.with_extension("copy"))
                .status();
        }
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}
