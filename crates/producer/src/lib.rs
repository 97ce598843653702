//! Writes records to Anabranch.
//!
//! ```no_run
//! use anabranch_producer::{Client, Producer, Record};
//!
//! # async fn example() -> anabranch_producer::Result<()> {
//! let client = Client::connect("localhost:9092").await?;
//! let producer = Producer::builder(&client).build()?;
//!
//! // The first await waits for room in the buffer, the second for the broker.
//! let delivery = producer.send(Record::new("orders").key("alice").value("2 apples")).await?;
//! println!("stored at offset {:?}", delivery.await?.offset);
//!
//! // For throughput, do not wait for each record: `flush` and `close` report a failure of any.
//! for number in 0..1_000_000 {
//!     producer.send(Record::new("orders").value(&number.to_string())).await?;
//! }
//! producer.close().await
//! # }
//! ```
//!
//! By default a record counts as delivered once it is on disk on every in-sync replica. It is written once,
//! and in the order sent within its partition, however often the producer has to retry. For writes that take
//! effect together or not at all, see [`TransactionalProducer`].

#![warn(missing_docs)]

mod accumulator;
mod buffer_pool;
mod builder;
mod delivery;
mod driver;
mod link;
mod partitioner;
mod pipeline;
mod producer;
mod record;
mod transaction;

pub use anabranch_client::{Client, Error, ErrorCode, GroupOffsets, Result};
pub use builder::{Acks, Compression, ProducerBuilder};
pub use delivery::{Delivered, Delivery};
pub use partitioner::{KeyHash, Partitioner};
pub use producer::Producer;
pub use record::Record;
pub use transaction::{Outcome, Remedy, Transaction, TransactionError, TransactionalProducer};
