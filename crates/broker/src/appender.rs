//! One producer connection's appends: checked, handed to the writers in order, and answered as they complete.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::PartitionId;
use anabranch_record::{BatchHeader, Compression, Offset, RecordError, ValidBatch};
use bytes::Bytes;

use crate::batch_check::{Refusal, SchemaRules, admit, off_async_thread, writable};
use crate::growth::Grown;
use crate::inbox::{Inbox, Wakers};
use crate::partition::Partition;
use crate::refused_batches::SequencedBatch;
use crate::{Replicas, VerificationGuard};

/// One connection may name this many partitions, whether they exist or not.
const MAX_PARTITIONS: usize = 250_000;

/// Whatever counts the memory of some batches. It is dropped when the last of them is answered.
pub type Lease = Arc<dyn std::any::Any + Send + Sync>;

/// When an append is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acks {
    /// Once it is written. On a sole replica it waits as `All` does, so that the record is below the end offset.
    Leader,
    /// Once the high watermark has passed it.
    All,
}

/// One batch to append.
#[derive(Debug)]
pub struct Append {
    /// The caller's own, repeated in the outcome.
    pub id: u64,
    pub partition: PartitionId,
    /// After a refusal, the partition's later batches fail until one comes with a higher round. A batch
    /// without a round stands alone.
    pub round: Option<u32>,
    pub acks: Acks,
    pub batch: Bytes,
    /// A coordinator's epoch. An internal topic takes no batch without it.
    pub writer_epoch: Option<i32>,
    /// A transactional batch needs one, unless its transaction is open here. An error refuses the batch in its turn.
    pub guard: Result<Option<VerificationGuard>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stored {
    pub base_offset: Offset,
    pub log_append_time_ms: Option<i64>,
    pub log_start_offset: Offset,
}

#[derive(Debug)]
pub struct AppendOutcome {
    pub id: u64,
    /// The size of the batch.
    pub bytes: usize,
    /// After `TimedOut` the batch may or may not be in the log. After any other error it is not.
    pub result: Result<Stored>,
    /// The records for which the batch was refused, if it was for some of them (KIP-467).
    pub record_errors: Vec<RecordError>,
}

/// The way back to whoever sent a batch.
#[derive(Debug)]
pub(crate) struct Reply {
    inbox: Arc<Inbox<AppendOutcome>>,
    id: u64,
    bytes: usize,
    since: Instant,
    sequenced: Option<SequencedBatch>,
    _lease: Option<Lease>,
}

impl Reply {
    pub(crate) fn send(self, result: Result<Stored>, wakers: &mut Wakers) {
        self.answer(result, Vec::new(), wakers);
    }

    fn answer(self, result: Result<Stored>, record_errors: Vec<RecordError>, wakers: &mut Wakers) {
        if let (Some(batch), Err(error)) = (&self.sequenced, &result) {
            batch.refused(error);
        }
        crate::metrics::append_answered(self.since, result.as_ref().err());
        self.inbox.put(AppendOutcome { id: self.id, bytes: self.bytes, result, record_errors }, wakers);
    }
}

/// A batch's place among those of its partition and round.
#[derive(Debug, Default)]
pub(crate) struct BatchOrder {
    number: u64,
    /// The lowest number that was refused.
    first_refused: Option<Arc<AtomicU64>>,
}

impl BatchOrder {
    pub(crate) fn check(&self) -> Result<()> {
        if self.first_refused.as_ref().is_some_and(|first| first.load(Ordering::Acquire) < self.number) {
            Err(earlier_batch_failed())
        } else {
            Ok(())
        }
    }

