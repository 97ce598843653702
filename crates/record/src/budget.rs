//! A bound on the memory that all of a process's threads use for decompression at once.
//!
//! A few kilobytes can expand to tens of megabytes, and a batch does not say so beforehand. So a thread reserves as its
//! output grows, and waits when the budget is used up. One thread at a time may go past it, so that one always finishes.

use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};

/// A batch that needs no more than this takes no lock, and never waits.
const FREE_BYTES: usize = 1 << 20;

/// It is the process's, so that no write, lookup, lane or compaction can go without.
static BUDGET: OnceLock<Budget> = OnceLock::new();

/// Counts some bytes in a wider budget until it is dropped.
type Charge = Box<dyn Send>;

struct Budget {
    limit: usize,
    charge: Box<dyn Fn(usize) -> Charge + Send + Sync>,
    usage: Mutex<Usage>,
    freed: Condvar,
}

#[derive(Default)]
struct Usage {
    bytes: usize,
    is_overdrawn: bool,
}

/// Has decompression keep to about `limit` bytes, and report each reservation to `charge`. Until this is called there
/// is no bound, and only the first call counts.
pub fn limit_decompression(limit: usize, charge: impl Fn(usize) -> Box<dyn Send> + Send + Sync + 'static) {
    BUDGET.get_or_init(|| Budget::new(limit, Box::new(charge)));
}

impl Budget {
    fn new(limit: usize, charge: Box<dyn Fn(usize) -> Charge + Send + Sync>) -> Self {
        Self { limit, charge, usage: Mutex::default(), freed: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, Usage> {
        self.usage.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The memory for one batch. A thread must drop one before it makes the next.
pub(crate) struct Reservation<'a> {
    budget: Option<&'a Budget>,
    bytes: usize,
    has_overdraft: bool,
    charges: Vec<Charge>,
}

impl<'a> Reservation<'a> {
    pub(crate) fn new() -> Self {
        Self::against(BUDGET.get())
    }

    fn against(budget: Option<&'a Budget>) -> Self {
        Self { budget, bytes: 0, has_overdraft: false, charges: Vec::new() }
    }

    /// Blocks until the batch may take `bytes` in all.
    pub(crate) fn raise_to(&mut self, bytes: usize) {
        let Some(budget) = self.budget.filter(|_| bytes > self.bytes.max(FREE_BYTES)) else { return };
        let more = bytes - self.bytes;
        let mut usage = budget.lock();
        while !self.has_overdraft && usage.bytes + more > budget.limit {
            if usage.is_overdrawn {
                usage = budget.freed.wait(usage).unwrap_or_else(PoisonError::into_inner);
            } else {
                usage.is_overdrawn = true;
                self.has_overdraft = true;
            }
        }
        usage.bytes += more;
        drop(usage);
        self.bytes = bytes;
        self.charges.push((budget.charge)(more));
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let Some(budget) = self.budget.filter(|_| self.bytes > 0) else { return };
        self.charges.clear();
        let mut usage = budget.lock();
        usage.bytes -= self.bytes;
        if self.has_overdraft {
            usage.is_overdrawn = false;
        }
        budget.freed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn many_large_batches_all_finish_and_pass_the_limit_by_at_most_one() {
        const THREADS: usize = 16;
        const BATCH_BYTES: usize = 64 << 20;
        let budget = Budget::new(100 << 20, Box::new(|_| Box::new(())));
        let start = Barrier::new(THREADS);
        let expand = || {
            start.wait();
            let mut reservation = Reservation::against(Some(&budget));
            for bytes in (1..=64).map(|step| step * BATCH_BYTES / 64) {
                reservation.raise_to(bytes);
                let in_use = budget.lock().bytes;
                assert!(in_use <= budget.limit + BATCH_BYTES, "{in_use}");
                std::thread::yield_now();
            }
        };
        std::thread::scope(|scope| {
            for _ in 0..THREADS {
                scope.spawn(expand);
            }
        });
        assert_eq!(budget.lock().bytes, 0);
    }
}
