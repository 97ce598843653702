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

#[derive(Debug, Default)]
pub(super) struct Pace {
    /// When each of the latest records was acknowledged, oldest first.
    acknowledged_at: VecDeque<Instant>,
    /// The least time from sending a record to its ack, which is the handler's own time with no queue.
    min_latency: Option<Duration>,
}

impl Pace {
    pub(super) fn note(&mut self, acknowledged: &Acknowledged, now: Instant) {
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

    /// The limit after this long without an ack. It doubles as the silence goes on, since the client may be waiting for
    /// enough records to fill a batch.
    pub(super) fn limit(&self, silence: Duration) -> usize {
        let measured = (2 * self.acknowledged_at.len()).max(MIN_RECORDS);
        let doublings = self.silent_steps(silence).min(MAX_RECORDS.ilog2());
        (measured << doublings).min(MAX_RECORDS)
    }

    /// The length of silence at which the limit next grows, unless it is at its highest.
    pub(super) fn next_growth(&self, silence: Duration) -> Option<Duration> {
        (self.limit(silence) < MAX_RECORDS).then(|| self.silent_step() * (self.silent_steps(silence) + 1))
    }

    fn silent_step(&self) -> Duration {
        MIN_SILENCE.max(2 * self.min_latency.unwrap_or_default())
    }

    fn silent_steps(&self, silence: Duration) -> u32 {
        silence.div_duration_f64(self.silent_step()) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The limit after 2,000 acks from a client that has `workers` records in hand, each for `handling`.
    fn settled_limit(workers: usize, handling: Duration) -> usize {
        let mut pace = Pace::default();
        let mut now = Instant::now();
        let mut sent = VecDeque::new();
        for _ in 0..2000 {
            sent.resize(sent.len().max(pace.limit(Duration::ZERO)), now);
            now += handling;
            for sent_at in sent.drain(..workers.min(sent.len())) {
                pace.note(&Acknowledged { records: 1, first_sent_at: sent_at, last_sent_at: sent_at }, now);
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
    fn a_client_that_handles_slow_records_side_by_side_is_kept_busy() {
        assert_eq!(settled_limit(500, Duration::from_secs(20)), MAX_RECORDS);
    }

    #[test]
    fn a_client_that_waits_for_a_full_batch_gets_it_and_the_next_at_once() {
        let mut pace = Pace::default();
        let mut silence = Duration::ZERO;
        while let Some(next) = pace.next_growth(silence) {
            assert!(pace.limit(next) > pace.limit(silence));
            silence = next;
        }
        assert_eq!((silence.as_secs(), pace.limit(silence)), (7, MAX_RECORDS));

        let start = Instant::now();
        let now = start + silence;
        pace.note(&Acknowledged { records: MAX_RECORDS, first_sent_at: start, last_sent_at: now }, now);
        assert_eq!(pace.limit(Duration::ZERO), MAX_RECORDS);
    }
}
