//! A log as a copy of another: appending a leader's batches as they are, and taking over what else it knows.

use std::sync::atomic::Ordering::SeqCst;

use anabranch_record::{LeaderEpoch, Offset, batches};
use bytes::BufMut;

use crate::codec::Decoder;
use crate::layout::SegmentId;
use crate::producers::Producers;
use crate::transactions::Markers;
use crate::{AppendError, Log};

impl Log {
    /// Appends batches that a leader has stored, unchanged. `epochs` are the leader's that overlap them, each with
    /// its first offset. Compaction may have left gaps between the batches.
    pub fn append_copied(
        &self,
        bytes: &[u8],
        epochs: &[(LeaderEpoch, Offset)],
        now_ms: i64,
    ) -> Result<(), AppendError> {
        let refuse =
            |cause: &dyn std::fmt::Display| AppendError::Io(format!("the leader sent {cause}").into());
        let mut writer = self.writer.lock();
        self.check_writable(LeaderEpoch(i32::MAX))?;
        let (mut next, mut epoch, mut has_gap) = (self.end_offset(), self.latest_epoch(), false);
        let (mut headers, mut bodies) = (Vec::new(), Vec::new());
        for batch in batches(bytes) {
            let batch =
                batch.and_then(|batch| batch.verify_crc().map(|()| batch)).map_err(|error| refuse(&error))?;
            let header = *batch.header();
            if header.base_offset < next || Some(header.leader_epoch) < epoch {
                return Err(refuse(&format_args!(
                    "a batch at {} that does not follow {next}",
                    header.base_offset
                )));
            }
            has_gap |= header.base_offset > next;
            (next, epoch) = (header.next_offset(), Some(header.leader_epoch));
            headers.push(header);
            bodies.push(batch.body());
        }
        if headers.is_empty() {
            return Ok(());
        }
        // Before the write, so that no sync takes these bytes for ones that recovery could use.
        if has_gap {
            self.ask_for_checkpoint();
        }
        let mut segment = self.active();
        if segment.size() + bytes.len() as u64 > self.config().segment_bytes {
            segment = self.roll(&mut writer);
        }
        self.write(&mut writer, &segment, &headers, &bodies)?;
        self.epochs.write().extend(epochs, next);
        self.publish(&mut writer, &segment, &headers, &bodies, Some(now_ms));
        Ok(())
    }

    /// Makes a log that never held a record begin at `offset`, as its leader's does after retention.
    pub fn begin_at(&self, offset: Offset, epochs: &[(LeaderEpoch, Offset)]) -> Result<(), AppendError> {
        let mut writer = self.writer.lock();
        self.check_writable(LeaderEpoch(i32::MAX))?;
        assert_eq!(self.end_offset(), Offset::ZERO, "only an empty log can begin elsewhere");
        let created = self.create_dir(&mut writer).and_then(|()| self.sync_creation());
        created.map_err(|error| AppendError::Io(error.to_string().into()))?;
        self.ask_for_checkpoint();
        *self.segments.write() = vec![self.new_segment(SegmentId::appended(offset))];
        self.epochs.write().extend(epochs, offset);
        for place in [&self.end, &self.synced, &self.start] {
            place.raise(offset);
        }
        self.set_high_watermark(offset);
        Ok(())
    }

    /// The leader epochs that overlap these offsets, each with its first offset.
    pub fn epochs_between(&self, from: Offset, until: Offset) -> Vec<(LeaderEpoch, Offset)> {
        self.epochs.read().between(from, until)
    }

    /// The end offset, and what the log knows there that its batches may no longer show, for [`adopt`](Self::adopt).
    pub fn memory(&self) -> (Offset, Vec<u8>) {
        let (writer, mut out) = (self.writer.lock(), Vec::new());
        out.put_i64(self.purged_before().0);
        writer.producers.encode(&mut out);
        self.transactions.read().markers.encode(&mut out);
        (self.end_offset(), out)
    }

    /// Takes in a leader's [`memory`](Self::memory), at the offset where it was taken.
    pub fn adopt(&self, memory: &[u8]) -> Result<(), AppendError> {
        let from = &mut Decoder(memory);
        let decoded = from.offset().zip(Producers::decode(from)).zip(Markers::decode(from));
        let ((purged, producers), markers) =
            decoded.ok_or_else(|| AppendError::Io("the leader's state is unreadable".into()))?;
        let mut writer = self.writer.lock();
        let has_new_markers = self.transactions.write().adopt(markers);
        if has_new_markers | writer.producers.adopt(producers) | self.purged_before.raise(purged) {
            self.ask_for_checkpoint();
        }
        // A leader that was cut back to nothing still has a memory, and no checkpoint names a log with no directory.
        if self.awaits_checkpoint() {
            self.create_dir(&mut writer).map_err(|error| AppendError::Io(error.to_string().into()))?;
        }
        Ok(())
    }

    /// Whether the log holds something that recovery cannot find by reading its batches. Until maintenance has
    /// taken a checkpoint, a crash may cut the log back past its synced offset.
    pub fn awaits_checkpoint(&self) -> bool {
        self.checkpoints_asked.load(SeqCst) > self.checkpoints_given.load(SeqCst)
    }

    fn ask_for_checkpoint(&self) {
        self.checkpoints_asked.fetch_add(1, SeqCst);
        self.mark_dirty();
    }

    /// Compaction keeps every tombstone and marker from this offset on, since some replica has yet to get it.
    pub fn set_replicated_offset(&self, offset: Offset) {
        self.replicated.set(offset);
    }

    /// Compaction has dropped tombstones or markers before this offset. A copy that ends before it may hold keys that
    /// they deleted, or transactions that they ended.
    pub fn purged_before(&self) -> Offset {
        self.purged_before.get()
    }
}
