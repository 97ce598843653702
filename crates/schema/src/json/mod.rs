//! [JSON Schema](https://json-schema.org/specification), from draft 4 to 2020-12.
//!
//! The `jsonschema` crate is the oracle of the tests, and its parts resolve URLs and translate patterns here. Its
//! validator has no bound on its stack or its work, and rounds big numbers. Its comparison of schemas is
//! experimental, and names no rule.

mod arrange;
mod budget;
mod compare;
mod compile;
mod explain;
mod graph;
mod keywords;
mod link;
mod normalize;
mod number;
mod pattern;
mod validate;

use self::budget::Budget;
use self::graph::Graph;
use self::validate::Validator;
use crate::limits::{MAX_JSON_BYTES, MAX_SCHEMA_BYTES, MAX_VALUE_DEPTH};
use crate::tree::{Tree, shorten};
use crate::{Incompatibility, InvalidSchema, InvalidValue, Referenced};

/// Of the JSON of a schema, where one level of a type takes several.
const MAX_DOCUMENT_DEPTH: usize = 200;
/// Branches within branches can take exponential time, so a value may take this many steps for each byte,
/// besides a few passes over the schema.
const STEPS_PER_BYTE: usize = 256;

#[derive(Debug)]
pub(crate) struct JsonSchema {
    text: String,
    /// What the path of a field starts with: the title, or `$`.
    name: String,
    graph: Graph,
}

impl JsonSchema {
    pub(crate) fn parse(text: &str, references: &[Referenced<'_>]) -> Result<Self, InvalidSchema> {
        let tree = Tree::parse(text, MAX_DOCUMENT_DEPTH).map_err(InvalidSchema)?;
        let mut others = Vec::new();
        for &Referenced { name, text } in references {
            let other = Tree::parse(text, MAX_DOCUMENT_DEPTH)
                .map_err(|error| InvalidSchema(format!("in the reference `{name}`: {error}")))?;
            others.push((name, other));
        }
        let graph = compile::compile(&tree, &others).map_err(InvalidSchema)?;
        let text = tree.to_text(MAX_SCHEMA_BYTES).map_err(InvalidSchema)?;
        let name = shorten(tree.get("title").and_then(Tree::as_str).unwrap_or("$"));
        Ok(Self { text, name, graph })
    }

    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    pub(crate) fn normalized(&self) -> String {
        let mut tree = Tree::parse(&self.text, MAX_DOCUMENT_DEPTH).expect("the stored text is JSON");
        normalize::normalize(&mut tree);
        tree.to_string()
    }

    pub(crate) fn incompatibilities(&self, writer: &Self) -> Vec<Incompatibility> {
        compare::incompatibilities(self.graph.root(), writer.graph.root(), &self.name)
    }

    pub(crate) fn check(&self, bytes: &[u8]) -> Result<(), InvalidValue> {
        self.read(bytes).map(drop)
    }

    pub(crate) fn decode(&self, bytes: &[u8]) -> Result<String, InvalidValue> {
        let mut value = self.read(bytes)?;
        arrange::order_properties(&self.graph, &mut value, &self.budget(bytes.len()));
        value.to_text(MAX_JSON_BYTES).map_err(InvalidValue)
    }

    pub(crate) fn encode(&self, json: &str) -> Result<Vec<u8>, InvalidValue> {
        let mut value = parse_value(json)?;
        arrange::fill_in_defaults(&self.graph, &mut value, &self.budget(json.len()));
        let bytes = value.to_string().into_bytes();
        self.check(&bytes)?;
        Ok(bytes)
    }

    fn read(&self, bytes: &[u8]) -> Result<Tree, InvalidValue> {
        let json = str::from_utf8(bytes).map_err(|_| InvalidValue("it is not UTF-8".to_owned()))?;
        if json.starts_with('\u{feff}') {
            return Err(InvalidValue(
                "it starts with a byte order mark, which many readers refuse".to_owned(),
            ));
        }
        let value = parse_value(json)?;
        let budget = self.budget(bytes.len());
        match Validator::validate(self.graph.root(), &value, &budget) {
            Ok(Ok(())) => {}
            Ok(Err(failure)) => return Err(InvalidValue(explain::failure(&self.name, &failure))),
            Err(undecided) => return Err(InvalidValue(format!("{}: {undecided}", self.name))),
        }
        Ok(value)
    }

    fn budget(&self, value_bytes: usize) -> Budget {
        Budget::new(16 * self.graph.size() + STEPS_PER_BYTE.saturating_mul(value_bytes))
    }
}

fn parse_value(json: &str) -> Result<Tree, InvalidValue> {
    if json.len() > MAX_JSON_BYTES {
        return Err(InvalidValue(format!("it has more than {MAX_JSON_BYTES} bytes")));
    }
    Tree::parse(json, MAX_VALUE_DEPTH).map_err(InvalidValue)
}