    pub(crate) fn refuse(&self) {
        if let Some(first) = &self.first_refused {
            first.fetch_min(self.number, Ordering::AcqRel);
        }
    }
}

fn is_compressed(batch: &[u8]) -> bool {
    let codec = BatchHeader::parse(batch).and_then(|header| header.compression());
    codec.is_ok_and(|codec| codec != Compression::None)
}

fn earlier_batch_failed() -> Error {
    Error::new(ErrorCode::EarlierBatchFailed, "an earlier batch for this partition was refused")
}

/// A checked batch on its way to a writer thread.
#[derive(Debug)]
pub(crate) struct Job {
    pub(crate) partition: Arc<Partition>,
    pub(crate) batch: ValidBatch,
    pub(crate) acks: Acks,
    pub(crate) writer_epoch: Option<i32>,
    pub(crate) expected_offset: Option<Offset>,
    pub(crate) guard: Option<VerificationGuard>,
    pub(crate) order: BatchOrder,
    pub(crate) reply: Reply,
    _grown: Option<Grown>,
}

/// Appends batches in the order submitted. Those that were submitted go ahead even if this is dropped.
#[derive(Debug)]
pub struct Appender {
    replicas: Arc<Replicas>,
    inbox: Arc<Inbox<AppendOutcome>>,
    rounds: HashMap<PartitionId, (u32, Arc<AtomicU64>)>,
    submitted: u64,
    unanswered: usize,
    unanswered_bytes: usize,
    /// For an appender of one batch: it is refused unless it would get this base offset.
    pub expected_offset: Option<Offset>,
    /// What the next batches submitted count against. It ends when they are answered, even if this is gone by then.
    pub lease: Option<Lease>,
    /// Without them no value is checked, so whoever submits must have done that.
    pub schemas: Option<Arc<dyn SchemaRules>>,
}

impl Appender {
    pub fn new(replicas: Arc<Replicas>) -> Self {
        Self {
            replicas,
            inbox: Arc::default(),
            rounds: HashMap::new(),
            submitted: 0,
            unanswered: 0,
            unanswered_bytes: 0,
            expected_offset: None,
            lease: None,
            schemas: None,
        }
    }

    /// How many batches have no outcome yet, and their size. The caller stops submitting when that is too much.
    pub fn unanswered(&self) -> (usize, usize) {
        (self.unanswered, self.unanswered_bytes)
    }

    /// Each append gets exactly one outcome, unless this fails, which ends the connection.
    pub fn submit(&mut self, appends: Vec<Append>) -> Result<()> {
        self.submit_some(appends, false).map(drop)
    }

    /// As [`submit`](Self::submit), but it stops at a batch that [`schemas`](Self::schemas) cannot judge yet, and
    /// returns that one and all after it.
    pub fn submit_until_unknown_schema(&mut self, appends: Vec<Append>) -> Result<Vec<Append>> {
        self.submit_some(appends, true)
    }

    fn submit_some(&mut self, appends: Vec<Append>, may_stop: bool) -> Result<Vec<Append>> {
        if appends.iter().any(|append| is_compressed(&append.batch)) {
            off_async_thread(|| self.check_and_queue(appends, may_stop))
        } else {
            self.check_and_queue(appends, may_stop)
        }
    }

    fn check_and_queue(&mut self, appends: Vec<Append>, may_stop: bool) -> Result<Vec<Append>> {
        let mut jobs = Vec::new();
        let mut wakers = Wakers::default();
        let now_ms = self.replicas.clock.now_ms();
        let since = Instant::now();
        let lease = self.lease.take();
        let mut appends = appends.into_iter();
        let mut unsubmitted = Vec::new();
        while let Some(append) = appends.next() {
            let Append { id, partition, round, acks, ref batch, writer_epoch, ref guard } = append;
            if is_compressed(batch) && self.replicas.growth.is_full() {
                self.replicas.queue_jobs(std::mem::take(&mut jobs));
                self.replicas.growth.wait_for_room();
            }
            let order = self.next_in_order(partition, round)?;
            let is_in_turn = order.as_ref().map_or_else(|| Err(earlier_batch_failed()), BatchOrder::check);
            let checked = is_in_turn.and(guard.clone()).map_err(Refusal::from).and_then(|guard| {
                let partition = self.replicas.partition(partition)?;
                let batch =
                    admit(&partition, batch.clone(), acks, writer_epoch, self.schemas.as_deref(), now_ms)?;
                Ok((partition, batch, guard))
            });
            if may_stop && checked.as_ref().is_err_and(|refusal| refusal.needs_schemas) {
                unsubmitted.extend(std::iter::once(append).chain(appends));
                self.lease = lease;
                break;
            }
            let order = order.unwrap_or_default();
            let sent_bytes = batch.len();
            let sequenced = SequencedBatch::new(&self.replicas.refused_batches, partition, batch);
            let reply =
                Reply { sequenced, _lease: lease.clone(), ..self.expect_outcome(id, sent_bytes, since) };
            match checked {
                Ok((partition, batch, guard)) => {
                    // A transaction must not commit on the word of one replica.
                    let acks = if batch.header().is_transactional() { Acks::All } else { acks };
                    let expected_offset = self.expected_offset;
                    jobs.push(Job {
                        _grown: self.replicas.growth.charge(sent_bytes, batch.bytes().len()),
                        partition,
                        batch,
                        acks,
                        writer_epoch,
                        expected_offset,
                        guard,
                        order,
                        reply,
                    })
                }
                Err(Refusal { error, record_errors, .. }) => {
                    order.refuse();
                    reply.answer(Err(error), record_errors, &mut wakers);
                }
            }
        }
        self.replicas.queue_jobs(jobs);
        Ok(unsubmitted)
    }

