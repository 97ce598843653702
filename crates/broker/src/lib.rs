//! The broker service: the partitions on one node, behind a Rust handle and the internal RPCs.
//!
//! An append is checked on the caller's task, written by a writer thread, made durable by the one sync thread
//! together with whatever else was written meanwhile, and acknowledged when the high watermark passes it.
//! That same step wakes the readers that wait at the end of the partition. Meanwhile each follower's stream sends the
//! batch on, and the high watermark waits for the followers' reports too.
//!
//! [`Replicas`], [`Feed`] and [`Follow`] are all of that without threads, sockets or clocks; [`Broker`] drives them.

mod appender;
mod backlog;
mod broker;
mod contact;
mod duties;
mod errors;
mod fetch;
mod inbox;
mod inspect;
mod isolation;
mod lanes;
mod leader;
mod metrics;
mod partition;
mod queue;
mod reader;
mod readiness;
mod refused_batches;
mod replicas;
mod replication;
mod rpc;
mod space;
mod threads;
mod transactions;

pub use anabranch_log::{FileRecords, ProducerTransactionStatus};
pub use appender::{Acks, Append, AppendOutcome, Appender, Lease, Stored};
pub use broker::{Broker, Config, DEFAULT_MIN_FREE_BYTES, MAX_OPEN_FILES, Storage};
pub use fetch::{Fetch, Gathered, Piece, Wanted};
pub use inspect::Usage;
pub use lanes::Rest;
pub use partition::{log_id, partition_of};
pub use reader::{Chunk, Cursor, Fetched, Reader};
pub use replicas::{Replicas, Setup, TICK};
pub use replication::{Feed, Follow, ReplicationServer};
pub use transactions::{Isolation, Permit};
