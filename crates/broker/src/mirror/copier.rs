//! Copies one partition from a mirror's source, in one leader epoch. Its driver asks what it [wants](Copier::want),
//! gets that from the source, and hands it over.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use anabranch_api::internal::{MirrorPhase, SourceLoss};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::PartitionId;
use anabranch_cluster::config::TopicConfig;
use anabranch_record::{
    Batch, BatchError, BatchHeader, HEADER_LEN, LeaderEpoch, MAX_BATCH_BYTES, Offset, gap_fillers,
};
use bytes::Bytes;

use super::overlap::Overlap;
use super::{OpenTransaction, SplitBatch};
use crate::Replicas;
use crate::inbox::Wakers;
use crate::partition::{Leading, Partition};

/// How far a leader runs ahead of its high watermark. Further, and its followers would fall out of the ISR.
const MAX_UNCOMMITTED_BYTES: usize = 16 << 20;
/// It bounds the gap fillers of one append at 8 MiB.
const MAX_OFFSET: Offset = Offset(1 << 48);
/// A topic that keeps tombstones for less than this loses them to any reader that restarts. So that is only noted.
const MIN_TOMBSTONE_RETENTION_MS: i64 = 3_600_000;

/// What to ask the source for next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Want {
    /// The log start offset and the high watermark, by ListOffsets. A new leader's answer to that never goes back.
    Ends,
    /// Batches from this offset up to the last stable offset.
    Records(Offset),
    /// Nothing, until the replicas here have caught up.
    Nothing,
}

/// The source's answer to a fetch.
#[derive(Clone, Debug)]
pub struct SourceRecords {
    /// The offset that was asked for.
    pub offset: Offset,
    pub log_start_offset: Offset,
    pub last_stable_offset: Offset,
    pub high_watermark: Offset,
    /// The last may be cut short.
    pub batches: Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CopyError {
    /// To go on would give wrong records. It holds the reason and the remedy.
    Stop(String),
    /// Worth another try.
    Failed(Error),
}

impl From<Error> for CopyError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

#[derive(Debug)]
enum Stage {
    /// The source may have changed in any way.
    Unknown,
    Verifying(Overlap),
    Copying,
}

#[derive(Debug)]
pub struct Copier {
    replicas: Arc<Replicas>,
    partition: Arc<Partition>,
    epoch: LeaderEpoch,
    stage: Stage,
    /// Where our log ended after the last step. Another copier of it may still be finishing.
    end: Offset,
    source_start: Offset,
    source_end: Offset,
    wants_ends: bool,
    /// Where our log ended before the source was asked for its ends. Only that can be held against the answer.
    end_when_asked: Option<Offset>,
    /// A reader's offset that the next [`take_ends`](Self::take_ends) decides.
    doubted: Option<Offset>,
    /// Open transactions of which the source has no record left, so that it may have dropped their markers too.
    vanished: Vec<OpenTransaction>,
    /// Each append's end and size, until the high watermark passes it.
    uncommitted: VecDeque<(Offset, usize)>,
    last_step_ms: i64,
}

impl Copier {
    pub fn open(replicas: &Arc<Replicas>, id: PartitionId) -> Result<Self> {
        let partition = replicas.partition(id)?;
        let leading = partition.serving()?;
        let now_ms = replicas.clock.now_ms();
        partition.source.lock().begin(&partition, &leading, now_ms);
        Ok(Self {
            replicas: replicas.clone(),
            epoch: leading.epoch,
            stage: Stage::Unknown,
            end: partition.log.log_end_offset(),
            source_start: Offset::ZERO,
            source_end: Offset::ZERO,
            wants_ends: true,
            end_when_asked: None,
            doubted: None,
            vanished: Vec::new(),
            uncommitted: VecDeque::new(),
            last_step_ms: now_ms,
            partition,
        })
    }

    /// Whether this broker still leads in the copier's epoch. If not, it is of no more use.
    pub fn is_current(&self) -> bool {
        self.partition.as_leader(|leader| leader.epoch()) == Some(self.epoch)
    }

    /// Call it after any error, and whenever the source's leader or the connection to it is new.
    pub fn restart(&mut self) {
        self.stage = Stage::Unknown;
        self.wants_ends = true;
        self.partition.source.lock().is_verified = false;
    }

    /// As [`restart`](Self::restart). The mirror's status shows the problem until a step succeeds.
    pub fn fail(&mut self, problem: String) {
        self.restart();
        self.partition.source.lock().problem = problem;
    }

