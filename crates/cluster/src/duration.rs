//! Durations as people write them in configs and flags.

use jiff::{Span, SpanRelativeTo};

/// Reads a duration in ISO 8601, such as `P1DT12H`, or in words, such as `24h`. It must have a fixed length, so no
/// months, and may not be negative.
pub fn duration_ms(text: &str) -> Option<i64> {
    let span: Span = text.parse().ok()?;
    let duration = span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
    i64::try_from(duration.as_millis()).ok().filter(|ms| *ms >= 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_has_a_fixed_length() {
        assert_eq!(duration_ms("P1DT1H1M1.5S"), Some(90_061_500));
        assert_eq!(duration_ms("24h"), Some(86_400_000));
        assert_eq!(["P1M", "-PT1S", "15", ""].map(duration_ms), [None; 4]);
    }
}
