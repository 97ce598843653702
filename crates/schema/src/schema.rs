//! What is the same for a schema of any format.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::avro::AvroSchema;
use crate::json::JsonSchema;
use crate::limits::{MAX_INCOMPATIBILITIES, MAX_REFERENCES, MAX_RESOLVED_BYTES, MAX_SCHEMA_BYTES};
use crate::protobuf::ProtobufSchema;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Format {
    #[default]
    Avro,
    Protobuf,
    Json,
}

impl Format {
    pub const ALL: [Self; 3] = [Self::Avro, Self::Json, Self::Protobuf];

    /// Its `schemaType` in the REST API.
    pub fn name(self) -> &'static str {
        match self {
            Self::Avro => "AVRO",
            Self::Protobuf => "PROTOBUF",
            Self::Json => "JSON",
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

/// A schema that another refers to.
#[derive(Debug, Clone, Copy)]
pub struct Referenced<'a> {
    /// What the other calls it: an Avro type's full name, the path of a Protobuf import, or the URL in a `$ref`.
    pub name: &'a str,
    pub text: &'a str,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidSchema(pub String);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidValue(pub String);

/// One reason why a reader's schema cannot read what a writer's allows.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Incompatibility {
    /// Confluent's name for the rule where it has one, such as `READER_FIELD_MISSING_DEFAULT_VALUE`.
    pub rule: &'static str,
    /// The field, by its names from the top, such as `Order.customer.email`.
    pub path: String,
    /// A sentence that speaks of "the reader" and "the writer", since either may be the newer.
    pub description: String,
}

/// An encoded value or key, without the id of its schema.
#[derive(Debug, Clone, Copy)]
pub struct Payload<'a> {
    /// Which message of a Protobuf schema it is: `[0]` is the first, and `[1, 0]` the first within the second.
    /// Other formats ignore it.
    pub message: &'a [i32],
    pub bytes: &'a [u8],
}

/// A schema that has been parsed together with all that it refers to.
#[derive(Debug)]
pub struct Schema(Parsed);

#[derive(Debug)]
enum Parsed {
    Avro(Box<AvroSchema>),
    Protobuf(Box<ProtobufSchema>),
    Json(Box<JsonSchema>),
}

