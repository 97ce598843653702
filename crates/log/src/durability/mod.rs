//! Makes a store's logs durable: group syncs, the journal, sync marks and checkpoints.

pub(crate) mod checkpoint;
pub(crate) mod checkpoint_files;
pub(crate) mod journal;
pub(crate) mod sync;
pub(crate) mod sync_marks;
