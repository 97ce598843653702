//! Kafka's protocol, one request at a time, against a cluster in this process. With `TEST_AGAINST=kafka` the same tests
//! run against Apache Kafka. What needs a process of its own, to kill or to measure, is in `crates/e2e`.

#![allow(clippy::unwrap_used)]

mod admin;
mod cluster;
mod configs;
mod differential;
mod fetch;
mod framing;
mod groups;
mod lanes;
mod metadata;
mod offsets;
mod produce;
mod quorum;
mod replicas;
mod rewriting;
mod share;
mod transactions;
