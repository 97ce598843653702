//! A partition's part in transactions: which batches may open one, and the markers that end them.
//!
//! A batch opens a transaction only with the number that the coordinator gave when it added the partition. That is a
//! promise of a marker with the same number, so whichever of the two comes first, no transaction is left open.

use std::future::poll_fn;

use anabranch_api::internal::{TransactionMarker, WriteMarkersRequest, WriteMarkersResponse};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::PartitionId;
use anabranch_log::ProducerTransactionStatus;
use anabranch_record::{BatchHeader, Marker, ProducerEpoch, ProducerId, TransactionNumber};

use crate::partition::Partition;
use crate::{Appender, Broker};

/// Shows that the coordinator has the partition in a transaction (KIP-890).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VerificationGuard {
    pub number: TransactionNumber,
    /// The transaction has an epoch of its own, so its first batch here has sequence 0.
    pub is_new_epoch: bool,
}

impl Broker {
    /// `None` if the partition is not here. It waits for no disk.
    pub fn transaction_status(
        &self,
        partition: PartitionId,
        producer: ProducerId,
    ) -> Option<ProducerTransactionStatus> {
        Some(self.inner.replicas.get(partition)?.log.transaction_status(producer))
    }

    pub(crate) async fn write_markers(&self, request: WriteMarkersRequest) -> Result<WriteMarkersResponse> {
        let mut appender = self.appender();
        let mut response = WriteMarkersResponse::default();
        appender.submit_markers(request, self.inner.replicas.clock.now_ms())?;
        while appender.unanswered().0 > 0 {
            let outcomes = poll_fn(|cx| appender.poll_outcomes(cx)).await.into_iter();
            response
                .failed
                .extend(outcomes.filter_map(|one| Some((one.id as u32, one.result.err()?.into()))));
        }
        Ok(response)
    }
}

impl Appender {
    /// Each partition gets an outcome, whose id is its place in the request.
    pub fn submit_markers(&mut self, request: WriteMarkersRequest, now_ms: i64) -> Result<()> {
        let TransactionMarker { producer_id, producer_epoch, number, commit, coordinator_epoch } =
            request.marker.unwrap_or_default();
        let epoch = i16::try_from(producer_epoch).ok().filter(|epoch| *epoch >= 0 && producer_id >= 0);
        let epoch =
            epoch.ok_or_else(|| Error::new(ErrorCode::InvalidRequest, "a marker needs a producer"))?;
        let producer = ProducerId(producer_id);
        let epoch = ProducerEpoch(epoch);
        let number = number.map(TransactionNumber);
        let batch = Marker { producer, epoch, number, commits: commit, coordinator_epoch }.to_batch(now_ms);
        let partitions =
            request.partitions.into_iter().map(|key| Some(key).try_into()).collect::<Result<_>>()?;
        self.queue_markers(partitions, &batch);
        Ok(())
    }
}

/// Checks the batches of one append in turn, while no marker can come between them and the log.
#[derive(Debug, Default)]
pub(crate) struct TransactionStarts(Vec<(ProducerId, ProducerEpoch)>);

impl TransactionStarts {
    pub(crate) fn check(
        &mut self,
        partition: &Partition,
        batch: &BatchHeader,
        guard: Option<VerificationGuard>,
    ) -> Result<()> {
        let Some(stamp) = batch.producer().filter(|_| batch.is_transactional()) else { return Ok(()) };
        let status = partition.log.transaction_status(stamp.id);
        let producer = stamp.id;
        if status.is_open_in(stamp.epoch) || self.0.contains(&(producer, stamp.epoch)) {
            return Ok(());
        }
        let (code, message) = match guard.filter(|guard| !status.has_ended(guard.number)) {
            _ if status.last_marker_epoch > Some(stamp.epoch) => (
                ErrorCode::ProducerFenced,
                format!("producer {producer} has epoch {}, whose transaction has ended", stamp.epoch),
            ),
            None => {
                (ErrorCode::NotInTransaction, format!("producer {producer} has no open transaction here"))
            }
            Some(guard) if guard.is_new_epoch && stamp.base_sequence != 0 => (
                ErrorCode::OutOfOrderSequence,
                format!(
                    "producer {producer} sent sequence {}, and a transaction begins with 0",
                    stamp.base_sequence
                ),
            ),
            Some(_) => {
                self.0.push((producer, stamp.epoch));
                return Ok(());
            }
        };
        Err(Error::new(code, message).context(partition))
    }
}
