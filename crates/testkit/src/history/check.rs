//! The checks, one partition at a time.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;

use super::{Event, Outcome, Partition, Reader, RecordId, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Anomaly {
    /// An acknowledged record is not in the log.
    Lost,
    /// A record is in the log, but not at the offset with which it was acknowledged.
    Moved,
    Duplicated,
    /// A writer's records are not in the log in the order in which it sent them.
    Reordered,
    /// The log holds a record that nobody sent to it.
    Invented,
    /// A record was read, acknowledged or not, and the log does not have it there.
    Vanished,
    /// A reader went back, or passed over a record, within one turn.
    ReadOutOfOrder,
    /// A group never read a record.
    Unread,
    EndWentBack,
    CommitWentBack,
    /// One member committed between two commits of another's turn.
    TwoOwners,
    ReplicasDiverged,
}

#[derive(Clone, Debug)]
pub struct Violation {
    pub anomaly: Anomaly,
    pub partition: Partition,
    pub detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} in {}: {}", self.anomaly, self.partition, self.detail)
    }
}

struct Checker<'a> {
    partition: Partition,
    events: &'a [Event],
    outcome: &'a Outcome,
    violations: Vec<Violation>,
}

pub(super) fn partition(partition: Partition, events: &[Event], outcome: &Outcome) -> Vec<Violation> {
    let mut checker = Checker { partition, events, outcome, violations: Vec::new() };
    checker.writes();
    checker.reads();
    checker.ends();
    checker.commits();
    checker.replicas();
    checker.violations
}

impl Checker<'_> {
    fn report(&mut self, anomaly: Anomaly, detail: String) {
        self.violations.push(Violation { anomaly, partition: self.partition, detail });
    }

    fn writes(&mut self) {
        let sent = |event: &Event| if let Event::Sent(id) = event { Some(*id) } else { None };
        let sent: HashSet<_> = self.events.iter().filter_map(sent).collect();
        let mut stored = HashMap::new();
        let mut latest = HashMap::new();
        for &(offset, id) in &self.outcome.records {
            let first = *stored.entry(id).or_insert(offset);
            if first != offset {
                self.report(Anomaly::Duplicated, format!("{id:?} is at {first} and {offset}"));
            } else if !sent.contains(&id) {
                self.report(Anomaly::Invented, format!("{id:?} is at {offset}"));
            } else if let Some(earlier) = latest.insert(id.writer, id).filter(|earlier| *earlier > id) {
                self.report(Anomaly::Reordered, format!("{id:?} at {offset} follows {earlier:?}"));
            }
        }
        for event in self.events {
            let Event::Acknowledged { id, offset } = event else { continue };
            match (stored.get(id), offset) {
                (None, _) => self.report(Anomaly::Lost, format!("{id:?}, acknowledged at {offset:?}")),
                (Some(found), Some(told)) if found != told => {
                    self.report(
                        Anomaly::Moved,
                        format!("{id:?} was acknowledged at {told}, and is at {found}"),
                    );
                }
                _ => {}
            }
        }
    }

    fn reads(&mut self) {
        let log: BTreeMap<i64, RecordId> = self.outcome.records.iter().copied().collect();
        let mut positions = HashMap::new();
        let mut groups = BTreeMap::<_, HashSet<_>>::new();
        for event in self.events {
            let Event::Read { reader, offset, id } = event else { continue };
            let stored = log.get(offset);
            if stored != Some(id) {
                let detail = format!("{reader:?} read {id:?} at {offset}, where the log has {stored:?}");
                self.report(Anomaly::Vanished, detail);
            }
            if let Some(last) = positions.insert(reader, *offset)
                && (last >= *offset || log.range(last + 1..*offset).next().is_some())
            {
                self.report(Anomaly::ReadOutOfOrder, format!("{reader:?} read {offset} after {last}"));
            }
            groups.entry(reader.group).or_default().insert(*offset);
        }
        for (group, read) in groups {
            if let Some(offset) = log.keys().find(|offset| !read.contains(offset)) {
                self.report(Anomaly::Unread, format!("{group} never read offset {offset}"));
            }
        }
    }

    fn ends(&mut self) {
        let sightings = self.events.iter().filter_map(|event| match event {
            Event::SawEnd { offset, during } => Some((*offset, during)),
            _ => None,
        });
        if let Some(detail) = first_fall(sightings.collect()) {
            self.report(Anomaly::EndWentBack, detail);
        }
    }

    fn commits(&mut self) {
        let mut offsets = BTreeMap::<_, Vec<_>>::new();
        let mut turns = BTreeMap::<Reader, Vec<&Span>>::new();
        for event in self.events {
            match event {
                Event::Committed { reader, offset, during } => {
                    offsets.entry(reader.group).or_default().push((*offset, during));
                    turns.entry(*reader).or_default().push(during);
                }
                Event::SawCommit { group, offset, during } => {
                    offsets.entry(group).or_default().push((*offset, during));
                }
                _ => {}
            }
        }
        for (group, offsets) in offsets {
            if let Some(detail) = first_fall(offsets) {
                self.report(Anomaly::CommitWentBack, format!("for {group}, {detail}"));
            }
        }
        for (owner, own) in &turns {
            // It surely owned the partition from its first commit's answer until it made its last commit.
            let owned = own[0].end..own[own.len() - 1].start;
            for (rival, commits) in turns.iter().filter(|(rival, _)| rival.group == owner.group) {
                let within =
                    commits.iter().find(|during| owned.start < during.start && during.end < owned.end);
                if let Some(during) = within.filter(|_| rival != owner) {
                    let detail =
                        format!("{rival:?} committed during {during:?}, within {owned:?} of {owner:?}");
                    self.report(Anomaly::TwoOwners, detail);
                }
            }
        }
    }

    fn replicas(&mut self) {
        let mut replicas = self.outcome.replicas.iter();
        let Some((first, expected)) = replicas.next() else { return };
        for (other, bytes) in replicas.filter(|(_, bytes)| *bytes != expected) {
            let same = expected.iter().zip(bytes).take_while(|(one, other)| one == other).count();
            let own = expected.len();
            let others = bytes.len();
            let detail =
                format!("brokers {first} and {other} have {own} and {others} bytes, and share {same}");
            self.report(Anomaly::ReplicasDiverged, detail);
        }
    }
}

/// The first call with a lower offset than one that was answered before it was made. Calls that overlap may have
/// taken effect in either order.
fn first_fall(mut calls: Vec<(i64, &Span)>) -> Option<String> {
    calls.sort_by_key(|(_, during)| during.end);
    let mut answered = calls.clone().into_iter().peekable();
    calls.sort_by_key(|(_, during)| during.start);
    let mut highest: Option<(i64, &Span)> = None;
    for (offset, during) in calls {
        while let Some(earlier) = answered.next_if(|(_, earlier)| earlier.end < during.start) {
            highest = highest.filter(|highest| highest.0 >= earlier.0).or(Some(earlier));
        }
        if let Some((before, when)) = highest.filter(|highest| highest.0 > offset) {
            return Some(format!("it was {before} during {when:?}, and {offset} during {during:?}"));
        }
    }
    None
}
