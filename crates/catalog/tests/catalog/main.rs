//! The catalog's rules, its stored form, and simulated registries that share one log.

#![allow(clippy::unwrap_used)]

mod rules;
mod simulation;
mod stored;

use anabranch_catalog::Definition;
use anabranch_catalog::rules::Proposal;
use anabranch_schema::Format;

/// An Avro record with these fields, in JSON.
fn proposal(subject: &str, fields: &str) -> Proposal {
    let text = format!(r#"{{"type": "record", "name": "Order", "fields": [{fields}]}}"#);
    let definition = Definition { format: Format::Avro, text, references: Vec::new() };
    Proposal { subject: subject.to_owned(), definition, normalize: false }
}
