//! A partition's part in transactions: which batches may open one, and the markers that end them.
//!
//! A batch opens a transaction only with the number that the coordinator gave when it enlisted the partition. That is a
//! promise of a marker with the same number, so whichever of the two comes first, no transaction is left open.

use std::future::poll_fn;

use anabranch_api::internal::{TransactionMarker, WriteMarkersRequest, WriteMarkersResponse};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::PartitionId;
use anabranch_log::ProducerTransactionStatus;
use anabranch_record::{BatchHeader, Marker, ProducerEpoch, ProducerId, TransactionNumber};

use crate::partition::Partition;
use crate::{Appender, Broker};

/// The coordinator's word that a partition is in a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Permit {
    pub number: TransactionNumber,
    /// The transaction has an epoch of its own, so its first batch here has sequence 0.
    pub is_new_epoch: bool,
}

impl Broker {
    /// `None` if the partition is not here. It waits for no disk.
    pub fn standing(
        &self,
        partition: PartitionId,
        producer: ProducerId,
    ) -> Option<ProducerTransactionStatus> {
        Some(self.inner.replicas.get(partition)?.log.transaction_status(producer))
    }

    pub(crate) async fn write_markers(&self, request: WriteMarkersRequest) -> Result<WriteMarkersResponse> {
        let (mut appender, mut response) = (self.appender(), WriteMarkersResponse::default());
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
        let (producer, epoch, number) =
            (ProducerId(producer_id), ProducerEpoch(epoch), number.map(TransactionNumber));
        let batch = Marker { producer, epoch, number, commits: commit, coordinator_epoch }.to_batch(now_ms);
        let partitions =
            request.partitions.into_iter().map(|key| Some(key).try_into()).collect::<Result<_>>()?;
        self.queue_markers(partitions, &batch);
        Ok(())
    }
}

/// Checks the batches of one append in turn, while no marker can come between them and the log.
#[derive(Debug, Default)]
pub(crate) struct Openings(Vec<(ProducerId, ProducerEpoch)>);

impl Openings {
    pub(crate) fn check(
        &mut self,
        partition: &Partition,
        batch: &BatchHeader,
        permit: Option<Permit>,
    ) -> Result<()> {
        let Some(stamp) = batch.producer().filter(|_| batch.is_transactional()) else { return Ok(()) };
        let (standing, producer) = (partition.log.transaction_status(stamp.id), stamp.id);
        if standing.is_open_in(stamp.epoch) || self.0.contains(&(producer, stamp.epoch)) {
            return Ok(());
        }
        let (code, message) = match permit.filter(|permit| !standing.has_ended(permit.number)) {
            _ if standing.last_marker_epoch > Some(stamp.epoch) => (
                ErrorCode::ProducerFenced,
                format!("producer {producer} has epoch {}, whose transaction has ended", stamp.epoch),
            ),
            None => {
                (ErrorCode::NotInTransaction, format!("producer {producer} has no open transaction here"))
            }
            Some(permit) if permit.is_new_epoch && stamp.base_sequence != 0 => (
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