    /// It does no I/O.
    pub fn want(&mut self) -> Want {
        if self.doubted.is_none() {
            self.doubted = self.partition.source.lock().take_doubted();
        }
        if self.wants_ends || self.doubted.is_some() {
            self.end_when_asked.get_or_insert(self.partition.log.log_end_offset());
            return Want::Ends;
        }
        let high_watermark = self.partition.log.high_watermark();
        while self.uncommitted.pop_front_if(|(end, _)| *end <= high_watermark).is_some() {}
        if self.uncommitted.iter().map(|(_, bytes)| bytes).sum::<usize>() >= MAX_UNCOMMITTED_BYTES {
            return Want::Nothing;
        }
        Want::Records(self.fetch_offset())
    }

    fn fetch_offset(&self) -> Offset {
        match &self.stage {
            Stage::Verifying(overlap) => overlap.next.max(self.source_start),
            Stage::Unknown | Stage::Copying => self.end.max(self.source_start),
        }
    }

    /// The source has refused the offset as out of range.
    pub fn out_of_range(&mut self) {
        self.wants_ends = true;
    }

    /// Takes the answer to [`Want::Ends`]. It may wait for the disk.
    pub fn take_ends(&mut self, start: Offset, end: Offset) -> Result<(), CopyError> {
        let partition = self.partition.clone();
        let _same_role = partition.changing.lock();
        let leading = self.check_role()?;
        if !(Offset::ZERO..=end).contains(&start) || end > MAX_OFFSET {
            return Err(CopyError::Stop(format!(
                "the source gives {partition} the offsets {start} to {end}, and a mirror takes them up to 2^48"
            )));
        }
        let own_end = partition.log.log_end_offset();
        if self.end_when_asked.take() != Some(own_end) {
            self.restart();
            return Ok(());
        }
        if end < own_end {
            return Err(diverged(format_args!(
                "{partition} ends at offset {end} there, and at {own_end} here"
            )));
        }
        self.wants_ends = false;
        self.source_start = start;
        self.hear(end, &leading);
        if let Some(offset) = self.doubted.take() {
            if end < offset {
                partition.source.lock().refute(offset);
            }
            partition.notify_readers(&mut Wakers::default());
        }
        if matches!(self.stage, Stage::Unknown) || self.end != own_end {
            self.end = own_end;
            self.stage = Stage::Verifying(Overlap::of(&partition)?);
        }
        self.finish_step(Vec::new(), &leading)
    }

    /// Takes the answer to [`Want::Records`]. It waits for the disk.
    pub fn take_records(&mut self, records: SourceRecords) -> Result<(), CopyError> {
        let partition = self.partition.clone();
        let _same_role = partition.changing.lock();
        let leading = self.check_role()?;
        if self.wants_ends || records.offset != self.fetch_offset() {
            return Ok(());
        }
        if self.end != partition.log.log_end_offset() || self.may_have_lost_markers(&leading.config) {
            self.restart();
            return Ok(());
        }
        self.source_start = self.source_start.max(records.log_start_offset).min(MAX_OFFSET);
        // A new leader's high watermark may lag, which ListOffsets tells from a shorter log.
        self.wants_ends = records.high_watermark < self.end;
        self.hear(records.high_watermark.max(self.source_end), &leading);

        let mut batches = Vec::new();
        let split = self.split(&records, &leading, &mut batches);
        self.finish_step(batches, &leading).and(split)?;
        let stable = records.last_stable_offset;
        partition.source.lock().held_at =
            (self.end >= stable && stable < records.high_watermark).then_some(stable);
        Ok(())
    }

    /// The source has answered a fetch, and has nothing new for this partition. It does no I/O.
    pub fn take_nothing(&mut self) {
        if let Ok(leading) = self.partition.leading()
            && leading.epoch == self.epoch
        {
            self.hear(self.source_end, &leading);
        }
    }

    /// Whether [`follow_start`](Self::follow_start) has anything to do.
    pub fn has_start_to_follow(&self) -> bool {
        let log = &self.partition.log;
        matches!(self.stage, Stage::Copying)
            && self.source_start.min(log.high_watermark()) > log.log_start_offset()
    }

    /// Deletes the records that the source has deleted, as far as they are committed here. It waits for the disk.
    pub fn follow_start(&self) -> Result<()> {
        if self.has_start_to_follow() {
            let leading = self.check_role()?;
            self.replicas.trim_partition(&self.partition, self.source_start.min(leading.high_watermark))?;
        }
        Ok(())
    }

