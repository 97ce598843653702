//! The scrub reads every log at a limited rate, to find damage before a consumer does.

use std::ops::Bound;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Arc;

use anabranch_record::Offset;

use crate::maintenance::is_due;
use crate::{Log, LogId, ReadError, Store, StoreError};

const SCRUB_READ_BYTES: usize = 1 << 20;

/// The least that a read costs in credit, since opening a small log's file is most of its cost.
const SCRUB_MIN_COST_BYTES: i64 = 32 << 10;

/// The scrub earns credit for at most this much time between two calls.
const SCRUB_MAX_CREDIT_MS: i64 = 5_000;

#[derive(Debug, Default)]
pub(crate) struct Scrub {
    /// What is left of the log in progress. Its end is fixed, or a busy log would hold the scrub for ever.
    cursor: Option<Cursor>,
    finished_ms: Option<i64>,
    credit_bytes: i64,
}

#[derive(Clone, Copy, Debug)]
struct Cursor {
    log: LogId,
    from: Offset,
    until: Offset,
}

impl Scrub {
    /// Reads as much as the time since `last_call_ms` allows, if a scrub is in progress or due.
    pub(crate) fn run(
        &mut self,
        store: &Store,
        last_call_ms: Option<i64>,
        now_ms: i64,
        errors: &mut Vec<StoreError>,
    ) {
        let options = &store.env.options;
        if self.cursor.is_some() || is_due(self.finished_ms, now_ms, options.scrub_interval_ms) {
            let elapsed_ms =
                now_ms.saturating_sub(last_call_ms.unwrap_or(now_ms)).clamp(0, SCRUB_MAX_CREDIT_MS);
            let earned = options.scrub_bytes_per_second.saturating_mul(elapsed_ms as u64) / 1000;
            self.credit_bytes = self.credit_bytes.min(0) + earned as i64;
            self.advance(store, now_ms, errors);
        }
    }

    /// Reads through the logs while the credit lasts. Every read verifies checksums, which finds damage.
    fn advance(&mut self, store: &Store, now_ms: i64, errors: &mut Vec<StoreError>) {
        let first = first_maintained_log(store, self.cursor.map_or(Unbounded, |cursor| Included(cursor.log)));
        for log in std::iter::successors(first, |log| first_maintained_log(store, Excluded(log.id()))) {
            let (mut from, until) = match self.cursor {
                Some(cursor) if cursor.log == log.id() => {
                    (cursor.from, cursor.until.min(log.log_end_offset()))
                }
                _ => (log.log_start_offset(), log.log_end_offset()),
            };
            while from < until {
                if self.credit_bytes <= 0 {
                    self.cursor = Some(Cursor { log: log.id(), from, until });
                    return;
                }
                match log.read_uncached(from, until, SCRUB_READ_BYTES, true) {
                    Ok(read) => {
                        self.credit_bytes -= (read.bytes.len() as i64).max(SCRUB_MIN_COST_BYTES);
                        // A log that was cut meanwhile ends sooner.
                        from = if read.next_offset > from { read.next_offset } else { until };
                    }
                    Err(ReadError::OutOfRange { start, .. }) if from < start => from = start,
                    Err(ReadError::OutOfRange { .. }) => break,
                    Err(ReadError::Offline(reason)) => {
                        errors.push(StoreError::Offline(reason));
                        break;
                    }
                    Err(ReadError::Io(_)) => self.credit_bytes = 0,
                }
            }
        }
        self.cursor = None;
        self.finished_ms = Some(now_ms);
    }
}

fn first_maintained_log(store: &Store, from: Bound<LogId>) -> Option<Arc<Log>> {
    store.registry.read().maintained_logs(from).next().cloned()
}
