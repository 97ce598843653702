//! Verifies one connection's transactional batches with their coordinator (KIP-890), where a partition has no open
//! transaction of the producer.

use std::collections::HashMap;

use anabranch_api::v1::TransactionalProducer;
use anabranch_api::{Error, ErrorCode};
use anabranch_broker::{Append, VerificationGuard};
use anabranch_cluster::security::{Operation, Resource};
use anabranch_cluster::{Caller, PartitionId};
use anabranch_record::{BatchHeader, ProducerEpoch, ProducerId, TransactionNumber};

use crate::Gateway;

/// What a write does about a partition that has no open transaction of its producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionFlow {
    /// It adds the partition to the transaction, as in Kafka's transaction version 2 and our own API.
    AddPartition,
    /// It is refused unless the client has added the partition itself.
    VerifyOnly,
}

/// The guards that one connection was given. They serve the batches that follow a transaction's first before that
/// has reached the log.
#[derive(Debug, Default)]
pub(super) struct TransactionVerifier {
    holder: Option<(ProducerId, ProducerEpoch)>,
    guards: HashMap<PartitionId, TransactionNumber>,
}

/// Whose transaction a batch is in. One that is damaged is left for the broker to refuse.
fn transaction_of(append: &Append) -> Option<(ProducerId, ProducerEpoch)> {
    let header = BatchHeader::parse(&append.batch).ok().filter(BatchHeader::is_transactional)?;
    header.producer().filter(|_| append.guard.is_ok()).map(|stamp| (stamp.id, stamp.epoch))
}

impl TransactionVerifier {
    /// Whether these must go through [`verify`](Self::verify).
    pub(super) fn is_needed_for(appends: &[Append]) -> bool {
        appends.iter().any(|append| transaction_of(append).is_some())
    }

    /// Gives each transactional batch its guard or its refusal, with at most one call to the coordinator.
    pub(super) async fn verify(
        &mut self,
        gateway: &Gateway,
        caller: &Caller,
        id: &str,
        flow: TransactionFlow,
        appends: &mut [Append],
    ) {
        let Some(holder @ (producer, epoch)) = appends.iter().find_map(transaction_of) else { return };
        if self.holder.replace(holder) != Some(holder) {
            self.guards.clear();
        }
        let allowed = if id.is_empty() {
            let message = "a transactional batch needs its request to name the transactional id";
            Err(Error::new(ErrorCode::TransactionalIdNotAuthorized, message))
        } else {
            gateway.authorize(caller, Operation::Write, Resource::TransactionalId(id))
        };
        let guard =
            |number| Some(VerificationGuard { number, is_new_epoch: flow == TransactionFlow::AddPartition });
        let mut lacking = Vec::new();
        for append in appends {
            let Some(of) = transaction_of(append) else { continue };
            let status = gateway.broker.transaction_status(append.partition, producer);
            let kept = self.guards.get(&append.partition).copied();
            append.guard = match (&allowed, status) {
                (Err(error), _) => Err(error.clone()),
                _ if of != holder => Err(Error::new(
                    ErrorCode::InvalidRecord,
                    "a request holds the batches of one transaction only",
                )),
                // The broker says where the partition is.
                (_, None) => Ok(None),
                (_, Some(status)) => match kept.filter(|number| !status.has_ended(*number)) {
                    Some(number) => Ok(guard(number)),
                    None if status.is_open_in(epoch) => Ok(None),
                    None => {
                        lacking.push(append);
                        continue;
                    }
                },
            };
        }
        if lacking.is_empty() {
            return;
        }
        let partitions: Vec<_> = lacking.iter().map(|append| append.partition).collect();
        let producer_id = producer.0;
        let producer_epoch = epoch.0.into();
        let producer = TransactionalProducer { transactional_id: id.to_owned(), producer_id, producer_epoch };
        let added = gateway.add_to_transaction(caller, &producer, &partitions, None, flow).await;
        self.guards
            .extend(added.iter().flat_map(|number| partitions.iter().map(|partition| (*partition, *number))));
        lacking.into_iter().for_each(|append| append.guard = added.clone().map(guard));
    }
}
