//! Counts a group's lag in a partition with transactions, where not every offset is a record.

use std::ops::Range;

use anabranch_api::Result;
use anabranch_api::internal::RecordCount;
use anabranch_record::{Offset, batches};

use super::stored::{self, StoredRead};
use super::{Effort, Isolation};
use crate::partition::Partition;
use crate::remote::is_downloading;

/// Counting stops after this much, once a record has been found.
const SAMPLE_BYTES: usize = 256 << 10;

/// The first record among `offsets` that is not aborted, and how many there are. Offsets that the effort does not
/// cover count as records.
pub(super) fn count(
    partition: &Partition,
    offsets: Range<Offset>,
    stable: Offset,
    effort: &mut Effort,
) -> Result<(Option<Offset>, RecordCount)> {
    let mut at = offsets.start;
    let mut first = None;
    let mut records = 0;
    let mut sampled_bytes = 0;
    while at < offsets.end && !effort.is_spent() && (first.is_none() || sampled_bytes < SAMPLE_BYTES) {
        let (until, isolation) =
            if at < stable { (stable, Isolation::Committed) } else { (offsets.end, Isolation::Uncommitted) };
        let request = StoredRead {
            offsets: at..until,
            max_bytes: SAMPLE_BYTES,
            min_one_batch: true,
            isolation,
            is_read_once: false,
            reads_ahead: false,
        };
        let (read, aborted) = match stored::read(partition, request) {
            Err(error) if is_downloading(&error) => break,
            read => read?,
        };
        for batch in batches(&read.bytes).flatten().map(|batch| *batch.header()) {
            if !batch.is_control() && !aborted.covers(&batch) {
                let from = batch.base_offset.max(at);
                first.get_or_insert(from);
                records += (batch.next_offset() - from).min(batch.record_count.into());
            }
        }
        sampled_bytes += read.bytes.len();
        effort.spend(read.bytes.len());
        if read.next_offset <= at {
            break;
        }
        at = read.next_offset;
    }
    let rest = (offsets.end - at).max(0);
    Ok((first.or((rest > 0).then_some(at)), RecordCount { records: records + rest, estimated: rest > 0 }))
}
