//! How many records a plain consumer may have unacknowledged, if it has named no number.
//!
//! A partition moves only once its records are acknowledged, and they queue behind all others that were sent. So a client
//! gets a few seconds of work, as its acks measure it.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::ack_tracker::Acknowledged;

const MIN_RECORDS: usize = 8;
const MAX_RECORDS: usize = 1000;
/// The limit is twice what was acknowledged in this time, so that it grows while it is what holds the client back.
const MEASURED_TIME: Duration = Duration::from_secs(3);
const MIN_SILENCE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Pace {
    /// After this long without an ack the limit is at its highest, so that a batch fills before its client is fenced.
    max_silence: Duration,
    /// When each of the latest records was acknowledged, oldest first.
    acknowledged_at: VecDeque<Instant>,
    /// The least time from sending a record to its ack, which is the handler's own time with no queue.
    min_latency: Option<Duration>,
    /// The most records that the client has waited for before it acknowledged several at once.
    batch_records: usize,
}

impl Pace {
    pub(super) fn new(progress_timeout: Duration) -> Self {
        Self {
            max_silence: progress_timeout / 2,
            acknowledged_at: VecDeque::new(),
            min_latency: None,
            batch_records: 0,
        }
    }

    /// `held` counts the records that were unacknowledged just before this ack.
    pub(super) fn note(&mut self, acknowledged: &Acknowledged, held: usize, now: Instant) {
        if acknowledged.records > 1 && held > self.limit(Duration::ZERO) {
            self.batch_records = held;
        }
        let latency = now - acknowledged.last_sent_at;
        let min_latency = self.min_latency.map_or(latency, |least| least.min(latency));
        self.min_latency = Some(min_latency);
        // A client that handles many slow records at once is measured over the time that one takes.
        let measured_time = MEASURED_TIME.max(min_latency);
        while self.acknowledged_at.pop_front_if(|at| now - *at > measured_time).is_some() {}
        self.acknowledged_at.extend(std::iter::repeat_n(now, acknowledged.records.min(MAX_RECORDS)));
        let excess = self.acknowledged_at.len().saturating_sub(MAX_RECORDS / 2);
        self.acknowledged_at.drain(..excess);
    }

    /// The limit after this long without an ack. The client may be waiting for enough records to fill a batch, so the
    /// limit doubles whenever the silence does. It grows no faster, since the client may just be slow.
    pub(super) fn limit(&self, silence: Duration) -> usize {
        if silence >= self.max_silence {
            return MAX_RECORDS;
        }
        let measured = (2 * self.acknowledged_at.len()).max(self.batch_records).max(MIN_RECORDS);
        let doublings = self.growth_times().take_while(|time| *time <= silence).count();
        (measured << doublings).min(MAX_RECORDS)
    }

    /// The length of silence at which the limit next grows, unless it is at its highest.
    pub(super) fn next_growth(&self, silence: Duration) -> Option<Duration> {
        let next = self.growth_times().find(|time| *time > silence)?;
        (self.limit(silence) < MAX_RECORDS).then(|| next.min(self.max_silence))
    }

    fn growth_times(&self) -> impl Iterator<Item = Duration> {
        let first = MIN_SILENCE.max(2 * self.min_latency.unwrap_or_default());
        (0..MAX_RECORDS.ilog2()).map(move |doublings| first * (1 << doublings))
    }
}

#[cfg(test)]
mod tests {
    use super::super::PROGRESS_TIMEOUT;
    use super::*;

    /// The limit after 2,000 acks from a client that has `workers` records in hand, each for `handling`.
    fn settled_limit(workers: usize, handling: Duration) -> usize {
        let mut pace = Pace::new(PROGRESS_TIMEOUT);
        let mut now = Instant::now();
        let mut sent = VecDeque::new();
        for _ in 0..2000 {
            sent.resize(sent.len().max(pace.limit(Duration::ZERO)), now);
            now += handling;
            let held = sent.len();
            for sent_at in sent.drain(..workers.min(held)) {
                pace.note(
                    &Acknowledged { records: 1, first_sent_at: sent_at, last_sent_at: sent_at },
                    held,
                    now,
                );
            }
        }
        pace.limit(handling)
    }

    #[test]
    fn a_client_gets_a_few_seconds_of_work() {
        assert_eq!(settled_limit(1, Duration::from_millis(1)), MAX_RECORDS);
        assert_eq!(settled_limit(1, Duration::from_millis(100)), 62);
        assert_eq!(settled_limit(1, Duration::from_secs(20)), MIN_RECORDS);
    }

    #[test]
    fn a_slow_first_record_does_not_bring_the_most_unless_the_client_would_be_fenced() {
        let silence = Duration::from_secs(7);
        assert_eq!(Pace::new(PROGRESS_TIMEOUT).limit(silence), 64);
        assert_eq!(Pace::new(2 * silence).limit(silence), MAX_RECORDS);
    }

    #[test]
    fn a_client_that_handles_slow_records_side_by_side_is_kept_busy() {
        assert_eq!(settled_limit(500, Duration::from_secs(20)), MAX_RECORDS);
    }

    #[test]
    fn a_client_that_waits_for_a_full_batch_gets_it_and_the_next_at_once() {
        let mut pace = Pace::new(PROGRESS_TIMEOUT);
        let mut silence = Duration::ZERO;
        while let Some(next) = pace.next_growth(silence) {
            assert!(pace.limit(next) > pace.limit(silence));
            silence = next;
        }
        assert_eq!((silence.as_secs(), pace.limit(silence)), (64, MAX_RECORDS));

        let start = Instant::now();
        let now = start + silence;
        // Its batch is one partition's share of what it holds.
        pace.note(&Acknowledged { records: 100, first_sent_at: start, last_sent_at: now }, MAX_RECORDS, now);
        assert_eq!(pace.limit(Duration::ZERO), MAX_RECORDS);
    }
}
