//! How long a revocation waits for a plain consumer's acks.

use std::time::Duration;

use tokio::time::Instant;

use super::ack_tracker::Acknowledged;

#[derive(Clone, Copy, Debug)]
pub(super) enum RevokeTimeout {
    /// The client has named a limit for the whole wait.
    Total(Duration),
    /// It counts from the client's last progress through the records that it had when the revocation began.
    WithoutProgress(Duration),
}

#[derive(Debug)]
pub(super) struct AckWait {
    timeout: RevokeTimeout,
    began_at: Instant,
    progress_at: Instant,
}

impl AckWait {
    pub(super) fn begin(timeout: RevokeTimeout, now: Instant) -> Self {
        Self { timeout, began_at: now, progress_at: now }
    }

    /// An ack for any partition counts, since the revoked records may queue behind that one's. Records sent since the
    /// revocation began do not, or a client that never acknowledges the revoked ones could keep their partitions.
    pub(super) fn note(&mut self, acknowledged: &Acknowledged, now: Instant) {
        if acknowledged.first_sent_at <= self.began_at {
            self.progress_at = now;
        }
    }

    pub(super) fn deadline(&self) -> Instant {
        match self.timeout {
            RevokeTimeout::Total(timeout) => self.began_at + timeout,
            RevokeTimeout::WithoutProgress(timeout) => self.progress_at + timeout,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn only_progress_through_earlier_records_extends_the_wait_and_never_a_total_limit() {
        let start = Instant::now();
        let sent = |at| Acknowledged { records: 1, first_sent_at: at, last_sent_at: at };
        for (timeout, deadline) in
            [(RevokeTimeout::WithoutProgress(10 * SECOND), 18), (RevokeTimeout::Total(10 * SECOND), 11)]
        {
            let mut wait = AckWait::begin(timeout, start + SECOND);
            wait.note(&sent(start), start + 8 * SECOND);
            wait.note(&sent(start + 2 * SECOND), start + 9 * SECOND);
            assert_eq!(wait.deadline(), start + deadline * SECOND);
        }
    }
}
