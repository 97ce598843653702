//! What a log remembers about its writers: idempotent producers' last batches, and the highest claim.
//!
//! The state changes only by applying a stored batch's header, so recovery arrives at the same state.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_record::{BatchHeader, Marker, Offset, ProducerEpoch, ProducerId, sequence_after};
use bytes::BufMut;

use crate::codec::{Decoder, put_optional};
use crate::history::{History, Remembered};
use crate::transactions::Transactions;
use crate::{AppendError, Appended, Log, OpenTransaction};

#[derive(Clone, Debug, Default)]
pub(crate) struct Producers {
    by_id: BTreeMap<ProducerId, Producer>,
    pub(crate) writer_claim: Option<i32>,
}

#[derive(Clone, Debug)]
struct Producer {
    epoch: ProducerEpoch,
    /// The clock at its last append. Recovery cannot know it, and leaves it to maintenance.
    last_append_ms: Option<i64>,
    batches: History,
}

impl Producers {
    /// Takes in a batch that is now in the log.
    pub(crate) fn apply(&mut self, batch: &BatchHeader, now_ms: Option<i64>, max_producers: usize) {
        self.writer_claim = self.writer_claim.max(batch.writer_claim());
        let Some(stamp) = batch.producer() else { return };
        let batch = Remembered::new(batch);
        match self.by_id.get_mut(&stamp.id).filter(|producer| producer.epoch == stamp.epoch) {
            Some(producer) => {
                producer.batches.push(batch);
                producer.last_append_ms = now_ms;
            }
            None => {
                let producer =
                    Producer { epoch: stamp.epoch, last_append_ms: now_ms, batches: History::new(batch) };
                self.by_id.insert(stamp.id, producer);
            }
        }
        if self.by_id.len() > max_producers.max(1) {
            self.forget_oldest();
        }
    }

    /// Forgets an eighth of the producers at once, so that the cost is spread over many appends.
    fn forget_oldest(&mut self) {
        let last_offset = |producer: &Producer| producer.batches.last().base_offset;
        let mut offsets: Vec<_> = self.by_id.values().map(last_offset).collect();
        let cutoff = *offsets.select_nth_unstable(self.by_id.len() / 8).1;
        self.by_id.retain(|_, producer| last_offset(producer) > cutoff);
    }

    /// Forgets the batches from `offset` on. A producer has no more in flight than are remembered, so none that it
    /// may retry is missing afterwards. A claim stays, since its epoch was given out whatever the log holds.
    pub(crate) fn forget_from(&mut self, offset: Offset) {
        self.by_id.retain(|_, producer| {
            let kept = History::of(producer.batches.iter().filter(|batch| batch.base_offset < offset));
            kept.map(|kept| producer.batches = kept).is_some()
        });
    }

    /// Takes in what another replica knows at the same offset, and says whether any of it was news.
    pub(crate) fn adopt(&mut self, other: Self) -> bool {
        let mut changed = other.writer_claim > self.writer_claim;
        self.writer_claim = self.writer_claim.max(other.writer_claim);
        for (id, theirs) in other.by_id {
            let is_known = |ours: &Producer| {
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

    /// Forgets the producers that have been silent for `expiry_ms`, and says whether there were any.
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
            let (id, epoch) = (ProducerId(from.i64()?), ProducerEpoch(from.i16()?));
            Some((id, Producer { epoch, last_append_ms: from.optional()?, batches: History::decode(from)? }))
        })?;
        Some(Self { by_id, writer_claim })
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
    /// That of its last marker.
    pub coordinator_epoch: Option<i32>,
    pub open: Option<OpenTransaction>,
}

impl Log {
    /// Whether the log holds the producer to a sequence. This waits for an append in progress.
    pub fn knows_producer(&self, id: ProducerId) -> bool {
        let writer = self.writer.lock();
        let transactions = self.transactions.read();
        Admission::new(&writer.producers, &transactions, 0).tip(id).is_some()
    }

