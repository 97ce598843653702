//! Snappy, as one raw block or in the stream format of snappy-java (xerial).

use std::io;

use super::{Expanded, UNDECODABLE};
use crate::BatchError;
use crate::budget::Reservation;

/// A magic, the stream's version, and the oldest version that can read it.
const HEADER: &[u8; 16] = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01";
const MAGIC: &[u8] = HEADER.split_at(8).0;
const BLOCK_BYTES: usize = 32 * 1024;
/// Snappy's densest element turns 3 bytes into 64.
const MAX_RATIO: usize = 22;

pub(super) fn compress(input: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    out.extend_from_slice(HEADER);
    let mut encoder = snap::raw::Encoder::new();
    for block in input.chunks(BLOCK_BYTES) {
        let start = out.len() + 4;
        out.resize(start + snap::raw::max_compress_len(block.len()), 0);
        let len = encoder.compress(block, &mut out[start..])?;
        out[start - 4..start].copy_from_slice(&(len as u32).to_be_bytes());
        out.truncate(start + len);
    }
    Ok(())
}

/// Like snappy-java, it reads streams that follow one another, and ignores an end too short for a block's length.
pub(super) fn decompress(
    input: &[u8],
    limit: usize,
    memory: &mut Reservation<'_>,
) -> Result<Expanded, BatchError> {
    let mut records = Vec::new();
    if !input.starts_with(MAGIC) {
        expand_block(input, &mut records, limit, memory)?;
        return Ok(Expanded { records, is_one_frame: true });
    }
    let mut streams = 0;
    let mut rest = input;
    while let Some((len, after)) = rest.split_first_chunk() {
        if rest.starts_with(MAGIC) {
            rest = rest.get(HEADER.len()..).ok_or(UNDECODABLE)?;
            streams += 1;
            continue;
        }
        let (block, after) = after.split_at_checked(u32::from_be_bytes(*len) as usize).ok_or(UNDECODABLE)?;
        expand_block(block, &mut records, limit, memory)?;
        rest = after;
    }
    Ok(Expanded { records, is_one_frame: streams == 1 && rest.is_empty() })
}

pub(super) fn check_header(input: &[u8]) -> Result<(), &'static str> {
    match input.strip_prefix(MAGIC).and_then(<[u8]>::first_chunk) {
        Some(version) if i32::from_be_bytes(*version) < 1 => {
            Err("its Snappy stream has a version below 1, which Kafka's Java client does not read")
        }
        _ => Ok(()),
    }
}

fn expand_block(
    block: &[u8],
    out: &mut Vec<u8>,
    limit: usize,
    memory: &mut Reservation<'_>,
) -> Result<(), BatchError> {
    let start = out.len();
    let len = snap::raw::decompress_len(block).map_err(|_| UNDECODABLE)?;
    if len > block.len().saturating_mul(MAX_RATIO) {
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
