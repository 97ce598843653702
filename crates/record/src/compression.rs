//! The four codecs, in the framings that Kafka's clients use, with a bound on what they expand to.

use std::cell::RefCell;
use std::fmt;
use std::io::{self, Read, Write};
use std::str::FromStr;

use lz4_flex::frame::{BlockMode, BlockSize, FrameDecoder, FrameEncoder, FrameInfo};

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

const UNDECODABLE: BatchError = BatchError::Corrupt("its records do not decompress");

/// The stream header of snappy-java: a magic, its version and the oldest version that can read it.
const XERIAL_HEADER: &[u8; 16] = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01";
const XERIAL_MAGIC_LEN: usize = 8;
const XERIAL_BLOCK_BYTES: usize = 32 * 1024;
/// Snappy's densest element turns 3 bytes into 64.
const SNAPPY_MAX_RATIO: usize = 22;
const MIN_OUTPUT_BYTES: usize = 64;

thread_local! {
    // Setting up a zstd context costs more than a small batch does.
    static ZSTD_ENCODER: RefCell<zstd::zstd_safe::CCtx<'static>> = RefCell::new(zstd::zstd_safe::CCtx::create());
    static ZSTD_DECODER: RefCell<zstd::zstd_safe::DCtx<'static>> = RefCell::new(zstd::zstd_safe::DCtx::create());
}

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

    /// Appends the compressed form of `input` to `out`.
    pub(crate) fn compress(self, input: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        match self {
            Self::None => out.extend_from_slice(input),
            Self::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(out, flate2::Compression::default());
                encoder.write_all(input)?;
                encoder.finish()?;
            }
            Self::Snappy => compress_xerial(input, out)?,
            Self::Lz4 => {
                // Kafka's Java client reads only independent blocks.
                let frame =
                    FrameInfo::new().block_size(BlockSize::Max64KB).block_mode(BlockMode::Independent);
                let mut encoder = FrameEncoder::with_frame_info(frame, out);
                encoder.write_all(input)?;
                encoder.finish()?;
            }
            Self::Zstd => {
                out.reserve(zstd::zstd_safe::compress_bound(input.len()));
                let start = out.len() as u64;
                let mut tail = io::Cursor::new(out);
                tail.set_position(start);
                ZSTD_ENCODER
                    .with_borrow_mut(|zstd| zstd.compress(&mut tail, input, zstd::DEFAULT_COMPRESSION_LEVEL))
                    .map_err(|code| io::Error::other(zstd::zstd_safe::get_error_name(code)))?;
            }
        }
        Ok(())
    }

    /// Expands `input`, giving up once that passes `limit` bytes. It may wait for `memory`.
    pub(crate) fn decompress(
        self,
        input: &[u8],
        limit: usize,
        memory: &mut Reservation<'_>,
    ) -> Result<Vec<u8>, BatchError> {
        let guess = input.len().saturating_mul(4);
        match self {
            Self::None => read_bounded(input, input.len(), limit, |bytes| memory.raise_to(bytes)),
            Self::Gzip => {
                let decoder = flate2::bufread::MultiGzDecoder::new(input);
                read_bounded(decoder, guess, limit, |bytes| memory.raise_to(bytes))
            }
            Self::Snappy => decompress_snappy(input, limit, memory),
            Self::Lz4 => {
                let buffers = lz4_buffer_bytes(input);
                read_bounded(FrameDecoder::new(input), guess, limit, |bytes| memory.raise_to(buffers + bytes))
            }
            Self::Zstd => ZSTD_DECODER.with_borrow_mut(|zstd| {
                zstd.reset(zstd::zstd_safe::ResetDirective::SessionOnly).map_err(|_| UNDECODABLE)?;
                // The decoder's window may hold a second copy of the output.
                let reserve = |bytes: usize| memory.raise_to(bytes.saturating_mul(2));
                let expanded = read_bounded(zstd::Decoder::with_context(input, zstd), guess, limit, reserve);
                // A frame chooses its window, up to 128 MiB; a thread should not keep a large one.
                if zstd.sizeof() > 8 << 20 {
                    *zstd = zstd::zstd_safe::DCtx::create();
                }
                expanded
            }),
        }
    }
}

/// Calls `reserve` with each size that the output is about to have room for.
fn read_bounded(
    mut reader: impl Read,
    guess: usize,
    limit: usize,
    mut reserve: impl FnMut(usize),
) -> Result<Vec<u8>, BatchError> {
    let mut out = Vec::new();
    let mut capacity = guess.max(MIN_OUTPUT_BYTES);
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

/// What the decoder takes for itself: three blocks of the size that the frame's descriptor gives, from 64 KiB to 4 MiB.
fn lz4_buffer_bytes(frame: &[u8]) -> usize {
    let size_id = frame.get(5).map_or(0, |descriptor| descriptor >> 4 & 7);
    3 << (8 + 2 * size_id)
}

fn compress_xerial(input: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    out.extend_from_slice(XERIAL_HEADER);
    let mut encoder = snap::raw::Encoder::new();
    for block in input.chunks(XERIAL_BLOCK_BYTES) {
        let start = out.len() + 4;
        out.resize(start + snap::raw::max_compress_len(block.len()), 0);
        let len = encoder.compress(block, &mut out[start..])?;
        out[start - 4..start].copy_from_slice(&(len as u32).to_be_bytes());
        out.truncate(start + len);
    }
    Ok(())
}

fn decompress_snappy(
    input: &[u8],
    limit: usize,
    memory: &mut Reservation<'_>,
) -> Result<Vec<u8>, BatchError> {
    let mut out = Vec::new();
    if !input.starts_with(&XERIAL_HEADER[..XERIAL_MAGIC_LEN]) {
        expand_snappy_block(input, &mut out, limit, memory)?;
        return Ok(out);
    }
    let mut rest = input.get(XERIAL_HEADER.len()..).ok_or(UNDECODABLE)?;
    while !rest.is_empty() {
        let (len, after) = rest.split_first_chunk().ok_or(UNDECODABLE)?;
        let (block, after) = after.split_at_checked(u32::from_be_bytes(*len) as usize).ok_or(UNDECODABLE)?;
        expand_snappy_block(block, &mut out, limit, memory)?;
        rest = after;
    }
    Ok(out)
}

fn expand_snappy_block(
    block: &[u8],
    out: &mut Vec<u8>,
    limit: usize,
    memory: &mut Reservation<'_>,
) -> Result<(), BatchError> {
    let start = out.len();
    let len = snap::raw::decompress_len(block).map_err(|_| UNDECODABLE)?;
    if len > block.len().saturating_mul(SNAPPY_MAX_RATIO) {
        return Err(UNDECODABLE);
    }
    if len > limit - start {
        return Err(BatchError::ExpandsTooFar { limit });
    }
    memory.raise_to((start + len).next_power_of_two());
    out.resize(start + len, 0);
    snap::raw::Decoder::new().decompress(block, &mut out[start..]).map_err(|_| UNDECODABLE)?;
    Ok(())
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
