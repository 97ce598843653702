//! The client commands, run as a user runs them, against services in separate processes.

#![allow(clippy::unwrap_used)]

mod admin;
mod connecting;
mod consume;
mod groups;
mod harness;
mod lanes;
mod produce;
mod queues;
mod records_as_json;
mod redrive;
mod redrive_once;
mod schemas;
mod security;
mod sharing;
mod transactions;
mod walkthrough;
