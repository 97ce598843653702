//! Where `send` puts records: one open batch a partition, within the memory limit. Senders and the driver
//! share it under a lock.

#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use anabranch_client::routing::Route;
use anabranch_record::{BatchBuilder, Compression, HEADER_LEN, MAX_EXPANDED_BATCH_BYTES};
use tokio::time::Instant;

use crate::buffer_pool::BufferPool;
use crate::builder::Settings;
use crate::delivery::Promise;
use crate::link::REQUEST_BYTES;
use crate::{Acks, Delivery, Error, ErrorCode, Record};

const SMALLEST_BUFFER_BYTES: usize = 512;

/// A partition, by its topic's place in the order of first use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    pub(crate) topic: usize,
    pub(crate) partition: usize,
}

#[derive(Debug)]
pub(crate) struct FilledBatch {
    pub(crate) key: Key,
    pub(crate) builder: BatchBuilder,
    pub(crate) promise: Promise,
    /// What it counts for against the memory limit.
    pub(crate) charged_bytes: usize,
    pub(crate) opened_at: Instant,
}

/// Why a record was not taken.
#[derive(Debug)]
pub(crate) enum Refusal {
    NoRoute,
    /// It breaks a limit of the route that we know, which may be out of date.
    OffRoute(Error),
    NoMemory,
    Invalid(Error),
}

#[derive(Debug)]
struct Topic {
    name: Arc<str>,
    route: Arc<Route>,
    batch_limit: usize,
    /// Never shrinks, though a topic created again may have fewer.
    partitions: Vec<Partition>,
    /// Where records go that may go anywhere.
    turn: usize,
}

impl Topic {
    /// Moves the turn on by `steps`, and then past partitions with no leader, unless none has one.
    fn pass_turn(&mut self, steps: usize) {
        let leaders = &self.route.leaders;
        let first = self.turn + steps;
        let mut turns = (first..first + leaders.len()).map(|turn| turn % leaders.len());
        self.turn = turns.find(|turn| leaders[*turn].is_some()).unwrap_or(first % leaders.len());
    }
}

#[derive(Debug, Default)]
struct Partition {
    open: Option<FilledBatch>,
    /// The size of the last batch, from which the next one's buffer is sized.
    last_bytes: usize,
}

#[derive(Debug)]
pub(crate) struct Accumulator {
    settings: Settings,
    topics: Vec<Topic>,
    by_name: HashMap<Arc<str>, usize>,
    last_topic: usize,
    used_bytes: usize,
    /// They fill no more than what is left of the memory limit.
    buffer_pool: BufferPool,
    /// Batches that take no more records, in the order in which they must be sent.
    pub(crate) closed: Vec<FilledBatch>,
    closed_bytes: usize,
    /// The driver will be back when it hears from a broker or a batch has lingered. Until then, closed batches are
    /// news only if they fill a request.
    is_driver_busy: bool,
    /// When each open batch was opened, oldest first. An entry may outlive its batch.
    lingering: VecDeque<(Instant, Key)>,
    pub(crate) new_routes: Vec<(usize, Arc<str>, Arc<Route>)>,
    /// The driver has something new to look at.
    pub(crate) news: bool,
    /// Senders that are waiting for memory.
    pub(crate) starved: usize,
    pub(crate) stopped: bool,
}

impl Accumulator {
    pub(crate) fn new(settings: Settings) -> Self {
        Self {
            settings,
            topics: Vec::new(),
            by_name: HashMap::new(),
            last_topic: 0,
            used_bytes: 0,
            buffer_pool: BufferPool::default(),
            closed: Vec::new(),
            closed_bytes: 0,
            is_driver_busy: false,
            lingering: VecDeque::new(),
            new_routes: Vec::new(),
            news: false,
            starved: 0,
            stopped: false,
        }
    }

    pub(crate) fn set_route(&mut self, name: &str, route: Route) {
        let route = Arc::new(route);
        let index = self.by_name.get(name).copied().unwrap_or_else(|| {
            let name: Arc<str> = name.into();
            let turn = fastrand::usize(..route.leaders.len());
            self.by_name.insert(name.clone(), self.topics.len());
            self.topics.push(Topic {
                name,
                route: route.clone(),
                batch_limit: 0,
                partitions: Vec::new(),
                turn,
            });
            self.topics.len() - 1
        });
        let topic = &mut self.topics[index];
        // A codec, ours or the topic's, can make incompressible records a little larger.
        let margin = route.max_batch_bytes / 8;
        topic.batch_limit = self.settings.batch_bytes.min(route.max_batch_bytes - margin);
        topic.partitions.resize_with(topic.partitions.len().max(route.leaders.len()), Partition::default);
        topic.route = route.clone();
        topic.pass_turn(0);
        self.new_routes.push((index, topic.name.clone(), route));
        self.news = true;
    }

