//! One partition's log: its state and its locks. Other modules add appending, reading and the rest.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::sync::{Arc, OnceLock};

use anabranch_record::{LeaderEpoch, Offset};
use parking_lot::{Mutex, RwLock};

use crate::agenda::Entry;
use crate::compaction::Progress;
use crate::epoch_files::EpochFiles;
use crate::epochs::Epochs;
use crate::error::{Result, StoreError};
use crate::layout::{SegmentId, Serial};
use crate::producers::Producers;
use crate::root::Root;
use crate::segment::{Segment, SegmentState};
use crate::snapshot::{SavedSegment, Snapshot};
use crate::transactions::Transactions;
use crate::{LogConfig, LogId};

/// One partition's log.
pub struct Log {
    id: LogId,
    pub(crate) serial: Serial,
    dir: PathBuf,
    pub(crate) root: Arc<Root>,
    /// `None` for a recovered log until its owner gives one. Till then nothing is removed from it.
    pub(crate) config: RwLock<Option<LogConfig>>,

    /// Held across an append's write, and by whatever must see no append in progress. Taken first.
    pub(crate) writer: Mutex<Writer>,
    /// Held across a sync. The kernel reports a failure once, so a concurrent sync could miss it.
    pub(crate) flushing: Mutex<()>,
    /// Held across a change of the start offset; whether a file records it yet.
    pub(crate) has_start_file: Mutex<bool>,
    /// In offset order, and never empty: the last one takes the appends. Never held across I/O.
    pub(crate) segments: RwLock<Vec<Arc<Segment>>>,
    pub(crate) epochs: RwLock<Epochs>,
    /// Taken after `writer` and before `segments`.
    pub(crate) transactions: RwLock<Transactions>,
    pub(crate) compaction: Mutex<Progress>,

    pub(crate) start: AtomicOffset,
    pub(crate) end: AtomicOffset,
    pub(crate) synced: AtomicOffset,
    high_watermark: AtomicOffset,
    /// The base of the last segment in the last checkpoint. Recovery does not read those before it.
    pub(crate) checkpointed: AtomicOffset,
    /// Batches from this offset on are fresh.
    pub(crate) fresh_from: AtomicOffset,
    /// When the present period of freshness began, and the end offset then.
    pub(crate) fresh_period: Mutex<Option<(i64, Offset)>>,
    pub(crate) size: AtomicU64,
    /// The change to the store's directory that created this log's, or 0 once that is durable.
    pub(crate) unsynced_creation: AtomicU64,
    /// Whether an epoch's file has come or gone since the log's directory was synced.
    pub(crate) has_unsynced_epochs: AtomicBool,
    /// Whether the log has changed since its last snapshot. [`mark_dirty`](Self::mark_dirty) sets it.
    pub(crate) dirty: AtomicBool,
    dirty_entry: Entry,
    stirred_entry: Entry,
    /// How often it has taken in what only a checkpoint can keep, and how many of those one has kept.
    pub(crate) checkpoints_asked: AtomicU64,
    pub(crate) checkpoints_given: AtomicU64,
    /// Journal files before this number hold nothing of this log's that recovery may use.
    pub(crate) journal_from: AtomicU64,
    /// Every replica has the records before this offset.
    pub(crate) replicated: AtomicOffset,
    pub(crate) purged_before: AtomicOffset,
    offline: OnceLock<Arc<str>>,
}

#[derive(Debug)]
pub(crate) struct Writer {
    pub(crate) producers: Producers,
    pub(crate) has_dir: bool,
    pub(crate) epoch_files: EpochFiles,
}

#[derive(Debug)]
pub(crate) struct AtomicOffset(AtomicI64);

impl AtomicOffset {
    fn new(offset: Offset) -> Self {
        Self(AtomicI64::new(offset.0))
    }

    #[inline]
    pub(crate) fn get(&self) -> Offset {
        Offset(self.0.load(SeqCst))
    }

    pub(crate) fn set(&self, offset: Offset) {
        self.0.store(offset.0, SeqCst);
    }

    /// Says whether it moved.
    pub(crate) fn raise(&self, offset: Offset) -> bool {
        self.0.fetch_max(offset.0, SeqCst) < offset.0
    }
}

impl Log {
    /// The log that a snapshot describes. This does no I/O.
    pub(crate) fn new(
        root: &Arc<Root>,
        id: LogId,
        serial: Serial,
        dir_name: &str,
        snapshot: Snapshot,
    ) -> Self {
        let dir = root.dir.join(dir_name);
        let open = |saved: &SavedSegment| Segment::new(&root.pool, &dir, saved.id, saved.state());
        let segments: Vec<_> = snapshot.segments.iter().map(open).collect();
        let last = snapshot.last_segment();
        Self {
            id,
            serial,
            root: root.clone(),
            config: RwLock::new(None),
            start: AtomicOffset::new(snapshot.start),
            end: AtomicOffset::new(last.end.offset),
            synced: AtomicOffset::new(last.end.offset),
            high_watermark: AtomicOffset::new(snapshot.high_watermark),
            checkpointed: AtomicOffset::new(last.id.base),
            fresh_from: AtomicOffset::new(last.end.offset),
            fresh_period: Mutex::new(None),
            size: AtomicU64::new(segments.iter().map(|segment| segment.size()).sum()),
            writer: Mutex::new(Writer {
                producers: snapshot.producers,
                has_dir: false,
                epoch_files: EpochFiles::default(),
            }),
            flushing: Mutex::new(()),
            has_start_file: Mutex::new(false),
            segments: RwLock::new(segments),
            epochs: RwLock::new(snapshot.epochs),
            transactions: RwLock::new(snapshot.transactions),
            compaction: Mutex::new(snapshot.compaction),
            unsynced_creation: AtomicU64::new(0),
            has_unsynced_epochs: AtomicBool::new(false),
            dirty: AtomicBool::new(false),
            dirty_entry: Entry::default(),
            stirred_entry: Entry::default(),
            checkpoints_asked: AtomicU64::new(0),
            checkpoints_given: AtomicU64::new(0),
            journal_from: AtomicU64::new(snapshot.journal_from),
            replicated: AtomicOffset::new(Offset::MAX),
            purged_before: AtomicOffset::new(snapshot.purged_before),
            offline: OnceLock::new(),
            dir,
        }
    }

