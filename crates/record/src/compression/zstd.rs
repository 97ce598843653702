//! Zstandard (RFC 8878).

use std::cell::RefCell;
use std::io;

use ::zstd::zstd_safe::{self, CCtx, DCtx, ResetDirective};
use ::zstd::{DEFAULT_COMPRESSION_LEVEL, Decoder};

use super::{Expanded, UNDECODABLE, read_bounded};
use crate::BatchError;
use crate::budget::Reservation;

/// A frame's window, or a high level's tables, can take hundreds of megabytes. A thread keeps no context above this.
const MAX_KEPT_CONTEXT_BYTES: usize = 8 << 20;

thread_local! {
    // Setting up a context costs more than a small batch does.
    static ENCODER: RefCell<CCtx<'static>> = RefCell::new(CCtx::create());
    static DECODER: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
}

pub(super) fn compress(input: &[u8], level: Option<i32>, out: &mut Vec<u8>) -> io::Result<()> {
    out.reserve(zstd_safe::compress_bound(input.len()));
    let start = out.len() as u64;
    let mut tail = io::Cursor::new(out);
    tail.set_position(start);
    ENCODER.with_borrow_mut(|context| {
        let written = context.compress(&mut tail, input, level.unwrap_or(DEFAULT_COMPRESSION_LEVEL));
        if context.sizeof() > MAX_KEPT_CONTEXT_BYTES {
            *context = CCtx::create();
        }
        written.map(drop).map_err(|code| io::Error::other(zstd_safe::get_error_name(code)))
    })
}

/// Above the default level, the encoder's tables grow with the input, to about 16 bytes for each byte of its window.
pub(super) fn table_bytes(input_bytes: usize, level: Option<i32>) -> usize {
    let is_high = level.is_some_and(|level| level > DEFAULT_COMPRESSION_LEVEL);
    if is_high { 16 * input_bytes.next_power_of_two() } else { 0 }
}

pub(super) fn decompress(
    input: &[u8],
    limit: usize,
    memory: &mut Reservation<'_>,
) -> Result<Expanded, BatchError> {
    let records = DECODER.with_borrow_mut(|context| {
        context.reset(ResetDirective::SessionOnly).map_err(|_| UNDECODABLE)?;
        // The decoder's window may hold a second copy of the output.
        let reserve = |bytes: usize| memory.raise_to(bytes.saturating_mul(2));
        let records = read_bounded(Decoder::with_context(input, context), input.len(), limit, reserve);
        if context.sizeof() > MAX_KEPT_CONTEXT_BYTES {
            *context = DCtx::create();
        }
        records
    })?;
    Ok(Expanded { records, is_one_frame: zstd_safe::find_frame_compressed_size(input) == Ok(input.len()) })
}
