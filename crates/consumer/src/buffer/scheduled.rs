//! The buffer as a scheduler uses it: it picks the partition to take from, and finishes records in its own time.

use std::task::{Poll, Waker};

use super::{Allowance, Buffer, Place, SlotId};
use crate::{Error, Record};

impl Buffer {
    /// From now on, records are taken with [`take_from`](Self::take_from) alone.
    pub(crate) fn hand_to_scheduler(&mut self) {
        self.finish();
        self.scheduled = true;
    }

    /// Ready while there is an arrival, a change or an error to take.
    pub(crate) fn poll_news(&mut self, waker: &Waker) -> Poll<()> {
        if self.changed || !self.ready.is_empty() || !self.errors.is_empty() {
            return Poll::Ready(());
        }
        self.waker = Some(waker.clone());
        Poll::Pending
    }

    /// Whether a slot may have been suspended or removed since the last call.
    pub(crate) fn take_change(&mut self) -> bool {
        std::mem::take(&mut self.changed)
    }

    pub(crate) fn take_error(&mut self) -> Option<Error> {
        self.errors.pop_front()
    }

    /// A slot for which something has come since it was last named here. One that is being taken away is never named
    /// again.
    pub(crate) fn take_arrival(&mut self) -> Option<SlotId> {
        while let Some(id) = self.ready.pop_front() {
            if let Some(slot) = self.slots.get_mut(&id) {
                slot.queued = false;
                if !slot.suspended && !slot.lost {
                    return Some(id);
                }
            }
        }
        None
    }

    /// A slot's next record. Its position moves past offsets that hold none, whether or not it finds one.
    pub(crate) fn take_from(&mut self, id: SlotId) -> Option<Record> {
        let slot = self.slots.get_mut(&id)?;
        let mut next = None;
        let mut allowance = Allowance { records: 1, taken: 0, opened_bytes: 0 };
        let outcome = slot.take(&mut allowance, &mut |record| next = Some(record));
        if !slot.held {
            slot.finish();
        }
        if outcome.is_err() || slot.cursor.is_some() && slot.has_reached_stop() {
            self.stop_reading(id, outcome);
        }
        next
    }

    /// Takes a slot's records as finished up to the one at `first_unfinished`, or with `None` all of them.
    pub(crate) fn finish_before(&mut self, id: SlotId, first_unfinished: Option<i64>) {
        let Some(slot) = self.slots.get_mut(&id) else { return };
        match first_unfinished {
            Some(offset) => slot.finished = Some(Place::new(offset)),
            None => {
                slot.finish();
                self.signals.progress |= slot.suspended || slot.unanchored;
            }
        }
    }

    /// Leaves a slot's unfinished records to its next owner.
    pub(crate) fn release(&mut self, id: SlotId) {
        if let Some(slot) = self.slots.get_mut(&id) {
            slot.abandon();
            self.signals.progress = true;
        }
    }
}
