//! Reads the records inside a batch, without allocating for any of them.

use bytes::Bytes;

use crate::budget::Reservation;
use crate::{Batch, BatchError, BatchHeader, Compression, HEADER_LEN, Header, Offset, varint};

pub(crate) const BAD_FRAMING: BatchError = BatchError::Corrupt("a record's fields do not match its length");

/// The records of one batch, decompressed.
#[derive(Clone, Debug)]
pub struct Records {
    header: BatchHeader,
    bytes: Bytes,
}

impl Records {
    /// Opens the batch at the start of `batch`. Uncompressed records share its memory.
    ///
    /// This does not check the checksum; [`Batch::verify_crc`] does.
    pub fn decode(batch: Bytes, max_expanded_bytes: usize) -> Result<Self, BatchError> {
        let view = Batch::parse(&batch)?;
        let header = *view.header();
        let bytes = match header.compression()? {
            Compression::None => {
                let mut body = batch;
                body.truncate(header.size());
                bytes::Buf::advance(&mut body, HEADER_LEN);
                body
            }
            codec => {
                codec.decompress(view.body(), max_expanded_bytes, &mut Reservation::new())?.records.into()
            }
        };
        Ok(Self { header, bytes })
    }

    #[inline]
    pub fn header(&self) -> &BatchHeader {
        &self.header
    }

    /// The memory that keys, values and headers borrow from, for [`Bytes::slice_ref`].
    #[inline]
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// The records in order. A malformed one gives an error, and the end.
    #[inline]
    pub fn iter(&self) -> RecordIter<'_> {
        self.iter_from(0)
    }

    /// Goes on from a position that [`RecordIter::position`] or [`read_at`](Self::read_at) gave.
    #[inline]
    pub fn iter_from(&self, position: usize) -> RecordIter<'_> {
        RecordIter { records: self, rest: self.bytes.get(position..).unwrap_or_default() }
    }

    /// The record at `position` and the position of the next one. The first is at 0, and there are no
    /// more once the position reaches [`end_position`](Self::end_position).
    #[inline]
    pub fn read_at(&self, position: usize) -> Result<(RecordRef<'_>, usize), BatchError> {
        let mut rest = self.bytes.get(position..).unwrap_or_default();
        let record = RawRecord::take(&mut rest).ok_or(BAD_FRAMING)?.resolve(&self.header);
        Ok((record, self.bytes.len() - rest.len()))
    }

    /// The position after the last record.
    #[inline]
    pub fn end_position(&self) -> usize {
        self.bytes.len()
    }
}

/// See [`Records::iter`].
#[derive(Clone, Debug)]
pub struct RecordIter<'a> {
    records: &'a Records,
    rest: &'a [u8],
}

impl RecordIter<'_> {
    /// The position of the record that comes next.
    #[inline]
    pub fn position(&self) -> usize {
        self.records.bytes.len() - self.rest.len()
    }
}

impl<'a> Iterator for RecordIter<'a> {
    type Item = Result<RecordRef<'a>, BatchError>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.rest.is_empty() {
            return None;
        }
        let Some(record) = RawRecord::take(&mut self.rest) else {
            self.rest = &[];
            return Some(Err(BAD_FRAMING));
        };
        Some(Ok(record.resolve(&self.records.header)))
    }
}

/// One record, borrowed from its [`Records`].
#[derive(Clone, Copy, Debug)]
pub struct RecordRef<'a> {
    pub offset: Offset,
    /// Milliseconds since the Unix epoch.
    pub timestamp: i64,
    pub key: Option<&'a [u8]>,
    /// `None` is a tombstone, which is not the same as an empty value.
    pub value: Option<&'a [u8]>,
    /// The header count and the headers, whose framing has been checked.
    pub(crate) encoded_headers: &'a [u8],
}

impl<'a> RecordRef<'a> {
    /// The most that it can take of any batch that it is copied to, before compression.
    #[inline]
    pub fn max_encoded_len(&self) -> usize {
        // Its length, attributes and timestamp, its offset, and the lengths of its key and value.
        const FRAMING: usize = 5 + 1 + 10 + 3 * 5;
        FRAMING
            + self.key.map_or(0, <[u8]>::len)
            + self.value.map_or(0, <[u8]>::len)
            + self.encoded_headers.len()
    }

