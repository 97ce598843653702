//! One pass over one partition of dead letters.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_client::{Client, Error, ErrorCode, Result, Topic};
use anabranch_consumer::{DeadLetter, Record, TopicPartition};
use futures_util::{StreamExt, stream};
use tokio_util::sync::CancellationToken;

use super::Redrive;
use super::batches::{Batch, Outcome, new_attempt};
use super::destinations::Destinations;
use super::letter::{Content, Letter};
use super::membership::Membership;
use super::progress::{MAX_MARKED_OFFSETS, Progress};
use super::reader::{Reader, Window};
use super::report::{Cause, LetterId, Report, StoppedAt};

const MAX_SKIPPED_LISTED: usize = 20;
const WRITES_AT_ONCE: usize = 32;

/// A letter that the pass cannot get beyond.
#[derive(Debug)]
struct Obstacle {
    offset: i64,
    cause: Cause,
    error: Error,
}

pub(super) struct Pass<'a> {
    pub(super) client: &'a Client,
    pub(super) settings: &'a Redrive,
    pub(super) stop: &'a CancellationToken,
    pub(super) topic: &'a Topic,
    pub(super) source: TopicPartition,
    pub(super) progress: Progress,
    pub(super) destinations: &'a mut Destinations,
    /// Absent in a dry run.
    pub(super) membership: Option<&'a mut Membership>,
    pub(super) report: &'a mut Report,
}

