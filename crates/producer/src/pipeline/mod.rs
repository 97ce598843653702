//! One partition's batches from closing to completion: sequence numbers, retries that keep order, and timeouts.
//! It does no I/O and reads no clock.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;

use anabranch_record::{BatchBuilder, ProducerEpoch, ProducerId, ProducerStamp, restamp, sequence_after};
use anabranch_transport::Backoff;
use bytes::Bytes;
use tokio::time::Instant;

use crate::accumulator::FilledBatch;
use crate::buffer_pool::BufferPool;
use crate::builder::Settings;
use crate::delivery::{Outcome, Promise, Stored};
use crate::{Acks, Error, ErrorCode, Result};

/// The broker remembers this many of a producer's batches on a partition, so no more may be unanswered.
const MAX_IN_FLIGHT: usize = 32;

/// What completed batches have freed, and the first failure among them.
#[derive(Debug, Default)]
pub(crate) struct Completions {
    pub(crate) bytes: usize,
    pub(crate) buffer_pool: BufferPool,
    pub(crate) failure: Option<Error>,
}

#[derive(Debug)]
enum Payload {
    Unsealed(BatchBuilder),
    Sealed(Bytes),
}

#[derive(Debug)]
struct Batch {
    payload: Payload,
    records: i32,
    /// Whether the payload carries the stamp that it must be sent with.
    stamped: bool,
    promise: Promise,
    charged_bytes: usize,
    opened_at: Instant,
    /// The number and time of the try that is unanswered.
    attempt: Option<(u32, Instant)>,
    /// An earlier try ended with no word of whether it was written.
    maybe_written: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Pipeline {
    /// Oldest first. Unless `halted`, the first `in_flight` are those that are unanswered.
    queue: VecDeque<Batch>,
    in_flight: usize,
    /// A batch failed, so nothing is sent until every other is answered and the order is known again.
    halted: bool,
    /// The broker expects another sequence than ours, so the queue must start again under a new epoch.
    resequence: bool,
    attempts: u32,
    pub(crate) round: u32,
    pub(crate) retry_at: Option<Instant>,
    backoff: Backoff,
    /// The stamp of the next batch that has none.
    next_stamp: Option<ProducerStamp>,
    last_error: Option<Error>,
}

impl Pipeline {
    pub(crate) fn push(
        &mut self,
        FilledBatch { builder, promise, charged_bytes, opened_at, .. }: FilledBatch,
    ) {
        self.queue.push_back(Batch {
            records: builder.record_count() as i32,
            payload: Payload::Unsealed(builder),
            stamped: false,
            promise,
            charged_bytes,
            opened_at,
            attempt: None,
            maybe_written: false,
        });
    }

    pub(crate) fn len(&self) -> usize {
        self.queue.len()
    }

    pub(crate) fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub(crate) fn outcomes(&self) -> impl Iterator<Item = Arc<Outcome>> {
        self.queue.iter().map(|batch| batch.promise.outcome())
    }

    /// When the oldest unanswered batch was sent.
    pub(crate) fn waiting_since(&self) -> Option<Instant> {
        self.queue.iter().find_map(|batch| Some(batch.attempt?.1))
    }

    /// Whether a batch could go now, or once `retry_at` has passed.
    pub(crate) fn has_unsent(&self) -> bool {
        !self.halted && self.in_flight < self.queue.len().min(MAX_IN_FLIGHT)
    }

    /// Whether it must be [given an identity](Self::identify) before it can send.
    pub(crate) fn lacks_identity(&self) -> bool {
        self.next_stamp.is_none()
    }

    pub(crate) fn identify(&mut self, id: ProducerId, epoch: ProducerEpoch) {
        self.next_stamp = Some(ProducerStamp { id, epoch, base_sequence: 0 });
    }

