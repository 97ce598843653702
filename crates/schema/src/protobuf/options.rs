//! Prints options and literals. Options go in the order of their numbers, and maps in the order of their keys.

use prost_reflect::{DynamicMessage, Kind, ReflectMessage, Value};

use super::builtin;

/// Each option as `name = value`.
pub(super) fn print(options: &DynamicMessage, package: &str) -> Result<Vec<String>, String> {
    let mut printed = Vec::new();
    for set in set_fields(options)? {
        let name = if set.is_extension { extension_name(&set.name, package) } else { set.name };
        for value in values(set.value, &set.kind)? {
            printed.push(format!("{name} = {value}"));
        }
    }
    Ok(printed)
}

/// A leading dot keeps a name from being shadowed. Clients look for Confluent's own options without one.
fn extension_name(name: &str, package: &str) -> String {
    let is_shadowed = package.split('.').skip(1).any(|part| part == "confluent");
    if builtin::is_meta_option(name) && !is_shadowed { format!("({name})") } else { format!("(.{name})") }
}

struct SetField<'a> {
    name: String,
    is_extension: bool,
    kind: Kind,
    value: &'a Value,
}

fn set_fields(message: &DynamicMessage) -> Result<Vec<SetField<'_>>, String> {
    if let Some(unknown) = message.unknown_fields().next() {
        return Err(format!(
            "an option sets the field {} of {}, which none of the imports defines",
            unknown.number(),
            message.descriptor().full_name()
        ));
    }
    let fields = message.fields().map(|(field, value)| {
        let kind = field.kind();
        let name = match &kind {
            Kind::Message(group) if field.is_group() => group.name(),
            _ => field.name(),
        };
        SetField { name: name.to_owned(), is_extension: false, kind, value }
    });
    let extensions = message.extensions().map(|(extension, value)| SetField {
        name: extension.full_name().to_owned(),
        is_extension: true,
        kind: extension.kind(),
        value,
    });
    Ok(fields.chain(extensions).collect())
}

/// A literal for each element of a list or map, or the one of any other value.
fn values(value: &Value, kind: &Kind) -> Result<Vec<String>, String> {
    match (value, kind) {
        (Value::List(elements), _) => elements.iter().map(|element| literal(element, kind)).collect(),
        (Value::Map(map), Kind::Message(entry)) => {
            let mut entries: Vec<_> = map.iter().collect();
            entries.sort_by_key(|&(key, _)| key);
            let mut printed = Vec::new();
            for (key, value) in entries {
                let key = literal(&key.clone().into(), &entry.map_entry_key_field().kind())?;
                let value = literal(value, &entry.map_entry_value_field().kind())?;
                printed.push(format!("{{ key: {key}, value: {value} }}"));
            }
            Ok(printed)
        }
        _ => Ok(vec![literal(value, kind)?]),
    }
}

pub(super) fn literal(value: &Value, kind: &Kind) -> Result<String, String> {
    Ok(match value {
        Value::Bool(value) => value.to_string(),
        Value::I32(value) => value.to_string(),
        Value::I64(value) => value.to_string(),
        Value::U32(value) => value.to_string(),
        Value::U64(value) => value.to_string(),
        Value::F32(value) => format!("{value:?}").to_lowercase(),
        Value::F64(value) => format!("{value:?}").to_lowercase(),
        Value::String(value) => quote(value),
        Value::Bytes(value) => quote_bytes(value),
        Value::EnumNumber(number) => match kind.as_enum().and_then(|kind| kind.get_value(*number)) {
            Some(value) => value.name().to_owned(),
            None => number.to_string(),
        },
        Value::Message(message) => aggregate(message)?,
        Value::List(_) | Value::Map(_) => return Err("an option has a list within a list".to_owned()),
    })
}

/// Scalars repeat as a list and messages by their name, which are the forms that every client's parser knows.
fn aggregate(message: &DynamicMessage) -> Result<String, String> {
    let mut parts = Vec::new();
    for set in set_fields(message)? {
        let name = if set.is_extension { format!("[{}]", set.name) } else { set.name };
        let values = values(set.value, &set.kind)?;
        if matches!(set.value, Value::List(_)) && set.kind.as_message().is_none() {
            parts.push(format!("{name}: [{}]", values.join(", ")));
        } else {
            parts.extend(values.iter().map(|value| format!("{name}: {value}")));
        }
    }
    Ok(if parts.is_empty() { "{}".to_owned() } else { format!("{{ {} }}", parts.join(", ")) })
}

pub(super) fn quote(text: &str) -> String {
    let mut quoted = String::from('"');
    for character in text.chars() {
        if character.is_ascii() { escape(character as u8, &mut quoted) } else { quoted.push(character) }
    }
    quoted + "\""
}

fn quote_bytes(bytes: &[u8]) -> String {
    let mut quoted = String::from('"');
    for &byte in bytes {
        escape(byte, &mut quoted);
    }
    quoted + "\""
}

fn escape(byte: u8, quoted: &mut String) {
    match byte {
        b'"' => quoted.push_str("\\\""),
        b'\\' => quoted.push_str("\\\\"),
        b'\n' => quoted.push_str("\\n"),
        b'\r' => quoted.push_str("\\r"),
        b'\t' => quoted.push_str("\\t"),
        b' '..=b'~' => quoted.push(char::from(byte)),
        _ => quoted.push_str(&format!("\\{byte:03o}")),
    }
}
