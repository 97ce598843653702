//! Zigzag varints, with fast paths for the one- and two-byte values that records mostly hold.
//!
//! It is public for the broker's own files, and is no part of this crate's stable interface.

#[inline(always)]
fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

#[inline(always)]
fn unzigzag(raw: u64) -> i64 {
    (raw >> 1) as i64 ^ -((raw & 1) as i64)
}

/// How many bytes [`put`] writes for `value`.
#[inline(always)]
pub(crate) fn len(value: i64) -> usize {
    // Seven bits to a byte, rounded up without a division.
    (((zigzag(value) | 1).ilog2() * 9 + 73) / 64) as usize
}

#[inline(always)]
pub fn put(out: &mut Vec<u8>, value: i64) {
    let mut raw = zigzag(value);
    while raw >= 0x80 {
        out.push(raw as u8 | 0x80);
        raw >>= 7;
    }
    out.push(raw as u8);
}

/// Takes one varint off the front of `input`, or gives `None` if it is cut short or too long.
#[inline(always)]
pub fn take(input: &mut &[u8]) -> Option<i64> {
    let (raw, rest) = match *input {
        [low, rest @ ..] if *low < 0x80 => (u64::from(*low), rest),
        [low, high, rest @ ..] if *high < 0x80 => (u64::from(low & 0x7f) | u64::from(*high) << 7, rest),
        long => split_long(long)?,
    };
    *input = rest;
    Some(unzigzag(raw))
}

/// As [`take`], for a field that other clients read as 32 bits, and so refuse beyond five bytes.
#[inline(always)]
pub(crate) fn take_i32(input: &mut &[u8]) -> Option<i32> {
    let before = input.len();
    let value = i32::try_from(take(input)?).ok()?;
    (before - input.len() <= 5).then_some(value)
}

fn split_long(input: &[u8]) -> Option<(u64, &[u8])> {
    let mut raw = 0;
    for (index, &byte) in input.iter().take(10).enumerate() {
        raw |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            return Some((raw, &input[index + 1..]));
        }
    }
    None
}
