//! A histogram of durations that takes no lock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The upper end of each bucket but the last, which has none.
const BOUNDS_MICROS: [u64; 15] = [
    250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000,
    5_000_000, 15_000_000,
];

#[derive(Debug, Default)]
pub struct Latency {
    counts: [AtomicU64; BOUNDS_MICROS.len() + 1],
    sum_micros: AtomicU64,
}

impl Latency {
    pub const fn new() -> Self {
        Self { counts: [const { AtomicU64::new(0) }; _], sum_micros: AtomicU64::new(0) }
    }

    pub fn observe(&self, elapsed: Duration) {
        let micros = elapsed.as_micros() as u64;
        self.counts[BOUNDS_MICROS.partition_point(|bound| *bound < micros)].fetch_add(1, Relaxed);
        self.sum_micros.fetch_add(micros, Relaxed);
    }

    pub fn is_empty(&self) -> bool {
        self.counts.iter().all(|count| count.load(Relaxed) == 0)
    }

    /// The sum in seconds, and each bucket's bound with its own count.
    pub(super) fn read(&self) -> (f64, Vec<(f64, u64)>) {
        let bounds = BOUNDS_MICROS.iter().map(|micros| *micros as f64 / 1e6).chain([f64::INFINITY]);
        let buckets = bounds.zip(self.counts.iter().map(|count| count.load(Relaxed)));
        (self.sum_micros.load(Relaxed) as f64 / 1e6, buckets.collect())
    }
}