    /// Seals the batch that was just pushed, if its sequence is already known. Its bytes are still in the
    /// processor's cache now, and will not be by the time that its turn comes.
    pub(crate) fn seal_last(&mut self, settings: &Settings) {
        let follows_stamped = self.queue.iter().nth_back(1).is_none_or(|before| before.stamped);
        if follows_stamped && !(settings.idempotent && self.lacks_identity()) {
            self.seal(self.queue.len() - 1, settings);
        }
    }

    /// A batch's bytes, with the next stamp if it has none. Every batch before it must have its own.
    fn seal(&mut self, index: usize, settings: &Settings) -> Bytes {
        let batch = &mut self.queue[index];
        let stamp = self.next_stamp.filter(|_| !batch.stamped);
        let bytes = match std::mem::replace(&mut batch.payload, Payload::Sealed(Bytes::new())) {
            Payload::Unsealed(mut builder) => {
                if settings.transactional_id.is_some() {
                    builder.set_transactional();
                }
                builder.finish(settings.compression, stamp)
            }
            Payload::Sealed(bytes) if stamp.is_some() => restamp(&bytes, stamp).expect("we built this batch"),
            Payload::Sealed(bytes) => bytes,
        };
        if let Some(stamp) = stamp {
            let base_sequence = sequence_after(stamp.base_sequence, batch.records);
            self.next_stamp = Some(ProducerStamp { base_sequence, ..stamp });
        }
        batch.payload = Payload::Sealed(bytes.clone());
        batch.stamped = true;
        bytes
    }

    /// Takes the next batch as sent, and returns its attempt number and bytes. Call only if it
    /// [has one](Self::has_unsent).
    pub(crate) fn send_next(&mut self, settings: &Settings, now: Instant) -> (u32, Bytes) {
        let bytes = self.seal(self.in_flight, settings);
        self.attempts = self.attempts.wrapping_add(1);
        let batch = &mut self.queue[self.in_flight];
        batch.attempt = Some((self.attempts, now));
        self.in_flight += 1;
        self.retry_at = None;
        (self.attempts, bytes)
    }

    /// Takes the broker's answer to one try. An answer to a try that was given up is ignored.
    pub(crate) fn answer(
        &mut self,
        attempt: u32,
        result: Result<Stored>,
        settings: &Settings,
        now: Instant,
        completions: &mut Completions,
    ) {
        let answered = |batch: &Batch| batch.attempt.is_some_and(|(number, _)| number == attempt);
        let Some(index) = self.queue.iter().take(MAX_IN_FLIGHT).position(answered) else { return };
        self.take_back(index, result.as_ref().is_err_and(|error| error.code() == ErrorCode::TimedOut));
        match result {
            Ok(stored) => {
                self.complete(index, Ok(stored), completions);
                self.backoff.reset();
                self.last_error = None;
            }
            Err(error) => {
                self.halted = true;
                let code = error.code();
                let hopeless = if code == ErrorCode::DiskFull {
                    !settings.wait_for_disk_space
                } else {
                    !error.is_retriable()
                };
                // A transaction's epoch is the coordinator's to change, and a gap in it is a reason to abort.
                if code == ErrorCode::OutOfOrderSequence && settings.transactional_id.is_none() {
                    // With nothing before it unanswered, this proves that neither it nor any after it is written.
                    self.resequence |= index == 0;
                } else if hopeless {
                    self.complete(index, Err(error), completions);
                } else if code != ErrorCode::EarlierBatchFailed {
                    self.last_error = Some(error);
                }
            }
        }
        self.resume_if_drained(now);
    }

    /// Gives up on every unanswered try, because its stream broke or the partition moved.
    pub(crate) fn interrupt(
        &mut self,
        error: &Error,
        settings: &Settings,
        now: Instant,
        completions: &mut Completions,
    ) {
        while let Some(index) =
            self.queue.iter().take(MAX_IN_FLIGHT).position(|batch| batch.attempt.is_some())
        {
            self.take_back(index, true);
            if settings.acks == Acks::None {
                self.complete(index, Err(error.clone()), completions);
            }
        }
        self.halted = true;
        self.last_error = Some(error.clone());
        self.resume_if_drained(now);
    }

