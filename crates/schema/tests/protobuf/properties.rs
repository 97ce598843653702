//! Random schemas, changes and data. `prost-reflect` writes the data, and is the second opinion on reading it.

use anabranch_schema::Schema;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use fastrand::Rng;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, Kind, MessageDescriptor, Value};

use crate::{first, parse, proto2, proto3};

const TYPES: [&str; 18] = [
    "double", "float", "int32", "int64", "uint32", "uint64", "sint32", "sint64", "fixed32", "fixed64",
    "sfixed32", "sfixed64", "bool", "string", "bytes", "E", "M0", "M1",
];

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Absent,
    Plain,
    Optional,
    Required,
    Repeated,
    Map,
    Group,
    Oneof(u8),
}

#[derive(Clone)]
struct Sketch {
    is_proto3: bool,
    messages: [[(Shape, &'static str); 5]; 2],
}

fn shape(random: &mut Rng) -> Shape {
    use Shape::*;
    let shapes = [Absent, Plain, Optional, Required, Repeated, Map, Group, Oneof(0), Oneof(0), Oneof(1)];
    shapes[random.usize(..shapes.len())]
}

fn kind(random: &mut Rng) -> &'static str {
    let start = if random.bool() { 0 } else { 13 };
    TYPES[random.usize(start..TYPES.len())]
}

impl Sketch {
    fn new(random: &mut Rng) -> Self {
        let messages = [(); 2].map(|()| [(); 5].map(|()| (shape(random), kind(random))));
        Self { is_proto3: random.bool(), messages }
    }

    fn changed(&self, random: &mut Rng) -> Self {
        let mut changed = self.clone();
        for _ in 0..random.usize(1..3) {
            let field = &mut changed.messages[random.usize(..2)][random.usize(..5)];
            match random.u8(..9) {
                0 => changed.is_proto3 ^= true,
                1..5 => field.0 = shape(random),
                _ => field.1 = kind(random),
            }
        }
        changed
    }

    fn schema(&self) -> Schema {
        let mut text = "enum E { A = 0; B = 1; }".to_owned();
        for (index, fields) in self.messages.iter().enumerate() {
            text += &format!("message M{index} {{");
            let mut oneofs = [String::new(), String::new()];
            for (number, &(shape, kind)) in (1..).zip(fields) {
                let field = format!("{kind} f{number} = {number};");
                text += &match shape {
                    Shape::Absent => format!("message Spacer{number} {{}}"),
                    Shape::Plain if self.is_proto3 => field,
                    Shape::Required if !self.is_proto3 && !kind.starts_with('M') => {
                        format!("required {field}")
                    }
                    Shape::Group if !self.is_proto3 => {
                        format!("repeated group F{number} = {number} {{ optional {field} }}")
                    }
                    Shape::Repeated => format!("repeated {field}"),
                    Shape::Map => format!("map<sint32, {kind}> f{number} = {number};"),
                    Shape::Oneof(oneof) => {
                        oneofs[usize::from(oneof)] += &field;
                        continue;
                    }
                    _ => format!("optional {field}"),
                };
            }
            for (index, fields) in oneofs.iter().enumerate().filter(|(_, fields)| !fields.is_empty()) {
                text += &format!("oneof o{index} {{ {fields} }}");
            }
            text += "}";
        }
        parse(&if self.is_proto3 { proto3(&text) } else { proto2(&text) })
    }
}

fn descriptor(schema: &Schema) -> MessageDescriptor {
    let file = BASE64_STANDARD.decode(schema.serialized().expect("Protobuf has one")).expect("base64");
    let mut pool = DescriptorPool::new();
    pool.decode_file_descriptor_proto(file.as_slice()).expect("a valid file");
    pool.get_message_by_name("M0").expect("every sketch has it")
}

fn message(descriptor: &MessageDescriptor, depth: usize, random: &mut Rng) -> DynamicMessage {
    let mut message = DynamicMessage::new(descriptor.clone());
    for field in descriptor.fields() {
        if !field.is_required() && (depth == 0 || random.u8(..3) == 0) {
            continue;
        }
        let mut one = |kind| value(kind, depth.saturating_sub(1), random);
        let value = match field.kind() {
            Kind::Message(entry) if field.is_map() => {
                let key = one(Kind::Sint32).into_map_key().expect("a number");
                Value::Map([(key, one(entry.map_entry_value_field().kind()))].into())
            }
            kind if field.is_list() => Value::List(vec![one(kind.clone()), one(kind)]),
            kind => one(kind),
        };
        message.set_field(&field, value);
    }
    message
}

fn value(kind: Kind, depth: usize, random: &mut Rng) -> Value {
    let bits = random.i64(..) >> random.u32(..64);
    match kind {
        Kind::Double => Value::F64(bits as f64 / 7.0),
        Kind::Float => Value::F32(bits as f32 / 7.0),
        Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => Value::I32(bits as i32),
        Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 => Value::I64(bits),
        Kind::Uint32 | Kind::Fixed32 => Value::U32(bits as u32),
        Kind::Uint64 | Kind::Fixed64 => Value::U64(bits as u64),
        Kind::Bool => Value::Bool(random.bool()),
        Kind::String => Value::String(format!("\"{}{{", random.char(..))),
        Kind::Bytes => Value::Bytes(bits.to_le_bytes().to_vec().into()),
        Kind::Enum(_) => Value::EnumNumber(random.i32(0..2)),
        Kind::Message(descriptor) => Value::Message(message(&descriptor, depth, random)),
    }
}

#[test]
fn a_compatible_reader_decodes_all_data_of_the_writer() {
    let mut passed = 0;
    let mut refused = 0;
    for seed in 0..500 {
        let random = &mut Rng::with_seed(seed);
        let sketch = Sketch::new(random);
        let writer = sketch.schema();
        let reader = sketch.changed(random).schema();
        if !reader.incompatibilities(&writer).is_empty() {
            refused += 1;
            continue;
        }
        passed += usize::from(reader.text() != writer.text());
        let written = descriptor(&writer);
        let read = descriptor(&reader);
        for _ in 0..8 {
            let bytes = message(&written, 3, random).encode_to_vec();
            reader.decode(first(&bytes)).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
            DynamicMessage::decode(read.clone(), bytes.as_slice()).unwrap();
        }
    }
    assert!(passed >= 50 && refused >= 50, "{passed} passed, and {refused} were refused");
}

#[test]
fn every_form_of_a_schema_gives_the_same_text() {
    for seed in 0..100 {
        let schema = Sketch::new(&mut Rng::with_seed(seed)).schema();
        assert_eq!(parse(schema.text()).text(), schema.text());
        assert_eq!(parse(&schema.serialized().unwrap()).text(), schema.text());
        assert_eq!(parse(&schema.normalized()).normalized(), schema.normalized());
        assert_eq!(schema.incompatibilities(&schema), []);
    }
}

#[test]
fn json_stands_for_the_same_value_here_and_in_the_library() {
    for seed in 0..150 {
        let random = &mut Rng::with_seed(seed);
        let schema = Sketch::new(random).schema();
        let descriptor = descriptor(&schema);
        let value = message(&descriptor, 3, random);
        let value = DynamicMessage::decode(descriptor.clone(), value.encode_to_vec().as_slice()).unwrap();
        let json = schema.decode(first(&value.encode_to_vec())).unwrap();
        let parsed =
            DynamicMessage::deserialize(descriptor.clone(), &mut serde_json::Deserializer::from_str(&json));
        assert_eq!(parsed.unwrap().encode_to_vec(), value.encode_to_vec(), "seed {seed}: {json}");
        for json in [json, serde_json::to_string(&value).unwrap()] {
            let bytes = schema.encode(&json, &[0]).unwrap();
            let again = DynamicMessage::decode(descriptor.clone(), bytes.as_slice()).unwrap();
            assert_eq!(again, value, "seed {seed}: {json}");
        }
    }
}

#[test]
fn check_and_decode_agree_on_damaged_bytes() {
    let mut passed = 0;
    let mut refused = 0;
    for seed in 0..100 {
        let random = &mut Rng::with_seed(seed);
        let schema = Sketch::new(random).schema();
        let descriptor = descriptor(&schema);
        let intact = message(&descriptor, 3, random).encode_to_vec();
        for _ in 0..intact.len().min(40) {
            let mut bytes = intact.clone();
            let position = random.usize(..bytes.len());
            if random.bool() {
                bytes[position] = random.u8(..)
            } else {
                bytes.truncate(position)
            }
            let decoded = schema.decode(first(&bytes));
            assert_eq!(schema.check(first(&bytes)).is_ok(), decoded.is_ok(), "seed {seed}");
            let Ok(json) = decoded else {
                refused += 1;
                continue;
            };
            passed += 1;
            serde_json::from_str::<serde_json::Value>(&json).unwrap();
            DynamicMessage::decode(descriptor.clone(), bytes.as_slice()).unwrap();
        }
    }
    assert!(passed >= 300 && refused >= 300, "{passed} passed, and {refused} were refused");
}
