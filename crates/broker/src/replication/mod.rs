//! The stream between a follower and a leader. `feed` and `follow` are its two ends, with no socket of their own, and
//! `streams` connects them over gRPC.

mod feed;
mod follow;
mod streams;

pub use self::feed::Feed;
pub use self::follow::Follow;
pub use self::streams::ReplicationServer;
pub(crate) use self::streams::{follow_leaders, ticks};
