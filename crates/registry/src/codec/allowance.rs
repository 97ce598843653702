//! A token bucket of time, for the calls that find no schema.

use std::time::{Duration, Instant};

const BURST: Duration = Duration::from_secs(1);
/// So that a fast registry too gets only 100 calls at once, and then one a second.
const MIN_COST: Duration = Duration::from_millis(10);
/// After the burst, the calls take one part in this many of the time.
const SHARE: u32 = 100;

#[derive(Debug, Default)]
pub(super) struct Allowance {
    /// When all that was spent will have been earned back.
    full_at: Option<Instant>,
}

impl Allowance {
    pub(super) fn is_left(&self, now: Instant) -> bool {
        self.full_at.is_none_or(|full_at| full_at.saturating_duration_since(now) < BURST * SHARE)
    }

    pub(super) fn spend(&mut self, took: Duration, now: Instant) {
        let from = self.full_at.map_or(now, |full_at| full_at.max(now));
        self.full_at = Some(from + took.clamp(MIN_COST, BURST) * SHARE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn calls(allowance: &mut Allowance, each: Duration, now: Instant) -> usize {
        std::iter::from_fn(|| allowance.is_left(now).then(|| allowance.spend(each, now))).count()
    }

    #[test]
    fn a_burst_is_followed_by_a_trickle_and_slow_calls_count_for_more() {
        let start = Instant::now();
        let mut allowance = Allowance::default();
        assert_eq!(calls(&mut allowance, Duration::ZERO, start), 100);
        assert_eq!(calls(&mut allowance, Duration::ZERO, start + Duration::from_secs(3)), 3);
        assert_eq!(calls(&mut allowance, Duration::from_millis(250), start + Duration::from_secs(3600)), 4);
    }
}
