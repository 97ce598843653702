//! Random schemas, changes to them, and data. None of it uses the code under test.

use std::collections::HashSet;

use apache_avro::types::Value as Datum;
use fastrand::Rng;
use serde_json::{Value, json};

const PRIMITIVES: [&str; 8] = ["null", "boolean", "int", "long", "float", "double", "bytes", "string"];

pub(crate) struct Generator(pub(crate) Rng);

impl Generator {
    /// A record that may refer to itself.
    pub(crate) fn schema(&mut self) -> Value {
        let mut top = self.record(2);
        top["name"] = json!("Top");
        if self.0.bool() {
            let next = json!({"name": "next", "type": ["null", "Top"]});
            top["fields"].as_array_mut().unwrap().push(next);
        }
        top
    }

    fn name(&mut self) -> String {
        format!("n{}", self.0.u32(..))
    }

    fn any(&mut self, depth: usize) -> Value {
        match self.0.usize(..if depth == 0 { 5 } else { 11 }) {
            0..3 => json!(self.0.choice(PRIMITIVES)),
            3 => json!({"type": "enum", "name": self.name(), "symbols": ["A", "B", "C"]}),
            4 => json!({"type": "fixed", "name": self.name(), "size": self.0.usize(1..4)}),
            5 => json!({"type": "array", "items": self.any(depth - 1)}),
            6 => json!({"type": "map", "values": self.any(depth - 1)}),
            7 | 8 => self.record(depth - 1),
            _ => union((0..3).map(|_| self.any(depth - 1)).collect()),
        }
    }

    fn record(&mut self, depth: usize) -> Value {
        let fields: Vec<_> = (0..self.0.usize(1..4)).map(|_| self.field(depth)).collect();
        json!({"type": "record", "name": self.name(), "fields": fields})
    }

    fn field(&mut self, depth: usize) -> Value {
        json!({"name": self.name(), "type": self.any(depth)})
    }

    /// Makes one change, somewhere in the schema. It renames no field, since the oracle's reader ignores aliases.
    pub(crate) fn change(&mut self, schema: &mut Value) {
        if let Some(fields) = schema.get_mut("fields").and_then(Value::as_array_mut) {
            let index = self.0.usize(..fields.len());
            match self.0.usize(..10) {
                0 => fields.push(self.field(0)),
                1 => fields.push(json!({"name": self.name(), "type": "int", "default": 1})),
                2 if fields.len() > 1 => drop(fields.remove(index)),
                3 => fields.reverse(),
                _ if fields[index].get("default").is_some() => {}
                _ => self.change(&mut fields[index]["type"]),
            }
            return;
        }
        match (schema["type"].as_str(), self.0.usize(..4)) {
            _ if schema.is_array() => {
                let mut branches = schema.as_array().unwrap().clone();
                self.0.shuffle(&mut branches);
                branches.truncate(self.0.usize(1..4));
                branches.push(self.any(0));
                *schema = union(branches);
            }
            (_, 0) => *schema = union(vec![self.any(0), schema.take()]),
            (Some("array"), _) => self.change(&mut schema["items"]),
            (Some("map"), _) => self.change(&mut schema["values"]),
            (Some("fixed"), _) => schema["size"] = json!(self.0.usize(1..4)),
            (Some("enum"), 1) => schema["symbols"] = json!(["D", "C", "B", "A"]),
            (Some("enum"), choice) => {
                schema["symbols"] = json!(["B", "A"]);
                if choice == 2 {
                    schema["default"] = json!("A");
                }
            }
            _ => *schema = json!(self.0.choice(PRIMITIVES)),
        }
    }

    pub(crate) fn datum(&mut self, schema: &Value, top: &Value) -> Datum {
        if let Value::Array(branches) = schema {
            let index = self.0.usize(..branches.len());
            return Datum::Union(index as u32, Box::new(self.datum(&branches[index], top)));
        }
        let count = self.0.usize(..3);
        match schema.as_str().or(schema["type"].as_str()).unwrap() {
            "null" => Datum::Null,
            "boolean" => Datum::Boolean(self.0.bool()),
            "int" => Datum::Int(self.0.i32(..) >> self.0.u32(..32)),
            "long" => Datum::Long(self.0.i64(..) >> self.0.u32(..64)),
            "float" => Datum::Float(self.real() as f32),
            "double" => Datum::Double(self.real()),
            "string" => Datum::String(self.text()),
            // The specification promotes bytes to a string, which works only for UTF-8.
            "bytes" => Datum::Bytes(self.text().into_bytes()),
            "fixed" => {
                let size = schema["size"].as_u64().unwrap() as usize;
                Datum::Fixed(size, (0..size).map(|_| self.0.u8(..)).collect())
            }
            "enum" => {
                let index = self.0.usize(..schema["symbols"].as_array().unwrap().len());
                Datum::Enum(index as u32, schema["symbols"][index].as_str().unwrap().to_owned())
            }
            "array" => Datum::Array((0..count).map(|_| self.datum(&schema["items"], top)).collect()),
            "map" => {
                Datum::Map((0..count).map(|_| (self.text(), self.datum(&schema["values"], top))).collect())
            }
            "record" => {
                let fields = schema["fields"].as_array().unwrap().iter();
                let field = |field: &Value| {
                    (field["name"].as_str().unwrap().to_owned(), self.datum(&field["type"], top))
                };
                Datum::Record(fields.map(field).collect())
            }
            _ => self.datum(top, top),
        }
    }

    fn real(&mut self) -> f64 {
        let ordinary = (self.0.f64() - 0.5) * 10f64.powi(self.0.i32(-30..30));
        self.0.choice([ordinary, ordinary, -0.0, 1.0, f64::NAN, f64::INFINITY]).unwrap()
    }

    /// Some could be taken for the name of a branch, a symbol or a number.
    fn text(&mut self) -> String {
        self.0.choice(["", "A", "NaN", "map", "null", "string", "\"\\\n\u{1}é😀"]).unwrap().to_owned()
    }
}

/// Leaves out the branches that a union may not have.
fn union(mut branches: Vec<Value>) -> Value {
    let mut names = HashSet::new();
    branches.retain(|branch| {
        let name = branch.get("name").or(branch.get("type")).unwrap_or(branch);
        !branch.is_array() && names.insert(name.to_string())
    });
    if branches.is_empty() { json!("null") } else { Value::Array(branches) }
}