    /// The same record with another key and value.
    pub fn with_content(&self, key: &'a [u8], value: Option<&'a [u8]>) -> Self {
        Self { key: Some(key), value, ..*self }
    }

    /// The headers in order. Keys may repeat.
    #[inline]
    pub fn headers(&self) -> Headers<'a> {
        Headers::new(self.encoded_headers)
    }
}

/// One header of a [`RecordRef`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeaderRef<'a> {
    pub key: &'a [u8],
    pub value: Option<&'a [u8]>,
}

impl HeaderRef<'_> {
    /// An owned header that shares the memory of `records`, which this one must have come from.
    pub fn share(&self, records: &Records) -> Header {
        let share = |part| records.bytes.slice_ref(part);
        Header { key: share(self.key), value: self.value.map(share) }
    }
}

/// See [`RecordRef::headers`].
#[derive(Clone, Debug)]
pub struct Headers<'a> {
    rest: &'a [u8],
    remaining: usize,
}

impl<'a> Headers<'a> {
    #[inline]
    fn new(mut encoded: &'a [u8]) -> Self {
        let remaining = varint::take(&mut encoded).unwrap_or(0) as usize;
        Self { rest: encoded, remaining }
    }
}

impl<'a> Iterator for Headers<'a> {
    type Item = HeaderRef<'a>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.remaining = self.remaining.checked_sub(1)?;
        take_header(&mut self.rest)
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.remaining, Some(self.remaining))
    }
}

impl ExactSizeIterator for Headers<'_> {}

/// A record as it is encoded, relative to its batch.
pub(crate) struct RawRecord<'a> {
    pub(crate) timestamp_delta: i64,
    pub(crate) offset_delta: i32,
    pub(crate) key: Option<&'a [u8]>,
    pub(crate) value: Option<&'a [u8]>,
    encoded_headers: &'a [u8],
}

impl<'a> RawRecord<'a> {
    /// Takes one record off the front of `input`, checking all of its framing.
    #[inline(always)]
    pub(crate) fn take(input: &mut &'a [u8]) -> Option<Self> {
        let (_attributes, mut fields) = take_nullable(input)??.split_first()?;
        let timestamp_delta = varint::take(&mut fields)?;
        let offset_delta = varint::take_i32(&mut fields)?;
        let key = take_nullable(&mut fields)?;
        let value = take_nullable(&mut fields)?;
        if !matches!(fields, [0]) {
            check_headers(fields)?;
        }
        Some(Self { timestamp_delta, offset_delta, key, value, encoded_headers: fields })
    }

    #[inline(always)]
    pub(crate) fn may_have_headers(&self) -> bool {
        self.encoded_headers.len() > 1
    }

    #[inline]
    pub(crate) fn headers(&self) -> Headers<'a> {
        Headers::new(self.encoded_headers)
    }

    #[inline(always)]
    pub(crate) fn resolve(self, batch: &BatchHeader) -> RecordRef<'a> {
        let timestamp = if batch.is_log_append_time() {
            batch.max_timestamp
        } else {
            batch.base_timestamp.wrapping_add(self.timestamp_delta)
        };
        RecordRef {
            offset: batch.base_offset + i64::from(self.offset_delta),
            timestamp,
            key: self.key,
            value: self.value,
            encoded_headers: self.encoded_headers,
        }
    }
}

/// Takes a length and that many bytes. The inner `None` is the length -1.
#[inline(always)]
fn take_nullable<'a>(input: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    let len = varint::take_i32(input)?;
    if len == -1 {
        return Some(None);
    }
    let (bytes, rest) = input.split_at_checked(usize::try_from(len).ok()?)?;
    *input = rest;
    Some(Some(bytes))
}

#[inline]
fn take_header<'a>(input: &mut &'a [u8]) -> Option<HeaderRef<'a>> {
    Some(HeaderRef { key: take_nullable(input)??, value: take_nullable(input)? })
}

fn check_headers(mut input: &[u8]) -> Option<()> {
    for _ in 0..u32::try_from(varint::take_i32(&mut input)?).ok()? {
        take_header(&mut input)?;
    }
    input.is_empty().then_some(())
}
