//! A node's wall clock, and whether it may be believed.
//!
//! Nothing is deleted for its age unless the wall clock agrees with a majority of the nodes' clocks. Between two
//! heartbeats, and on a lone node, the steady clock shows whether the wall clock has jumped.

use std::fmt;
use std::sync::LazyLock;

use anabranch_api::internal::heartbeat_response::ClockVerdict;
use anabranch_api::internal::{ClockReading, HeartbeatRequest, HeartbeatResponse};
use parking_lot::RwLock;
use rustix::time::{ClockId, clock_gettime};

/// Two clocks agree if they are no further apart than this.
pub const MAX_SKEW_MS: i64 = 60_000;
/// A lone node believes a clock that has jumped once it has run steadily for this long.
const LONE_JUMP_TIMEOUT_MS: i64 = 3_600_000;

/// It goes on while the machine sleeps, so that waking up is no jump.
#[cfg(target_os = "linux")]
const STEADY_CLOCK: ClockId = ClockId::Boottime;
#[cfg(not(target_os = "linux"))]
const STEADY_CLOCK: ClockId = ClockId::Monotonic;

static PROCESS_ID: LazyLock<String> = LazyLock::new(crate::unique_id);

/// Both clocks at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moment {
    /// Since 1970.
    pub wall_ms: i64,
    /// Since some moment in the past. Nobody can set it.
    pub steady_ms: i64,
}

impl Moment {
    /// It stays the same for as long as nobody sets the wall clock.
    fn offset_ms(self) -> i64 {
        self.wall_ms - self.steady_ms
    }

    fn agrees_with(self, offset_ms: i64) -> bool {
        self.offset_ms().abs_diff(offset_ms) <= MAX_SKEW_MS as u64
    }
}

/// The system's clocks, or the simulator's.
pub trait TimeSource: fmt::Debug + Send + Sync {
    fn wall_ms(&self) -> i64;
    fn steady_ms(&self) -> i64;
}

#[derive(Debug)]
struct System;

impl TimeSource for System {
    fn wall_ms(&self) -> i64 {
        crate::now_ms()
    }

    fn steady_ms(&self) -> i64 {
        let time = clock_gettime(STEADY_CLOCK);
        time.tv_sec * 1000 + time.tv_nsec / 1_000_000
    }
}

/// What the wall clock is compared with. An offset is from the steady clock to the right time.
#[derive(Clone, Copy, Debug)]
enum Reference {
    /// The metadata service has yet to say.
    Unknown,
    Majority {
        offset_ms: i64,
    },
    NoMajority {
        last_offset_ms: Option<i64>,
    },
    /// There is no other clock. `jump` is when this one was first seen at its present, different offset.
    Lone {
        offset_ms: i64,
        jump: Option<Moment>,
    },
}

#[derive(Debug)]
pub struct Clock {
    source: Box<dyn TimeSource>,
    process_id: String,
    reference: RwLock<Reference>,
}

impl Default for Clock {
    fn default() -> Self {
        Self::new(System, PROCESS_ID.clone())
    }
}

impl Clock {
    pub fn new(source: impl TimeSource + 'static, process_id: String) -> Self {
        Self { source: Box::new(source), process_id, reference: RwLock::new(Reference::Unknown) }
    }

    pub fn steady_ms(&self) -> i64 {
        self.source.steady_ms()
    }

    fn moment(&self) -> Moment {
        Moment { wall_ms: self.source.wall_ms(), steady_ms: self.source.steady_ms() }
    }

    /// The time to stamp things with: the wall clock's, or the majority's if that differs. If nobody can say which is
    /// right, it is the later of the wall clock's and the last trusted time's, since an early stamp expires too soon.
    pub fn now_ms(&self) -> i64 {
        let now = self.moment();
        match *self.reference.read() {
            Reference::Majority { offset_ms } if !now.agrees_with(offset_ms) => {
                now.steady_ms.saturating_add(offset_ms)
            }
            Reference::Lone { offset_ms, .. } | Reference::NoMajority { last_offset_ms: Some(offset_ms) }
                if !now.agrees_with(offset_ms) =>
            {
                now.wall_ms.max(now.steady_ms.saturating_add(offset_ms))
            }
            _ => now.wall_ms,
        }
    }

