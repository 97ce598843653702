//! The journal that all logs share: copies of small writes, so that one sync makes them all durable.
//!
//! A file is a run of frames, each synced before the next is written, so only the last can be torn. An
//! entry says which bytes belong at which position of which segment, so replaying it twice does no harm.

use std::collections::BTreeSet;
use std::io::IoSlice;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anabranch_record::{Offset, crc32c};
use bytes::BufMut;

use crate::codec::{Decoder, put_checksum};
use crate::error::{Context, Result};
use crate::layout::{Serial, journal_name};
use crate::store::env::StoreEnv;
use crate::{DiskFile, FORMAT_VERSION, StoreError};

const MAGIC: &[u8; 4] = b"ANBJ";
/// The magic, version, own position, table length, data length, and the checksum of those.
const HEADER_LEN: usize = 32;
const SEARCH_CHUNK_BYTES: usize = 1 << 20;
/// Only recovery reads the journal, so it gives its pages back each time that it has grown by this much.
const EVICTION_BYTES: u64 = 1 << 20;

/// The entries of one sync.
#[derive(Debug, Default)]
pub(crate) struct Frame {
    /// For each entry: the log's serial, the segment's base, the position, the length and the checksum.
    table: Vec<u8>,
    data: Vec<Vec<u8>>,
    data_len: usize,
    serials: Vec<Serial>,
}

impl Frame {
    pub(crate) fn push(&mut self, serial: Serial, base: Offset, position: u64, bytes: Vec<u8>) {
        self.table.put_u64(serial);
        self.table.put_i64(base.0);
        self.table.put_u64(position);
        self.table.put_u32(bytes.len() as u32);
        self.table.put_u32(crc32c(&bytes));
        self.data_len += bytes.len();
        self.data.push(bytes);
        self.serials.push(serial);
    }

    pub(crate) fn data_len(&self) -> usize {
        self.data_len
    }

    /// The header and the table, for a frame that starts at `position`.
    fn head(&self, position: u64) -> Vec<u8> {
        let mut head = Vec::with_capacity(HEADER_LEN + self.table.len() + 4);
        head.put_slice(MAGIC);
        head.put_u32(FORMAT_VERSION);
        head.put_u64(position);
        head.put_u32(self.table.len() as u32 + 4);
        head.put_u64(self.data_len as u64);
        put_checksum(&mut head, 0);
        head.put_slice(&self.table);
        put_checksum(&mut head, HEADER_LEN);
        head
    }
}

pub(crate) enum JournalError {
    /// The journal or the disk is full. Syncing the logs in place is safe.
    NotWritten,
    SyncFailed(StoreError),
}

/// One file of the journal.
#[derive(Clone, Debug)]
pub(crate) struct JournalFile {
    pub(crate) path: PathBuf,
    size: u64,
    /// Recovery left its last frame out.
    pub(crate) torn: bool,
    /// The logs that have entries in it.
    pub(crate) serials: BTreeSet<Serial>,
}

#[derive(Debug)]
pub(crate) struct Journal {
    env: Arc<StoreEnv>,
    next_number: u64,
    /// Oldest first.
    files: Vec<JournalFile>,
    /// The last of `files`, while it takes frames. After any failure it takes no more.
    open: Option<Arc<dyn DiskFile>>,
    /// The size of the files that no checkpoint has dealt with.
    size: u64,
}

impl Journal {
    pub(crate) fn new(env: Arc<StoreEnv>, next_number: u64, files: Vec<JournalFile>) -> Self {
        let size = files.iter().map(|file| file.size).sum();
        Self { env, next_number, files, open: None, size }
    }

    pub(crate) fn was_torn(&self) -> bool {
        self.files.iter().any(|file| file.torn)
    }

    pub(crate) fn size(&self) -> u64 {
        self.size
    }

    /// Writes and syncs a frame.
    pub(crate) fn commit(&mut self, frame: &Frame) -> Result<(), JournalError> {
        if frame.data.is_empty() {
            return Ok(());
        }
        if self.size / 2 >= self.env.options.journal_bytes {
            return Err(JournalError::NotWritten);
        }
        let handle = self.open.take().or_else(|| self.start_file().ok()).ok_or(JournalError::NotWritten)?;
        let file = self.files.last_mut().expect("the open file is listed");
        assert!(!file.torn, "no frame follows a torn one");
        file.serials.extend(&frame.serials);

        let head = frame.head(file.size);
        let mut parts: Vec<_> =
            [&head].into_iter().chain(&frame.data).map(|part| IoSlice::new(part)).collect();
        if handle.write_at(file.size, &mut parts).is_err() {
            // Otherwise every sync on a full disk would leave a file behind.
            if file.size == 0 && self.env.remove_file(&file.path).is_ok() {
                self.files.pop();
            }
            return Err(JournalError::NotWritten);
        }
        handle.sync().context("sync", &file.path).map_err(JournalError::SyncFailed)?;
        let len = (head.len() + frame.data_len) as u64;
        if (file.size + len) / EVICTION_BYTES > file.size / EVICTION_BYTES {
            handle.evict();
        }
        file.size += len;
        self.size += len;
        self.open = Some(handle);
        Ok(())
    }

