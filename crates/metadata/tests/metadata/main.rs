//! The metadata service over real gRPC on loopback.
#![allow(clippy::unwrap_used)]

mod format;
mod harness;
mod lone;
mod quorum;
