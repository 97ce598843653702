//! What clients may ask, in the broker's process. Every check on a caller is here, once, below both protocols.
//!
//! - [`admission`] decides who may connect, who they are, and how much memory they may hold.
//! - [`produce`], [`fetch`] and [`share`] are the sessions through which every record passes.
//! - `ops` has each other operation, served here or forwarded to the service that owns it.
//! - `grpc` is the public gRPC API over those, and [`ClientPort`] serves it beside Kafka's protocol.

pub mod admission;
mod audit;
mod client_port;
pub mod fetch;
mod grpc;
mod lane_starts;
mod ops;
mod partition_check;
pub mod produce;
mod quota;
mod recent_clients;
pub mod share;

pub use self::client_port::{ClientPort, LoggedIn, OtherConnection, OtherProtocol};
pub use self::grpc::routes;
pub use self::lane_starts::FetchedLanes;
pub use self::ops::*;
pub use self::partition_check::{LeaderCheck, PartitionError, PartitionRef, Rejection, TopicRef};
pub use self::quota::Throttle;