    fn check_role(&self) -> Result<Leading> {
        let partition = &self.partition;
        let leading = partition.serving()?;
        let image = self.replicas.image();
        let is_copied = leading.config.mirrored().is_some_and(|link| {
            let is_running = image.mirrors.get(&link.mirror).is_some_and(|mirror| !mirror.info.paused);
            is_running && link.phase() == MirrorPhase::Unspecified && link.stopped.is_empty()
        });
        if leading.epoch != self.epoch || !is_copied {
            let message = format!("broker {} no longer copies {partition}", self.replicas.id());
            return Err(Error::new(ErrorCode::NotLeader, message));
        }
        Ok(leading)
    }

    fn hear(&mut self, source_end: Offset, leading: &Leading) {
        self.source_end = source_end;
        let now_ms = self.replicas.clock.now_ms();
        self.partition.source.lock().hear(self.source_start, source_end, leading.high_watermark, now_ms);
    }

    /// Compaction drops a marker `delete.retention.ms` after the last record of its transaction.
    fn may_have_lost_markers(&self, config: &TopicConfig) -> bool {
        matches!(self.stage, Stage::Copying)
            && config.compact
            && self.replicas.clock.now_ms() - self.last_step_ms > config.delete_retention_ms.max(1000)
            && self.partition.log.has_open_transaction()
    }

    /// Checks the source's batches, and adds to `out` those that are to be appended.
    fn split(
        &mut self,
        records: &SourceRecords,
        leading: &Leading,
        out: &mut Vec<SplitBatch>,
    ) -> Result<(), CopyError> {
        let mut next = self.end;
        let mut rest = &records.batches[..];
        while let Some(batch) = self.next_batch(&mut rest, next)? {
            let mut header = *batch.header();
            if header.base_offset >= records.last_stable_offset {
                break;
            }
            if header.base_offset < next {
                let Stage::Verifying(overlap) = &mut self.stage else { return Err(self.differs(&header)) };
                if !overlap.agrees_with(batch) {
                    return Err(self.differs(&header));
                }
                continue;
            }
            self.finish_verifying();
            if header.base_offset > next {
                self.bridge(next..header.base_offset, leading, out)?;
            }
            self.vanished.retain(|open| open.producer != header.producer_id || !header.is_transactional());
            header.leader_epoch = self.epoch;
            // Another Anabranch numbers its markers, and those numbers would be taken for ours.
            if header.is_control() && header.base_sequence >= 0 {
                header.base_sequence = -1;
                header.update_crc(batch.body());
            }
            next = header.next_offset();
            out.push((header, records.batches.slice_ref(batch.body())));
        }
        Ok(())
    }

