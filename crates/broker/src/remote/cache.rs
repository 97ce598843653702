//! What has been downloaded from the bucket, and what readers wait for.
//!
//! No reader ever waits here. One that misses gets an error which says so, and its partition is told when to try again.
//! All the readers of a part share its download.

use std::collections::{BTreeMap, VecDeque};
use std::pin::pin;
use std::sync::Arc;

use anabranch_api::internal::Location;
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::PartitionId;
use anabranch_server::clock::Clock;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::{Either, select};
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Host, IDLE_MS, open, sleep_unless};
use crate::inbox::Wakers;

const DOWNLOADING: &str = "are being downloaded from the bucket";
/// Manifests and indexes are below this size. They never wait for room.
const SMALL_BYTES: u64 = 128 << 10;
const MAX_DOWNLOADS: usize = 32;
/// A block that a reader is part of the way through keeps its room for this long. Otherwise more readers than there is
/// room for would push each other's blocks out.
const HOLD_MS: i64 = 2_000;
/// A part that nobody uses is dropped after this long, and so is a request that nobody repeats.
const UNUSED_MS: i64 = 30_000;
/// A failure stands for this long before the download is tried again.
const RETRY_MS: i64 = 1_000;

/// How a reader uses a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reading {
    Now,
    /// It is downloaded only if there is room to spare.
    Ahead,
}

/// Whether a read failed only because a download has yet to arrive.
pub(crate) fn is_downloading(error: &Error) -> bool {
    error.code() == ErrorCode::OffsetNotAvailable && error.message().contains(DOWNLOADING)
}

type Key = (String, u64);

#[derive(Debug)]
enum Content {
    Queued,
    Downloading,
    Ready(Bytes),
    Failed(Error),
}

#[derive(Debug)]
struct Entry {
    location: Location,
    partition: PartitionId,
    content: Content,
    used_ms: i64,
    /// Its place in `State::by_use`, once it is ready.
    use_count: u64,
}

#[derive(Debug, Default)]
struct State {
    entries: BTreeMap<Key, Entry>,
    queue: VecDeque<Key>,
    /// The parts that are ready, from the one that was used longest ago.
    by_use: BTreeMap<u64, Key>,
    uses: u64,
    /// The large parts that are on their way, or that a reader has yet to finish: their size, and until when.
    held: BTreeMap<Key, (u64, i64)>,
    /// Of the parts that are ready or on their way.
    bytes: u64,
    capacity: u64,
    /// The last failure, unless a download has succeeded since, and when it came.
    failure: Option<(Error, i64)>,
}

#[derive(Debug)]
pub(crate) struct Cache {
    state: Mutex<State>,
    clock: Arc<Clock>,
    queued: Notify,
}

fn key_of(location: &Location) -> Key {
    (location.object.clone(), location.position)
}

impl Cache {
    pub(crate) fn new(clock: Arc<Clock>) -> Self {
        Self { state: Mutex::default(), clock, queued: Notify::new() }
    }

    /// A part of one of the partition's objects. If it is not here, it is asked for.
    pub(crate) fn get(&self, partition: PartitionId, location: &Location, reading: Reading) -> Result<Bytes> {
        // It would have the key of the part after it.
        if location.length == 0 {
            return Ok(Bytes::new());
        }
        let now_ms = self.clock.steady_ms();
        let key = key_of(location);
        let state = &mut *self.state.lock();
        match state.entries.get_mut(&key) {
            Some(Entry { content: Content::Failed(error), .. }) if !error.is_retriable() => {
                return Err(error.clone());
            }
            Some(Entry { content: Content::Ready(part), used_ms, use_count, .. }) => {
                *used_ms = now_ms;
                state.uses += 1;
                state.by_use.remove(&std::mem::replace(use_count, state.uses));
                if let Some((_, until_ms)) = state.held.get_mut(&key) {
                    *until_ms = now_ms + HOLD_MS;
                }
                state.by_use.insert(state.uses, key);
                return Ok(part.clone());
            }
            Some(Entry { content: Content::Queued, used_ms, .. }) => *used_ms = now_ms,
            Some(_) => {}
            None => {
                if reading == Reading::Ahead && !state.has_room_to_spare(location) {
                    return Err(state.downloading());
                }
                let entry = Entry {
                    location: location.clone(),
                    partition,
                    content: Content::Queued,
                    used_ms: now_ms,
                    use_count: 0,
                };
                state.entries.insert(key.clone(), entry);
                if u64::from(location.length) < SMALL_BYTES {
                    state.queue.push_front(key);
                } else {
                    state.queue.push_back(key);
                }
                self.queued.notify_one();
            }
        }
        Err(state.downloading())
    }

