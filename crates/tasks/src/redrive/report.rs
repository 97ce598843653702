//! What a run did, or what a dry run would do.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use anabranch_consumer::{Error, TopicPartition};

/// It holds up to the run's end or its failure.
#[derive(Debug, Default)]
pub struct Report {
    /// How many records went to each partition.
    pub sent: BTreeMap<TopicPartition, u64>,
    pub skipped: u64,
    /// The first few of those, each with the reason.
    pub first_skipped: Vec<(LetterId, String)>,
    /// Those of the skipped that the run was told by name to pass over.
    pub passed_over: Vec<LetterId>,
    pub failure: Option<Error>,
    /// The letter that the failure is about, if it is about one.
    pub stopped_at: Option<StoppedAt>,
    /// The offsets that it got through, in each partition of dead letters that had any.
    pub(super) covered: BTreeMap<i32, Range<i64>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoppedAt {
    pub letter: LetterId,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// It names no origin, or one that no longer exists, or it has no copy of a record that is gone.
    Invalid,
    /// Its origin does not take this record, as for its size or for lack of a key.
    Refused,
    /// It and those behind it may or may not have been written.
    Unconfirmed,
    /// Its origin takes no record at present, or none from this user.
    Unreachable,
}

/// A letter's place in its topic, which is written `PARTITION:OFFSET`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LetterId {
    pub partition: i32,
    pub offset: i64,
}

impl std::str::FromStr for LetterId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(partition, offset): (&str, &str)| {
            Some(Self { partition: partition.parse().ok()?, offset: offset.parse().ok()? })
        };
        text.split_once(':').and_then(parse).ok_or("expected PARTITION:OFFSET, such as 0:1200")
    }
}

impl fmt::Display for LetterId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.partition, self.offset)
    }
}

/// What a dry run found, in a form that a web page can carry to the real run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Preview {
    digest: u64,
    pub(super) ends: BTreeMap<i32, i64>,
}

impl Report {
    pub fn records(&self) -> u64 {
        self.sent.values().sum()
    }

    pub fn preview(&self) -> Preview {
        let mut hasher = DefaultHasher::new();
        (&self.sent, self.skipped, &self.covered).hash(&mut hasher);
        let ends = self.covered.iter().map(|(partition, range)| (*partition, range.end)).collect();
        Preview { digest: hasher.finish(), ends }
    }
}

impl Preview {
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('_');
        let digest = parts.next()?.parse().ok()?;
        let ends = parts.map(|end| end.parse().ok().map(|end: LetterId| (end.partition, end.offset)));
        Some(Self { digest, ends: ends.collect::<Option<_>>()? })
    }
}

impl fmt::Display for Preview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.digest)?;
        self.ends
            .iter()
            .try_for_each(|(&partition, &offset)| write!(f, "_{}", LetterId { partition, offset }))
    }
}
