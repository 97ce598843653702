//! The four codecs, in the framings that Kafka's clients use, with a bound on what they expand to.

mod gzip;
mod lz4;
mod snappy;
mod zstd;

use std::fmt;
use std::io::{self, Read};
use std::str::FromStr;

use crate::BatchError;
use crate::budget::Reservation;

/// How a batch's records are compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Compression {
    #[default]
    None = 0,
    Gzip = 1,
    Snappy = 2,
    Lz4 = 3,
    Zstd = 4,
}

/// A name that is not a [`Compression`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown compression {0:?}: use none, gzip, snappy, lz4 or zstd")]
pub struct UnknownCompression(String);

/// A batch's records, decompressed.
pub(crate) struct Expanded {
    pub(crate) records: Vec<u8>,
    /// They came as one frame with nothing after it. Kafka takes more than that, and some clients then stop reading.
    pub(crate) is_one_frame: bool,
}

const UNDECODABLE: BatchError = BatchError::Corrupt("its records do not decompress");
const MIN_OUTPUT_BYTES: usize = 64;

impl Compression {
    /// Every codec, in the order of their ids.
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    #[inline]
    pub(crate) fn from_id(id: u16) -> Option<Self> {
        Self::ALL.get(usize::from(id)).copied()
    }

    /// The name that Kafka's `compression.type` uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Gzip => "gzip",
            Self::Snappy => "snappy",
            Self::Lz4 => "lz4",
            Self::Zstd => "zstd",
        }
    }

    /// Appends the compressed form of `input` to `out`. `level` is one of Kafka's (KIP-390), or the codec's default.
    pub(crate) fn compress(self, input: &[u8], level: Option<i32>, out: &mut Vec<u8>) -> io::Result<()> {
        match self {
            Self::None => {
                out.extend_from_slice(input);
                Ok(())
            }
            Self::Gzip => gzip::compress(input, level, out),
            Self::Snappy => snappy::compress(input, out),
            Self::Lz4 => lz4::compress(input, level, out),
            Self::Zstd => zstd::compress(input, level, out),
        }
    }

    /// About the most memory that [`compress`](Self::compress) takes for so much input, its output included.
    pub(crate) fn compression_bytes(self, input_bytes: usize, level: Option<i32>) -> usize {
        let tables = if self == Self::Zstd { zstd::table_bytes(input_bytes, level) } else { 0 };
        input_bytes + tables
    }

    /// Expands `input`, giving up once that passes `limit` bytes. It may wait for `memory`.
    pub(crate) fn decompress(
        self,
        input: &[u8],
        limit: usize,
        memory: &mut Reservation<'_>,
    ) -> Result<Expanded, BatchError> {
        match self {
            Self::None => {
                let records = read_bounded(input, input.len(), limit, |bytes| memory.raise_to(bytes))?;
                Ok(Expanded { records, is_one_frame: true })
            }
            Self::Gzip => gzip::decompress(input, limit, memory),
            Self::Snappy => snappy::decompress(input, limit, memory),
            Self::Lz4 => lz4::decompress(input, limit, memory),
            Self::Zstd => zstd::decompress(input, limit, memory),
        }
    }

    /// Refuses the frames that we could read and that Kafka's Java client cannot. It is for writes alone, since the first
    /// release stored some.
    pub(crate) fn check_frame(self, input: &[u8]) -> Result<(), BatchError> {
        let checked = match self {
            Self::Lz4 => lz4::check_frame(input),
            Self::Snappy => snappy::check_header(input),
            Self::None | Self::Gzip | Self::Zstd => Ok(()),
        };
        checked.map_err(BatchError::Invalid)
    }
}

/// Calls `reserve` with each size that the output is about to have room for.
fn read_bounded(
    mut reader: impl Read,
    compressed_bytes: usize,
    limit: usize,
    mut reserve: impl FnMut(usize),
) -> Result<Vec<u8>, BatchError> {
    let mut out = Vec::new();
    let mut capacity = compressed_bytes.saturating_mul(4).max(MIN_OUTPUT_BYTES);
    loop {
        capacity = capacity.min(limit.saturating_add(1));
        reserve(capacity);
        let room = capacity - out.len();
        out.reserve_exact(room);
        let read = reader.by_ref().take(room as u64).read_to_end(&mut out).map_err(|_| UNDECODABLE)?;
        if out.len() > limit {
            return Err(BatchError::ExpandsTooFar { limit });
        }
        if read < room {
            return Ok(out);
        }
        capacity = capacity.saturating_mul(2);
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Compression {
    type Err = UnknownCompression;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let known = Self::ALL.into_iter().find(|codec| codec.name().eq_ignore_ascii_case(name));
        known.ok_or_else(|| UnknownCompression(name.to_owned()))
    }
}
