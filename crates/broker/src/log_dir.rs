//! What a broker's partitions take of its disk, for DescribeLogDirs.

use std::path::PathBuf;

use anabranch_cluster::PartitionId;

use crate::Replicas;

#[derive(Clone, Debug)]
pub struct LogDirUsage {
    pub dir: PathBuf,
    pub total_bytes: Option<u64>,
    pub available_bytes: Option<u64>,
    /// Each replica here and its size, in the order of their ids.
    pub partitions: Vec<(PartitionId, u64)>,
}

impl Replicas {
    pub(crate) fn log_dir(&self) -> PathBuf {
        std::path::absolute(self.store.dir()).unwrap_or_else(|_| self.store.dir().into())
    }
}

impl LogDirUsage {
    /// It may wait for the disk.
    pub(crate) fn measure(replicas: &Replicas) -> Self {
        let store = &replicas.store;
        let partitions =
            replicas.all().iter().map(|partition| (partition.id, partition.log.size_bytes())).collect();
        let dir = replicas.log_dir();
        let total_bytes =
            rustix::fs::statvfs(&dir).ok().map(|disk| disk.f_blocks.saturating_mul(disk.f_frsize));
        Self { dir, total_bytes, available_bytes: store.available_bytes().ok(), partitions }
    }
}