impl Schema {
    /// `references` has every schema that this one refers to, directly or not, each after those that it needs.
    /// A Protobuf schema may be text, or a `FileDescriptorProto` in base64.
    pub fn parse(format: Format, text: &str, references: &[Referenced<'_>]) -> Result<Self, InvalidSchema> {
        check_size(text, references)?;
        Ok(Self(match format {
            Format::Avro => Parsed::Avro(Box::new(AvroSchema::parse(text, references)?)),
            Format::Protobuf => Parsed::Protobuf(Box::new(ProtobufSchema::parse(text, references)?)),
            Format::Json => Parsed::Json(Box::new(JsonSchema::parse(text, references)?)),
        }))
    }

    /// What is wrong with it, though values can be read. Other registries hold Avro schemas with invalid defaults,
    /// which some clients cannot parse.
    pub fn flaw(&self) -> Option<&str> {
        match &self.0 {
            Parsed::Avro(schema) => schema.invalid_default.as_deref(),
            Parsed::Protobuf(_) | Parsed::Json(_) => None,
        }
    }

    pub fn format(&self) -> Format {
        match &self.0 {
            Parsed::Avro(_) => Format::Avro,
            Parsed::Protobuf(_) => Format::Protobuf,
            Parsed::Json(_) => Format::Json,
        }
    }

    /// The form that is stored and served. It is the same however the schema was spaced or sent, and parses to
    /// itself. Stored schemas are found by it, so it must not change between releases.
    pub fn text(&self) -> &str {
        match &self.0 {
            Parsed::Avro(schema) => schema.text(),
            Parsed::Protobuf(schema) => schema.text(),
            Parsed::Json(schema) => schema.text(),
        }
    }

    /// As [`Self::text`], and also the same whatever the order of the parts whose order means nothing.
    pub fn normalized(&self) -> String {
        match &self.0 {
            Parsed::Avro(schema) => schema.normalized(),
            Parsed::Protobuf(schema) => schema.normalized(),
            Parsed::Json(schema) => schema.normalized(),
        }
    }

    /// A Protobuf schema as a `FileDescriptorProto` in base64. Other formats have no such form.
    pub fn serialized(&self) -> Option<String> {
        match &self.0 {
            Parsed::Protobuf(schema) => Some(schema.serialized()),
            Parsed::Avro(_) | Parsed::Json(_) => None,
        }
    }

    /// Why this schema cannot read all that `writer` allows. It is empty only if that has been shown.
    pub fn incompatibilities(&self, writer: &Self) -> Vec<Incompatibility> {
        let mut found = match (&self.0, &writer.0) {
            (Parsed::Avro(reader), Parsed::Avro(writer)) => reader.incompatibilities(writer),
            (Parsed::Protobuf(reader), Parsed::Protobuf(writer)) => reader.incompatibilities(writer),
            (Parsed::Json(reader), Parsed::Json(writer)) => reader.incompatibilities(writer),
            _ => vec![Incompatibility {
                rule: "SCHEMA_TYPE_CHANGED",
                path: "schemaType".to_owned(),
                description: format!(
                    "The reader is {}, and the writer is {}.",
                    self.format(),
                    writer.format()
                ),
            }],
        };
        found.truncate(MAX_INCOMPATIBILITIES);
        found
    }

    /// Checks that the whole payload decodes. A broker runs it on every record, so it builds as little as it can.
    pub fn check(&self, payload: Payload<'_>) -> Result<(), InvalidValue> {
        match &self.0 {
            Parsed::Avro(schema) => schema.check(payload.bytes),
            Parsed::Protobuf(schema) => schema.check(payload),
            Parsed::Json(schema) => schema.check(payload.bytes),
        }
    }

    /// The payload as one line of JSON, which [`Self::encode`] turns into the same value again.
    pub fn decode(&self, payload: Payload<'_>) -> Result<String, InvalidValue> {
        match &self.0 {
            Parsed::Avro(schema) => schema.decode(payload.bytes),
            Parsed::Protobuf(schema) => schema.decode(payload),
            Parsed::Json(schema) => schema.decode(payload.bytes),
        }
    }

    /// Encodes JSON. `message` is as in [`Payload`].
    pub fn encode(&self, json: &str, message: &[i32]) -> Result<Vec<u8>, InvalidValue> {
        match &self.0 {
            Parsed::Avro(schema) => schema.encode(json),
            Parsed::Protobuf(schema) => schema.encode(json, message),
            Parsed::Json(schema) => schema.encode(json),
        }
    }

    /// The [`Payload::message`] of a Protobuf message, by its name with or without its package.
    pub fn find_message(&self, name: &str) -> Result<Vec<i32>, InvalidValue> {
        match &self.0 {
            Parsed::Protobuf(schema) => schema.find_message(name),
            Parsed::Avro(_) | Parsed::Json(_) => Err(InvalidValue(format!(
                "only Protobuf has messages to choose from, and this is {}",
                self.format()
            ))),
        }
    }
}

fn check_size(text: &str, references: &[Referenced<'_>]) -> Result<(), InvalidSchema> {
    let resolved_bytes =
        text.len() + references.iter().map(|referenced| referenced.text.len()).sum::<usize>();
    let excess = if text.len() > MAX_SCHEMA_BYTES {
        format!("it has {} bytes, and the limit is {MAX_SCHEMA_BYTES}", text.len())
    } else if references.len() > MAX_REFERENCES {
        format!("it refers to {} schemas, and the limit is {MAX_REFERENCES}", references.len())
    } else if resolved_bytes > MAX_RESOLVED_BYTES {
        format!("with its references it has {resolved_bytes} bytes, and the limit is {MAX_RESOLVED_BYTES}")
    } else {
        return Ok(());
    };
    Err(InvalidSchema(excess))
}
