//! Encodes records into a batch, in the buffer that is then sent.

use bytes::Bytes;

use crate::{
    Batch, BatchError, BatchHeader, Compression, HEADER_LEN, LeaderEpoch, Offset, ProducerStamp, RecordRef,
    varint,
};

/// A key and value attached to a record. Keys may repeat, and a null value differs from an empty one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Header {
    pub key: Bytes,
    pub value: Option<Bytes>,
}

/// Builds one batch. The caller keeps it under 2 GiB, the most that the format can hold.
#[derive(Clone, Debug)]
pub struct BatchBuilder {
    /// Room for the header, then the records.
    buffer: Vec<u8>,
    pub(crate) header: BatchHeader,
}

impl BatchBuilder {
    /// An empty batch that can grow to `bytes`, header included, without reallocating.
    pub fn with_capacity(bytes: usize) -> Self {
        Self::in_buffer(Vec::with_capacity(bytes.max(HEADER_LEN)))
    }

    /// An empty batch in the memory of `buffer`, whose contents are dropped.
    pub fn in_buffer(mut buffer: Vec<u8>) -> Self {
        buffer.resize(HEADER_LEN, 0);
        let none = ProducerStamp::NONE;
        let header = BatchHeader {
            base_offset: Offset::ZERO,
            length: 0,
            leader_epoch: LeaderEpoch::NONE,
            crc: 0,
            attributes: 0,
            last_offset_delta: -1,
            base_timestamp: -1,
            max_timestamp: -1,
            producer_id: none.id,
            producer_epoch: none.epoch,
            base_sequence: none.base_sequence,
            record_count: 0,
        };
        Self { buffer, header }
    }

    /// An empty batch to hold some of `source`'s records, added with [`push_record`](Self::push_record).
    ///
    /// It keeps the source's offsets, leader epoch, producer, flags and delete horizon, so change those in
    /// `source` first if they should differ.
    pub fn rewriting(source: &BatchHeader, bytes: usize) -> Self {
        Self { header: BatchHeader { record_count: 0, ..*source }, ..Self::with_capacity(bytes) }
    }

    /// An empty batch for records of any number of batches, from `base_offset` on, that have the same leader epoch
    /// and kind of timestamp as `source`. It has no producer, and is in no transaction.
    pub fn excerpt(source: &BatchHeader, base_offset: Offset, bytes: usize) -> Self {
        let mut builder = Self::with_capacity(bytes);
        builder.header.base_offset = base_offset;
        builder.header.leader_epoch = source.leader_epoch;
        builder.header.attributes = source.attributes & BatchHeader::LOG_APPEND_TIME;
        builder
    }

    /// Whether an [`excerpt`](Self::excerpt) with records can take this later one, which is from `source`.
    #[inline]
    pub fn can_take(&self, source: &BatchHeader, record: &RecordRef<'_>) -> bool {
        let header = &self.header;
        header.leader_epoch == source.leader_epoch
            && header.is_log_append_time() == source.is_log_append_time()
            && (!header.is_log_append_time() || header.max_timestamp == record.timestamp)
            // Some clients read the delta as 32 bits.
            && record.timestamp.abs_diff(header.base_timestamp) <= i32::MAX as u64
            && record.offset - header.base_offset <= i32::MAX.into()
    }

    /// Makes the batch part of a transaction. It then needs a producer.
    pub fn set_transactional(&mut self) {
        self.header.attributes |= BatchHeader::TRANSACTIONAL;
    }

    /// The batch's size so far in bytes, with its header and before compression.
    #[inline]
    pub fn len(&self) -> usize {
        self.buffer.len()
    }

