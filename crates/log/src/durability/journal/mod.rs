//! The journal that all logs share: copies of small writes, so that one sync makes them all durable.
//!
//! A file is a run of frames, each synced before the next is written, so only the last can be torn. An
//! entry says which bytes belong at which position of which segment, so replaying it twice does no harm.
//!
//! From version 2 on, a frame is one direct write over blocks that have been written before, so that its sync changes
//! nothing in the file system. A file whose logs have been flushed is used again, and a new one grows in steps.

mod frame;
mod reader;
mod release;

use std::collections::BTreeSet;
use std::io::IoSlice;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use self::frame::JOURNAL_VERSION;
use self::frame::{BLOCK_BYTES, Stamp};
pub(crate) use self::frame::{Entry, Frame};
pub(crate) use self::reader::read;
pub(crate) use self::release::{Occasion, release, seal, trim};
use crate::error::{Context, Result};
use crate::layout::{SPARE_JOURNAL, Serial, journal_name};
use crate::store::env::StoreEnv;
use crate::{DiskFile, StoreError};

/// Only recovery reads the journal, so it gives its pages back each time that it has grown by this much.
const EVICTION_BYTES: u64 = 1 << 20;
/// A file doubles, but grows by no more than this at once, since a sync waits for that.
const MAX_GROWTH_BYTES: u64 = 128 << 10;
/// For a larger frame, writing its blocks twice costs more than extending the file.
const MAX_FRAME_BYTES_FOR_GROWTH: u64 = 32 << 10;

pub(crate) enum JournalError {
    /// The journal or the disk is full, or the write failed. Syncing the logs in place is safe.
    NotWritten,
    SyncFailed(StoreError),
}

/// One file of the journal.
#[derive(Clone, Debug)]
pub(crate) struct JournalFile {
    pub(crate) path: PathBuf,
    /// Where its frames end.
    size: u64,
    /// Recovery left its last frame out.
    pub(crate) torn: bool,
    /// The logs that have entries in it.
    pub(crate) serials: BTreeSet<Serial>,
    /// Present if this process has written it, in version 2.
    stamp: Option<Stamp>,
}

#[derive(Debug)]
struct OpenFile {
    handle: Arc<dyn DiskFile>,
    len: u64,
}

impl OpenFile {
    /// How many zeros to write after a frame that ends at `end`, for the next frames to overwrite.
    fn growth_after(&self, end: u64, frame_len: u64) -> u64 {
        if end > self.len && frame_len <= MAX_FRAME_BYTES_FOR_GROWTH { end.min(MAX_GROWTH_BYTES) } else { 0 }
    }
}

/// A file whose number has been taken.
struct NextFile {
    number: u64,
    salt: Option<u64>,
    reuses_spare: bool,
}

impl NextFile {
    /// Returns the file if it may exist, and a handle if it can take frames.
    fn create(self, env: &StoreEnv) -> (Option<JournalFile>, Option<OpenFile>) {
        let Self { number, salt, reuses_spare } = self;
        let path = env.dir.join(journal_name(number));
        let open = || -> std::io::Result<_> {
            if reuses_spare {
                env.disk.rename(&env.dir.join(SPARE_JOURNAL), &path)?;
            }
            let handle =
                if salt.is_some() { env.disk.create_direct(&path)? } else { env.disk.create(&path)? };
            Ok(OpenFile { len: handle.size()?, handle })
        };
        let opened = open().ok();
        if opened.is_none() && env.remove_file(&path).is_ok() {
            return (None, None);
        }
        // The name must be durable first, or a crash would leave the frames in a file that recovery removes.
        let opened = opened.filter(|_| env.sync().is_ok());
        let stamp = salt.map(|salt| Stamp { number, salt });
        (Some(JournalFile { path, size: 0, torn: false, serials: BTreeSet::new(), stamp }), opened)
    }
}

#[derive(Debug)]
pub(crate) struct Journal {
    env: Arc<StoreEnv>,
    /// Present once version 2 may be written.
    salt: Option<u64>,
    next_number: u64,
    /// Oldest first.
    files: Vec<JournalFile>,
    /// The last of `files`, while it takes frames. After any failure it takes no more.
    open: Option<OpenFile>,
    /// Whether there is a file to use again.
    has_spare: bool,
    /// Recovery found files. They may be the only record of a leader epoch, until a checkpoint has that.
    awaits_checkpoint: bool,
    /// The size of the files that have not been released.
    size: u64,
    buffer: Vec<u8>,
}

