//! JSON Schema, through the crate's public interface.
#![cfg(test)]

mod compatibility;
mod generate;
mod limits;
mod properties;
mod text;
mod values;

use anabranch_schema::{Format, Payload, Schema};

const DRAFT_4: &str = "http://json-schema.org/draft-04/schema#";
const DRAFT_7: &str = "http://json-schema.org/draft-07/schema#";
const DRAFT_2019: &str = "https://json-schema.org/draft/2019-09/schema";
const DRAFT_2020: &str = "https://json-schema.org/draft/2020-12/schema";

fn schema(text: impl ToString) -> Schema {
    let text = text.to_string();
    Schema::parse(Format::Json, &text, &[]).unwrap_or_else(|error| panic!("{error}: {text}"))
}

fn parse_error(text: impl ToString) -> String {
    Schema::parse(Format::Json, &text.to_string(), &[]).map(drop).unwrap_err().0
}

fn payload(json: &str) -> Payload<'_> {
    Payload { message: &[], bytes: json.as_bytes() }
}

/// Each reason as `RULE path`.
fn refusals(reader: impl ToString, writer: impl ToString) -> String {
    let found = schema(reader).incompatibilities(&schema(writer));
    found.iter().map(|reason| format!("{} {}", reason.rule, reason.path)).collect::<Vec<_>>().join(", ")
}
