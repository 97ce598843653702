//! The schema registry, which is a client of the public API, and the clients of a registry.
//!
//! - [`routes`] serves Confluent's REST API.
//! - [`RestClient`] calls that API, here or elsewhere, and [`import`] copies one registry into another.
//! - A [`Source`] reads schemas from the cluster or from a URL.
//! - [`codec`] turns the keys and values of records into JSON, and back.

mod client;
pub mod codec;
pub mod import;
pub mod messages;
mod rest;
mod source;

pub use anabranch_catalog::{Reference, VersionSpec, subjects};

pub use self::client::{Failure, Login, RestClient};
pub use self::rest::{Config, routes};
pub use self::source::{FoundSchema, Source, SubjectSummary, VersionSummary};
