//! One bounded step of a search through some partitions, in either direction. A step keeps no state: it returns the
//! offsets that are left, and the link to the next one carries them.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use anabranch_client::{Client, Error, ErrorCode, Result};
use anabranch_consumer::{Consumer, Record, Seek, StartFrom, TopicPartition};
use memchr::memmem::Finder;

use super::content::{Room, Shown};
use crate::params::Params;

pub(super) const PAGE_RECORDS: usize = 50;
/// A step reads in rounds of growing windows, and begins no round after this long.
const STEP_TIME: Duration = Duration::from_millis(500);
/// What one round reads of all partitions together, going by the mean size of their records.
const ROUND_OFFSETS: i64 = 50_000;
const ROUND_BYTES: i64 = 32 << 20;
/// How often to see whether a partition has passed offsets that hold no record, which wakes nobody.
const GAP_CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// The offsets that have yet to be read, by partition.
pub(super) type Unread = BTreeMap<i32, Range<i64>>;

pub(super) fn offsets(unread: &Unread) -> i64 {
    unread.values().map(|range| (range.end - range.start).max(0)).sum()
}

/// A record must pass each part that is given.
#[derive(Debug, Default)]
pub(super) struct Filter<'a> {
    /// The whole key.
    key: Option<&'a str>,
    /// Anywhere in the key or the value.
    text: Option<Finder<'a>>,
    /// A header's whole name, and anywhere in its value.
    header: Option<(&'a str, Finder<'a>)>,
}

impl<'a> Filter<'a> {
    pub(super) fn new(params: &'a Params) -> Self {
        let given = |name| params.get(name).filter(|text| !text.is_empty());
        let header = given("header").map(|header| header.split_once('=').unwrap_or((header, "")));
        Self {
            key: given("key"),
            text: given("text").map(Finder::new),
            header: header.map(|(name, value)| (name, Finder::new(value))),
        }
    }

    pub(super) fn is_given(&self) -> bool {
        self.key.is_some() || self.text.is_some() || self.header.is_some()
    }

    fn passes(&self, record: &Record) -> bool {
        let holds = |bytes: Option<&[u8]>, text: &Finder| text.find(bytes.unwrap_or_default()).is_some();
        self.key.is_none_or(|key| record.key() == Some(key.as_bytes()))
            && self.text.as_ref().is_none_or(|text| holds(record.value(), text) || holds(record.key(), text))
            && self.header.as_ref().is_none_or(|(name, value)| {
                record.headers().any(|header| header.name == name.as_bytes() && holds(header.value, value))
            })
    }
}

#[derive(Debug)]
pub(super) struct Scan<'a> {
    pub(super) client: &'a Client,
    pub(super) topic: &'a str,
    pub(super) filter: &'a Filter<'a>,
    pub(super) newest_first: bool,
    /// The mean for one offset.
    pub(super) record_bytes: i64,
    /// How many offsets there are to each record, in a lane.
    pub(super) stride: i64,
    pub(super) room: Room,
}

/// By partition, in the order of the scan. Each has at most one more than a page, which marks where to go on.
type Matches = BTreeMap<i32, VecDeque<Shown>>;

impl Scan<'_> {
    /// Returns up to a page of matches, and takes them and what did not match out of `unread`.
    pub(super) async fn step(&self, unread: &mut Unread) -> Result<Vec<Shown>> {
        let started = Instant::now();
        let mut matches = Matches::new();
        let mut width = PAGE_RECORDS as i64 * self.stride;
        loop {
            let open = Vec::from_iter(unread.iter().filter(|(_, range)| !range.is_empty()));
            if open.is_empty() {
                break;
            }
            let share =
                ROUND_OFFSETS.min(ROUND_BYTES / self.record_bytes.max(1)) * self.stride / open.len() as i64;
            width = width.min(share).max(1);
            let window = |range: &Range<i64>| match self.newest_first {
                true => range.start.max(range.end - width)..range.end,
                false => range.start..range.end.min(range.start + width),
            };
            let windows = open.into_iter().map(|(partition, range)| (*partition, window(range))).collect();
            for (partition, (read, found)) in self.read(windows).await? {
                self.leave(unread, partition, if self.newest_first { read.start } else { read.end });
                matches.entry(partition).or_default().extend(found);
            }
            if matches.values().map(VecDeque::len).sum::<usize>() >= PAGE_RECORDS
                || started.elapsed() > STEP_TIME
            {
                break;
            }
            width *= 8;
        }
        let page = Vec::from_iter(std::iter::from_fn(|| self.take_next(&mut matches)).take(PAGE_RECORDS));
        for next in matches.values().filter_map(VecDeque::front) {
            self.leave(unread, next.partition, next.offset + i64::from(self.newest_first));
        }
        Ok(page)
    }

    /// Moves the edge of a partition's range from which the scan goes on.
    fn leave(&self, unread: &mut Unread, partition: i32, edge: i64) {
        let range = unread.entry(partition).or_default();
        *(if self.newest_first { &mut range.end } else { &mut range.start }) = edge;
    }

    /// Merges by time, and keeps each partition in order.
    fn take_next(&self, matches: &mut Matches) -> Option<Shown> {
        let queues = matches.values_mut().filter(|queue| !queue.is_empty());
        let place = |queue: &&mut VecDeque<Shown>| (queue[0].timestamp_ms, queue[0].offset);
        if self.newest_first { queues.max_by_key(place) } else { queues.min_by_key(place) }?.pop_front()
    }

    /// Reads each window whole. Returns it with its matches.
    pub(super) async fn read(&self, windows: Unread) -> Result<BTreeMap<i32, (Range<i64>, VecDeque<Shown>)>> {
        let start = |(partition, window): (&i32, &Range<i64>)| {
            (TopicPartition::new(self.topic, *partition), Seek::Offset(window.start))
        };
        let starts = Vec::from_iter(windows.iter().map(start));
        let mut read = BTreeMap::from_iter(
            windows.into_iter().map(|(partition, window)| (partition, (window, VecDeque::new()))),
        );
        let reading = async {
            let builder =
                Consumer::builder(self.client).start_from(StartFrom::Earliest).prefetch_bytes(1 << 20);
            let mut consumer = builder.assign_at(starts).await?;
            let mut is_done = false;
            while !is_done {
                let batch = tokio::time::timeout(GAP_CHECK_INTERVAL, consumer.recv_batch(1000)).await;
                for record in batch.unwrap_or(Ok(Vec::new()))? {
                    if let Some((window, found)) = read.get_mut(&record.partition()) {
                        self.consider(&record, window, found);
                    }
                }
                is_done = true;
                for status in consumer.assignment().into_iter().filter(|status| !status.paused) {
                    if status.position >= Some(read[&status.partition.partition()].0.end) {
                        consumer.pause(&status.partition)?;
                    } else {
                        is_done = false;
                    }
                }
            }
            consumer.abandon().await
        };
        let time_limit = 2 * self.client.request_timeout();
        let slow = |_| {
            let message =
                format!("the records did not come within {time_limit:?}; try one partition at a time");
            Error::new(ErrorCode::TimedOut, message)
        };
        tokio::time::timeout(time_limit, reading).await.map_err(slow)??;
        Ok(read)
    }

    fn consider(&self, record: &Record, window: &Range<i64>, found: &mut VecDeque<Shown>) {
        if !window.contains(&record.offset()) || !self.filter.passes(record) {
            return;
        }
        if self.newest_first {
            found.truncate(PAGE_RECORDS);
            found.push_front(Shown::new(record, self.room));
        } else if found.len() <= PAGE_RECORDS {
            found.push_back(Shown::new(record, self.room));
        }
    }
}
