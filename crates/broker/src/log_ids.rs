//! Converts between how the log crate names a log and its end, and how the cluster does.

use anabranch_api::TopicId;
use anabranch_api::internal::LogEnd;
use anabranch_cluster::PartitionId;
use anabranch_log::{Log, LogId};

/// The name under which a partition's log is stored.
pub fn log_id(id: PartitionId) -> LogId {
    LogId { topic: id.topic.0, partition: id.index as u32 }
}

pub fn partition_of(log: LogId) -> PartitionId {
    PartitionId::new(TopicId(log.topic), log.partition as i32)
}

pub(crate) fn log_end(log: &Log) -> LogEnd {
    LogEnd { last_epoch: log.latest_epoch().map_or(-1, |epoch| epoch.0), offset: log.log_end_offset().0 }
}
