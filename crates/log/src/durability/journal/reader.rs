//! Reads a journal file in recovery, and tells a torn last frame from damage.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::JournalFile;
use super::frame::{
    BLOCK_BYTES, Entry, HEADER_LEN, Header, JOURNAL_VERSION, STAMPED_HEADER_LEN, Stamp, parse_entries,
};
use crate::error::{Context, Result};
use crate::store::env::StoreEnv;
use crate::{DiskFile, StoreError};

const SEARCH_CHUNK_BYTES: usize = 1 << 20;

/// What the first header says of a file's frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Frames {
    Unstamped,
    Stamped(Stamp),
    Unknown,
}

struct Reader<'a> {
    file: &'a dyn DiskFile,
    path: &'a Path,
    size: u64,
    number: u64,
    frames: Frames,
}

/// Calls `replay` with every entry of a journal file, but none of a last frame that is torn.
pub(crate) fn read(
    env: &StoreEnv,
    number: u64,
    path: PathBuf,
    mut replay: impl FnMut(Entry<'_>),
) -> Result<JournalFile> {
    let file = env.disk.open(&path).context("open", &path)?;
    let reader = Reader::new(&*file, &path, number)?;
    let mut serials = BTreeSet::new();
    let mut position = 0;
    let mut next = reader.header_at(0)?;
    while let Some(header) = next {
        let body_at = position + header.len() as u64;
        if body_at.saturating_add(header.body_len()) > reader.size {
            break;
        }
        let body = reader.read(body_at, header.body_len() as usize)?;
        let Some(entries) = parse_entries(&body, header.table_len as usize) else { break };
        let end = position + header.frame_len();
        let following = reader.header_at(end)?;
        let is_last = if header.stamp.is_some() { following.is_none() } else { end == reader.size };
        if is_last && entries.iter().any(|entry| !entry.intact) {
            break;
        }
        serials.extend(entries.iter().map(|entry| entry.serial));
        entries.into_iter().for_each(&mut replay);
        position = end;
        next = following;
    }

    // A frame after the one that cannot be read shows that this one was synced.
    let last_trace = reader.last_frame_from(position)?;
    if last_trace > Some(position) {
        let detail = format!(
            "the frame at byte {position} cannot be read, so any log may lack acknowledged records. \
             Restore this broker from its peers, or remove the file to go on with what the segments hold"
        );
        return Err(StoreError::damaged(&path, detail));
    }
    let torn = match reader.frames {
        Frames::Unstamped | Frames::Unknown => position < reader.size,
        Frames::Stamped(_) => last_trace.is_some(),
    };
    let size = position;
    Ok(JournalFile { path, size, torn, serials, stamp: None })
}

impl<'a> Reader<'a> {
    fn new(file: &'a dyn DiskFile, path: &'a Path, number: u64) -> Result<Self> {
        let size = file.size().context("read", path)?;
        let first = Header::parse(&file.read_at(0, STAMPED_HEADER_LEN).context("read", path)?);
        let frames = match first.filter(|first| first.position == 0) {
            Some(Header { version, .. }) if version > JOURNAL_VERSION => {
                let path = path.to_owned();
                return Err(StoreError::NewerFormat { path, found: version, supported: JOURNAL_VERSION });
            }
            // A file that got no frame begins with one of its last use, which was by the same process.
            Some(Header { stamp: Some(stamp), .. }) => Frames::Stamped(Stamp { number, ..stamp }),
            Some(_) => Frames::Unstamped,
            None => Frames::Unknown,
        };
        Ok(Self { file, path, size, number, frames })
    }

    fn read(&self, position: u64, len: usize) -> Result<Vec<u8>> {
        self.file.read_at(position, len).context("read", self.path)
    }

    /// The header that `bytes` begin with, unless it is from another use of the file.
    fn own_header(&self, bytes: &[u8]) -> Option<Header> {
        Header::parse(bytes).filter(|header| match (self.frames, header.stamp) {
            (Frames::Stamped(own), stamp) => stamp == Some(own),
            (Frames::Unknown, Some(stamp)) => stamp.number == self.number,
            (Frames::Unstamped | Frames::Unknown, None) => true,
            (Frames::Unstamped, Some(_)) => false,
        })
    }

    fn header_at(&self, position: u64) -> Result<Option<Header>> {
        let header = self.own_header(&self.read(position, STAMPED_HEADER_LEN)?);
        Ok(header.filter(|header| header.position == position))
    }

    /// The position of the last frame from `from` on whose header, or the copy of that, can be read.
    fn last_frame_from(&self, from: u64) -> Result<Option<u64>> {
        let step = if matches!(self.frames, Frames::Stamped(_)) { BLOCK_BYTES } else { 1 };
        let mut last = None;
        for start in (from..self.size).step_by(SEARCH_CHUNK_BYTES) {
            let chunk = self.read(start, SEARCH_CHUNK_BYTES + HEADER_LEN)?;
            for place in (0..chunk.len()).step_by(step) {
                last = last.max(self.frame_shown_by(&chunk[place..], start + place as u64));
            }
        }
        Ok(last)
    }

    /// The position of a frame that begins with `bytes`, or ends with their first block. They are at `position`.
    fn frame_shown_by(&self, bytes: &[u8], position: u64) -> Option<u64> {
        if self.own_header(bytes).is_some_and(|header| header.position == position) {
            return Some(position);
        }
        let block = bytes.get(..BLOCK_BYTES).filter(|_| position.is_multiple_of(BLOCK_BYTES as u64))?;
        let copy = self.own_header(&block[BLOCK_BYTES - STAMPED_HEADER_LEN..])?;
        copy.stamp.map(|_| copy.position)
    }
}