    fn start_file(&mut self) -> Result<Arc<dyn DiskFile>> {
        let path = self.env.dir.join(journal_name(self.next_number));
        self.next_number += 1;
        let handle = self.env.disk.create(&path).context("create", &path)?;
        self.files.push(JournalFile { path, size: 0, torn: false, serials: BTreeSet::new() });
        self.env.sync()?;
        Ok(handle)
    }

    /// Sends later frames to a new file, and returns the files so far.
    pub(crate) fn seal(&mut self) -> Vec<JournalFile> {
        self.open = None;
        self.files.clone()
    }

    /// Sends later frames to a new file, and returns the number that it will have at least.
    pub(crate) fn roll(&mut self) -> u64 {
        self.open = None;
        self.next_number
    }

    /// Notes that a checkpoint has dealt with a sealed file. One that it had to keep no longer counts as
    /// part of the journal's size.
    pub(crate) fn release(&mut self, path: &Path, removed: bool) {
        if let Some(index) = self.files.iter().position(|file| file.path == path) {
            self.size -= std::mem::take(&mut self.files[index].size);
            if removed {
                self.files.remove(index);
            }
        }
    }
}

/// Bytes that were made durable for a segment.
pub(crate) struct Entry<'a> {
    pub(crate) serial: Serial,
    pub(crate) base: Offset,
    pub(crate) position: u64,
    pub(crate) bytes: &'a [u8],
    /// Whether `bytes` match their checksum. If not, recovery succeeds only if the segment itself holds them.
    pub(crate) intact: bool,
}

/// Calls `replay` with every entry of a journal file, but none of a last frame that is torn.
pub(crate) fn read(env: &StoreEnv, path: PathBuf, mut replay: impl FnMut(Entry<'_>)) -> Result<JournalFile> {
    let file = env.disk.open(&path).context("open", &path)?;
    let size = file.size().context("read", &path)?;
    let read = |position, len| file.read_at(position, len).context("read", &path);
    let mut serials = BTreeSet::new();
    let mut position = 0;
    while position < size {
        let Some(header) = Header::parse(&read(position, HEADER_LEN)?, position) else { break };
        if header.version > FORMAT_VERSION {
            return Err(StoreError::NewerFormat { path, found: header.version, supported: FORMAT_VERSION });
        }
        let body_at = position + HEADER_LEN as u64;
        let end = (body_at + u64::from(header.table_len)).saturating_add(header.data_len);
        if end > size {
            break;
        }
        let body = read(body_at, (end - body_at) as usize)?;
        let Some(entries) = parse_entries(&body, header.table_len as usize) else { break };
        if end == size && entries.iter().any(|entry| !entry.intact) {
            break;
        }
        serials.extend(entries.iter().map(|entry| entry.serial));
        entries.into_iter().for_each(&mut replay);
        position = end;
    }

    // A frame after the one that cannot be read shows that this one was synced.
    for from in (position + 1..size).step_by(SEARCH_CHUNK_BYTES) {
        let chunk = read(from, SEARCH_CHUNK_BYTES + HEADER_LEN)?;
        if chunk.windows(HEADER_LEN).zip(from..).any(|(bytes, at)| Header::parse(bytes, at).is_some()) {
            let detail = format!(
                "the frame at byte {position} cannot be read, so any log may lack acknowledged records. \
                 Restore this broker from its peers, or remove the file to go on with what the segments hold"
            );
            return Err(StoreError::damaged(&path, detail));
        }
    }
    Ok(JournalFile { path, size, torn: position < size, serials })
}

struct Header {
    version: u32,
    table_len: u32,
    data_len: u64,
}

impl Header {
    fn parse(bytes: &[u8], position: u64) -> Option<Self> {
        let mut from = Decoder::checked(bytes.starts_with(MAGIC).then_some(bytes)?)?;
        from.take(MAGIC.len())?;
        let version = from.u32()?;
        let own_position = from.u64()?;
        (own_position == position).then_some(Self { version, table_len: from.u32()?, data_len: from.u64()? })
    }
}

fn parse_entries(body: &[u8], table_len: usize) -> Option<Vec<Entry<'_>>> {
    let (table, data) = body.split_at_checked(table_len)?;
    let mut table = Decoder::checked(table)?;
    let mut data = Decoder(data);
    let mut entries = Vec::new();
    while !table.0.is_empty() {
        let serial = table.u64()?;
        let base = table.offset()?;
        let position = table.u64()?;
        let bytes = data.take(table.u32()? as usize)?;
        entries.push(Entry { serial, base, position, bytes, intact: table.u32()? == crc32c(bytes) });
    }
    Some(entries)
}
