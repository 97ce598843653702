//! Holds clients to their byte-rate quotas, on this broker.

use std::collections::HashMap;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use anabranch_cluster::Caller;
use anabranch_cluster::security::{Direction, QuotaKey};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::Gateway;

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
pub(crate) struct Buckets(Mutex<HashMap<(QuotaKey, Direction), Bucket>>);

/// A client's pause for its quota, during which nothing more is read from it (KIP-219). As a future it ends with the
/// pause, or at a change to the quotas, so that a mistake can be undone at once.
#[derive(Default)]
#[must_use]
pub struct Throttle {
    time: Duration,
    pause: Option<BoxFuture<'static, ()>>,
}

impl Throttle {
    /// The length of the pause, for `throttle_time_ms`.
    pub fn time(&self) -> Duration {
        self.time
    }

    pub fn is_over(&self) -> bool {
        self.pause.is_none()
    }
}

impl Future for Throttle {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(pause) = &mut self.pause {
            ready!(pause.as_mut().poll(cx));
            self.pause = None;
        }
        Poll::Ready(())
    }
}

impl fmt::Debug for Throttle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Throttle").field("time", &self.time).finish_non_exhaustive()
    }
}

impl Gateway {
    /// The caller's quota, in bytes a second.
    pub(crate) fn quota(&self, caller: &Caller, direction: Direction) -> Option<usize> {
        self.broker.image().security.quotas.rate_of(caller, direction).map(|(_, rate)| rate as usize)
    }

    /// Counts bytes against the caller's quota, and returns the pause that keeps the caller within it.
    pub(crate) fn charge_quota(&self, caller: &Caller, direction: Direction, bytes: usize) -> Throttle {
        let time = self.throttle_time(caller, direction, bytes);
        if time.is_zero() {
            return Throttle::default();
        }
        let broker = self.broker.clone();
        let quotas = broker.image().security.quotas.clone();
        let pause = async move {
            let _ = timeout(time, broker.image_where(|image| image.security.quotas != quotas)).await;
        };
        Throttle { time, pause: Some(Box::pin(pause)) }
    }

    fn throttle_time(&self, caller: &Caller, direction: Direction, bytes: usize) -> Duration {
        let Some((sharers, rate)) = self.broker.image().security.quotas.rate_of(caller, direction) else {
            return Duration::ZERO;
        };
        let mut buckets = self.buckets.0.lock();
        let now = Instant::now();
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
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_saves_up_one_second_of_its_rate_and_pauses_for_the_rest() {
        let start = Instant::now();
        let second = Duration::from_secs(1);
        let mut bucket = Bucket { rate: 100.0, full_at: start };
        assert_eq!(bucket.take(100, start), Duration::ZERO);
        assert_eq!(bucket.take(300, start), 3 * second);
        assert_eq!(bucket.take(100, start + 3 * second), second);
        assert_eq!(bucket.take(200, start + 60 * second), second);
    }
}
