//! What the application and the background tasks share, under one lock: the assigned partitions, the records
//! read ahead, and errors to report. It does no I/O.

mod scheduled;
mod slot;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::task::{Poll, Waker};

use anabranch_client::OffsetSpec;
use anabranch_record::BatchError;
use bytes::Bytes;

use self::slot::Allowance;
pub(crate) use self::slot::{Chunk, Place, Position, Slot, SlotId};
use crate::builder::Settings;
use crate::{Error, ErrorCode, Record, Result, StartFrom, TopicPartition};

const MAX_WAITING_ERRORS: usize = 64;

/// Who a commit comes from.
#[derive(Clone, Debug, Default)]
pub(crate) struct Identity {
    pub(crate) member_id: String,
    pub(crate) member_epoch: i32,
}

#[derive(Debug, Default)]
pub(crate) struct Buffer {
    pub(crate) slots: BTreeMap<SlotId, Slot>,
    pub(crate) ids: BTreeMap<TopicPartition, SlotId>,
    /// Partitions that may have records, in the order of their turns.
    ready: VecDeque<SlotId>,
    held: Vec<SlotId>,
    errors: VecDeque<Error>,
    pub(crate) identity: Identity,
    /// No partitions are on their way to this consumer.
    pub(crate) assignment_is_complete: bool,
    pub(crate) stop_at_end: bool,
    /// No more records will come.
    pub(crate) ended: bool,
    /// Why the records handed out cannot all be accounted for in a transaction, until the next rewind.
    pub(crate) must_rewind: Option<Error>,
    /// How often the application has asked for records.
    pub(crate) polls: u64,
    /// A scheduler takes the records, and says which are finished.
    scheduled: bool,
    /// A slot was restarted or removed since the scheduler last looked.
    changed: bool,
    waker: Option<Waker>,
    /// Whom to tell once the lock is released.
    pub(crate) signals: Signals,
}

#[derive(Debug, Default)]
pub(crate) struct Signals {
    pub(crate) application: Option<Waker>,
    /// A cursor or a position is needed, or no longer.
    pub(crate) fetcher: bool,
    /// A position was found, or a suspended partition's records were finished.
    pub(crate) progress: bool,
}

pub(crate) fn not_owned(partition: &TopicPartition) -> Error {
    Error::new(
        ErrorCode::PartitionNotOwned,
        format!("{partition} is not, or no longer, assigned to this consumer"),
    )
}

impl Buffer {
    pub(crate) fn new(stop_at_end: bool) -> Self {
        Self { stop_at_end, ..Self::default() }
    }

    fn add(&mut self, slot: Slot) -> SlotId {
        let id = slot.id;
        if let Some(replaced) = self.ids.insert(slot.partition.clone(), id) {
            self.slots.remove(&replaced);
        }
        self.slots.insert(id, slot);
        self.signals.fetcher = true;
        id
    }

    pub(crate) fn remove(&mut self, id: SlotId) -> Option<TopicPartition> {
        let slot = self.slots.remove(&id)?;
        self.ids.remove(&slot.partition);
        if slot.unaccounted || slot.held {
            self.must_rewind = Some(not_owned(&slot.partition));
        }
        self.announce_change();
        Some(slot.partition)
    }

    pub(crate) fn id_of(&self, partition: &TopicPartition) -> Result<SlotId> {
        self.ids.get(partition).copied().ok_or_else(|| not_owned(partition))
    }

    /// Changes a slot in a way that makes what it read ahead useless.
    pub(crate) fn restart(&mut self, id: SlotId, change: impl FnOnce(&mut Slot)) {
        if let Some(slot) = self.slots.get_mut(&id) {
            slot.discard();
            let before = slot.position;
            change(slot);
            slot.first_taken.take_if(|_| slot.position != before);
            if !slot.held {
                slot.finish();
            }
            self.announce_change();
        }
    }

    fn announce_change(&mut self) {
        self.signals.fetcher = true;
        self.signals.progress = true;
        self.changed = true;
        self.wake();
    }

    /// Puts a slot with no usable offset where the reset policy says. If the policy is to fail, `why` is reported.
    pub(crate) fn reset(&mut self, id: SlotId, settings: &Settings, why: Error) {
        // An idle lane may have no commit for long after its partition has one.
        let is_new_lane =
            |slot: &Slot| slot.stored_partition != slot.partition.partition() && slot.committed.is_none();
        let anchors = settings.anchors_starts() || self.slots.get(&id).is_some_and(is_new_lane);
        let (position, unanchored) = match settings.start_from {
            StartFrom::Earliest => (Position::Seeking(OffsetSpec::Earliest), false),
            StartFrom::Latest => (Position::Seeking(OffsetSpec::Latest), anchors),
            StartFrom::Fail => {
                self.report(why);
                (Position::Nowhere, false)
            }
        };
        self.restart(id, |slot| {
            slot.position = position;
            slot.unanchored = unanchored;
        });
    }

    /// Adds a slot. One that has no position starts from the group's offset or, with none, by the reset policy.
    pub(crate) fn start(&mut self, slot: Slot, settings: &Settings) -> SlotId {
        let placed = slot.position != Position::Nowhere;
        let committed = slot.committed;
        let partition = slot.partition.clone();
        let id = self.add(slot);
        match committed {
            _ if placed => {}
            Some(offset) => self.restart(id, |slot| slot.position = Position::At(Place::new(offset))),
            None => {
                let message = format!("there is no committed offset for {partition}");
                self.reset(id, settings, Error::new(ErrorCode::NoCommittedOffset, message));
            }
        }
        id
    }

