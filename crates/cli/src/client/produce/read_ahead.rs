//! How far the input is read ahead of its deliveries. A record's delivery timeout starts when it is read, so on a slow
//! link all that fits in the producer's buffer would expire there.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const MIN_BYTES: usize = 512 << 10;
/// The limit grows while blocks are delivered within this, and shrinks otherwise.
const TARGET_LATENCY: Duration = Duration::from_secs(5);

#[derive(Debug)]
struct Block {
    last_line: u64,
    bytes: usize,
    read_at: Instant,
}

#[derive(Debug, Default)]
pub(super) struct ReadAhead {
    undelivered: VecDeque<Block>,
    undelivered_bytes: usize,
    /// How far the limit is above its minimum.
    extra_bytes: usize,
}

impl ReadAhead {
    pub(super) fn note_read(&mut self, last_line: u64, bytes: usize, now: Instant) {
        self.undelivered.push_back(Block { last_line, bytes, read_at: now });
        self.undelivered_bytes += bytes;
    }

    /// Every line before `line` has been delivered.
    pub(super) fn note_delivered_before(&mut self, line: u64, now: Instant) {
        while let Some(block) = self.undelivered.pop_front_if(|block| block.last_line < line) {
            self.undelivered_bytes -= block.bytes;
            self.extra_bytes = if now - block.read_at < TARGET_LATENCY {
                self.extra_bytes.saturating_add(block.bytes)
            } else {
                self.extra_bytes.min(self.undelivered_bytes).saturating_sub(block.bytes)
            };
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.undelivered_bytes.saturating_sub(self.extra_bytes) >= MIN_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many blocks of 256 KiB are read ahead after 100, on a link that takes this long for each.
    fn blocks_ahead(each: Duration) -> u64 {
        let mut read_ahead = ReadAhead::default();
        let mut now = Instant::now();
        let mut read = 0;
        for delivered in 0..=100 {
            read_ahead.note_delivered_before(delivered + 1, now);
            while !read_ahead.is_full() {
                read += 1;
                read_ahead.note_read(read, 256 << 10, now);
            }
            now += each;
        }
        read - 100
    }

    #[test]
    fn a_fast_link_is_kept_full_and_a_slow_one_gets_seconds_of_input() {
        assert_eq!(blocks_ahead(Duration::from_millis(1)), 102);
        assert_eq!(blocks_ahead(Duration::from_secs(4)), 2);
    }
}
