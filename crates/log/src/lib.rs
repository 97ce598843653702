//! Partition logs on disk. `docs/storage.md` describes the files and what survives a crash.
//!
//! Every call blocks. The crate keeps no threads, has no clock or randomness, and does all I/O through [`Disk`].
//! It is made to be driven by writer threads ([`Log::append`]), one sync thread ([`Store::sync`]), one
//! maintenance thread ([`Store::maintain`]) and any number of readers. Readers wait for none of the others'
//! I/O, and appends wait for no sync.
//!
//! ```
//! use anabranch_log::{AppendContext, LogConfig, LogId, MemoryDisk, Store, StoreOptions};
//! use anabranch_record::{BatchBuilder, Compression, LeaderEpoch, Limits, Offset, validate};
//! use std::sync::Arc;
//!
//! let store = Store::open(Arc::new(MemoryDisk::new()), "/logs", StoreOptions::default())?;
//! let log = store.log(LogId { topic: [1; 16], partition: 0 }, "orders", LogConfig::default());
//!
//! let mut builder = BatchBuilder::with_capacity(128);
//! builder.push(0, None, Some(b"hello"), &[]);
//! let batch = validate(builder.finish(Compression::None, None), &Limits::default())?;
//! let context = AppendContext { leader_epoch: LeaderEpoch(0), now_ms: 0, writer_epoch: None };
//! log.append(&[batch], context).remove(0)?;
//!
//! assert!(store.sync(&[log.clone()]).is_empty());
//! assert_eq!(log.read(Offset(0), log.synced_offset(), 1 << 20, true)?.next_offset, Offset(1));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod aborted;
mod agenda;
mod append;
mod checkpoint;
mod codec;
mod compaction;
mod config;
mod dating;
mod disk;
mod epoch_files;
mod epochs;
mod error;
mod follow;
mod fresh;
mod history;
mod index;
mod journal;
mod layout;
mod log;
mod maintain;
mod mirror;
mod pool;
mod producers;
mod read;
mod recovery;
mod retention;
mod rewrite;
mod root;
mod segment;
mod set_aside;
mod snapshot;
mod store;
mod sync;
mod sync_marks;
mod transactions;
mod truncate;

pub use aborted::{Aborted, AbortedSet};
pub use append::{AppendContext, Appended};
pub use config::{LogConfig, StoreOptions};
pub use disk::{DirEntry, Disk, DiskFile, MemoryDisk, RealDisk};
pub use error::{AppendError, ReadError, StoreError};
pub use fresh::{Extent, Fresh};
pub use history::REMEMBERED_BATCHES;
pub use layout::{FORMAT_VERSION, LogId};
pub use log::Log;
pub use maintain::Cleaning;
pub use producers::ProducerStatus;
pub use read::Read;
pub use recovery::Cut;
pub use set_aside::SetAside;
pub use store::Store;
pub use sync::SyncFailure;
pub use transactions::{OpenTransaction, Standing};
