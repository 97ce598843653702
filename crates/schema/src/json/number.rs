//! JSON numbers, exactly. As doubles, 0.3 is no multiple of 0.1, and two long ids can be equal.

use std::cmp::Ordering;
use std::fmt;

/// A divisor of this many digits fits a `u64`.
pub(super) const MAX_DIVISOR_DIGITS: usize = 19;
/// A greater exponent counts as this one, so that sums of them cannot overflow.
const MAX_EXPONENT: i64 = 1 << 60;

/// `digits` times ten to the power `exponent`. Each number has one form.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Number {
    negative: bool,
    /// With no zero at either end, and so empty for zero.
    digits: String,
    exponent: i64,
}

impl Number {
    /// `text` is a valid JSON number.
    pub(super) fn new(text: &str) -> Self {
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let overflow = if exponent.starts_with('-') { i64::MIN } else { i64::MAX };
        let exponent = exponent.parse().unwrap_or(overflow).clamp(-MAX_EXPONENT, MAX_EXPONENT);
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let mut digits = [whole.trim_start_matches('-'), fraction].concat();
        let trailing_zeros = digits.len() - digits.trim_end_matches('0').len();
        digits.truncate(digits.len() - trailing_zeros);
        digits.drain(..digits.len() - digits.trim_start_matches('0').len());
        if digits.is_empty() {
            return Self { negative: false, digits, exponent: 0 };
        }
        let exponent = exponent + trailing_zeros as i64 - fraction.len() as i64;
        Self { negative: text.starts_with('-'), digits, exponent }
    }

    pub(super) fn is_integer(&self) -> bool {
        self.exponent >= 0
    }

    pub(super) fn is_positive(&self) -> bool {
        !self.negative && !self.digits.is_empty()
    }

    pub(super) fn significant_digits(&self) -> usize {
        self.digits.len()
    }

    pub(super) fn to_i128(&self) -> Option<i128> {
        let digits: i128 = if self.digits.is_empty() { 0 } else { self.digits.parse().ok()? };
        let magnitude = digits.checked_mul(10i128.checked_pow(self.exponent.try_into().ok()?)?)?;
        Some(if self.negative { -magnitude } else { magnitude })
    }

    /// `divisor` is positive, and has at most [`MAX_DIVISOR_DIGITS`].
    pub(super) fn is_multiple_of(&self, divisor: &Self) -> bool {
        let modulus: u128 = divisor.digits.parse().expect("the divisor was checked with its schema");
        if self.exponent < divisor.exponent {
            return self.digits.is_empty();
        }
        // A modulus below 2^64 has fewer than 64 factors of two or of five, so more zeros change nothing.
        let zeros = std::iter::repeat_n(b'0', (self.exponent - divisor.exponent).min(64) as usize);
        let digits = self.digits.bytes().chain(zeros);
        digits.fold(0, |remainder, digit| (remainder * 10 + u128::from(digit - b'0')) % modulus) == 0
    }

    /// How many digits come before the point.
    fn point(&self) -> i64 {
        self.digits.len() as i64 + self.exponent
    }
}

impl Ord for Number {
    fn cmp(&self, other: &Self) -> Ordering {
        let sign = |number: &Self| i8::from(number.is_positive()) - i8::from(number.negative);
        let magnitude = (self.point(), &self.digits).cmp(&(other.point(), &other.digits));
        sign(self).cmp(&sign(other)).then(if self.negative { magnitude.reverse() } else { magnitude })
    }
}

impl PartialOrd for Number {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Number {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { digits, exponent, .. } = self;
        out.write_str(if self.negative { "-" } else { "" })?;
        match (self.point(), *exponent) {
            _ if digits.is_empty() => out.write_str("0"),
            (_, 0..=20) => write!(out, "{digits}{}", "0".repeat(*exponent as usize)),
            (point @ 1.., ..0) => write!(out, "{}.{}", &digits[..point as usize], &digits[point as usize..]),
            (point @ -20..=0, _) => write!(out, "0.{}{digits}", "0".repeat(-point as usize)),
            _ => write!(out, "{digits}e{exponent}"),
        }
    }
}
