//! Writes a checked payload in Protobuf's [JSON mapping](https://protobuf.dev/programming-guides/json/).
//!
//! A well-known type whose value has no special form, such as an `Any` of a type that the schema lacks, is written
//! as an object of its fields.

use std::collections::{BTreeMap, HashMap};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use prost_reflect::{DynamicMessage, Kind};
use serde::Serialize;

use super::check::{self, NOT_UTF8};
use super::model::{Fault, Field, JsonForm, Message, Model};
use super::wire::{Raw, Reader, WireType};
use crate::limits::MAX_JSON_BYTES;

pub(super) fn decode(model: &Model, message: &Message, bytes: &[u8]) -> Result<String, Fault> {
    let mut writer = Writer { model, json: String::new() };
    writer.message(message, &[Raw::Bytes(bytes)], 1)?;
    Ok(writer.json)
}

/// Every occurrence of each field, by its number.
type Fields<'a> = BTreeMap<u32, Vec<Raw<'a>>>;

/// A message may come in several parts, which merge. Of a oneof, the member that comes last stays.
fn gather<'a>(message: &Message, parts: &[Raw<'a>], depth: usize) -> Result<Fields<'a>, Fault> {
    let mut fields = Fields::new();
    let mut chosen = HashMap::new();
    for part in parts {
        let mut reader = Reader(part.bytes());
        while !reader.0.is_empty() {
            let (number, wire_type) = reader.tag()?;
            let value = reader.value(number, wire_type, depth)?;
            let Some(field) = message.field(number) else { continue };
            if let Some(oneof) = &field.oneof
                && let Some(earlier) = chosen.insert(oneof, number)
                && earlier != number
            {
                fields.remove(&earlier);
            }
            fields.entry(number).or_default().push(value);
        }
    }
    Ok(fields)
}

fn occurrences<'a, 'b>(fields: &'b Fields<'a>, number: u32) -> &'b [Raw<'a>] {
    fields.get(&number).map_or(&[], Vec::as_slice)
}

/// The last value wins, and zero bits are the default of every type.
fn last<'a>(values: &[Raw<'a>]) -> Raw<'a> {
    values.last().copied().unwrap_or(Raw::Number(0))
}

struct Writer<'a> {
    model: &'a Model,
    json: String,
}