    /// The time by which to decide that something is due. It is [`now_ms`](Self::now_ms) with the earlier of the two in
    /// a doubt, and absent if there is nothing to check the wall clock against.
    pub fn earliest_now_ms(&self) -> Option<i64> {
        let now = self.moment();
        let (offset_ms, is_majority) = match *self.reference.read() {
            Reference::Majority { offset_ms } => (offset_ms, true),
            Reference::Lone { offset_ms, .. } | Reference::NoMajority { last_offset_ms: Some(offset_ms) } => {
                (offset_ms, false)
            }
            Reference::Unknown | Reference::NoMajority { last_offset_ms: None } => return None,
        };
        let reference_ms = now.steady_ms.saturating_add(offset_ms);
        if now.agrees_with(offset_ms) {
            return Some(now.wall_ms);
        }
        Some(if is_majority { reference_ms } else { reference_ms.min(now.wall_ms) })
    }

    /// The wall clock's time, if things may be deleted by it.
    pub fn trusted_now_ms(&self) -> Option<i64> {
        let now = self.moment();
        match *self.reference.read() {
            Reference::Majority { offset_ms } | Reference::Lone { offset_ms, .. } => {
                now.agrees_with(offset_ms).then_some(now.wall_ms)
            }
            Reference::Unknown | Reference::NoMajority { .. } => None,
        }
    }

    /// What the wall clock shows, right or wrong.
    pub fn reading(&self) -> ClockReading {
        ClockReading { process_id: self.process_id.clone(), wall_ms: self.source.wall_ms() }
    }

    /// Adds the clock, and any problem with it, to a heartbeat. Returns the moment to pass to [`hear`](Self::hear).
    pub fn describe(&self, request: &mut HeartbeatRequest) -> Moment {
        let reading = self.reading();
        let now = Moment { wall_ms: reading.wall_ms, steady_ms: self.steady_ms() };
        request.clock = Some(reading);
        request.problems.extend(self.problem(now));
        now
    }

    /// Takes the answer to a heartbeat.
    pub fn hear(&self, sent: Moment, response: &HeartbeatResponse) {
        let had_problem = self.problem(sent).is_some();
        let mut reference = self.reference.write();
        *reference = match response.clock_verdict {
            Some(ClockVerdict::SkewMs(skew_ms)) => {
                Reference::Majority { offset_ms: sent.offset_ms().saturating_sub(skew_ms) }
            }
            Some(ClockVerdict::ClocksDisagree(_)) => {
                Reference::NoMajority { last_offset_ms: reference.last_offset_ms() }
            }
            Some(ClockVerdict::LoneClock(_)) => reference.alone_at(sent),
            None => *reference,
        };
        drop(reference);
        if had_problem && self.problem(sent).is_none() {
            tracing::info!("the clock is believed again");
        }
    }

    fn problem(&self, now: Moment) -> Option<String> {
        let difference = |offset_ms: i64, ahead: &str, behind: &str| {
            let ahead_ms = now.offset_ms().saturating_sub(offset_ms);
            format!(
                "{} seconds {}",
                ahead_ms.unsigned_abs() / 1000,
                if ahead_ms > 0 { ahead } else { behind }
            )
        };
        match *self.reference.read() {
            Reference::Majority { offset_ms } if !now.agrees_with(offset_ms) => Some(format!(
                "its clock is {} the other nodes', so it deletes nothing by time; set the clock right",
                difference(offset_ms, "ahead of", "behind")
            )),
            Reference::Lone { offset_ms, .. } if !now.agrees_with(offset_ms) => Some(format!(
                "its clock has jumped {}, so it deletes nothing by time for an hour; set the clock right if it is wrong",
                difference(offset_ms, "forward", "back")
            )),
            Reference::NoMajority { .. } => Some(
                "no majority of the nodes' clocks agrees, so it deletes nothing by time; set the clocks right"
                    .to_owned(),
            ),
            _ => None,
        }
    }
}

impl Reference {
    fn last_offset_ms(self) -> Option<i64> {
        match self {
            Self::Unknown => None,
            Self::Majority { offset_ms } | Self::Lone { offset_ms, .. } => Some(offset_ms),
            Self::NoMajority { last_offset_ms } => last_offset_ms,
        }
    }