    #[inline]
    pub(crate) fn append(&mut self, record: &Record<'_>, timestamp_ms: i64) -> Result<Delivery, Refusal> {
        if self.stopped {
            return Err(Refusal::Invalid(Error::new(ErrorCode::Closed, "the producer is closed")));
        }
        if self.topics.get(self.last_topic).is_none_or(|topic| *topic.name != *record.topic) {
            self.last_topic = *self.by_name.get(record.topic).ok_or(Refusal::NoRoute)?;
        }
        let topic = &mut self.topics[self.last_topic];
        let count = topic.route.leaders.len() as i32;
        let partitioner = &self.settings.partitioner;
        let chosen =
            record.partition.or_else(|| partitioner.partition(record.topic, record.key, record.value, count));
        if let Some(partition) = chosen.filter(|partition| !(0..count).contains(partition)) {
            let error =
                topic.route.leader(record.topic, partition).expect_err("the partition is out of range");
            return Err(Refusal::OffRoute(error));
        }
        let partition = chosen.map_or(topic.turn, |partition| partition as usize);
        if let Some(batch) = &mut topic.partitions[partition].open {
            let limit = batch.charged_bytes.min(topic.batch_limit);
            if batch.builder.try_push(limit, timestamp_ms, record.key, record.value, &record.headers) {
                return Ok(delivery(batch, self.settings.acks, timestamp_ms));
            }
        }
        self.append_with_new_memory(record, timestamp_ms, chosen.map(|partition| partition as usize))
    }

    /// The open batch has no room: grows it, or closes it and opens another.
    fn append_with_new_memory(
        &mut self,
        record: &Record<'_>,
        timestamp_ms: i64,
        chosen: Option<usize>,
    ) -> Result<Delivery, Refusal> {
        let Record { key: record_key, value, headers, .. } = record;
        let topic = &self.topics[self.last_topic];
        let key = Key { topic: self.last_topic, partition: chosen.unwrap_or(topic.turn) };
        let limit = topic.batch_limit;
        let partition = &topic.partitions[key.partition];
        let (needed, charged) = match &partition.open {
            Some(FilledBatch { builder, charged_bytes, .. }) => (
                builder.len() + builder.record_len(timestamp_ms, *record_key, *value, headers),
                *charged_bytes,
            ),
            None => (self.check_size(topic, record)?, 0),
        };
        if partition.open.is_some() && needed > limit {
            self.close(key);
            // A record that may go anywhere now goes to the next partition, which may have an open batch.
            return self.append_with_new_memory(record, timestamp_ms, chosen);
        }
        // With keys, every partition may have an open batch, and room set aside for all would leave none for records.
        let share = chosen.map_or(limit, |_| self.settings.buffer_bytes / (8 * topic.partitions.len()));
        let wanted =
            needed.max(partition.last_bytes.min(share)).max(SMALLEST_BUFFER_BYTES).next_power_of_two();
        let capacity = if needed <= charged { charged } else { wanted.min(limit).max(needed) };
        if self.used_bytes + capacity - charged > self.settings.buffer_bytes {
            return Err(Refusal::NoMemory);
        }
        self.used_bytes += capacity - charged;

        let batch = self.topics[key.topic].partitions[key.partition].open.get_or_insert_with(|| {
            let opened_at = Instant::now();
            self.news |= self.lingering.is_empty();
            self.lingering.push_back((opened_at, key));
            let builder = BatchBuilder::in_buffer(self.buffer_pool.take(capacity));
            FilledBatch { key, builder, promise: Promise::default(), charged_bytes: 0, opened_at }
        });
        self.buffer_pool.shrink_to(self.settings.buffer_bytes - self.used_bytes);
        batch.charged_bytes = capacity;
        batch.builder.push(timestamp_ms, *record_key, *value, headers);
        let delivery = delivery(batch, self.settings.acks, timestamp_ms);
        if needed >= limit {
            self.close(key);
        }
        Ok(delivery)
    }

