//! What is under `deploy/`, on a real Docker engine and a real Kubernetes control plane. `make test-deploy` runs it.

#![allow(clippy::unwrap_used)]

mod compose;
mod control_plane;
mod demo;
mod kubernetes;
mod node;
mod rules;
mod tools;
