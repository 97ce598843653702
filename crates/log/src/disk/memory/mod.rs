//! A disk in memory that can lose power, fill up and fail, for tests and the simulator.

mod node;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, IoSlice};
use std::path::{Component, Path};
use std::sync::Arc;

use parking_lot::Mutex;

use self::node::{Change, DirChange, Entries, FileChange, Node};
use super::{DirEntry, Disk, DiskFile};

/// A deterministic disk in memory. Clones share it. It starts as an empty `/`.
#[derive(Clone, Debug)]
pub struct MemoryDisk(Arc<Mutex<State>>);

type Inode = u64;
const ROOT: Inode = 0;

#[derive(Clone, Debug, Default)]
struct State {
    files: BTreeMap<Inode, Node<Vec<u8>, FileChange>>,
    dirs: BTreeMap<Inode, Node<Entries, DirChange>>,
    last_inode: Inode,
    used_bytes: u64,
    capacity: Option<u64>,
    steps: u64,
    halt_at: Option<u64>,
    failing_sync: Option<String>,
    open_files: usize,
}

impl Default for MemoryDisk {
    fn default() -> Self {
        Self::new()
    }
}

impl MemoryDisk {
    pub fn new() -> Self {
        let dirs = BTreeMap::from([(ROOT, Node::new(Entries::new()))]);
        Self(Arc::new(Mutex::new(State { dirs, ..State::default() })))
    }

    /// A separate disk, as a process finds it after `kill -9`: all is there, and no more of it is synced.
    pub fn after_kill(&self) -> Self {
        let state = State { halt_at: None, failing_sync: None, open_files: 0, ..self.0.lock().clone() };
        Self(Arc::new(Mutex::new(state)))
    }

    /// A separate disk with a copy of every file as it reads now, all of it durable, and with no limit on its size.
    pub fn snapshot(&self) -> Self {
        let copy = self.after_kill();
        let mut state = copy.0.lock();
        state.capacity = None;
        state.files.values_mut().for_each(Node::make_current_durable);
        state.dirs.values_mut().for_each(Node::make_current_durable);
        drop(state);
        copy
    }

    /// A separate disk with only what was synced.
    pub fn after_power_loss(&self) -> Self {
        self.after_partial_power_loss(|_| 0)
    }

    /// A separate disk on which each unsynced change was lost, kept or torn. `choose(n)` picks from `0..n`.
    pub fn after_partial_power_loss(&self, mut choose: impl FnMut(usize) -> usize) -> Self {
        let old = self.0.lock();
        let mut new = State { last_inode: old.last_inode, capacity: old.capacity, ..State::default() };
        let mut reachable = vec![ROOT];
        while let Some(inode) = reachable.pop() {
            if let Some(dir) = old.dirs.get(&inode) {
                let mut entries = dir.durable.clone();
                dir.unsynced.iter().filter(|_| choose(2) == 1).for_each(|change| change.apply(&mut entries));
                reachable.extend(entries.values());
                new.dirs.insert(inode, Node::new(entries));
            } else if let Some(file) = old.files.get(&inode) {
                let mut bytes = file.durable.clone();
                for change in &file.unsynced {
                    match (choose(4), change) {
                        (0, _) => {}
                        (1, FileChange::Write(at, all)) => {
                            FileChange::Write(*at, all[..choose(all.len() + 1)].to_vec()).apply(&mut bytes);
                        }
                        _ => change.apply(&mut bytes),
                    }
                }
                new.used_bytes += bytes.len() as u64;
                new.files.insert(inode, Node::new(bytes));
            }
        }
        Self(Arc::new(Mutex::new(new)))
    }

    /// Limits the total length of all files. Writes that would grow a file past that are cut short and fail.
    pub fn set_capacity(&self, bytes: Option<u64>) {
        self.0.lock().capacity = bytes;
    }

