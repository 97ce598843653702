//! A record to send.

use anabranch_record::Header;
use bytes::Bytes;

/// A record to send. It borrows its key and value, which [`Producer::send`](crate::Producer::send) copies
/// straight into a batch. A key or value that is not set is null, which differs from empty.
#[derive(Clone, Debug)]
#[must_use]
pub struct Record<'a> {
    pub(crate) topic: &'a str,
    pub(crate) partition: Option<i32>,
    pub(crate) timestamp_ms: Option<i64>,
    pub(crate) key: Option<&'a [u8]>,
    pub(crate) value: Option<&'a [u8]>,
    pub(crate) headers: Vec<Header>,
}

impl<'a> Record<'a> {
    /// A record for `topic`, with a null key and value.
    #[inline]
    pub fn new(topic: &'a str) -> Self {
        Self { topic, partition: None, timestamp_ms: None, key: None, value: None, headers: Vec::new() }
    }

    /// Records with the same key go to the same partition, and so stay in order.
    #[inline]
    pub fn key(mut self, key: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        self.key = Some(key.as_ref());
        self
    }

    /// The payload. On a compacted topic, a record with no value deletes its key.
    #[inline]
    pub fn value(mut self, value: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        self.value = Some(value.as_ref());
        self
    }

    /// Adds a header. Names may repeat.
    pub fn header(self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.push_header(name, Some(value.as_ref()))
    }

    /// Adds a header whose value is null.
    pub fn null_header(self, name: &str) -> Self {
        self.push_header(name, None)
    }

    fn push_header(mut self, name: &str, value: Option<&[u8]>) -> Self {
        let key = Bytes::copy_from_slice(name.as_bytes());
        self.headers.push(Header { key, value: value.map(Bytes::copy_from_slice) });
        self
    }

    /// Sends it to this partition, whatever the partitioner would choose.
    #[inline]
    pub fn partition(mut self, partition: i32) -> Self {
        self.partition = Some(partition);
        self
    }

    /// Milliseconds since 1970. The default is the time at which it is sent.
    #[inline]
    pub fn timestamp_ms(mut self, timestamp_ms: i64) -> Self {
        self.timestamp_ms = Some(timestamp_ms);
        self
    }
}
