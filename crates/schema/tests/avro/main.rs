//! Avro, through the crate's public interface.
#![cfg(test)]

mod compatibility;
mod generate;
mod properties;
mod text;
mod values;

use anabranch_schema::{Format, Payload, Schema};

fn avro(text: &str) -> Schema {
    Schema::parse(Format::Avro, text, &[]).unwrap_or_else(|error| panic!("{error}: {text}"))
}

fn payload(bytes: &[u8]) -> Payload<'_> {
    Payload { message: &[], bytes }
}

/// The text of a record named `R`.
fn record(fields: &str) -> String {
    format!(r#"{{"type":"record","name":"R","fields":[{fields}]}}"#)
}
