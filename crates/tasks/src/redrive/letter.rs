//! A dead letter as the record that it was before it failed.

use anabranch_consumer::{DeadLetter, Record, TopicPartition};
use anabranch_record::{BatchBuilder, Header};
use bytes::Bytes;

use super::destinations::Destination;

/// How far a producer's clock may be ahead of the brokers'.
const CLOCK_SKEW_MS: i64 = 60_000;

/// What is sent back.
#[derive(Clone, Debug)]
pub(super) struct Content {
    timestamp_ms: i64,
    key: Option<Bytes>,
    value: Option<Bytes>,
    headers: Vec<Header>,
}

impl Content {
    pub(super) fn of_copy(record: &Record, parsed: &DeadLetter<'_>) -> Self {
        Self {
            timestamp_ms: parsed.original_timestamp_ms(),
            key: record.key_bytes(),
            value: record.value_bytes(),
            headers: parsed.original_headers().map(copy_header).collect(),
        }
    }

    /// It shares no memory with the record, whose neighbours are of no use.
    pub(super) fn of_original(record: &Record) -> Self {
        Self {
            timestamp_ms: record.timestamp_ms(),
            key: record.key().map(Bytes::copy_from_slice),
            value: record.value().map(Bytes::copy_from_slice),
            headers: record.headers().map(copy_header).collect(),
        }
    }

    /// A record that is newer than a letter has only the offset that the letter names, as in a topic that was created again.
    pub(super) fn may_precede(&self, letter: &Record) -> bool {
        self.timestamp_ms <= letter.timestamp_ms().saturating_add(CLOCK_SKEW_MS)
    }

    pub(super) fn size_bytes(&self) -> usize {
        let headers = self.headers.iter().flat_map(|header| [Some(&header.key), header.value.as_ref()]);
        headers.chain([self.key.as_ref(), self.value.as_ref()]).flatten().map(Bytes::len).sum()
    }
}

fn copy_header(header: anabranch_consumer::Header<'_>) -> Header {
    Header {
        key: String::from_utf8_lossy(header.name).into_owned().into(),
        value: header.value.map(Bytes::copy_from_slice),
    }
}

#[derive(Debug)]
pub(super) struct Letter {
    /// In the partition of dead letters.
    pub(super) offset: i64,
    /// The partition is named outright, since the record's producer may have had a partitioner of its own.
    pub(super) origin: TopicPartition,
    pub(super) destination: Destination,
    content: Content,
}

impl Letter {
    pub(super) fn new(
        offset: i64,
        origin: TopicPartition,
        destination: Destination,
        mut content: Content,
    ) -> Self {
        content.timestamp_ms = destination.timestamp_for(content.timestamp_ms);
        Self { offset, origin, destination, content }
    }

    /// Adds it unless the batch would pass `max_bytes`. An empty batch takes any letter, and the broker judges it.
    pub(super) fn add_to(&self, batch: &mut BatchBuilder, max_bytes: usize) -> bool {
        let max_bytes = if batch.is_empty() { usize::MAX } else { max_bytes };
        let Content { timestamp_ms, key, value, headers } = &self.content;
        batch.try_push(max_bytes, *timestamp_ms, key.as_deref(), value.as_deref(), headers)
    }
}
