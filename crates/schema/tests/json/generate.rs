//! Random schemas, changes to them, and values. All draw on the same few names and numbers, so that they meet.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::{DRAFT_4, DRAFT_2019, DRAFT_2020};

const NAMES: [&str; 3] = ["a", "b", "ab"];
const PATTERNS: [&str; 4] = ["^a", "^b", "b$", "^ab?"];
const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];

pub(crate) struct Generator {
    pub(crate) random: Rng,
    pub(crate) draft: &'static str,
}

impl Generator {
    pub(crate) fn schema(&mut self) -> Value {
        let mut schema = self.subschema(2);
        schema["$schema"] = json!(self.draft);
        schema
    }

    fn subschema(&mut self, depth: usize) -> Value {
        let mut schema = json!({});
        for _ in 0..self.random.usize(1..3) {
            self.add_keyword(&mut schema, depth);
        }
        schema
    }

    /// The schema of a property or an item, where recursion is allowed.
    fn part(&mut self, depth: usize) -> Value {
        match self.random.usize(..8) {
            0 => json!({"$ref": "#"}),
            1 | 2 if self.draft != DRAFT_4 => json!(false),
            _ => self.subschema(depth),
        }
    }

    fn add_keyword(&mut self, schema: &mut Value, depth: usize) {
        let (keyword, value) = if depth == 0 || self.random.usize(..4) == 0 {
            self.assertion()
        } else {
            self.applicator(depth - 1)
        };
        match (keyword, self.draft) {
            ("exclusiveMinimum", DRAFT_4) => {
                schema["minimum"] = value;
                schema[keyword] = json!(true);
            }
            ("prefixItems", draft) if draft != DRAFT_2020 => schema["items"] = value,
            ("dependencies", DRAFT_2019 | DRAFT_2020) => {
                let are_names = value.as_object().unwrap().values().all(Value::is_array);
                schema[if are_names { "dependentRequired" } else { "dependentSchemas" }] = value;
            }
            ("properties" | "patternProperties", _) if self.random.bool() => {
                schema[keyword] = value;
                schema["additionalProperties"] = json!(false);
            }
            ("if" | "then" | "else", _) => {
                schema[keyword] = value;
                schema[self.pick(["if", "then", "else"])] = self.subschema(0);
            }
            _ => schema[keyword] = value,
        }
    }

    fn assertion(&mut self) -> (&'static str, Value) {
        let name = self.pick(NAMES);
        match self.random.usize(..14) {
            0..3 => ("type", json!(self.pick(TYPES))),
            3 => ("type", json!([self.pick(["null", "integer", "array"]), self.pick(["string", "object"])])),
            4 => ("enum", json!([self.value(1), self.pick([7, 8])])),
            5 => ("const", self.value(0)),
            6 => (
                self.pick(["minimum", "maximum", "exclusiveMinimum"]),
                json!(self.pick([0.0, 1.0, 1.5, 2.0])),
            ),
            7 => ("multipleOf", json!(self.pick([0.5, 1.0, 2.0]))),
            8 => {
                let counts =
                    ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"];
                (self.pick(counts), json!(self.random.usize(..3)))
            }
            9 => ("pattern", json!(self.pick(PATTERNS))),
            10 => (self.pick(["minContains", "maxContains"]), json!(self.random.usize(..3))),
            11 if self.random.bool() => ("uniqueItems", json!(true)),
            11 => ("dependencies", json!({name: [self.pick(NAMES)]})),
            _ => ("required", json!([name])),
        }
    }

    fn applicator(&mut self, depth: usize) -> (&'static str, Value) {
        let name = self.pick(NAMES);
        match self.random.usize(..15) {
            0..3 => ("properties", json!({name: self.part(depth), self.pick(NAMES): self.part(depth)})),
            3 => ("patternProperties", json!({self.pick(PATTERNS): self.part(depth)})),
            4 | 5 => (self.pick(["additionalProperties", "items", "additionalItems"]), self.part(depth)),
            6 => (self.pick(["contains", "propertyNames"]), self.part(depth)),
            7 => (self.pick(["unevaluatedProperties", "unevaluatedItems"]), self.part(depth)),
            8 => ("prefixItems", (0..self.random.usize(1..3)).map(|_| self.part(depth)).collect()),
            9 => ("dependencies", json!({name: self.subschema(depth)})),
            10 | 11 => (self.pick(["not", "if", "then", "else"]), self.subschema(depth)),
            _ => {
                let branches = (0..self.random.usize(1..4)).map(|_| self.subschema(depth)).collect();
                (self.pick(["allOf", "anyOf", "oneOf"]), branches)
            }
        }
    }

    /// Makes one change, somewhere in the schema.
    pub(crate) fn change(&mut self, schema: &mut Value) {
        let Some(object) = schema.as_object_mut().filter(|object| !object.contains_key("$ref")) else {
            *schema = self.subschema(0);
            return;
        };
        let keywords: Vec<_> = object.keys().filter(|&keyword| keyword != "$schema").cloned().collect();
        let Some(keyword) = self.random.choice(keywords).filter(|_| self.random.usize(..5) > 0) else {
            return self.add_keyword(schema, 1);
        };
        match (keyword.as_str(), &mut object[&keyword], self.random.usize(..4)) {
            ("allOf" | "anyOf" | "oneOf" | "prefixItems" | "items", Value::Array(parts), 1) => {
                parts.insert(self.random.usize(..=parts.len()), self.subschema(1));
            }
            ("allOf" | "anyOf" | "oneOf" | "prefixItems" | "items", Value::Array(parts), 2..) => {
                let part = self.random.choice(parts).unwrap();
                self.change(part);
            }
            ("properties" | "patternProperties" | "dependentSchemas", Value::Object(parts), 1..) => {
                let part = self.random.choice(parts.values_mut()).unwrap();
                self.change(part);
            }
            ("const" | "dependencies" | "dependentRequired", ..) => drop(object.remove(&keyword)),
            (_, part @ Value::Object(_), 1..) => self.change(part),
            ("minimum" | "maximum", number, _) => *number = json!(self.pick([0.0, 1.0, 1.5, 2.0])),
            (_, count @ Value::Number(_), 1..) => *count = json!(self.random.usize(1..3)),
            _ => drop(object.remove(&keyword)),
        }
    }

    pub(crate) fn value(&mut self, depth: usize) -> Value {
        let count = self.random.usize(..4);
        match self.random.usize(..if depth == 0 { 5 } else { 13 }) {
            0 => json!(self.pick([None, Some(false), Some(true)])),
            1 => json!(self.random.i32(-1..4)),
            2 => json!(self.pick([0.25, 0.5, 1.5, 2.5])),
            3 | 4 => json!(self.pick(["", "a", "b", "ab", "cab"])),
            5..8 => (0..count).map(|_| self.value(depth - 1)).collect(),
            _ => (0..count)
                .map(|_| (self.pick(["a", "b", "ab", "c", "ac", "bb"]), self.value(depth - 1)))
                .collect(),
        }
    }

    fn pick<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices[self.random.usize(..N)]
    }
}
