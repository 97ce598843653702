//! The public methods of [`Log`].

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anabranch_record::{LeaderEpoch, Offset, ProducerId, ValidBatch};

use crate::disk::pool::Caching;
use crate::durability::sync;
use crate::error::Result;
use crate::log::read::Request;
use crate::log::{append, follower, read, transaction_index, zero_copy};
use crate::producer::validator::AppendValidator;
use crate::{
    AbortedTransactions, AppendContext, AppendError, Appended, Log, LogConfig, LogId, ProducerStatus,
    ProducerTransactionStatus, Read, ReadError, RecentRead,
};

impl Log {
    /// Whether [`Store::sync`](crate::Store::sync) would be quick for this log, since it has little to write.
    pub fn fits_journal(&self) -> bool {
        sync::fits_journal(self, &self.segments.unsynced())
    }

    /// Whether so much is only in memory that it calls for a [flush](crate::Store::flush).
    pub fn is_due_for_flush(&self) -> bool {
        self.segments.dirty_bytes() >= self.env.options.write_behind_bytes
    }

    /// Whether an eighth of that is, which is worth a call of [`start_writeback`](Self::start_writeback).
    pub fn is_due_for_writeback(&self) -> bool {
        self.segments.dirty_bytes() > self.env.options.write_behind_bytes / 8
    }

    /// Has the disk begin to write what has been appended. It makes nothing durable, and the next flush reports any
    /// failure.
    pub fn start_writeback(&self) {
        super::flush::start_flush(self);
    }

    pub fn id(&self) -> LogId {
        self.id
    }

