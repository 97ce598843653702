//! Reads a range of a leader's log, in the blocks that an object has.

use std::collections::BTreeSet;
use std::ops::Range;

use anabranch_api::internal::Aborted;
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_bucket::BlockContent;
use anabranch_record::{Offset, batches};

use super::Sizes;
use crate::partition::Partition;
use crate::read::read_to_upload;

/// The start of `offsets`, up to about one object's worth. They must end at or before the last stable offset.
pub(super) fn read(partition: &Partition, offsets: Range<Offset>, sizes: Sizes) -> Result<Vec<BlockContent>> {
    let mut blocks = Vec::new();
    let mut at = offsets.start;
    let mut bytes = 0;
    while at < offsets.end && bytes < sizes.object_bytes {
        let block = read_block(partition, at..offsets.end, sizes.block_bytes)?;
        at = Offset(block.end_offset);
        bytes += block.size() as u64;
        blocks.push(block);
    }
    // A tombstone that has gone meanwhile may have deleted a record which the bucket has.
    if partition.remote.uploads.lock().may_miss_tombstones(partition, offsets.start) {
        return Err(Error::new(
            ErrorCode::NotLeader,
            format!("{partition} was compacted as it was uploaded"),
        ));
    }
    Ok(blocks)
}

fn read_block(partition: &Partition, offsets: Range<Offset>, block_bytes: usize) -> Result<BlockContent> {
    let mut block = BlockContent {
        base_offset: offsets.start.0,
        end_offset: offsets.start.0,
        max_timestamp: -1,
        batches: Vec::new(),
        aborted: Vec::new(),
    };
    let mut aborted = BTreeSet::new();
    let mut bytes = 0;
    while block.end_offset < offsets.end.0 && bytes <= block_bytes / 2 {
        let from = Offset(block.end_offset);
        let (read, transactions) = read_to_upload(partition, from..offsets.end, block_bytes - bytes)?;
        if read.next_offset <= from {
            return Err(Error::new(
                ErrorCode::Internal,
                format!("offset {} of {partition} is inside a batch", offsets.end),
            ));
        }
        let timestamps = batches(&read.bytes).flatten().map(|batch| batch.header().max_timestamp);
        block.max_timestamp = timestamps.fold(block.max_timestamp, i64::max);
        block.end_offset = read.next_offset.0;
        aborted.extend(transactions.iter().map(|one| (one.producer.0, one.first_offset.0, one.marker.0)));
        bytes += read.bytes.len();
        block.batches.push(read.bytes);
    }
    let encode =
        |(producer_id, first_offset, marker_offset)| Aborted { producer_id, first_offset, marker_offset };
    block.aborted = aborted.into_iter().map(encode).collect();
    Ok(block)
}
