//! Gap fillers: empty batches that keep a mirrored log's offsets consecutive where its source's are not.
//!
//! Recovery and replication rely on consecutive offsets to vouch for the base offsets, which no checksum covers.
//! Consumers are never sent a filler.

use std::ops::Range;

use bytes::Bytes;

use crate::{BatchBuilder, BatchHeader, HEADER_LEN, LeaderEpoch, Offset, ProducerId, batches};

/// The most offsets that one batch can span.
const MAX_SPAN: i64 = i32::MAX as i64;

/// The headers of the batches that cover `offsets`. They have no bodies.
pub fn gap_fillers(offsets: Range<Offset>, leader_epoch: LeaderEpoch) -> impl Iterator<Item = BatchHeader> {
    (offsets.start.0..offsets.end.0).step_by(MAX_SPAN as usize).map(move |base| {
        let mut header = BatchHeader {
            base_offset: Offset(base),
            leader_epoch,
            last_offset_delta: ((offsets.end.0 - base).min(MAX_SPAN) - 1) as i32,
            producer_id: ProducerId::GAP_FILLER,
            ..BatchBuilder::with_capacity(0).header
        };
        header.seal(&mut [0; HEADER_LEN]);
        header
    })
}

/// Removes the gap fillers from whole batches. It copies nothing if there are none.
pub fn drop_gap_fillers(read: &mut Bytes) {
    if batches(read).flatten().any(|batch| batch.header().is_gap_filler()) {
        let kept = batches(read).flatten().filter(|batch| !batch.header().is_gap_filler());
        *read = kept.map(|batch| batch.as_bytes()).collect::<Vec<_>>().concat().into();
    }
}

impl BatchHeader {
    /// See [`ProducerId::GAP_FILLER`].
    #[inline]
    pub fn is_gap_filler(&self) -> bool {
        self.producer_id == ProducerId::GAP_FILLER && self.record_count == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Batch, Compression};

    #[test]
    fn fillers_cover_a_gap_of_any_length_exactly() {
        for length in [1, 7, MAX_SPAN, MAX_SPAN + 1, 3 * MAX_SPAN + 5] {
            let mut next = Offset(10);
            for header in gap_fillers(next..next + length, LeaderEpoch(2)) {
                let bytes = header.encode();
                let batch = Batch::parse(&bytes).unwrap();
                batch.verify_crc().unwrap();
                assert_eq!((batch.header().base_offset, batch.header().is_gap_filler()), (next, true));
                next = batch.header().next_offset();
            }
            assert_eq!(next, Offset(10 + length));
        }
    }

    #[test]
    fn a_filler_as_version_2_stored_it_is_known() {
        let mut stored = [0xff; HEADER_LEN];
        stored[..27]
            .copy_from_slice(b"\0\0\0\0\0\0\0\x01\0\0\0\x31\0\0\0\x02\x02\x71\x74\x8b\xec\0\0\0\0\0\x03");
        stored[50] = 0xfd;
        stored[57..].fill(0);
        let filler = gap_fillers(Offset(1)..Offset(5), LeaderEpoch(2)).next().unwrap();
        assert_eq!(filler.encode(), stored);
        assert!(Batch::parse(&stored).unwrap().header().is_gap_filler());
    }

    #[test]
    fn an_empty_batch_of_kafkas_is_no_filler() {
        let empty = BatchBuilder::with_capacity(0).finish(Compression::None, None);
        let filler = gap_fillers(Offset(1)..Offset(5), LeaderEpoch(0)).next().unwrap().encode();
        let mut read = Bytes::from([&filler[..], &empty, &filler].concat());
        drop_gap_fillers(&mut read);
        assert_eq!(read, empty);
    }
}
