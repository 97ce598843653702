//! Partition logs on disk. `docs/internals/storage.md` describes the files and what survives a crash.
//!
//! Every call blocks. The crate keeps no threads, has no clock or randomness, and does all I/O through [`Disk`].
//! It is made to be driven by writer threads ([`Log::append`]), sync threads ([`Store::sync`] and [`Store::flush`]), a
//! maintenance thread ([`Store::maintain_within`]), a cleaner thread ([`Store::clean`]) and any number of readers. Readers
//! wait for none of the others' I/O, and appends wait for no sync.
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
//!
//! # Modules
//!
//! | Module | Holds |
//! |---|---|
//! | `store` | [`Store`]: creating, deleting and truncating logs |
//! | `log` | [`Log`]: its parts, appends and reads |
//! | `segment` | A segment file and its index |
//! | `producer` | Producer state, open transactions and the aborted transaction index |
//! | `durability` | Group syncs, the journal, sync marks and checkpoints |
//! | `maintenance` | Retention, the log cleaner and the scrub |
//! | `recovery` | Start-up |
//! | `disk` | The [`Disk`] trait, its two implementations, and the pool of open files |
//!
//! # Lock order
//!
//! A thread that holds a lock takes only locks from later rows, and holds the locks of one log at a time.
//!
//! | Lock | Held across | Held during I/O |
//! |---|---|---|
//! | `Store::maintainer` | a maintenance call; closing | yes |
//! | `Store::cleaning` | a call of the cleaner; closing | yes |
//! | `CleanerState::segments` | a cleaner's pass; retention, which does not wait for it | yes |
//! | `Store::checkpoint` | a checkpoint; trimming the journal; a truncation; closing | yes |
//! | `Store::deleting` | a deletion; closing | yes |
//! | `Store::syncing` | a group sync, shared; truncating a log in memory | yes |
//! | `Store::registry` | looking up, adding or removing logs | no |
//! | `StartFile::exists` | a change of the log start offset | yes |
//! | `Log::writer` | an append, and whatever must see none in progress | yes |
//! | `LogDir::flush_lock` | a sync of one log's files; truncating it in memory | yes |
//! | `Store::journal` | writing and syncing a frame | yes |
//! | `Log::transactions` | validating an append; a snapshot; the cleaner's swap of segments | no |
//! | `LogSegments::list` | a walk over the segments, or a change of the list | only to close files at shutdown |
//! | `Segment::rebuilding` | rebuilding, writing or shortening an index | yes |
//! | `Segment::state` | a read or an update; the cleaner locks its target before its source | no |
//! | `StoreEnv::dir_sync`, `SyncMarks::table` | a sync of the store's directory; a write of sync marks | yes |
//! | `Pool::open` | admitting a file to the pool | no |
//! | `Log::leader_epochs` | a read or an update; a snapshot | no |
//! | `Slot::handle`, `Log::config`, `CleanerState::progress`, `RecentBatches::period`, `Log::unsynced`, `PendingLogs::ids`, `Store::compaction_candidates`, `SetAsideDirs` | a read or an update | no |

mod codec;
mod config;
mod disk;
mod durability;
mod error;
mod layout;
mod log;
mod maintenance;
mod producer;
mod recovery;
mod segment;
mod store;

pub use config::{LogConfig, StoreOptions};
pub use disk::{DirEntry, Disk, DiskFile, MemoryDisk, RealDisk};
pub use durability::journal::JOURNAL_VERSION;
pub use durability::sync::SyncFailure;
pub use error::{AppendError, ReadError, StoreError};
pub use layout::{FORMAT_VERSION, LogId};
pub use log::Log;
pub use log::append::{AppendContext, Appended};
pub use log::read::Read;
pub use log::zero_copy::{FileRecords, RecentRead};
pub use maintenance::{AllowedCleanup, CleanupOwner};
pub use producer::aborted::{AbortedTransaction, AbortedTransactions};
pub use producer::batches::NUM_BATCHES_TO_RETAIN;
pub use producer::state::ProducerStatus;
pub use producer::transactions::{OpenTransaction, ProducerTransactionStatus};
pub use recovery::TruncatedTail;
pub use store::Store;
pub use store::set_aside::SetAside;
