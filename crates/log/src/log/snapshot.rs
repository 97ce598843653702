//! One log's entry in a checkpoint: all that recovery would otherwise have to read its segments for.

use std::sync::Arc;

use anabranch_record::Offset;
use bytes::BufMut;

use crate::Log;
use crate::codec::{Decoder, put_optional};
use crate::error::Result;
use crate::layout::SegmentId;
use crate::log::flush;
use crate::log::parts::cleaner_state::CleanerProgress;
use crate::log::parts::epoch_cache::LeaderEpochCache;
use crate::producer::state::ProducerStateManager;
use crate::producer::transactions::TransactionState;
use crate::segment::index::{Index, Mark};
use crate::segment::{Segment, SegmentState};

/// How many of the active segment's written marks stay in memory, for readers just behind the end.
const ACTIVE_MARKS_KEPT: u64 = 32;

#[derive(Debug)]
pub(crate) struct LogSnapshot {
    pub(crate) start: Offset,
    pub(crate) high_watermark: Offset,
    /// Never empty. The end of the last is the point that the log is synced through.
    pub(crate) segments: Vec<SegmentSnapshot>,
    pub(crate) epochs: LeaderEpochCache,
    pub(crate) producers: ProducerStateManager,
    pub(crate) compaction: CleanerProgress,
    pub(crate) journal_from: u64,
    pub(crate) tombstones_removed_before: Offset,
    pub(crate) transactions: TransactionState,
}

/// A snapshot, ready for a checkpoint.
#[derive(Debug)]
pub(crate) struct EncodedSnapshot {
    pub(crate) encoded: Vec<u8>,
    /// The base of its last segment.
    pub(crate) active: Offset,
    /// The pages of aborted transactions that only older snapshots list.
    pub(crate) obsolete_pages: Vec<Offset>,
}

#[derive(Debug)]
pub(crate) struct SegmentSnapshot {
    pub(crate) id: SegmentId,
    pub(crate) end: Mark,
    marks: u64,
    last_mark: Option<Mark>,
    first_append_ms: Option<i64>,
    last_append_ms: Option<i64>,
}

impl SegmentSnapshot {
    fn new(id: SegmentId, state: &SegmentState) -> Self {
        Self {
            id,
            end: state.end,
            marks: state.index.len(),
            last_mark: state.index.recent.last().copied(),
            first_append_ms: state.first_append_ms,
            last_append_ms: state.last_append_ms,
        }
    }

    pub(crate) fn state(&self) -> SegmentState {
        SegmentState {
            end: self.end,
            synced: self.end,
            flushed: self.end.position,
            index: Index::on_file(self.marks, self.last_mark),
            first_append_ms: self.first_append_ms,
            last_append_ms: self.last_append_ms,
        }
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.put_i64(self.id.base.0);
        out.put_u32(self.id.generation);
        self.end.encode(out);
        out.put_u64(self.marks);
        self.last_mark.iter().for_each(|mark| mark.encode(out));
        put_optional(out, self.first_append_ms);
        put_optional(out, self.last_append_ms);
    }

    fn decode(from: &mut Decoder<'_>) -> Option<Self> {
        let id = SegmentId { base: from.offset()?, generation: from.u32()? };
        let end = Mark::decode(from)?;
        let marks = from.u64()?;
        let last_mark = if marks > 0 { Some(Mark::decode(from)?) } else { None };
        Some(Self {
            id,
            end,
            marks,
            last_mark,
            first_append_ms: from.optional()?,
            last_append_ms: from.optional()?,
        })
    }
}

impl LogSnapshot {
    /// A log that never held a record.
    pub(crate) fn empty() -> Self {
        let first =
            SegmentSnapshot::new(SegmentId::appended(Offset::ZERO), &SegmentState::empty(Offset::ZERO));
        Self {
            start: Offset::ZERO,
            high_watermark: Offset::ZERO,
            segments: vec![first],
            epochs: LeaderEpochCache::default(),
            producers: ProducerStateManager::default(),
            compaction: CleanerProgress::default(),
            journal_from: 0,
            tombstones_removed_before: Offset::ZERO,
            transactions: TransactionState::default(),
        }
    }

