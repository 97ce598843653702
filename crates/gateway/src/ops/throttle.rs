//! Holds clients to their byte-rate quotas, on this broker.

use std::collections::HashMap;
use std::time::Duration;

use anabranch_cluster::Caller;
use anabranch_cluster::security::{Direction, QuotaKey};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::Gateway;

/// How much of its rate a client may save up.
const BURST: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

#[derive(Debug)]
struct Bucket {
    rate: f64,
    /// When what was used will have been earned back.
    full_at: Instant,
}

impl Bucket {
    fn take(&mut self, bytes: usize, now: Instant) -> Duration {
        let cost = Duration::from_secs_f64(bytes as f64 / self.rate);
        self.full_at = (self.full_at.max(now) + cost).min(now + LONGEST_PAUSE);
        (self.full_at - now).saturating_sub(BURST)
    }
}

#[derive(Debug, Default)]
pub(super) struct Buckets(Mutex<HashMap<(QuotaKey, Direction), Bucket>>);

impl Gateway {
    /// The caller's quota, in bytes a second.
    pub fn quota(&self, caller: &Caller, direction: Direction) -> Option<usize> {
        self.broker.image().security.quotas.rate_of(caller, direction).map(|(_, rate)| rate as usize)
    }

    /// Counts bytes against the caller's quota, and returns how long it must pause to be within it.
    pub fn throttle(&self, caller: &Caller, direction: Direction, bytes: usize) -> Duration {
        let Some((sharers, rate)) = self.broker.image().security.quotas.rate_of(caller, direction) else {
            return Duration::ZERO;
        };
        let (mut buckets, now) = (self.buckets.0.lock(), Instant::now());
        if buckets.len() == buckets.capacity() {
            buckets.retain(|_, bucket| bucket.full_at > now);
            let kept = buckets.len();
            buckets.reserve(kept + 1);
        }
        let bucket = buckets.entry((sharers, direction)).or_insert(Bucket { rate, full_at: now });
        if bucket.rate != rate {
            *bucket = Bucket { rate, full_at: now };
        }
        bucket.take(bytes, now)
    }

    /// Sits out a pause. A change to the quotas ends it, so that a mistake can be undone at once.
    pub fn pause(&self, pause: Duration) -> impl Future<Output = ()> + use<> {
        let (broker, quotas) = (self.broker.clone(), self.broker.image().security.quotas.clone());
        async move { drop(timeout(pause, broker.image_where(|image| image.security.quotas != quotas)).await) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_saves_up_one_second_of_its_rate_and_pauses_for_the_rest() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let mut bucket = Bucket { rate: 100.0, full_at: start };
        assert_eq!(bucket.take(100, start), Duration::ZERO);
        assert_eq!(bucket.take(300, start), 3 * second);
        assert_eq!(bucket.take(100, start + 3 * second), second);
        assert_eq!(bucket.take(200, start + 60 * second), second);
    }
}
