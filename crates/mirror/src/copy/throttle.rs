//! One broker's share of a mirror's rate.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const MAX_RESPONSE_BYTES: f64 = (16 << 20) as f64;
/// A response holds about this much time's worth, and a fetcher that waits looks at the rate this often.
const STEP: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(super) struct Throttle(Mutex<State>);

#[derive(Debug)]
struct State {
    /// Absent if there is no limit.
    bytes_per_second: Option<f64>,
    /// What has been fetched, and has yet to be paid for with time.
    owed_bytes: f64,
    paid_at: Instant,
}

impl Throttle {
    pub(super) fn new() -> Self {
        Self(Mutex::new(State { bytes_per_second: None, owed_bytes: 0.0, paid_at: Instant::now() }))
    }

    pub(super) fn set_rate(&self, bytes_per_second: Option<f64>) {
        self.0.lock().bytes_per_second = bytes_per_second;
    }

    pub(super) fn charge(&self, bytes: usize) {
        let mut state = self.0.lock();
        state.pay();
        state.owed_bytes += bytes as f64;
    }

    /// How much the next fetch may ask for, or how long to wait before asking again.
    pub(super) fn allowance(&self) -> Result<i32, Duration> {
        let mut state = self.0.lock();
        state.pay();
        let Some(rate) = state.bytes_per_second else { return Ok(MAX_RESPONSE_BYTES as i32) };
        if state.owed_bytes > 0.0 {
            return Err(Duration::from_secs_f64((state.owed_bytes / rate).min(STEP.as_secs_f64())));
        }
        Ok((rate * STEP.as_secs_f64()).clamp(1.0, MAX_RESPONSE_BYTES) as i32)
    }
}

impl State {
    fn pay(&mut self) {
        let elapsed = std::mem::replace(&mut self.paid_at, Instant::now()).elapsed();
        let paid = self.bytes_per_second.map_or(self.owed_bytes, |rate| rate * elapsed.as_secs_f64());
        self.owed_bytes = (self.owed_bytes - paid).max(0.0);
    }
}
