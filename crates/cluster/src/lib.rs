//! The cluster's model: its metadata image, configs, users, ACLs and quotas, and the caller that they apply to.
//! It has no socket, file or clock.

mod bucket_url;
mod caller;
pub mod config;
mod duration;
pub mod history;
pub mod image;
mod lane_id;
mod lane_rule;
pub mod names;
mod partition_id;
pub mod pattern;
pub mod security;

pub use bucket_url::BucketUrl;
pub use caller::{CLUSTER_PRINCIPAL, Caller, Proof};
pub use duration::duration_ms;
pub use image::Image;
pub use lane_id::{LaneId, Layout};
pub use lane_rule::LaneRule;
pub use partition_id::PartitionId;

/// The oldest cluster version that this build can run at.
pub const MIN_CLUSTER_VERSION: u32 = 1;
/// The newest cluster version that this build can run at, and the one at which it founds a cluster.
pub const MAX_CLUSTER_VERSION: u32 = 2;