impl Pass<'_> {
    pub(super) async fn run(mut self, end: i64) -> Result<()> {
        let start = self.progress.next_offset();
        let outcome = self.send_up_to(end).await;
        if self.progress.next_offset() > start {
            self.report.covered.insert(self.source.partition(), start..self.progress.next_offset());
        }
        outcome
    }

    async fn send_up_to(&mut self, end: i64) -> Result<()> {
        // The batches of an attempt can only be sent again whole.
        let end = self.progress.last_unconfirmed().map_or(end, |last| end.max(last + 1));
        let range = self.progress.next_offset()..end;
        if range.is_empty() {
            return Ok(());
        }
        let mut reader = Reader::open(self.client, self.source.clone(), range).await?;
        while self.progress.next_offset() < end {
            let window = tokio::select! {
                biased;
                () = self.stop.cancelled() => return Err(interrupted()),
                window = reader.next_window(&self.progress) => window?,
            };
            self.advance(&window);
            let outcome = self.send_window(&window).await;
            self.advance(&window);
            let committed = self.commit().await;
            if let Some(Obstacle { offset, cause, error }) = outcome? {
                self.report.stopped_at = Some(StoppedAt { letter: self.id(offset), cause });
                return Err(error);
            }
            committed?;
        }
        Ok(())
    }

    /// Moves up to the window's first letter that is not finished.
    fn advance(&mut self, window: &Window) {
        let first =
            window.records.iter().map(Record::offset).find(|offset| !self.progress.is_finished(*offset));
        self.progress.advance_to(first.unwrap_or(window.end));
    }

    async fn commit(&mut self) -> Result<()> {
        let Some(membership) = &mut self.membership else { return Ok(()) };
        membership.commit(self.topic, self.source.partition(), &self.progress).await
    }

    /// Finishes every letter before the first obstacle. Some behind it may be finished too.
    async fn send_window(&mut self, window: &Window) -> Result<Option<Obstacle>> {
        if self.membership.is_some()
            && let Some(obstacle) = self.confirm_last_attempt(window).await
        {
            return Ok(Some(obstacle));
        }
        let mut letters = Vec::new();
        let mut obstacle = None;
        for record in &window.records {
            let offset = record.offset();
            if self.progress.is_finished(offset) {
                continue;
            }
            if self.is_passed_over(offset) {
                let doubt = if self.progress.is_unconfirmed(offset) {
                    ", which an earlier run may have sent"
                } else {
                    ""
                };
                self.skip(offset, &format!("passed over {} offset {offset}{doubt}", self.source));
                self.report.passed_over.push(self.id(offset));
                continue;
            }
            match self.open(record, window).await {
                Ok(letter) => letters.push(letter),
                Err(met) if met.cause == Cause::Invalid && self.settings.skip_invalid => {
                    self.skip(offset, met.error.message());
                }
                Err(met) => {
                    obstacle = Some(met);
                    break;
                }
            }
        }
        if self.membership.is_none() {
            letters.iter().for_each(|letter| self.finish(&letter.origin, &[letter.offset]));
            return Ok(obstacle);
        }
        Ok(self.send(letters).await?.or(obstacle))
    }

    async fn open(&mut self, record: &Record, window: &Window) -> Result<Letter, Obstacle> {
        let offset = record.offset();
        let obstacle = |cause, error| Obstacle { offset, cause, error };
        let parsed = DeadLetter::parse(record).map_err(|error| obstacle(Cause::Invalid, error))?;
        let found = self.destinations.find(parsed.origin()).await;
        let Some(destination) = found.map_err(|error| obstacle(Cause::Unreachable, error))? else {
            let why = format!(
                "{} offset {offset} came from {}, which does not exist",
                self.source,
                parsed.origin()
            );
            return Err(obstacle(Cause::Invalid, Error::new(ErrorCode::InvalidRecord, why)));
        };
        let origin = parsed.origin();
        let content = match window.originals.get(&offset).cloned() {
            None => Content::of_copy(record, &parsed),
            Some(Ok(Some(original))) => original,
            Some(Ok(None)) => {
                let why = format!(
                    "{} offset {offset} has no copy of its record, and {origin} no longer has offset {}",
                    self.source,
                    parsed.origin_offset()
                );
                return Err(obstacle(Cause::Invalid, Error::new(ErrorCode::InvalidRecord, why)));
            }
            Some(Err(error)) => {
                let error =
                    error.context(format_args!("cannot read {origin} offset {}", parsed.origin_offset()));
                return Err(obstacle(Cause::Unreachable, error));
            }
        };
        Ok(Letter::new(offset, origin.clone(), destination, content))
    }

    /// Finds out what became of the letters that an earlier run was sending when it ended.
    async fn confirm_last_attempt(&mut self, window: &Window) -> Option<Obstacle> {
        let mut batches = BTreeMap::new();
        for record in &window.records {
            if !self.progress.is_unconfirmed(record.offset()) || self.is_passed_over(record.offset()) {
                continue;
            }
            match self.open(record, window).await {
                Ok(letter) => {
                    let batch = batches.entry(letter.origin.clone());
                    batch.or_insert_with(|| Batch::for_origin_of(&letter)).add(&letter, usize::MAX);
                }
                // Whatever was written went with its topic, or else the letter cannot be sent a second time.
                Err(met) if met.cause == Cause::Invalid => self.progress.release(met.offset),
                Err(met) if self.settings.resend_unconfirmed => self.progress.release(met.offset),
                Err(met) => return Some(Obstacle { cause: Cause::Unconfirmed, ..met }),
            }
        }
        for batch in batches.into_values() {
            match batch.write_again(self.client, self.progress.attempt()).await {
                Outcome::Written => self.finish(&batch.to, &batch.offsets),
                Outcome::Unknown(error) if !self.settings.resend_unconfirmed => {
                    return Some(self.unconfirmed(&batch, error));
                }
                Outcome::Unknown(_) | Outcome::NotWritten(_) => self.release(&batch),
            }
        }
        None
    }

    /// Makes attempts until each letter is finished, or is at or behind the obstacle that this returns.
    async fn send(&mut self, mut letters: Vec<Letter>) -> Result<Option<Obstacle>> {
        let mut first_obstacle: Option<Obstacle> = None;
        // A partition that refuses a batch gets half of it next, until the letter at fault is alone.
        let mut max_letters = BTreeMap::new();
        while !letters.is_empty() {
            if self.stop.is_cancelled() {
                return Err(interrupted());
            }
            let batches = first_batches(&letters, &max_letters);
            let outcomes = self.attempt(&batches).await?;
            let mut unconfirmed = None;
            for (batch, outcome) in batches.iter().zip(outcomes) {
                let count = batch.offsets.len();
                match outcome {
                    Outcome::Written => {
                        self.finish(&batch.to, &batch.offsets);
                        max_letters.entry(batch.to.clone()).and_modify(|max| *max = 2 * count);
                    }
                    Outcome::Unknown(error) => {
                        unconfirmed = unconfirmed.or(Some(self.unconfirmed(batch, error)))
                    }
                    Outcome::NotWritten(error) => {
                        self.release(batch);
                        let met = self.refusal(batch, error);
                        if met.cause == Cause::Refused && count > 1 {
                            max_letters.insert(batch.to.clone(), count / 2);
                        } else if met.cause == Cause::Refused && self.settings.skip_refused {
                            self.skip(met.offset, met.error.message());
                        } else if first_obstacle.as_ref().is_none_or(|first| met.offset < first.offset) {
                            first_obstacle = Some(met);
                        }
                    }
                }
            }
            // Another attempt would take the place of this one in the commit.
            if unconfirmed.is_some() {
                return Ok(unconfirmed);
            }
            let end = first_obstacle.as_ref().map_or(i64::MAX, |obstacle| obstacle.offset);
            letters.retain(|letter| letter.offset < end && !self.progress.is_finished(letter.offset));
        }
        Ok(first_obstacle)
    }

    /// Commits what it is about to write, and then writes it.
    async fn attempt(&mut self, batches: &[Batch]) -> Result<Vec<Outcome>> {
        let client = self.client;
        let attempt = new_attempt(client).await?;
        self.progress.begin(attempt, batches.iter().flat_map(|batch| batch.offsets.iter().copied()));
        if let Err(error) = self.commit().await {
            batches.iter().for_each(|batch| self.release(batch));
            return Err(error);
        }
        let writes = Vec::from_iter(batches.iter().map(|batch| batch.write(client, attempt)));
        Ok(stream::iter(writes).buffered(WRITES_AT_ONCE).collect().await)
    }

    fn id(&self, offset: i64) -> LetterId {
        LetterId { partition: self.source.partition(), offset }
    }

    fn is_passed_over(&self, offset: i64) -> bool {
        self.settings.pass_over.contains(&self.id(offset))
    }

    fn finish(&mut self, to: &TopicPartition, offsets: &[i64]) {
        offsets.iter().for_each(|offset| self.progress.finish(*offset));
        *self.report.sent.entry(to.clone()).or_default() += offsets.len() as u64;
    }

    fn release(&mut self, batch: &Batch) {
        batch.offsets.iter().for_each(|offset| self.progress.release(*offset));
    }

    fn skip(&mut self, offset: i64, why: &str) {
        (self.settings.note)(&format!("warning: {why}"));
        self.progress.finish(offset);
        self.report.skipped += 1;
        if self.report.first_skipped.len() < MAX_SKIPPED_LISTED {
            self.report.first_skipped.push((self.id(offset), why.to_owned()));
        }
    }

    fn refusal(&self, batch: &Batch, error: Error) -> Obstacle {
        let offset = batch.offsets[0];
        let cause = match error.code() {
            ErrorCode::InvalidRecord | ErrorCode::RecordTooLarge | ErrorCode::InvalidTimestamp => {
                Cause::Refused
            }
            _ => Cause::Unreachable,
        };
        let error =
            error.context(format_args!("cannot send {} offset {offset} to {}", self.source, batch.to));
        Obstacle { offset, cause, error }
    }

    fn unconfirmed(&self, batch: &Batch, error: Error) -> Obstacle {
        let offset = batch.offsets[0];
        let last = batch.offsets[batch.offsets.len() - 1];
        let error = error.context(format_args!(
            "cannot tell whether {} has its letters from {} offsets {offset} to {last}",
            batch.to, self.source,
        ));
        Obstacle { offset, cause: Cause::Unconfirmed, error }
    }
}

/// One batch for each partition, with as many of its first letters as fit.
fn first_batches(letters: &[Letter], max_letters: &BTreeMap<TopicPartition, usize>) -> Vec<Batch> {
    let mut batches = BTreeMap::new();
    let mut full = BTreeSet::new();
    for letter in letters {
        let origin = &letter.origin;
        let batch = batches.entry(origin).or_insert_with(|| Batch::for_origin_of(letter));
        let max_letters = max_letters.get(origin).copied().unwrap_or(MAX_MARKED_OFFSETS as usize);
        let has_room = !full.contains(origin) && batch.offsets.len() < max_letters;
        if !(has_room && batch.add(letter, letter.destination.route.max_batch_bytes)) {
            full.insert(origin);
        }
    }
    batches.into_values().collect()
}

fn interrupted() -> Error {
    Error::new(ErrorCode::Closed, "interrupted; run it again for the rest")
}