    /// The error for a read that has missed.
    pub(crate) fn downloading(&self) -> Error {
        self.state.lock().downloading()
    }

    /// A reader is done with a part, so others may have its room.
    pub(crate) fn release(&self, location: &Location) {
        let mut state = self.state.lock();
        if state.held.remove(&key_of(location)).is_some() && !state.queue.is_empty() {
            self.queued.notify_one();
        }
    }

    pub(super) fn problem(&self) -> Option<String> {
        self.state.lock().failure.as_ref().map(|(error, _)| format!("reading history fails: {error}"))
    }
}

impl State {
    fn downloading(&self) -> Error {
        let cause =
            self.failure.as_ref().map_or_else(String::new, |(error, _)| format!(", which fails: {error}"));
        Error::new(ErrorCode::OffsetNotAvailable, format!("those records {DOWNLOADING}{cause}"))
    }

    fn held_bytes(&self) -> u64 {
        self.held.values().map(|(bytes, _)| bytes).sum()
    }

    fn has_room_to_spare(&self, location: &Location) -> bool {
        let size = u64::from(location.length);
        self.queue.len() < MAX_DOWNLOADS
            && self.held_bytes() + (self.queue.len() as u64 + 1) * size <= self.capacity / 2
    }

    /// The next download, if there is room for it.
    fn admit(&mut self, now_ms: i64) -> Option<Location> {
        let size = u64::from(self.entries[self.queue.front()?].location.length);
        self.held.retain(|_, (_, until_ms)| *until_ms > now_ms);
        let is_large = size >= SMALL_BYTES;
        // The rest is for the small parts, which a reader needs to find its block.
        if is_large && !self.held.is_empty() && self.held_bytes() + size > self.capacity / 8 * 7 {
            return None;
        }
        while self.bytes + size > self.capacity
            && let Some(oldest) = self.by_use.values().find(|key| !self.held.contains_key(*key)).cloned()
        {
            self.remove(&oldest);
        }
        let key = self.queue.pop_front()?;
        if is_large {
            self.held.insert(key.clone(), (size, i64::MAX));
        }
        self.bytes += size;
        let entry = self.entries.get_mut(&key)?;
        entry.content = Content::Downloading;
        Some(entry.location.clone())
    }

    fn remove(&mut self, key: &Key) {
        if let Some(Entry { content: Content::Ready(part), use_count, .. }) = self.entries.remove(key) {
            self.by_use.remove(&use_count);
            self.held.remove(key);
            self.bytes -= part.len() as u64;
        }
    }

    /// Returns the partition whose readers wait for it.
    fn finish(&mut self, location: &Location, outcome: Result<Bytes>, now_ms: i64) -> PartitionId {
        let key = key_of(location);
        let entry = self.entries.get_mut(&key).expect("a part stays while it is on its way");
        entry.used_ms = now_ms;
        match outcome {
            Ok(part) => {
                self.uses += 1;
                entry.content = Content::Ready(part);
                entry.use_count = self.uses;
                self.held.entry(key.clone()).and_modify(|(_, until_ms)| *until_ms = now_ms + HOLD_MS);
                self.by_use.insert(self.uses, key);
                self.failure.take_if(|(error, _)| error.is_retriable());
            }
            Err(error) => {
                if self.failure.replace((error.clone(), now_ms)).is_none() {
                    tracing::error!("reading history fails: {error}");
                }
                entry.content = Content::Failed(error);
                self.held.remove(&key);
                self.bytes -= u64::from(location.length);
            }
        }
        entry.partition
    }

