//! What Anabranch asks of the Kubernetes cluster that it runs in: a node's zone, and the replacing of outdated pods.

mod api;
mod rollout;
mod zone;

pub use self::rollout::Rollouts;
pub use self::zone::zone_of;
