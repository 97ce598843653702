//! Kafka's protocol, one request at a time. With `TEST_AGAINST=kafka` the same tests run against Apache Kafka.

mod admin;
mod bad_input;
mod fetch;
mod framing;
mod groups;
mod lanes;
mod metadata;
mod offsets;
mod produce;
mod replicas;
pub(crate) mod requests;
mod transactions;
