//! A record's bytes as text: JSON indented, what names a schema as JSON, and other binary as hex.

use std::fmt::Write;

use anabranch_client::Topic;
use anabranch_consumer::{DeadLetter, Record};
use anabranch_registry::codec::{DecodedRecord, Decoder, Part};
use anabranch_schema::Format;
use anabranch_schema::wire::SchemaId;

use crate::format;
use crate::page::Failure;
use crate::params::Link;
use crate::schemas::format_name;
use crate::topics::stored_name;

/// Deeper levels are not indented further, or a few brackets could make a huge page.
const MAX_INDENT: usize = 16;
const HEX_LINE_BYTES: usize = 16;

/// How much of a record to show.
#[derive(Clone, Copy, Debug)]
pub(super) struct Room {
    value_bytes: usize,
    /// For the key, and each header's name and value.
    label_bytes: usize,
    headers: usize,
}

pub(super) const IN_A_LIST: Room = Room { value_bytes: 1024, label_bytes: 128, headers: 10 };
pub(super) const ALONE: Room = Room { value_bytes: 1 << 20, label_bytes: 4096, headers: 200 };

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Content {
    /// One of null, empty, text, JSON and hex.
    pub(super) kind: &'static str,
    pub(super) text: String,
    pub(super) is_cut: bool,
}

impl Content {
    /// On one line.
    fn label(bytes: Option<&[u8]>, limit: usize) -> Self {
        let whole = bytes.unwrap_or_default();
        let (kind, text) = match (bytes, as_text(whole)) {
            (None, _) => ("null", String::new()),
            (Some([]), _) => ("empty", String::new()),
            (_, Some(text)) => ("text", text[..text.floor_char_boundary(limit)].to_owned()),
            (_, None) => ("hex", hex(&whole[..whole.len().min(limit)])),
        };
        Self { kind, text, is_cut: whole.len() > limit }
    }

    fn value(bytes: Option<&[u8]>, limit: usize) -> Self {
        let plain = Self::label(bytes, limit);
        let whole = bytes.unwrap_or_default();
        match plain.kind {
            "hex" => {
                let shown = &whole[..whole.len().min(limit / 4)];
                Self { kind: "hex", text: hex_dump(shown), is_cut: shown.len() < whole.len() }
            }
            "text" if is_json(whole) => Self::json(as_text(whole).unwrap_or_default(), limit),
            _ => plain,
        }
    }

    fn decoded_label(json: &str, limit: usize) -> Self {
        Self {
            kind: "JSON",
            text: json[..json.floor_char_boundary(limit)].to_owned(),
            is_cut: json.len() > limit,
        }
    }

    fn json(json: &str, limit: usize) -> Self {
        let (text, is_cut) = indent(json, 2 * limit);
        Self { kind: "JSON", text, is_cut }
    }

    pub(super) fn is_absent(&self) -> bool {
        matches!(self.kind, "null" | "empty")
    }
}

fn as_text(bytes: &[u8]) -> Option<&str> {
    let is_printable = |c: char| !c.is_control() || matches!(c, '\n' | '\r' | '\t');
    str::from_utf8(bytes).ok().filter(|text| text.chars().all(is_printable))
}

pub(super) fn is_json(bytes: &[u8]) -> bool {
    matches!(bytes.trim_ascii_start().first(), Some(b'{' | b'['))
        && serde_json::from_slice::<serde::de::IgnoredAny>(bytes).is_ok()
}

/// Drops the white space outside strings, from JSON or from a part of it.
pub(super) fn compact_json(json: &[u8]) -> Vec<u8> {
    let mut in_string = false;
    let mut is_escaped = false;
    let is_kept = |byte: &u8| {
        in_string ^= *byte == b'"' && !is_escaped;
        is_escaped = in_string && !is_escaped && *byte == b'\\';
        in_string || !byte.is_ascii_whitespace()
    };
    json.iter().copied().filter(is_kept).collect()
}

/// Changes only the white space of valid JSON. Parsing and printing it would round long numbers, and reorder keys or
/// drop repeated ones. It stops at `limit`, and says whether it did.
pub(crate) fn indent(json: &str, limit: usize) -> (String, bool) {
    let mut text = String::new();
    let mut depth = 0_usize;
    let mut in_string = false;
    let mut is_escaped = false;
    let mut previous = ' ';
    for c in json.chars() {
        if text.len() > limit {
            return (text, true);
        }
        if in_string {
            in_string = is_escaped || c != '"';
            is_escaped = !is_escaped && c == '\\';
            text.push(c);
        } else if !c.is_ascii_whitespace() {
            let has_opened = matches!(previous, '{' | '[');
            let closes = matches!(c, '}' | ']');
            depth = (depth + usize::from(has_opened)).saturating_sub(usize::from(closes));
            if has_opened != closes || previous == ',' {
                text.push('\n');
                text.extend(std::iter::repeat_n("  ", depth.min(MAX_INDENT)));
            } else if previous == ':' {
                text.push(' ');
            }
            text.push(c);
            in_string = c == '"';
            previous = c;
        }
    }
    (text, false)
}