impl Writer<'_> {
    fn message(&mut self, message: &Message, parts: &[Raw<'_>], depth: usize) -> Result<(), Fault> {
        let fields = gather(message, parts, depth)?;
        match message.json_form {
            JsonForm::Object => {}
            JsonForm::Text => {
                if let Some(text) = well_known_text(message, parts) {
                    return self.push(&text);
                }
            }
            JsonForm::OnlyField => return self.field(&message.fields[0], occurrences(&fields, 1), depth),
            JsonForm::Value => {
                return match message.fields.iter().find(|field| fields.contains_key(&field.number)) {
                    Some(field) => self.field(field, occurrences(&fields, field.number), depth),
                    None => self.push("null"),
                };
            }
            JsonForm::Any => {
                let url = last(occurrences(&fields, 1));
                let value = last(occurrences(&fields, 2));
                if let Some(packed) = packed_type(self.model, url, value, depth) {
                    return self.any(url, packed, value, depth + 1);
                }
            }
        }
        self.push("{")?;
        self.members(message, fields, depth)?;
        self.push("}")
    }

    fn members(&mut self, message: &Message, mut fields: Fields<'_>, depth: usize) -> Result<(), Fault> {
        for &number in &message.implicit {
            fields.entry(number).or_default();
        }
        for (number, values) in fields {
            let Some(field) = message.field(number) else { continue };
            self.separate();
            self.serialize(&field.name)?;
            self.push(":")?;
            self.field(field, &values, depth)?;
        }
        Ok(())
    }

    fn any(&mut self, url: Raw<'_>, packed: &Message, value: Raw<'_>, depth: usize) -> Result<(), Fault> {
        self.push("{\"@type\":")?;
        self.serialize(&String::from_utf8_lossy(url.bytes()))?;
        if packed.json_form == JsonForm::Object {
            self.members(packed, gather(packed, &[value], depth)?, depth)?;
        } else {
            self.push(",\"value\":")?;
            self.message(packed, &[value], depth)?;
        }
        self.push("}")
    }

    fn field(&mut self, field: &Field, values: &[Raw<'_>], depth: usize) -> Result<(), Fault> {
        if let Some(entry) = self.model.type_of(field).filter(|_| field.is_map) {
            return self.map(entry, values, depth + 1);
        }
        if !field.is_repeated() {
            return self.single(field, values, depth);
        }
        self.push("[")?;
        for &value in values {
            if let Raw::Bytes(packed) = value
                && field.is_numeric()
            {
                let mut reader = Reader(packed);
                while !reader.0.is_empty() {
                    self.separate();
                    self.single(field, &[reader.value(field.number, field.wire_type, depth)?], depth)?;
                }
            } else {
                self.separate();
                self.single(field, &[value], depth)?;
            }
        }
        self.push("]")
    }

    /// Keys keep the order in which they first come, and the last value of each wins.
    fn map(&mut self, entry: &Message, entries: &[Raw<'_>], depth: usize) -> Result<(), Fault> {
        let mut positions = HashMap::new();
        let mut distinct = Vec::new();
        for &raw in entries {
            let key = last(occurrences(&gather(entry, &[raw], depth)?, 1));
            let key = scalar(&entry.fields[0], key)?;
            let key = if key.starts_with('"') { key } else { format!("\"{key}\"") };
            let position = *positions.entry(key.clone()).or_insert(distinct.len());
            match distinct.get_mut(position) {
                Some(earlier) => *earlier = (key, raw),
                None => distinct.push((key, raw)),
            }
        }
        self.push("{")?;
        for (key, raw) in distinct {
            self.separate();
            self.push(&key)?;
            self.push(":")?;
            self.single(&entry.fields[1], occurrences(&gather(entry, &[raw], depth)?, 2), depth)?;
        }
        self.push("}")
    }

    fn single(&mut self, field: &Field, values: &[Raw<'_>], depth: usize) -> Result<(), Fault> {
        match self.model.type_of(field) {
            Some(message) => self.message(message, values, depth + 1),
            None => self.push(&scalar(field, last(values))?),
        }
    }

    fn separate(&mut self) {
        if !self.json.ends_with(['{', '[']) {
            self.json.push(',');
        }
    }

    fn serialize(&mut self, value: &impl Serialize) -> Result<(), Fault> {
        self.push(&to_json(value))
    }

    fn push(&mut self, text: &str) -> Result<(), Fault> {
        if self.json.len() + text.len() > MAX_JSON_BYTES {
            return Err(format!("as JSON, it has more than the limit of {MAX_JSON_BYTES} bytes").into());
        }
        self.json.push_str(text);
        Ok(())
    }
}

/// The type of the message in an `Any`, if the schema has it and the message is one.
fn packed_type<'a>(model: &'a Model, url: Raw<'_>, value: Raw<'_>, depth: usize) -> Option<&'a Message> {
    let (_, name) = str::from_utf8(url.bytes()).ok()?.rsplit_once('/')?;
    let message = model.find(name)?;
    check::check(model, message, value.bytes(), depth + 1).is_ok().then_some(message)
}

fn well_known_text(message: &Message, parts: &[Raw<'_>]) -> Option<String> {
    let mut value = DynamicMessage::new(message.descriptor.clone());
    for part in parts {
        // An unknown group would be read by the library's recursion, on top of ours.
        let mut reader = Reader(part.bytes());
        while !reader.0.is_empty() {
            let (number, wire_type) = reader.tag().ok().filter(|tag| tag.1 != WireType::StartGroup)?;
            reader.value(number, wire_type, 1).ok()?;
        }
        prost::Message::merge(&mut value, part.bytes()).ok()?;
    }
    // The library adds these two without a check for overflow or for their range.
    let number = |name| value.get_field_by_name(name);
    let seconds = number("seconds").and_then(|seconds| seconds.as_i64()).unwrap_or(0);
    let nanos = number("nanos").and_then(|nanos| nanos.as_i32()).unwrap_or(0);
    if seconds.unsigned_abs() > 315_576_000_000 || nanos.unsigned_abs() > 999_999_999 {
        return None;
    }
    let text = serde_json::to_value(&value).ok()?;
    let again = DynamicMessage::deserialize(message.descriptor.clone(), &text).ok()?;
    again.fields().eq(value.fields()).then(|| text.to_string())
}

fn scalar(field: &Field, value: Raw<'_>) -> Result<String, Fault> {
    let bits = value.number();
    let unzigzag = |bits: u64| (bits >> 1) as i64 ^ -((bits & 1) as i64);
    Ok(match &field.kind {
        Kind::Bool => (bits != 0).to_string(),
        Kind::Int32 | Kind::Sfixed32 => (bits as i32).to_string(),
        Kind::Uint32 | Kind::Fixed32 => (bits as u32).to_string(),
        Kind::Sint32 => unzigzag(u64::from(bits as u32)).to_string(),
        Kind::Int64 | Kind::Sfixed64 => format!("\"{}\"", bits as i64),
        Kind::Uint64 | Kind::Fixed64 => format!("\"{bits}\""),
        Kind::Sint64 => format!("\"{}\"", unzigzag(bits)),
        Kind::Float => float(f32::from_bits(bits as u32)),
        Kind::Double => float(f64::from_bits(bits)),
        Kind::String => to_json(&str::from_utf8(value.bytes()).map_err(|_| NOT_UTF8)?),
        Kind::Bytes | Kind::Message(_) => format!("\"{}\"", BASE64_STANDARD.encode(value.bytes())),
        Kind::Enum(_) if field.is_null_value() && bits == 0 => "null".to_owned(),
        Kind::Enum(kind) => match kind.get_value(bits as i32) {
            Some(named) => format!("\"{}\"", named.name()),
            None => (bits as i32).to_string(),
        },
    })
}

fn float(number: impl Into<f64> + Serialize + Copy) -> String {
    match number.into() {
        f64::INFINITY => "\"Infinity\"".to_owned(),
        f64::NEG_INFINITY => "\"-Infinity\"".to_owned(),
        wide if wide.is_nan() => "\"NaN\"".to_owned(),
        _ => to_json(&number),
    }
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("strings and numbers are JSON")
}
