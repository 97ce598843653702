//! The runs that were decoded last, for all of a broker's lanes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use anabranch_record::Offset;
use parking_lot::{Mutex, MutexGuard};

use super::run::Run;

pub(super) const CACHE_BYTES: usize = 64 << 20;
/// A run is safe until this much has come after it.
const SAFE_BYTES: u64 = CACHE_BYTES as u64 * 2 / 3;
/// Ten seconds. It gives the memory back, and bounds how long a lane can show a record that compaction has removed.
const LIFETIME_TICKS: u64 = 40;
/// How many runs can be read from the disk at once.
const COLD_DECODERS: usize = 8;

#[derive(Debug, Default)]
pub(super) struct Cache {
    runs: Mutex<Runs>,
    decoding_cold: [Mutex<()>; COLD_DECODERS],
}

#[derive(Debug, Default)]
struct Runs {
    /// By view and end. None lies within another, so the first to end after an offset is the one to hold it.
    /// With `all_bytes` as it was when the run came.
    by_end: BTreeMap<(u64, Offset), (Arc<Run>, u64)>,
    /// Oldest first, with the tick at which each came.
    arrivals: VecDeque<(u64, u64, Arc<Run>)>,
    bytes: usize,
    /// Of every run that has ever come.
    all_bytes: u64,
    ticks: u64,
}

/// How far back from some offset the cache has every run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Reach {
    pub(super) kept_from: Offset,
    /// Those before this are among the next to go.
    pub(super) safe_from: Offset,
}

impl Cache {
    pub(super) fn get(&self, view: u64, offset: Offset) -> Option<Arc<Run>> {
        let runs = self.runs.lock();
        let (_, (run, _)) = runs.by_end.range((view, offset + 1)..=(view, Offset::MAX)).next()?;
        run.offsets.contains(&offset).then(|| run.clone())
    }

    /// Keeps a run, even one that is larger than the cache, until others take its room.
    pub(super) fn put(&self, view: u64, run: Run) -> Arc<Run> {
        let run = Arc::new(run);
        let runs = &mut *self.runs.lock();
        while runs.bytes + run.memory_bytes > CACHE_BYTES && runs.evict() {}
        let within = (view, run.offsets.start + 1)..=(view, run.offsets.end);
        runs.by_end
            .extract_if(within, |_, (other, _)| other.offsets.start >= run.offsets.start)
            .for_each(drop);
        runs.by_end.insert((view, run.offsets.end), (run.clone(), runs.all_bytes));
        runs.all_bytes += run.memory_bytes as u64;
        runs.arrivals.push_back((runs.ticks, view, run.clone()));
        runs.bytes += run.memory_bytes;
        run
    }

    pub(super) fn reach(&self, view: u64, end: Offset) -> Reach {
        let runs = self.runs.lock();
        let mut reach = Reach { kept_from: end, safe_from: end };
        for (_, (run, bytes_then)) in
            runs.by_end.range((view, Offset::ZERO)..=(view, end.max(Offset::ZERO))).rev()
        {
            if run.offsets.end < reach.kept_from {
                break;
            }
            let is_safe = reach.safe_from == reach.kept_from && runs.all_bytes - bytes_then < SAFE_BYTES;
            reach.kept_from = reach.kept_from.min(run.offsets.start);
            if is_safe {
                reach.safe_from = reach.kept_from;
            }
        }
        reach
    }

    pub(super) fn ticks(&self) -> u64 {
        self.runs.lock().ticks
    }

    /// Whoever waits here finds the run that it wanted, if another lane was decoding that.
    pub(super) fn await_turn(&self, view: u64) -> MutexGuard<'_, ()> {
        self.decoding_cold[view as usize % COLD_DECODERS].lock()
    }

    pub(super) fn tick(&self) {
        let runs = &mut *self.runs.lock();
        runs.ticks += 1;
        while runs.arrivals.front().is_some_and(|(came, ..)| came + LIFETIME_TICKS < runs.ticks) {
            runs.evict();
        }
    }

    #[cfg(test)]
    pub(super) fn bytes(&self) -> usize {
        self.runs.lock().bytes
    }
}

impl Runs {
    /// Drops the oldest, if there is one.
    fn evict(&mut self) -> bool {
        let Some((_, view, run)) = self.arrivals.pop_front() else { return false };
        let key = (view, run.offsets.end);
        if self.by_end.get(&key).is_some_and(|(kept, _)| Arc::ptr_eq(kept, &run)) {
            self.by_end.remove(&key);
        }
        self.bytes -= run.memory_bytes;
        true
    }
}
