//! Records how far each log has been synced, so that recovery can tell damage from a write that never finished.
//!
//! A mark is written after the sync that it describes and before anything is acknowledged, and is never synced itself.
//! So it survives `kill -9`, and after a power failure it may lag, but it never claims more than is durable.
//!
//! Only a truncation makes a mark false, and every truncation writes a checkpoint. So each mark names the checkpoints
//! under which it holds, and counts under no other. That also covers a release that does not know this file.

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::ops::Range;

use anabranch_record::Offset;
use bytes::BufMut;
use parking_lot::Mutex;

use crate::StoreError;
use crate::codec::{Decoder, put_checksum};
use crate::disk::pool::PooledFile;
use crate::error::{Context, Result};
use crate::layout::Serial;

const VERSION: u32 = 1;
/// The version, the log's serial, its synced offset, two checkpoint ids, and the checksum of those.
const SLOT_LEN: usize = 32;
/// Changed slots that are at most this far apart go out in one write.
const MAX_SLOTS_SKIPPED: usize = 16;

/// The checksum of a checkpoint's header, which covers its sequence number and its contents.
pub(crate) type CheckpointId = u32;

#[derive(Debug)]
pub(crate) struct SyncMarks {
    file: PooledFile,
    /// Held across a write, so that an older mark cannot overwrite a newer one.
    table: Mutex<Table>,
}

#[derive(Debug, Default)]
struct Table {
    /// As they are laid out in the file.
    slots: Vec<Option<(Serial, Offset)>>,
    slot_of: BTreeMap<Serial, usize>,
    free_slots: Vec<usize>,
    /// The last checkpoint that was written, and the last that was begun. A restart finds one of the two.
    checkpoints: [CheckpointId; 2],
}

impl SyncMarks {
    pub(crate) fn new(file: PooledFile) -> Self {
        Self { file, table: Mutex::default() }
    }

    /// Reads the marks that hold under `checkpoint`, for the logs that exist. A damaged mark promises nothing.
    pub(crate) fn load(&self, checkpoint: CheckpointId, exists: impl Fn(Serial) -> bool) -> Result<()> {
        let mut table = Table { checkpoints: [checkpoint; 2], ..Table::default() };
        let contents = self.read()?;
        for bytes in contents.chunks_exact(SLOT_LEN) {
            let Some(mut fields) = Decoder::checked(bytes) else { continue };
            if let Some(found) = fields.u32().filter(|version| *version > VERSION) {
                let path = self.file.path().to_owned();
                return Err(StoreError::NewerFormat { path, found, supported: VERSION });
            }
            if let Some((serial, offset)) = decode(fields, checkpoint).filter(|(serial, _)| exists(*serial)) {
                table.raise(serial, offset);
            }
        }
        // The marks that were left out are overwritten too.
        while table.slots.len() < contents.len() / SLOT_LEN {
            table.free_slots.push(table.slots.len());
            table.slots.push(None);
        }
        table.free_slots.reverse();
        self.write(&table, 0..table.slots.len());
        self.file.close();
        *self.table.lock() = table;
        Ok(())
    }

    fn read(&self) -> Result<Vec<u8>> {
        match self.file.opened() {
            Err(error) if error.is_not_found() => Ok(Vec::new()),
            file => self.file.read(0, file?.size().context("read", self.file.path())? as usize),
        }
    }

    /// The offset before which the log is known to have been synced.
    pub(crate) fn get(&self, serial: Serial) -> Offset {
        let table = self.table.lock();
        let mark = table.slot_of.get(&serial).and_then(|slot| table.slots[*slot]);
        mark.map_or(Offset::ZERO, |(_, offset)| offset)
    }

    /// Notes that recovery will find each of these logs whole up to its offset.
    pub(crate) fn record(&self, marks: impl IntoIterator<Item = (Serial, Offset)>) {
        let mut table = self.table.lock();
        let mut changed: Vec<_> =
            marks.into_iter().map(|(serial, offset)| table.raise(serial, offset)).collect();
        changed.sort_unstable();
        for run in changed.chunk_by(|slot, next| next - slot <= MAX_SLOTS_SKIPPED) {
            self.write(&table, run[0]..run[run.len() - 1] + 1);
        }
    }

    /// Drops the mark of a log that is truncated or deleted. The file may still hold it, but it does not count under
    /// the next checkpoint.
    pub(crate) fn forget(&self, serial: Serial) {
        let mut table = self.table.lock();
        if let Some(slot) = table.slot_of.remove(&serial) {
            table.slots[slot] = None;
            table.free_slots.push(slot);
        }
    }

    /// Makes every mark hold under a checkpoint that is about to be written, as well as under the last one.
    pub(crate) fn begin_checkpoint(&self, id: CheckpointId) {
        let mut table = self.table.lock();
        table.checkpoints[1] = id;
        self.write(&table, 0..table.slots.len());
    }

    pub(crate) fn finish_checkpoint(&self, id: CheckpointId) {
        self.table.lock().checkpoints = [id; 2];
    }

    /// A failure leaves older marks, which are still true or no longer count.
    fn write(&self, table: &Table, slots: Range<usize>) {
        if slots.is_empty() {
            return;
        }
        let position = (slots.start * SLOT_LEN) as u64;
        let bytes = table.encode(slots);
        let _ = self.file.create().and_then(|()| self.file.write(position, &mut [IoSlice::new(&bytes)]));
    }
}

impl Table {
    /// Returns the log's slot.
    fn raise(&mut self, serial: Serial, offset: Offset) -> usize {
        let slot = *self.slot_of.entry(serial).or_insert_with(|| {
            self.free_slots.pop().unwrap_or_else(|| {
                self.slots.push(None);
                self.slots.len() - 1
            })
        });
        let (owner, mark) = self.slots[slot].get_or_insert((serial, offset));
        assert_eq!(*owner, serial, "a slot belongs to one log");
        *mark = offset.max(*mark);
        slot
    }

    fn encode(&self, slots: Range<usize>) -> Vec<u8> {
        let mut out = Vec::with_capacity(slots.len() * SLOT_LEN);
        for slot in &self.slots[slots] {
            let Some((serial, offset)) = slot else {
                out.put_bytes(0, SLOT_LEN);
                continue;
            };
            let start = out.len();
            out.put_u32(VERSION);
            out.put_u64(*serial);
            out.put_i64(offset.0);
            out.put_u32(self.checkpoints[0]);
            out.put_u32(self.checkpoints[1]);
            put_checksum(&mut out, start);
        }
        out
    }
}

/// The mark in a slot's fields after the version, if it holds under `checkpoint`.
fn decode(mut fields: Decoder<'_>, checkpoint: CheckpointId) -> Option<(Serial, Offset)> {
    let mark = (fields.u64()?, fields.offset()?);
    [fields.u32()?, fields.u32()?].contains(&checkpoint).then_some(mark)
}
