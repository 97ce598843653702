//! Anabranch as a whole: the SDKs and generated stubs against services in separate processes.

#![allow(clippy::unwrap_used)]

mod backup;
mod bad_input;
mod batch_api;
mod bucket;
#[cfg(feature = "compat")]
mod compat;
mod console;
mod consumer;
mod crashes;
mod cut_off;
#[cfg(feature = "compat")]
mod examples;
mod faults;
#[cfg(feature = "faults")]
mod full_disk;
mod groups;
mod grpc;
mod handler;
mod lanes;
mod mirrors;
mod mixed_groups;
mod monitoring;
mod offsets;
mod operating;
mod plain_api;
mod producer;
mod queues;
mod quorum;
#[cfg(feature = "compat")]
mod replica_tools;
mod replication;
mod rollbacks;
mod schemas;
mod security;
mod servers;
mod slow_link;
mod support;
mod topics;
mod transactions;
mod zones;
