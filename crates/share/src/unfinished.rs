//! The records that a share group has yet to finish, each in one state, and in its key's queue.

use std::collections::{BTreeSet, HashMap, VecDeque};

use anabranch_api::internal::DeadLetterCause;

use crate::offset_set::OffsetSet;
use crate::{LockId, ScannedRecord, chunks};

/// Finished entries are swept out once they are most of the table, and at least this many.
const MIN_SWEEP: usize = 4096;
/// It keeps a write within what a coordinator takes.
const CHUNKS_PER_WRITE: usize = 5000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// It is known from the stored state, and has not been read from the log again.
    Unread,
    /// An earlier record of its key is unfinished.
    Blocked,
    /// Its `due_ms` has not come.
    Delayed,
    Available,
    Acquired(LockId),
    /// It waits to be written to the dead-letter topic. Kafka calls this archiving.
    DeadLetter,
    Finished,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub(crate) offset: i64,
    state: State,
    /// The deliveries that have ended, so not the one in flight.
    pub(crate) delivery_count: u16,
    pub(crate) due_ms: i64,
    pub(crate) dead_letter_cause: DeadLetterCause,
    pub(crate) bytes: u32,
    pub(crate) starts_batch: bool,
    /// It is in the queue of `key_hash`.
    is_queued: bool,
    key_hash: u64,
    /// The offset of the next record in that queue, or 0.
    next_of_key: i64,
}

impl Entry {
    pub(crate) fn unread(offset: i64) -> Self {
        Self {
            offset,
            state: State::Unread,
            delivery_count: 0,
            due_ms: 0,
            dead_letter_cause: DeadLetterCause::Unspecified,
            bytes: 0,
            starts_batch: false,
            is_queued: false,
            key_hash: 0,
            next_of_key: 0,
        }
    }

    pub(crate) fn state(&self) -> State {
        self.state
    }
}

/// How many records are in the states that have no index.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counts {
    pub(crate) unread: usize,
    pub(crate) blocked: usize,
    pub(crate) acquired: usize,
    finished: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Unfinished {
    /// In order of offset. The unread ones come last, and the first is not finished.
    entries: VecDeque<Entry>,
    counts: Counts,
    available: OffsetSet,
    /// By when they are due.
    delayed: BTreeSet<(i64, i64)>,
    dead_letters: BTreeSet<i64>,
    /// The offset of the last record in each key's queue.
    last_of_key: HashMap<u64, i64>,
    /// The chunks that differ from what was last taken to be stored.
    changed_chunks: BTreeSet<i64>,
    /// Those that still list records which the log has lost. That does no harm, so they can be stored a few at a time.
    stale_chunks: BTreeSet<i64>,
}

impl Unfinished {
    pub(crate) fn len(&self) -> usize {
        self.entries.len() - self.counts.finished
    }

    pub(crate) fn counts(&self) -> Counts {
        self.counts
    }

    pub(crate) fn available(&self) -> &OffsetSet {
        &self.available
    }

    pub(crate) fn delayed(&self) -> &BTreeSet<(i64, i64)> {
        &self.delayed
    }

    pub(crate) fn dead_letters(&self) -> &BTreeSet<i64> {
        &self.dead_letters
    }

    pub(crate) fn first_offset(&self) -> Option<i64> {
        self.entries.front().map(|entry| entry.offset)
    }

    pub(crate) fn first_unread(&self) -> Option<i64> {
        self.entries.get(self.entries.len() - self.counts.unread).map(|entry| entry.offset)
    }

    /// The place of the first entry at or after `offset`.
    fn place_from(&self, offset: i64) -> usize {
        // Most tables have no gaps.
        let guess = self.first_offset().and_then(|first| usize::try_from(offset.checked_sub(first)?).ok());
        guess
            .filter(|place| self.entries.get(*place).is_some_and(|entry| entry.offset == offset))
            .unwrap_or_else(|| self.entries.partition_point(|entry| entry.offset < offset))
    }

    fn place_of(&self, offset: i64) -> usize {
        let place = self.place_from(offset);
        assert_eq!(self.entries[place].offset, offset, "the record has an entry");
        place
    }

    /// The unfinished records from `offset` on.
    pub(crate) fn from(&self, offset: i64) -> impl Iterator<Item = &Entry> {
        self.entries.range(self.place_from(offset)..).filter(|entry| entry.state != State::Finished)
    }

    pub(crate) fn get(&self, offset: i64) -> Option<&Entry> {
        let entry = self.entries.get(self.place_from(offset))?;
        (entry.offset == offset && entry.state != State::Finished).then_some(entry)
    }

    /// Adds an unread record after all the others. It counts as a change unless it comes from the stored state.
    pub(crate) fn push(&mut self, entry: Entry, is_stored: bool) {
        assert!(self.entries.back().is_none_or(|last| last.offset < entry.offset), "records come in order");
        self.entries.push_back(entry);
        self.counts.unread += 1;
        if !is_stored {
            self.note_change(entry.offset);
        }
    }