fn hex(bytes: &[u8]) -> String {
    Vec::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))).join(" ")
}

fn hex_dump(bytes: &[u8]) -> String {
    let mut text = String::new();
    for (line, bytes) in bytes.chunks(HEX_LINE_BYTES).enumerate() {
        let letters = bytes.iter().map(|byte| if byte.is_ascii_graphic() { char::from(*byte) } else { '.' });
        let place = line * HEX_LINE_BYTES;
        let letters = String::from_iter(letters);
        let _ = writeln!(text, "{place:06x}  {:47}  {letters}", hex(bytes));
    }
    text
}

/// The schema that a key or a value names.
#[derive(Debug)]
pub(super) struct Named {
    part: Part,
    id: SchemaId,
    /// Absent if the schema cannot be read.
    format: Option<Format>,
    /// Why the bytes are shown, and not JSON.
    pub(super) problem: Option<String>,
}

impl Named {
    fn new(decoded: &DecodedRecord, part: Part) -> Option<Self> {
        let named = decoded.part(part)?;
        let problem =
            named.json.as_ref().err().map(|reason| format::sentence(&format!("not decoded: {reason}")));
        Some(Self { part, id: named.id, format: named.format, problem })
    }

    /// With its text.
    pub(super) fn link(&self, topic: &Topic) -> Option<(Link, String)> {
        let link =
            Link::to("/schema").with("id", self.id).with("subject", self.part.subject(stored_name(topic)));
        let format = format_name(&self.format?).trim_end_matches(" Schema");
        Some((link, format!("{format} schema {}", self.id)))
    }
}

/// A copy of what is shown of a record, which itself would keep its whole batch in memory.
#[derive(Debug)]
pub(super) struct Shown {
    pub(super) partition: i32,
    pub(super) offset: i64,
    pub(super) timestamp_ms: i64,
    pub(super) key: Content,
    pub(super) value: Content,
    pub(super) key_schema: Option<Named>,
    pub(super) value_schema: Option<Named>,
    pub(super) size: String,
    pub(super) headers: Vec<(Content, Content)>,
    pub(super) hidden_headers: usize,
    pub(super) is_dead_letter: bool,
}

impl Shown {
    /// One record, with its schemas looked up.
    pub(super) async fn decode(mut decoder: Decoder, record: Record, room: Room) -> Result<Self, Failure> {
        let schemas = decoder.schemas_of(&record, &Part::BOTH).await;
        crate::blocking(move || Self::new(&record, &schemas.decode(&record), room)).await
    }

    pub(super) fn new(record: &Record, decoded: &DecodedRecord, room: Room) -> Self {
        let label = |bytes| Content::label(bytes, room.label_bytes);
        let headers = record.headers().take(room.headers);
        Self {
            partition: record.partition(),
            offset: record.offset(),
            timestamp_ms: record.timestamp_ms(),
            key: match decoded.json(Part::Key) {
                Some(json) => Content::decoded_label(json, room.label_bytes),
                None => label(record.key()),
            },
            value: match decoded.json(Part::Value) {
                Some(json) => Content::json(json, room.value_bytes),
                None => Content::value(record.value(), room.value_bytes),
            },
            key_schema: Named::new(decoded, Part::Key),
            value_schema: Named::new(decoded, Part::Value),
            size: format::bytes(record.value().map_or(0, <[u8]>::len) as i64),
            headers: headers.map(|header| (label(Some(header.name)), label(header.value))).collect(),
            hidden_headers: record.headers().skip(room.headers).count(),
            is_dead_letter: DeadLetter::is_claimed_by(record),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(bytes: &[u8]) -> (&'static str, String) {
        let Content { kind, text, .. } = Content::value(Some(bytes), 1024);
        (kind, text)
    }

    #[test]
    fn json_keeps_its_numbers_order_and_strings() {
        let json = br#" {"z":12345678901234567890123, "z":[ ],"a":[{"b\\":"\"{,: "},1.0]}"#;
        let expected = r#"{
  "z": 12345678901234567890123,
  "z": [],
  "a": [
    {
      "b\\": "\"{,: "
    },
    1.0
  ]
}"#;
        assert_eq!(shown(json), ("JSON", expected.to_owned()));
        assert_eq!(shown(b"{not json"), ("text", "{not json".to_owned()));
    }

    #[test]
    fn what_is_not_printable_is_hex_and_null_is_not_empty() {
        assert_eq!(shown(b"a\0"), ("hex", format!("000000  {:47}  a.\n", "61 00")));
        assert_eq!((shown(b"\xff").0, shown(b"").0, Content::value(None, 1).kind), ("hex", "empty", "null"));
    }

    #[test]
    fn large_values_are_cut() {
        let nested = "[".repeat(100_000) + &"]".repeat(100_000);
        for bytes in [nested.into_bytes(), "€".repeat(5000).into_bytes(), vec![0; 5000]] {
            let content = Content::value(Some(&bytes), 1024);
            assert!(content.is_cut && content.text.len() < 2200, "{content:?}");
        }
    }
}
