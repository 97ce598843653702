//! The schema registry's state. docs/internals/schemas.md says how it is stored.
//!
//! A [`Catalog`] changes only by applying an [`Entry`]. The functions of [`rules`] decide which entries a request
//! needs. A [`Replica`] keeps a catalog up to date with the schemas topic, and a [`Store`] also writes to that topic.

mod catalog;
mod entry;
mod refusal;
mod replica;
pub mod rules;
mod store;
pub mod subjects;

pub use self::catalog::{Catalog, Resolved, StoredSchema, Subject, Version, VersionSpec, dependency_order};
pub use self::entry::{Compatibility, Config, Definition, Entry, Mode, Reference, State, StoredEntry};
pub use self::refusal::{Code, Refusal};
pub use self::replica::{Chunk, Log, Replica, Snapshot};
pub use self::store::{Change, Store, WritableLog};
