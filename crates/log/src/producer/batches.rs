//! A producer's last batches in one log. A log keeps this for a day after the producer has gone, in memory and in
//! every checkpoint, so each batch is packed as its difference from the one before: mostly 3 to 5 bytes.

use anabranch_record::{BatchHeader, Offset, sequence_after, varint};

use crate::Appended;
use crate::codec::{Decoder, put_bytes};

/// A retry of any of a producer's last this many batches to a log is recognised. A producer must have no
/// more in flight.
pub const NUM_BATCHES_TO_RETAIN: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BatchMetadata {
    pub(crate) base_sequence: i32,
    pub(crate) last_offset_delta: i32,
    pub(crate) base_offset: Offset,
    log_append_time: Option<i64>,
}

impl BatchMetadata {
    /// What the oldest batch is packed against.
    const ORIGIN: Self =
        Self { base_sequence: 0, last_offset_delta: -1, base_offset: Offset::ZERO, log_append_time: None };

    pub(crate) fn new(batch: &BatchHeader) -> Self {
        Self {
            base_sequence: batch.base_sequence,
            last_offset_delta: batch.last_offset_delta,
            base_offset: batch.base_offset,
            log_append_time: batch.is_log_append_time().then_some(batch.max_timestamp),
        }
    }

    pub(crate) fn next_sequence(&self) -> i32 {
        sequence_after(sequence_after(self.base_sequence, self.last_offset_delta), 1)
    }

    fn next_offset(&self) -> i64 {
        self.base_offset.0.wrapping_add(i64::from(self.last_offset_delta) + 1)
    }

    pub(crate) fn appended(&self, duplicate: bool) -> Appended {
        Appended {
            base_offset: self.base_offset,
            last_offset: self.base_offset + i64::from(self.last_offset_delta),
            duplicate,
            log_append_time: self.log_append_time,
        }
    }

    fn pack(&self, before: &Self, out: &mut Vec<u8>) {
        let skipped = i64::from(self.base_sequence.wrapping_sub(before.next_sequence()));
        varint::put(out, skipped << 1 | i64::from(self.log_append_time.is_some()));
        varint::put(out, self.last_offset_delta.into());
        varint::put(out, self.base_offset.0.wrapping_sub(before.next_offset()));
        if let Some(time) = self.log_append_time {
            varint::put(out, time.wrapping_sub(before.log_append_time.unwrap_or(0)));
        }
    }

    fn unpack(before: &Self, from: &mut &[u8]) -> Option<Self> {
        let first = varint::take(from)?;
        Some(Self {
            base_sequence: before.next_sequence().wrapping_add((first >> 1).try_into().ok()?),
            last_offset_delta: varint::take(from)?.try_into().ok()?,
            base_offset: Offset(before.next_offset().wrapping_add(varint::take(from)?)),
            log_append_time: match first & 1 {
                0 => None,
                _ => Some(before.log_append_time.unwrap_or(0).wrapping_add(varint::take(from)?)),
            },
        })
    }
}

/// From one batch to [`NUM_BATCHES_TO_RETAIN`].
#[derive(Clone, Debug)]
pub(crate) struct RetainedBatches {
    /// Oldest first.
    packed: Vec<u8>,
    len: usize,
    last: BatchMetadata,
}

impl RetainedBatches {
    pub(crate) fn new(first: BatchMetadata) -> Self {
        let mut retained = Self { packed: Vec::new(), len: 0, last: BatchMetadata::ORIGIN };
        retained.push(first);
        retained
    }

    /// `None` if there is no batch.
    pub(crate) fn of(mut batches: impl Iterator<Item = BatchMetadata>) -> Option<Self> {
        let mut retained = Self::new(batches.next()?);
        batches.for_each(|batch| retained.push(batch));
        Some(retained)
    }

    pub(crate) fn last(&self) -> &BatchMetadata {
        &self.last
    }