    /// Takes a chunk from a slot's cursor. One from a cursor that has been replaced is dropped.
    pub(crate) fn receive(&mut self, id: SlotId, cursor: u64, mut chunk: Chunk, high_watermark: i64) {
        let Some(slot) = self.slots.get_mut(&id).filter(|slot| slot.cursor == Some(cursor)) else { return };
        slot.high_watermark = Some(high_watermark);
        if self.stop_at_end {
            slot.stop_at.get_or_insert(high_watermark);
        }
        if self.scheduled {
            // A record may wait long for its key, and must not keep alive what arrived for other partitions.
            chunk.batches = Bytes::copy_from_slice(&chunk.batches);
        }
        // Chunks with no batches take no credit, so they must not pile up.
        match slot.chunks.back_mut().filter(|_| chunk.batches.is_empty()) {
            Some(last) => last.next_offset = chunk.next_offset,
            None => slot.chunks.push_back(chunk),
        }
        if !std::mem::replace(&mut slot.queued, true) {
            self.ready.push_back(id);
        }
        self.wake();
    }

    /// Stops every partition's records at once, because the member has lost them.
    pub(crate) fn suspend_all(&mut self) {
        for id in Vec::from_iter(self.slots.keys().copied()) {
            self.restart(id, |slot| {
                slot.suspended = true;
                slot.lost = true;
            });
        }
    }

    /// Stops a partition until the application seeks, and tells it why.
    pub(crate) fn fail(&mut self, id: SlotId, error: Error) {
        self.restart(id, |slot| slot.failed = true);
        self.report(error);
    }

    pub(crate) fn report(&mut self, error: Error) {
        if self.errors.len() < MAX_WAITING_ERRORS {
            self.errors.push_back(error);
        }
        self.wake();
    }

    pub(crate) fn wake(&mut self) {
        self.signals.application = self.waker.take().or(self.signals.application.take());
    }

    pub(crate) fn knows_positions(&self) -> bool {
        self.slots
            .values()
            .all(|slot| slot.failed || !(slot.unanchored || matches!(slot.position, Position::Seeking(_))))
    }

    /// Whether there is anything that the application should be getting on with.
    pub(crate) fn has_work(&self) -> bool {
        let has_records = |slot: &Slot| slot.chunks.iter().any(|chunk| !chunk.batches.is_empty());
        self.slots.values().any(|slot| slot.held || has_records(slot))
    }

    /// Takes everything handed out so far as finished.
    #[inline]
    pub(crate) fn finish(&mut self) {
        self.polls += 1;
        while let Some(id) = self.held.pop() {
            if let Some(slot) = self.slots.get_mut(&id) {
                slot.finish();
                self.signals.progress |= slot.suspended || slot.unanchored;
            }
        }
    }

    /// Lets go of everything handed out so far without finishing it, so that it will be read again.
    pub(crate) fn abandon(&mut self) {
        self.held.clear();
        self.slots.values_mut().for_each(Slot::abandon);
        self.signals.progress = true;
    }

    /// Closes the cursor of a slot that has reached its stop, or has met a batch that cannot be read.
    fn stop_reading(&mut self, id: SlotId, outcome: Result<(), BatchError>) {
        let Err(error) = outcome else { return self.restart(id, |_| {}) };
        let slot = &self.slots[&id];
        let at = slot.place().map_or(0, |place| place.offset);
        let message = format!("cannot read {} at offset {at}: {error}", slot.partition);
        self.fail(id, Error::new(ErrorCode::CorruptBatch, message));
    }

    /// Whether every record that will ever come has been handed out.
    pub(crate) fn is_exhausted(&self) -> bool {
        self.ended || self.stop_at_end && self.assignment_is_complete && self.slots.values().all(Slot::at_end)
    }

    /// Hands out between one and `max` records, or says that there will be no more with `Ok(false)`.
    #[inline]
    pub(crate) fn poll(
        &mut self,
        max: usize,
        waker: &Waker,
        out: &mut impl FnMut(Record),
    ) -> Poll<Result<bool>> {
        self.finish();
        let records = if self.errors.is_empty() { max } else { 0 };
        let mut allowance = Allowance { records, taken: 0, opened_bytes: 0 };
        while allowance.wants_more() {
            let Some(id) = self.ready.pop_front() else { break };
            let Some(slot) = self.slots.get_mut(&id) else { continue };
            let outcome = slot.take(&mut allowance, out);
            slot.queued = !allowance.wants_more();
            if slot.queued && slot.holds_large_expansion() {
                // It keeps its turn, or every partition could come to hold such a batch at once.
                self.ready.push_front(id);
            } else if slot.queued {
                self.ready.push_back(id);
            }
            if slot.held {
                self.held.push(id);
            } else {
                slot.finish();
            }
            if outcome.is_err() || slot.has_reached_stop() {
                self.stop_reading(id, outcome);
            }
        }
        if allowance.taken > 0 {
            Poll::Ready(Ok(true))
        } else if let Some(error) = self.errors.pop_front() {
            Poll::Ready(Err(error))
        } else if self.is_exhausted() {
            Poll::Ready(Ok(false))
        } else {
            self.waker = Some(waker.clone());
            Poll::Pending
        }
    }
}
