//! gzip (RFC 1952).

use std::io::{self, Read, Write};

use flate2::bufread::GzDecoder;
use flate2::write::GzEncoder;

use super::{Expanded, read_bounded};
use crate::BatchError;
use crate::budget::Reservation;

const MAGIC: &[u8] = &[0x1f, 0x8b];

pub(super) fn compress(input: &[u8], level: Option<i32>, out: &mut Vec<u8>) -> io::Result<()> {
    // Kafka's -1 stands for the default.
    let level = level.and_then(|level| u32::try_from(level).ok()).map(flate2::Compression::new);
    let mut encoder = GzEncoder::new(out, level.unwrap_or_default());
    encoder.write_all(input)?;
    encoder.finish().map(drop)
}

pub(super) fn decompress(
    input: &[u8],
    limit: usize,
    memory: &mut Reservation<'_>,
) -> Result<Expanded, BatchError> {
    let mut members = Members { decoder: GzDecoder::new(input), count: 1 };
    let records = read_bounded(&mut members, input.len(), limit, |bytes| memory.raise_to(bytes))?;
    Ok(Expanded { records, is_one_frame: members.count == 1 && members.decoder.get_ref().is_empty() })
}

/// Reads member after member, and ignores what follows the last one, as Java does.
struct Members<'a> {
    decoder: GzDecoder<&'a [u8]>,
    count: usize,
}

impl Read for Members<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let read = self.decoder.read(buffer)?;
            let rest = *self.decoder.get_ref();
            if read > 0 || buffer.is_empty() || !rest.starts_with(MAGIC) {
                return Ok(read);
            }
            self.decoder = GzDecoder::new(rest);
            self.count += 1;
        }
    }
}
