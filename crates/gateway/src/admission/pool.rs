//! A count of the bytes in flight one way, and the queue of those who wait for it to fall.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use tokio::sync::{Mutex, Notify};

use super::Link;

/// Whoever finds room may overdraw it, so no request is too large ever to have its turn.
#[derive(Debug, Default)]
pub struct Pool {
    limit: usize,
    used: AtomicUsize,
    /// The part of `used` that belongs to requests which are still arriving. Waiting does not free it.
    arriving: AtomicUsize,
    /// One arriving request is being read to its end although there is no room.
    is_overdrawn: AtomicBool,
    whole_requests: Queue,
    small_arrivals: Queue,
    large_arrivals: Queue,
    freed: Notify,
}

#[derive(Debug, Default)]
struct Queue {
    turn: Mutex<()>,
    len: AtomicUsize,
}

/// A place in a queue.
struct Place<'a>(&'a Queue);

/// How much of a request has arrived. Large ones get only the first half of a pool, so that clients which stall in
/// them keep no ordinary write waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Size {
    Small,
    Large,
}

/// The right to read one request to its end. Without it, a pool full of half-read requests would stay full.
#[derive(Debug)]
pub(super) struct Overdraft(Arc<Pool>);

/// Bytes that count against a pool until this is dropped.
#[derive(Debug)]
pub struct Lease {
    pool: Arc<Pool>,
    bytes: usize,
    link: Option<Arc<Link>>,
}

impl Pool {
    pub(super) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, ..Self::default() })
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

    /// Whether somebody waits for room, or would have to.
    pub(super) fn is_short(&self) -> bool {
        self.is_full() || self.has_waiters()
    }

    fn has_waiters(&self) -> bool {
        [&self.whole_requests, &self.small_arrivals, &self.large_arrivals]
            .iter()
            .any(|queue| !queue.is_empty())
    }

    /// What is left of the first half. Only that goes to those who could do with less.
    pub fn spare(&self) -> usize {
        (self.limit / 2).saturating_sub(self.used.load(SeqCst))
    }

    /// Whether most of what is in use can be freed only by letting requests finish.
    fn is_mostly_arriving(&self) -> bool {
        self.used().saturating_sub(self.arriving.load(SeqCst)) < self.limit / 2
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
        let try_charge = || (!self.is_full() || self.is_mostly_arriving()).then(|| self.charge(bytes));
        self.wait_in(&self.whole_requests, try_charge).await
    }

    fn arrivals(&self, size: Size) -> &Queue {
        match size {
            Size::Small => &self.small_arrivals,
            Size::Large => &self.large_arrivals,
        }
    }

    fn has_room_for(&self, size: Size) -> bool {
        match size {
            Size::Small => !self.is_full(),
            Size::Large => self.spare() > 0,
        }
    }

    /// Whether more of a request may be read with no wait.
    pub(super) fn admits_now(&self, size: Size) -> bool {
        self.has_room_for(size) && self.arrivals(size).is_empty()
    }

    /// Waits in turn until more of a request may be read, and sets `bytes` aside for that.
    pub(super) async fn admit(self: &Arc<Self>, size: Size, bytes: usize) -> (Lease, Option<Overdraft>) {
        let try_admit = || {
            if self.has_room_for(size) {
                return Some((self.charge(bytes), None));
            }
            let may_overdraw = !self.is_full() || self.is_mostly_arriving();
            if may_overdraw && !self.is_overdrawn.swap(true, SeqCst) {
                return Some((self.charge(bytes), Some(Overdraft(self.clone()))));
            }
            None
        };
        self.wait_in(self.arrivals(size), try_admit).await
    }

    async fn wait_in<T>(&self, queue: &Queue, attempt: impl Fn() -> Option<T>) -> T {
        let _place = Place::in_queue(queue);
        let _turn = queue.turn.lock().await;
        loop {
            let freed = self.freed.notified();
            if let Some(granted) = attempt() {
                return granted;
            }
            freed.await;
        }
    }

    fn wake_waiters(&self) {
        if self.has_waiters() {
            self.freed.notify_waiters();
        }
    }
}

impl Queue {
    fn is_empty(&self) -> bool {
        self.len.load(SeqCst) == 0
    }
}

impl<'a> Place<'a> {
    fn in_queue(queue: &'a Queue) -> Self {
        queue.len.fetch_add(1, SeqCst);
        Self(queue)
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.len.fetch_sub(1, SeqCst);
    }
}

impl Drop for Overdraft {
    fn drop(&mut self) {
        self.0.is_overdrawn.store(false, SeqCst);
        self.0.wake_waiters();
    }
}

impl Lease {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    /// Resizes the lease of a request that is still arriving. It must be back at 0 before it is dropped.
    pub(super) fn resize_arriving(&mut self, bytes: usize) {
        let Pool { used, arriving, .. } = &*self.pool;
        let before = std::mem::replace(&mut self.bytes, bytes);
        if bytes > before {
            arriving.fetch_add(bytes - before, SeqCst);
            used.fetch_add(bytes - before, SeqCst);
        } else if bytes < before {
            used.fetch_sub(before - bytes, SeqCst);
            arriving.fetch_sub(before - bytes, SeqCst);
            self.pool.wake_waiters();
        }
    }

    /// Marks the bytes as waiting for a client, which is closed if it stalls while others wait for memory.
    #[must_use]
    pub fn held_up_by(mut self, link: &Arc<Link>) -> Self {
        self.release_client();
        self.hold_up(link);
        self
    }

    /// As [`held_up_by`](Self::held_up_by), unless the bytes are marked already.
    pub(super) fn hold_up(&mut self, link: &Arc<Link>) {
        if self.link.is_some() {
            return;
        }
        if link.held.fetch_add(1, Relaxed) == 0 {
            link.note_progress();
        }
        self.link = Some(link.clone());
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
        self.pool.used.fetch_sub(self.bytes, SeqCst);
        self.pool.wake_waiters();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn those_who_wait_for_room_get_it_in_turn() {
        let pool = Pool::new(10);
        let _half = pool.charge(5);
        let overdraft = pool.acquire(50).await;
        let mut first = Box::pin(pool.acquire(10));
        let mut second = Box::pin(pool.acquire(1));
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