    pub(crate) fn last_segment(&self) -> &SegmentSnapshot {
        self.segments.last().expect("a snapshot has a segment")
    }

    fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_i64(self.start.0);
        out.put_i64(self.high_watermark.0);
        out.put_u32(self.segments.len() as u32);
        self.segments.iter().for_each(|segment| segment.encode(&mut out));
        self.epochs.encode(&mut out);
        self.producers.encode(&mut out);
        self.compaction.encode(&mut out);
        // Most logs have never been cut, never lost a tombstone and never held a transaction, and leave these out.
        let has_transactions = self.transactions.is_used();
        if has_transactions || self.journal_from != 0 || self.tombstones_removed_before != Offset::ZERO {
            out.put_u64(self.journal_from);
            out.put_i64(self.tombstones_removed_before.0);
        }
        if has_transactions {
            self.transactions.encode(&mut out);
        }
        out.shrink_to_fit();
        out
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let from = &mut Decoder(bytes);
        Some(Self {
            start: from.offset()?,
            high_watermark: from.offset()?,
            segments: from.list(SegmentSnapshot::decode).filter(|segments: &Vec<_>| !segments.is_empty())?,
            epochs: LeaderEpochCache::decode(from)?,
            producers: ProducerStateManager::decode(from)?,
            compaction: CleanerProgress::decode(from)?,
            journal_from: from.u64().unwrap_or(0),
            tombstones_removed_before: from.offset().unwrap_or(Offset::ZERO),
            transactions: if from.0.is_empty() {
                TransactionState::default()
            } else {
                TransactionState::decode(from)?
            },
        })
    }
}

/// Takes a snapshot and makes what it describes durable. Returns `None` if the log never held a record.
pub(crate) fn save(log: &Log) -> Result<Option<EncodedSnapshot>> {
    log.checkpoint.clear_dirty();
    let (snapshot, segments) = capture(log);
    if snapshot.last_segment().end.offset == Offset::ZERO && !log.writer.lock().has_dir() {
        return Ok(None);
    }
    // Recovery takes a log that the checkpoint names, and that has no directory, for a lost one.
    let flushed =
        flush::flush(log).and_then(|()| log.dir.sync_creation(&log.env).map_err(|error| log.fail(error)));
    flushed.inspect_err(|_| log.mark_dirty())?;
    let active = snapshot.last_segment().id;
    let end = snapshot.last_segment().end.offset;
    assert!(end <= log.synced_offset(), "a checkpoint of {log:?} names only what is durable");
    assert!(snapshot.high_watermark <= end, "the high watermark of {log:?} is past its end");
    assert!(
        snapshot.segments.is_sorted_by(|one, next| one.end.offset <= next.id.base),
        "the segments of {log:?} overlap"
    );
    for (segment, saved) in segments.iter().zip(&snapshot.segments) {
        // On failure the marks stay in memory, and after a restart they are rebuilt.
        let _ = segment.write_index(saved.marks, if saved.id == active { ACTIVE_MARKS_KEPT } else { 1 });
    }
    let encoded = snapshot.encode();
    Ok(Some(EncodedSnapshot {
        encoded,
        active: active.base,
        obsolete_pages: snapshot.transactions.aborted().obsolete_pages().to_vec(),
    }))
}

fn capture(log: &Log) -> (LogSnapshot, Vec<Arc<Segment>>) {
    let writer = log.writer.lock();
    // Together, since compaction changes both at once.
    let transactions = log.transactions.read();
    let segments = log.segments.read().clone();
    let snapshot = LogSnapshot {
        start: log.log_start_offset(),
        high_watermark: log.high_watermark(),
        segments: segments.iter().map(|s| SegmentSnapshot::new(s.id, &s.state.read())).collect(),
        epochs: log.leader_epochs.read().clone(),
        producers: writer.producers().clone(),
        compaction: log.cleaner.progress(),
        journal_from: log.checkpoint.journal_from(),
        tombstones_removed_before: log.tombstones_removed_before(),
        transactions: transactions.clone(),
    };
    (snapshot, segments)
}
