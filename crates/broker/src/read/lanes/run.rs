//! A stretch of a partition, decoded, with its records sorted by lane.

use std::ops::Range;

use anabranch_log::Read;
use anabranch_record::{BatchError, BatchHeader, Compression, HEADER_LEN, Lanes, Offset, RecordRef, Records};
use bytes::Buf;

/// How much of the log one run covers, before and after decompression, unless its last batch goes past that.
pub(super) const RUN_BYTES: usize = 1 << 20;
/// A read's buffer may begin and end a block of the index away from the batches that were asked for.
const BUFFER_SLACK_BYTES: usize = 8 << 10;

#[derive(Debug)]
pub(super) struct Run {
    /// It has every record that these offsets hold.
    pub(super) offsets: Range<Offset>,
    /// The size of its batches, decompressed.
    pub(super) bytes: usize,
    pub(super) memory_bytes: usize,
    batches: Vec<Records>,
    /// By lane, then by offset.
    entries: Vec<Entry>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    offset: i64,
    position: u32,
    /// A run has too few bytes for more batches than this counts.
    batch: u16,
    slice: u8,
}

impl Run {
    /// Decodes the start of what was read from `from`. It fails if one batch expands past `max_expanded_bytes`.
    pub(super) fn decode(
        from: Offset,
        Read { bytes: mut rest, next_offset }: Read,
        lanes: Lanes,
        max_expanded_bytes: usize,
    ) -> Result<Self, BatchError> {
        let mut run = Self {
            offsets: from..next_offset,
            bytes: 0,
            memory_bytes: rest.len() + BUFFER_SLACK_BYTES,
            batches: Vec::new(),
            entries: Vec::new(),
        };
        while !rest.is_empty() {
            let records = Records::decode(rest.clone(), max_expanded_bytes)?;
            let header = *records.header();
            rest.advance(header.size());
            run.offsets.start = run.offsets.start.min(header.base_offset);
            run.bytes += HEADER_LEN + records.end_position();
            if header.compression()? != Compression::None {
                run.memory_bytes += records.end_position();
            }
            if !header.is_control() {
                run.index(records, lanes)?;
            }
            if run.bytes >= RUN_BYTES && !rest.is_empty() {
                run.offsets.end = header.next_offset();
                break;
            }
        }
        run.sort(lanes);
        run.memory_bytes += size_of_val(&run.entries[..]) + size_of_val(&run.batches[..]);
        Ok(run)
    }

    fn index(&mut self, records: Records, lanes: Lanes) -> Result<(), BatchError> {
        let batch = self.batches.len() as u16;
        let mut position = 0;
        while position < records.end_position() {
            let (record, next) = records.read_at(position)?;
            let slice = lanes.slice_of(record.key, record.offset);
            self.entries.push(Entry { offset: record.offset.0, position: position as u32, batch, slice });
            position = next;
        }
        self.batches.push(records);
        Ok(())
    }

    /// A counting sort, which keeps each lane's records in order.
    fn sort(&mut self, lanes: Lanes) {
        let mut places = [0_u32; Lanes::MAX];
        self.entries.iter().for_each(|entry| places[usize::from(entry.slice)] += 1);
        places[..lanes.count()].iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        let mut sorted = vec![Entry::default(); self.entries.len()];
        for entry in &self.entries {
            let place = &mut places[usize::from(entry.slice)];
            sorted[*place as usize] = *entry;
            *place += 1;
        }
        self.entries = sorted;
    }

    pub(super) fn last_offset(&self, slice: u8, offsets: Range<Offset>) -> Option<Offset> {
        let end = self.entries.partition_point(|entry| (entry.slice, entry.offset) < (slice, offsets.end.0));
        let last = self.entries[..end].last().filter(|entry| entry.slice == slice)?;
        Some(Offset(last.offset)).filter(|offset| offsets.contains(offset))
    }

    /// One lane's records among `offsets`, each with the header of its batch.
    pub(super) fn lane(
        &self,
        slice: u8,
        offsets: Range<Offset>,
    ) -> impl Iterator<Item = (&BatchHeader, RecordRef<'_>)> {
        let first =
            self.entries.partition_point(|entry| (entry.slice, entry.offset) < (slice, offsets.start.0));
        let is_wanted = move |entry: &&Entry| entry.slice == slice && entry.offset < offsets.end.0;
        self.entries[first..].iter().take_while(is_wanted).map(|entry| {
            let records = &self.batches[usize::from(entry.batch)];
            let (record, _) = records.read_at(entry.position as usize).expect("it was read to be indexed");
            (records.header(), record)
        })
    }
}