    fn alone_at(self, now: Moment) -> Self {
        let believed = Self::Lone { offset_ms: now.offset_ms(), jump: None };
        let (offset_ms, jump) = match self {
            Self::Unknown | Self::NoMajority { .. } => return believed,
            Self::Majority { offset_ms } => (offset_ms, None),
            Self::Lone { offset_ms, jump } => (offset_ms, jump),
        };
        let jump = jump.filter(|jump| now.agrees_with(jump.offset_ms())).unwrap_or(now);
        if now.agrees_with(offset_ms) || now.steady_ms - jump.steady_ms >= LONE_JUMP_TIMEOUT_MS {
            believed
        } else {
            Self::Lone { offset_ms, jump: Some(jump) }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::AtomicI64;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    const DAY_MS: i64 = 86_400_000;
    const LONE: Option<ClockVerdict> = Some(ClockVerdict::LoneClock(true));

    #[derive(Clone, Debug, Default)]
    struct Dial {
        elapsed_ms: Arc<AtomicI64>,
        error_ms: Arc<AtomicI64>,
    }

    impl TimeSource for Dial {
        fn wall_ms(&self) -> i64 {
            100 * DAY_MS + self.steady_ms() + self.error_ms.load(Relaxed)
        }

        fn steady_ms(&self) -> i64 {
            self.elapsed_ms.load(Relaxed)
        }
    }

    fn clock() -> (Clock, Dial) {
        let dial = Dial::default();
        (Clock::new(dial.clone(), "a process".into()), dial)
    }

    /// Returns the problems that the next heartbeat would report.
    fn beat(clock: &Clock, clock_verdict: Option<ClockVerdict>) -> String {
        let sent = clock.describe(&mut HeartbeatRequest::default());
        clock.hear(sent, &HeartbeatResponse { clock_verdict, ..Default::default() });
        let mut next = HeartbeatRequest::default();
        clock.describe(&mut next);
        next.problems.concat()
    }

    #[test]
    fn a_clock_is_believed_only_once_a_majority_agrees_with_it() {
        let (clock, _) = clock();
        assert_eq!((beat(&clock, None), clock.trusted_now_ms()), (String::new(), None));
        assert!(beat(&clock, Some(ClockVerdict::ClocksDisagree(true))).contains("no majority"));
        assert_eq!(clock.trusted_now_ms(), None);
        assert!(beat(&clock, Some(ClockVerdict::SkewMs(-DAY_MS))).contains("86400 seconds behind"));
        assert_eq!((clock.trusted_now_ms(), clock.now_ms()), (None, 101 * DAY_MS));
        assert_eq!(beat(&clock, Some(ClockVerdict::SkewMs(500))), "");
        assert_eq!(clock.trusted_now_ms(), Some(100 * DAY_MS));
    }

    #[test]
    fn a_jump_is_noticed_before_the_next_heartbeat_and_ends_when_the_clock_is_put_back() {
        let (clock, dial) = clock();
        beat(&clock, Some(ClockVerdict::SkewMs(0)));
        dial.error_ms.store(8 * DAY_MS, Relaxed);
        assert_eq!((clock.trusted_now_ms(), clock.now_ms()), (None, 100 * DAY_MS));
        dial.error_ms.store(0, Relaxed);
        assert_eq!(clock.trusted_now_ms(), Some(100 * DAY_MS));
    }

    #[test]
    fn nothing_is_stamped_by_a_clock_that_has_jumped_back() {
        for (before, after) in
            [(LONE, LONE), (Some(ClockVerdict::SkewMs(0)), Some(ClockVerdict::ClocksDisagree(true)))]
        {
            let (clock, dial) = clock();
            beat(&clock, before);
            dial.error_ms.store(-8 * DAY_MS, Relaxed);
            beat(&clock, after);
            assert_eq!((clock.trusted_now_ms(), clock.now_ms()), (None, 100 * DAY_MS));
        }
    }

    #[test]
    fn a_lone_node_believes_a_jump_an_hour_after_the_last_one() {
        let (clock, dial) = clock();
        beat(&clock, LONE);
        assert!(clock.trusted_now_ms().is_some());
        for days in [8, 16] {
            dial.error_ms.store(days * DAY_MS, Relaxed);
            assert!(beat(&clock, LONE).contains("seconds forward"));
            dial.elapsed_ms.fetch_add(LONE_JUMP_TIMEOUT_MS - 1, Relaxed);
            beat(&clock, LONE);
            assert_eq!(clock.trusted_now_ms(), None);
        }
        dial.elapsed_ms.fetch_add(1, Relaxed);
        assert_eq!((beat(&clock, LONE), clock.trusted_now_ms()), (String::new(), Some(dial.wall_ms())));
    }
}
