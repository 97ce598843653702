//! Follows each line to its delivery, so that a failure can give its line and a true count.

use std::collections::VecDeque;

use anabranch_producer::{Delivery, Error, ErrorCode};
use futures_util::FutureExt;

/// It bounds the ledger's memory when records are tiny.
const MAX_PENDING: usize = 1 << 18;

/// Every line is entered or skipped, in order.
#[derive(Debug, Default)]
pub(super) struct Ledger {
    /// With their line numbers.
    pending: VecDeque<(u64, Delivery)>,
    lines: u64,
    skipped: u64,
    written: u64,
    /// Records that timed out, which may have been written all the same.
    in_doubt: u64,
    first_failure: Option<(u64, Error)>,
}

impl Ledger {
    pub(super) fn enter(&mut self, delivery: Delivery) {
        self.lines += 1;
        self.pending.push_back((self.lines, delivery));
    }

    pub(super) fn skip(&mut self) {
        self.lines += 1;
        self.skipped += 1;
    }

    pub(super) fn skipped(&self) -> u64 {
        self.skipped
    }

    pub(super) fn next_line(&self) -> u64 {
        self.lines + 1
    }

    /// The first line whose outcome is not known.
    pub(super) fn first_pending_line(&self) -> u64 {
        self.pending.front().map_or(self.next_line(), |(line, _)| *line)
    }

    pub(super) fn written(&self) -> u64 {
        self.written
    }

    pub(super) fn is_waiting(&self) -> bool {
        !self.pending.is_empty()
    }

    pub(super) fn is_full(&self) -> bool {
        self.pending.len() >= MAX_PENDING
    }

    pub(super) fn first_failure(&self) -> Option<&(u64, Error)> {
        self.first_failure.as_ref()
    }

    /// Waits for the oldest delivery, and records its outcome and any later ones that are ready. It is cancel-safe.
    pub(super) async fn await_deliveries(&mut self) {
        if let Some((_, oldest)) = self.pending.front_mut() {
            let outcome = oldest.await;
            self.record_oldest_outcome(outcome.err());
        }
        while let Some((_, oldest)) = self.pending.front_mut().filter(|(_, oldest)| oldest.is_finished())
            && let Some(outcome) = oldest.now_or_never()
        {
            self.record_oldest_outcome(outcome.err());
        }
    }

    fn record_oldest_outcome(&mut self, failure: Option<Error>) {
        let Some((line, _)) = self.pending.pop_front() else { return };
        match failure {
            None => self.written += 1,
            Some(error) => {
                self.in_doubt += u64::from(error.code() == ErrorCode::TimedOut);
                self.first_failure.get_or_insert((line, error));
            }
        }
    }

    pub(super) fn summary(&self) -> String {
        let written = match self.written {
            1 => "1 record was written".to_owned(),
            count => format!("{count} records were written"),
        };
        match self.in_doubt {
            0 => written,
            count => format!("{written}, and {count} more may have been"),
        }
    }
}
