//! Encodes Protobuf's JSON mapping, and the objects that `decode` writes where that mapping has no form.

use std::collections::{BTreeMap, HashMap};

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use prost::encoding::{encode_key, encode_varint};
use prost_reflect::{DynamicMessage, Kind};
use serde_json::{Map, Value};

use super::check::MISSING;
use super::model::{Fault, Field, JsonForm, Message, Model, kind_name};
use super::wire::{TOO_DEEP, WireType};
use crate::limits::MAX_VALUE_DEPTH;

pub(super) fn encode(model: &Model, message: &Message, json: &Value) -> Result<Vec<u8>, Fault> {
    Encoder { model }.message(message, json, 1)
}

struct Encoder<'a> {
    model: &'a Model,
}

impl Encoder<'_> {
    fn message(&self, message: &Message, json: &Value, depth: usize) -> Result<Vec<u8>, Fault> {
        if depth > MAX_VALUE_DEPTH {
            return Err(TOO_DEEP.into());
        }
        let position = match (message.json_form, json) {
            (JsonForm::OnlyField, _) | (JsonForm::Value, Value::Null) => 0,
            (JsonForm::Value, Value::Number(_)) => 1,
            (JsonForm::Value, Value::String(_)) => 2,
            (JsonForm::Value, Value::Bool(_)) => 3,
            (JsonForm::Value, Value::Object(_)) => 4,
            (JsonForm::Value, Value::Array(_)) => 5,
            (JsonForm::Text, Value::String(_)) => return well_known_text(message, json),
            (JsonForm::Any, Value::Object(members)) if members.contains_key("@type") => {
                return self.any(members, depth + 1);
            }
            (_, Value::Object(members)) => return self.members(message, members, None, depth),
            (JsonForm::Text, _) => return Err(mismatch("a string", json)),
            _ => return Err(mismatch("an object", json)),
        };
        let mut bytes = Vec::new();
        self.field(&message.fields[position], json, depth, &mut bytes)?;
        Ok(bytes)
    }

    fn members(
        &self,
        message: &Message,
        members: &Map<String, Value>,
        skipped: Option<&str>,
        depth: usize,
    ) -> Result<Vec<u8>, Fault> {
        let mut given = BTreeMap::new();
        let mut chosen = HashMap::new();
        for (name, json) in members.iter().filter(|(name, _)| Some(name.as_str()) != skipped) {
            let field = find_field(message, name).ok_or_else(|| format!("there is no field {name:?}"))?;
            if json.is_null() && !self.holds_null(field) {
                continue;
            }
            if given.insert(field.number, (field, json)).is_some() {
                return Err(Fault::from("it is given under both of its names").within(&field.name));
            }
            if let Some(oneof) = &field.oneof
                && let Some(other) = chosen.insert(oneof, name)
            {
                return Err(format!("{other} and {name} are both set, and are in the oneof {oneof}").into());
            }
        }
        let missing = message.required.iter().find(|number| !given.contains_key(number));
        if let Some(field) = missing.and_then(|&number| message.field(number)) {
            return Err(Fault::from(MISSING).within(&field.name));
        }
        let mut bytes = Vec::new();
        for (field, json) in given.into_values() {
            self.field(field, json, depth, &mut bytes).map_err(|fault| fault.within(&field.name))?;
        }
        Ok(bytes)
    }

    /// Whether `null` is a value of the field. For any other, it means that the field is absent.
    fn holds_null(&self, field: &Field) -> bool {
        let is_value = self.model.type_of(field).is_some_and(|message| message.json_form == JsonForm::Value);
        !field.is_repeated() && (is_value || field.is_null_value())
    }

    fn any(&self, members: &Map<String, Value>, depth: usize) -> Result<Vec<u8>, Fault> {
        if depth > MAX_VALUE_DEPTH {
            return Err(TOO_DEEP.into());
        }
        let url = members["@type"].as_str().unwrap_or_default();
        let packed = url.rsplit_once('/').and_then(|(_, name)| self.model.find(name));
        let packed = packed.ok_or_else(|| format!("the schema and its imports have no type {url:?}"))?;
        let value = match members.get("value") {
            _ if packed.json_form == JsonForm::Object => {
                self.members(packed, members, Some("@type"), depth)?
            }
            Some(json) if members.len() == 2 => self.message(packed, json, depth)?,
            _ => return Err(format!("an Any of {url} has only \"@type\" and \"value\"").into()),
        };
        let mut bytes = Vec::new();
        put_delimited(1, url.as_bytes(), &mut bytes);
        if !value.is_empty() {
            put_delimited(2, &value, &mut bytes);
        }
        Ok(bytes)
    }

    fn field(&self, field: &Field, json: &Value, depth: usize, bytes: &mut Vec<u8>) -> Result<(), Fault> {
        if let Some(entry) = self.model.type_of(field).filter(|_| field.is_map) {
            return self.map(field, entry, json, depth + 1, bytes);
        }
        if !field.is_repeated() {
            return self.single(field, json, field.has_presence, depth, bytes);
        }
        let elements = json.as_array().ok_or_else(|| mismatch("an array", json))?;
        if !field.is_packed {
            return elements.iter().try_for_each(|element| self.single(field, element, true, depth, bytes));
        }
        let mut packed = Vec::new();
        for element in elements {
            put_number(field.wire_type, number(field, element)?, &mut packed);
        }
        if !packed.is_empty() {
            put_delimited(field.number, &packed, bytes);
        }
        Ok(())
    }

    fn map(
        &self,
        field: &Field,
        entry: &Message,
        json: &Value,
        depth: usize,
        bytes: &mut Vec<u8>,
    ) -> Result<(), Fault> {
        for (key, value) in json.as_object().ok_or_else(|| mismatch("an object", json))? {
            if depth > MAX_VALUE_DEPTH {
                return Err(TOO_DEEP.into());
            }
            let key = match (&entry.fields[0].kind, key.parse()) {
                (Kind::Bool, Ok(flag)) => Value::Bool(flag),
                _ => Value::String(key.clone()),
            };
            let mut pair = Vec::new();
            self.single(&entry.fields[0], &key, true, depth, &mut pair)?;
            self.single(&entry.fields[1], value, true, depth, &mut pair)?;
            put_delimited(field.number, &pair, bytes);
        }
        Ok(())
    }

    fn single(
        &self,
        field: &Field,
        json: &Value,
        keeps_default: bool,
        depth: usize,
        bytes: &mut Vec<u8>,
    ) -> Result<(), Fault> {
        if field.is_numeric() {
            let bits = number(field, json)?;
            if keeps_default || bits != 0 {
                encode_key(field.number, field.wire_type, bytes);
                put_number(field.wire_type, bits, bytes);
            }
            return Ok(());
        }
        let body = match (self.model.type_of(field), json) {
            (Some(message), _) => self.message(message, json, depth + 1)?,
            (None, Value::String(text)) if field.kind == Kind::String => text.clone().into_bytes(),
            (None, Value::String(text)) => {
                let standard = text.trim_end_matches('=').replace('-', "+").replace('_', "/");
                BASE64_STANDARD_NO_PAD.decode(standard).map_err(|_| mismatch("base64", json))?
            }
            (None, _) => return Err(mismatch("a string", json)),
        };
        if field.wire_type == WireType::StartGroup {
            encode_key(field.number, WireType::StartGroup, bytes);
            bytes.extend(body);
            encode_key(field.number, WireType::EndGroup, bytes);
        } else if keeps_default || !body.is_empty() {
            put_delimited(field.number, &body, bytes);
        }
        Ok(())
    }
}

