//! Writes JSON in one version of a subject.

use anabranch_catalog::Code;
use anabranch_schema::wire::{SchemaId, frame};
use anabranch_schema::{Payload, Schema};

use super::{GuardedSource, parse};
use crate::{Failure, VersionSummary};

#[derive(Debug)]
pub struct Encoder {
    /// Such as `version 2 of orders-value`.
    name: String,
    id: i32,
    schema: Schema,
    message: Vec<i32>,
}

impl Encoder {
    /// `message` names a Protobuf message. Without it, the schema's first is taken.
    pub async fn new(
        source: &GuardedSource,
        subject: &str,
        version: VersionSummary,
        message: Option<&str>,
    ) -> Result<Self, Failure> {
        let name = format!("version {} of {subject}", version.version);
        let id = SchemaId::Id(version.id);
        let schema = parse(source.schema(id).await?, id).await?;
        let message = message.map_or(Ok(vec![0]), |message| schema.find_message(message));
        let message = message.map_err(|fault| Failure {
            code: Some(Code::BadRequest as u32),
            message: format!("{name}: {fault}"),
        })?;
        Ok(Self { name, id: version.id, schema, message })
    }

    /// The result begins with the schema's id. A header that names a schema would win over that, and must be left out
    /// of the record. The error is a clause such as `does not fit version 2 of orders-value: ...`.
    pub fn encode(&self, json: &[u8]) -> Result<Vec<u8>, String> {
        let json = str::from_utf8(json).map_err(|_| format!("is not UTF-8, and {} takes JSON", self.name))?;
        let encoded = self.schema.encode(json, &self.message);
        let bytes = &encoded.map_err(|fault| format!("does not fit {}: {fault}", self.name))?;
        Ok(frame(self.id, self.schema.format(), Payload { message: &self.message, bytes }))
    }
}