impl Journal {
    pub(crate) fn new(env: Arc<StoreEnv>, next_number: u64, files: Vec<JournalFile>) -> Self {
        let size = files.iter().map(|file| file.size).sum();
        let awaits_checkpoint = !files.is_empty();
        Self {
            env,
            salt: None,
            next_number,
            files,
            open: None,
            has_spare: false,
            awaits_checkpoint,
            size,
            buffer: Vec::new(),
        }
    }

    pub(crate) fn use_version_2(&mut self, salt: u64) {
        if self.salt.is_none() {
            self.salt = Some(salt);
            self.open = None;
        }
    }

    pub(crate) fn was_torn(&self) -> bool {
        self.files.iter().any(|file| file.torn)
    }

    pub(crate) fn size(&self) -> u64 {
        self.size
    }

    /// Writes and syncs a frame.
    pub(crate) fn commit(&mut self, frame: &Frame) -> Result<(), JournalError> {
        if frame.data_len() == 0 {
            return Ok(());
        }
        if self.size / 2 >= self.env.options.journal_bytes {
            return Err(JournalError::NotWritten);
        }
        let mut open = self.open.take().or_else(|| self.start_file()).ok_or(JournalError::NotWritten)?;
        let file = self.files.last_mut().expect("the open file is listed");
        assert!(!file.torn, "no frame follows a torn one");
        file.serials.extend(frame.serials());

        let header = frame.header(file.size, file.stamp);
        let len = header.frame_len();
        let end = file.size + len;
        let zeros = if file.stamp.is_some() { open.growth_after(end, len) } else { 0 };
        let write_len = (len + zeros) as usize;
        let start = align(&mut self.buffer, write_len);
        frame.encode(&header, &mut self.buffer);
        self.buffer.resize(start + write_len, 0);
        if open.handle.write_at(file.size, &mut [IoSlice::new(&self.buffer[start..])]).is_err() {
            // Otherwise every sync on a full disk would leave a file behind.
            if file.size == 0 && self.env.remove_file(&file.path).is_ok() {
                self.files.pop();
            }
            return Err(JournalError::NotWritten);
        }
        open.handle.sync().context("sync", &file.path).map_err(JournalError::SyncFailed)?;
        if end / EVICTION_BYTES > file.size / EVICTION_BYTES {
            open.handle.evict();
        }
        open.len = open.len.max(file.size + write_len as u64);
        file.size = end;
        self.size += len;
        self.open = Some(open);
        Ok(())
    }

    fn start_file(&mut self) -> Option<OpenFile> {
        let (file, open) = self.reserve_file().create(&self.env);
        self.files.extend(file);
        open
    }

    fn reserve_file(&mut self) -> NextFile {
        let number = self.next_number;
        self.next_number += 1;
        NextFile { number, salt: self.salt, reuses_spare: self.take_spare() }
    }

    /// Sends later frames to a new file, and returns the files so far.
    fn seal(&mut self) -> Vec<JournalFile> {
        self.open = None;
        self.files.clone()
    }

    /// Sends later frames to a new file, and returns the number that it will have at least.
    pub(crate) fn roll(&mut self) -> u64 {
        self.open = None;
        self.next_number
    }

    /// Notes that a sealed file has been dealt with. One that had to be kept no longer counts as
    /// part of the journal's size.
    fn release(&mut self, path: &Path, removed: bool) {
        if let Some(index) = self.files.iter().position(|file| file.path == path) {
            self.size -= std::mem::take(&mut self.files[index].size);
            if removed {
                self.files.remove(index);
            }
        }
    }

    /// Says whether there is a spare file, which is then the caller's to remove.
    fn take_spare(&mut self) -> bool {
        std::mem::take(&mut self.has_spare)
    }

    /// Whether the open file is large enough that its logs have a good deal to flush each.
    pub(crate) fn is_due_for_trim(&self) -> bool {
        let options = &self.env.options;
        self.files.last().filter(|_| self.open.is_some() && !self.awaits_checkpoint).is_some_and(|file| {
            let for_its_logs = file.serials.len() as u64 * options.write_behind_bytes;
            file.size >= for_its_logs.min(options.journal_bytes / 2).max(options.journal_file_bytes)
        })
    }
}

impl JournalFile {
    /// Whether it begins with a frame whose number no later file can have.
    fn is_reusable(&self) -> bool {
        self.stamp.is_some() && self.size > 0
    }
}

/// Empties `buffer` but for the padding after which it is aligned for direct I/O, and makes room for `len` bytes more.
/// Returns the padding's length.
fn align(buffer: &mut Vec<u8>, len: usize) -> usize {
    buffer.clear();
    buffer.reserve_exact(len.next_multiple_of(64 * BLOCK_BYTES) + BLOCK_BYTES);
    let padding = buffer.as_ptr().addr().wrapping_neg() % BLOCK_BYTES;
    buffer.resize(padding, 0);
    padding
}
