//! One share group's progress in one partition (KIP-932), with no log, socket or clock.
//!
//! A [`SharePartition`] is told of the log's records in order, and hands out locks on those that may be delivered.
//! It applies each change at once. Its driver answers no fetch and no acknowledgement until
//! [`SharePartition::take_changes`] has been stored, and drops it if another writer has taken over.

mod attempts;
mod chunks;
mod locks;
mod model;
mod offset_set;
mod partition;
mod unfinished;

pub use self::locks::LockId;
pub use self::model::{
    AcknowledgeType, Acknowledgement, AcquireLimits, AcquiredRecord, AcquiredRecords, Acquisition, Changes,
    Departure, Now, PendingDeadLetter, Scan, ScanRequest, ScannedRecord,
};
pub use self::partition::SharePartition;
