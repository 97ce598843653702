//! Puts a server together from its parts: a broker's process, or a whole cluster in one process.

mod broker;
mod local_cluster;
mod published;
mod services;

pub use broker::{Access, BrokerConfig, Listener, start_broker};
pub use local_cluster::LocalCluster;
pub use published::Published;
pub use services::Services;