    pub fn id(&self) -> LogId {
        self.id
    }

    /// The log's directory, which exists from its first append.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The settings in force. A recovered log has the defaults, without retention, until it is given its own.
    pub fn config(&self) -> LogConfig {
        self.config.read().unwrap_or_else(|| LogConfig { delete: false, ..LogConfig::default() })
    }

    pub fn set_config(&self, config: LogConfig) {
        *self.config.write() = Some(config);
    }

    /// The first offset that can be read.
    #[inline]
    pub fn start_offset(&self) -> Offset {
        self.start.get()
    }

    /// The offset that the next record gets.
    #[inline]
    pub fn end_offset(&self) -> Offset {
        self.end.get()
    }

    /// Every record before this offset survives a power failure.
    #[inline]
    pub fn synced_offset(&self) -> Offset {
        self.synced.get()
    }

    /// Retention and compaction leave the records from this offset on alone. After a crash it is the last
    /// checkpoint's, so the owner sets it again.
    #[inline]
    pub fn high_watermark(&self) -> Offset {
        self.high_watermark.get()
    }

    /// Raises the high watermark, at most to the end offset. It never goes back.
    pub fn set_high_watermark(&self, offset: Offset) {
        if self.high_watermark.raise(offset.min(self.end_offset())) {
            self.mark_dirty();
        }
    }

    pub(crate) fn mark_dirty(&self) {
        self.dirty.store(true, SeqCst);
        self.ask_for_maintenance();
    }

    pub(crate) fn ask_for_maintenance(&self) {
        self.root.dirty_logs.put(self.id, &self.dirty_entry);
    }

    /// Has the next [`Store::take_stirred`](crate::Store::take_stirred) name this log.
    #[inline]
    pub fn stir(&self) {
        self.root.stirred_logs.put(self.id, &self.stirred_entry);
    }

    /// The size of all segments.
    pub fn size_bytes(&self) -> u64 {
        self.size.load(SeqCst)
    }

    /// Why the log takes no more reads or writes: damage, a failed sync, deletion, or the store's closing.
    #[inline]
    pub fn offline_reason(&self) -> Option<Arc<str>> {
        self.offline.get().cloned()
    }

    /// The highest epoch that a writer has claimed in this log. This waits for an append in progress.
    pub fn writer_claim(&self) -> Option<i32> {
        self.writer.lock().producers.writer_claim
    }

    /// The leader epoch of the last append.
    pub fn latest_epoch(&self) -> Option<LeaderEpoch> {
        self.epochs.read().latest()
    }

    /// The leader epoch in which `offset` was appended; for the end offset, the latest.
    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.epochs.read().at(offset).filter(|_| offset <= self.end_offset())
    }

    /// The highest epoch in the log that is at most `epoch`, and the offset after its last record.
    pub fn end_of_epoch(&self, epoch: LeaderEpoch) -> Option<(LeaderEpoch, Offset)> {
        self.epochs.read().end_of(epoch, self.end_offset())
    }

    pub(crate) fn check_online(&self) -> Result<()> {
        self.offline_reason().map_or(Ok(()), |reason| Err(StoreError::Offline(reason)))
    }

    /// Takes the log offline until the store is opened again. The first reason stays.
    pub fn take_offline(&self, reason: &dyn fmt::Display) -> Arc<str> {
        let reason = self.offline.get_or_init(|| reason.to_string().into()).clone();
        self.stir();
        reason
    }

    /// Takes the log offline because a read or a sync failed, unless that never reached the disk.
    pub(crate) fn fail(&self, error: StoreError) -> StoreError {
        if error.is_out_of_descriptors() { error } else { StoreError::Offline(self.take_offline(&error)) }
    }

    /// The segment that takes the appends.
    pub(crate) fn active(&self) -> Arc<Segment> {
        self.segments.read().last().expect("a log has a segment").clone()
    }

    /// Seals the active segment and starts the next. This does no I/O.
    pub(crate) fn roll(&self, _no_append_in_progress: &mut Writer) -> Arc<Segment> {
        let active = self.active();
        let end = active.end();
        if end.position == 0 {
            return active;
        }
        let next = self.new_segment(SegmentId::appended(end.offset));
        self.segments.write().push(next.clone());
        self.mark_dirty();
        next
    }

    pub(crate) fn new_segment(&self, id: SegmentId) -> Arc<Segment> {
        Segment::new(&self.root.pool, &self.dir, id, SegmentState::empty(id.base))
    }
}

impl fmt::Debug for Log {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let offsets = self.start_offset()..self.end_offset();
        f.debug_struct("Log").field("dir", &self.dir).field("offsets", &offsets).finish_non_exhaustive()
    }
}
