//! The header by which a producer delays a record in share groups.

use crate::{Headers, RecordRef};

/// Its value is milliseconds since 1970, in decimal digits. If it is repeated, the last one counts.
pub const DELIVER_AT_HEADER: &str = "anabranch.deliver-at";

/// The time in a value of [`DELIVER_AT_HEADER`].
pub fn parse_deliver_at(value: Option<&[u8]>) -> Option<i64> {
    str::from_utf8(value?).ok()?.trim_ascii().parse().ok()
}

fn values(headers: Headers<'_>) -> impl Iterator<Item = Option<&[u8]>> {
    headers.filter(|header| header.key == DELIVER_AT_HEADER.as_bytes()).map(|header| header.value)
}

/// Such a record would be delivered at once, so it is not stored.
pub(crate) fn has_unreadable_delay(headers: Headers<'_>) -> bool {
    values(headers).any(|value| parse_deliver_at(value).is_none())
}

impl RecordRef<'_> {
    /// See [`DELIVER_AT_HEADER`].
    #[inline]
    pub fn deliver_at_ms(&self) -> Option<i64> {
        parse_deliver_at(values(self.headers()).last()?)
    }
}
