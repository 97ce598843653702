//! Transactions: a producer that writes only inside one, and the one that it has open.

mod error;
mod session;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anabranch_api::v1::CommittedOffset;
use parking_lot::Mutex;
use tokio::runtime::Handle;

pub use self::error::{Remedy, TransactionError};
use self::session::Session;
use crate::{Client, Delivery, Error, ErrorCode, GroupOffsets, Producer, Record, Result};

/// What became of a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// All of its records and offsets count.
    Committed,
    /// None of them does.
    Aborted,
}

/// Writes records and a group's offsets that take effect together or not at all. Start one with
/// [`ProducerBuilder::transactional`](crate::ProducerBuilder::transactional).
///
/// ```no_run
/// use anabranch_producer::{Client, Producer, Record};
///
/// # async fn example(client: Client) -> Result<(), Box<dyn std::error::Error>> {
/// let mut producer = Producer::builder(&client).transactional("payments-1").await?;
/// let transaction = producer.begin().await?;
/// transaction.send(Record::new("debits").key("alice").value("10")).await?;
/// transaction.send(Record::new("credits").key("bob").value("10")).await?;
/// transaction.commit().await?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct TransactionalProducer {
    session: Arc<Session>,
    runtime: Handle,
    /// A commit was asked for, and the application has not been told what became of it.
    in_doubt: bool,
    /// A transaction was begun and has not been ended or dropped, as when it was leaked.
    is_open: bool,
}

impl TransactionalProducer {
    pub(crate) async fn start(
        client: Client,
        producer: Producer,
        id: &str,
        timeout: Duration,
    ) -> Result<Self> {
        let session = Arc::new(Session::open(client, producer, id, timeout).await?);
        Ok(Self { session, runtime: Handle::current(), in_doubt: false, is_open: false })
    }

    /// Begins a transaction, once the last one has ended. While a commit's outcome is unknown it fails with
    /// [`Remedy::Resolve`].
    pub async fn begin(&mut self) -> Result<Transaction<'_>, TransactionError> {
        if self.in_doubt {
            let message = "call `resolve` before the next transaction";
            return Err(TransactionError::new(
                Remedy::Resolve,
                Error::new(ErrorCode::InvalidTransactionState, message),
            ));
        }
        self.resolve().await?;
        self.is_open = true;
        Ok(Transaction {
            owner: self,
            has_begun: Default::default(),
            failure: Default::default(),
            unadded: Default::default(),
            sequence: 0,
        })
    }

    /// Finds out what became of the last transaction, and completes it if need be. Call it after
    /// [`Remedy::Resolve`], or after a commit was cancelled. It is cancel-safe.
    pub async fn resolve(&mut self) -> Result<Outcome, TransactionError> {
        if std::mem::take(&mut self.is_open) {
            self.session.intend(Outcome::Aborted, true);
        }
        match self.finish_pending().await {
            Err(error) if error.remedy == Remedy::Abort => Ok(Outcome::Aborted),
            outcome => outcome,
        }
    }

    /// Waits until the last transaction has ended, which matters to a process that is about to exit, and says how.
    pub async fn close(mut self) -> Result<Outcome, TransactionError> {
        self.resolve().await
    }

    async fn finish_pending(&mut self) -> Result<Outcome, TransactionError> {
        let outcome = self.session.finish_pending().await;
        self.in_doubt = outcome.as_ref().is_err_and(|error| error.remedy == Remedy::Resolve);
        self.session.abort_in_background(&self.runtime);
        outcome
    }

    fn intend(&mut self, outcome: Outcome, has_begun: bool) {
        self.is_open = false;
        self.session.intend(outcome, has_begun);
    }
}