    /// Whether it has no records.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.header.record_count == 0
    }

    #[inline]
    pub fn record_count(&self) -> usize {
        self.header.record_count as usize
    }

    /// Exactly how much [`push`](Self::push) would add to [`len`](Self::len).
    #[inline]
    pub fn record_len(
        &self,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[Header],
    ) -> usize {
        let deltas = (self.timestamp_delta(timestamp), self.header.last_offset_delta + 1);
        let len = fields_len(deltas, key, value) + headers_len(headers);
        varint::len(len as i64) + len
    }

    /// Adds a record with the next offset.
    #[inline]
    pub fn push(&mut self, timestamp: i64, key: Option<&[u8]>, value: Option<&[u8]>, headers: &[Header]) {
        self.try_push(usize::MAX, timestamp, key, value, headers);
    }

    /// Adds a record unless that would take [`len`](Self::len) past `max_bytes`, and says whether it did.
    #[inline]
    pub fn try_push(
        &mut self,
        max_bytes: usize,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[Header],
    ) -> bool {
        let deltas = (self.timestamp_delta(timestamp), self.header.last_offset_delta + 1);
        let len = fields_len(deltas, key, value) + headers_len(headers);
        if self.len() + varint::len(len as i64) + len > max_bytes {
            return false;
        }
        self.put_fields(len, timestamp, deltas, key, value);
        varint::put(&mut self.buffer, headers.len() as i64);
        for header in headers {
            put_nullable(&mut self.buffer, Some(&header.key));
            put_nullable(&mut self.buffer, header.value.as_deref());
        }
        true
    }

    /// Copies a record and keeps its offset. Records must come in order.
    ///
    /// # Panics
    /// If the offset is below the batch's base offset, or more than `i32::MAX` above it.
    #[inline]
    pub fn push_record(&mut self, record: &RecordRef<'_>) {
        let offset_delta = i32::try_from(record.offset - self.header.base_offset).ok().filter(|&n| n >= 0);
        let offset_delta = offset_delta.expect("the record's offset lies within the batch's reach");
        let deltas = (self.timestamp_delta(record.timestamp), offset_delta);
        let len = fields_len(deltas, record.key, record.value) + record.encoded_headers.len();
        self.put_fields(len, record.timestamp, deltas, record.key, record.value);
        self.buffer.extend_from_slice(record.encoded_headers);
    }

    /// The finished batch. Uncompressed, it is the builder's own buffer.
    ///
    /// With no `producer`, a batch from [`rewriting`](Self::rewriting) keeps its source's.
    pub fn finish(self, compression: Compression, producer: Option<ProducerStamp>) -> Bytes {
        let Self { mut buffer, mut header } = self;
        if producer.is_some() {
            header.set_producer(producer);
        }
        let compression = if header.record_count == 0 { Compression::None } else { compression };
        if compression != Compression::None {
            buffer = unsealed(&buffer[HEADER_LEN..], compression, None);
        }
        header.attributes = header.attributes & !BatchHeader::CODEC | compression as u16;
        header.last_offset_delta = header.last_offset_delta.max(0);
        header.seal(&mut buffer);
        buffer.into()
    }

    /// The encoded records so far.
    pub(crate) fn records(&self) -> &[u8] {
        &self.buffer[HEADER_LEN..]
    }

    /// Whether the next record's timestamp becomes the base.
    #[inline(always)]
    fn lacks_base_timestamp(&self) -> bool {
        self.is_empty() && self.header.delete_horizon().is_none()
    }

    #[inline(always)]
    fn timestamp_delta(&self, timestamp: i64) -> i64 {
        if self.lacks_base_timestamp() { 0 } else { timestamp.wrapping_sub(self.header.base_timestamp) }
    }

    /// Writes all of a record of `len` bytes but its headers.
    #[inline(always)]
    fn put_fields(
        &mut self,
        len: usize,
        timestamp: i64,
        (timestamp_delta, offset_delta): (i64, i32),
        key: Option<&[u8]>,
        value: Option<&[u8]>,
    ) {
        if self.lacks_base_timestamp() {
            self.header.base_timestamp = timestamp;
        }
        let header = &mut self.header;
        header.max_timestamp =
            if header.record_count == 0 { timestamp } else { header.max_timestamp.max(timestamp) };
        header.last_offset_delta = header.last_offset_delta.max(offset_delta);
        header.record_count += 1;

        let out = &mut self.buffer;
        out.reserve(varint::len(len as i64) + len);
        varint::put(out, len as i64);
        out.push(0);
        varint::put(out, timestamp_delta);
        varint::put(out, offset_delta.into());
        put_nullable(out, key);
        put_nullable(out, value);
    }
}

/// Room for a header, and then `records`, compressed.
pub(crate) fn unsealed(records: &[u8], compression: Compression, level: Option<i32>) -> Vec<u8> {
    let mut batch = Vec::with_capacity(HEADER_LEN + records.len() / 2);
    batch.resize(HEADER_LEN, 0);
    compression.compress(records, level, &mut batch).expect("memory takes every write");
    batch
}

/// A copy of a finished batch under another producer stamp, or under none.
pub fn restamp(batch: &[u8], producer: Option<ProducerStamp>) -> Result<Bytes, BatchError> {
    let batch = Batch::parse(batch)?;
    let mut header = *batch.header();
    let mut copy = batch.as_bytes().to_vec();
    header.set_producer(producer);
    header.seal(&mut copy);
    Ok(copy.into())
}

#[inline(always)]
fn fields_len((timestamp, offset): (i64, i32), key: Option<&[u8]>, value: Option<&[u8]>) -> usize {
    1 + varint::len(timestamp) + varint::len(offset.into()) + nullable_len(key) + nullable_len(value)
}

#[inline(always)]
fn headers_len(headers: &[Header]) -> usize {
    let each = |header: &Header| nullable_len(Some(&header.key)) + nullable_len(header.value.as_deref());
    varint::len(headers.len() as i64) + headers.iter().map(each).sum::<usize>()
}

#[inline(always)]
fn nullable_len(bytes: Option<&[u8]>) -> usize {
    bytes.map_or(1, |bytes| varint::len(bytes.len() as i64) + bytes.len())
}

#[inline(always)]
fn put_nullable(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
    match bytes {
        Some(bytes) => {
            varint::put(out, bytes.len() as i64);
            out.extend_from_slice(bytes);
        }
        None => varint::put(out, -1),
    }
}
