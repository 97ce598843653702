//! A file or directory of the disk in memory, with the changes that a power failure would lose.

use std::collections::BTreeMap;
use std::io;

use super::Inode;

pub(super) type Entries = BTreeMap<String, Inode>;

/// What a reader sees, what is durable, and the changes that lie between the two.
#[derive(Clone, Debug)]
pub(super) struct Node<T, C> {
    pub(super) current: T,
    pub(super) durable: T,
    pub(super) unsynced: Vec<C>,
    pub(super) linked: bool,
}

pub(super) trait Change<T> {
    fn apply(&self, to: &mut T);

    /// Leaves what a later sync would still make durable.
    fn fail_to_sync(&mut self) {}
}

#[derive(Clone, Debug)]
pub(super) enum FileChange {
    Write(usize, Vec<u8>),
    Truncate(usize),
    /// What a failed sync leaves of a write: the file is at least this long.
    Extend(usize),
}

/// Both halves of a rename happen, or neither does.
#[derive(Clone, Debug)]
pub(super) struct DirChange {
    pub(super) remove: Option<String>,
    pub(super) add: Option<(String, Inode)>,
}

impl Change<Vec<u8>> for FileChange {
    fn apply(&self, file: &mut Vec<u8>) {
        match self {
            Self::Write(at, bytes) => {
                file.resize(file.len().max(at + bytes.len()), 0);
                file[*at..at + bytes.len()].copy_from_slice(bytes);
            }
            Self::Truncate(len) => file.resize(*len, 0),
            Self::Extend(len) => file.resize(file.len().max(*len), 0),
        }
    }

    fn fail_to_sync(&mut self) {
        if let Self::Write(at, bytes) = self {
            *self = Self::Extend(*at + bytes.len());
        }
    }
}

impl Change<Entries> for DirChange {
    fn apply(&self, entries: &mut Entries) {
        if let Some(name) = &self.remove {
            entries.remove(name);
        }
        entries.extend(self.add.clone());
    }
}

impl<T: Clone, C: Change<T>> Node<T, C> {
    pub(super) fn new(durable: T) -> Self {
        Self { current: durable.clone(), durable, unsynced: Vec::new(), linked: true }
    }

    pub(super) fn make_current_durable(&mut self) {
        self.durable = self.current.clone();
        self.unsynced.clear();
    }

    pub(super) fn change(&mut self, change: C) {
        change.apply(&mut self.current);
        self.unsynced.push(change);
    }

    pub(super) fn sync(&mut self, fails: bool) -> io::Result<()> {
        if fails {
            self.unsynced.iter_mut().for_each(C::fail_to_sync);
            return Err(io::Error::other("the disk failed to sync"));
        }
        self.unsynced.drain(..).for_each(|change| change.apply(&mut self.durable));
        Ok(())
    }
}
