//! Keeps what is cut from a log, and logs that are rebuilt, until the store's owner says that they can go.
//!
//! Each is a directory beside the logs, named after the one that it came from. No release takes it for a log.

use std::io::IoSlice;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anabranch_record::Offset;
use parking_lot::Mutex;

use crate::error::{Context, Result};
use crate::layout::{LogFile, SegmentId, set_aside_dir};
use crate::root::Root;
use crate::{Log, LogId, Store};

/// Beyond this many for one partition, the smallest of the older ones goes.
const MAX_PER_PARTITION: usize = 4;
const COPY_BYTES: u64 = 1 << 20;
/// The disk is short of space once it is this close to the least that the store leaves free.
const SPACE_MARGIN_BYTES: u64 = 16 << 20;

/// A directory of segment files that were taken out of a log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SetAside {
    pub log: LogId,
    pub path: PathBuf,
    pub bytes: u64,
}

/// The directories that a store has set aside.
#[derive(Debug, Default)]
pub(crate) struct SetAsideDirs(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    dirs: Vec<SetAside>,
    next_number: u64,
}

/// The part of a segment file that is about to be cut.
#[derive(Debug)]
pub(crate) struct Tail {
    pub(crate) segment: SegmentId,
    pub(crate) bytes: Range<u64>,
    /// The offset that the part should begin with. It names the copy.
    pub(crate) base: Offset,
}

impl SetAsideDirs {
    /// Takes in a directory that an earlier process set aside.
    pub(crate) fn recover(&self, root: &Root, log: LogId, number: u64, path: PathBuf) {
        // One that cannot be listed must not keep the store from opening.
        let bytes = size_of_dir(root, &path).unwrap_or(0);
        let mut state = self.0.lock();
        state.next_number = state.next_number.max(number.saturating_add(1));
        state.dirs.push(SetAside { log, path, bytes });
    }

    /// Durably copies what is about to be cut from `log`, and returns where to.
    pub(crate) fn copy_tails(&self, log: &Log, tails: &[Tail]) -> Result<PathBuf> {
        let root = &log.root;
        let path = self.new_path(log);
        let copy_all = || {
            root.disk.create_dir(&path).context("create", &path)?;
            let creation = root.note_change();
            for tail in tails.iter().filter(|tail| !tail.bytes.is_empty()) {
                copy(log, tail, &path)?;
            }
            root.sync_dir(&path)?;
            root.sync_through(creation)
        };
        if let Err(error) = copy_all() {
            let _ = remove_dir(root, &path);
            return Err(error);
        }
        let bytes = tails.iter().map(|tail| tail.bytes.end - tail.bytes.start).sum();
        self.add(root, SetAside { log: log.id(), path: path.clone(), bytes });
        Ok(path)
    }

    /// Durably renames the directory of a log that is offline, if it holds anything. This needs no free space.
    pub(crate) fn move_log(&self, log: &Log) -> Result<()> {
        let root = &log.root;
        let bytes = match size_of_dir(root, log.dir()) {
            Err(error) if error.is_not_found() => 0,
            measured => measured?,
        };
        if bytes == 0 {
            return Ok(());
        }
        // The journal stops counting for it. Its files may be beyond syncing, which must not keep it from a rebuild.
        for entry in root.list(log.dir())? {
            let _ = root.pool.file(log.dir().join(entry.name)).sync();
        }
        let _ = root.sync_dir(log.dir());

        let path = self.new_path(log);
        root.disk.rename(log.dir(), &path).context("rename", log.dir())?;
        self.add(root, SetAside { log: log.id(), path, bytes });
        root.sync()
    }

    fn new_path(&self, log: &Log) -> PathBuf {
        let mut state = self.0.lock();
        state.next_number += 1;
        set_aside_dir(log.dir(), state.next_number - 1)
    }

    fn add(&self, root: &Root, new: SetAside) {
        let mut state = self.0.lock();
        let mut older: Vec<_> = state.dirs.iter().filter(|dir| dir.log == new.log).cloned().collect();
        state.dirs.push(new);
        drop(state);
        older.sort_by_key(|dir| std::cmp::Reverse(dir.bytes));
        for surplus in older.iter().skip(MAX_PER_PARTITION - 1) {
            // After a failure it stays listed, and goes with the others.
            let _ = self.remove(root, surplus);
        }
    }

    fn remove(&self, root: &Root, dir: &SetAside) -> Result<()> {
        remove_dir(root, &dir.path)?;
        self.0.lock().dirs.retain(|listed| listed.path != dir.path);
        Ok(())
    }
}

impl Store {
    /// What is set aside, by this process or an earlier one. This does no I/O.
    pub fn set_aside_dirs(&self) -> Vec<SetAside> {
        self.root.set_aside.0.lock().dirs.clone()
    }

    /// Durably removes a directory that was set aside.
    pub fn remove_set_aside(&self, dir: &SetAside) -> Result<()> {
        self.root.set_aside.remove(&self.root, dir)?;
        self.root.sync()
    }

    /// Whether writes are being refused for lack of space, or soon will be.
    pub fn is_short_of_space(&self) -> bool {
        let wanted = self.root.options.min_free_bytes.saturating_add(SPACE_MARGIN_BYTES);
        self.available_bytes().is_ok_and(|free| free < wanted)
    }
}

fn copy(log: &Log, tail: &Tail, dir: &Path) -> Result<()> {
    let pool = &log.root.pool;
    let source = pool.file(log.dir().join(LogFile::Segment(tail.segment).name()));
    let target = pool.file(dir.join(LogFile::Segment(SegmentId::appended(tail.base)).name()));
    for position in tail.bytes.clone().step_by(COPY_BYTES as usize) {
        let chunk = source.read(position, COPY_BYTES.min(tail.bytes.end - position) as usize)?;
        target.write(position - tail.bytes.start, &mut [IoSlice::new(&chunk)])?;
    }
    target.sync()
}

fn size_of_dir(root: &Root, dir: &Path) -> Result<u64> {
    Ok(root.list(dir)?.iter().filter_map(|entry| entry.size).sum())
}

/// An operator may have removed it already.
fn remove_dir(root: &Root, dir: &Path) -> Result<()> {
    match root.empty_dir(dir).and_then(|()| root.disk.remove_dir(dir).context("remove", dir)) {
        Err(error) if error.is_not_found() => Ok(()),
        removed => removed,
    }
}
