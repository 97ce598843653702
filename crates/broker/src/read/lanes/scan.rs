//! Walks one lane's records, within bounds on the work.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anabranch_api::{Error, Result};
use anabranch_log::{Read, ReadError};
use anabranch_record::{BatchError, BatchHeader, MAX_EXPANDED_BATCH_BYTES, Offset, RecordRef};
use anabranch_server::metrics::LANE_READS_BELOW_START;

use super::deleted::Missed;
use super::pack::WAIT_FOR_STRAGGLER;
use super::run::{RUN_BYTES, Run};
use super::{Lane, View};
use crate::errors;
use crate::read::Effort;
use crate::read::stored::{self, StoredRead};
use crate::remote::is_downloading;

/// A gap between two records is worth remembering from this many offsets.
const LONG_GAP: i64 = 4096;

/// How a scan goes through the log.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stride {
    /// The size of its first run. Each further one is twice the one before, up to [`RUN_BYTES`].
    pub(super) first_bytes: usize,
    /// It pauses once this much is behind it, cached or not.
    pub(super) span_bytes: usize,
}

/// Why a scan ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ScanStop {
    /// There is no more for now.
    End,
    /// It came to a record that was not taken.
    Declined,
    /// It has gone as far as one scan may.
    Paused,
    /// It can go on with an effort that may block.
    NeedsDisk,
    /// It can go on once a download has arrived.
    Downloading,
    /// A record of the lane has been deleted from there on.
    Deleted,
}

/// Where a run is expected to come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    Memory,
    Disk,
    /// And nobody is expected to read it from there again.
    DiskOnce,
}

impl Lane {
    /// Offers the records among `offsets` to `take` until it declines one, and returns where the next scan goes on.
    /// Offsets below the log's start are passed over, unless the lane is known to have had a record there.
    pub(super) fn scan(
        &self,
        offsets: Range<Offset>,
        Stride { first_bytes: mut run_bytes, span_bytes }: Stride,
        effort: &mut Effort,
        mut take: impl FnMut(&BatchHeader, &RecordRef<'_>) -> bool,
    ) -> Result<(Offset, ScanStop)> {
        let view = &*self.view;
        let until = offsets.end;
        let mut at = offsets.start.max(Offset::ZERO);
        let log = &view.partition.log;
        let mut empty_from = at;
        let mut spanned = 0;
        if at > log.log_end_offset() {
            return Err(self.out_of_range(at));
        }
        let stop = 'scan: loop {
            if view.partition.has_lost_after(at) {
                break ScanStop::Deleted;
            }
            if at < until {
                at = view.gaps.lock()[usize::from(self.slice)].skip(at).min(until);
            }
            let start = view.partition.log_start_offset().min(until);
            if at < start {
                // A follower may drop records before its metadata says that they are in the bucket.
                if self.missed(at) == Missed::Records || view.partition.following().is_some() {
                    break ScanStop::Deleted;
                }
                at = start;
                empty_from = start;
                continue;
            }
            if at >= until {
                break ScanStop::End;
            }
            if spanned >= span_bytes {
                break ScanStop::Paused;
            }
            let run = match view.run_at(self.slice, at..until, run_bytes, effort) {
                Ok(Ok(run)) => run,
                Ok(Err(stop)) => break stop,
                Err(_) if at < view.partition.log_start_offset() => continue,
                Err(error) if is_downloading(&error) => break ScanStop::Downloading,
                Err(error) => return Err(error),
            };
            for (header, record) in run.lane(self.slice, at..until) {
                if record.offset - empty_from >= LONG_GAP {
                    self.note_gap(empty_from..record.offset);
                }
                if !take(header, &record) {
                    at = record.offset;
                    break 'scan ScanStop::Declined;
                }
                empty_from = record.offset + 1;
            }
            at = run.offsets.end.min(until);
            spanned += run.bytes;
            run_bytes = (2 * run_bytes).min(RUN_BYTES);
        };
        self.note_gap(empty_from..at);
        Ok((at, stop))
    }

    /// Counts a reader that goes on from here, if it may have lost records to retention.
    pub(crate) fn count_if_expired(&self, offset: Offset) {
        if self.missed(offset) != Missed::Nothing {
            LANE_READS_BELOW_START.inc();
        }
    }

    fn missed(&self, offset: Offset) -> Missed {
        let view = &*self.view;
        if view.partition.has_lost_after(offset) {
            return Missed::Records;
        }
        let start = view.partition.log_start_offset();
        if offset >= start {
            return Missed::Nothing;
        }
        let past_gap = view.gaps.lock()[usize::from(self.slice)].skip(offset);
        if past_gap >= start {
            return Missed::Nothing;
        }
        view.partition.deletions.missed(view.lanes, self.slice, past_gap..start)
    }

