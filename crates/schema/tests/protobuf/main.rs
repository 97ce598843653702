//! Protobuf schemas, through the crate's public interface.

mod compatibility;
mod parsing;
mod properties;
mod values;

use anabranch_schema::{Format, Payload, Referenced, Schema};

fn parse(text: &str) -> Schema {
    parse_with(text, &[])
}

fn parse_with(text: &str, references: &[Referenced<'_>]) -> Schema {
    Schema::parse(Format::Protobuf, text, references).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

fn proto3(body: &str) -> String {
    format!("syntax = \"proto3\";\n{body}")
}

fn proto2(body: &str) -> String {
    format!("syntax = \"proto2\";\n{body}")
}

fn first(bytes: &[u8]) -> Payload<'_> {
    Payload { message: &[0], bytes }
}

/// A length-delimited field.
fn delimited(number: u8, body: &[u8]) -> Vec<u8> {
    let mut bytes = vec![number << 3 | 2];
    prost::encoding::encode_varint(body.len() as u64, &mut bytes);
    bytes.extend(body);
    bytes
}
