//! What every server runs on: listeners, TLS, health and metrics, its membership of the cluster, its data directory and
//! its clock.

pub mod audit;
pub mod authentication;
mod call_streams;
mod caller;
pub mod clock;
mod data_dir;
mod follower;
mod http;
pub mod image_copy;
mod internal_port;
pub mod listener;
mod membership;
mod metadata_client;
mod metadata_nodes;
pub mod metrics;
mod peers;
mod reserve;
mod running;
mod seen;
mod stored_version;
pub mod tls;

use std::time::{SystemTime, UNIX_EPOCH};

pub use call_streams::{CallStreams, answer_each};
pub use caller::GrpcCaller;
pub use data_dir::DataDir;
pub use http::{HostCheck, Pages, Readiness, serve_http};
pub use internal_port::serve_internal_port;
pub use listener::{HTTP2_OPENING, bind};
pub use membership::{Membership, Registration, SessionListener};
pub use metadata_client::MetadataClient;
pub use peers::Peers;
pub use reserve::Reserve;
pub use running::Running;
pub use stored_version::StoredVersion;

/// Milliseconds since 1970 by the system's clock.
pub fn now_ms() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}

/// A random id that nothing else has.
pub fn unique_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}
