//! Keeps a leader from sending a Kafka client to the same follower for ever.
//!
//! A leader cannot tell whether its client reaches a follower, or whether that one serves. It sees only that the client
//! is back, and has got no further.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anabranch_cluster::PartitionId;
use anabranch_record::Offset;

/// After this many in a row that led nowhere, the leader serves the client itself for [`LEADER_SERVES`]. Then the client
/// gets one more try, and each that fails doubles that time.
const MAX_FRUITLESS: u32 = 4;
const LEADER_SERVES: Duration = Duration::from_secs(10);
const MAX_DOUBLINGS: u32 = 5;
/// A client with nothing to read that is back this soon was turned away. One that takes longer has waited there.
const TURNED_AWAY_WITHIN: Duration = Duration::from_millis(100);
const REMEMBERED: Duration = Duration::from_secs(600);

/// The redirects on one connection.
#[derive(Debug, Default)]
pub(super) struct Redirects(HashMap<PartitionId, Redirect>);

#[derive(Debug)]
struct Redirect {
    offset: Offset,
    at: Instant,
    /// How many before it led nowhere.
    fruitless: u32,
    /// How often the leader has served the client itself, since a redirect last led somewhere.
    holds: u32,
}

impl Redirect {
    fn holds_until(&self) -> Option<Instant> {
        (self.fruitless == MAX_FRUITLESS)
            .then(|| self.at + LEADER_SERVES * (1 << self.holds.min(MAX_DOUBLINGS)))
    }
}

impl Redirects {
    /// Whether to send the client to a follower now. `has_records` says that there is something to read at `offset`.
    pub(super) fn allow(&mut self, id: PartitionId, offset: Offset, has_records: bool, now: Instant) -> bool {
        let (fruitless, holds) = match self.0.get(&id) {
            Some(last) if last.holds_until().is_some_and(|until| now < until) => return false,
            Some(last) if last.fruitless == MAX_FRUITLESS => (MAX_FRUITLESS - 1, last.holds + 1),
            Some(last) if last.offset == offset && (has_records || now < last.at + TURNED_AWAY_WITHIN) => {
                (last.fruitless + 1, last.holds)
            }
            Some(_) => (0, 0),
            None => {
                // Seldom enough that many partitions stay linear.
                if self.0.len().is_power_of_two() {
                    self.0.retain(|_, redirect| now < redirect.at + REMEMBERED);
                }
                (0, 0)
            }
        };
        self.0.insert(id, Redirect { offset, at: now, fruitless, holds });
        fruitless < MAX_FRUITLESS
    }
}

#[cfg(test)]
mod tests {
    use anabranch_api::TopicId;

    use super::*;

    const ID: PartitionId = PartitionId { topic: TopicId([1; 16]), index: 0 };
    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_client_that_keeps_coming_back_with_nothing_is_served_by_the_leader_for_a_while() {
        for (has_records, pace) in [(true, SECOND), (false, Duration::from_millis(1))] {
            let mut redirects = Redirects::default();
            let start = Instant::now();
            let allowed = (0..6).map(|turn| redirects.allow(ID, Offset(7), has_records, start + turn * pace));
            assert_eq!(Vec::from_iter(allowed), [true, true, true, true, false, false]);
            let held_until = start + MAX_FRUITLESS * pace + LEADER_SERVES;
            assert!(!redirects.allow(ID, Offset(90), true, held_until - SECOND));
            assert!(redirects.allow(ID, Offset(99), true, held_until));
        }
    }

    #[test]
    fn a_client_that_never_reaches_its_follower_loses_ever_less_time_to_trying() {
        let mut redirects = Redirects::default();
        let start = Instant::now();
        let mut offset = 0;
        let mut tries = Vec::new();
        for second in 0..300 {
            if redirects.allow(ID, Offset(offset), true, start + second * SECOND) {
                tries.push(second);
            } else {
                offset += 1;
            }
        }
        assert_eq!(tries, [0, 1, 2, 3, 14, 35, 76, 157]);
    }

    #[test]
    fn a_client_that_has_read_on_or_had_nothing_to_read_is_always_sent_back() {
        let mut redirects = Redirects::default();
        let start = Instant::now();
        assert!((0..20).all(|turn| redirects.allow(ID, Offset(turn), true, start)));
        assert!((1..20).all(|turn| redirects.allow(ID, Offset(19), false, start + turn * SECOND)));
    }
}
