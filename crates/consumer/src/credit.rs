//! Flow control for one fetch stream: the broker gets credit back as the application uses up what it sent.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::Notify;

#[derive(Debug)]
pub(crate) struct Credit {
    freed_bytes: AtomicUsize,
    /// Less than this is not worth a message.
    threshold_bytes: usize,
    worth_sending: Notify,
}

impl Credit {
    /// All of the window is ready to be given.
    pub(crate) fn new(window_bytes: usize) -> Arc<Self> {
        let freed_bytes = window_bytes.into();
        let threshold_bytes = window_bytes.div_ceil(4);
        Arc::new(Self { freed_bytes, threshold_bytes, worth_sending: Notify::new() })
    }

    pub(crate) fn lend(self: &Arc<Self>, bytes: usize) -> Loan {
        Loan { credit: self.clone(), bytes }
    }

    /// Waits until there is enough to give back. It is cancel-safe.
    pub(crate) async fn ready(&self) {
        while self.freed_bytes.load(Ordering::Acquire) < self.threshold_bytes {
            self.worth_sending.notified().await;
        }
    }

    pub(crate) fn take(&self) -> usize {
        self.freed_bytes.swap(0, Ordering::AcqRel)
    }
}

/// The credit that one chunk used. Dropping it frees that credit.
#[derive(Debug)]
pub(crate) struct Loan {
    credit: Arc<Credit>,
    bytes: usize,
}

impl Loan {
    pub(crate) fn is_empty(&self) -> bool {
        self.bytes == 0
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let Credit { freed_bytes, threshold_bytes, worth_sending } = &*self.credit;
        if freed_bytes.fetch_add(self.bytes, Ordering::AcqRel) + self.bytes >= *threshold_bytes {
            worth_sending.notify_one();
        }
    }
}