    /// Leaves no free space, until files are removed or [`set_capacity`](Self::set_capacity) lifts the limit.
    pub fn fill_up(&self) {
        self.set_capacity(Some(self.used_bytes()));
    }

    /// The total length of all files.
    pub fn used_bytes(&self) -> u64 {
        self.0.lock().used_bytes
    }

    /// Fails the next sync of a file or directory whose path ends with `suffix`, which may be empty.
    ///
    /// As on Linux, the bytes that were written still read back, and a later sync succeeds without making them durable.
    /// Lengths and directory entries are the file system's own, and that later sync does make them durable.
    pub fn fail_next_sync(&self, suffix: &str) {
        self.0.lock().failing_sync = Some(suffix.to_owned());
    }

    /// How many changes and syncs have been made.
    pub fn steps(&self) -> u64 {
        self.0.lock().steps
    }

    /// Fails every change and sync after the next `steps`, as if the machine had stopped there.
    pub fn halt_after(&self, steps: u64) {
        let mut state = self.0.lock();
        state.halt_at = Some(state.steps.saturating_add(steps));
    }

    /// How many files are open.
    pub fn open_files(&self) -> usize {
        self.0.lock().open_files
    }

    fn handle(&self, state: &mut State, inode: Inode, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        state.file(inode)?;
        state.open_files += 1;
        Ok(Arc::new(MemoryFile { disk: self.clone(), inode, path: path.into() }))
    }
}

impl State {
    fn step(&mut self) -> io::Result<()> {
        if self.halt_at.is_some_and(|halt_at| self.steps >= halt_at) {
            return Err(io::Error::other("the disk has halted"));
        }
        self.steps += 1;
        Ok(())
    }

    fn find(&self, path: &Path) -> io::Result<Inode> {
        path.components().try_fold(ROOT, |inode, component| {
            let Component::Normal(name) = component else { return Ok(inode) };
            let entries = &self.dirs.get(&inode).ok_or(ErrorKind::NotADirectory)?.current;
            Ok(*entries.get(&*name.to_string_lossy()).ok_or(ErrorKind::NotFound)?)
        })
    }

    fn dir(&mut self, path: &Path) -> io::Result<&mut Node<Entries, DirChange>> {
        let inode = self.find(path)?;
        Ok(self.dirs.get_mut(&inode).ok_or(ErrorKind::NotADirectory)?)
    }

    fn file(&mut self, inode: Inode) -> io::Result<&mut Node<Vec<u8>, FileChange>> {
        Ok(self.files.get_mut(&inode).ok_or(ErrorKind::IsADirectory)?)
    }

    /// Changes the directory that holds `path`.
    fn relink(&mut self, path: &Path, remove: Option<&Path>, add: Option<Inode>) -> io::Result<()> {
        self.step()?;
        let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let change = DirChange { remove: remove.map(name), add: add.map(|inode| (name(path), inode)) };
        self.dir(path.parent().ok_or(ErrorKind::InvalidInput)?)?.change(change);
        Ok(())
    }

    fn link_new(&mut self, path: &Path) -> io::Result<Inode> {
        self.last_inode += 1;
        self.relink(path, None, Some(self.last_inode))?;
        Ok(self.last_inode)
    }

    fn unlink(&mut self, inode: Inode) {
        if let Some(file) = self.files.get_mut(&inode) {
            file.linked = false;
            self.used_bytes -= file.current.len() as u64;
        }
    }

    fn change_file(&mut self, inode: Inode, change: FileChange) -> io::Result<()> {
        self.step()?;
        let file = self.file(inode)?;
        let before = file.current.len() as u64;
        file.change(change);
        let after = if file.linked { file.current.len() as u64 } else { before };
        self.used_bytes = self.used_bytes + after - before;
        Ok(())
    }

    fn available_bytes(&self) -> u64 {
        self.capacity.unwrap_or(u64::MAX).saturating_sub(self.used_bytes)
    }

