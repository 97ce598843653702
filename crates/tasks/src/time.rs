//! Times as people type them.

use jiff::{Timestamp, civil, tz};

/// Fewer digits are a date without its hyphens, or a mistake such as seconds for milliseconds.
const MIN_EPOCH_DIGITS: usize = 12;

/// Milliseconds since 1970, which may be given as such. The time is in UTC unless it has an offset.
pub fn datetime_ms(text: &str) -> Result<i64, &'static str> {
    if let Some(ms) = text.parse().ok().filter(|_| text.len() >= MIN_EPOCH_DIGITS) {
        return Ok(ms);
    }
    let text = text.strip_suffix(" UTC").unwrap_or(text);
    // A zone's name with no offset would otherwise be dropped, and the time read as UTC.
    let in_utc = || {
        let time = text.parse::<civil::DateTime>().ok().filter(|_| !text.contains('['))?;
        tz::Offset::UTC.to_timestamp(time).ok()
    };
    let time = text.parse::<Timestamp>().ok().or_else(in_utc);
    time.map(|time| time.as_millisecond())
        .ok_or("expected a time such as 2025-01-31T09:00:00.000 or 2025-01-31T09:00+01:00, or milliseconds since 1970")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_in_utc_unless_it_has_an_offset() {
        for text in
            ["1970-01-02T00:00:00.000", "1970-01-02T00:00:00Z", "1970-01-02T01:00:00.000+01:00", "1970-01-02"]
        {
            assert_eq!(datetime_ms(text), Ok(86_400_000), "{text}");
        }
        assert_eq!(datetime_ms("1970-01-02 00:00:00.000 UTC"), Ok(86_400_000));
        assert_eq!(datetime_ms("1700000000000"), Ok(1_700_000_000_000));
        for text in ["1700000000", "01/02/2024", "2024-02-30T00:00:00", "2024-01-01T00:00[Europe/Paris]", ""]
        {
            assert!(datetime_ms(text).is_err(), "{text}");
        }
    }
}
