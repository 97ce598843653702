//! What is under `deploy/`, on a real Docker engine and a real Kubernetes cluster. `make test-deploy` runs it.

#![allow(clippy::unwrap_used)]

mod compose;
mod demo;
mod helm;
mod image;
mod kubernetes;
mod rules;
mod single_node;
mod tools;
