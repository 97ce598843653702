//! A transactional id's dealings with its coordinator. What is still to be done is noted before each call, so whoever
//! comes next finishes what a cancelled call or a dropped transaction left.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anabranch_api::message;
use anabranch_api::v1::transaction_service_client::TransactionServiceClient;
use anabranch_api::v1::{
    AddOffsetsRequest, CommitOffsetsRequest, EndTransactionRequest, InitTransactionsRequest,
    TransactionalProducer as Identity,
};
use anabranch_record::{ProducerEpoch, ProducerId};
use anabranch_transport::sized;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::AbortHandle;

use super::{Outcome, Remedy, TransactionError};
use crate::{Client, ErrorCode, Producer, Result};

const ABORT_RETRY_PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone, Debug)]
enum Phase {
    /// With what became of the last transaction.
    Complete(Outcome),
    Aborting,
    Committing,
    Stopped(TransactionError),
}

#[derive(Debug)]
pub(super) struct Session {
    client: Client,
    pub(super) producer: Producer,
    /// Held across a call that ends a transaction.
    identity: tokio::sync::Mutex<Identity>,
    phase: Mutex<Phase>,
    /// An earlier try of this commit may have got through.
    may_have_committed: AtomicBool,
    aborter: Mutex<Option<AbortHandle>>,
}

impl Session {
    pub(super) async fn open(
        client: Client,
        producer: Producer,
        id: &str,
        timeout: Duration,
    ) -> Result<Self> {
        let timeout_ms = timeout.as_millis().try_into().unwrap_or(i32::MAX);
        let asker = &client;
        let request = &message!(InitTransactionsRequest { transactional_id: id.to_owned(), timeout_ms });
        let call = |channel| async move {
            TransactionServiceClient::new(channel).init_transactions(asker.request(request.clone())).await
        };
        let identity = client.call(call).await?.producer.unwrap_or_default();
        restart(&producer, &identity).await?;
        let phase = Mutex::new(Phase::Complete(Outcome::Aborted));
        let may_have_committed = AtomicBool::new(false);
        Ok(Self {
            client,
            producer,
            identity: identity.into(),
            phase,
            may_have_committed,
            aborter: Mutex::default(),
        })
    }

    pub(super) async fn add_offsets(&self, offsets: CommitOffsetsRequest) -> Result<()> {
        let producer = Some(self.identity.lock().await.clone());
        let request = &message!(AddOffsetsRequest { producer, offsets: Some(offsets) });
        let call = |channel| async move {
            sized!(TransactionServiceClient::new(channel))
                .add_offsets(self.client.request(request.clone()))
                .await
        };
        self.client.call(call).await.map(drop)
    }

    /// Notes how the open transaction is to end. One that the coordinator cannot have heard of ends at once.
    pub(super) fn intend(&self, outcome: Outcome, has_begun: bool) {
        self.may_have_committed.store(false, Relaxed);
        *self.phase.lock() = match outcome {
            _ if !has_begun => Phase::Complete(outcome),
            Outcome::Committed => Phase::Committing,
            Outcome::Aborted => Phase::Aborting,
        };
    }

    /// Ends the last transaction, if that is still to do. A commit that the coordinator refuses becomes an abort, and
    /// its cause is the error.
    pub(super) async fn finish_pending(&self) -> Result<Outcome, TransactionError> {
        let mut identity = self.identity.lock().await;
        let mut refusal = None;
        loop {
            let commit = match self.phase.lock().clone() {
                Phase::Complete(outcome) => return refusal.map_or(Ok(outcome), Err),
                Phase::Stopped(error) => return Err(error),
                phase => matches!(phase, Phase::Committing),
            };
            let (ended, is_first_try) = self.end(&identity, commit).await;
            let phase = match ended {
                Ok(next) => {
                    *identity = next;
                    Phase::Complete(if commit { Outcome::Committed } else { Outcome::Aborted })
                }
                Err(error) if error.is_retriable() || error.code() == ErrorCode::Internal => {
                    let remedy = if commit { Remedy::Resolve } else { Remedy::Retry };
                    return Err(refusal.unwrap_or(TransactionError::new(remedy, error)));
                }
                Err(error)
                    if commit
                        && matches!(
                            error.code(),
                            ErrorCode::TransactionAborted | ErrorCode::InvalidTransactionState
                        ) =>
                {
                    refusal = Some(TransactionError::new(Remedy::Abort, error));
                    Phase::Aborting
                }
                Err(cause) => Phase::Stopped(TransactionError {
                    remedy: Remedy::Stop,
                    outcome_unknown: commit && !is_first_try,
                    cause,
                }),
            };
            *self.phase.lock() = phase;
        }
    }

    /// Sees an abort through in the background, since others may wait for it. Once the producer is dropped, a
    /// failure leaves it to the timeout.
    pub(super) fn abort_in_background(self: &Arc<Self>, runtime: &Handle) {
        let is_aborting = |session: &Self| matches!(*session.phase.lock(), Phase::Aborting);
        if !is_aborting(self) {
            return;
        }
        let session = self.clone();
        let task = runtime.spawn(async move {
            while is_aborting(&session)
                && session.finish_pending().await.is_err()
                && Arc::strong_count(&session) > 1
            {
                tokio::time::sleep(ABORT_RETRY_PAUSE).await;
            }
        });
        self.aborter.lock().replace(task.abort_handle()).inspect(AbortHandle::abort);
    }

    /// Returns the next identity, which the producer then has, and whether no earlier try can have got through.
    async fn end(&self, identity: &Identity, commit: bool) -> (Result<Identity>, bool) {
        let request = &message!(EndTransactionRequest { producer: Some(identity.clone()), commit });
        let is_first_try = &AtomicBool::new(true);
        let call = |channel| async move {
            is_first_try.store(!self.may_have_committed.swap(true, Relaxed), Relaxed);
            TransactionServiceClient::new(channel).end_transaction(self.client.request(request.clone())).await
        };
        let ended = match self.client.call(call).await.map(|ended| ended.producer.unwrap_or_default()) {
            Ok(next) => restart(&self.producer, &next).await.map(|()| next),
            Err(error) => Err(error),
        };
        (ended, is_first_try.load(Relaxed))
    }
}

async fn restart(producer: &Producer, identity: &Identity) -> Result<()> {
    producer.restart(ProducerId(identity.producer_id), ProducerEpoch(identity.producer_epoch as i16)).await
}
