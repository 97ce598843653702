//! Reads records from Anabranch, alone or in a group.
//!
//! ```no_run
//! use anabranch_consumer::{Client, Consumer, StartFrom};
//!
//! # async fn example() -> anabranch_consumer::Result<()> {
//! let client = Client::connect("localhost:9092").await?;
//! let mut consumer =
//!     Consumer::builder(&client).group("billing").start_from(StartFrom::Earliest).subscribe(["orders"]).await?;
//!
//! while let Some(record) = consumer.recv().await? {
//!     println!("{}-{} at {}: {:?}", record.topic(), record.partition(), record.offset(), record.value());
//! }
//! consumer.close().await
//! # }
//! ```
//!
//! Run that twice, and the two processes share the topic's partitions.
//!
//! # What counts as finished
//!
//! A record is *finished* once the application asks for more, or calls [`Consumer::mark_finished`] or
//! [`Consumer::close`]. Automatic commits cover only finished records, and a partition is not handed to another
//! member while one of its records is unfinished. So each record is handled at least once. An application that
//! asks for more while it still works on earlier records must turn [automatic
//! commits](ConsumerBuilder::auto_commit) off, and commit for itself.
//!
//! Heartbeats, fetching and rebalancing go on in the background, however long a record takes.
//!
//! # Many records at once
//!
//! [`Consumer::run`] calls a handler for many records at once, with each key in order, and retries those that fail.
//! There, a record is finished once its handler has succeeded or it is stored as a [`DeadLetter`].
//!
//! # Queues
//!
//! A [`ShareConsumer`] takes single records from a share group, which retries those that fail.
//!
//! # Transactions
//!
//! By default a consumer gets only the records of committed transactions, and waits at an open one; see
//! [`Isolation`]. To commit its offsets together with what it writes, see [`Consumer::offsets`].

#![warn(missing_docs)]

mod buffer;
mod builder;
mod committer;
mod consumer;
mod credit;
mod dead_letter;
mod fetcher;
mod handle;
mod hooks;
mod link;
mod read_replicas;
mod rebalancer;
mod record;
mod run;
mod session;
mod share;
mod transactional;

pub use anabranch_client::{Client, Error, ErrorCode, GroupOffsets, Result};
pub use builder::{ConsumerBuilder, Isolation, StartFrom};
pub use consumer::Consumer;
pub use dead_letter::DeadLetter;
pub use handle::{Handle, PartitionStatus, Seek};
pub use hooks::RebalanceHooks;
pub use record::{Header, Record, TopicPartition};
pub use run::{HandlerError, Run};
pub use share::{Confirmation, ShareConsumer, ShareRecord};
