//! Finds and counts records for a group's lag, its commits, and its moves between lanes.

use std::ops::Range;

use anabranch_api::internal::{RecordCount, Switch};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_record::{Lanes, MAX_EXPANDED_BATCH_BYTES, Offset};

use super::run::{RUN_BYTES, Run};
use super::scan::Stride;
use super::{Lane, ScanStop};
use crate::errors;
use crate::partition::Partition;
use crate::read::stored::{self, StoredRead};
use crate::read::{Effort, Isolation};

/// The next record of a lane is mostly near, and a group may ask about thousands of places.
const FIRST_LOOK_BYTES: usize = 32 << 10;
const SAMPLE: Stride = Stride { first_bytes: 256 << 10, span_bytes: 512 << 10 };

impl Lane {
    /// The offset and timestamp of the lane's first record among `offsets` that is no older than `timestamp`. If the
    /// effort runs out, it gives the source's record at which the search stopped.
    pub(crate) fn find(
        &self,
        offsets: Range<Offset>,
        timestamp: i64,
        effort: &mut Effort,
    ) -> Result<Option<(Offset, i64)>> {
        if offsets.is_empty() {
            return Ok(None);
        }
        let stride = Stride { first_bytes: FIRST_LOOK_BYTES, span_bytes: effort.bytes_left() };
        let mut last = 0;
        let mut walked_bytes = 0;
        let (offset, stop) = self.scan(offsets, stride, effort, |_, record| {
            last = record.timestamp;
            walked_bytes += record.max_encoded_len();
            last < timestamp
        })?;
        effort.spend(walked_bytes);
        Ok(match stop {
            ScanStop::End => None,
            ScanStop::Declined => Some((offset, last)),
            ScanStop::Paused | ScanStop::NeedsDisk => {
                Some((offset, stored::timestamp_at(&self.view.partition, offset)?.unwrap_or(-1)))
            }
        })
    }

    /// How many records the lane has among `offsets`. A long stretch is taken to be as dense as its start.
    pub(crate) fn count(&self, offsets: Range<Offset>, effort: &mut Effort) -> Result<RecordCount> {
        let mut records = 0;
        let (reached, stop) = self.scan(offsets.clone(), SAMPLE, effort, |_, _| {
            records += 1;
            true
        })?;
        let density = match reached - offsets.start {
            ..=0 => 1.0 / self.view.lanes.count() as f64,
            scanned => records as f64 / scanned as f64,
        };
        let estimated = stop != ScanStop::End;
        let rest = if estimated { ((offsets.end - reached) as f64 * density).ceil() as i64 } else { 0 };
        Ok(RecordCount { records: records + rest, estimated })
    }
}

/// How many records are behind a group in its old view of a partition, and ahead of it in its new one. What the
/// effort does not cover is taken to be spread evenly over the lanes.
pub(crate) fn count_repeats(
    partition: &Partition,
    Switch { old_offsets, new_offsets }: &Switch,
    high_watermark: Offset,
    effort: &mut Effort,
) -> Result<RecordCount> {
    let invalid = || Error::new(ErrorCode::InvalidRequest, "a view has from 1 to 256 lanes");
    let (old, new) = Lanes::new(old_offsets.len()).zip(Lanes::new(new_offsets.len())).ok_or_else(invalid)?;
    let until = Offset(old_offsets.iter().copied().fold(0, i64::max)).min(high_watermark);
    let mut at = Offset(new_offsets.iter().copied().fold(i64::MAX, i64::min));
    let mut records = 0;
    loop {
        at = at.max(partition.log.log_start_offset());
        if at >= until || effort.is_spent() {
            break;
        }
        let request = StoredRead {
            offsets: at..high_watermark,
            max_bytes: RUN_BYTES,
            min_one_batch: true,
            isolation: Isolation::Uncommitted,
            is_read_once: false,
        };
        let (read, _) = stored::read(partition, request)?;
        let run = Run::decode(at, read, new, MAX_EXPANDED_BATCH_BYTES).map_err(errors::from_batch)?;
        for (from, slice) in new_offsets.iter().zip(0..=u8::MAX) {
            let ahead = run.lane(slice, at.max(Offset(*from))..until).map(|(_, record)| record);
            let was_read =
                |key, offset: Offset| offset.0 < old_offsets[usize::from(old.slice_of(key, offset))];
            records += ahead.filter(|record| was_read(record.key, record.offset)).count() as i64;
        }
        effort.spend(run.bytes);
        at = if run.offsets.end > at { run.offsets.end } else { until };
    }
    let pairs =
        (0..new.count()).flat_map(|slice| new.overlapping(slice, old).map(move |other| (slice, other)));
    let mut unscanned = 0.0;
    let mut pair_count = 0.0;
    for (slice, other) in pairs {
        unscanned +=
            (Offset(old_offsets[other]).min(until) - at.max(Offset(new_offsets[slice]))).max(0) as f64;
        pair_count += 1.0;
    }
    Ok(RecordCount { records: records + (unscanned / pair_count).ceil() as i64, estimated: unscanned > 0.0 })
}
