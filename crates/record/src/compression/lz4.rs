//! LZ4's frame format, of which Kafka's Java client reads only independent blocks.

use std::io::{self, Write};

use lz4_flex::frame::{BlockMode, BlockSize, FrameDecoder, FrameEncoder, FrameInfo};

use super::{Expanded, UNDECODABLE, read_bounded};
use crate::BatchError;
use crate::budget::Reservation;

const MAGIC: &[u8] = &0x184d_2204_u32.to_le_bytes();
/// What follows the magic when Kafka's clients write: independent blocks of 64 KiB, and no checksum but the header's.
const USUAL_DESCRIPTOR: &[u8] = &[0x60, 0x40, 0x82];
const USUAL_BLOCK_BYTES: usize = 64 << 10;
/// No block expands by more than this factor.
const MAX_RATIO: usize = 255;
/// A block with matches ends with at least this many literals.
const LAST_LITERALS: usize = 5;
const MATCH_OFFSET_BYTES: usize = 2;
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
    let after = after_frame(input, |_| ());
    let blocks = input.strip_prefix(MAGIC).and_then(|rest| rest.strip_prefix(USUAL_DESCRIPTOR));
    let records = match blocks.filter(|_| after.is_some()) {
        Some(blocks) => decompress_blocks(blocks, limit, memory)?,
        None => {
            let buffers = decoder_bytes(input);
            let reserve = |bytes| memory.raise_to(buffers + bytes);
            read_bounded(FrameDecoder::new(input), input.len(), limit, reserve)?
        }
    };
    Ok(Expanded { records, is_one_frame: after.is_some_and(<[u8]>::is_empty) })
}

/// Expands the blocks of a usual frame straight into the result. [`FrameDecoder`] would copy each in and out of buffers
/// that it first fills with zeros.
fn decompress_blocks(
    mut blocks: &[u8],
    limit: usize,
    memory: &mut Reservation<'_>,
) -> Result<Vec<u8>, BatchError> {
    let likely_bytes = blocks.len().saturating_mul(4);
    let mut records = Vec::new();
    let mut len = 0;
    loop {
        let (size, rest) = blocks.split_first_chunk().ok_or(UNDECODABLE)?;
        let size = u32::from_le_bytes(*size);
        let block = rest.get(..(size & !UNCOMPRESSED_BLOCK) as usize);
        let block = block.filter(|block| block.len() <= USUAL_BLOCK_BYTES).ok_or(UNDECODABLE)?;
        blocks = &rest[block.len()..];
        let end = len + USUAL_BLOCK_BYTES.min(block.len() * MAX_RATIO);
        if end > records.capacity() {
            let capacity = likely_bytes.max(2 * len).min(limit) + end - len;
            let capacity = capacity.max(end);
            memory.raise_to(capacity);
            records.reserve_exact(capacity - records.len());
        }
        records.resize(end.max(records.len()), 0);
        let room = &mut records[len..end];
        let expanded = if size == 0 {
            0
        } else if size & UNCOMPRESSED_BLOCK == 0 {
            lz4_flex::block::decompress_into(block, room).map_err(|_| UNDECODABLE)?
        } else {
            room[..block.len()].copy_from_slice(block);
            block.len()
        };
        len += expanded;
        if len > limit {
            return Err(BatchError::ExpandsTooFar { limit });
        }
        if expanded == 0 {
            records.truncate(len);
            records.shrink_to_fit();
            return Ok(records);
        }
    }
}

pub(super) fn check_frame(input: &[u8]) -> Result<(), &'static str> {
    let flags =
        input.strip_prefix(MAGIC).and_then(<[u8]>::first).ok_or("its records are not an LZ4 frame")?;
    if flags & INDEPENDENT_BLOCKS == 0 {
        return Err("its LZ4 blocks are linked, and Kafka's Java client reads only independent ones");
    }
    let mut blocks_end_well = true;
    after_frame(input, |block| blocks_end_well &= ends_well(block).unwrap_or(false))
        .ok_or("its LZ4 frame has no end mark")?;
    blocks_end_well
        .then_some(())
        .ok_or("one of its LZ4 blocks is empty, or does not end as the format requires")
}

