//! The part of a group's lag that can no longer be read.

use anabranch_client::PartitionLag;

/// How many offsets were deleted before the group committed them. Kafka's lag counts them, and `lag_records` does not.
pub fn deleted_unread<'a>(partitions: impl IntoIterator<Item = &'a PartitionLag>) -> i64 {
    let deleted = |lag: &PartitionLag| {
        let count = lag.log_start_offset?.saturating_sub(lag.committed_offset?).max(0);
        // A group that has read all of a transaction stands at its marker.
        let may_be_at_marker = count == 1 && lag.log_start_offset == lag.log_end_offset;
        (!may_be_at_marker).then_some(count)
    };
    partitions.into_iter().filter_map(deleted).fold(0, i64::saturating_add)
}
