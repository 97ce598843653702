//! A record as the application gets it, and the name of a partition.

use std::fmt;
use std::sync::Arc;

use anabranch_record::{RecordRef, Records};
use bytes::Bytes;

use crate::buffer::SlotId;

/// One partition of a topic.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicPartition {
    topic: Arc<str>,
    partition: i32,
}

impl TopicPartition {
    /// Partitions are numbered from 0.
    pub fn new(topic: impl AsRef<str>, partition: i32) -> Self {
        Self { topic: topic.as_ref().into(), partition }
    }

    /// The topic's name.
    #[inline]
    pub fn topic(&self) -> &str {
        &self.topic
    }

    /// The partition's number.
    #[inline]
    pub fn partition(&self) -> i32 {
        self.partition
    }
}

/// As in `orders-3`.
impl fmt::Display for TopicPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.partition)
    }
}

/// A decoded batch, which its records share.
#[derive(Debug)]
pub(crate) struct Source {
    pub(crate) partition: TopicPartition,
    pub(crate) slot: SlotId,
    pub(crate) records: Records,
}

/// Where a key or value lies in its batch. A batch is far smaller than 4 GiB.
#[derive(Clone, Copy)]
struct Span {
    start: u32,
    end: u32,
}

impl Span {
    const NULL: Self = Self { start: 1, end: 0 };

    #[inline]
    fn of(part: Option<&[u8]>, whole: &[u8]) -> Self {
        part.map_or(Self::NULL, |part| {
            let start = (part.as_ptr().addr() - whole.as_ptr().addr()) as u32;
            Self { start, end: start + part.len() as u32 }
        })
    }

    #[inline]
    fn within(self, whole: &[u8]) -> Option<&[u8]> {
        whole.get(self.start as usize..self.end as usize)
    }
}

/// A record that was read. It shares the memory in which it arrived with its neighbours, so copy out what
/// you keep for long.
#[derive(Clone)]
pub struct Record {
    source: Arc<Source>,
    offset: i64,
    timestamp_ms: i64,
    position: u32,
    key: Span,
    value: Span,
}

impl Record {
    #[inline]
    pub(crate) fn new(source: &Arc<Source>, position: usize, record: &RecordRef<'_>) -> Self {
        let whole = source.records.bytes();
        Self {
            offset: record.offset.0,
            timestamp_ms: record.timestamp,
            position: position as u32,
            key: Span::of(record.key, whole),
            value: Span::of(record.value, whole),
            source: source.clone(),
        }
    }

    pub(crate) fn slot(&self) -> SlotId {
        self.source.slot
    }

    /// What it takes in its batch, once that is expanded.
    pub(crate) fn size_bytes(&self) -> usize {
        let start = self.position as usize;
        self.source.records.read_at(start).map_or(0, |(_, end)| end - start)
    }

    /// The topic and partition that it was read from.
    #[inline]
    pub fn topic_partition(&self) -> &TopicPartition {
        &self.source.partition
    }

    /// The topic that it was read from.
    #[inline]
    pub fn topic(&self) -> &str {
        self.source.partition.topic()
    }

    /// The partition that it was read from.
    #[inline]
    pub fn partition(&self) -> i32 {
        self.source.partition.partition
    }

    /// Its place in the partition.
    #[inline]
    pub fn offset(&self) -> i64 {
        self.offset
    }

    /// Milliseconds since 1970.
    #[inline]
    pub fn timestamp_ms(&self) -> i64 {
        self.timestamp_ms
    }

    /// Whether the broker gave it its timestamp, rather than the producer.
    pub fn has_log_append_time(&self) -> bool {
        self.source.records.header().is_log_append_time()
    }

    /// The epoch of the leader that stored it.
    pub fn leader_epoch(&self) -> i32 {
        self.source.records.header().leader_epoch.0
    }

    /// `None` is a null key, which differs from an empty one.
    #[inline]
    pub fn key(&self) -> Option<&[u8]> {
        self.key.within(self.source.records.bytes())
    }

    /// `None` is a null value, which on a compacted topic deletes the key.
    #[inline]
    pub fn value(&self) -> Option<&[u8]> {
        self.value.within(self.source.records.bytes())
    }

    /// The key, as a share of the record's memory.
    pub fn key_bytes(&self) -> Option<Bytes> {
        self.key().map(|key| self.source.records.bytes().slice_ref(key))
    }

    /// The value, as a share of the record's memory.
    pub fn value_bytes(&self) -> Option<Bytes> {
        self.value().map(|value| self.source.records.bytes().slice_ref(value))
    }

    /// False only if it has no headers. It looks at their count, which follows the value, and parses nothing.
    #[doc(hidden)]
    #[inline]
    pub fn may_have_headers(&self) -> bool {
        let is_null = self.value.start > self.value.end;
        is_null || self.source.records.bytes().get(self.value.end as usize) != Some(&0)
    }

    /// The headers in order. Names may repeat.
    pub fn headers(&self) -> impl Iterator<Item = Header<'_>> {
        let record = self.source.records.read_at(self.position as usize).into_iter();
        record
            .flat_map(|(record, _)| record.headers())
            .map(|header| Header { name: header.key, value: header.value })
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Record").field("partition", &format_args!("{}", self.source.partition)))
            .field("offset", &self.offset)
            .field("key", &self.key_bytes())
            .field("value", &self.value_bytes())
            .finish_non_exhaustive()
    }
}

/// One header of a [`Record`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Header<'a> {
    /// UTF-8, if the producer kept to the convention.
    pub name: &'a [u8],
    /// `None` is null, which differs from empty.
    pub value: Option<&'a [u8]>,
}