    /// Takes in what the log says of the first unread record.
    pub(crate) fn read(&mut self, record: ScannedRecord, now_ms: i64) {
        let place = self.entries.len() - self.counts.unread;
        let entry = &mut self.entries[place];
        assert_eq!(entry.offset, record.offset, "records are read in order");
        entry.bytes = record.bytes;
        entry.starts_batch = record.starts_batch;
        entry.due_ms = entry.due_ms.max(record.deliver_at_ms.unwrap_or(0));
        let mut predecessor = None;
        if let Some(key_hash) = record.key_hash {
            entry.is_queued = true;
            entry.key_hash = key_hash;
            predecessor = self.last_of_key.insert(key_hash, record.offset);
        }
        match predecessor {
            Some(predecessor) => {
                let before = self.place_of(predecessor);
                self.entries[before].next_of_key = record.offset;
                self.set_state(place, State::Blocked);
            }
            None => self.offer(place, now_ms),
        }
    }

    pub(crate) fn lock(&mut self, offset: i64, lock: LockId) {
        self.set_state(self.place_of(offset), State::Acquired(lock));
    }

    /// For a record that is due, or was acquired and never sent.
    pub(crate) fn make_available(&mut self, offset: i64) {
        self.set_state(self.place_of(offset), State::Available);
    }

    /// Counts an acquired record's delivery. It keeps its place in its key's queue.
    pub(crate) fn end_delivery(&mut self, offset: i64, due_ms: i64, cause: DeadLetterCause, now_ms: i64) {
        let place = self.place_of(offset);
        let entry = &mut self.entries[place];
        entry.delivery_count = entry.delivery_count.saturating_add(1);
        entry.due_ms = due_ms;
        entry.dead_letter_cause = cause;
        self.offer(place, now_ms);
        self.note_change(offset);
    }

    /// Forgets a record that is first in its key's queue, and lets the next one go.
    pub(crate) fn finish(&mut self, offset: i64, now_ms: i64) {
        self.note_change(offset);
        self.remove(offset, now_ms);
    }

    /// As [`finish`](Self::finish), for a record that the log no longer has.
    pub(crate) fn finish_deleted(&mut self, offset: i64, now_ms: i64) {
        self.stale_chunks.insert(chunks::index_of(offset));
        self.remove(offset, now_ms);
    }

    fn remove(&mut self, offset: i64, now_ms: i64) {
        let place = self.place_of(offset);
        let Entry { state, is_queued, key_hash, next_of_key, .. } = self.entries[place];
        assert_ne!(state, State::Blocked, "a key's records finish in order");
        self.set_state(place, State::Finished);
        if next_of_key > 0 {
            self.offer(self.place_of(next_of_key), now_ms);
        } else if is_queued {
            self.last_of_key.remove(&key_hash);
        }
        self.sweep();
    }

    pub(crate) fn note_change(&mut self, offset: i64) {
        self.changed_chunks.insert(chunks::index_of(offset));
    }

    pub(crate) fn take_changed_chunks(&mut self) -> BTreeSet<i64> {
        let stale = std::iter::from_fn(|| self.stale_chunks.pop_first()).take(CHUNKS_PER_WRITE);
        self.changed_chunks.extend(stale);
        std::mem::take(&mut self.changed_chunks)
    }

    pub(crate) fn has_changed_chunks(&self) -> bool {
        !self.changed_chunks.is_empty() || !self.stale_chunks.is_empty()
    }

    pub(crate) fn fills_a_write(&self) -> bool {
        self.changed_chunks.len() >= CHUNKS_PER_WRITE
    }

    /// Gives a record that no other holds up the state that is left for it.
    fn offer(&mut self, place: usize, now_ms: i64) {
        let entry = &self.entries[place];
        let state = if entry.dead_letter_cause != DeadLetterCause::Unspecified {
            State::DeadLetter
        } else if entry.due_ms > now_ms {
            State::Delayed
        } else {
            State::Available
        };
        self.set_state(place, state);
    }

    fn set_state(&mut self, place: usize, state: State) {
        let entry = &mut self.entries[place];
        match std::mem::replace(&mut entry.state, state) {
            State::Unread => self.counts.unread -= 1,
            State::Blocked => self.counts.blocked -= 1,
            State::Delayed => _ = self.delayed.remove(&(entry.due_ms, entry.offset)),
            State::Available => self.available.remove(entry.offset),
            State::Acquired(_) => self.counts.acquired -= 1,
            State::DeadLetter => _ = self.dead_letters.remove(&entry.offset),
            State::Finished => unreachable!("a finished record stays so"),
        }
        match state {
            State::Unread => unreachable!("a record is read once"),
            State::Blocked => self.counts.blocked += 1,
            State::Delayed => _ = self.delayed.insert((entry.due_ms, entry.offset)),
            State::Available => self.available.insert(entry.offset),
            State::Acquired(_) => self.counts.acquired += 1,
            State::DeadLetter => _ = self.dead_letters.insert(entry.offset),
            State::Finished => self.counts.finished += 1,
        }
    }

    fn sweep(&mut self) {
        while self.entries.pop_front_if(|entry| entry.state == State::Finished).is_some() {
            self.counts.finished -= 1;
        }
        if self.counts.finished > self.len().max(MIN_SWEEP) {
            self.entries.retain(|entry| entry.state != State::Finished);
            self.counts.finished = 0;
        }
        // A backlog that has drained gives its memory back.
        let needed = self.entries.len().max(MIN_SWEEP);
        if self.entries.capacity() > 8 * needed {
            self.entries.shrink_to(2 * needed);
            self.last_of_key.shrink_to(2 * needed);
        }
    }
}
