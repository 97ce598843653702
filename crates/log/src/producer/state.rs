//! The last batches of each idempotent producer, and the highest writer claim. Kafka's `ProducerStateManager`.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_record::{BatchHeader, Offset, ProducerEpoch, ProducerId, sequence_after};
use bytes::BufMut;

use crate::OpenTransaction;
use crate::codec::{Decoder, put_optional};
use crate::producer::batches::{BatchMetadata, RetainedBatches};
use crate::producer::transactions::TransactionState;

#[derive(Clone, Debug, Default)]
pub(crate) struct ProducerStateManager {
    by_id: BTreeMap<ProducerId, ProducerStateEntry>,
    writer_claim: Option<i32>,
}

#[derive(Clone, Debug)]
struct ProducerStateEntry {
    epoch: ProducerEpoch,
    /// The clock at its last append. Recovery cannot know the time, so maintenance fills it in.
    last_append_ms: Option<i64>,
    batches: RetainedBatches,
}

impl ProducerStateManager {
    /// Applies a batch that is now in the log.
    pub(crate) fn apply(&mut self, batch: &BatchHeader, now_ms: Option<i64>, max_producers: usize) {
        self.writer_claim = self.writer_claim.max(batch.writer_claim());
        let Some(stamp) = batch.producer() else { return };
        let batch = BatchMetadata::new(batch);
        match self.by_id.get_mut(&stamp.id).filter(|producer| producer.epoch == stamp.epoch) {
            Some(producer) => {
                producer.batches.push(batch);
                producer.last_append_ms = now_ms;
            }
            None => {
                let producer = ProducerStateEntry {
                    epoch: stamp.epoch,
                    last_append_ms: now_ms,
                    batches: RetainedBatches::new(batch),
                };
                self.by_id.insert(stamp.id, producer);
            }
        }
        if self.by_id.len() > max_producers.max(1) {
            self.evict_oldest();
        }
    }

    /// Evicts an eighth of the producers at once, so that the cost is spread over many appends.
    fn evict_oldest(&mut self) {
        let last_offset = |producer: &ProducerStateEntry| producer.batches.last().base_offset;
        let mut offsets: Vec<_> = self.by_id.values().map(last_offset).collect();
        let cutoff = *offsets.select_nth_unstable(self.by_id.len() / 8).1;
        self.by_id.retain(|_, producer| last_offset(producer) > cutoff);
    }

    /// Drops the batches from `offset` on. A producer has no more in flight than are retained, so none that it may
    /// retry is missing afterwards. A claim stays, since its epoch was given out whatever the log holds.
    pub(crate) fn truncate_from_end(&mut self, offset: Offset) {
        self.retain_batches(|batch| batch < offset);
    }

    /// Keeps the batches whose base offset passes the test, and the producers that have one. Returns whether any went.
    pub(crate) fn retain_batches(&mut self, is_kept: impl Fn(Offset) -> bool) -> bool {
        let mut has_dropped = false;
        self.by_id.retain(|_, producer| {
            has_dropped |= producer.batches.iter().any(|batch| !is_kept(batch.base_offset));
            let kept =
                RetainedBatches::of(producer.batches.iter().filter(|batch| is_kept(batch.base_offset)));
            let Some(kept) = kept else { return false };
            producer.batches = kept;
            true
        });
        has_dropped
    }

    /// Merges another replica's state at the same offset. Returns whether anything changed.
    pub(crate) fn merge(&mut self, other: Self) -> bool {
        let mut changed = other.writer_claim > self.writer_claim;
        self.writer_claim = self.writer_claim.max(other.writer_claim);
        for (id, theirs) in other.by_id {
            let is_known = |ours: &ProducerStateEntry| {
                let ours: Vec<_> = ours.batches.iter().collect();
                theirs.batches.iter().all(|batch| ours.contains(&batch))
            };
            if !self.by_id.get(&id).is_some_and(is_known) {
                self.by_id.insert(id, theirs);
                changed = true;
            }
        }
        changed
    }

    /// Expires the producers that have been idle for `expiry_ms`, and returns whether there were any.
    pub(crate) fn expire(&mut self, now_ms: i64, expiry_ms: i64) -> bool {
        let before = self.by_id.len();
        self.by_id.retain(|_, p| now_ms.saturating_sub(*p.last_append_ms.get_or_insert(now_ms)) < expiry_ms);
        self.by_id.len() < before
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        put_optional(out, self.writer_claim.map(i64::from));
        out.put_u32(self.by_id.len() as u32);
        for (id, producer) in &self.by_id {
            out.put_i64(id.0);
            out.put_i16(producer.epoch.0);
            put_optional(out, producer.last_append_ms);
            producer.batches.encode(out);
        }
    }

    pub(crate) fn decode(from: &mut Decoder<'_>) -> Option<Self> {
        let writer_claim = from.optional()?.map(|claim| claim as i32);
        let by_id = from.list(|from| {
            let id = ProducerId(from.i64()?);
            let epoch = ProducerEpoch(from.i16()?);
            Some((
                id,
                ProducerStateEntry {
                    epoch,
                    last_append_ms: from.optional()?,
                    batches: RetainedBatches::decode(from)?,
                },
            ))
        })?;
        Some(Self { by_id, writer_claim })
    }

    pub(crate) fn writer_claim(&self) -> Option<i32> {
        self.writer_claim
    }

    /// The producer's epoch, and its last batches in that epoch.
    #[inline]
    pub(crate) fn get(&self, id: ProducerId) -> Option<(ProducerEpoch, &RetainedBatches)> {
        self.by_id.get(&id).map(|producer| (producer.epoch, &producer.batches))
    }

    /// Every producer with a batch, a marker or an open transaction, in the order of their ids.
    pub(crate) fn describe(&self, transactions: &TransactionState) -> Vec<ProducerStatus> {
        let ids: BTreeSet<_> = self.by_id.keys().chain(transactions.producer_ids()).collect();
        let status = |id: &ProducerId| {
            let producer = self.by_id.get(id);
            let marker = transactions.last_marker(*id);
            let open = transactions.open(*id);
            let epochs = [producer.map(|it| it.epoch), marker.map(|it| it.epoch), open.map(|it| it.epoch)];
            let epoch = epochs.into_iter().flatten().max().unwrap_or(ProducerEpoch::NONE);
            let last = producer.filter(|it| it.epoch == epoch).map(|it| it.batches.last());
            ProducerStatus {
                id: *id,
                epoch,
                last_sequence: last.map(|batch| sequence_after(batch.next_sequence(), -1)),
                last_append_ms: producer
                    .and_then(|it| it.last_append_ms)
                    .max(marker.and_then(|it| it.appended_ms)),
                coordinator_epoch: marker.map(|it| it.coordinator_epoch),
                open,
            }
        };
        ids.into_iter().map(status).collect()
    }
}

/// What a log knows of one producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerStatus {
    pub id: ProducerId,
    pub epoch: ProducerEpoch,
    /// Absent if it has written nothing in this epoch.
    pub last_sequence: Option<i32>,
    pub last_append_ms: Option<i64>,
    /// The coordinator epoch of the producer's last marker.
    pub coordinator_epoch: Option<i32>,
    pub open: Option<OpenTransaction>,
}
