//! Reads what the demo's producer and consumers log.

use std::collections::{BTreeMap, BTreeSet};

/// Lines of `docker logs --timestamps`, from any number of containers.
pub(crate) struct Log(pub(crate) String);

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Handled<'a> {
    time: &'a str,
    pub(crate) host: &'a str,
    pub(crate) number: i64,
    pub(crate) key: Option<&'a str>,
}

impl Log {
    fn lines(&self) -> impl Iterator<Item = Vec<&str>> {
        self.0
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
            .map(|line| line.split_whitespace().collect())
    }

    /// One more than the highest number that was acknowledged.
    pub(crate) fn sent(&self) -> i64 {
        let number = |words: Vec<&str>| match words[..] {
            [_, _, "sent", number, ..] => Some(number.parse::<i64>().unwrap() + 1),
            _ => None,
        };
        self.lines().filter_map(number).max().unwrap_or(0)
    }

    /// In order of time.
    pub(crate) fn handled(&self) -> Vec<Handled<'_>> {
        let handled = self.lines().filter_map(|words| match words[..] {
            [time, host, "handled", number, "with", "key", key, ..] => Some(Handled {
                time,
                host,
                number: number.parse().unwrap(),
                key: Some(key).filter(|key| *key != "none"),
            }),
            _ => None,
        });
        Vec::from_iter(BTreeSet::from_iter(handled))
    }

    /// The numbers below `sent` that nobody has handled.
    pub(crate) fn missing(&self, sent: i64) -> Vec<i64> {
        let handled: BTreeSet<_> = self.handled().iter().map(|one| one.number).collect();
        (0..sent).filter(|number| !handled.contains(number)).collect()
    }

    pub(crate) fn repeated(&self) -> Vec<i64> {
        let mut seen = BTreeSet::new();
        self.handled().iter().map(|one| one.number).filter(|number| !seen.insert(*number)).collect()
    }

    /// Returns how many keys there were. A record that comes again after a crash does not count.
    pub(crate) fn assert_keys_in_order(&self) -> usize {
        let mut seen = BTreeSet::new();
        let mut last = BTreeMap::new();
        for one in self.handled().iter().filter(|one| one.key.is_some() && seen.insert(one.number)) {
            let before = last.insert(one.key, one.number);
            assert!(before < Some(one.number), "{one:?} came after {before:?}");
        }
        last.len()
    }
}
