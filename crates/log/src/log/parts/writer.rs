//! The state that appends change. Holding its lock means that no other append is in progress.

use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anabranch_record::{BatchHeader, Offset};

use crate::error::Result;
use crate::layout::SegmentId;
use crate::log::parts::epoch_files::EpochFiles;
use crate::producer::state::ProducerStateManager;
use crate::segment::Segment;
use crate::{AppendError, Log};

#[derive(Debug)]
pub(crate) struct Writer {
    producers: ProducerStateManager,
    /// The log's directory is created by the first write.
    has_dir: bool,
    epoch_files: EpochFiles,
}

impl Writer {
    pub(crate) fn new(producers: ProducerStateManager) -> Self {
        Self { producers, has_dir: false, epoch_files: EpochFiles::default() }
    }

    pub(crate) fn producers(&self) -> &ProducerStateManager {
        &self.producers
    }

    pub(crate) fn producers_mut(&mut self) -> &mut ProducerStateManager {
        &mut self.producers
    }

    pub(crate) fn has_dir(&self) -> bool {
        self.has_dir
    }

    /// For a log that recovery found.
    pub(crate) fn set_has_dir(&mut self) {
        self.has_dir = true;
    }

    pub(crate) fn epoch_files(&self) -> &EpochFiles {
        &self.epoch_files
    }

    /// Sets the leader epoch files that recovery found.
    pub(crate) fn set_epoch_files(&mut self, files: EpochFiles) {
        self.epoch_files = files;
    }

    /// Removes the files of the leader epochs that start before `offset`, once a checkpoint holds those epochs.
    pub(crate) fn remove_epoch_files_before(&mut self, log: &Log, offset: Offset) -> Result<()> {
        self.epoch_files.remove(log, |start| start < offset)
    }

    /// Rolls a new active segment, unless the current one is empty, and returns the active segment. This does no
    /// I/O.
    pub(crate) fn roll(&mut self, log: &Log) -> Arc<Segment> {
        let active = log.segments.active();
        let end = active.end();
        if end.position == 0 {
            return active;
        }
        let next = log.new_segment(SegmentId::appended(end.offset));
        log.segments.push(next.clone());
        log.mark_dirty();
        next
    }

    /// Writes batches at the end of `segment`. After a failure the file is as it was, or the log is offline.
    pub(crate) fn write(
        &mut self,
        log: &Log,
        segment: &Segment,
        headers: &[BatchHeader],
        bodies: &[&[u8]],
    ) -> Result<(), AppendError> {
        let encoded: Vec<_> = headers.iter().map(BatchHeader::encode).collect();
        let pairs = encoded.iter().zip(bodies);
        let mut parts: Vec<_> =
            pairs.flat_map(|(head, body)| [IoSlice::new(head), IoSlice::new(body)]).collect();
        let position = segment.size();
        let prepared = self.create_dir(log).and_then(|()| self.epoch_files.record(log, headers));
        let Err(error) = prepared.and_then(|()| segment.file.write(position, &mut parts)) else {
            return Ok(());
        };
        // Whole batches of a partial write would come back at the next recovery.
        if !error.is_out_of_descriptors()
            && let Err(stuck) = segment.file.truncate(position)
            && !(position == 0 && stuck.is_not_found())
        {
            return Err(AppendError::Offline(log.take_offline(&format_args!("{error}, and then {stuck}"))));
        }
        Err(if error.is_disk_full() {
            AppendError::DiskFull
        } else {
            AppendError::Io(error.to_string().into())
        })
    }

    pub(crate) fn create_dir(&mut self, log: &Log) -> Result<()> {
        if !self.has_dir {
            log.dir.create(&log.env)?;
            self.has_dir = true;
        }
        Ok(())
    }

    /// Applies batches that are already at the end of the active segment's file, and makes them readable. Recovery
    /// uses this too.
    pub(crate) fn publish(
        &mut self,
        log: &Log,
        segment: &Segment,
        headers: &[BatchHeader],
        bodies: &[&[u8]],
        now_ms: Option<i64>,
    ) {
        // This comes first, so that a checkpoint cannot skip a log whose new batches are already in the journal.
        log.mark_dirty();
        let now_ms = now_ms.and_then(|now_ms| log.env.append_clock.if_trusted(now_ms));
        let max_producers = log.env.options.max_producers_per_log;
        for (header, body) in headers.iter().zip(bodies) {
            self.producers.apply(header, now_ms, max_producers);
            if header.is_transactional() {
                let mut transactions = log.transactions.write();
                transactions.apply(header, body, now_ms);
                transactions.prune(log.high_watermark(), max_producers);
            }
            // Recent batches may go out with `sendfile`, which could not leave this one out.
            if header.is_gap_filler() {
                log.recent.expire_before(header.next_offset());
            }
            if log.latest_epoch() < Some(header.leader_epoch) {
                log.leader_epochs.write().apply(header);
            }
        }
        let mut state = segment.state.write();
        let before = state.end.position;
        assert!(state.end.offset == log.log_end_offset(), "only the last segment of {log:?} takes batches");
        headers.iter().for_each(|header| state.push(header));
        state.first_append_ms = state.first_append_ms.or(now_ms);
        state.last_append_ms = now_ms;
        if now_ms.is_none() {
            log.env.append_clock.note_missing_time();
        }
        // Under the lock, so that no sync can take the synced offset past the end offset.
        log.offsets.advance_log_end(state.end.offset);
        let bytes = state.end.position - before;
        drop(state);

        log.segments.count_append(bytes);
        log.env.appended_bytes.fetch_add(bytes, Relaxed);
    }
}
