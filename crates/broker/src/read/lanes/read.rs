//! Copies one lane's records into batches of their own.

use std::ops::Range;

use anabranch_api::Result;
use anabranch_record::{BatchBuilder, BatchHeader, Compression, HEADER_LEN, Offset, RecordRef};
use bytes::Bytes;

use super::run::RUN_BYTES;
use super::scan::Stride;
use super::{Lane, ScanStop};
use crate::read::Effort;

/// How much of the log one read covers. Lanes that take turns then stay close enough to share the cache.
const SPAN_BYTES: usize = 4 * RUN_BYTES;
/// A record above this size always keeps its codec, since it may fit a client's limits only that way.
const LARGE_RECORD_BYTES: usize = 1 << 20;
/// A batch below this size would gain little from a codec, and might grow.
const MIN_COMPRESSED_BYTES: usize = 512;
/// The most that one read compresses on an async thread.
const QUICK_COMPRESSED_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub(crate) struct LaneRead {
    /// Each has a record of the lane, and no producer.
    pub(crate) batches: Bytes,
    pub(crate) next_offset: Offset,
    pub(crate) stop: ScanStop,
}

#[derive(Debug, Default)]
struct Output {
    finished: Vec<Bytes>,
    /// With the codec that it is to have.
    open: Option<(BatchBuilder, Compression)>,
    /// Before compression.
    finished_bytes: usize,
}

impl Lane {
    /// Reads at most `max_bytes`, except that `min_one_batch` lets the first record be any size.
    pub(crate) fn read(
        &self,
        offsets: Range<Offset>,
        max_bytes: usize,
        min_one_batch: bool,
        effort: &mut Effort,
    ) -> Result<LaneRead> {
        let mut output = Output::default();
        let Range { start: from, end: until } = offsets;
        let lanes = self.view.lanes.count();
        let stride = Stride { first_bytes: RUN_BYTES, span_bytes: SPAN_BYTES };
        let may_block = effort.may_block();
        let mut takes_long = false;
        if !offsets.is_empty() {
            self.count_if_expired(offsets.start);
        }
        let (next_offset, stop) = self.scan(offsets, stride, effort, |source, record| {
            let size = record.max_encoded_len();
            let used = output.len();
            if used + HEADER_LEN + size > max_bytes && !(min_one_batch && used == 0) {
                return false;
            }
            let keeps_codec = self.keeps_codec || size > LARGE_RECORD_BYTES;
            let codec = source.compression().ok().filter(|_| keeps_codec).unwrap_or(Compression::None);
            let quick_bytes = if codec == Compression::None { usize::MAX } else { QUICK_COMPRESSED_BYTES };
            if (size > LARGE_RECORD_BYTES || used + size > quick_bytes) && !may_block {
                takes_long = true;
                return false;
            }
            let expected_bytes = || {
                let lane_bytes =
                    ((until - record.offset) as usize).saturating_mul(size).min(SPAN_BYTES) / lanes;
                HEADER_LEN + size + (lane_bytes + lane_bytes / 8).min(max_bytes.saturating_sub(used))
            };
            output.push(source, record, codec, expected_bytes);
            true
        })?;
        let has_more = stop != ScanStop::End;
        self.view.pack.note(self.slice, has_more.then_some(next_offset), self.view.cache.ticks());
        if stop == ScanStop::Deleted && output.len() == 0 {
            return Err(self.out_of_range(next_offset));
        }
        // A few short batches would compress badly, and cost the reader a round trip each.
        if takes_long && output.is_compressed() {
            return Ok(LaneRead { batches: Bytes::new(), next_offset: from, stop: ScanStop::NeedsDisk });
        }
        Ok(LaneRead {
            batches: output.finish(),
            next_offset,
            stop: if takes_long { ScanStop::NeedsDisk } else { stop },
        })
    }
}

impl Output {
    fn len(&self) -> usize {
        self.finished_bytes + self.open.as_ref().map_or(0, |(open, _)| open.len())
    }

    fn is_compressed(&self) -> bool {
        self.open.as_ref().is_some_and(|(_, codec)| *codec != Compression::None)
    }

    #[inline]
    fn push(
        &mut self,
        source: &BatchHeader,
        record: &RecordRef<'_>,
        codec: Compression,
        expected_bytes: impl Fn() -> usize,
    ) {
        let is_large = record.max_encoded_len() > LARGE_RECORD_BYTES;
        let fits = |(open, open_codec): &(BatchBuilder, Compression)| {
            *open_codec == codec && open.can_take(source, record)
        };
        if is_large || !self.open.as_ref().is_some_and(fits) {
            self.close();
        }
        // Where one batch would not do, the others are likely to be small too.
        let bytes = || if self.finished.is_empty() { expected_bytes() } else { 0 };
        let (open, _) =
            self.open.get_or_insert_with(|| (BatchBuilder::excerpt(source, record.offset, bytes()), codec));
        open.push_record(record);
        if is_large {
            self.close();
        }
    }

    fn close(&mut self) {
        if let Some((open, codec)) = self.open.take() {
            self.finished_bytes += open.len();
            let codec = if open.len() < MIN_COMPRESSED_BYTES { Compression::None } else { codec };
            self.finished.push(open.finish(codec, None));
        }
    }

    fn finish(mut self) -> Bytes {
        self.close();
        if self.finished.len() == 1 { self.finished.remove(0) } else { self.finished.concat().into() }
    }
}
