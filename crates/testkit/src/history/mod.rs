//! What clients did and were told during a run, and the checks of that against what the cluster ends up holding.
//!
//! A workload only fills in a [`History`]. It knows nothing of the checks, and they know nothing of it.

mod check;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;
use std::time::Duration;

pub use self::check::{Anomaly, Violation};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Partition {
    pub topic: &'static str,
    pub index: i32,
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.index)
    }
}

/// Tells a record from every other in its partition. A writer's sequence rises in the order that it sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RecordId {
    pub writer: u32,
    pub sequence: u64,
}

/// A consumer, for as long as it reads a partition without a break: from one assignment to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Reader {
    /// Its group, or its own name if it reads alone. Between them, the readers of one name must read everything.
    pub group: &'static str,
    pub member: u32,
    pub turn: u32,
}

/// From before a call was made until after its answer came, as times since the run began.
pub type Span = Range<Duration>;

/// Something that happened to one partition. Only calls that succeeded are events.
#[derive(Clone, Debug)]
pub enum Event {
    /// The record was handed to a producer. Until it is acknowledged it may or may not be stored.
    Sent(RecordId),
    /// Not every client tells the offset.
    Acknowledged {
        id: RecordId,
        offset: Option<i64>,
    },
    Read {
        reader: Reader,
        offset: i64,
        id: RecordId,
    },
    SawEnd {
        offset: i64,
        during: Span,
    },
    /// A member committed. Members commit only offsets above those that they started from.
    Committed {
        reader: Reader,
        offset: i64,
        during: Span,
    },
    /// A lookup of a group's offset, which is 0 where it has none.
    SawCommit {
        group: &'static str,
        offset: i64,
        during: Span,
    },
}

/// What a partition holds once the run is over.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// As a new consumer reads them, with their offsets.
    pub records: Vec<(i64, RecordId)>,
    /// For each broker with a replica, its segment files end to end.
    pub replicas: BTreeMap<u32, Vec<u8>>,
}

#[derive(Clone, Debug, Default)]
pub struct History {
    events: BTreeMap<Partition, Vec<Event>>,
}

impl History {
    /// Each reader's events must be added in the order in which they happened to it.
    pub fn add(&mut self, partition: Partition, event: Event) {
        self.events.entry(partition).or_default().push(event);
    }

    pub fn count(&self, wanted: impl Fn(&Event) -> bool) -> usize {
        self.events.values().flatten().filter(|event| wanted(event)).count()
    }

    /// Everything that should not have happened. Retention and compaction must not have removed anything.
    pub fn check(&self, outcomes: &BTreeMap<Partition, Outcome>) -> Vec<Violation> {
        let partitions: BTreeSet<_> = self.events.keys().chain(outcomes.keys()).collect();
        let nothing = Outcome::default();
        let violations = |partition| {
            let events = self.events.get(partition).map_or(&[][..], Vec::as_slice);
            check::partition(*partition, events, outcomes.get(partition).unwrap_or(&nothing))
        };
        partitions.into_iter().flat_map(violations).collect()
    }
}
