//! Checks sequences, epochs and writer claims before an append. Kafka's `ProducerAppendInfo`.

use std::collections::BTreeMap;

use anabranch_record::{BatchHeader, Marker, ProducerEpoch, ProducerId};

use crate::error::Result;
use crate::producer::batches::BatchMetadata;
use crate::producer::state::ProducerStateManager;
use crate::producer::transactions::TransactionState;
use crate::{AppendError, Appended};

/// Validates the batches of one append, each as if those accepted before it were already in the log. Nothing changes
/// until they are written, so a failed write needs no undoing.
pub(crate) struct AppendValidator<'a> {
    stored: &'a ProducerStateManager,
    transactions: &'a TransactionState,
    writer_claim: Option<i32>,
    /// The epoch and next sequence of each producer in `accepted`.
    next_sequences: BTreeMap<ProducerId, (ProducerEpoch, i32)>,
    accepted: Vec<BatchHeader>,
}

impl<'a> AppendValidator<'a> {
    pub(crate) fn new(
        stored: &'a ProducerStateManager,
        transactions: &'a TransactionState,
        batches: usize,
    ) -> Self {
        let accepted = Vec::with_capacity(batches);
        Self {
            stored,
            transactions,
            writer_claim: stored.writer_claim(),
            next_sequences: BTreeMap::new(),
            accepted,
        }
    }

    /// Accepts a batch that has been given its offset, unless it is refused or a duplicate.
    pub(crate) fn validate(
        &mut self,
        batch: BatchHeader,
        writer_epoch: Option<i32>,
    ) -> Result<Appended, AppendError> {
        for got in [writer_epoch, batch.writer_claim()].into_iter().flatten() {
            if let Some(current) = self.writer_claim.filter(|&current| got < current) {
                return Err(AppendError::FencedWriter { current, got });
            }
        }
        let metadata = BatchMetadata::new(&batch);
        if let Some(stamp) = batch.producer() {
            let producer = stamp.id;
            let got = stamp.base_sequence;
            let expected = match self.next_sequence(producer) {
                Some((current, _)) if stamp.epoch < current => {
                    return Err(AppendError::StaleProducerEpoch { producer, current, got: stamp.epoch });
                }
                Some((current, next)) if stamp.epoch == current => next,
                Some(_) => 0,
                // The producer's state may have expired, or the topic was recreated. The broker makes sure that this
                // batch does not overtake one that was refused.
                None => got,
            };
            if got != expected {
                let original = self.find_duplicate(&batch).map(|original| original.appended(true));
                return original.ok_or(AppendError::OutOfOrderSequence { producer, expected, got });
            }
            if !batch.is_transactional() && self.transactions.open(producer).is_some() {
                return Err(AppendError::OutsideTransaction { producer });
            }
            self.next_sequences.insert(producer, (stamp.epoch, metadata.next_sequence()));
        }
        self.writer_claim = self.writer_claim.max(batch.writer_claim());
        self.accepted.push(batch);
        Ok(metadata.appended(false))
    }

    /// Accepts a marker, unless its transaction has ended here before. A late copy would end the next one.
    pub(crate) fn validate_marker(
        &mut self,
        batch: BatchHeader,
        marker: &Marker,
    ) -> Result<Appended, AppendError> {
        let Marker { producer, epoch, .. } = *marker;
        let status = self.transactions.status(producer);
        let appended = BatchMetadata::new(&batch).appended(false);
        match marker.number {
            Some(number) if status.has_ended(number) => {
                let offset =
                    self.transactions.last_marker(producer).expect("a transaction ends with a marker").offset;
                return Ok(Appended {
                    base_offset: offset,
                    last_offset: offset,
                    duplicate: true,
                    ..appended
                });
            }
            None if !status.is_open_in(epoch) => {
                return Err(AppendError::NoOpenTransaction { producer, epoch });
            }
            _ => self.accepted.push(batch),
        }
        Ok(appended)
    }

    /// The producer's epoch and next sequence, if they are known.
    fn next_sequence(&self, id: ProducerId) -> Option<(ProducerEpoch, i32)> {
        self.next_sequences.get(&id).copied().or_else(|| {
            let producer = self.stored.get(id);
            let written = producer.map(|(epoch, batches)| (epoch, batches.last().next_sequence()));
            // A marker may have begun a new epoch.
            let marker = self.transactions.last_marker(id).filter(|marker| {
                marker.epoch > written.map_or(ProducerEpoch::NONE, |(epoch, _)| epoch)
                    && !self.transactions.status(id).is_open_in(marker.epoch)
            });
            marker.map(|marker| (marker.epoch, 0)).or(written)
        })
    }

    fn find_duplicate(&self, retry: &BatchHeader) -> Option<BatchMetadata> {
        let id = retry.producer_id;
        let epoch = retry.producer_epoch;
        let accepted = self.accepted.iter().filter(|b| b.producer_id == id && b.producer_epoch == epoch);
        let stored = self.stored.get(id).filter(|(stored_epoch, _)| *stored_epoch == epoch);
        let stored = stored.into_iter().flat_map(|(_, batches)| batches.iter());
        stored
            .chain(accepted.map(BatchMetadata::new))
            .filter(|batch| {
                batch.base_sequence == retry.base_sequence
                    && batch.last_offset_delta == retry.last_offset_delta
            })
            .last()
    }

    /// Whether the producer's next batch must have a certain sequence.
    pub(crate) fn has_state(&self, id: ProducerId) -> bool {
        self.next_sequence(id).is_some()
    }

    /// The batches to write, in order.
    pub(crate) fn into_accepted(self) -> Vec<BatchHeader> {
        self.accepted
    }
}
