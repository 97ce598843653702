//! The incompressible values that both systems are sent. `kafka/Load.java` makes the same ones.

use anabranch_record::crc32c;

const PAYLOADS: usize = 8192;
/// The value with which a partition is shown to take writes.
pub(crate) const TOUCH: [u8; 100] = [0; 100];

/// Records take these in turn.
pub(crate) fn payloads(size: usize) -> Vec<Vec<u8>> {
    let mut state = 1_u64;
    let mut word = || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        state.to_le_bytes()
    };
    let payload = |_| {
        let mut bytes: Vec<_> = (0..size.div_ceil(8)).flat_map(|_| word()).collect();
        bytes.truncate(size);
        bytes
    };
    (0..PAYLOADS).map(payload).collect()
}

/// The sum of the CRC-32C of each of the first `records` values, which does not depend on their order.
pub(crate) fn checksum(size: usize, records: u64) -> u64 {
    let sums: Vec<_> = payloads(size).iter().map(|payload| u64::from(crc32c(payload))).collect();
    sums.iter().cycle().take(records as usize).sum()
}
