//! Appends a leader's batches: admits them, stamps their headers, and writes them in one call.

use std::io::IoSlice;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use anabranch_record::{BatchHeader, LeaderEpoch, Marker, Offset, ValidBatch};

use crate::error::{Context, Result};
use crate::log::Writer;
use crate::producers::Admission;
use crate::segment::Segment;
use crate::{AppendError, Log};

/// Who appends, and when.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AppendContext {
    pub leader_epoch: LeaderEpoch,
    pub now_ms: i64,
    /// The epoch of a writer that claims partitions. It is refused if the log holds a higher claim.
    pub writer_epoch: Option<i32>,
}

/// Where a batch is in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Appended {
    pub base_offset: Offset,
    pub last_offset: Offset,
    /// The batch was a retry, and these are the original's offsets. The original may not be synced yet.
    pub duplicate: bool,
    /// The records' timestamp, if the log set it.
    pub log_append_time: Option<i64>,
}

impl Log {
    /// Appends batches in order with one write, and gives one result for each. A refused batch does not
    /// stop those behind it. What was appended can be read at once, and is durable after a sync.
    ///
    /// A marker comes alone. Whether a batch may open a transaction is for the caller to check.
    pub fn append(
        &self,
        batches: &[ValidBatch],
        context: AppendContext,
    ) -> Vec<Result<Appended, AppendError>> {
        let mut writer = self.writer.lock();
        if let Err(error) = self.check_writable(context.leader_epoch) {
            return vec![Err(error); batches.len()];
        }
        let config = self.config();
        let old_end = self.end_offset();
        let mut next = old_end;
        let transactions = self.transactions.read();
        let mut admission = Admission::new(&writer.producers, &transactions, batches.len());
        let mut bodies = Vec::with_capacity(batches.len());
        let admit = |batch| {
            let header = stamp(batch, next, context, config.log_append_time);
            let appended = match Marker::parse(&header, ValidBatch::body(batch)) {
                Some(marker) => admission.admit_marker(header, &marker)?,
                None => admission.admit(header, context.writer_epoch)?,
            };
            if !appended.duplicate {
                next = header.next_offset();
                bodies.push(ValidBatch::body(batch));
            }
            Ok(appended)
        };
        let mut results: Vec<_> = batches.iter().map(admit).collect();
        let headers = admission.admitted;
        drop(transactions);
        if headers.is_empty() {
            return results;
        }

        let bytes: u64 = headers.iter().map(|header| header.size() as u64).sum();
        let mut segment = self.active();
        if segment.size() + bytes > config.segment_bytes {
            segment = self.roll(&mut writer);
        }
        match self.write(&mut writer, &segment, &headers, &bodies) {
            Ok(()) => self.publish(&mut writer, &segment, &headers, &bodies, Some(context.now_ms)),
            Err(error) => {
                let unwritten =
                    results.iter_mut().filter(|r| r.as_ref().is_ok_and(|r| r.base_offset >= old_end));
                unwritten.for_each(|result| *result = Err(error.clone()));
            }
        }
        results
    }

    pub(crate) fn check_writable(&self, got: LeaderEpoch) -> Result<(), AppendError> {
        if let Some(reason) = self.offline_reason() {
            return Err(AppendError::Offline(reason));
        }
        match self.latest_epoch() {
            Some(current) if got < current => Err(AppendError::StaleLeaderEpoch { current, got }),
            _ => Ok(()),
        }
    }

    pub(crate) fn write(
        &self,
        writer: &mut Writer,
        segment: &Segment,
        headers: &[BatchHeader],
        bodies: &[&[u8]],
    ) -> Result<(), AppendError> {
        let encoded: Vec<_> = headers.iter().map(BatchHeader::encode).collect();
        let pairs = encoded.iter().zip(bodies);
        let mut parts: Vec<_> =
            pairs.flat_map(|(head, body)| [IoSlice::new(head), IoSlice::new(body)]).collect();
        let position = segment.size();
        let prepared =
            self.create_dir(writer).and_then(|()| self.record_epochs(&mut writer.epoch_files, headers));
        let Err(error) = prepared.and_then(|()| segment.file.write(position, &mut parts)) else {
            return Ok(());
        };
        // Whole batches of a partial write would come back at the next recovery.
        if !error.is_out_of_descriptors()
            && let Err(stuck) = segment.file.truncate(position)
            && !(position == 0 && stuck.is_not_found())
        {
            return Err(AppendError::Offline(self.take_offline(&format_args!("{error}, and then {stuck}"))));
        }
        Err(if error.is_disk_full() {
            AppendError::DiskFull
        } else {
            AppendError::Io(error.to_string().into())
        })
    }

    pub(crate) fn create_dir(&self, writer: &mut Writer) -> Result<()> {
        if !writer.has_dir {
            self.root.disk.create_dir(self.dir()).context("create", self.dir())?;
            self.unsynced_creation.store(self.root.note_change(), SeqCst);
            writer.has_dir = true;
        }
        Ok(())
    }

    /// Takes in batches that are at the end of the active segment's file. Recovery comes this way too.
    pub(crate) fn publish(
        &self,
        writer: &mut Writer,
        segment: &Segment,
        headers: &[BatchHeader],
        bodies: &[&[u8]],
        now_ms: Option<i64>,
    ) {
        // First, so that a checkpoint cannot pass over a log whose new batches are already in the journal.
        self.mark_dirty();
        let now_ms = now_ms.and_then(|now_ms| self.root.dating.believe(now_ms));
        let max_producers = self.root.options.max_producers_per_log;
        for (header, body) in headers.iter().zip(bodies) {
            writer.producers.apply(header, now_ms, max_producers);
            if header.is_transactional() {
                let mut transactions = self.transactions.write();
                transactions.apply(header, body, now_ms);
                transactions.settle(self.high_watermark(), max_producers);
            }
            if self.latest_epoch() < Some(header.leader_epoch) {
                self.epochs.write().apply(header);
            }
        }
        let mut state = segment.state.write();
        let before = state.end.position;
        assert!(state.end.offset == self.end_offset(), "only the last segment of {self:?} takes batches");
        headers.iter().for_each(|header| state.push(header));
        state.first_append_ms = state.first_append_ms.or(now_ms);
        state.last_append_ms = now_ms;
        if now_ms.is_none() {
            self.root.dating.note_undated();
        }
        // Under the lock, so that no sync can take the synced offset past the end offset.
        self.end.raise(state.end.offset);
        let bytes = state.end.position - before;
        drop(state);

        self.size.fetch_add(bytes, SeqCst);
        self.root.appended_bytes.fetch_add(bytes, Relaxed);
    }
}

fn stamp(
    batch: &ValidBatch,
    base_offset: Offset,
    context: AppendContext,
    log_append_time: bool,
) -> BatchHeader {
    let mut header = BatchHeader { base_offset, leader_epoch: context.leader_epoch, ..*batch.header() };
    if log_append_time {
        header.attributes |= BatchHeader::LOG_APPEND_TIME;
        header.max_timestamp = context.now_ms;
        header.update_crc(batch.body());
    }
    header
}
