//! Compares the end of a mirrored log with the source's, before more is copied.
//!
//! Our batches have our own leader epochs, so the source cannot be asked where its log and ours part (KIP-320). Its
//! batches are read again instead: the last one, and those of the transactions that are open here.

use anabranch_api::Result;
use anabranch_record::{
    Batch, BatchHeader, MAX_EXPANDED_BATCH_BYTES, Marker, Offset, RecordRef, Records, batches,
};
use bytes::Bytes;

use super::{NO_COORDINATOR, OpenTransaction};
use crate::partition::Partition;
use crate::read::batch_at;

#[derive(Debug)]
pub(super) struct Overlap {
    /// The source's next batch to look at.
    pub(super) next: Offset,
    /// Where our log ends.
    end: Offset,
    /// Our last batch, if it came from the source.
    last: Option<Bytes>,
    /// The open transactions of which the source has shown no record so far.
    pub(super) unseen: Vec<OpenTransaction>,
}

impl Overlap {
    /// It may wait for the disk.
    pub(super) fn of(partition: &Partition) -> Result<Self> {
        let end = partition.log.log_end_offset();
        let is_copied = |bytes: &Bytes| {
            batches(bytes).flatten().next().is_some_and(|batch| {
                Marker::parse(batch.header(), batch.body())
                    .is_none_or(|one| one.coordinator_epoch != NO_COORDINATOR)
            })
        };
        let last = Some(batch_at(partition, end - 1)?).filter(is_copied);
        let unseen = OpenTransaction::all_in(&partition.log);
        let firsts = unseen.iter().map(|open| open.first_offset);
        let next = firsts.chain(last.as_ref().map(|_| end - 1)).min().unwrap_or(end);
        Ok(Self { next, end, last, unseen })
    }

    pub(super) fn is_done(&self) -> bool {
        self.next >= self.end
    }

    /// Takes one of the source's batches that begins before our end, and says whether it agrees with our log.
    pub(super) fn agrees_with(&mut self, theirs: Batch<'_>) -> bool {
        let header = theirs.header();
        self.next = header.next_offset();
        if header.is_transactional() && !header.is_control() {
            self.unseen.retain(|open| open.producer != header.producer_id || open.first_offset >= self.next);
        }
        let ours = self.last.as_ref().and_then(|last| Batch::parse(last).ok());
        let overlapped = ours.filter(|ours| ours.header().base_offset < self.next);
        self.next <= self.end && overlapped.is_none_or(|ours| is_same_batch(ours, theirs))
    }
}

/// Either may have been compacted, which keeps a batch's range and producer, and takes records out.
fn is_same_batch(ours: Batch<'_>, theirs: Batch<'_>) -> bool {
    let identity = |one: &BatchHeader| {
        (one.base_offset, one.last_offset(), one.producer_id, one.producer_epoch, one.producer())
    };
    if identity(ours.header()) != identity(theirs.header()) {
        return false;
    }
    if ours.header().crc == theirs.header().crc {
        return true;
    }
    let decode =
        |batch: Batch<'_>| Records::decode(batch.as_bytes().to_vec().into(), MAX_EXPANDED_BATCH_BYTES);
    let (Ok(ours), Ok(theirs)) = (decode(ours), decode(theirs)) else { return false };
    let ours: Vec<_> = ours.iter().flatten().collect();
    let is_same =
        |a: &RecordRef<'_>, b: &RecordRef<'_>| (a.key, a.value, a.timestamp) == (b.key, b.value, b.timestamp);
    theirs.iter().flatten().all(|record| {
        let place = ours.binary_search_by_key(&record.offset, |one| one.offset);
        place.ok().is_none_or(|place| is_same(&ours[place], &record))
    })
}
