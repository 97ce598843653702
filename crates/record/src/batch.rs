//! A batch's fixed header, and borrowed views of whole batches.

use crate::hash::{crc32c, crc32c_of_parts};
use crate::ids::sequence_after;
use crate::{BatchError, Compression, LeaderEpoch, Offset, ProducerEpoch, ProducerId, ProducerStamp};

/// The length of a batch's header, in bytes.
pub const HEADER_LEN: usize = 61;

/// The base offset and the length field, which the length does not count.
const UNCOUNTED_LEN: usize = 12;
const MAGIC_AT: usize = 16;
const MAGIC: u8 = 2;
const CRC_AT: usize = 17;
/// The checksum leaves out the base offset, the length and the leader epoch.
const CHECKED_FROM: usize = 21;

/// The first [`HEADER_LEN`] bytes of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchHeader {
    pub base_offset: Offset,
    /// The bytes that follow this field; see [`size`](Self::size).
    pub length: i32,
    pub leader_epoch: LeaderEpoch,
    pub crc: u32,
    /// The codec in the low three bits, then the flags that are constants of this type.
    pub attributes: u16,
    pub last_offset_delta: i32,
    /// What the records' timestamps are relative to.
    pub base_timestamp: i64,
    pub max_timestamp: i64,
    pub producer_id: ProducerId,
    pub producer_epoch: ProducerEpoch,
    pub base_sequence: i32,
    pub record_count: i32,
}

impl BatchHeader {
    pub(crate) const CODEC: u16 = 0b111;
    /// Every record's timestamp is the batch's `max_timestamp`, which the broker set.
    pub const LOG_APPEND_TIME: u16 = 1 << 3;
    /// The batch is part of a transaction.
    pub const TRANSACTIONAL: u16 = 1 << 4;
    /// The batch holds a transaction marker, and no application data.
    pub const CONTROL: u16 = 1 << 5;
    /// `base_timestamp` is the time from which compaction may drop the batch's tombstones.
    pub const DELETE_HORIZON: u16 = 1 << 6;

    /// Reads the header at the start of `bytes`, which need not hold the rest of the batch.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Result<Self, BatchError> {
        // Older formats have their version at the same place, and may be shorter than our header.
        if let Some(&magic) = bytes.get(MAGIC_AT).filter(|&&magic| magic != MAGIC) {
            return Err(BatchError::UnsupportedMagic(magic as i8));
        }
        let raw = bytes.first_chunk().ok_or(BatchError::Corrupt("it is shorter than a batch header"))?;
        let header = Self {
            base_offset: Offset(i64::from_be_bytes(field(raw, 0))),
            length: i32::from_be_bytes(field(raw, 8)),
            leader_epoch: LeaderEpoch(i32::from_be_bytes(field(raw, 12))),
            crc: u32::from_be_bytes(field(raw, CRC_AT)),
            attributes: u16::from_be_bytes(field(raw, 21)),
            last_offset_delta: i32::from_be_bytes(field(raw, 23)),
            base_timestamp: i64::from_be_bytes(field(raw, 27)),
            max_timestamp: i64::from_be_bytes(field(raw, 35)),
            producer_id: ProducerId(i64::from_be_bytes(field(raw, 43))),
            producer_epoch: ProducerEpoch(i16::from_be_bytes(field(raw, 51))),
            base_sequence: i32::from_be_bytes(field(raw, 53)),
            record_count: i32::from_be_bytes(field(raw, 57)),
        };
        if header.length < (HEADER_LEN - UNCOUNTED_LEN) as i32 {
            return Err(BatchError::Corrupt("its length is less than a batch header's"));
        }
        if header.last_offset_delta < 0 || header.record_count < 0 {
            return Err(BatchError::Corrupt("its record count or last offset delta is negative"));
        }
        Ok(header)
    }

    /// The header as it is sent and stored.
    #[inline]
    pub fn encode(&self) -> [u8; HEADER_LEN] {
        let mut raw = [0; HEADER_LEN];
        raw[0..8].copy_from_slice(&self.base_offset.0.to_be_bytes());
        raw[8..12].copy_from_slice(&self.length.to_be_bytes());
        raw[12..16].copy_from_slice(&self.leader_epoch.0.to_be_bytes());
        raw[MAGIC_AT] = MAGIC;
        raw[CRC_AT..21].copy_from_slice(&self.crc.to_be_bytes());
        raw[21..23].copy_from_slice(&self.attributes.to_be_bytes());
        raw[23..27].copy_from_slice(&self.last_offset_delta.to_be_bytes());
        raw[27..35].copy_from_slice(&self.base_timestamp.to_be_bytes());
        raw[35..43].copy_from_slice(&self.max_timestamp.to_be_bytes());
        raw[43..51].copy_from_slice(&self.producer_id.0.to_be_bytes());
        raw[51..53].copy_from_slice(&self.producer_epoch.0.to_be_bytes());
        raw[53..57].copy_from_slice(&self.base_sequence.to_be_bytes());
        raw[57..61].copy_from_slice(&self.record_count.to_be_bytes());
        raw
    }

    /// Recomputes the checksum after a change, given the bytes that follow the header.
    pub fn update_crc(&mut self, body: &[u8]) {
        self.crc = crc32c_of_parts(&self.encode()[CHECKED_FROM..], body);
    }

    /// Writes this header over the start of `batch`, with the length and checksum of what is there.
    pub(crate) fn seal(&mut self, batch: &mut [u8]) {
        self.length = i32::try_from(batch.len() - UNCOUNTED_LEN).expect("a batch is under 2 GiB");
        batch[..HEADER_LEN].copy_from_slice(&self.encode());
        self.crc = crc32c(&batch[CHECKED_FROM..]);
        batch[CRC_AT..CHECKED_FROM].copy_from_slice(&self.crc.to_be_bytes());
    }

    pub(crate) fn set_producer(&mut self, stamp: Option<ProducerStamp>) {
        let stamp = stamp.unwrap_or(ProducerStamp::NONE);
        self.producer_id = stamp.id;
        self.producer_epoch = stamp.epoch;
        self.base_sequence = stamp.base_sequence;
    }

    /// The whole batch's size in bytes, header included.
    #[inline]
    pub fn size(&self) -> usize {
        self.length.max(0) as usize + UNCOUNTED_LEN
    }

    /// The last offset that the batch covers. After compaction no record need have it.
    #[inline]
    pub fn last_offset(&self) -> Offset {
        self.base_offset + i64::from(self.last_offset_delta)
    }

    /// Where a reader goes on after this batch.
    #[inline]
    pub fn next_offset(&self) -> Offset {
        self.last_offset() + 1
    }

    /// The sequence number of the last offset.
    #[inline]
    pub fn last_sequence(&self) -> i32 {
        sequence_after(self.base_sequence, self.last_offset_delta)
    }

    /// The codec of the records.
    #[inline]
    pub fn compression(&self) -> Result<Compression, BatchError> {
        Compression::from_id(self.attributes & Self::CODEC)
            .ok_or(BatchError::Corrupt("it names an unknown compression codec"))
    }

    /// See [`Self::CONTROL`].
    #[inline]
    pub fn is_control(&self) -> bool {
        self.attributes & Self::CONTROL != 0
    }

    /// See [`Self::TRANSACTIONAL`].
    #[inline]
    pub fn is_transactional(&self) -> bool {
        self.attributes & Self::TRANSACTIONAL != 0
    }

    /// See [`Self::LOG_APPEND_TIME`].
    #[inline]
    pub fn is_log_append_time(&self) -> bool {
        self.attributes & Self::LOG_APPEND_TIME != 0
    }

    /// See [`Self::DELETE_HORIZON`].
    #[inline]
    pub fn delete_horizon(&self) -> Option<i64> {
        (self.attributes & Self::DELETE_HORIZON != 0).then_some(self.base_timestamp)
    }

    /// The stamp, if the batch is from an idempotent producer. A marker is not.
    #[inline]
    pub fn producer(&self) -> Option<ProducerStamp> {
        (self.producer_id.0 >= 0 && !self.is_control()).then_some(ProducerStamp {
            id: self.producer_id,
            epoch: self.producer_epoch,
            base_sequence: self.base_sequence,
        })
    }

    /// The writer's epoch, if the batch is a claim; see [`ProducerId::WRITER_CLAIM`].
    #[inline]
    pub fn writer_claim(&self) -> Option<i32> {
        (self.producer_id == ProducerId::WRITER_CLAIM).then_some(self.base_sequence)
    }
}

