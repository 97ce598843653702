//! The way in for every batch that a client sends to this broker.
//!
//! [`ProduceSession::submit`] makes each check once, in this order: the right to write, whether this broker leads, the
//! quota, memory, and the transaction. The partition then validates the batch. The protocols differ only in
//! [`LeaderCheck`], [`TransactionFlow`], and whether a batch has a [round](ProducedBatch::round).

pub(crate) mod schema_check;
mod verifier;

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use anabranch_api::{Result, TopicId};
pub use anabranch_broker::{Acks, AppendOutcome, Stored};
use anabranch_broker::{Append, Appender};
use anabranch_cluster::security::{Direction, Operation};
use anabranch_cluster::{Caller, PartitionId};
use bytes::Bytes;
use futures_util::future::BoxFuture;

use self::schema_check::Schemas;
pub use self::verifier::TransactionFlow;
use self::verifier::TransactionVerifier;
use crate::admission::Lease;
use crate::partition_check::PartitionCheck;
use crate::recent_clients::Activity;
use crate::{Gateway, LeaderCheck, Rejection, Throttle, TopicRef};

/// What the batches of one request share.
#[derive(Debug)]
pub struct ProduceParams<'a> {
    pub acks: Acks,
    /// Empty if the producer has none.
    pub transactional_id: &'a str,
    pub flow: TransactionFlow,
    /// The request's memory, if the protocol counted that as it arrived. Otherwise the session counts the batches.
    pub lease: Option<Lease>,
}

#[derive(Debug)]
pub struct ProducedBatch {
    /// The protocol's own, repeated in the answer.
    pub id: u64,
    pub index: i32,
    /// With a round, a refused batch fails the partition's later ones in that round, so even the gateway's refusal
    /// comes in turn, as an [`AppendOutcome`]. A batch without a round stands alone, and is refused at once.
    pub round: Option<u32>,
    pub records: Bytes,
    /// The protocol has found it invalid. It is not appended, and the protocol reports that unless it is rejected.
    pub is_invalid: bool,
}

#[derive(Debug)]
pub struct Submitted {
    /// The batches that were refused at once, by id. Every other one that is valid gets an [`AppendOutcome`].
    pub rejected: Vec<(u64, Rejection)>,
    pub throttle: Throttle,
}

/// One connection's or stream's writes, which take effect in the order submitted.
pub struct ProduceSession {
    gateway: Arc<Gateway>,
    leader_check: LeaderCheck,
    appender: Appender,
    verifier: TransactionVerifier,
    /// A request that waits for its transaction's coordinator, and has the verifier meanwhile.
    verifying: Option<BoxFuture<'static, (TransactionVerifier, Vec<Append>)>>,
    /// The rest of a request that names a schema which this broker has not heard of, and the read that it waits for.
    awaiting_schemas: Option<(Vec<Append>, BoxFuture<'static, Result<Schemas>>)>,
}

impl ProduceSession {
    pub fn new(gateway: Arc<Gateway>, leader_check: LeaderCheck) -> Self {
        let mut appender = gateway.broker.appender();
        appender.schemas = Some(Arc::new(Schemas::as_last_read(&gateway)));
        Self {
            gateway,
            leader_check,
            appender,
            verifier: TransactionVerifier::default(),
            verifying: None,
            awaiting_schemas: None,
        }
    }

    /// Takes one request. The last one must have been [queued](Self::poll_queued). An error ends the session.
    pub fn submit<B: IntoIterator<Item = ProducedBatch>>(
        &mut self,
        caller: &Caller,
        params: ProduceParams<'_>,
        topics: impl IntoIterator<Item = (TopicRef, B)>,
    ) -> Result<Submitted> {
        assert!(
            self.verifying.is_none() && self.awaiting_schemas.is_none(),
            "a request would overtake the one before it"
        );
        let check = PartitionCheck::new(&self.gateway, caller, Operation::Write, self.leader_check);
        let mut appends = Vec::new();
        let mut rejected = Vec::new();
        for (topic, batches) in topics {
            let topic_id = check.topic(&topic);
            // Only Kafka's clients are shown lanes.
            if let (Ok(topic), LeaderCheck::Metadata) = (topic_id, self.leader_check)
                && check.image.topics.contains_key(&topic)
            {
                self.gateway.recent_clients.note(caller, Activity::Wrote(topic));
            }
            for batch in batches {
                let checked = topic_id.and_then(|topic| {
                    let partition = PartitionId::new(topic, batch.index);
                    check.leader(partition, None).map(|()| partition)
                });
                let (partition, guard) = match (checked, &topic) {
                    (Ok(partition), _) if batch.is_invalid => {
                        self.gateway.broker.note_refused(partition, &batch.records, false);
                        continue;
                    }
                    (Ok(partition), _) => (partition, check.refuse_write_to_lane(partition).map(|()| None)),
                    (Err(_), TopicRef::Id(id)) if batch.round.is_some() && topic_id.is_err() => {
                        (PartitionId::new(*id, batch.index), Err(check.explain(*id)))
                    }
                    (Err(rejection), _) => {
                        self.note_rejected(&check, caller, &topic, topic_id, &batch);
                        rejected.push((batch.id, rejection));
                        continue;
                    }
                };
                let ProducedBatch { id, round, records: batch, .. } = batch;
                appends.push(Append {
                    id,
                    partition,
                    round,
                    acks: params.acks,
                    batch,
                    writer_epoch: None,
                    guard,
                });
            }
        }

        let bytes = appends.iter().map(|append| append.batch.len()).sum();
        let throttle = self.gateway.charge_quota(caller, Direction::Produce, bytes);
        let lease = params.lease.unwrap_or_else(|| self.gateway.admission.requests.charge(bytes));
        self.appender.lease = Some(Arc::new(lease));
        if TransactionVerifier::is_needed_for(&appends) {
            self.start_verifying(caller.clone(), params.transactional_id.to_owned(), params.flow, appends);
        } else {
            self.queue(appends)?;
        }
        Ok(Submitted { rejected, throttle })
    }

