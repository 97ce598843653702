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
use crate::store::env::StoreEnv;
use crate::{Log, LogId};

/// Beyond this many for one partition, the smallest of the older ones goes.
const MAX_PER_PARTITION: usize = 4;
const COPY_BYTES: u64 = 1 << 20;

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
    /// Registers a directory that an earlier process set aside.
    pub(crate) fn recover(&self, env: &StoreEnv, log: LogId, number: u64, path: PathBuf) {
        // One that cannot be listed must not keep the store from opening.
        let bytes = size_of_dir(env, &path).unwrap_or(0);
        let mut state = self.0.lock();
        state.next_number = state.next_number.max(number.saturating_add(1));
        state.dirs.push(SetAside { log, path, bytes });
    }

    /// Durably copies what is about to be cut from `log`, and returns where to.
    pub(crate) fn copy_tails(&self, log: &Log, tails: &[Tail]) -> Result<PathBuf> {
        let env = &log.env;
        let path = self.new_path(log);
        let copy_all = || {
            env.disk.create_dir(&path).context("create", &path)?;
            let creation = env.note_change();
            for tail in tails.iter().filter(|tail| !tail.bytes.is_empty()) {
                copy(log, tail, &path)?;
            }
            env.sync_dir(&path)?;
            env.sync_through(creation)
        };
        if let Err(error) = copy_all() {
            let _ = remove_dir(env, &path);
            return Err(error);
        }
        let bytes = tails.iter().map(|tail| tail.bytes.end - tail.bytes.start).sum();
        self.add(env, SetAside { log: log.id(), path: path.clone(), bytes });
        Ok(path)
    }

    /// Durably renames the directory of a log that is offline, if it holds anything. This needs no free space.
    pub(crate) fn move_log(&self, log: &Log) -> Result<()> {
        let env = &log.env;
        let bytes = match size_of_dir(env, log.dir()) {
            Err(error) if error.is_not_found() => 0,
            measured => measured?,
        };
        if bytes == 0 {
            return Ok(());
        }
        // The journal will no longer be replayed for this log, so sync its files. A failure is ignored: it must not
        // keep the log from being rebuilt.
        for entry in env.list(log.dir())? {
            let _ = env.pool.file(log.dir().join(entry.name)).sync();
        }
        let _ = env.sync_dir(log.dir());

        let path = self.new_path(log);
        env.disk.rename(log.dir(), &path).context("rename", log.dir())?;
        self.add(env, SetAside { log: log.id(), path, bytes });
        env.sync()
    }

    fn new_path(&self, log: &Log) -> PathBuf {
        let mut state = self.0.lock();
        state.next_number += 1;
        set_aside_dir(log.dir(), state.next_number - 1)
    }

    fn add(&self, env: &StoreEnv, new: SetAside) {
        let mut state = self.0.lock();
        let mut older: Vec<_> = state.dirs.iter().filter(|dir| dir.log == new.log).cloned().collect();
        state.dirs.push(new);
        drop(state);
        older.sort_by_key(|dir| std::cmp::Reverse(dir.bytes));
        for surplus in older.iter().skip(MAX_PER_PARTITION - 1) {
            // After a failure the directory stays listed, and is removed later with the others.
            let _ = self.remove(env, surplus);
        }
    }

    pub(crate) fn remove(&self, env: &StoreEnv, dir: &SetAside) -> Result<()> {
        remove_dir(env, &dir.path)?;
        self.0.lock().dirs.retain(|listed| listed.path != dir.path);
        Ok(())
    }

    pub(crate) fn list(&self) -> Vec<SetAside> {
        self.0.lock().dirs.clone()
    }
}

fn copy(log: &Log, tail: &Tail, dir: &Path) -> Result<()> {
    let pool = &log.env.pool;
    let source = pool.file(log.dir().join(LogFile::Segment(tail.segment).name()));
    let target = pool.file(dir.join(LogFile::Segment(SegmentId::appended(tail.base)).name()));
    for position in tail.bytes.clone().step_by(COPY_BYTES as usize) {
        let chunk = source.read(position, COPY_BYTES.min(tail.bytes.end - position) as usize)?;
        target.write(position - tail.bytes.start, &mut [IoSlice::new(&chunk)])?;
    }
    target.sync()
}

fn size_of_dir(env: &StoreEnv, dir: &Path) -> Result<u64> {
    Ok(env.list(dir)?.iter().filter_map(|entry| entry.size).sum())
}

/// Removes a directory and its files. An operator may have removed it already.
fn remove_dir(env: &StoreEnv, dir: &Path) -> Result<()> {
    match env.empty_dir(dir).and_then(|()| env.disk.remove_dir(dir).context("remove", dir)) {
        Err(error) if error.is_not_found() => Ok(()),
        removed => removed,
    }
}
