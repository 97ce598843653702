//! Schemas in Avro, Protobuf and JSON Schema, with no socket, file or clock. Nothing here fetches a reference.

mod avro;
mod json;
pub mod limits;
mod protobuf;
mod schema;
mod tree;
pub mod wire;

pub use self::schema::{Format, Incompatibility, InvalidSchema, InvalidValue, Payload, Referenced, Schema};
