//! How many records to ask for, and from which brokers.

use std::time::Duration;

use tokio::time::Instant;

const MAX_READ_AHEAD: usize = 500;
/// How much of the application's work `recv` fetches at a time.
const READ_AHEAD_TIME: Duration = Duration::from_millis(100);
const MAX_FETCH_RECORDS: usize = 10_000;
const SHORT_POLL: Duration = Duration::from_millis(50);
const LONG_POLL: Duration = Duration::from_millis(500);

/// How many records to fetch for an application that takes one at a time.
#[derive(Debug, Default)]
pub(super) struct ReadAhead {
    /// How many records came last, and when.
    arrival: Option<(usize, Instant)>,
}

impl ReadAhead {
    pub(super) fn note_arrival(&mut self, records: usize, now: Instant) {
        self.arrival = Some((records, now));
    }

    /// Call it once the application has taken them all. The size at most doubles, since a few quick records prove little.
    pub(super) fn next_size(&self, now: Instant) -> usize {
        let Some((records, arrived_at)) = self.arrival else { return 1 };
        let growth = READ_AHEAD_TIME.div_duration_f64((now - arrived_at).max(READ_AHEAD_TIME / 2));
        ((records as f64 * growth) as usize).clamp(1, MAX_READ_AHEAD)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ask {
    pub(super) max_records: usize,
    pub(super) max_wait: Duration,
}

/// What is known of one leader.
#[derive(Clone, Copy, Debug)]
pub(super) struct Supply {
    /// Its last fetch acquired all that it asked for.
    has_backlog: bool,
    unanswered: Option<Ask>,
}

impl Supply {
    /// A new leader may have a backlog, and is not to be asked for more than is wanted.
    pub(super) const UNKNOWN: Self = Self { has_backlog: true, unanswered: None };

    pub(super) fn note_answer(&mut self, records: usize) {
        self.has_backlog = self.unanswered.take().is_some_and(|ask| records >= ask.max_records);
    }
}

/// Says what to ask of each leader, if anything. Those with a backlog share `wanted`, the first ones first. Any other
/// gets a long poll, since nobody can tell where the next record will come.
pub(super) fn plan(wanted: usize, leaders: &mut [&mut Supply]) -> Vec<Option<Ask>> {
    let wanted = wanted.min(MAX_FETCH_RECORDS);
    let backlogs = leaders.iter().filter(|leader| leader.has_backlog);
    let backlog_share = wanted.div_ceil(backlogs.clone().count().max(1));
    let on_their_way: usize =
        backlogs.filter_map(|leader| leader.unanswered).map(|ask| ask.max_records).sum();
    let mut unasked = wanted.saturating_sub(on_their_way);
    let long_poll = Ask { max_records: wanted.div_ceil(leaders.len().max(1)), max_wait: LONG_POLL };

    let mut asks = Vec::new();
    for leader in leaders {
        let ask = match (leader.unanswered, leader.has_backlog) {
            (Some(_), _) => None,
            (None, false) => Some(long_poll),
            (None, true) => {
                let max_records = backlog_share.min(unasked);
                unasked -= max_records;
                Some(Ask { max_records, max_wait: SHORT_POLL })
            }
        };
        let ask = ask.filter(|ask| ask.max_records > 0);
        leader.unanswered = leader.unanswered.or(ask);
        asks.push(ask);
    }
    asks
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settled_size(handling: Duration) -> usize {
        let mut read_ahead = ReadAhead::default();
        let mut now = Instant::now();
        for _ in 0..20 {
            let records = read_ahead.next_size(now);
            read_ahead.note_arrival(records, now);
            now += handling * records as u32;
        }
        read_ahead.next_size(now)
    }

    fn sizes(wanted: usize, leaders: &mut [Supply; 3]) -> Vec<usize> {
        let asks = plan(wanted, &mut leaders.each_mut());
        asks.iter().map(|ask| ask.map_or(0, |ask| ask.max_records)).collect()
    }

    #[test]
    fn a_slow_application_gets_one_record_at_a_time_and_a_quick_one_many() {
        assert_eq!(settled_size(Duration::from_secs(1)), 1);
        assert_eq!(settled_size(Duration::from_millis(8)), 12);
        assert_eq!(settled_size(Duration::from_micros(1)), MAX_READ_AHEAD);
    }

    #[test]
    fn leaders_with_a_backlog_are_asked_for_no_more_than_is_wanted() {
        let mut leaders = [Supply::UNKNOWN; 3];
        assert_eq!(sizes(1, &mut leaders), [1, 0, 0]);
        assert_eq!(sizes(1, &mut leaders), [0, 0, 0]);

        leaders[0].note_answer(0);
        assert_eq!(sizes(9, &mut leaders), [3, 5, 4]);
    }
}
