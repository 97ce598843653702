//! LZ4's frame format, of which Kafka's Java client reads only independent blocks.

use std::io::{self, Write};

use lz4_flex::frame::{BlockMode, BlockSize, FrameDecoder, FrameEncoder, FrameInfo};

use super::{Expanded, read_bounded};
use crate::BatchError;
use crate::budget::Reservation;

const MAGIC: &[u8] = &0x184d_2204_u32.to_le_bytes();
const INDEPENDENT_BLOCKS: u8 = 1 << 5;
const HAS_BLOCK_CHECKSUMS: u8 = 1 << 4;
const HAS_CONTENT_SIZE: u8 = 1 << 3;
const HAS_CONTENT_CHECKSUM: u8 = 1 << 2;
/// In a block's size, it says that the block is stored as it is.
const UNCOMPRESSED_BLOCK: u32 = 1 << 31;
/// At its default level Kafka uses the fast compressor, and at every other one LZ4 HC.
const DEFAULT_LEVEL: i32 = 9;

pub(super) fn compress(input: &[u8], level: Option<i32>, out: &mut Vec<u8>) -> io::Result<()> {
    if let Some(level) = level.filter(|level| *level != DEFAULT_LEVEL) {
        return compress_at(level, input, out);
    }
    let frame = FrameInfo::new().block_size(BlockSize::Max64KB).block_mode(BlockMode::Independent);
    let mut encoder = FrameEncoder::with_frame_info(frame, out);
    encoder.write_all(input)?;
    encoder.finish()?;
    Ok(())
}

#[cfg(feature = "lz4-levels")]
fn compress_at(level: i32, input: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    let mut encoder = ::lz4::EncoderBuilder::new()
        .level(level.unsigned_abs())
        .block_size(::lz4::BlockSize::Max64KB)
        .block_mode(::lz4::BlockMode::Independent)
        .block_checksum(::lz4::liblz4::BlockChecksum::NoBlockChecksum)
        .checksum(::lz4::ContentChecksum::NoChecksum)
        .build(out)?;
    encoder.write_all(input)?;
    encoder.finish().1
}

#[cfg(not(feature = "lz4-levels"))]
fn compress_at(_: i32, _: &[u8], _: &mut Vec<u8>) -> io::Result<()> {
    Err(io::Error::other("LZ4 has levels only with the feature lz4-levels"))
}

/// Reads the first frame, as Java does.
pub(super) fn decompress(
    input: &[u8],
    limit: usize,
    memory: &mut Reservation<'_>,
) -> Result<Expanded, BatchError> {
    let buffers = decoder_bytes(input);
    let reserve = |bytes| memory.raise_to(buffers + bytes);
    let records = read_bounded(FrameDecoder::new(input), input.len(), limit, reserve)?;
    Ok(Expanded { records, is_one_frame: after_frame(input).is_some_and(<[u8]>::is_empty) })
}

pub(super) fn check_header(input: &[u8]) -> Result<(), &'static str> {
    let flags =
        input.strip_prefix(MAGIC).and_then(<[u8]>::first).ok_or("its records are not an LZ4 frame")?;
    if flags & INDEPENDENT_BLOCKS == 0 {
        return Err("its LZ4 blocks are linked, and Kafka's Java client reads only independent ones");
    }
    after_frame(input).map(drop).ok_or("its LZ4 frame has no end mark")
}

/// What follows the first frame, or `None` if that does not end.
fn after_frame(input: &[u8]) -> Option<&[u8]> {
    let (&[flags, _block_size], rest) = input.strip_prefix(MAGIC)?.split_first_chunk()?;
    let bytes_if = |flag: u8, bytes: usize| if flags & flag == 0 { 0 } else { bytes };
    // The header ends with one byte of checksum.
    let mut rest = rest.get(bytes_if(HAS_CONTENT_SIZE, 8) + 1..)?;
    loop {
        let (size, block) = rest.split_first_chunk()?;
        match u32::from_le_bytes(*size) {
            0 => return block.get(bytes_if(HAS_CONTENT_CHECKSUM, 4)..),
            // Java would take an empty block for the end mark.
            UNCOMPRESSED_BLOCK => return None,
            size => {
                let size = (size & !UNCOMPRESSED_BLOCK) as usize;
                rest = block.get(size + bytes_if(HAS_BLOCK_CHECKSUMS, 4)..)?;
            }
        }
    }
}

/// What the decoder takes for itself: three blocks of the size that the frame's descriptor gives, from 64 KiB to 4 MiB.
fn decoder_bytes(frame: &[u8]) -> usize {
    let size_id = frame.get(5).map_or(0, |descriptor| descriptor >> 4 & 7);
    3 << (8 + 2 * size_id)
}
