//! A segment's sparse index: marks that serve lookups by offset, by position and by time alike.

use anabranch_record::{BatchHeader, Offset};
use bytes::BufMut;

use crate::codec::{Decoder, put_checksum};
use crate::disk::pool::PooledFile;
use crate::error::Result;

/// A batch gets a mark if it starts at least this far after the last mark. This is part of the format:
/// an index that is rebuilt must come out the same.
pub(crate) const MARK_INTERVAL: u64 = 4096;
/// A mark and its checksum.
pub(crate) const ENTRY_LEN: usize = 32;
/// A search of the file reads this many entries at once when it has narrowed to them.
const ENTRIES_PER_READ: u64 = 64;

/// A boundary between batches, and a summary of the segment before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mark {
    /// The offset after the last batch before the mark.
    pub(crate) offset: Offset,
    pub(crate) position: u64,
    /// The highest timestamp before the mark.
    pub(crate) max_timestamp: i64,
    /// Covers what the batches' own checksums leave out: base offsets and leader epochs.
    digest: u32,
}

impl Mark {
    pub(crate) fn start(base: Offset) -> Self {
        Self { offset: base, position: 0, max_timestamp: i64::MIN, digest: 0 }
    }

    /// Moves past one batch.
    #[inline]
    pub(crate) fn advance(&mut self, batch: &BatchHeader) {
        let base = batch.base_offset.0;
        // Each step is a bijection, so a change to any one word always changes the digest.
        for word in [(base >> 32) as u32, base as u32, batch.leader_epoch.0 as u32, batch.crc] {
            self.digest = (self.digest ^ word).wrapping_mul(0x9e37_79b1).rotate_left(15);
        }
        self.offset = batch.next_offset();
        self.position += batch.size() as u64;
        self.max_timestamp = self.max_timestamp.max(batch.max_timestamp);
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put_i64(self.offset.0);
        out.put_u64(self.position);
        out.put_i64(self.max_timestamp);
        out.put_u32(self.digest);
    }

    pub(crate) fn decode(from: &mut Decoder<'_>) -> Option<Self> {
        Some(Self {
            offset: from.offset()?,
            position: from.u64()?,
            max_timestamp: from.i64()?,
            digest: from.u32()?,
        })
    }
}

/// The part of an index that is in memory: at least the last mark, and all that are not in the file.
#[derive(Clone, Debug, Default)]
pub(crate) struct Index {
    /// How many marks come before `recent`.
    pub(crate) older: u64,
    pub(crate) recent: Vec<Mark>,
    /// How many marks the file holds; never fewer than `older`.
    pub(crate) written: u64,
}

impl Index {
    /// An index of `len` marks that are all in the file.
    pub(crate) fn on_file(len: u64, last: Option<Mark>) -> Self {
        Self { older: len.saturating_sub(1), recent: Vec::from_iter(last), written: len }
    }

    pub(crate) fn len(&self) -> u64 {
        self.older + self.recent.len() as u64
    }

    /// Notes that a batch starts at `mark`.
    #[inline]
    pub(crate) fn offer(&mut self, mark: Mark) {
        if mark.position - self.recent.last().map_or(0, |last| last.position) >= MARK_INTERVAL {
            self.recent.push(mark);
        }
    }

    /// The file's missing entries among the first `len`.
    pub(crate) fn encode_unwritten(&self, len: u64) -> Vec<u8> {
        let mut out = Vec::new();
        for number in self.written..len {
            let start = out.len();
            self.recent[(number - self.older) as usize].encode(&mut out);
            put_checksum(&mut out, start);
        }
        out
    }

    /// Notes that the file holds `len` marks, and frees all of those but the last `keep`.
    pub(crate) fn set_written(&mut self, len: u64, keep: u64) {
        self.written = self.written.max(len);
        let older = len.saturating_sub(keep).max(self.older);
        self.recent.drain(..(older - self.older) as usize);
        self.recent.shrink_to_fit();
        self.older = older;
    }
}

/// Narrows `bounds` to the two neighbouring marks where `before` turns false.
pub(crate) fn search_memory(
    marks: &[Mark],
    bounds: (Mark, Mark),
    before: impl Fn(&Mark) -> bool,
) -> (Mark, Mark) {
    let (passed, rest) = marks.split_at(marks.partition_point(before));
    (*passed.last().unwrap_or(&bounds.0), *rest.first().unwrap_or(&bounds.1))
}

/// As [`search_memory`], among the first `len` marks of an index file. Also counts those that are `before`.
pub(crate) fn search_file(
    file: &PooledFile,
    len: u64,
    mut bounds: (Mark, Mark),
    before: impl Fn(&Mark) -> bool,
) -> Result<((Mark, Mark), u64)> {
    let mut low = 0;
    let mut high = len;
    while low < high {
        let (first, count) =
            if high - low > ENTRIES_PER_READ { (low.midpoint(high), 1) } else { (low, high - low) };
        let bytes = file.read(first * ENTRY_LEN as u64, count as usize * ENTRY_LEN)?;
        let mut from = 0;
        let mut to = count;
        while from < to {
            let middle = from.midpoint(to);
            let mark = Decoder::checked(&bytes[middle as usize * ENTRY_LEN..][..ENTRY_LEN])
                .and_then(|mut entry| Mark::decode(&mut entry))
                .filter(|mark| bounds.0.position < mark.position && mark.position < bounds.1.position)
                .ok_or_else(|| file.damaged(format!("entry {} is wrong", first + middle)))?;
            if before(&mark) {
                bounds.0 = mark;
                from = middle + 1;
                low = first + middle + 1;
            } else {
                bounds.1 = mark;
                to = middle;
                high = first + middle;
            }
        }
    }
    Ok((bounds, low))
}
