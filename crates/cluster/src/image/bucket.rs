//! The cluster's bucket, and what it has of each partition.

use std::sync::Arc;

use anabranch_api::internal::{self, BucketInfo, BucketRestore, Location, PendingLoad, RemoteCopy};
use anabranch_api::{Result, TopicId};
use anabranch_record::Offset;

use super::{Image, broken};
use crate::PartitionId;

/// `RemoteLog` in `cluster.proto` describes the fields.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RemoteLog {
    pub copy: RemoteCopy,
    pub start: Offset,
    pub offloaded_before: Offset,
    pub load: Option<Box<PendingLoad>>,
}

impl RemoteLog {
    /// Whether some records exist only in the bucket.
    pub fn has_history(&self) -> bool {
        self.start < self.offloaded_before
    }

    pub fn end(&self) -> Offset {
        Offset(self.copy.end_offset)
    }

    /// Absent unless the copy has a record that is not deleted.
    pub fn manifest(&self) -> Option<&Location> {
        self.copy.manifest.as_ref().filter(|_| self.start < self.end())
    }

    /// The size of the copy's batches. Those that have just been deleted may still count.
    pub fn bytes(&self) -> u64 {
        let first = self.copy.first.as_ref().filter(|_| self.manifest().is_some());
        first.map_or(0, |first| self.copy.bytes - first.bytes_before)
    }

    pub fn to_info(&self, id: PartitionId) -> internal::RemoteLog {
        internal::RemoteLog {
            topic_id: id.topic.to_bytes(),
            partition: id.index,
            copy: Some(self.copy.clone()),
            start_offset: self.start.0,
            offloaded_before: self.offloaded_before.0,
            load: self.load.as_deref().cloned(),
        }
    }

    pub fn from_info(info: &internal::RemoteLog) -> Result<(PartitionId, Self)> {
        let log = Self {
            copy: info.copy.clone().unwrap_or_default(),
            start: Offset(info.start_offset),
            offloaded_before: Offset(info.offloaded_before),
            load: info.load.clone().map(Box::new),
        };
        Ok((PartitionId::new(TopicId::try_from(&info.topic_id)?, info.partition), log))
    }
}

impl Image {
    pub(super) fn put_bucket(&mut self, info: &BucketInfo) {
        if self.bucket.as_ref().is_some_and(|old| old.id != info.id) {
            self.remote_logs.clear();
        }
        self.bucket = (!info.url.is_empty()).then(|| Arc::new(info.clone()));
    }

    pub(super) fn put_remote_log(&mut self, info: &internal::RemoteLog) -> Result<()> {
        let (id, log) = RemoteLog::from_info(info)?;
        if self.topics.get(&id.topic).is_none_or(|topic| topic.partition(id.index).is_err()) {
            return Err(broken(format!("the bucket has a copy of no partition, {id:?}")));
        }
        self.remote_logs.insert(id, Arc::new(log));
        Ok(())
    }

    pub(super) fn remove_remote_logs(&mut self, topic: TopicId) {
        for id in self.remote_logs_of(topic).map(|(id, _)| *id).collect::<Vec<_>>() {
            self.remote_logs.remove(&id);
        }
    }

    pub fn remote_logs_of(&self, topic: TopicId) -> impl Iterator<Item = (&PartitionId, &Arc<RemoteLog>)> {
        self.remote_logs.range(PartitionId::all_of(topic))
    }

    /// The bucket, if objects may be added to it and removed from it.
    pub fn writable_bucket(&self) -> Option<&BucketInfo> {
        self.bucket
            .as_deref()
            .filter(|bucket| bucket.claimed && bucket.halt.is_empty() && !self.is_restoring())
    }

    /// The restore from a bucket that an operator has yet to finish.
    pub fn bucket_restore(&self) -> Option<&BucketRestore> {
        self.bucket.as_ref()?.restore.as_ref()
    }
}
