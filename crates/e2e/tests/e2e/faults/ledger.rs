//! What the clients share: the history that they write, and how far each has come.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anabranch_testkit::history::{Event, History, Partition, RecordId};
use parking_lot::Mutex;

pub(super) const PARTITIONS: i32 = 3;

pub(super) fn partitions(topic: &'static str) -> impl Iterator<Item = Partition> {
    (0..PARTITIONS).map(move |index| Partition { topic, index })
}

/// A record's value: its id, and padding that makes segments roll.
pub(super) fn encode(id: RecordId) -> String {
    format!("{} {} {}", id.writer, id.sequence, ".".repeat(id.sequence as usize % 200))
}

pub(super) fn decode(value: Option<&[u8]>) -> RecordId {
    let text = String::from_utf8_lossy(value.unwrap_or_default());
    let mut words = text.split(' ');
    let mut parse =
        || Some(RecordId { writer: words.next()?.parse().ok()?, sequence: words.next()?.parse().ok()? });
    parse().filter(|id| encode(*id) == text).unwrap_or_else(|| panic!("nobody wrote the value {text:?}"))
}

/// For each partition, an offset.
pub(super) type Frontier = BTreeMap<Partition, i64>;

/// Something that clients must keep doing, such as one writer's writes or one group's commits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Duty {
    pub(super) name: &'static str,
    /// The site that it is done from. `None` if clients at any site can take it over.
    pub(super) site: Option<u32>,
}

pub(super) struct Ledger {
    began: Instant,
    history: Mutex<History>,
    /// The offset up to which each duty is done.
    progress: Mutex<BTreeMap<(Duty, Partition), i64>>,
    /// Whether each is still writing.
    writers: Mutex<BTreeMap<Duty, bool>>,
    writes_have_ended: AtomicBool,
}

impl Ledger {
    pub(super) fn new() -> Self {
        Self {
            began: Instant::now(),
            history: Default::default(),
            progress: Default::default(),
            writers: Default::default(),
            writes_have_ended: Default::default(),
        }
    }

    pub(super) fn now(&self) -> Duration {
        self.began.elapsed()
    }

    pub(super) fn add(&self, partition: Partition, event: Event) {
        self.history.lock().add(partition, event);
    }

    pub(super) fn history(&self) -> History {
        self.history.lock().clone()
    }

    /// From now on progress is expected of `duty`, in every partition of these topics.
    pub(super) fn expect(&self, duty: Duty, topics: &[&'static str]) {
        topics
            .iter()
            .flat_map(|topic| partitions(topic))
            .for_each(|partition| self.advance(duty, partition, 0));
    }

    pub(super) fn advance(&self, duty: Duty, partition: Partition, offset: i64) {
        let mut progress = self.progress.lock();
        let done = progress.entry((duty, partition)).or_default();
        *done = offset.max(*done);
    }

    /// The run does not end until this writer has [retired](Self::retire).
    pub(super) fn begin_writes(&self, writer: Duty) {
        self.writers.lock().insert(writer, true);
    }

    /// Notes that all of a writer's records are acknowledged, and expects no more of it.
    pub(super) fn retire(&self, writer: Duty) {
        self.writers.lock().insert(writer, false);
    }

    /// The names of those that have not retired.
    pub(super) fn writers(&self) -> Vec<String> {
        self.writers
            .lock()
            .iter()
            .filter(|(_, writes)| **writes)
            .map(|(duty, _)| duty.name.to_owned())
            .collect()
    }

    /// `margin` records past the furthest that any client has come.
    pub(super) fn frontier(&self, margin: i64) -> Frontier {
        let mut frontier = Frontier::new();
        for ((_, partition), offset) in &*self.progress.lock() {
            let furthest = frontier.entry(*partition).or_default();
            *furthest = (offset + margin).max(*furthest);
        }
        frontier
    }

    /// The duties that have not reached `frontier`, except those of an `excused` site.
    pub(super) fn behind(&self, frontier: &Frontier, excused: Option<u32>) -> Vec<String> {
        let progress = self.progress.lock();
        let writers = self.writers.lock();
        let is_due =
            |duty: &Duty| (excused.is_none() || duty.site != excused) && writers.get(duty) != Some(&false);
        let due = progress.iter().filter(|((duty, _), _)| is_due(duty));
        let late = due.filter(|((_, partition), offset)| **offset < frontier[partition]);
        late.map(|((duty, partition), _)| format!("{} of {partition}", duty.name)).collect()
    }

    pub(super) fn end_writes(&self) {
        self.writes_have_ended.store(true, Ordering::Relaxed);
    }

    pub(super) fn writes_have_ended(&self) -> bool {
        self.writes_have_ended.load(Ordering::Relaxed)
    }
}
