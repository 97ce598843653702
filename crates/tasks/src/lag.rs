//! The part of a group's lag that can no longer be read.

use anabranch_client::PartitionLag;

/// How many offsets were deleted before the group committed them. Kafka's lag counts them, and `lag_records` does not.
pub fn deleted_unread<'a>(partitions: impl IntoIterator<Item = &'a PartitionLag>) -> i64 {
    let deleted =
        |lag: &PartitionLag| Some(lag.log_start_offset?.saturating_sub(lag.committed_offset?).max(0));
    partitions.into_iter().filter_map(deleted).fold(0, i64::saturating_add)
}