    /// Drops what has had its time, and returns the partitions whose readers are to ask again.
    fn expire(&mut self, now_ms: i64) -> Vec<PartitionId> {
        self.failure.take_if(|(_, at_ms)| now_ms - *at_ms >= UNUSED_MS);
        let is_over = |entry: &Entry| match entry.content {
            Content::Downloading => false,
            Content::Failed(_) => now_ms - entry.used_ms >= RETRY_MS,
            Content::Queued | Content::Ready(_) => now_ms - entry.used_ms >= UNUSED_MS,
        };
        let over = self.entries.iter().filter(|(_, entry)| is_over(entry));
        let over: Vec<_> = over.map(|(key, entry)| (key.clone(), entry.partition)).collect();
        over.iter().for_each(|(key, _)| self.remove(key));
        self.queue.retain(|key| self.entries.contains_key(key));
        over.into_iter().map(|(_, partition)| partition).collect()
    }
}

pub(super) async fn run(host: &impl Host) {
    let replicas = host.replicas();
    let cache = &replicas.remote.cache;
    let wake = |id| replicas.get(id).iter().for_each(|one| one.notify_download(&mut Wakers::default()));
    let mut downloads = FuturesUnordered::new();
    let mut next_review_ms = i64::MIN;
    loop {
        let now_ms = cache.clock.steady_ms();
        if now_ms >= next_review_ms {
            next_review_ms = now_ms + IDLE_MS as i64;
            cache.state.lock().capacity = replicas.image().bucket_settings(replicas.id()).cache_bytes;
            let expired = cache.state.lock().expire(now_ms);
            expired.into_iter().for_each(wake);
        }
        while downloads.len() < MAX_DOWNLOADS {
            let Some(location) = cache.state.lock().admit(now_ms) else { break };
            downloads.push(download(host, location));
        }
        let pause = pin!(sleep_unless(host, IDLE_MS, &cache.queued));
        if downloads.is_empty() {
            pause.await;
        } else if let Either::Left((Some((location, outcome)), _)) = select(downloads.next(), pause).await {
            let partition = cache.state.lock().finish(&location, outcome, cache.clock.steady_ms());
            wake(partition);
        }
    }
}

async fn download(host: &impl Host, location: Location) -> (Location, Result<Bytes>) {
    let read = async {
        let info = host.replicas().image().bucket.clone();
        let info = info.ok_or_else(|| Error::new(ErrorCode::Unavailable, "the cluster has no bucket"))?;
        let bucket = open(host, &info)?;
        match bucket.read(&location).await {
            // Nothing is missing if this broker merely looks in the wrong place.
            Err(error) if !error.is_retriable() && info.claimed => {
                bucket.check_claim(&info.id).await.and(Err(error))
            }
            outcome => outcome,
        }
    };
    let outcome = read.await;
    (location, outcome)
}

#[cfg(test)]
mod tests {
    use anabranch_api::TopicId;

    use super::*;

    const PARTITION: PartitionId = PartitionId::new(TopicId([1; 16]), 0);
    const BLOCK_BYTES: u32 = 1 << 20;

    fn block(position: u64) -> Location {
        Location { object: "o".to_owned(), position, length: BLOCK_BYTES, crc32c: 0 }
    }

    /// Serves the queue as far as there is room, and returns the positions that it downloaded.
    fn serve(cache: &Cache) -> Vec<u64> {
        let mut state = cache.state.lock();
        state.capacity = 8 << 20;
        let admitted: Vec<_> = std::iter::from_fn(|| state.admit(0)).collect();
        for location in &admitted {
            state.finish(location, Ok(vec![0; location.length as usize].into()), 0);
        }
        assert!(state.bytes <= state.capacity);
        admitted.iter().map(|location| location.position).collect()
    }

    #[test]
    fn readers_share_a_download_and_those_beyond_the_room_take_turns() {
        let cache = Cache::new(Arc::default());
        for position in (0..10).chain(0..10) {
            assert!(is_downloading(&cache.get(PARTITION, &block(position), Reading::Now).unwrap_err()));
        }
        assert_eq!(serve(&cache), [0, 1, 2, 3, 4, 5, 6]);
        cache.get(PARTITION, &block(20), Reading::Ahead).unwrap_err();
        (0..3).for_each(|position| cache.release(&block(position)));
        assert_eq!(serve(&cache), [7, 8, 9]);
        assert!((2..10).all(|position| cache.get(PARTITION, &block(position), Reading::Now).is_ok()));
        (3..10).for_each(|position| cache.release(&block(position)));
        assert_eq!(serve(&cache), [0; 0]);
    }
}
