//! One bounded step of a search through some partitions, in either direction. A step keeps no state: it returns the
//! offsets that are left, and the link to the next one carries them.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anabranch_client::{Client, Error, ErrorCode};
use anabranch_consumer::{Consumer, Record, Seek, StartFrom, TopicPartition};
use anabranch_registry::codec::{Decoder, Part, Schemas};
use tokio_util::sync::CancellationToken;

use super::content::{Room, Shown};
use super::filter::Filter;
use crate::page::Failure;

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

#[derive(Debug)]
pub(super) struct Scan<'a> {
    pub(super) client: &'a Client,
    pub(super) topic: &'a str,
    pub(super) filter: &'a Arc<Filter>,
    pub(super) decoder: Decoder,
    /// The first reason why a schema could not be had. A search may have missed such a record.
    pub(super) undecoded: Option<String>,
    pub(super) newest_first: bool,
    /// The mean for one offset.
    pub(super) record_bytes: i64,
    /// How many offsets there are to each record, in a lane.
    pub(super) stride: i64,
    pub(super) room: Room,
}

/// What a step has found in one partition.
#[derive(Debug, Default)]
struct Finds {
    /// In the order of the scan. Past a page's worth, the first that is left over marks where to go on.
    matches: VecDeque<Shown>,
    /// The timestamp of the record that is furthest on, of all those read.
    reached_ms: Option<i64>,
}

/// By partition, the offsets that one round reads, and what they hold.
type Windows = BTreeMap<i32, (Range<i64>, Finds)>;

