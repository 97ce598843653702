//! Bounds the work of one request's reads.

/// What an async thread may decode before it must yield.
const QUICK_BYTES: usize = 2 << 20;

/// Whether a request may wait for the disk, and how much of the log it may still decode over all its partitions.
/// Only lanes and counts of lag decode anything, and what is cached costs nothing.
#[derive(Debug)]
pub struct Effort {
    may_block: bool,
    bytes_left: usize,
}

impl Effort {
    /// For an async thread: a little, and only of what is in memory.
    pub fn quick() -> Self {
        Self { may_block: false, bytes_left: QUICK_BYTES }
    }

    /// For a thread that may wait for the disk.
    pub fn blocking(bytes: usize) -> Self {
        Self { may_block: true, bytes_left: bytes }
    }

    pub(super) fn may_block(&self) -> bool {
        self.may_block
    }

    pub(super) fn bytes_left(&self) -> usize {
        self.bytes_left
    }

    pub(super) fn is_spent(&self) -> bool {
        self.bytes_left == 0
    }

    pub(super) fn spend(&mut self, bytes: usize) {
        self.bytes_left = self.bytes_left.saturating_sub(bytes.max(1));
    }
}
