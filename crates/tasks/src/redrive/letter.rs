//! A dead letter as the record that it was before it failed.

use anabranch_consumer::{DeadLetter, Record, TopicPartition};
use anabranch_record::{BatchBuilder, Header};
use bytes::Bytes;

use super::destinations::Destination;

#[derive(Debug)]
pub(super) struct Letter {
    /// In the partition of dead letters.
    pub(super) offset: i64,
    /// The partition is named outright, since the record's producer may have had a partitioner of its own.
    pub(super) origin: TopicPartition,
    pub(super) destination: Destination,
    timestamp_ms: i64,
    key: Option<Bytes>,
    value: Option<Bytes>,
    headers: Vec<Header>,
}

impl Letter {
    pub(super) fn new(record: &Record, parsed: &DeadLetter<'_>, destination: Destination) -> Self {
        let headers = parsed.original_headers().map(|header| Header {
            key: String::from_utf8_lossy(header.name).into_owned().into(),
            value: header.value.map(Bytes::copy_from_slice),
        });
        Self {
            offset: record.offset(),
            origin: parsed.origin().clone(),
            timestamp_ms: destination.timestamp_for(parsed.original_timestamp_ms()),
            destination,
            key: record.key_bytes(),
            value: record.value_bytes(),
            headers: headers.collect(),
        }
    }

    /// Adds it unless the batch would pass `max_bytes`. An empty batch takes any letter, and the broker judges it.
    pub(super) fn add_to(&self, batch: &mut BatchBuilder, max_bytes: usize) -> bool {
        let max_bytes = if batch.is_empty() { usize::MAX } else { max_bytes };
        batch.try_push(
            max_bytes,
            self.timestamp_ms,
            self.key.as_deref(),
            self.value.as_deref(),
            &self.headers,
        )
    }
}