/// An open transaction. If it is dropped without [`commit`](Self::commit), it is aborted in the background.
///
/// It commits only if every record was delivered and all offsets were added, whether or not the application looked
/// at those results.
#[derive(Debug)]
#[must_use = "a transaction that is dropped is aborted"]
pub struct Transaction<'a> {
    owner: &'a mut TransactionalProducer,
    /// The coordinator may have heard of it.
    has_begun: AtomicBool,
    /// Why it cannot commit.
    failure: Mutex<Option<Error>>,
    /// The offsets that may not have been added, by group, topic and partition.
    unadded: BTreeMap<(String, String, i32), Error>,
    sequence: u64,
}

impl Transaction<'_> {
    /// As [`Producer::send`]. A delivered record is stored, and still counts only if the transaction commits.
    #[inline]
    pub async fn send(&self, record: Record<'_>) -> Result<Delivery, TransactionError> {
        let delivery = self.owner.session.producer.send(record).await.map_err(|error| self.fail(error))?;
        self.has_begun.store(true, Relaxed);
        Ok(delivery)
    }

    /// Makes a consumer's offsets part of the transaction. It is refused if the consumer has lost one of the partitions
    /// meanwhile, so no two members both commit what they made of a record.
    pub async fn add_offsets(
        &mut self,
        GroupOffsets(mut offsets): GroupOffsets,
    ) -> Result<(), TransactionError> {
        if offsets.offsets.is_empty() {
            return Ok(());
        }
        self.sequence += 1;
        offsets.sequence = self.sequence;
        *self.has_begun.get_mut() = true;
        let key = |one: &CommittedOffset| (offsets.group.clone(), one.topic.clone(), one.partition);
        let keys: Vec<_> = offsets.offsets.iter().map(key).collect();
        let cancelled = Error::new(ErrorCode::TimedOut, "the call was cancelled");
        self.unadded.extend(keys.iter().map(|key| (key.clone(), cancelled.clone())));
        let added = self.owner.session.add_offsets(offsets).await;
        for key in keys {
            match &added {
                Ok(()) => self.unadded.remove(&key),
                Err(error) => self.unadded.insert(key, error.clone()),
            };
        }
        added.map_err(|error| {
            if error.is_retriable() { TransactionError::new(Remedy::Retry, error) } else { self.fail(error) }
        })
    }

    fn fail(&self, error: Error) -> TransactionError {
        self.failure.lock().get_or_insert_with(|| error.clone());
        error.into()
    }

    /// Waits for every record to be delivered, and commits. Once it returns, readers of committed records can get
    /// them, unless a partition is unavailable or an older transaction is open there.
    ///
    /// After [`Remedy::Abort`] the transaction is aborted, or is being in the background. If the call is cancelled, the outcome is unknown
    /// until [`resolve`](TransactionalProducer::resolve).
    pub async fn commit(mut self) -> Result<(), TransactionError> {
        self.owner.in_doubt = true;
        let unadded = self.unadded.pop_first().map(|((group, topic, partition), error)| {
            error.context(format_args!("the offset of {group:?} for {topic}-{partition}"))
        });
        let failure = match self.failure.get_mut().take().or(unadded) {
            None => self.owner.session.producer.flush().await.err(),
            failure => failure,
        };
        let Some(cause) = failure else {
            self.owner.intend(Outcome::Committed, *self.has_begun.get_mut());
            return match self.owner.finish_pending().await? {
                Outcome::Committed => Ok(()),
                Outcome::Aborted => {
                    Err(Error::new(ErrorCode::TransactionAborted, "the coordinator aborted it").into())
                }
            };
        };
        // Only the coordinator knows whether a refused write means that this producer was fenced.
        match self.abort().await {
            Err(error) if error.remedy == Remedy::Stop => Err(error),
            _ => Err(TransactionError::new(Remedy::Abort, cause)),
        }
    }

    /// Aborts, and waits until that is durable.
    pub async fn abort(mut self) -> Result<(), TransactionError> {
        self.owner.intend(Outcome::Aborted, *self.has_begun.get_mut());
        self.owner.finish_pending().await.map(drop)
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        if self.owner.is_open {
            self.owner.intend(Outcome::Aborted, *self.has_begun.get_mut());
            self.owner.session.abort_in_background(&self.owner.runtime);
        }
    }
}