    /// Notes why nothing can be sent, for the message of a batch that times out.
    pub(crate) fn note(&mut self, error: &Error) {
        self.last_error = Some(error.clone());
    }

    pub(crate) fn fail_all(&mut self, error: &Error, now: Instant, completions: &mut Completions) {
        while !self.queue.is_empty() {
            self.complete(0, Err(error.clone()), completions);
        }
        self.resume_if_drained(now);
    }

    /// Fails the batches whose delivery timeout has passed.
    pub(crate) fn expire(&mut self, settings: &Settings, now: Instant, completions: &mut Completions) {
        let timeout = settings.delivery_timeout;
        while self.queue.front().is_some_and(|batch| now >= batch.opened_at + timeout) {
            let error =
                self.last_error.clone().unwrap_or_else(|| Error::new(ErrorCode::TimedOut, "no answer"));
            self.complete(
                0,
                Err(error.context(format_args!("not delivered within {timeout:?}"))),
                completions,
            );
        }
        self.resume_if_drained(now);
    }

    /// Fails what is left of a transaction, and takes the identity of the next.
    pub(crate) fn restart(&mut self, id: ProducerId, epoch: ProducerEpoch, completions: &mut Completions) {
        while !self.queue.is_empty() {
            self.complete(
                0,
                Err(Error::new(ErrorCode::TransactionAborted, "its transaction was aborted")),
                completions,
            );
        }
        // The broker may yet refuse one of those, and that must not fail the batches that follow.
        *self = Self { attempts: self.attempts, round: self.round.wrapping_add(1), ..Self::default() };
        self.identify(id, epoch);
    }

    /// Numbers the queue again from 0, for a partition that holds none of it. A new epoch keeps the broker from
    /// taking a batch for an earlier one with its sequence. Past the last epoch it needs a new producer id.
    pub(crate) fn start_afresh(&mut self, with_new_epoch: bool) {
        self.next_stamp = self.next_stamp.and_then(|ProducerStamp { id, epoch, .. }| {
            Some(ProducerStamp {
                id,
                epoch: ProducerEpoch(epoch.0.checked_add(with_new_epoch.into())?),
                base_sequence: 0,
            })
        });
        for batch in &mut self.queue {
            batch.stamped = false;
            batch.maybe_written = false;
        }
    }

    fn take_back(&mut self, index: usize, maybe_written: bool) {
        let batch = &mut self.queue[index];
        batch.attempt = None;
        batch.maybe_written |= maybe_written;
        self.in_flight -= 1;
    }

    fn complete(&mut self, index: usize, result: Result<Stored>, completions: &mut Completions) {
        let batch = self.queue.remove(index).expect("the batch is in the queue");
        let unanswered = batch.attempt.is_some();
        self.in_flight -= usize::from(unanswered);
        let result = result.map_err(|error| {
            if batch.maybe_written || unanswered {
                Error::new(ErrorCode::TimedOut, format!("{error}; the record may have been written"))
            } else {
                error
            }
        });
        completions.bytes += batch.charged_bytes;
        if let Payload::Sealed(bytes) = batch.payload {
            completions.buffer_pool.keep(bytes);
        }
        if let Err(error) = &result {
            completions.failure.get_or_insert_with(|| error.clone());
        }
        batch.promise.complete(result);
    }

    fn resume_if_drained(&mut self, now: Instant) {
        if !self.halted || self.in_flight > 0 {
            return;
        }
        self.halted = false;
        self.round = self.round.wrapping_add(1);
        self.retry_at = Some(now + self.backoff.next_pause());
        if std::mem::take(&mut self.resequence) {
            self.start_afresh(true);
        }
    }
}
