//! One partition's log. Kafka's `UnifiedLog`.
//!
//! [`Log`] is made of the types in [`parts`]. Its public methods are in [`api`], and hand anything longer than a few
//! lines to the other modules here.

mod api;
pub(crate) mod append;
pub(crate) mod flush;
mod follower;
mod mirrored;
pub(crate) mod parts;
pub(crate) mod read;
pub(crate) mod snapshot;
mod start_note;
pub(crate) mod transaction_index;
pub(crate) mod zero_copy;

use std::fmt;
use std::sync::Arc;

use anabranch_record::{BatchHeader, Offset};
use bytes::Bytes;
use parking_lot::{Mutex, RwLock};

use crate::error::Result;
use crate::layout::{SegmentId, Serial};
use crate::log::parts::checkpoint_state::CheckpointState;
use crate::log::parts::cleaner_state::CleanerState;
use crate::log::parts::dir::LogDir;
use crate::log::parts::epoch_cache::LeaderEpochCache;
use crate::log::parts::health::Health;
use crate::log::parts::offsets::LogOffsets;
use crate::log::parts::recent_batches::RecentBatches;
use crate::log::parts::segments::LogSegments;
use crate::log::parts::start_file::StartFile;
use crate::log::parts::unsynced_batches::UnsyncedBatches;
use crate::log::parts::writer::Writer;
use crate::log::snapshot::{LogSnapshot, SegmentSnapshot};
use crate::producer::transactions::TransactionState;
use crate::segment::{Segment, SegmentState};
use crate::store::env::StoreEnv;
use crate::{LogConfig, LogId, StoreError};

/// One partition's log.
pub struct Log {
    id: LogId,
    pub(crate) serial: Serial,
    pub(crate) env: Arc<StoreEnv>,
    /// `None` for a recovered log until its owner sets one. Until then nothing is removed from the log.
    config: RwLock<Option<LogConfig>>,

    pub(crate) dir: LogDir,
    pub(crate) start_file: StartFile,
    pub(crate) offsets: LogOffsets,
    pub(crate) segments: LogSegments,
    pub(crate) writer: Mutex<Writer>,
    pub(crate) transactions: RwLock<TransactionState>,
    pub(crate) leader_epochs: RwLock<LeaderEpochCache>,
    pub(crate) recent: RecentBatches,
    pub(crate) unsynced: UnsyncedBatches,
    pub(crate) cleaner: CleanerState,
    pub(crate) checkpoint: CheckpointState,
    health: Health,
}

impl Log {
    /// The log that a snapshot describes. This does no I/O.
    pub(crate) fn new(
        env: &Arc<StoreEnv>,
        id: LogId,
        serial: Serial,
        dir_name: &str,
        snapshot: LogSnapshot,
    ) -> Self {
        let dir = env.dir.join(dir_name);
        let open = |saved: &SegmentSnapshot| Segment::new(&env.pool, &dir, saved.id, saved.state());
        let segments: Vec<_> = snapshot.segments.iter().map(open).collect();
        let last = snapshot.last_segment();
        Self {
            id,
            serial,
            env: env.clone(),
            config: RwLock::new(None),
            dir: LogDir::new(dir),
            start_file: StartFile::default(),
            offsets: LogOffsets::new(snapshot.start, last.end.offset, snapshot.high_watermark),
            segments: LogSegments::new(segments),
            recent: RecentBatches::new(last.end.offset),
            unsynced: UnsyncedBatches::default(),
            checkpoint: CheckpointState::new(last.id.base, snapshot.journal_from),
            cleaner: CleanerState::new(snapshot.compaction, snapshot.tombstones_removed_before),
            writer: Mutex::new(Writer::new(snapshot.producers)),
            transactions: RwLock::new(snapshot.transactions),
            leader_epochs: RwLock::new(snapshot.epochs),
            health: Health::default(),
        }
    }

    /// The settings that the owner has set, if any.
    pub(crate) fn assigned_config(&self) -> Option<LogConfig> {
        *self.config.read()
    }

    /// Keeps batches that have been written, and are about to be published, for the sync that follows.
    pub(crate) fn hold_for_sync(&self, headers: &[BatchHeader], bodies: impl Iterator<Item = Bytes>) {
        if !self.config().write_caching {
            self.unsynced.extend(headers, bodies, self.env.options.journal_max_write_bytes);
        }
    }

    /// Has the next checkpoint take a new snapshot of the log.
    pub(crate) fn mark_dirty(&self) {
        self.checkpoint.mark_dirty(&self.env, self.id);
    }

    pub(crate) fn check_online(&self) -> Result<()> {
        self.offline_reason().map_or(Ok(()), |reason| Err(StoreError::Offline(reason)))
    }

    /// Takes the log offline because a read or a sync failed, unless that never reached the disk.
    pub(crate) fn fail(&self, error: StoreError) -> StoreError {
        if error.is_out_of_descriptors() { error } else { StoreError::Offline(self.take_offline(&error)) }
    }

    pub(crate) fn new_segment(&self, id: SegmentId) -> Arc<Segment> {
        Segment::new(&self.env.pool, self.dir(), id, SegmentState::empty(id.base))
    }

    /// Whether the log is online and has ever held a record.
    pub(crate) fn needs_maintenance(&self) -> bool {
        self.log_end_offset() > Offset::ZERO && self.offline_reason().is_none()
    }
}

impl fmt::Debug for Log {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let offsets = self.log_start_offset()..self.log_end_offset();
        f.debug_struct("Log").field("dir", &self.dir()).field("offsets", &offsets).finish_non_exhaustive()
    }
}