fn find_field<'a>(message: &'a Message, name: &str) -> Option<&'a Field> {
    let descriptor = &message.descriptor;
    let number = match name.strip_prefix('[').and_then(|name| name.strip_suffix(']')) {
        Some(name) => {
            let extension = descriptor.parent_pool().get_extension_by_name(name)?;
            (extension.containing_message() == *descriptor).then(|| extension.number())?
        }
        None => {
            descriptor.get_field_by_name(name).or_else(|| descriptor.get_field_by_json_name(name))?.number()
        }
    };
    message.field(number)
}

fn well_known_text(message: &Message, json: &Value) -> Result<Vec<u8>, Fault> {
    match DynamicMessage::deserialize(message.descriptor.clone(), json) {
        Ok(value) => Ok(prost::Message::encode_to_vec(&value)),
        Err(_) => Err(mismatch(&format!("a {}", message.name()), json)),
    }
}

/// The bits that go on the wire.
fn number(field: &Field, json: &Value) -> Result<u64, Fault> {
    let zigzag = |number: i64| ((number << 1) ^ (number >> 63)) as u64;
    let bits = match &field.kind {
        Kind::Bool => json.as_bool().map(u64::from),
        Kind::Int32 | Kind::Sfixed32 => integer::<i32>(json).map(|number| number as u64),
        Kind::Int64 | Kind::Sfixed64 => integer::<i64>(json).map(|number| number as u64),
        Kind::Uint32 | Kind::Fixed32 => integer::<u32>(json).map(u64::from),
        Kind::Uint64 | Kind::Fixed64 => integer::<u64>(json),
        Kind::Sint32 => integer::<i32>(json).map(|number| zigzag(number.into())),
        Kind::Sint64 => integer::<i64>(json).map(zigzag),
        Kind::Double => float(json).map(f64::to_bits),
        Kind::Float => float(json)
            .filter(|&wide| (wide as f32).is_finite() == wide.is_finite())
            .map(|wide| (wide as f32).to_bits().into()),
        Kind::Enum(kind) => match json {
            Value::Null if field.is_null_value() => Some(0),
            Value::String(name) => kind.get_value_by_name(name).map(|value| value.number() as u64),
            _ => integer::<i32>(json).map(|number| number as u64),
        },
        Kind::String | Kind::Bytes | Kind::Message(_) => None,
    };
    bits.ok_or_else(|| mismatch(&format!("a value of {}", kind_name(&field.kind)), json))
}