    /// The size of a batch that holds this record alone, if that can be sent.
    fn check_size(&self, topic: &Topic, record: &Record<'_>) -> Result<usize, Refusal> {
        let bytes = HEADER_LEN
            + BatchBuilder::with_capacity(0).record_len(0, record.key, record.value, &record.headers);
        let too_large = |limit: String| {
            let message = format!("a record of {bytes} bytes, with its batch's header, is over {limit}");
            Error::new(ErrorCode::RecordTooLarge, message)
        };
        let max_bytes = topic.route.max_batch_bytes;
        let buffer_bytes = self.settings.buffer_bytes;
        if self.settings.compression == Compression::None && bytes > max_bytes {
            let limit =
                format!("the limit of topic {:?}; raise its max.message.bytes ({max_bytes})", topic.name);
            Err(Refusal::OffRoute(too_large(limit)))
        } else if bytes > buffer_bytes {
            Err(Refusal::Invalid(too_large(format!("the producer's buffer_bytes ({buffer_bytes})"))))
        } else if bytes > MAX_EXPANDED_BATCH_BYTES / 2 {
            Err(Refusal::Invalid(too_large(format!("the limit of {} bytes", MAX_EXPANDED_BATCH_BYTES / 2))))
        } else {
            Ok(bytes)
        }
    }

    /// Closes a partition's open batch, if it has one.
    pub(crate) fn close(&mut self, key: Key) {
        let topic = &mut self.topics[key.topic];
        let partition = &mut topic.partitions[key.partition];
        let Some(batch) = partition.open.take() else { return };
        partition.last_bytes = batch.builder.len();
        self.closed_bytes += batch.builder.len();
        self.closed.push(batch);
        self.news |= !self.is_driver_busy || self.closed_bytes >= REQUEST_BYTES;
        if topic.turn == key.partition {
            topic.pass_turn(1);
        }
    }

    /// The size of a partition's open batch, if it is still the one that was opened then.
    pub(crate) fn open_len(&self, key: Key, opened_at: Instant) -> Option<usize> {
        let open = self.topics[key.topic].partitions[key.partition].open.as_ref();
        open.filter(|batch| batch.opened_at == opened_at).map(|batch| batch.builder.len())
    }

    /// The next open batch that was opened no later than `opened_by`.
    pub(crate) fn pop_lingered(&mut self, opened_by: Instant) -> Option<(Instant, Key)> {
        while let Some(&(opened_at, key)) = self.lingering.front() {
            let still_open = self.open_len(key, opened_at).is_some();
            if still_open && opened_at > opened_by {
                break;
            }
            self.lingering.pop_front();
            if still_open {
                return Some((opened_at, key));
            }
        }
        None
    }

    pub(crate) fn oldest_lingering(&self) -> Option<Instant> {
        self.lingering.front().map(|(opened_at, _)| *opened_at)
    }

    pub(crate) fn take_closed(&mut self, in_pipeline: usize) -> Vec<FilledBatch> {
        self.closed_bytes = 0;
        self.is_driver_busy = in_pipeline > 0 || !self.closed.is_empty();
        std::mem::take(&mut self.closed)
    }

    /// Takes back what delivered batches held. An idle producer keeps no buffers.
    pub(crate) fn release(&mut self, bytes: usize, buffer_pool: &mut BufferPool) {
        self.used_bytes -= bytes;
        self.buffer_pool.absorb(buffer_pool);
        let room = self.settings.buffer_bytes - self.used_bytes;
        self.buffer_pool.shrink_to(if self.used_bytes == 0 { 0 } else { room });
    }

    /// The memory that open batches hold.
    pub(crate) fn open_bytes(&self, in_pipeline: usize) -> usize {
        self.used_bytes - in_pipeline - self.closed.iter().map(|batch| batch.charged_bytes).sum::<usize>()
    }
}

/// The delivery of the record that was just pushed.
#[inline]
fn delivery(batch: &FilledBatch, acks: Acks, timestamp_ms: i64) -> Delivery {
    let outcome = (acks != Acks::None).then(|| batch.promise.outcome());
    Delivery::new(outcome, batch.builder.record_count() as u32 - 1, batch.key.partition as i32, timestamp_ms)
}