    pub(super) fn out_of_range(&self, offset: Offset) -> Error {
        let partition = &self.view.partition;
        let start = partition.log_start_offset();
        let end = partition.log.log_end_offset();
        stored::explain(partition, ReadError::OutOfRange { offset, start, end })
    }

    fn note_gap(&self, gap: Range<Offset>) {
        if !gap.is_empty() {
            self.view.gaps.lock()[usize::from(self.slice)].note(gap);
        }
    }
}

impl View {
    /// The run that holds the first of `offsets`, or why it cannot be had now.
    fn run_at(
        &self,
        slice: u8,
        offsets: Range<Offset>,
        bytes: usize,
        effort: &mut Effort,
    ) -> Result<Result<Arc<Run>, ScanStop>> {
        let Range { start: from, end: until } = offsets;
        if let Some(run) = self.cache.get(self.id, from) {
            return Ok(Ok(run));
        }
        if effort.is_spent() {
            return Ok(Err(if effort.may_block() { ScanStop::Paused } else { ScanStop::NeedsDisk }));
        }
        // Readers at the end of the log never wait for one that is at the disk.
        if stored::is_in_memory(&self.partition, from..until) {
            let _turn = self.decoding_recent.lock();
            if let Some(run) = self.cache.get(self.id, from) {
                return Ok(Ok(run));
            }
            let (read, dropped_bytes) = self.read(from..until, bytes, Place::Memory)?;
            if read.next_offset > from {
                match Run::decode(from, read, self.lanes, RUN_BYTES) {
                    Err(BatchError::ExpandsTooFar { .. }) => {}
                    run => return self.keep(run, dropped_bytes, effort).map(Ok),
                }
            }
        }
        if !effort.may_block() {
            return Ok(Err(ScanStop::NeedsDisk));
        }
        let followers = self.pack.followers(slice, self.cache.reach(self.id, from), self.cache.ticks());
        if followers.has_straggler {
            std::thread::sleep(WAIT_FOR_STRAGGLER);
        }
        let _turn = self.cache.await_turn(self.id);
        if let Some(run) = self.cache.get(self.id, from) {
            return Ok(Ok(run));
        }
        let is_read_again = followers.has_outsider || self.leaves_a_rest.load(Ordering::Relaxed);
        let place = if is_read_again { Place::Disk } else { Place::DiskOnce };
        let (read, dropped_bytes) = self.read(from..until, bytes, place)?;
        // The high watermark is inside a batch, which no reader sees until it has passed.
        if read.next_offset <= from {
            return Ok(Err(ScanStop::End));
        }
        let read_until = read.next_offset;
        let run =
            self.keep(Run::decode(from, read, self.lanes, MAX_EXPANDED_BATCH_BYTES), dropped_bytes, effort)?;
        self.leaves_a_rest.store(run.offsets.end < read_until, Ordering::Relaxed);
        Ok(Ok(run))
    }

    /// The batches that this view shows, and the size of those that it left out for being aborted.
    fn read(&self, offsets: Range<Offset>, bytes: usize, place: Place) -> Result<(Read, usize)> {
        let request = StoredRead {
            offsets,
            max_bytes: bytes,
            min_one_batch: place != Place::Memory,
            isolation: self.isolation,
            is_read_once: place == Place::DiskOnce,
            reads_ahead: bytes >= RUN_BYTES,
        };
        let (mut read, aborted) = stored::read(&self.partition, request)?;
        let dropped_bytes = aborted.drop_from(&mut read.bytes);
        Ok((read, dropped_bytes))
    }

    fn keep(
        &self,
        run: Result<Run, BatchError>,
        dropped_bytes: usize,
        effort: &mut Effort,
    ) -> Result<Arc<Run>> {
        let mut run = run.map_err(|error| self.partition.explain(errors::from_batch(error)))?;
        run.bytes += dropped_bytes;
        effort.spend(run.bytes);
        // Then one pass over a long history serves every lane that is empty, however far apart their readers are.
        if run.bytes >= RUN_BYTES / 2 {
            for (gaps, slice) in self.gaps.lock().iter_mut().zip(0..=u8::MAX) {
                if run.lane(slice, run.offsets.clone()).next().is_none() {
                    gaps.note(run.offsets.clone());
                }
            }
        }
        Ok(self.cache.put(self.id, run))
    }
}
