//! Decides whether a batch from a client may enter a log.

use bytes::Bytes;

use crate::budget::Reservation;
use crate::records::{BAD_FRAMING, RawRecord};
use crate::{Batch, BatchError, BatchHeader, Compression, HEADER_LEN, ProducerId};

/// What a topic asks of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The largest batch as sent, header included.
    pub max_batch_bytes: usize,
    /// The most that a compressed batch's records may expand to.
    pub max_expanded_bytes: usize,
    /// The largest that one record of a compressed batch may be, once expanded.
    pub max_expanded_record_bytes: usize,
    /// Whether every record needs a key, as on a compacted topic.
    pub require_keys: bool,
    /// The earliest timestamp allowed. The timestamp -1, which means none, always is.
    pub min_timestamp: i64,
    /// The latest timestamp allowed.
    pub max_timestamp: i64,
    /// Whether the batch may be a writer's claim. Only for Anabranch's own services.
    pub allow_writer_claims: bool,
}

impl Default for Limits {
    /// Kafka's default `max.message.bytes`, 64 MiB once expanded, and any timestamp.
    fn default() -> Self {
        Self {
            max_batch_bytes: (1 << 20) + 12,
            max_expanded_bytes: 64 << 20,
            max_expanded_record_bytes: usize::MAX,
            require_keys: false,
            min_timestamp: i64::MIN,
            max_timestamp: i64::MAX,
            allow_writer_claims: false,
        }
    }
}

/// A batch that passed [`validate`], or a [marker](crate::Marker).
#[derive(Clone, Debug)]
pub struct ValidBatch {
    pub(crate) header: BatchHeader,
    pub(crate) bytes: Bytes,
}

impl ValidBatch {
    #[inline]
    pub fn header(&self) -> &BatchHeader {
        &self.header
    }

    /// The whole batch, header included.
    #[inline]
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// What follows the header.
    #[inline]
    pub fn body(&self) -> &[u8] {
        &self.bytes[HEADER_LEN..]
    }

    #[inline]
    pub fn into_bytes(self) -> Bytes {
        self.bytes
    }
}

/// Checks that `bytes` are exactly one whole batch that every client will be able to read.
///
/// The batch is copied only if its header has the wrong maximum timestamp, to correct that.
pub fn validate(bytes: Bytes, limits: &Limits) -> Result<ValidBatch, BatchError> {
    if bytes.len() > limits.max_batch_bytes {
        return Err(BatchError::TooLarge { size: bytes.len(), limit: limits.max_batch_bytes });
    }
    let batch = Batch::parse(&bytes)?;
    let mut header = *batch.header();
    batch.verify_crc()?;
    if header.size() != bytes.len() {
        return Err(BatchError::Invalid("bytes follow it, and exactly one batch is expected"));
    }
    check_header(&header, limits).map_err(BatchError::Invalid)?;

    let max_timestamp = match header.compression()? {
        Compression::None => check_records(&header, batch.body(), limits)?,
        codec => {
            let mut memory = Reservation::new();
            let records = codec.decompress(batch.body(), limits.max_expanded_bytes, &mut memory)?;
            check_records(&header, &records, limits)?
        }
    };
    if max_timestamp == header.max_timestamp {
        return Ok(ValidBatch { header, bytes });
    }
    let mut copy = bytes.to_vec();
    header.max_timestamp = max_timestamp;
    header.seal(&mut copy);
    Ok(ValidBatch { header, bytes: copy.into() })
}

fn check_header(header: &BatchHeader, limits: &Limits) -> Result<(), &'static str> {
    if header.is_control() {
        return Err("clients may not write control batches");
    }
    if header.is_log_append_time() || header.delete_horizon().is_some() {
        return Err("only a broker may set a log append time or a delete horizon");
    }
    if header.record_count == 0 {
        return Err("it has no records");
    }
    if header.last_offset_delta != header.record_count - 1 {
        return Err("its last offset delta does not match its record count");
    }
    match header.producer_id {
        ProducerId(0..) if header.base_sequence < 0 || header.producer_epoch.0 < 0 => {
            Err("it has a producer id, but a negative sequence or producer epoch")
        }
        ProducerId(0..) => Ok(()),
        _ if header.is_transactional() => Err("it is transactional, but has no producer id"),
        ProducerId::NONE => Ok(()),
        ProducerId::WRITER_CLAIM if limits.allow_writer_claims => Ok(()),
        _ => Err("its producer id is below -1"),
    }
}

/// Walks every record, and returns the highest timestamp.
fn check_records(header: &BatchHeader, mut records: &[u8], limits: &Limits) -> Result<i64, BatchError> {
    let min = limits.min_timestamp;
    let max = limits.max_timestamp;
    let is_compressed = header.compression()? != Compression::None;
    let max_bytes = if is_compressed { limits.max_expanded_record_bytes } else { usize::MAX };
    let mut highest = i64::MIN;
    for index in 0..header.record_count {
        if records.is_empty() {
            return Err(BatchError::Corrupt("it has fewer records than its header says"));
        }
        let before = records.len();
        let record = RawRecord::take(&mut records).ok_or(BAD_FRAMING)?;
        if before - records.len() > max_bytes {
            return Err(BatchError::Invalid(
                "a record expands past the topic's max.decompressed.message.bytes",
            ));
        }
        if record.offset_delta != index {
            return Err(BatchError::Invalid("its records' offsets are not consecutive"));
        }
        if limits.require_keys && record.key.is_none() {
            return Err(BatchError::MissingKey { index });
        }
        let timestamp = header.base_timestamp.wrapping_add(record.timestamp_delta);
        if (timestamp < min || timestamp > max) && timestamp != -1 {
            return Err(BatchError::BadTimestamp { index, timestamp, min, max });
        }
        highest = highest.max(timestamp);
    }
    if !records.is_empty() {
        return Err(BatchError::Corrupt("it has more records than its header says"));
    }
    Ok(highest)
}