impl Scan<'_> {
    /// Returns up to a page of matches, and takes them and what did not match out of `unread`.
    pub(super) async fn step(&mut self, unread: &mut Unread) -> Result<Vec<Shown>, Failure> {
        let started = Instant::now();
        let mut finds = BTreeMap::from_iter(unread.keys().map(|partition| (*partition, Finds::default())));
        let mut width = PAGE_RECORDS as i64 * self.stride;
        loop {
            let mut open = Vec::from_iter(unread.iter());
            open.retain(|(partition, range)| {
                !range.is_empty() && finds[*partition].matches.len() < PAGE_RECORDS
            });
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
                let all = finds.entry(partition).or_default();
                all.matches.extend(found.matches);
                all.reached_ms = found.reached_ms.or(all.reached_ms);
            }
            if self.next_page(&finds, unread).len() == PAGE_RECORDS || started.elapsed() > STEP_TIME {
                break;
            }
            width *= 8;
        }
        let order = self.next_page(&finds, unread);
        let page =
            order.iter().filter_map(|partition| finds.get_mut(partition)?.matches.pop_front()).collect();
        for next in finds.values().filter_map(|finds| finds.matches.front()) {
            self.leave(unread, next.partition, next.offset + i64::from(self.newest_first));
        }
        Ok(page)
    }

    /// Moves the edge of a partition's range from which the scan goes on.
    fn leave(&self, unread: &mut Unread, partition: i32, edge: i64) {
        let range = unread.entry(partition).or_default();
        *(if self.newest_first { &mut range.end } else { &mut range.start }) = edge;
    }

    /// The partition of each match of the next page. It merges by time, and keeps each partition in order. It ends where
    /// a partition that has not been read that far might have the next match.
    fn next_page(&self, finds: &BTreeMap<i32, Finds>, unread: &Unread) -> Vec<i32> {
        let rank = |number: i64| if self.newest_first { !number } else { number };
        let mut taken = BTreeMap::<i32, usize>::new();
        let mut order = Vec::new();
        while order.len() < PAGE_RECORDS {
            let heads = finds.iter().filter_map(|(&partition, finds)| {
                match finds.matches.get(taken.get(&partition).copied().unwrap_or(0)) {
                    Some(next) => Some((rank(next.timestamp_ms), rank(next.offset), Some(partition))),
                    None if unread[&partition].is_empty() => None,
                    None => Some((finds.reached_ms.map_or(i64::MIN, rank), i64::MAX, None)),
                }
            });
            let Some((_, _, Some(partition))) = heads.min() else { break };
            *taken.entry(partition).or_default() += 1;
            order.push(partition);
        }
        order
    }

    /// Reads each window whole. Returns it with what it holds.
    async fn read(&mut self, windows: Unread) -> Result<Windows, Failure> {
        let start = |(partition, window): (&i32, &Range<i64>)| {
            (TopicPartition::new(self.topic, *partition), Seek::Offset(window.start))
        };
        let starts = Vec::from_iter(windows.iter().map(start));
        let mut read = BTreeMap::from_iter(
            windows.into_iter().map(|(partition, window)| (partition, (window, Finds::default()))),
        );
        let time_limit = 2 * self.client.request_timeout();
        let reading = async {
            let builder =
                Consumer::builder(self.client).start_from(StartFrom::Earliest).prefetch_bytes(1 << 20);
            let mut consumer = builder.assign_at(starts).await?;
            let mut is_done = false;
            while !is_done {
                let batch = tokio::time::timeout(GAP_CHECK_INTERVAL, consumer.recv_batch(1000)).await;
                self.consider(batch.unwrap_or(Ok(Vec::new()))?, &mut read).await?;
                is_done = true;
                for status in consumer.assignment().into_iter().filter(|status| !status.paused) {
                    if status.position >= Some(read[&status.partition.partition()].0.end) {
                        consumer.pause(&status.partition)?;
                    } else {
                        is_done = false;
                    }
                }
            }
            Ok::<_, Failure>(consumer.abandon().await?)
        };
        let slow = |_| {
            let message =
                format!("the records did not come within {time_limit:?}; try one partition at a time");
            Error::new(ErrorCode::TimedOut, message)
        };
        tokio::time::timeout(time_limit, reading).await.map_err(slow)??;
        Ok(read)
    }

    /// Adds those of `records` that are in their partition's window to what has been found there.
    async fn consider(&mut self, records: Vec<Record>, read: &mut Windows) -> Result<(), Failure> {
        let mut candidates = Vec::new();
        for record in records {
            let Some((window, found)) = read.get_mut(&record.partition()) else { continue };
            if !window.contains(&record.offset()) {
                continue;
            }
            if !self.newest_first || found.reached_ms.is_none() {
                found.reached_ms = Some(record.timestamp_ms());
            }
            if self.filter.passes_headers(&record) {
                let schemas = self.decoder.schemas_of(&record, &Part::BOTH).await;
                self.undecoded = self.undecoded.take().or_else(|| schemas.problem().map(str::to_owned));
                candidates.push((record, schemas));
            }
        }
        for shown in self.sift(candidates).await? {
            let Some((_, found)) = read.get_mut(&shown.partition) else { continue };
            if self.newest_first {
                found.matches.truncate(PAGE_RECORDS);
                found.matches.push_front(shown);
            } else if found.matches.len() <= PAGE_RECORDS {
                found.matches.push_back(shown);
            }
        }
        Ok(())
    }

    /// Decodes records, and keeps those that pass. A few bytes can stand for much JSON, so it stops with its request.
    async fn sift(&self, candidates: Vec<(Record, Schemas)>) -> Result<Vec<Shown>, Failure> {
        if candidates.is_empty() {
            return Ok(Vec::new());
        }
        let filter = self.filter.clone();
        let room = self.room;
        let abandoned = CancellationToken::new();
        let _guard = abandoned.clone().drop_guard();
        crate::blocking(move || {
            let candidates = candidates.iter().take_while(|_| !abandoned.is_cancelled());
            let passed = candidates.filter_map(|(record, schemas)| {
                let decoded = schemas.decode(record);
                filter.passes_content(record, &decoded).then(|| Shown::new(record, &decoded, room))
            });
            passed.collect()
        })
        .await
    }
}
