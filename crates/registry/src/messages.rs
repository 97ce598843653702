//! The bodies of the REST API that both its server and its client know.

use anabranch_catalog::{Reference, StoredSchema, Version};
use anabranch_schema::Format;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

/// A schema, in a request or an answer. Each of those has only some of the fields, and clients send nulls for the rest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SchemaMessage {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guid: Option<Uuid>,
    /// Absent for Avro, in the answers of older registries.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub references: Option<Vec<Reference>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deleted: Option<bool>,
    /// The highest id that the registry has given, for `fetchMaxId`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_id: Option<i32>,
    /// These two are Confluent's data contracts, which are refused.
    #[serde(skip_serializing_if = "Value::is_null")]
    pub metadata: Value,
    #[serde(skip_serializing_if = "Value::is_null")]
    pub rule_set: Value,
}

impl SchemaMessage {
    pub fn new(format: Format, text: String, references: Vec<Reference>) -> Self {
        Self {
            schema_type: Some(format.name().to_owned()),
            references: Some(references).filter(|references| !references.is_empty()),
            schema: Some(text),
            ..Self::default()
        }
    }

    pub(crate) fn of(stored: &StoredSchema) -> Self {
        let definition = stored.definition.clone();
        Self {
            id: Some(stored.id),
            guid: Some(stored.guid),
            ..Self::new(definition.format, definition.text, definition.references)
        }
    }

    pub(crate) fn in_subject(self, subject: &str, version: Version) -> Self {
        Self {
            subject: Some(subject.to_owned()),
            version: Some(version.number),
            deleted: Some(version.is_deleted),
            ..self
        }
    }

    pub fn format(&self) -> Result<Format, String> {
        parse_format(self.schema_type.as_deref().unwrap_or_default())
    }
}

/// No name means Avro.
pub fn parse_format(name: &str) -> Result<Format, String> {
    let named = Format::ALL.into_iter().find(|format| format.name().eq_ignore_ascii_case(name));
    named
        .or(name.is_empty().then_some(Format::Avro))
        .ok_or_else(|| "a schema's type is AVRO, JSON or PROTOBUF".to_owned())
}

/// Whether a field says nothing, however deep its nulls and empty lists are.
pub(crate) fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(is_blank),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verdict {
    pub is_compatible: bool,
    /// Only with `verbose`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub messages: Option<Vec<String>>,
}

/// Our own, for an import.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ReservedIds {
    pub(crate) through: i32,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ErrorMessage {
    pub(crate) error_code: u32,
    pub(crate) message: String,
}
