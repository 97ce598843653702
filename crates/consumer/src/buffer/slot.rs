//! One assigned partition: where it stands, and the batches that are waiting for the application.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anabranch_api::TopicId;
use anabranch_client::OffsetSpec;
use anabranch_record::{BatchError, MAX_EXPANDED_BATCH_BYTES, Records};
use bytes::{Buf, Bytes};

use crate::credit::Loan;
use crate::record::Source;
use crate::{Record, TopicPartition};

/// Names one spell of owning a partition. No consumer in this process ever has it again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SlotId(u64);

impl SlotId {
    /// For a share group's records, whose partition nobody owns.
    pub(crate) const NONE: Self = Self(u64::MAX);

    pub(crate) fn next() -> Self {
        static SLOTS: AtomicU64 = AtomicU64::new(0);
        Self(SLOTS.fetch_add(1, Ordering::Relaxed))
    }
}

/// What one call may still hand out. Credit counts compressed bytes, so expanding needs a bound of its own.
#[derive(Debug)]
pub(crate) struct Allowance {
    pub(crate) records: usize,
    pub(crate) taken: usize,
    pub(crate) opened_bytes: usize,
}

impl Allowance {
    const MAX_OPENED_BYTES: usize = 4 << 20;

    #[inline]
    pub(crate) fn wants_more(&self) -> bool {
        self.taken < self.records && (self.taken == 0 || self.opened_bytes < Self::MAX_OPENED_BYTES)
    }
}

/// The next offset that the application gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Position {
    /// It has to be asked of the leader.
    Seeking(OffsetSpec),
    At(Place),
    /// There is nowhere to read from until the application seeks.
    Nowhere,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) offset: i64,
    /// Of the record before `offset`, if we read it.
    pub(crate) leader_epoch: Option<i32>,
}

impl Place {
    pub(crate) fn new(offset: i64) -> Self {
        Self { offset, leader_epoch: None }
    }
}

#[derive(Debug)]
pub(crate) struct Chunk {
    /// The whole batches that have not been opened.
    pub(crate) batches: Bytes,
    pub(crate) next_offset: i64,
    pub(crate) loan: Loan,
}

#[derive(Debug)]
pub(crate) struct Slot {
    pub(crate) id: SlotId,
    pub(crate) partition: TopicPartition,
    pub(crate) topic_id: TopicId,
    /// The partition that stores its records, which is another if the group gave us a lane.
    pub(crate) stored_partition: i32,
    /// The member epoch at which the group gave it to us.
    pub(crate) assigned_epoch: i32,
    pub(crate) position: Position,
    /// The application has finished with everything before this.
    pub(crate) finished: Option<Place>,
    pub(crate) committed: Option<i64>,
    /// The next owner would not choose its start again, so nothing is read until that is committed.
    pub(crate) unanchored: bool,
    /// The last start that was committed for that reason.
    pub(crate) anchor: i64,
    pub(crate) paused: bool,
    /// A rebalance is starting it or taking it away.
    pub(crate) suspended: bool,
    /// The group may have given it to another member already.
    pub(crate) lost: bool,
    /// The scheduler has no room for its records, and it must leave the broker's credit to the others.
    pub(crate) throttled: bool,
    /// Its reading failed in a way that a retry cannot mend. A seek starts it again.
    pub(crate) failed: bool,
    /// The application holds records of it that are not finished.
    pub(crate) held: bool,
    /// The first record that it has handed out since its position was last set.
    pub(crate) first_taken: Option<i64>,
    /// It has handed out records since its offset was last taken for a transaction.
    pub(crate) unaccounted: bool,
    /// It is in the buffer's queue of partitions that have something to read.
    pub(crate) queued: bool,
    pub(crate) high_watermark: Option<i64>,
    /// Where reading ends, for a consumer that stops at the end.
    pub(crate) stop_at: Option<i64>,
    /// The cursor that feeds it.
    pub(crate) cursor: Option<u64>,
    pub(crate) chunks: VecDeque<Chunk>,
    /// The batch being read, and the position of its next record.
    open: Option<(Arc<Source>, usize)>,
}

impl Slot {
    pub(crate) fn new(partition: TopicPartition, topic_id: TopicId, position: Position) -> Self {
        let mut slot = Self {
            id: SlotId::next(),
            stored_partition: partition.partition(),
            partition,
            topic_id,
            assigned_epoch: 0,
            position,
            finished: None,
            committed: None,
            unanchored: false,
            anchor: 0,
            paused: false,
            suspended: false,
            lost: false,
            throttled: false,
            failed: false,
            held: false,
            first_taken: None,
            unaccounted: false,
            queued: false,
            high_watermark: None,
            stop_at: None,
            cursor: None,
            chunks: VecDeque::new(),
            open: None,
        };
        slot.finish();
        slot
    }

