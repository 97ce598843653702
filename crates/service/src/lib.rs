//! What every server shares: the cluster image and its follower, configs, data directories, listeners,
//! callers, health, metrics and shutdown.

pub mod admission;
mod caller;
mod calls;
pub mod clock;
mod cluster_check;
pub mod config;
mod data_dir;
mod follower;
mod history;
mod http;
pub mod image;
pub mod image_copy;
mod lanes;
mod listener;
mod membership;
mod metadata_client;
pub mod metrics;
pub mod names;
mod partition;
mod partitions;
mod peers;
mod reserve;
mod running;
pub mod security;
mod seen;
mod stored_version;
pub mod tls;

use std::time::{SystemTime, UNIX_EPOCH};

pub use caller::{Caller, Proof};
pub use data_dir::DataDir;
pub use http::{HostCheck, Pages, Readiness, serve_http};
pub use image::Image;
pub use listener::{HTTP2_OPENING, LoggedIn, OtherConnection, OtherProtocol, Port, bind, serve_grpc};
pub use membership::{Holder, Membership, Registration};
pub use metadata_client::MetadataClient;
pub use peers::Peers;
pub use reserve::Reserve;
pub use running::Running;
pub use stored_version::StoredVersion;

/// The oldest cluster version that this build can run at.
pub const MIN_CLUSTER_VERSION: u32 = 1;
/// The newest cluster version that this build can run at, and the one at which it founds a cluster.
pub const MAX_CLUSTER_VERSION: u32 = 2;

/// Milliseconds since 1970 by the system's clock.
pub fn now_ms() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}

/// A random id that nothing else has.
pub fn unique_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}
