//! The parts of a [`Log`](crate::Log). Each keeps its fields private, and its own invariants.

pub(crate) mod checkpoint_state;
pub(crate) mod cleaner_state;
pub(crate) mod dir;
pub(crate) mod epoch_cache;
pub(crate) mod epoch_files;
pub(crate) mod health;
pub(crate) mod offsets;
pub(crate) mod recent_batches;
pub(crate) mod segments;
pub(crate) mod start_file;
pub(crate) mod unsynced_batches;
pub(crate) mod writer;
