//! Writes again the batches that recovery has read and cannot prove to be on disk.
//!
//! After a failed sync Linux marks the pages clean. They still read from the cache, and a later sync succeeds without
//! writing them.

use std::io::IoSlice;

use anabranch_record::BatchHeader;

use crate::disk::pool::PooledFile;
use crate::error::Result;

const WRITE_BYTES: usize = 1 << 20;

/// Is given the bytes that were verified, since a second read could find the cache emptied.
pub(crate) struct Rewriter<'a> {
    file: &'a PooledFile,
    /// Where `pending` belongs.
    position: u64,
    pending: Vec<u8>,
    outcome: Result<()>,
}

impl<'a> Rewriter<'a> {
    pub(crate) fn new(file: &'a PooledFile) -> Self {
        Self { file, position: 0, pending: Vec::new(), outcome: Ok(()) }
    }

    /// Adds the batch at `position`, which follows the last one that was added.
    pub(crate) fn push(&mut self, position: u64, header: &BatchHeader, body: &[u8]) {
        if self.pending.is_empty() {
            self.position = position;
        }
        assert_eq!(position, self.position + self.pending.len() as u64, "batches are rewritten in order");
        self.pending.extend_from_slice(&header.encode());
        self.pending.extend_from_slice(body);
        if self.pending.len() >= WRITE_BYTES {
            self.write_pending();
        }
    }

    /// The file still has to be synced.
    pub(crate) fn finish(mut self) -> Result<()> {
        self.write_pending();
        self.outcome
    }

    fn write_pending(&mut self) {
        if self.outcome.is_ok() && !self.pending.is_empty() {
            self.outcome = self.file.write(self.position, &mut [IoSlice::new(&self.pending)]);
        }
        self.pending.clear();
    }
}