    /// The client will retry a batch that came to the wrong broker or too early. The broker must know of it, so that
    /// the producer's next batch cannot overtake it.
    fn note_rejected(
        &self,
        check: &PartitionCheck<'_>,
        caller: &Caller,
        topic: &TopicRef,
        topic_id: Result<TopicId, Rejection>,
        batch: &ProducedBatch,
    ) {
        let broker = &self.gateway.broker;
        let topic_id = match (topic_id, topic) {
            (Ok(id), _) => id,
            // No right has been checked yet, and a user who has none must not be able to fill the broker's table.
            (Err(Rejection::UnknownTopicId), TopicRef::Id(id)) if check.image.allows_some_write(caller) => {
                *id
            }
            (Err(Rejection::UnknownTopicOrPartition), TopicRef::Name(name)) => {
                return broker.note_refused_for_unknown_topic(name, batch.index, &batch.records);
            }
            (Err(_), _) => return,
        };
        broker.note_refused(PartitionId::new(topic_id, batch.index), &batch.records, true);
    }

    fn start_verifying(
        &mut self,
        caller: Caller,
        transactional_id: String,
        flow: TransactionFlow,
        mut appends: Vec<Append>,
    ) {
        let gateway = self.gateway.clone();
        let mut verifier = std::mem::take(&mut self.verifier);
        self.verifying = Some(Box::pin(async move {
            verifier.verify(&gateway, &caller, &transactional_id, flow, &mut appends).await;
            (verifier, appends)
        }));
    }

    fn queue(&mut self, appends: Vec<Append>) -> Result<()> {
        let rest = self.appender.submit_until_unknown_schema(appends)?;
        if !rest.is_empty() {
            self.awaiting_schemas = Some((rest, Box::pin(Schemas::read_now(self.gateway.clone()))));
        }
        Ok(())
    }

    /// Ready once the last request is with the partitions. That may wait for its transaction's coordinator, and for
    /// the schema registry's topic.
    pub fn poll_queued(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if let Some(verifying) = &mut self.verifying {
            let (verifier, appends) = ready!(verifying.as_mut().poll(cx));
            self.verifier = verifier;
            self.verifying = None;
            self.queue(appends)?;
        }
        let Some((appends, reading)) = &mut self.awaiting_schemas else { return Poll::Ready(Ok(())) };
        let latest = ready!(reading.as_mut().poll(cx));
        let appends = std::mem::take(appends);
        self.awaiting_schemas = None;
        let usual = self.appender.schemas.clone();
        // Otherwise a batch that stays in doubt gets an error that its producer retries.
        if let Ok(latest) = latest {
            self.appender.schemas = Some(Arc::new(latest));
        }
        let submitted = self.appender.submit(appends);
        self.appender.schemas = usual;
        Poll::Ready(submitted)
    }

    pub async fn queued(&mut self) -> Result<()> {
        poll_fn(|cx| self.poll_queued(cx)).await
    }

    /// The outcomes that have come, once there is one.
    pub fn poll_outcomes(&mut self, cx: &Context<'_>) -> Poll<Vec<AppendOutcome>> {
        self.appender.poll_outcomes(cx)
    }

    /// How many queued batches have no outcome yet.
    pub fn unanswered_batches(&self) -> usize {
        self.appender.unanswered().0
    }

    pub fn unanswered_bytes(&self) -> usize {
        self.appender.unanswered().1
    }
}

impl fmt::Debug for ProduceSession {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProduceSession").field("appender", &self.appender).finish_non_exhaustive()
    }
}
