//! Times as people type them.

use jiff::{Timestamp, civil, tz};

/// Milliseconds since 1970. The time is in UTC unless it has an offset.
pub fn datetime_ms(text: &str) -> Result<i64, &'static str> {
    // A zone's name with no offset would otherwise be dropped, and the time read as UTC.
    let in_utc = || {
        let time = text.parse::<civil::DateTime>().ok().filter(|_| !text.contains('['))?;
        tz::Offset::UTC.to_timestamp(time).ok()
    };
    let time = text.parse::<Timestamp>().ok().or_else(in_utc);
    time.map(|time| time.as_millisecond())
        .ok_or("expected a time such as 2025-01-31T09:00:00.000 or 2025-01-31T09:00+01:00")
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
        for text in ["01/02/2024", "2024-02-30T00:00:00", "2024-01-01T00:00[Europe/Paris]", ""] {
            assert!(datetime_ms(text).is_err(), "{text}");
        }
    }
}