    pub(crate) fn queue_markers(&mut self, partitions: Vec<PartitionId>, marker: &ValidBatch) {
        let mut jobs = Vec::new();
        let mut wakers = Wakers::default();
        for (partition, id) in partitions.into_iter().zip(0..) {
            let reply = self.expect_outcome(id, marker.bytes().len(), Instant::now());
            let checked = self.replicas.partition(partition);
            // A transaction may name a mirrored partition, and cannot have written to it. It must still be able to end.
            let is_mirrored = |partition: &Arc<Partition>| {
                partition.leading().is_ok_and(|one| one.config.mirrored().is_some())
            };
            if marker.header().base_sequence >= 0 && checked.as_ref().is_ok_and(is_mirrored) {
                let nowhere = Stored {
                    base_offset: Offset(-1),
                    log_append_time_ms: None,
                    log_start_offset: Offset(-1),
                };
                reply.send(Ok(nowhere), &mut wakers);
                continue;
            }
            match checked.and_then(|partition| writable(&partition, Acks::All, None).map(|_| partition)) {
                Ok(partition) => {
                    let batch = marker.clone();
                    jobs.push(Job {
                        partition,
                        batch,
                        acks: Acks::All,
                        writer_epoch: Default::default(),
                        expected_offset: Default::default(),
                        guard: Default::default(),
                        order: Default::default(),
                        reply,
                        _grown: None,
                    })
                }
                Err(error) => reply.send(Err(error), &mut wakers),
            }
        }
        self.replicas.queue_jobs(jobs);
    }

    fn expect_outcome(&mut self, id: u64, bytes: usize, since: Instant) -> Reply {
        self.unanswered += 1;
        self.unanswered_bytes += bytes;
        Reply { inbox: self.inbox.clone(), id, bytes, since, sequenced: None, _lease: None }
    }

    /// `None` if a later round has begun.
    fn next_in_order(&mut self, partition: PartitionId, round: Option<u32>) -> Result<Option<BatchOrder>> {
        let Some(round) = round else { return Ok(Some(BatchOrder::default())) };
        if self.rounds.len() >= MAX_PARTITIONS && !self.rounds.contains_key(&partition) {
            let message = format!("one stream may write to at most {MAX_PARTITIONS} partitions");
            return Err(Error::new(ErrorCode::InvalidRequest, message));
        }
        let fresh = || (round, Arc::new(AtomicU64::new(u64::MAX)));
        let current = self.rounds.entry(partition).or_insert_with(fresh);
        if round > current.0 {
            *current = fresh();
        }
        self.submitted += 1;
        Ok((round == current.0)
            .then(|| BatchOrder { number: self.submitted, first_refused: Some(current.1.clone()) }))
    }

    /// The outcomes that have come, once there is one.
    pub fn poll_outcomes(&mut self, cx: &Context<'_>) -> Poll<Vec<AppendOutcome>> {
        let outcomes = ready!(self.inbox.poll_take(cx));
        self.unanswered -= outcomes.len();
        self.unanswered_bytes -= outcomes.iter().map(|outcome| outcome.bytes).sum::<usize>();
        Poll::Ready(outcomes)
    }
}
