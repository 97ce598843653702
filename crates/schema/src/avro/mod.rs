//! [Avro](https://avro.apache.org/docs/1.12.0/specification/).
//!
//! `apache-avro` is the oracle of the tests, and is not used here. It builds a tree of every value that it
//! reads, its compatibility check stops at the first fault, and its text of a schema may change between releases.

mod decimal;
mod decode;
mod encode;
mod fault;
mod parse;
mod resolution;
mod types;
mod walk;

use self::parse::Parser;
use self::types::{TypeId, Types};
use crate::limits::{MAX_SCHEMA_BYTES, MAX_VALUE_DEPTH};
use crate::tree::Tree;
use crate::{Incompatibility, InvalidSchema, InvalidValue, Referenced};

/// Each level of a value may be wrapped in the name of a union's branch, and so may the innermost scalar.
const MAX_JSON_DEPTH: usize = 2 * MAX_VALUE_DEPTH + 1;

#[derive(Debug)]
pub(crate) struct AvroSchema {
    text: String,
    types: Types,
    root: TypeId,
    pub(crate) invalid_default: Option<String>,
}

impl AvroSchema {
    pub(crate) fn parse(text: &str, references: &[Referenced<'_>]) -> Result<Self, InvalidSchema> {
        let mut parser = Parser::new();
        for (index, referenced) in references.iter().enumerate() {
            if references[..index].iter().any(|earlier| earlier.text == referenced.text) {
                continue;
            }
            parser
                .document(referenced.text)
                .map_err(|error| InvalidSchema(format!("in the reference `{}`: {error}", referenced.name)))?;
        }
        let (root, canonical) = parser.document(text).map_err(InvalidSchema)?;
        let text = canonical.to_text(MAX_SCHEMA_BYTES).map_err(InvalidSchema)?;
        Ok(Self { text, invalid_default: parser.invalid_default.take(), types: parser.into_types(), root })
    }

    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    pub(crate) fn normalized(&self) -> String {
        let mut tree = Tree::parse(&self.text, MAX_JSON_DEPTH).expect("the stored text is JSON");
        sort_aliases(&mut tree);
        tree.to_string()
    }

    pub(crate) fn incompatibilities(&self, writer: &Self) -> Vec<Incompatibility> {
        resolution::incompatibilities(self, writer)
    }

    pub(crate) fn check(&self, bytes: &[u8]) -> Result<(), InvalidValue> {
        walk::walk(&self.types, self.root, bytes, &mut walk::Discard)
            .map_err(|fault| fault.within(self.name()))
    }

    pub(crate) fn decode(&self, bytes: &[u8]) -> Result<String, InvalidValue> {
        let mut json = decode::JsonWriter::default();
        walk::walk(&self.types, self.root, bytes, &mut json).map_err(|fault| fault.within(self.name()))?;
        Ok(json.finish())
    }

    pub(crate) fn encode(&self, json: &str) -> Result<Vec<u8>, InvalidValue> {
        let value = Tree::parse(json, MAX_JSON_DEPTH).map_err(InvalidValue)?;
        let mut budget = encode::Budget::for_json(json.len());
        let bytes = encode::encode(&self.types, self.root, &value, encode::Source::Value, &mut budget)
            .map_err(|fault| fault.within(self.name()))?;
        // Defaults may have taken the value over a limit.
        self.check(&bytes)?;
        Ok(bytes)
    }

    /// What the path of a field starts with.
    fn name(&self) -> &str {
        self.types[self.root].short_name()
    }
}

/// Aliases are all that the stored text leaves in an order that means nothing.
fn sort_aliases(schema: &mut Tree) {
    match schema {
        Tree::Array(parts) => parts.iter_mut().for_each(sort_aliases),
        Tree::Object(object) => {
            for (key, value) in object.iter_mut() {
                match (key.as_str(), value) {
                    ("aliases", Tree::Array(aliases)) => {
                        aliases.sort_by(|left, right| left.as_str().cmp(&right.as_str()));
                        aliases.dedup();
                    }
                    ("type" | "fields" | "items" | "values", part) => sort_aliases(part),
                    _ => {}
                }
            }
        }
        _ => {}
    }
}
