//! Finds and counts records for a group's lag and its commits.

use std::ops::Range;

use anabranch_api::Result;
use anabranch_api::internal::RecordCount;
use anabranch_record::Offset;

use super::scan::Stride;
use super::{Lane, ScanStop};
use crate::read::{Effort, stored};

/// The next record of a lane is mostly near, and a group may ask about thousands of places.
const FIRST_LOOK_BYTES: usize = 32 << 10;
const SAMPLE: Stride = Stride { first_bytes: 256 << 10, span_bytes: 512 << 10 };

impl Lane {
    /// The offset and timestamp of the lane's first record among `offsets` that is no older than `timestamp`. If the
    /// effort runs out, it gives the source's record at which the search stopped. If that record has been deleted, it gives
    /// an offset below the log's start, with the timestamp of the first one that is left.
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
        let until = offsets.end;
        let (offset, stop) = self.scan(offsets, stride, effort, |_, record| {
            last = record.timestamp;
            walked_bytes += record.max_encoded_len();
            last < timestamp
        })?;
        effort.spend(walked_bytes);
        Ok(match stop {
            ScanStop::End => None,
            ScanStop::Declined => Some((offset, last)),
            ScanStop::Deleted => {
                let first_left =
                    self.find(self.view.partition.log_start_offset()..until, timestamp, effort)?;
                Some((offset, first_left.map_or(-1, |(_, timestamp)| timestamp)))
            }
            ScanStop::Downloading => return Err(self.view.partition.remote.cache.downloading()),
            ScanStop::Paused | ScanStop::NeedsDisk => {
                Some((offset, stored::timestamp_at(&self.view.partition, offset)?.unwrap_or(-1)))
            }
        })
    }

    /// How many records the lane has among `offsets`. A long stretch is taken to be as dense as its start.
    pub(crate) fn count(&self, offsets: Range<Offset>, effort: &mut Effort) -> Result<RecordCount> {
        let offsets = offsets.start.max(self.view.partition.log_start_offset()).min(offsets.end)..offsets.end;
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