    /// The log's directory, which exists from its first append.
    pub fn dir(&self) -> &Path {
        self.dir.path()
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
    pub fn log_start_offset(&self) -> Offset {
        self.offsets.log_start()
    }

    /// The offset that the next record gets.
    #[inline]
    pub fn log_end_offset(&self) -> Offset {
        self.offsets.log_end()
    }

    /// Every record before this offset survives a power failure.
    #[inline]
    pub fn synced_offset(&self) -> Offset {
        self.offsets.synced()
    }

    /// Retention and compaction leave the records from this offset on alone. After a crash it is the last
    /// checkpoint's, so the owner sets it again.
    #[inline]
    pub fn high_watermark(&self) -> Offset {
        self.offsets.high_watermark()
    }

    /// Raises the high watermark, at most to the end offset. It never goes back.
    pub fn set_high_watermark(&self, offset: Offset) {
        if self.offsets.advance_high_watermark(offset) {
            self.mark_dirty();
        }
    }

    /// The last stable offset under this high watermark: every transaction with a record before it has committed or
    /// aborted.
    pub fn last_stable_offset(&self, high_watermark: Offset) -> Offset {
        let first_unstable = self.transactions.read().first_unstable_offset(high_watermark);
        first_unstable.map_or(high_watermark, |first| first.max(self.log_start_offset()).min(high_watermark))
    }

    /// The size of all segments.
    pub fn size_bytes(&self) -> u64 {
        self.segments.size_bytes()
    }

    /// About how much the batches from `offset` on take. It may wait for the disk.
    pub fn size_from(&self, offset: Offset) -> u64 {
        read::size_from(self, offset)
    }

    /// Starts a new segment, so that the present one can be deleted.
    pub fn roll(&self) {
        self.writer.lock().roll(self);
    }

    /// Appends batches in order with one write, and gives one result for each. A refused batch does not
    /// stop those behind it. What was appended can be read at once, and is durable after a sync.
    ///
    /// A transaction marker must be the only batch of its call. Whether a batch may open a transaction is for the
    /// caller to check.
    #[doc(alias = "appendAsLeader")]
    pub fn append(
        &self,
        batches: &[ValidBatch],
        context: AppendContext,
    ) -> Vec<Result<Appended, AppendError>> {
        append::append(self, batches, context)
    }

    /// Appends batches that a leader has stored, unchanged. `epochs` are the leader's that overlap them, each with
    /// its first offset. Compaction may have left gaps between the batches.
    pub fn append_as_follower(
        &self,
        bytes: &[u8],
        epochs: &[(LeaderEpoch, Offset)],
        now_ms: i64,
    ) -> Result<(), AppendError> {
        follower::append_as_follower(self, bytes, epochs, now_ms)
    }

    /// Makes a log that never held a record begin at `offset`, as its leader's does after retention.
    pub fn start_at(&self, offset: Offset, epochs: &[(LeaderEpoch, Offset)]) -> Result<(), AppendError> {
        follower::start_at(self, offset, epochs)
    }

    /// Reads the batch that holds `from`, or else the next one, and those after it that end before `until`.
    ///
    /// The result is at most `max_bytes`, except that `at_least_one` lets the first batch be any size. It
    /// may stop early, as at the end of a segment: there is more while `next_offset` is below `until`.
    /// Damage takes the log offline.
    pub fn read(
        &self,
        from: Offset,
        until: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Result<Read, ReadError> {
        read::read_as(self, Caching::Keep, Request { from, until, max_bytes, at_least_one })
    }

    /// As [`read`](Self::read), for a reader that goes through the log once. Data that is not in the page cache is
    /// not brought into it, where it would evict what readers at the log's end need.
    pub fn read_uncached(
        &self,
        from: Offset,
        until: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Result<Read, ReadError> {
        read::read_as(self, Caching::Bypass, Request { from, until, max_bytes, at_least_one })
    }

    /// As [`read`](Self::read), with the transactions that were aborted among those batches. `until` is at most the
    /// last stable offset.
    pub fn read_committed(
        &self,
        from: Offset,
        until: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Result<(Read, AbortedTransactions), ReadError> {
        transaction_index::read_committed(self, from, until, max_bytes, at_least_one)
    }

    /// As [`read`](Self::read), for recently appended batches, which can be sent with `sendfile`. Never waits for
    /// the disk. After an error it returns [`RecentRead::MayBlock`], so that `read` reports the error.
    pub fn read_recent(&self, from: Offset, until: Offset, max_bytes: usize) -> RecentRead {
        zero_copy::read_recent(self, from, until, max_bytes)
    }

    /// Whether [`read`](Self::read) will find the batches from this offset on in memory.
    pub fn is_in_memory(&self, from: Offset) -> bool {
        !matches!(self.read_recent(from, self.log_end_offset(), 0), RecentRead::MayBlock)
    }

    /// The first record before `until` whose timestamp is at least `timestamp`: its offset and timestamp.
    pub fn offset_for_timestamp(
        &self,
        timestamp: i64,
        until: Offset,
    ) -> Result<Option<(Offset, i64)>, ReadError> {
        read::find_record(self, Offset::ZERO, until, timestamp)
    }

    /// The first of the records before `until` that have the highest timestamp: its offset and timestamp.
    pub fn offset_of_max_timestamp(&self, until: Offset) -> Result<Option<(Offset, i64)>, ReadError> {
        read::offset_of_max_timestamp(self, until)
    }

    /// The timestamp of the first record at or after `offset`.
    pub fn timestamp_at(&self, offset: Offset) -> Result<Option<i64>, ReadError> {
        Ok(read::find_record(self, offset, Offset::MAX, i64::MIN)?.map(|(_, timestamp)| timestamp))
    }

    /// The leader epoch of the last append.
    pub fn latest_epoch(&self) -> Option<LeaderEpoch> {
        self.leader_epochs.read().latest()
    }

    /// The leader epoch in which `offset` was appended; for the end offset, the latest.
    pub fn epoch_for_offset(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.leader_epochs.read().at(offset).filter(|_| offset <= self.log_end_offset())
    }

    /// The highest epoch in the log that is at most `epoch`, and the offset after its last record.
    pub fn end_offset_for_epoch(&self, epoch: LeaderEpoch) -> Option<(LeaderEpoch, Offset)> {
        self.leader_epochs.read().end_of(epoch, self.log_end_offset())
    }

    /// The leader epochs that overlap these offsets, each with its first offset.
    pub fn epochs_between(&self, from: Offset, until: Offset) -> Vec<(LeaderEpoch, Offset)> {
        self.leader_epochs.read().between(from, until)
    }

    /// The highest epoch that a writer has claimed in this log. This waits for an append in progress.
    pub fn writer_claim(&self) -> Option<i32> {
        self.writer.lock().producers().writer_claim()
    }

    /// Whether the log has state for the producer, and so checks its next sequence. This waits for an append in
    /// progress.
    pub fn has_producer_state(&self, id: ProducerId) -> bool {
        let writer = self.writer.lock();
        let transactions = self.transactions.read();
        AppendValidator::new(writer.producers(), &transactions, 0).has_state(id)
    }

    /// The producers that the log has state for, in the order of their ids, as for `DescribeProducers` (KIP-664).
    /// This waits for an append in progress.
    pub fn active_producers(&self) -> Vec<ProducerStatus> {
        let writer = self.writer.lock();
        let transactions = self.transactions.read();
        writer.producers().describe(&transactions)
    }

    /// The producer's open and completed transactions in this log. This does not wait for an append in progress.
    pub fn transaction_status(&self, producer: ProducerId) -> ProducerTransactionStatus {
        self.transactions.read().status(producer)
    }

    /// Whether the log may hold a marker.
    pub fn has_transactions(&self) -> bool {
        self.transactions.read().is_used()
    }

    /// Whether these offsets may hold aborted records. For offsets below the last stable offset, `false` is final.
    pub fn has_aborted(&self, offsets: Range<Offset>) -> bool {
        self.transactions.read().aborted().may_overlap(offsets)
    }

    /// The log end offset, and the encoded producer state at that offset. A follower needs the state because
    /// retention and compaction may have removed the batches that it came from.
    pub fn producer_snapshot(&self) -> (Offset, Vec<u8>) {
        follower::producer_snapshot(self)
    }

    /// Merges a leader's [`producer_snapshot`](Self::producer_snapshot) into this log's producer state. Call it when
    /// this log ends at the snapshot's offset.
    pub fn merge_producer_snapshot(&self, snapshot: &[u8]) -> Result<(), AppendError> {
        follower::merge_producer_snapshot(self, snapshot)
    }

    /// Makes the records before `offset` unreadable, durably, and returns the log start offset, as for
    /// `DeleteRecords` (KIP-107). The next maintenance frees the segments that lie wholly before it.
    pub fn delete_records_before(&self, offset: Offset) -> Result<Offset> {
        self.start_file.advance(self, offset)
    }

    /// Compaction keeps every tombstone and marker from this offset on, since some replica has yet to get it.
    pub fn set_replicated_offset(&self, offset: Offset) {
        self.cleaner.set_replicated_offset(offset);
    }

    /// Compaction has dropped tombstones or markers before this offset. A replica that ends before it may hold keys
    /// that they deleted, or transactions that they ended.
    pub fn tombstones_removed_before(&self) -> Offset {
        self.cleaner.tombstones_removed_before()
    }

    /// Whether the log holds something that recovery cannot find by reading its batches. Until maintenance has
    /// taken a checkpoint, a crash may cut the log back past its synced offset.
    pub fn awaits_checkpoint(&self) -> bool {
        self.checkpoint.is_requested()
    }

    /// Includes this log in the next [`Store::take_changed_logs`](crate::Store::take_changed_logs).
    #[inline]
    pub fn mark_changed(&self) {
        self.health.notify_owner(&self.env, self.id);
    }

    /// Why the log takes no more reads or writes: damage, a failed sync, deletion, or the store's closing.
    #[inline]
    pub fn offline_reason(&self) -> Option<Arc<str>> {
        self.health.offline_reason()
    }

    /// Takes the log offline until the store is opened again. The first reason stays.
    pub fn take_offline(&self, reason: &dyn fmt::Display) -> Arc<str> {
        let reason = self.health.take_offline(reason);
        self.mark_changed();
        reason
    }
}
