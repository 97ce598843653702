//! Decides whether a batch from a client may enter a log, and in what form.

use std::borrow::Cow;

use bytes::Bytes;

use crate::budget::Reservation;
use crate::builder::unsealed;
use crate::delay::has_unreadable_delay;
use crate::records::{BAD_FRAMING, RawRecord};
use crate::{
    Batch, BatchBuilder, BatchError, BatchHeader, Compression, HEADER_LEN, Headers, Offset, ProducerId,
    RecordError, RecordFault, RecordRef,
};

/// The most records of one batch that [`record_errors`] names.
const MAX_RECORD_ERRORS: usize = 10_000;

/// The codec in which a topic stores its batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TargetCompression {
    pub codec: Compression,
    /// One of Kafka's levels for that codec (KIP-390).
    pub level: Option<i32>,
}

/// What a topic asks of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The largest batch, header included, both as sent and as stored.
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
    /// Without one, a batch keeps its producer's codec.
    pub compression: Option<TargetCompression>,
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
            compression: None,
        }
    }
}

/// What a topic asks of each value. Tombstones are not shown to it.
pub trait ValueRule {
    /// The error says what is wrong with the record.
    fn check(&self, value: &[u8], headers: Headers<'_>) -> Result<(), String>;

    /// The start of a value that has passed, if any value that starts so and has no headers will pass too.
    fn passing_prefix(&self) -> Option<[u8; 5]>;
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

/// Checks that `bytes` are exactly one whole batch, and returns it in a form that every client will be able to read.
///
/// It is stored as it came unless it has another codec than the topic's, offsets that are not consecutive, or more than
/// one compressed frame. A wrong maximum timestamp, and flags that only a broker may set, are corrected in its header.
pub fn validate(bytes: Bytes, limits: &Limits) -> Result<ValidBatch, BatchError> {
    validate_with(bytes, limits, None)
}

/// As [`validate`]. The rule sees the values in the same pass, so that a batch is decompressed once.
pub fn validate_with(
    bytes: Bytes,
    limits: &Limits,
    rule: Option<&dyn ValueRule>,
) -> Result<ValidBatch, BatchError> {
    if bytes.len() > limits.max_batch_bytes {
        return Err(BatchError::TooLarge { size: bytes.len(), limit: limits.max_batch_bytes });
    }
    let batch = Batch::parse(&bytes)?;
    batch.verify_crc()?;
    if batch.header().size() != bytes.len() {
        return Err(BatchError::Invalid("bytes follow it, and exactly one batch is expected"));
    }
    check_header(batch.header(), limits).map_err(BatchError::Invalid)?;

    // The checksum is right, so the producer made whatever else is wrong.
    let corrected = correct(batch, limits, rule).map_err(|error| match error {
        BatchError::Corrupt(fault) => BatchError::Invalid(fault),
        other => other,
    })?;
    match corrected {
        None => Ok(ValidBatch { header: *batch.header(), bytes }),
        Some(valid) if valid.bytes.len() <= limits.max_batch_bytes => Ok(valid),
        Some(valid) => {
            Err(BatchError::TooLargeRecompressed { size: valid.bytes.len(), limit: limits.max_batch_bytes })
        }
    }
}

/// The first 10,000 records that break a rule of the topic, in a batch that [`validate`] refused for one of them.
pub fn record_errors(
    bytes: &[u8],
    limits: &Limits,
    rule: Option<&dyn ValueRule>,
) -> Result<Vec<RecordError>, BatchError> {
    let batch = Batch::parse(bytes)?;
    let mut memory = Reservation::new();
    let (records, _) = expand(batch, limits, &mut memory)?;
    let mut rest = &records[..];
    let mut errors = Vec::new();
    for index in 0..batch.header().record_count {
        let record = RawRecord::take(&mut rest).ok_or(BAD_FRAMING)?;
        let bad_value = || Some(RecordFault::BadValue(rule?.check(record.value?, record.headers()).err()?));
        let fault = fault_of(batch.header(), &record, limits).or_else(bad_value);
        errors.extend(fault.map(|fault| RecordError { index, fault }));
        if errors.len() == MAX_RECORD_ERRORS {
            break;
        }
    }
    Ok(errors)
}

/// The batch's records, and whether they came as one frame.
fn expand<'a>(
    batch: Batch<'a>,
    limits: &Limits,
    memory: &mut Reservation<'_>,
) -> Result<(Cow<'a, [u8]>, bool), BatchError> {
    let codec = batch.header().compression()?;
    if codec == Compression::None {
        return Ok((batch.body().into(), true));
    }
    codec.check_frame(batch.body())?;
    let expanded = codec.decompress(batch.body(), limits.max_expanded_bytes, memory)?;
    Ok((expanded.records.into(), expanded.is_one_frame))
}

/// Checks the records, and returns a copy of the batch if it cannot be stored as it came.
fn correct(
    batch: Batch<'_>,
    limits: &Limits,
    rule: Option<&dyn ValueRule>,
) -> Result<Option<ValidBatch>, BatchError> {
    let mut header = *batch.header();
    let codec = header.compression()?;
    let target = limits.compression.unwrap_or(TargetCompression { codec, level: None });
    let mut memory = Reservation::new();
    let (records, is_one_frame) = expand(batch, limits, &mut memory)?;
    let summary = check_records(&header, &records, limits, rule)?;
    header.max_timestamp = summary.max_timestamp;
    header.attributes &= !(BatchHeader::LOG_APPEND_TIME | BatchHeader::DELETE_HORIZON);

    let mut copy = if target.codec != codec || !is_one_frame || !summary.is_consecutive {
        memory.raise_to(2 * records.len() + target.codec.compression_bytes(records.len(), target.level));
        header.attributes = header.attributes & !BatchHeader::CODEC | target.codec as u16;
        if summary.is_consecutive {
            unsealed(&records, target.codec, target.level)
        } else {
            let renumbered = renumber(&header, &records)?;
            header.base_timestamp = renumbered.header.base_timestamp;
            unsealed(renumbered.records(), target.codec, target.level)
        }
    } else if header != *batch.header() {
        batch.as_bytes().to_vec()
    } else {
        return Ok(None);
    };
    header.seal(&mut copy);
    Ok(Some(ValidBatch { header, bytes: copy.into() }))
}

/// The same records with consecutive offsets. Some clients give every record the same one.
fn renumber(header: &BatchHeader, mut records: &[u8]) -> Result<BatchBuilder, BatchError> {
    let header = BatchHeader { base_offset: Offset::ZERO, ..*header };
    let mut builder = BatchBuilder::rewriting(&header, HEADER_LEN + records.len());
    for index in 0..header.record_count {
        let record = RawRecord::take(&mut records).ok_or(BAD_FRAMING)?.resolve(&header);
        builder.push_record(&RecordRef { offset: Offset(index.into()), ..record });
    }
    Ok(builder)
}

fn check_header(header: &BatchHeader, limits: &Limits) -> Result<(), &'static str> {
    if header.is_control() {
        return Err("clients may not write control batches");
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

struct Summary {
    max_timestamp: i64,
    /// The records' offsets count up from the batch's.
    is_consecutive: bool,
}

/// Walks every record. As in Kafka, a bad timestamp is reported before a missing key.
fn check_records(
    header: &BatchHeader,
    mut records: &[u8],
    limits: &Limits,
    rule: Option<&dyn ValueRule>,
) -> Result<Summary, BatchError> {
    let is_compressed = header.compression()? != Compression::None;
    let max_bytes = if is_compressed { limits.max_expanded_record_bytes } else { usize::MAX };
    let mut summary = Summary { max_timestamp: i64::MIN, is_consecutive: true };
    let mut bad_timestamp = None;
    let mut missing_key = None;
    let mut bad_delay = None;
    let mut bad_value = None;
    let mut passing_prefix: Option<[u8; 5]> = None;
    for index in 0..header.record_count {
        if records.is_empty() {
            return Err(BatchError::Invalid("it has fewer records than its header says"));
        }
        let before = records.len();
        let record = RawRecord::take(&mut records).ok_or(BAD_FRAMING)?;
        if before - records.len() > max_bytes {
            return Err(BatchError::Invalid(
                "a record expands past the topic's max.decompressed.message.bytes",
            ));
        }
        let timestamp = header.base_timestamp.wrapping_add(record.timestamp_delta);
        match fault_of(header, &record, limits) {
            None | Some(RecordFault::BadValue(_)) => {}
            Some(RecordFault::MissingKey) => {
                missing_key = missing_key.or(Some(BatchError::MissingKey { index }))
            }
            Some(RecordFault::BadDelay) => bad_delay = bad_delay.or(Some(BatchError::BadDelay { index })),
            Some(RecordFault::BadTimestamp) => {
                let Limits { min_timestamp: min, max_timestamp: max, .. } = *limits;
                bad_timestamp =
                    bad_timestamp.or(Some(BatchError::BadTimestamp { index, timestamp, min, max }));
            }
        }
        if let (Some(rule), Some(value)) = (rule, record.value) {
            // A call for each record would cost a twentieth of the throughput.
            let is_known = passing_prefix.is_some_and(|prefix| value.starts_with(&prefix))
                && record.headers().len() == 0;
            if !is_known && bad_value.is_none() {
                bad_value = rule.check(value, record.headers()).err().map(|_| BatchError::BadValue { index });
                passing_prefix = rule.passing_prefix();
            }
        }
        summary.max_timestamp = summary.max_timestamp.max(timestamp);
        summary.is_consecutive &= record.offset_delta == index;
    }
    if !records.is_empty() {
        return Err(BatchError::Invalid("it has more records than its header says"));
    }
    bad_timestamp.or(missing_key).or(bad_delay).or(bad_value).map_or(Ok(summary), Err)
}

#[inline(always)]
fn fault_of(header: &BatchHeader, record: &RawRecord<'_>, limits: &Limits) -> Option<RecordFault> {
    let timestamp = header.base_timestamp.wrapping_add(record.timestamp_delta);
    if limits.require_keys && record.key.is_none() {
        Some(RecordFault::MissingKey)
    } else if (timestamp < limits.min_timestamp || timestamp > limits.max_timestamp) && timestamp != -1 {
        Some(RecordFault::BadTimestamp)
    } else if record.may_have_headers() && has_unreadable_delay(record.headers()) {
        Some(RecordFault::BadDelay)
    } else {
        None
    }
}