/// Whether a compressed block has something in it, and no match too near its end. lz4_flex takes an empty block for the
/// frame's end, where liblz4 reads on. And liblz4, which Java uses too, refuses such a match.
fn ends_well(block: &[u8]) -> Option<bool> {
    let mut at = 0;
    let length = |nibble: u8, at: &mut usize| {
        let mut length = usize::from(nibble);
        let mut has_more = nibble == 15;
        while has_more {
            let more = *block.get(*at)?;
            *at += 1;
            length += usize::from(more);
            has_more = more == u8::MAX;
        }
        Some(length)
    };
    loop {
        let token = *block.get(at)?;
        let is_first = at == 0;
        at += 1;
        let literals = length(token >> 4, &mut at)?;
        at += literals;
        if at >= block.len() {
            return Some(at == block.len() && literals >= if is_first { 1 } else { LAST_LITERALS });
        }
        at += MATCH_OFFSET_BYTES;
        length(token & 15, &mut at)?;
    }
}

/// What follows the first frame, or `None` if that does not end. It shows each compressed block to `visit`.
fn after_frame(input: &[u8], mut visit: impl FnMut(&[u8])) -> Option<&[u8]> {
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
                let (block, after) = block.split_at_checked((size & !UNCOMPRESSED_BLOCK) as usize)?;
                if size & UNCOMPRESSED_BLOCK == 0 {
                    visit(block);
                }
                rest = after.get(bytes_if(HAS_BLOCK_CHECKSUMS, 4)..)?;
            }
        }
    }
}

/// What the decoder takes for itself: three blocks of the size that the frame's descriptor gives, from 64 KiB to 4 MiB.
fn decoder_bytes(frame: &[u8]) -> usize {
    let size_id = frame.get(5).map_or(0, |descriptor| descriptor >> 4 & 7);
    3 << (8 + 2 * size_id)
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use proptest::prelude::*;

    use super::*;

    /// Stretches of noise and of one byte, so that some blocks are stored and others expand as far as they can.
    fn contents() -> impl Strategy<Value = Vec<u8>> {
        let stretch = (any::<bool>(), any::<u32>(), 0..100_000_usize).prop_map(|(is_noise, seed, len)| {
            let step = |state: &u32| Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
            let states = std::iter::successors(Some(seed), step).take(len);
            states.map(|state| if is_noise { state.to_be_bytes()[0] } else { 7 }).collect::<Vec<_>>()
        });
        prop::collection::vec(stretch, 0..4).prop_map(|stretches| stretches.concat())
    }

    fn usual_frame(content: &[u8]) -> Vec<u8> {
        let mut frame = Vec::new();
        compress(content, None, &mut frame).unwrap();
        assert!(frame[MAGIC.len()..].starts_with(USUAL_DESCRIPTOR));
        frame
    }

    fn expand(frame: &[u8], limit: usize) -> Result<Vec<u8>, BatchError> {
        decompress(frame, limit, &mut Reservation::new()).map(|expanded| expanded.records)
    }

    #[test]
    fn blocks_that_liblz4_reads_otherwise_are_not_written() {
        let is_taken = |block: &[u8]| {
            let size = (block.len() as u32).to_le_bytes();
            check_frame(&[MAGIC, USUAL_DESCRIPTOR, &size, block, &[0; 4]].concat()).is_ok()
        };
        assert!(is_taken(b"\x10a") && is_taken(b"\x10a\x01\x00\x50bcdef"));
        for block in [&b"\x00"[..], b"\x10a\x01\x00\x40bcde", b"\x10a\x01\x00", b"\x20a", b"\xf0\xff"] {
            assert!(!is_taken(block), "{block:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_usual_frame_expands_up_to_the_limit_and_no_further(content in contents()) {
            let frame = usual_frame(&content);
            prop_assert_eq!(check_frame(&frame), Ok(()));
            prop_assert!(expand(&frame, content.len()).unwrap() == content);
            if let Some(limit) = content.len().checked_sub(1) {
                let is_refused = matches!(expand(&frame, limit), Err(BatchError::ExpandsTooFar { .. }));
                prop_assert!(is_refused);
            }
        }

        #[test]
        fn a_damaged_frame_gives_what_the_library_gives(
            content in contents(),
            place in any::<prop::sample::Index>(),
            byte: u8,
        ) {
            let mut frame = usual_frame(&content);
            let place = place.index(frame.len().min(400));
            frame[place] = byte;
            let mut expected = Vec::new();
            let expected = FrameDecoder::new(&frame[..]).read_to_end(&mut expected).map(|_| expected);
            prop_assert!(expand(&frame, 1 << 30).ok() == expected.ok());
        }
    }
}