fn integer<T: TryFrom<i128>>(json: &Value) -> Option<T> {
    let exact = match json {
        Value::Number(number) => number.as_i128(),
        Value::String(text) => text.parse().ok(),
        _ => None,
    };
    // As in 1e3. From 2^53 on, digits may have been lost.
    let is_exact = |wide: &f64| wide.fract() == 0.0 && wide.abs() < (1u64 << 53) as f64;
    exact.or_else(|| float(json).filter(is_exact).map(|wide| wide as i128))?.try_into().ok()
}

fn float(json: &Value) -> Option<f64> {
    match json.as_str() {
        Some("NaN") => Some(f64::NAN),
        Some("Infinity") => Some(f64::INFINITY),
        Some("-Infinity") => Some(f64::NEG_INFINITY),
        Some(text) => text.parse().ok().filter(|number: &f64| number.is_finite()),
        None => json.as_f64(),
    }
}

fn put_number(wire_type: WireType, bits: u64, bytes: &mut Vec<u8>) {
    match wire_type {
        WireType::ThirtyTwoBit => bytes.extend((bits as u32).to_le_bytes()),
        WireType::SixtyFourBit => bytes.extend(bits.to_le_bytes()),
        _ => encode_varint(bits, bytes),
    }
}

fn put_delimited(number: u32, body: &[u8], bytes: &mut Vec<u8>) {
    encode_key(number, WireType::LengthDelimited, bytes);
    encode_varint(body.len() as u64, bytes);
    bytes.extend(body);
}

fn mismatch(expected: &str, found: &Value) -> Fault {
    let found = match found {
        Value::Array(_) => "an array".to_owned(),
        Value::Object(_) => "an object".to_owned(),
        Value::String(text) if text.len() > 64 => "a long string".to_owned(),
        _ => found.to_string(),
    };
    format!("expected {expected}, and found {found}").into()
}
