//! What can go wrong with an append, a read, or the store's files.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anabranch_record::{LeaderEpoch, Offset, ProducerEpoch, ProducerId};
use rustix::io::Errno;

/// Why a batch was not appended. The log is unchanged by it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AppendError {
    #[error("producer {producer} sent sequence {got}, and {expected} comes next")]
    OutOfOrderSequence { producer: ProducerId, expected: i32, got: i32 },
    #[error("producer {producer} has epoch {got}, and was fenced by epoch {current}")]
    StaleProducerEpoch { producer: ProducerId, current: ProducerEpoch, got: ProducerEpoch },
    #[error("producer {producer} has an open transaction, and sent a batch that is not transactional")]
    OutsideTransaction { producer: ProducerId },
    #[error("producer {producer} has no open transaction with epoch {epoch}")]
    NoOpenTransaction { producer: ProducerId, epoch: ProducerEpoch },
    #[error("the writer has epoch {got}, and was fenced by a claim with epoch {current}")]
    FencedWriter { current: i32, got: i32 },
    #[error("the leader has epoch {got}, and the log already holds epoch {current}")]
    StaleLeaderEpoch { current: LeaderEpoch, got: LeaderEpoch },
    /// The log stays usable, and takes writes again once there is space.
    #[error("the disk is full: free some space, or delete records or topics")]
    DiskFull,
    /// Any other failed write. The log stays usable.
    #[error("{0}")]
    Io(Arc<str>),
    #[error("the log is offline: {0}")]
    Offline(Arc<str>),
}

/// Why a read gave nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    #[error("offset {offset} is out of range: the log starts at {start} and ends at {end}")]
    OutOfRange { offset: Offset, start: Offset, end: Offset },
    /// The process is out of file descriptors. The log stays usable.
    #[error("{0}")]
    Io(Arc<str>),
    #[error("the log is offline: {0}")]
    Offline(Arc<str>),
}

/// Why an operation on the store's files failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: Arc<io::Error> },
    #[error("{} is damaged: {detail}", path.display())]
    Damaged { path: PathBuf, detail: String },
    #[error(
        "{} has format {found}, and this build reads up to format {supported}: run a newer Anabranch",
        path.display()
    )]
    NewerFormat { path: PathBuf, found: u32, supported: u32 },
    #[error("offset {offset} is beyond the high watermark, {high_watermark}")]
    BeyondHighWatermark { offset: Offset, high_watermark: Offset },
    #[error("the log is offline: {0}")]
    Offline(Arc<str>),
}

pub(crate) type Result<T, E = StoreError> = std::result::Result<T, E>;

impl StoreError {
    pub(crate) fn damaged(path: &Path, detail: impl Into<String>) -> Self {
        Self::Damaged { path: path.to_owned(), detail: detail.into() }
    }

    /// Whether the cause is a full disk or an exhausted quota.
    pub fn is_disk_full(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Self::Io { cause, .. } if matches!(cause.kind(), StorageFull | QuotaExceeded))
    }

    pub(crate) fn is_not_found(&self) -> bool {
        matches!(self, Self::Io { cause, .. } if cause.kind() == io::ErrorKind::NotFound)
    }

    /// Such a failure comes before the disk is reached, so it says nothing about the data.
    pub(crate) fn is_out_of_descriptors(&self) -> bool {
        let Self::Io { cause, .. } = self else { return false };
        matches!(Errno::from_io_error(cause), Some(Errno::MFILE | Errno::NFILE))
    }
}

/// Names the action and the file in an I/O error.
pub(crate) trait Context<T> {
    fn context(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T> Context<T> for io::Result<T> {
    fn context(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|cause| StoreError::Io { action, path: path.to_owned(), cause: Arc::new(cause) })
    }
}