    /// Takes a whole batch off `rest`, if there is one. `near` is for messages.
    fn next_batch<'a>(&self, rest: &mut &'a [u8], near: Offset) -> Result<Option<Batch<'a>>, CopyError> {
        let partition = &self.partition;
        let corrupt = |error: BatchError| {
            let message = format!("the source sent {partition} damaged, near offset {near}: {error}");
            CopyError::Failed(Error::new(ErrorCode::CorruptBatch, message))
        };
        let header = match BatchHeader::parse(rest) {
            Err(BatchError::UnsupportedMagic(format @ (0 | 1))) => {
                return Err(CopyError::Stop(format!(
                    "the source stores {partition} in message format {format} near offset {near}, and a mirror takes \
                     only format 2, which Kafka has written since 0.11; delete the older records there, and resume"
                )));
            }
            Err(_) if rest.len() < HEADER_LEN => return Ok(None),
            header => header.map_err(corrupt)?,
        };
        if header.size() > MAX_BATCH_BYTES {
            return Err(CopyError::Stop(format!(
                "the batch at offset {} of {partition} has {} bytes, and none may have over 32 MiB; delete the records \
                 up to it at the source, and resume",
                header.base_offset,
                header.size()
            )));
        }
        let Some(bytes) = rest.split_off(..header.size()) else { return Ok(None) };
        let batch = Batch::parse(bytes).map_err(corrupt)?;
        batch.verify_crc().and(header.compression()).map_err(corrupt)?;
        if !(Offset::ZERO..=MAX_OFFSET).contains(&header.base_offset) {
            return Err(corrupt(BatchError::Corrupt("its base offset is out of range")));
        }
        Ok(Some(batch))
    }

    fn differs(&self, theirs: &BatchHeader) -> CopyError {
        diverged(format_args!(
            "the batch at offset {} of {} is not the one that was copied",
            theirs.base_offset, self.partition
        ))
    }

    fn finish_verifying(&mut self) {
        if let Stage::Verifying(overlap) = &mut self.stage {
            self.vanished = std::mem::take(&mut overlap.unseen);
            self.stage = Stage::Copying;
        }
    }

    /// Covers offsets for which the source has no batch.
    fn bridge(
        &mut self,
        gap: Range<Offset>,
        leading: &Leading,
        out: &mut Vec<SplitBatch>,
    ) -> Result<(), CopyError> {
        let partition = &self.partition;
        let now_ms = self.replicas.clock.now_ms();
        let mut view = partition.source.lock();
        let has_records = gap.start > Offset::ZERO;
        if has_records && gap.start < self.source_start {
            let first_offset = gap.start.0;
            let end_offset = self.source_start.0;
            view.loss = Some(SourceLoss { first_offset, end_offset, noticed_ms: now_ms });
            partition.note_loss(self.source_start);
            tracing::error!(
                "the source deleted offsets {first_offset} to {} of {partition} before they were copied",
                end_offset - 1
            );
            // Their markers may be among those, and none of their records will stay.
            self.vanished = OpenTransaction::all_in(&partition.log);
        } else if has_records && leading.config.compact {
            let config = &leading.config;
            let resumed_ms = config.mirror.as_ref().map_or(0, |link| link.resumed_ms);
            let behind_ms = now_ms - view.caught_up_ms().max(resumed_ms);
            if behind_ms > config.delete_retention_ms {
                view.note = format!(
                    "{partition} was behind for longer than delete.retention.ms, and may have keys that the source has deleted"
                );
            }
            if behind_ms > config.delete_retention_ms.max(MIN_TOMBSTONE_RETENTION_MS) {
                let remedy = "delete the topic here to copy it afresh, or resume the mirror to keep them";
                return Err(CopyError::Stop(format!("{}; {remedy}", view.note)));
            }
        }
        drop(view);

        // A marker that was dropped had one of these offsets.
        let aborted = self.vanished.len().min((gap.end - gap.start) as usize);
        let markers_from = gap.end - aborted as i64;
        out.extend(gap_fillers(gap.start..markers_from, self.epoch).map(|header| (header, Bytes::new())));
        for (open, place) in self.vanished.drain(..aborted).zip(0..) {
            out.push(open.abort_marker(markers_from + place, self.epoch, -1));
        }
        Ok(())
    }

    /// Appends `batches`, and does what the source's start calls for.
    fn finish_step(&mut self, mut batches: Vec<SplitBatch>, leading: &Leading) -> Result<(), CopyError> {
        if matches!(&self.stage, Stage::Verifying(overlap) if overlap.is_done() || self.source_start >= self.end)
        {
            self.finish_verifying();
        }
        // Only of an empty partition is the start sure to lie between two batches.
        if batches.is_empty() && self.source_start == self.source_end && self.end < self.source_start {
            self.bridge(self.end..self.source_start, leading, &mut batches)?;
        }
        if let Some((last, _)) = batches.last() {
            let bytes = batches.iter().map(|(header, _)| header.size()).sum();
            self.replicas.check_takes_appends(&self.partition, leading)?;
            self.replicas.admit(&self.partition, bytes)?;
            self.replicas.append_mirrored(&self.partition, &batches)?;
            self.end = last.next_offset();
            self.uncommitted.push_back((self.end, bytes));
        }
        self.last_step_ms = self.replicas.clock.now_ms();
        Ok(())
    }

    /// Call it after a fetch that went well in every way.
    pub fn succeed(&self) {
        let mut view = self.partition.source.lock();
        view.is_verified = matches!(self.stage, Stage::Copying);
        view.problem.clear();
    }
}

/// The source may change in any way before the next copier looks at it.
impl Drop for Copier {
    fn drop(&mut self) {
        self.restart();
    }
}

fn diverged(evidence: std::fmt::Arguments<'_>) -> CopyError {
    CopyError::Stop(format!(
        "the source's log has diverged from the copy, as after an unclean election: {evidence}; delete the topic here \
         to copy it afresh, or promote it with --force to keep the copy"
    ))
}
