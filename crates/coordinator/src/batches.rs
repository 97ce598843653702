//! A shard's records as batches: those to append, the claim, and reading them back.

use anabranch_api::Result;
use anabranch_record::{
    BatchBuilder, Compression, MAX_BATCH_BYTES, MAX_EXPANDED_BATCH_BYTES, Offset, ProducerStamp, Records,
    batches,
};
use bytes::Bytes;

use crate::store::{self, Record};

/// A batch takes no further handler's records once it would pass this size.
const FULL_BATCH_BYTES: usize = 1 << 20;
/// More than the format adds to a key and value.
const RECORD_FRAMING_BYTES: usize = 24;

/// A shard's state while its log is being read.
pub trait Replayed: Default {
    /// The record in a claim. Its key never varies, so compaction keeps the latest claim and no other.
    fn claim() -> Record;

    fn apply(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()>;
}

/// Records that wait to be appended.
#[derive(Debug, Default)]
pub struct Backlog {
    pub batches: Vec<BatchBuilder>,
    pub bytes: usize,
}

impl Backlog {
    /// Keeps one handler's records in one batch. Only expiry or deletion on a vast scale can outgrow a
    /// batch, and whatever part of that is lost is done again.
    pub fn push(&mut self, records: &[Record], time_ms: i64) {
        let bytes: usize = records.iter().map(|record| record.size() + RECORD_FRAMING_BYTES).sum();
        let mut has_room = self.batches.last().is_some_and(|batch| batch.len() + bytes <= FULL_BATCH_BYTES);
        for Record { key, value } in records {
            let last = self.batches.last_mut().filter(|_| has_room);
            if !last.is_some_and(|batch| {
                batch.try_push(MAX_BATCH_BYTES, time_ms, Some(key), value.as_deref(), &[])
            }) {
                let mut batch = BatchBuilder::with_capacity(bytes.min(MAX_BATCH_BYTES));
                batch.push(time_ms, Some(key), value.as_deref(), &[]);
                self.batches.push(batch);
            }
            has_room = true;
        }
        self.bytes += bytes;
    }
}

/// The batch with which a coordinator claims a shard.
pub fn claim<R: Replayed>(epoch: i32, time_ms: i64) -> Bytes {
    let Record { key, value } = R::claim();
    let mut claim = BatchBuilder::with_capacity(0);
    claim.push(time_ms, Some(&key), value.as_deref(), &[]);
    claim.finish(Compression::None, Some(ProducerStamp::writer_claim(epoch)))
}

pub fn replay_batches(
    replay: &mut impl Replayed,
    bytes: &Bytes,
    wanted: std::ops::Range<Offset>,
) -> Result<()> {
    for batch in batches(bytes) {
        let batch = batch.and_then(|batch| batch.verify_crc().map(|()| batch)).map_err(store::unreadable)?;
        let records = Records::decode(bytes.slice_ref(batch.as_bytes()), MAX_EXPANDED_BATCH_BYTES);
        for record in records.map_err(store::unreadable)?.iter() {
            let record = record.map_err(store::unreadable)?;
            if wanted.contains(&record.offset) {
                let applied = replay.apply(record.key.unwrap_or_default(), record.value);
                applied.map_err(|error| error.context(format!("at offset {}", record.offset)))?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn handlers_share_a_batch_and_none_is_split() {
        let records = |count| vec![Record { key: vec![1], value: Some(vec![0; 100_000]) }; count];
        let mut backlog = Backlog::default();
        [2, 3, 20, 0, 1].into_iter().for_each(|count| backlog.push(&records(count), 0));
        assert_eq!(backlog.batches.iter().map(BatchBuilder::record_count).collect::<Vec<_>>(), [5, 20, 1]);
    }
}
