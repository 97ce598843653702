//! A count of the bytes in flight one way, and the queue of those who wait for it to fall.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use tokio::sync::{Mutex, Notify};

use super::Link;

/// Whoever finds room may overdraw it, so no request is too large ever to have its turn.
#[derive(Debug)]
pub struct Pool {
    limit: usize,
    used: AtomicUsize,
    turn: Mutex<()>,
    freed: Notify,
}

/// Bytes that count against a pool until this is dropped.
#[derive(Debug)]
pub struct Lease {
    pool: Arc<Pool>,
    bytes: usize,
    link: Option<Arc<Link>>,
}

impl Pool {
    pub(super) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0), turn: Mutex::new(()), freed: Notify::new() })
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub(super) fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    pub fn is_full(&self) -> bool {
        self.used() >= self.limit
    }

    /// What is left of the first half. Only that goes to those who could do with less.
    pub fn spare(&self) -> usize {
        (self.limit / 2).saturating_sub(self.used.load(Relaxed))
    }

    /// For bytes that are in memory already.
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Lease {
        self.used.fetch_add(bytes, SeqCst);
        Lease { pool: self.clone(), bytes, link: None }
    }

    /// Waits in turn until the pool is not full.
    pub async fn acquire(self: &Arc<Self>, bytes: usize) -> Lease {
        if self.spare() > 0 {
            return self.charge(bytes);
        }
        let _turn = self.turn.lock().await;
        while self.is_full() {
            self.freed.notified().await;
        }
        self.charge(bytes)
    }
}

impl Lease {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_held_up(&self) -> bool {
        self.link.is_some()
    }

    /// Marks the bytes as waiting for a client, which is closed if it stalls while others wait for memory.
    #[must_use]
    pub fn held_up_by(mut self, link: &Arc<Link>) -> Self {
        self.release_client();
        if link.held.fetch_add(1, Relaxed) == 0 {
            link.note_progress();
        }
        self.link = Some(link.clone());
        self
    }

    /// From now on the bytes wait for the broker.
    pub fn release_client(&mut self) {
        if let Some(link) = self.link.take() {
            link.held.fetch_sub(1, Relaxed);
            link.note_progress();
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.release_client();
        if self.pool.used.fetch_sub(self.bytes, SeqCst) >= self.pool.limit {
            self.pool.freed.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn those_who_wait_for_room_get_it_in_turn() {
        let pool = Pool::new(10);
        let (_half, overdraft) = (pool.charge(5), pool.acquire(50).await);
        let (mut first, mut second) = (Box::pin(pool.acquire(10)), Box::pin(pool.acquire(1)));
        assert!((&mut first).now_or_never().is_none() && (&mut second).now_or_never().is_none());
        drop(overdraft);
        assert!((&mut second).now_or_never().is_none());
        let lease = first.await;
        assert!((&mut second).now_or_never().is_none());
        drop(lease);
        let _lease = second.await;
        assert!(!pool.is_full());
    }
}
