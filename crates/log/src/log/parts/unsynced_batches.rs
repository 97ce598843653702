//! The batches that a log's next sync will put in the journal, which spares that sync from reading them back.

use std::collections::VecDeque;

use anabranch_record::{BatchHeader, Offset};
use bytes::Bytes;
use parking_lot::Mutex;

use crate::segment::Span;

/// Room for this many batches is kept between syncs.
const KEPT_CAPACITY: usize = 8;

/// A batch's header as it is stored, and what follows that.
pub(crate) type HeldBatch = (BatchHeader, Bytes);

/// It holds the newest batches, or fewer. They share their memory with the requests that wait for the sync.
#[derive(Debug, Default)]
pub(crate) struct UnsyncedBatches(Mutex<Held>);

#[derive(Debug, Default)]
struct Held {
    batches: VecDeque<HeldBatch>,
    bytes: u64,
}

impl UnsyncedBatches {
    /// Adds batches that are about to be published. Beyond `max_bytes` the sync will be in place, and all are dropped.
    pub(crate) fn extend(
        &self,
        headers: &[BatchHeader],
        bodies: impl Iterator<Item = Bytes>,
        max_bytes: u64,
    ) {
        let held = &mut *self.0.lock();
        held.bytes += headers.iter().map(|header| header.size() as u64).sum::<u64>();
        if held.bytes > max_bytes {
            *held = Held::default();
        } else {
            held.batches.extend(headers.iter().copied().zip(bodies));
        }
    }

    /// Takes out the batches before `offset`.
    pub(crate) fn take_before(&self, offset: Offset) -> Vec<HeldBatch> {
        let held = &mut *self.0.lock();
        let count = held.batches.partition_point(|(header, _)| header.base_offset < offset);
        let taken: Vec<_> = held.batches.drain(..count).collect();
        held.batches.shrink_to(KEPT_CAPACITY.max(2 * held.batches.len()));
        held.bytes -= taken.iter().map(|(header, _)| header.size() as u64).sum::<u64>();
        taken
    }

    /// Takes out the batches up to the end of `span`, and returns them if they are all of its own.
    pub(crate) fn take(&self, span: &Span) -> Option<Vec<HeldBatch>> {
        let batches = self.take_before(span.end.offset);
        let mut mark = span.start;
        batches.iter().for_each(|(header, _)| mark.advance(header));
        (mark == span.end).then_some(batches)
    }
}