    /// Oldest first.
    pub(crate) fn iter(&self) -> impl Iterator<Item = BatchMetadata> {
        let mut packed = &self.packed[..];
        std::iter::successors(Some(BatchMetadata::ORIGIN), move |before| {
            BatchMetadata::unpack(before, &mut packed)
        })
        .skip(1)
    }

    pub(crate) fn push(&mut self, batch: BatchMetadata) {
        batch.pack(&self.last, &mut self.packed);
        self.last = batch;
        if self.len < NUM_BATCHES_TO_RETAIN {
            self.len += 1;
            return;
        }
        let mut rest = &self.packed[..];
        let second = BatchMetadata::unpack(&BatchMetadata::ORIGIN, &mut rest)
            .and_then(|oldest| BatchMetadata::unpack(&oldest, &mut rest))
            .expect("it packed them itself");
        // The second becomes the oldest. It is packed anew at the end, and moved to the front.
        let kept = rest.len();
        let dropped = self.packed.len() - rest.len();
        self.packed.drain(..dropped);
        second.pack(&BatchMetadata::ORIGIN, &mut self.packed);
        self.packed.rotate_left(kept);
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        put_bytes(out, &self.packed);
    }

    pub(crate) fn decode(from: &mut Decoder<'_>) -> Option<Self> {
        let mut packed = from.bytes()?;
        let mut retained = Self::new(BatchMetadata::unpack(&BatchMetadata::ORIGIN, &mut packed)?);
        while !packed.is_empty() {
            retained.push(BatchMetadata::unpack(&retained.last, &mut packed)?);
        }
        Some(retained)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batch(base_sequence: i32, last_offset_delta: i32, offset: i64, time: Option<i64>) -> BatchMetadata {
        BatchMetadata { base_sequence, last_offset_delta, base_offset: Offset(offset), log_append_time: time }
    }

    fn encoded(retained: &RetainedBatches) -> Vec<u8> {
        let mut out = Vec::new();
        retained.encode(&mut out);
        out
    }

    #[test]
    fn the_last_batches_come_back_exactly_whatever_their_numbers() {
        let small = [0, 1, 70, -1, i32::MAX, i32::MIN];
        let large = [0, 5, 1 << 40, i64::MAX, i64::MIN];
        let times = [None, Some(0), Some(i64::MIN), Some(i64::MAX), None, None, Some(1_800_000_000_000)];
        let all: Vec<_> =
            (0..2000).map(|n| batch(small[n % 6], small[n / 11 % 6], large[n % 5], times[n % 7])).collect();
        let mut retained = RetainedBatches::new(all[0]);
        for (place, &next) in all.iter().enumerate().skip(1) {
            retained.push(next);
            let expected = &all[(place + 1).saturating_sub(NUM_BATCHES_TO_RETAIN)..=place];
            let decoded = RetainedBatches::decode(&mut Decoder(&encoded(&retained))).unwrap();
            for one in [&retained, &decoded] {
                assert_eq!((&one.iter().collect::<Vec<_>>()[..], *one.last()), (expected, next));
            }
        }
    }

    #[test]
    fn a_steady_producer_takes_three_bytes_a_batch() {
        let retained =
            RetainedBatches::of((0..1000).map(|n| batch(10 * n, 9, (1 << 30) + 20 * i64::from(n), None)));
        assert_eq!(retained.unwrap().packed.len(), 9 + 3 * (NUM_BATCHES_TO_RETAIN - 1));
    }

    #[test]
    fn format_1_is_written_and_one_that_is_cut_short_is_refused() {
        let retained =
            RetainedBatches::of([batch(3, 1, 100, None), batch(5, 0, 110, Some(7))].into_iter()).unwrap();
        assert_eq!(encoded(&retained), [0, 0, 0, 8, 12, 2, 200, 1, 2, 0, 16, 14]);
        for len in [0, 1, 2, 3, 5, 6, 7] {
            let mut bytes = Vec::new();
            put_bytes(&mut bytes, &retained.packed[..len]);
            assert!(RetainedBatches::decode(&mut Decoder(&bytes)).is_none(), "{len}");
        }
    }
}
