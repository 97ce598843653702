//! One partition's records from the first that is unfinished to the last that was taken, and which of them may run.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Instant;

use crate::Record;

/// Counts a window's records in the order in which they came. Offsets have gaps, and repeat after a seek.
pub(super) type Sequence = u64;

/// How much one window may hold.
#[derive(Clone, Copy, Debug)]
pub(super) struct WindowLimit {
    pub(super) records: usize,
    pub(super) bytes: usize,
}

#[derive(Debug)]
struct Entry {
    /// Absent once it is finished.
    record: Option<Record>,
    size_bytes: usize,
    /// A hash, so that no key is copied or keeps its batch alive. Two keys that collide merely take turns.
    key: Option<u64>,
    next_of_key: Option<Sequence>,
    attempts: u32,
}

#[derive(Clone, Copy, Debug)]
struct Drain {
    /// Nothing from here on is started.
    end: Sequence,
    deadline: Instant,
}

#[derive(Debug, Default)]
pub(super) struct Window {
    /// The front one is unfinished.
    entries: VecDeque<Entry>,
    front: Sequence,
    size_bytes: usize,
    /// The last record of each key that has an unfinished one.
    last_of_key: HashMap<u64, Sequence>,
    /// The oldest goes first, since it is the one that holds the commit back.
    runnable: BinaryHeap<Reverse<Sequence>>,
    /// One past the last record that has been started.
    started_end: Sequence,
    running: usize,
    drain: Option<Drain>,
    /// It is in the scheduler's queue of turns.
    pub(super) queued: bool,
    /// At the last review it was full, with more read ahead.
    pub(super) backed_up: bool,
}

impl Window {
    pub(super) fn first_unfinished_offset(&self) -> Option<i64> {
        Some(self.entries.front()?.record.as_ref()?.offset())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn fills(&self, window_limit: WindowLimit) -> bool {
        !self.is_empty()
            && (self.entries.len() >= window_limit.records || self.size_bytes >= window_limit.bytes)
    }

    pub(super) fn wants_more(&self, window_limit: WindowLimit) -> bool {
        self.drain.is_none() && !self.fills(window_limit)
    }

    fn entry(&mut self, sequence: Sequence) -> &mut Entry {
        &mut self.entries[(sequence - self.front) as usize]
    }

    pub(super) fn push(&mut self, record: Record) {
        let sequence = self.front + self.entries.len() as u64;
        let size_bytes = record.size_bytes();
        let key = record.key().map(|key| BuildHasherDefault::<DefaultHasher>::new().hash_one(key));
        match key.and_then(|key| self.last_of_key.insert(key, sequence)) {
            Some(previous) => self.entry(previous).next_of_key = Some(sequence),
            None => self.make_runnable(sequence),
        }
        self.size_bytes += size_bytes;
        self.entries.push_back(Entry {
            record: Some(record),
            size_bytes,
            key,
            next_of_key: None,
            attempts: 0,
        });
    }

    pub(super) fn make_runnable(&mut self, sequence: Sequence) {
        self.runnable.push(Reverse(sequence));
    }

    /// Starts the oldest record that may run, and returns it with the number of this attempt.
    pub(super) fn start(&mut self) -> Option<(Sequence, Record, u32)> {
        let Reverse(sequence) = *self.runnable.peek()?;
        if self.drain.is_some_and(|drain| sequence >= drain.end) {
            return None;
        }
        self.runnable.pop();
        self.running += 1;
        self.started_end = self.started_end.max(sequence + 1);
        let entry = self.entry(sequence);
        entry.attempts += 1;
        Some((sequence, entry.record.clone().expect("a runnable record is unfinished"), entry.attempts))
    }

    /// Ends a running record for good, which lets the next of its key run.
    pub(super) fn finish(&mut self, sequence: Sequence) {
        self.running -= 1;
        let entry = self.entry(sequence);
        entry.record = None;
        match (entry.next_of_key, entry.key) {
            (Some(next), _) => self.make_runnable(next),
            (None, Some(key)) => drop(self.last_of_key.remove(&key)),
            (None, None) => {}
        }
        while let Some(finished) = self.entries.pop_front_if(|entry| entry.record.is_none()) {
            self.front += 1;
            self.size_bytes -= finished.size_bytes;
        }
    }

    /// Ends a running record's attempt with its key still held, and returns how many it has had.
    pub(super) fn fail(&mut self, sequence: Sequence) -> u32 {
        self.running -= 1;
        self.entry(sequence).attempts
    }

    /// Starts nothing past the last record that has been started. Finishing the gaps before that one lets the
    /// commit cover all that has run. Returns whether it was not draining yet.
    pub(super) fn begin_drain(&mut self, deadline: Instant) -> bool {
        let is_new = self.drain.is_none();
        self.drain.get_or_insert(Drain { end: self.started_end, deadline });
        is_new
    }

    /// Shortens a drain to end before a record that cannot run again until `retry_at`, or ever, if that is too late.
    /// What follows it could not be committed.
    pub(super) fn skip_if_late(&mut self, sequence: Sequence, retry_at: Option<Instant>) {
        if let Some(drain) = &mut self.drain
            && retry_at.is_none_or(|retry_at| retry_at >= drain.deadline)
        {
            drain.end = drain.end.min(sequence);
        }
    }

    pub(super) fn is_drained(&self) -> bool {
        self.running == 0 && self.drain.is_some_and(|drain| self.front >= drain.end)
    }

    pub(super) fn is_overdue(&self, now: Instant) -> bool {
        self.drain.is_some_and(|drain| now >= drain.deadline)
    }
}
