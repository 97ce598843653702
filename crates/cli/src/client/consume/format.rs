//! Writes a record as Kafka's `DefaultMessageFormatter` does, or as one line of JSON.

use std::io::{self, Write};

use anabranch_consumer::Record;
use anabranch_registry::codec::{Decoded, DecodedRecord, Part};
use anabranch_schema::wire::SchemaId;
use base64::display::Base64Display;
use base64::engine::general_purpose::STANDARD;

use crate::client::failure::Result;
use crate::client::properties::Properties;

#[derive(Clone, Copy, Debug)]
enum Field {
    Timestamp,
    Partition,
    Offset,
    Delivery,
    Epoch,
    Headers,
    Key,
    Value,
}

/// In the order in which they are printed.
const FIELDS: [(&str, Field); 8] = [
    ("print.timestamp", Field::Timestamp),
    ("print.partition", Field::Partition),
    ("print.offset", Field::Offset),
    ("print.delivery", Field::Delivery),
    ("print.epoch", Field::Epoch),
    ("print.headers", Field::Headers),
    ("print.key", Field::Key),
    ("print.value", Field::Value),
];

#[derive(Debug)]
pub(super) struct TextFormat {
    fields: Vec<Field>,
    key_separator: String,
    line_separator: String,
    headers_separator: String,
    null_literal: String,
}

impl TextFormat {
    pub(super) fn new(mut properties: Properties) -> Result<Self> {
        let mut fields = Vec::new();
        for (name, field) in FIELDS {
            if properties.switch(name)?.unwrap_or(matches!(field, Field::Value)) {
                fields.push(field);
            }
        }
        let mut text =
            |name, default: &str| properties.text(name).map(|text| text.unwrap_or(default.to_owned()));
        let format = Self {
            fields,
            key_separator: text("key.separator", "\t")?,
            line_separator: text("line.separator", "\n")?,
            headers_separator: text("headers.separator", ",")?,
            null_literal: text("null.literal", "null")?,
        };
        properties.finish().map(|()| format)
    }

    /// Which of the key and the value are printed.
    pub(super) fn parts(&self) -> Vec<Part> {
        let parts = self.fields.iter().filter_map(|field| match field {
            Field::Key => Some(Part::Key),
            Field::Value => Some(Part::Value),
            _ => None,
        });
        parts.collect()
    }

    pub(super) fn write(
        &self,
        record: &Record,
        delivery_count: Option<u32>,
        decoded: &DecodedRecord,
        out: &mut impl Write,
    ) -> io::Result<()> {
        let null = self.null_literal.as_bytes();
        let json = |part| decoded.json(part).map(str::as_bytes);
        // Such a header is part of the encoding that was undone, and its bytes could break the line.
        let is_decoded = |name: &[u8]| {
            Part::BOTH.into_iter().any(|part| json(part).is_some() && part.header().as_bytes() == name)
        };
        let headers = || record.headers().filter(|header| !is_decoded(header.name));
        for (index, field) in self.fields.iter().enumerate() {
            match field {
                Field::Timestamp if record.timestamp_ms() < 0 => out.write_all(b"NO_TIMESTAMP")?,
                Field::Timestamp => write!(out, "{}:{}", timestamp_type(record), record.timestamp_ms())?,
                Field::Partition => write!(out, "Partition:{}", record.partition())?,
                Field::Offset => write!(out, "Offset:{}", record.offset())?,
                Field::Delivery => match delivery_count {
                    Some(count) => write!(out, "Delivery:{count}")?,
                    None => out.write_all(b"Delivery:NOT_PRESENT")?,
                },
                Field::Epoch => write!(out, "Epoch:{}", record.leader_epoch())?,
                Field::Headers if headers().next().is_none() => out.write_all(b"NO_HEADERS")?,
                Field::Headers => {
                    for (index, header) in headers().enumerate() {
                        let separator = if index == 0 { "" } else { &self.headers_separator };
                        for part in [separator.as_bytes(), header.name, b":", header.value.unwrap_or(null)] {
                            out.write_all(part)?;
                        }
                    }
                }
                Field::Key => out.write_all(json(Part::Key).or(record.key()).unwrap_or(null))?,
                Field::Value => out.write_all(json(Part::Value).or(record.value()).unwrap_or(null))?,
            }
            let is_last = index + 1 == self.fields.len();
            out.write_all(if is_last { &self.line_separator } else { &self.key_separator }.as_bytes())?;
        }
        Ok(())
    }
}

fn timestamp_type(record: &Record) -> &'static str {
    if record.has_log_append_time() { "LogAppendTime" } else { "CreateTime" }
}

pub(super) fn write_json(
    record: &Record,
    delivery_count: Option<u32>,
    decoded: &DecodedRecord,
    out: &mut impl Write,
) -> io::Result<()> {
    out.write_all(br#"{"topic":"#)?;
    write_json_bytes(Some(record.topic().as_bytes()), out)?;
    write!(
        out,
        r#","partition":{},"offset":{},"timestamp_ms":{},"timestamp_type":"{}","leader_epoch":{},"headers":["#,
        record.partition(),
        record.offset(),
        record.timestamp_ms(),
        timestamp_type(record),
        record.leader_epoch(),
    )?;
    for (index, header) in record.headers().enumerate() {
        write!(out, r#"{}{{"name":"#, if index == 0 { "" } else { "," })?;
        write_json_bytes(Some(header.name), out)?;
        out.write_all(br#","value":"#)?;
        write_json_bytes(header.value, out)?;
        out.write_all(b"}")?;
    }
    out.write_all(br#"],"key":"#)?;
    write_json_part(Part::Key, record.key(), decoded, out)?;
    out.write_all(br#","value":"#)?;
    write_json_part(Part::Value, record.value(), decoded, out)?;
    if let Some(count) = delivery_count {
        write!(out, r#","delivery_count":{count}"#)?;
    }
    out.write_all(b"}\n")
}

/// What decodes is `{"json": ...}` with its schema. What should and does not is followed by a field with the reason.
fn write_json_part(
    part: Part,
    bytes: Option<&[u8]>,
    decoded: &DecodedRecord,
    out: &mut impl Write,
) -> io::Result<()> {
    match decoded.part(part) {
        Some(Decoded { id, format: Some(format), json: Ok(json) }) => {
            match id {
                SchemaId::Id(id) => write!(out, r#"{{"schema_id":{id}"#)?,
                SchemaId::Guid(guid) => write!(out, r#"{{"schema_guid":"{guid}""#)?,
            }
            write!(out, r#","schema_type":"{format}","json":{json}}}"#)
        }
        Some(Decoded { json: Err(reason), .. }) => {
            write_json_bytes(bytes, out)?;
            write!(out, r#","{}_error":"#, part.name())?;
            write_json_bytes(Some(reason.as_bytes()), out)
        }
        _ => write_json_bytes(bytes, out),
    }
}

/// Null, a string if the bytes are UTF-8, and otherwise `{"base64": "..."}`.
fn write_json_bytes(bytes: Option<&[u8]>, out: &mut impl Write) -> io::Result<()> {
    let Some(bytes) = bytes else { return out.write_all(b"null") };
    match str::from_utf8(bytes) {
        Ok(text) => Ok(serde_json::to_writer(out, text)?),
        Err(_) => write!(out, r#"{{"base64":"{}"}}"#, Base64Display::new(bytes, &STANDARD)),
    }
}
