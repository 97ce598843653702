//! The bytes of a journal frame: a header, a table of entries, and the entries' bytes.
//!
//! A file of version 2 may have been used before, so old frames and records lie beyond its last frame. Each frame
//! therefore has the file's [`Stamp`], fills whole blocks, and ends with a copy of its header.

use anabranch_record::{Offset, crc32c};
use bytes::BufMut;

use crate::codec::{Decoder, put_checksum};
use crate::layout::Serial;
use crate::log::parts::unsynced_batches::HeldBatch;

/// The newest version of the journal. It is written once the store's owner allows that.
pub const JOURNAL_VERSION: u32 = 2;
const MAGIC: &[u8; 4] = b"ANBJ";
/// The magic, version, own position, table length, data length, and the checksum of those.
pub(super) const HEADER_LEN: usize = 32;
/// The same, and then a stamp and another checksum.
pub(super) const STAMPED_HEADER_LEN: usize = HEADER_LEN + 20;
/// An entry's log's serial, its segment's base, its position, its length and its checksum.
const TABLE_ROW_LEN: usize = 32;
/// Direct I/O takes whole blocks. No frame shares a block with another, so writing one cannot tear the one before.
pub(super) const BLOCK_BYTES: usize = 4096;

/// What tells the frames of one use of a file from all other bytes in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp {
    /// The number in the file's name.
    pub(super) number: u64,
    /// Unknown to producers, so that no record can pass for a frame.
    pub(super) salt: u64,
}

/// The entries of one sync.
#[derive(Debug, Default)]
pub(crate) struct Frame {
    entries: Vec<NewEntry>,
    data_len: usize,
}

#[derive(Debug)]
struct NewEntry {
    serial: Serial,
    base: Offset,
    position: u64,
    batches: Vec<HeldBatch>,
}

impl Frame {
    /// Adds the batches that are at `position` of the segment whose base offset is `base`.
    pub(crate) fn push(&mut self, serial: Serial, base: Offset, position: u64, batches: Vec<HeldBatch>) {
        self.data_len += batches.iter().map(|(header, _)| header.size()).sum::<usize>();
        self.entries.push(NewEntry { serial, base, position, batches });
    }

    pub(crate) fn data_len(&self) -> usize {
        self.data_len
    }

    pub(super) fn serials(&self) -> impl Iterator<Item = Serial> {
        self.entries.iter().map(|entry| entry.serial)
    }

    /// The header of this frame at `position`. Without a stamp it is of version 1.
    pub(super) fn header(&self, position: u64, stamp: Option<Stamp>) -> Header {
        Header {
            version: if stamp.is_some() { JOURNAL_VERSION } else { 1 },
            position,
            table_len: (self.entries.len() * TABLE_ROW_LEN) as u32 + 4,
            data_len: self.data_len as u64,
            stamp,
        }
    }

    pub(super) fn encode(&self, header: &Header, out: &mut Vec<u8>) {
        let start = out.len();
        header.encode(out);
        let table_start = out.len();
        out.put_bytes(0, header.table_len as usize);
        let mut table = Vec::with_capacity(header.table_len as usize);
        for entry in &self.entries {
            let from = out.len();
            for (header, body) in &entry.batches {
                out.put_slice(&header.encode());
                out.put_slice(body);
            }
            table.put_u64(entry.serial);
            table.put_i64(entry.base.0);
            table.put_u64(entry.position);
            table.put_u32((out.len() - from) as u32);
            table.put_u32(crc32c(&out[from..]));
        }
        put_checksum(&mut table, 0);
        out[table_start..][..table.len()].copy_from_slice(&table);
        if header.stamp.is_some() {
            out.resize(start + header.frame_len() as usize - STAMPED_HEADER_LEN, 0);
            header.encode(out);
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    pub(super) version: u32,
    pub(super) position: u64,
    pub(super) table_len: u32,
    data_len: u64,
    pub(super) stamp: Option<Stamp>,
}

impl Header {
    /// Reads the header that `bytes` begin with. Of a version that is too new, only that is meaningful.
    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        let mut from = Decoder::checked(bytes.get(..HEADER_LEN).filter(|bytes| bytes.starts_with(MAGIC))?)?;
        from.take(MAGIC.len())?;
        let version = from.u32()?;
        let position = from.u64()?;
        let mut header =
            Self { version, position, table_len: from.u32()?, data_len: from.u64()?, stamp: None };
        if version == JOURNAL_VERSION {
            let mut from = Decoder::checked(bytes.get(HEADER_LEN..STAMPED_HEADER_LEN)?)?;
            header.stamp = Some(Stamp { number: from.u64()?, salt: from.u64()? });
        }
        Some(header)
    }

    fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.put_slice(MAGIC);
        out.put_u32(self.version);
        out.put_u64(self.position);
        out.put_u32(self.table_len);
        out.put_u64(self.data_len);
        put_checksum(out, start);
        if let Some(Stamp { number, salt }) = self.stamp {
            out.put_u64(number);
            out.put_u64(salt);
            put_checksum(out, start + HEADER_LEN);
        }
    }

    pub(super) fn len(&self) -> usize {
        if self.stamp.is_some() { STAMPED_HEADER_LEN } else { HEADER_LEN }
    }

    /// The length of the table and the entries' bytes.
    pub(super) fn body_len(&self) -> u64 {
        self.data_len.saturating_add(self.table_len.into())
    }

    pub(super) fn frame_len(&self) -> u64 {
        if self.stamp.is_none() {
            return self.body_len().saturating_add(HEADER_LEN as u64);
        }
        let unpadded = self.body_len().saturating_add(2 * STAMPED_HEADER_LEN as u64);
        unpadded.checked_next_multiple_of(BLOCK_BYTES as u64).unwrap_or(u64::MAX)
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

pub(super) fn parse_entries(body: &[u8], table_len: usize) -> Option<Vec<Entry<'_>>> {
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