#[inline(always)]
fn field<const N: usize>(raw: &[u8; HEADER_LEN], at: usize) -> [u8; N] {
    let mut field = [0; N];
    field.copy_from_slice(&raw[at..at + N]);
    field
}

/// One whole batch. Only its header has been looked at.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    header: BatchHeader,
    bytes: &'a [u8],
}

impl<'a> Batch<'a> {
    /// The batch at the start of `bytes`; what follows it is ignored.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, BatchError> {
        let header = BatchHeader::parse(bytes)?;
        let bytes = bytes.get(..header.size()).ok_or(BatchError::Corrupt("it is cut short"))?;
        Ok(Self { header, bytes })
    }

    #[inline]
    pub fn header(&self) -> &BatchHeader {
        &self.header
    }

    /// The whole batch, header included.
    #[inline]
    pub fn as_bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The records, still compressed if they were sent so.
    #[inline]
    pub fn body(&self) -> &'a [u8] {
        &self.bytes[HEADER_LEN..]
    }

    /// Checks the checksum, which does not cover the base offset, the length or the leader epoch.
    #[inline]
    pub fn verify_crc(&self) -> Result<(), BatchError> {
        if crc32c(&self.bytes[CHECKED_FROM..]) == self.header.crc {
            Ok(())
        } else {
            Err(BatchError::Corrupt("its checksum does not match"))
        }
    }
}

/// Iterates over consecutive batches. Anything that is not a whole batch gives one error, and the end.
#[inline]
pub fn batches(bytes: &[u8]) -> Batches<'_> {
    Batches { rest: bytes }
}

/// See [`batches`].
#[derive(Clone, Debug)]
pub struct Batches<'a> {
    rest: &'a [u8],
}

impl<'a> Iterator for Batches<'a> {
    type Item = Result<Batch<'a>, BatchError>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.rest.is_empty() {
            return None;
        }
        let batch = Batch::parse(self.rest);
        self.rest = batch.as_ref().map_or(&[], |batch| &self.rest[batch.bytes.len()..]);
        Some(batch)
    }
}
