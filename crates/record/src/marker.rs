//! The control batches that end a transaction in one partition.

use bytes::Bytes;

use crate::records::RawRecord;
use crate::{
    BatchBuilder, BatchHeader, Compression, HEADER_LEN, LeaderEpoch, Offset, ProducerEpoch, ProducerId,
    ProducerStamp, TransactionNumber, ValidBatch,
};

/// The end of a producer's transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    pub producer: ProducerId,
    /// Batches with a lower epoch are refused from here on.
    pub epoch: ProducerEpoch,
    /// Tells a late copy of this marker from the end of the next transaction. It is stored as the batch's base
    /// sequence, which Kafka leaves at -1 and its clients do not read. An operator's marker has none.
    pub number: Option<TransactionNumber>,
    pub commits: bool,
    pub coordinator_epoch: i32,
}

impl Marker {
    /// The marker in a batch, given its header and what follows that.
    pub fn parse(header: &BatchHeader, mut body: &[u8]) -> Option<Self> {
        if !header.is_control() || header.producer_id.0 < 0 {
            return None;
        }
        // The key and the value each begin with a version of two bytes.
        let record = RawRecord::take(&mut body)?;
        let commits = match record.key?.get(2..4)? {
            [0, 0] => false,
            [0, 1] => true,
            _ => return None,
        };
        Some(Self {
            producer: header.producer_id,
            epoch: header.producer_epoch,
            number: (header.base_sequence >= 0).then_some(TransactionNumber(header.base_sequence)),
            commits,
            coordinator_epoch: i32::from_be_bytes(*record.value?.get(2..)?.first_chunk()?),
        })
    }

    pub fn to_batch(&self, timestamp: i64) -> ValidBatch {
        let base_sequence = self.number.map_or(-1, |number| number.0);
        let stamp = ProducerStamp { id: self.producer, epoch: self.epoch, base_sequence };
        let bytes =
            builder(self.commits, self.coordinator_epoch, timestamp).finish(Compression::None, Some(stamp));
        ValidBatch { header: BatchHeader::parse(&bytes).expect("the batch was just built"), bytes }
    }
}

/// A commit marker of no producer. Kafka's clients show the application nothing of it, and go on after `offset`.
pub fn gap_marker(offset: Offset, leader_epoch: LeaderEpoch, timestamp: i64) -> Bytes {
    let mut builder = builder(true, 0, timestamp);
    builder.header.base_offset = offset;
    builder.header.leader_epoch = leader_epoch;
    builder.finish(Compression::None, None)
}

fn builder(commits: bool, coordinator_epoch: i32, timestamp: i64) -> BatchBuilder {
    let mut value = [0; 6];
    value[2..].copy_from_slice(&coordinator_epoch.to_be_bytes());
    let mut builder = BatchBuilder::with_capacity(HEADER_LEN + 17);
    builder.header.attributes = BatchHeader::TRANSACTIONAL | BatchHeader::CONTROL;
    builder.push(timestamp, Some(&[0, 0, 0, commits.into()]), Some(&value), &[]);
    builder
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_marker_reads_back_as_it_was_written() {
        for (commits, number) in [(true, Some(TransactionNumber(0))), (false, None)] {
            let marker = Marker {
                producer: ProducerId(7),
                epoch: ProducerEpoch(3),
                number,
                commits,
                coordinator_epoch: 9,
            };
            let batch = marker.to_batch(1_700_000_000_000);
            assert_eq!(Marker::parse(batch.header(), batch.body()), Some(marker));
            assert_eq!(batch.header().producer(), None);
        }
    }

    #[test]
    fn transaction_numbers_keep_their_order_when_they_wrap() {
        let last = TransactionNumber(i32::MAX);
        assert_eq!((last.next(), last.next().previous()), (TransactionNumber(0), last));
        assert!(last.next().is_after(last) && !last.is_after(last) && !last.is_after(last.next()));
    }
}
