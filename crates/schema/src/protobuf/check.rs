//! Checks a payload in one pass. It allocates only for a message with more than 64 required fields.

use prost_reflect::{Kind, Syntax};

use super::model::{Fault, Field, Message, Model, kind_name};
use super::wire::{Reader, STRAY_END, TOO_DEEP, TRUNCATED, WireType};
use crate::limits::MAX_VALUE_DEPTH;

pub(super) const NOT_UTF8: &str = "the string is not UTF-8";
pub(super) const MISSING: &str = "the required field is missing";

/// The `depth` of a payload's own message is 1.
pub(super) fn check(model: &Model, message: &Message, bytes: &[u8], depth: usize) -> Result<(), Fault> {
    check_fields(model, message, &mut Reader(bytes), None, depth)
}

/// Reads to the end of the bytes, or to that of the group with the given number.
fn check_fields(
    model: &Model,
    message: &Message,
    reader: &mut Reader<'_>,
    group: Option<u32>,
    depth: usize,
) -> Result<(), Fault> {
    if depth > MAX_VALUE_DEPTH {
        return Err(TOO_DEEP.into());
    }
    let mut few = [false; 64];
    let mut many;
    let seen = match few.get_mut(..message.required.len()) {
        Some(few) => few,
        None => {
            many = vec![false; message.required.len()];
            &mut many[..]
        }
    };
    while group.is_some() || !reader.0.is_empty() {
        let (number, wire_type) = reader.tag()?;
        if wire_type == WireType::EndGroup {
            if group == Some(number) {
                break;
            }
            return Err(STRAY_END.into());
        }
        let Some(field) = message.field(number) else {
            reader.value(number, wire_type, depth)?;
            continue;
        };
        let value = Reader(reader.0);
        check_field(model, field, reader, wire_type, depth).map_err(|fault| fault.within(&field.name))?;
        if let Ok(position) = message.required.binary_search(&number) {
            check_required(field, value).map_err(|fault| fault.within(&field.name))?;
            seen[position] = true;
        }
    }
    let missing = seen.iter().position(|&is_seen| !is_seen);
    match missing.and_then(|position| message.field(message.required[position])) {
        Some(field) => Err(Fault::from(MISSING).within(&field.name)),
        None => Ok(()),
    }
}

/// A reader drops a value that a proto2 enum lacks, and would then miss the field.
fn check_required(field: &Field, mut value: Reader<'_>) -> Result<(), Fault> {
    let Kind::Enum(kind) = &field.kind else { return Ok(()) };
    let number = value.varint()? as i32;
    if kind.parent_file().syntax() == Syntax::Proto2 && kind.get_value(number).is_none() {
        return Err(format!("the field is required, and its enum has no value {number}").into());
    }
    Ok(())
}

#[inline]
fn check_field(
    model: &Model,
    field: &Field,
    reader: &mut Reader<'_>,
    wire_type: WireType,
    depth: usize,
) -> Result<(), Fault> {
    if wire_type != field.wire_type {
        if wire_type == WireType::LengthDelimited && field.is_repeated() && field.is_numeric() {
            return Ok(check_packed(reader.delimited()?, field.wire_type)?);
        }
        return Err(
            format!("the wire type {} does not fit {}", wire_type as u8, kind_name(&field.kind)).into()
        );
    }
    match model.type_of(field) {
        Some(group) if wire_type == WireType::StartGroup => {
            check_fields(model, group, reader, Some(field.number), depth + 1)
        }
        Some(message) => check(model, message, reader.delimited()?, depth + 1),
        None => {
            let value = reader.value(field.number, wire_type, depth)?;
            if matches!(field.kind, Kind::String) && str::from_utf8(value.bytes()).is_err() {
                return Err(NOT_UTF8.into());
            }
            Ok(())
        }
    }
}

fn check_packed(bytes: &[u8], element: WireType) -> Result<(), &'static str> {
    let width = match element {
        WireType::ThirtyTwoBit => 4,
        WireType::SixtyFourBit => 8,
        _ => {
            let mut reader = Reader(bytes);
            while !reader.0.is_empty() {
                reader.varint()?;
            }
            return Ok(());
        }
    };
    if bytes.len().is_multiple_of(width) { Ok(()) } else { Err(TRUNCATED) }
}
