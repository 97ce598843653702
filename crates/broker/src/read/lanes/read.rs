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
/// A record above this size keeps its codec, since it may fit a client's limits only that way.
const LARGE_RECORD_BYTES: usize = 1 << 20;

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
    open: Option<BatchBuilder>,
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
        let until = offsets.end;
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
            if size > LARGE_RECORD_BYTES && !may_block {
                takes_long = true;
                return false;
            }
            let expected_bytes = || {
                let lane_bytes =
                    ((until - record.offset) as usize).saturating_mul(size).min(SPAN_BYTES) / lanes;
                HEADER_LEN + size + (lane_bytes + lane_bytes / 8).min(max_bytes.saturating_sub(used))
            };
            output.push(source, record, expected_bytes);
            true
        })?;
        Ok(LaneRead {
            batches: output.finish(),
            next_offset,
            stop: if takes_long { ScanStop::NeedsDisk } else { stop },
        })
    }
}

impl Output {
    fn len(&self) -> usize {
        self.finished_bytes + self.open.as_ref().map_or(0, BatchBuilder::len)
    }

    #[inline]
    fn push(&mut self, source: &BatchHeader, record: &RecordRef<'_>, expected_bytes: impl Fn() -> usize) {
        let is_large = record.max_encoded_len() > LARGE_RECORD_BYTES;
        if is_large || self.open.as_ref().is_some_and(|open| !open.can_take(source, record)) {
            self.close(Compression::None);
        }
        // Where one batch would not do, the others are likely to be small too.
        let bytes = || if self.finished.is_empty() { expected_bytes() } else { 0 };
        self.open
            .get_or_insert_with(|| BatchBuilder::excerpt(source, record.offset, bytes()))
            .push_record(record);
        if is_large {
            self.close(source.compression().unwrap_or(Compression::None));
        }
    }

    fn close(&mut self, compression: Compression) {
        if let Some(batch) = self.open.take().map(|open| open.finish(compression, None)) {
            self.finished_bytes += batch.len();
            self.finished.push(batch);
        }
    }

    fn finish(mut self) -> Bytes {
        self.close(Compression::None);
        if self.finished.len() == 1 { self.finished.remove(0) } else { self.finished.concat().into() }
    }
}
