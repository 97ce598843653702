//! The broker service: the partitions on one node, behind a Rust handle and the internal RPCs.
//!
//! An append is checked on the caller's task, written by a writer thread, made durable by a sync thread
//! together with whatever else was written meanwhile, and acknowledged when the high watermark passes it.
//! That same step wakes the readers that wait at the end of the partition. Meanwhile each follower's stream sends the
//! batch on, and the high watermark waits for the followers' reports too.
//!
//! Every read but replication's goes through [`ReadSource`].
//!
//! [`Replicas`], [`ReadSource`], [`Feed`], [`Follow`] and [`Copier`] are all of that without threads, sockets or clocks; [`Broker`] drives them.

mod appender;
mod batch_check;
mod broker;
mod cut_off;
mod errors;
mod growth;
mod inbox;
mod job_queue;
mod leader;
mod leader_lease;
mod log_dir;
mod log_ids;
mod metadata_tasks;
mod metrics;
mod mirror;
mod partition;
mod queue;
mod read;
mod readiness;
mod refused_batches;
pub mod remote;
mod replicas;
mod replication;
mod rpc;
pub mod share;
mod space;
mod threads;
mod transactions;
mod watchers;

pub use anabranch_log::{FileRecords, ProducerTransactionStatus};
pub use appender::{Acks, Append, AppendOutcome, Appender, Lease, Stored};
pub use batch_check::{SchemaRule, SchemaRules, off_async_thread};
pub use broker::{Broker, Config, DEFAULT_MIN_FREE_BYTES, MAX_OPEN_FILES, Storage};
pub use log_dir::LogDirUsage;
pub use log_ids::{log_id, partition_of};
pub use mirror::{Copier, CopyError, SourceRecords, Want};
pub use read::{
    AbortedBatches, Chunk, Cursor, CursorReader, Effort, FetchLinger, Fetched, Isolation, Locality,
    LogOffsets, LongPoll, PartitionData, PartitionFetch, Payload, ReadParams, ReadResult, ReadSource,
    ReadStop,
};
pub use replicas::{Replicas, Setup, SyncKind, TICK};
pub use replication::{Feed, Follow, ReplicationServer};
pub use transactions::VerificationGuard;
