//! The logical type `decimal`: a big-endian two's-complement integer, with its scale in the schema.

use num_bigint::{BigInt, Sign};

/// Converting to digits takes quadratic time. A decimal of greater precision is treated as plain bytes.
const MAX_PRECISION: usize = 1000;
/// Enough for [`MAX_PRECISION`] digits.
pub(super) const MAX_DECIMAL_BYTES: usize = 512;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Decimal {
    pub(super) precision: usize,
    pub(super) scale: usize,
}

impl Decimal {
    /// `size` is that of a fixed. The specification says to ignore a logical type that is not valid.
    pub(super) fn new(precision: usize, scale: usize, size: Option<usize>) -> Option<Self> {
        let digits_in = |size: usize| ((8.0 * size as f64 - 1.0) * std::f64::consts::LOG10_2) as usize;
        let fits = size.is_none_or(|size| size <= MAX_DECIMAL_BYTES && precision <= digits_in(size));
        let valid = fits && (1..=MAX_PRECISION).contains(&precision) && scale <= precision;
        valid.then_some(Self { precision, scale })
    }

    pub(super) fn format(self, bytes: &[u8]) -> String {
        let unscaled = BigInt::from_signed_bytes_be(bytes);
        let mut text = format!("{:0>width$}", unscaled.magnitude().to_string(), width = self.scale + 1);
        if self.scale > 0 {
            text.insert(text.len() - self.scale, '.');
        }
        if unscaled.sign() == Sign::Minus {
            text.insert(0, '-');
        }
        text
    }

    /// Gives nothing for a number that would have to be rounded, or has too many digits.
    pub(super) fn parse(self, text: &str, size: Option<usize>) -> Option<Vec<u8>> {
        let magnitude = text.strip_prefix('-').unwrap_or(text);
        let (whole, fraction) = magnitude.split_once('.').unwrap_or((magnitude, ""));
        if whole.is_empty() || !whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let whole = whole.trim_start_matches('0');
        let fraction = fraction.trim_end_matches('0');
        if fraction.len() > self.scale || whole.len() + self.scale > self.precision {
            return None;
        }
        let sign = if text.starts_with('-') { "-" } else { "" };
        let unscaled: BigInt =
            format!("{sign}0{whole}{fraction:0<width$}", width = self.scale).parse().ok()?;
        let bytes = unscaled.to_signed_bytes_be();
        let padding = size.unwrap_or(bytes.len()).checked_sub(bytes.len())?;
        let mut padded = vec![if unscaled.sign() == Sign::Minus { 0xff } else { 0 }; padding];
        padded.extend(bytes);
        Some(padded)
    }
}
