//! A leader's part in a mirror, with no socket or clock: copying a partition, and ending that for its promotion.
//!
//! `docs/internals/mirrors.md` has the rules and their reasons.

mod copier;
mod overlap;
mod sealing;
mod source_view;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anabranch_api::internal::{MirrorProgress, SealedLog};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::PartitionId;
use anabranch_log::Log;
use anabranch_record::{BatchHeader, HEADER_LEN, LeaderEpoch, Marker, Offset, ProducerEpoch, ProducerId};
use bytes::Bytes;

pub use self::copier::{Copier, CopyError, SourceRecords, Want};
pub(crate) use self::source_view::SourceView;
use crate::inbox::Wakers;
use crate::partition::Partition;
use crate::{Broker, Replicas, errors};

/// The coordinator epoch of the markers that a mirror makes itself.
const NO_COORDINATOR: i32 = -1;

/// A batch's header, and the bytes after it.
pub(crate) type SplitBatch = (BatchHeader, Bytes);

/// A transaction that has no marker in the log.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OpenTransaction {
    producer: ProducerId,
    epoch: ProducerEpoch,
    first_offset: Offset,
}

impl OpenTransaction {
    pub(crate) fn all_in(log: &Log) -> Vec<Self> {
        let producers = if log.has_open_transaction() { log.active_producers() } else { Vec::new() };
        let open = producers.into_iter().filter_map(|status| {
            let open = status.open?;
            Some(Self { producer: status.id, epoch: open.epoch, first_offset: open.first_offset })
        });
        open.collect()
    }

    pub(crate) fn abort_marker(
        &self,
        base_offset: Offset,
        leader_epoch: LeaderEpoch,
        timestamp: i64,
    ) -> SplitBatch {
        let Self { producer, epoch, .. } = *self;
        let marker =
            Marker { producer, epoch, number: None, commits: false, coordinator_epoch: NO_COORDINATOR };
        let batch = marker.to_batch(timestamp);
        (BatchHeader { base_offset, leader_epoch, ..*batch.header() }, batch.bytes().slice(HEADER_LEN..))
    }
}

impl Replicas {
    /// Appends batches that follow the log's end, with `changing` held.
    pub(crate) fn append_mirrored(&self, partition: &Arc<Partition>, batches: &[SplitBatch]) -> Result<()> {
        if batches.is_empty() {
            return Ok(());
        }
        let appended = partition.log.append_mirrored(batches, self.clock.now_ms());
        appended.map_err(|error| partition.explain(errors::from_append(error)))?;
        let bytes: usize = batches.iter().map(|(_, body)| HEADER_LEN + body.len()).sum();
        partition.unreported.written.fetch_add(bytes as u64, Ordering::Relaxed);
        if partition.appended(std::iter::empty(), &mut Wakers::default()) {
            self.queue_syncs(vec![partition.clone()]);
        } else {
            self.write_behind_if_due(partition);
        }
        Ok(())
    }

    /// How far a mirrored partition that this broker leads has got.
    pub fn mirror_progress(&self, id: PartitionId) -> Result<MirrorProgress> {
        let partition = self.partition(id)?;
        let log = &partition.log;
        let leading = partition.serving()?;
        let mut view = partition.source.lock();
        let now_ms = self.clock.now_ms();
        view.begin(&partition, &leading, now_ms);
        let mut progress = view.progress(&partition, &leading, now_ms);
        progress.partition = Some(id.into());
        progress.log_start_offset = log.log_start_offset().0;
        let sealed = view.sealed;
        drop(view);

        let end_offset = log.log_end_offset();
        if let Some(sealed) = sealed
            && leading.high_watermark == end_offset
            && !log.has_open_transaction()
        {
            progress.sealed = Some(SealedLog {
                leader_epoch: leading.epoch.0,
                end_offset: end_offset.0,
                copied_end_offset: sealed.copied_end.0,
                aborted_from: sealed.aborted_from.map(|offset| offset.0),
                max_producer_id: log.active_producers().last().map_or(-1, |last| last.id.0),
            });
        }
        Ok(progress)
    }
}

impl Broker {
    /// For the tasks that run this broker's part of the mirrors.
    pub fn replicas(&self) -> &Arc<Replicas> {
        &self.inner.replicas
    }
}

impl Partition {
    /// The mirror's source deleted the records before `end`, and some had not been copied.
    pub(crate) fn note_loss(&self, end: Offset) {
        self.lost_before.fetch_max(end.0, Ordering::Relaxed);
    }

    /// Whether a reader at `offset` would pass over lost records. The log cannot tell them from a gap.
    pub(crate) fn has_lost_after(&self, offset: Offset) -> bool {
        let end = Offset(self.lost_before.load(Ordering::Relaxed));
        (Offset::ZERO..end).contains(&offset) && end <= self.log.high_watermark()
    }

    /// Decides about a read that the log alone would answer wrongly. Returns whether it is to wait for the mirror.
    pub(crate) fn awaits_mirror(&self, offset: Offset) -> Result<bool> {
        if self.has_lost_after(offset) {
            let message = format!("the mirror's source has deleted offset {offset} of {self}");
            return Err(Error::new(ErrorCode::OffsetOutOfRange, message));
        }
        Ok(offset > self.log.log_end_offset() && self.source.lock().may_have(offset))
    }
}
