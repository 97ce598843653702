//! What a schema or a value may not exceed. docs/use/schemas.md states each.

/// Of one schema as it is sent.
pub const MAX_SCHEMA_BYTES: usize = 1_000_000;
/// How deep a schema may nest its types.
pub const MAX_SCHEMA_DEPTH: usize = 32;
/// How many other schemas one may refer to, directly or through others.
pub const MAX_REFERENCES: usize = 100;
/// Of a schema together with all that it refers to.
pub const MAX_RESOLVED_BYTES: usize = 4_000_000;
/// How deep a value may nest. A recursive schema sets no bound of its own.
pub const MAX_VALUE_DEPTH: usize = 100;
/// Of a value as JSON. A few bytes of Avro can stand for an array of any length.
pub const MAX_JSON_BYTES: usize = 16 << 20;
/// How many reasons a refusal gives.
pub const MAX_INCOMPATIBILITIES: usize = 20;
