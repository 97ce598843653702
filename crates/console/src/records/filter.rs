//! Which records a search finds. It looks at a record's bytes, and at the JSON that a schema makes of them.

use anabranch_consumer::Record;
use anabranch_registry::codec::{DecodedRecord, Part};
use memchr::memmem::Finder;
use serde_json::Value;

use super::content::{compact_json, is_json};
use crate::params::Params;

/// A record must pass each part that is given.
#[derive(Debug)]
pub(super) struct Filter {
    /// The whole key.
    key: Option<Wanted>,
    /// Anywhere in the key or the value.
    text: Option<Finder<'static>>,
    /// The same without the spaces that pages put into JSON, if it may have been copied from one.
    json: Option<Finder<'static>>,
    /// A path of names with dots between, and the whole of that field's value. With none, any but null will do.
    field: Option<(String, Option<Wanted>)>,
    /// A header's whole name, and anywhere in its value.
    header: Option<(String, Finder<'static>)>,
}

/// A value as it was typed. A string may be typed without its quotes.
#[derive(Debug)]
struct Wanted {
    text: String,
    json: Option<Value>,
}

impl Wanted {
    fn new(text: &str) -> Self {
        Self { text: text.to_owned(), json: serde_json::from_str(text).ok() }
    }

    fn is(&self, found: &Value) -> bool {
        match (found, &self.json) {
            (Value::String(text), _) if *text == self.text => true,
            (Value::Number(one), Some(Value::Number(other))) if one.is_f64() != other.is_f64() => {
                one.as_f64() == other.as_f64()
            }
            (_, wanted) => wanted.as_ref() == Some(found),
        }
    }
}

impl Filter {
    pub(super) fn new(params: &Params) -> Self {
        let given = |name| params.get(name).filter(|text| !text.is_empty());
        let finder = |text: &[u8]| Finder::new(text).into_owned();
        let header = given("header").map(|header| header.split_once('=').unwrap_or((header, "")));
        Self {
            key: given("key").map(Wanted::new),
            text: given("text").map(|text| finder(text.as_bytes())),
            json: given("text")
                .filter(|text| text.contains(['"', ',', '{', '[']) && text.contains(' '))
                .map(|text| finder(&compact_json(text.as_bytes()))),
            field: given("field").map(|field| match field.split_once('=') {
                Some((path, value)) => (path.trim().to_owned(), Some(Wanted::new(value.trim()))),
                None => (field.trim().to_owned(), None),
            }),
            header: header.map(|(name, value)| (name.to_owned(), finder(value.as_bytes()))),
        }
    }

    pub(super) fn is_given(&self) -> bool {
        self.key.is_some() || self.text.is_some() || self.field.is_some() || self.header.is_some()
    }

    /// It needs no schema, and so is asked first.
    pub(super) fn passes_headers(&self, record: &Record) -> bool {
        self.header.as_ref().is_none_or(|(name, value)| {
            record.headers().any(|header| header.name == name.as_bytes() && holds(header.value, value))
        })
    }

    pub(super) fn passes_content(&self, record: &Record, decoded: &DecodedRecord) -> bool {
        let key = decoded.json(Part::Key).map(str::as_bytes);
        let value = decoded.json(Part::Value).map(str::as_bytes);
        let shown = [value.or(record.value()), key.or(record.key())];
        self.key.as_ref().is_none_or(|wanted| {
            record.key() == Some(wanted.text.as_bytes()) || parse(key).is_some_and(|key| wanted.is(&key))
        }) && self.text.as_ref().is_none_or(|text| {
            [record.value(), record.key(), value, key].into_iter().any(|bytes| holds(bytes, text))
                || shown.into_iter().flatten().any(|bytes| self.holds_json(bytes))
        }) && self.field.as_ref().is_none_or(|(path, wanted)| {
            shown.into_iter().filter_map(parse).any(|json| has_field(&json, path, wanted.as_ref()))
        })
    }

    fn holds_json(&self, bytes: &[u8]) -> bool {
        self.json.as_ref().is_some_and(|json| is_json(bytes) && json.find(&compact_json(bytes)).is_some())
    }
}

fn holds(bytes: Option<&[u8]>, text: &Finder) -> bool {
    text.find(bytes.unwrap_or_default()).is_some()
}

fn parse(json: Option<&[u8]>) -> Option<Value> {
    serde_json::from_slice(json?).ok()
}

/// An array stands for each of its items. A name may itself have dots, as that of a branch of an Avro union does.
fn has_field(json: &Value, path: &str, wanted: Option<&Wanted>) -> bool {
    if path.is_empty() && wanted.map_or(!json.is_null(), |wanted| wanted.is(json)) {
        return true;
    }
    match json {
        Value::Array(items) => items.iter().any(|item| has_field(item, path, wanted)),
        Value::Object(fields) => fields.iter().any(|(name, field)| {
            let rest = path.strip_prefix(name.as_str());
            let rest =
                rest.and_then(|rest| if rest.is_empty() { Some(rest) } else { rest.strip_prefix('.') });
            rest.is_some_and(|rest| has_field(field, rest, wanted))
        }),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_field_is_found_by_its_path_and_its_whole_value() {
        let order = json!({
            "id": 9007199254740993_i64, "total": 2.0, "note": null, "big": "12",
            "lines": [{ "sku": "pear" }, { "sku": "fig", "tags": ["ripe"] }], "by": { "shop.Card": { "last": true } },
        });
        let has = |field: &str| {
            let (path, wanted) =
                field.split_once('=').map_or((field, None), |(path, text)| (path, Some(Wanted::new(text))));
            has_field(&order, path, wanted.as_ref())
        };
        for field in [
            "id=9007199254740993",
            "total=2",
            "note=null",
            "big=12",
            "lines.sku=\"fig\"",
            "lines.tags=ripe",
            "by.shop.Card.last=true",
            "by",
        ] {
            assert!(has(field), "{field}");
        }
        for field in ["id=9007199254740992", "lines.sku=pea", "sku=fig", "note", "i", "idx", "lines=fig"] {
            assert!(!has(field), "{field}");
        }
    }
}