    fn sync_fails(&mut self, path: &Path) -> io::Result<bool> {
        self.step()?;
        Ok(self.failing_sync.take_if(|suffix| path.to_string_lossy().ends_with(&**suffix)).is_some())
    }
}

impl Disk for MemoryDisk {
    fn open(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        let mut state = self.0.lock();
        let inode = state.find(path)?;
        self.handle(&mut state, inode, path)
    }

    fn create(&self, path: &Path) -> io::Result<Arc<dyn DiskFile>> {
        let mut state = self.0.lock();
        if state.find(path).is_err() {
            let inode = state.link_new(path)?;
            state.files.insert(inode, Node::new(Vec::new()));
        }
        let inode = state.find(path)?;
        self.handle(&mut state, inode, path)
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        let mut state = self.0.lock();
        if state.find(path).is_err() {
            let inode = state.link_new(path)?;
            state.dirs.insert(inode, Node::new(Entries::new()));
        }
        Ok(())
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<DirEntry>> {
        let mut state = self.0.lock();
        let entries = state.dir(dir)?.current.clone();
        let size = |inode| state.files.get(&inode).map(|file| file.current.len() as u64);
        Ok(entries.into_iter().map(|(name, inode)| DirEntry { name, size: size(inode) }).collect())
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        if from.parent() != to.parent() {
            return Err(ErrorKind::Unsupported.into());
        }
        let mut state = self.0.lock();
        let inode = state.find(from)?;
        let replaced = state.find(to).ok().filter(|&replaced| replaced != inode);
        state.relink(to, Some(from), Some(inode))?;
        replaced.into_iter().for_each(|replaced| state.unlink(replaced));
        Ok(())
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        let mut state = self.0.lock();
        let inode = state.find(path)?;
        state.file(inode)?;
        state.relink(path, Some(path), None)?;
        state.unlink(inode);
        Ok(())
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        let mut state = self.0.lock();
        if !state.dir(path)?.current.is_empty() {
            return Err(ErrorKind::DirectoryNotEmpty.into());
        }
        state.relink(path, Some(path), None)
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        let mut state = self.0.lock();
        let fails = state.sync_fails(dir)?;
        state.dir(dir)?.sync(fails)
    }

    fn available_bytes(&self, _dir: &Path) -> io::Result<u64> {
        Ok(self.0.lock().available_bytes())
    }
}

#[derive(Debug)]
struct MemoryFile {
    disk: MemoryDisk,
    inode: Inode,
    path: Box<Path>,
}

impl Drop for MemoryFile {
    fn drop(&mut self) {
        self.disk.0.lock().open_files -= 1;
    }
}

impl DiskFile for MemoryFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.disk.0.lock().file(self.inode)?.current.len() as u64)
    }

    fn read_at(&self, position: u64, len: usize) -> io::Result<Vec<u8>> {
        let mut state = self.disk.0.lock();
        let rest = state.file(self.inode)?.current.get(position as usize..).unwrap_or_default();
        Ok(rest[..len.min(rest.len())].to_vec())
    }

    fn write_at(&self, position: u64, parts: &mut [IoSlice<'_>]) -> io::Result<()> {
        let mut bytes = Vec::new();
        parts.iter().for_each(|part| bytes.extend_from_slice(part));
        let mut state = self.disk.0.lock();
        let size = state.file(self.inode)?.current.len() as u64;
        let room = size.saturating_add(state.available_bytes()).saturating_sub(position);
        let fits = bytes.len() as u64 <= room;
        bytes.truncate(usize::try_from(room).unwrap_or(usize::MAX));
        if !bytes.is_empty() {
            state.change_file(self.inode, FileChange::Write(position as usize, bytes))?;
        }
        if fits { Ok(()) } else { Err(ErrorKind::StorageFull.into()) }
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        self.disk.0.lock().change_file(self.inode, FileChange::Truncate(len as usize))
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.disk.0.lock();
        let fails = state.sync_fails(&self.path)?;
        state.file(self.inode)?.sync(fails)
    }
}