    pub(crate) fn place(&self) -> Option<Place> {
        if let Position::At(place) = self.position { Some(place) } else { None }
    }

    /// Takes everything that was handed out as finished.
    #[inline]
    pub(crate) fn finish(&mut self) {
        self.held = false;
        self.finished = self.place();
    }

    /// Goes back to the first record that was handed out and is not finished, if there is one.
    pub(crate) fn abandon(&mut self) {
        if std::mem::take(&mut self.held) {
            self.position = self.finished.map_or(Position::Nowhere, Position::At);
            self.discard();
        }
    }

    /// A chunk keeps its credit until its last batch has been read to the end.
    pub(crate) fn uses_credit(&self) -> bool {
        self.chunks.iter().any(|chunk| !chunk.loan.is_empty())
    }

    #[inline]
    pub(crate) fn has_reached_stop(&self) -> bool {
        self.stop_at.is_some() && self.at_end()
    }

    pub(crate) fn at_end(&self) -> bool {
        let reached = self.place().zip(self.stop_at).is_some_and(|(place, end)| place.offset >= end);
        reached || self.failed || self.position == Position::Nowhere
    }

    /// Where a new cursor should start, if it needs one.
    pub(crate) fn wants_cursor_at(&self) -> Option<i64> {
        let waits = self.paused || self.suspended || self.throttled || self.unanchored;
        let wanted = self.cursor.is_none() && !waits && !self.at_end();
        let place = self.place().filter(|_| wanted)?;
        Some(self.chunks.back().map_or(place.offset, |chunk| chunk.next_offset))
    }

    /// Whether it is partway through a batch that took much more memory than credit.
    pub(crate) fn holds_large_expansion(&self) -> bool {
        const LARGE_BYTES: usize = 1 << 20;
        let large = |records: &Records| records.end_position() > LARGE_BYTES.max(records.header().size());
        self.open.as_ref().is_some_and(|(source, _)| large(&source.records))
    }

    /// Drops what was read ahead, and the cursor that would add to it.
    pub(crate) fn discard(&mut self) {
        self.cursor = None;
        self.open = None;
        self.chunks.clear();
    }

    /// Hands out records until the allowance is used up, or it has no more for now.
    #[inline]
    pub(crate) fn take(
        &mut self,
        allowance: &mut Allowance,
        out: &mut impl FnMut(Record),
    ) -> Result<(), BatchError> {
        let Position::At(place) = &mut self.position else { return Ok(()) };
        let stop_at = self.stop_at.unwrap_or(i64::MAX);
        while allowance.wants_more() && place.offset < stop_at {
            if let Some((source, position)) = &mut self.open {
                let records = &source.records;
                while allowance.taken < allowance.records && *position < records.end_position() {
                    let (record, next) = records.read_at(*position)?;
                    if record.offset.0 >= stop_at {
                        place.offset = stop_at;
                        return Ok(());
                    }
                    if record.offset.0 >= place.offset {
                        out(Record::new(source, *position, &record));
                        self.held = true;
                        allowance.taken += 1;
                        self.unaccounted = true;
                        self.first_taken.get_or_insert(record.offset.0);
                        *place = Place {
                            offset: record.offset.0 + 1,
                            leader_epoch: Some(records.header().leader_epoch.0),
                        };
                    }
                    *position = next;
                }
                if *position >= records.end_position() {
                    self.open = None;
                }
                continue;
            }
            let Some(chunk) = self.chunks.front_mut() else { break };
            if chunk.batches.is_empty() {
                // Offsets that have no record for us are behind us too. The last record's epoch may have ended among
                // them, and Kafka's clients would take a commit with that epoch for a sign of truncation.
                if chunk.next_offset.min(stop_at) > place.offset {
                    *place = Place::new(chunk.next_offset.min(stop_at));
                }
                self.chunks.pop_front();
                continue;
            }
            let records = Records::decode(chunk.batches.clone(), MAX_EXPANDED_BATCH_BYTES)?;
            chunk.batches.advance(records.header().size());
            allowance.opened_bytes += records.end_position();
            if !records.header().is_control() {
                self.open =
                    Some((Arc::new(Source { partition: self.partition.clone(), slot: self.id, records }), 0));
            }
        }
        Ok(())
    }
}