    /// In the order of their ids. This waits for an append in progress.
    pub fn producers(&self) -> Vec<ProducerStatus> {
        let (writer, transactions) = (self.writer.lock(), self.transactions.read());
        let (producers, markers) = (&writer.producers.by_id, &transactions.markers.0);
        let ids: BTreeSet<_> =
            producers.keys().chain(markers.keys()).chain(transactions.open.keys()).collect();
        let status = |id: &ProducerId| {
            let (producer, marker, open) =
                (producers.get(id), markers.get(id), transactions.open.get(id).copied());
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

/// Decides on the batches of one append, each as if those admitted before it were already in the log.
/// Nothing changes until they are written, so a failed write needs no undoing.
pub(crate) struct Admission<'a> {
    stored: &'a Producers,
    transactions: &'a Transactions,
    writer_claim: Option<i32>,
    /// The epoch and next sequence of each producer in `admitted`.
    tips: BTreeMap<ProducerId, (ProducerEpoch, i32)>,
    pub(crate) admitted: Vec<BatchHeader>,
}

impl<'a> Admission<'a> {
    pub(crate) fn new(stored: &'a Producers, transactions: &'a Transactions, batches: usize) -> Self {
        let admitted = Vec::with_capacity(batches);
        Self { stored, transactions, writer_claim: stored.writer_claim, tips: BTreeMap::new(), admitted }
    }

    /// Admits a batch that has been given its offset, unless it is refused or a duplicate.
    pub(crate) fn admit(
        &mut self,
        batch: BatchHeader,
        writer_epoch: Option<i32>,
    ) -> Result<Appended, AppendError> {
        for got in [writer_epoch, batch.writer_claim()].into_iter().flatten() {
            if let Some(current) = self.writer_claim.filter(|&current| got < current) {
                return Err(AppendError::FencedWriter { current, got });
            }
        }
        let remembered = Remembered::new(&batch);
        if let Some(stamp) = batch.producer() {
            let (producer, got) = (stamp.id, stamp.base_sequence);
            let expected = match self.tip(producer) {
                Some((current, _)) if stamp.epoch < current => {
                    return Err(AppendError::StaleProducerEpoch { producer, current, got: stamp.epoch });
                }
                Some((current, next)) if stamp.epoch == current => next,
                Some(_) => 0,
                // Its state may have expired, or its topic was made again. The broker sees to it that this batch
                // overtakes none that was refused.
                None => got,
            };
            if got != expected {
                let original = self.original_of(&batch).map(|original| original.appended(true));
                return original.ok_or(AppendError::OutOfOrderSequence { producer, expected, got });
            }
            if !batch.is_transactional() && self.transactions.open.contains_key(&producer) {
                return Err(AppendError::OutsideTransaction { producer });
            }
            self.tips.insert(producer, (stamp.epoch, remembered.next_sequence()));
        }
        self.writer_claim = self.writer_claim.max(batch.writer_claim());
        self.admitted.push(batch);
        Ok(remembered.appended(false))
    }

    /// Admits a marker, unless its transaction has ended here before. A late copy would end the next one.
    pub(crate) fn admit_marker(
        &mut self,
        batch: BatchHeader,
        marker: &Marker,
    ) -> Result<Appended, AppendError> {
        let (Marker { producer, epoch, .. }, standing) =
            (*marker, self.transactions.standing(marker.producer));
        let appended = Remembered::new(&batch).appended(false);
        match marker.number {
            Some(number) if standing.has_ended(number) => {
                let offset = self.transactions.markers.0[&producer].offset;
                return Ok(Appended {
                    base_offset: offset,
                    last_offset: offset,
                    duplicate: true,
                    ..appended
                });
            }
            None if !standing.is_open_in(epoch) => return Err(AppendError::NothingToEnd { producer, epoch }),
            _ => self.admitted.push(batch),
        }
        Ok(appended)
    }

    /// The producer's epoch and next sequence, if they are known.
    fn tip(&self, id: ProducerId) -> Option<(ProducerEpoch, i32)> {
        self.tips.get(&id).copied().or_else(|| {
            let producer = self.stored.by_id.get(&id);
            let written = producer.map(|it| (it.epoch, it.batches.last().next_sequence()));
            // A marker may have begun a new epoch.
            let marker = self.transactions.markers.0.get(&id).filter(|marker| {
                marker.epoch > written.map_or(ProducerEpoch::NONE, |(epoch, _)| epoch)
                    && !self.transactions.standing(id).is_open_in(marker.epoch)
            });
            marker.map(|marker| (marker.epoch, 0)).or(written)
        })
    }

    fn original_of(&self, retry: &BatchHeader) -> Option<Remembered> {
        let (id, epoch) = (retry.producer_id, retry.producer_epoch);
        let admitted = self.admitted.iter().filter(|b| b.producer_id == id && b.producer_epoch == epoch);
        let stored = self.stored.by_id.get(&id).filter(|producer| producer.epoch == epoch);
        let stored = stored.into_iter().flat_map(|producer| producer.batches.iter());
        stored
            .chain(admitted.map(Remembered::new))
            .filter(|batch| {
                batch.base_sequence == retry.base_sequence
                    && batch.last_offset_delta == retry.last_offset_delta
            })
            .last()
    }
}
