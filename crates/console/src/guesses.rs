//! Slows the guessing of passwords. Every visitor may have the same address, so it goes by the user's name.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const FREE_GUESSES: u32 = 5;
/// Each further guess doubles the wait. It stays short, since whoever guesses also keeps the real user waiting.
const FIRST_WAIT: Duration = Duration::from_secs(1);
const MAX_WAIT: Duration = Duration::from_secs(30);
const REMEMBERED_FOR: Duration = Duration::from_secs(15 * 60);
const MAX_NAMES: usize = 16_384;

#[derive(Debug)]
struct Streak {
    guesses: u32,
    last: Instant,
}

/// By a hash of the name, since that may be a password in the wrong field. A name that is nobody's counts alike.
#[derive(Debug, Default)]
pub(crate) struct Guesses {
    hasher: RandomState,
    streaks: Mutex<HashMap<u64, Streak>>,
}

impl Guesses {
    /// Counts a guess before it is checked, so that guesses gain nothing by coming together. The error is the time left to wait.
    pub(crate) fn admit(&self, user: &str, now: Instant) -> Result<(), Duration> {
        let name = self.hasher.hash_one(user);
        let mut streaks = self.streaks.lock();
        streaks.retain(|_, streak| now - streak.last < REMEMBERED_FOR);
        if streaks.len() >= MAX_NAMES && !streaks.contains_key(&name) {
            let least =
                streaks.iter().min_by_key(|(_, streak)| (streak.guesses, streak.last)).map(|(name, _)| *name);
            streaks.remove(&least.unwrap_or_default());
        }
        let streak = streaks.entry(name).or_insert(Streak { guesses: 0, last: now });
        let wait = match streak.guesses.checked_sub(FREE_GUESSES) {
            Some(doublings) => FIRST_WAIT.saturating_mul(2_u32.saturating_pow(doublings)).min(MAX_WAIT),
            None => Duration::ZERO,
        };
        if now - streak.last < wait {
            return Err(wait - (now - streak.last));
        }
        *streak = Streak { guesses: streak.guesses + 1, last: now };
        Ok(())
    }

    /// For a guess that the cluster could not check.
    pub(crate) fn take_back(&self, user: &str) {
        if let Some(streak) = self.streaks.lock().get_mut(&self.hasher.hash_one(user)) {
            streak.guesses = streak.guesses.saturating_sub(1);
        }
    }

    pub(crate) fn forget(&self, user: &str) {
        self.streaks.lock().remove(&self.hasher.hash_one(user));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_doubles_up_to_its_limit_and_is_for_one_name_alone() {
        let guesses = Guesses::default();
        let mut now = Instant::now();
        let mut waits = Vec::new();
        for _ in 0..12 {
            let wait = guesses.admit("ann", now).err().unwrap_or_default();
            now += wait;
            assert!(wait.is_zero() || guesses.admit("ann", now).is_ok());
            waits.push(wait.as_secs());
        }
        assert_eq!(waits, [0, 0, 0, 0, 0, 1, 2, 4, 8, 16, 30, 30]);
        assert_eq!(guesses.admit("bob", now), Ok(()));
        guesses.forget("ann");
        assert_eq!(guesses.admit("ann", now), Ok(()));
    }

    #[test]
    fn guesses_that_were_never_checked_cost_nothing() {
        let guesses = Guesses::default();
        let now = Instant::now();
        for _ in 0..2 * FREE_GUESSES {
            assert_eq!(guesses.admit("ann", now), Ok(()));
            guesses.take_back("ann");
        }
    }
}
