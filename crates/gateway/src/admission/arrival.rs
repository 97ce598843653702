//! Memory for a request that is still arriving. Only the bytes that have come count, never the size that a client
//! announces, so it costs a client as much to take the budget as to send it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio_util::task::AbortOnDropHandle;

use super::Link;
use super::pool::{Lease, Overdraft, Pool, Size};

/// Up to here a request is an ordinary one. That is twice what Kafka's producers send by default.
pub(super) const ORDINARY_BYTES: usize = 2 << 20;

/// What has arrived of a connection's unfinished requests.
#[derive(Debug)]
pub struct Arrival {
    lease: Lease,
    link: Arc<Link>,
    overdraft: Option<Overdraft>,
    /// A task, so that a connection which is busy with something else holds up nobody behind it in the queue.
    waiting: Option<AbortOnDropHandle<(Lease, Option<Overdraft>)>>,
}

impl Arrival {
    pub fn new(pool: &Arc<Pool>, link: &Arc<Link>) -> Self {
        Self { lease: pool.charge(0), link: link.clone(), overdraft: None, waiting: None }
    }

    pub fn set_bytes(&mut self, bytes: usize) {
        self.lease.resize_arriving(bytes);
    }

    /// Says whether the next move is the client's, which is then closed if it stalls while others wait for memory.
    pub fn set_awaits_client(&mut self, awaits_client: bool) {
        if awaits_client && self.waiting.is_none() {
            self.lease.hold_up(&self.link);
        } else {
            self.lease.release_client();
        }
    }

    /// Call it before each attempt to read, with about the most that the read may bring.
    pub fn poll_room(&mut self, cx: &mut Context<'_>, expected_bytes: usize) -> Poll<()> {
        let pool = self.lease.pool().clone();
        let size = if self.lease.bytes() < ORDINARY_BYTES { Size::Small } else { Size::Large };
        if self.waiting.is_none() && (self.overdraft.is_some() || pool.admits_now(size)) {
            return Poll::Ready(());
        }
        self.lease.release_client();
        let waiting = self.waiting.get_or_insert_with(|| {
            let link = self.link.clone();
            AbortOnDropHandle::new(tokio::spawn(async move {
                // The reservation keeps the rest of the queue from being let in on the same room.
                let (reservation, overdraft) = pool.admit(size, expected_bytes.min(ORDINARY_BYTES)).await;
                (reservation.held_up_by(&link), overdraft)
            }))
        });
        let admitted = ready!(Pin::new(waiting).poll(cx));
        self.waiting = None;
        // The task fails only when the runtime stops.
        self.overdraft = admitted.ok().and_then(|(_reservation, overdraft)| overdraft);
        Poll::Ready(())
    }

    /// Gives up its place in the queue, and the right to overdraw the pool.
    pub fn step_back(&mut self) {
        self.waiting = None;
        self.overdraft = None;
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        self.set_bytes(0);
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use futures_util::FutureExt;

    use super::*;

    const LIMIT: usize = 8 * ORDINARY_BYTES;

    fn arrived(pool: &Arc<Pool>, bytes: usize) -> Arrival {
        let mut arrival = Arrival::new(pool, &Arc::default());
        arrival.set_bytes(bytes);
        arrival
    }

    async fn room(arrival: &mut Arrival) {
        poll_fn(|cx| arrival.poll_room(cx, 1)).await;
    }

    /// Whether it still waits once its task has run.
    async fn must_wait(arrival: &mut Arrival) -> bool {
        let waited = room(arrival).now_or_never().is_none();
        tokio::task::yield_now().await;
        waited && room(arrival).now_or_never().is_none()
    }

    #[tokio::test]
    async fn large_requests_that_stall_leave_room_for_ordinary_ones() {
        let pool = Pool::new(LIMIT);
        let mut first = arrived(&pool, LIMIT / 4);
        let mut second = arrived(&pool, LIMIT / 4);
        room(&mut first).await;
        assert!(must_wait(&mut second).await);
        assert!(room(&mut arrived(&pool, 100_000)).now_or_never().is_some());
    }

    #[tokio::test]
    async fn a_pool_full_of_unfinished_requests_lets_one_finish_at_a_time() {
        let pool = Pool::new(LIMIT);
        let _stalled = arrived(&pool, LIMIT);
        let mut first = arrived(&pool, 1);
        let mut second = arrived(&pool, 1);
        room(&mut first).await;
        assert!(must_wait(&mut second).await);
        assert!(room(&mut first).now_or_never().is_some());
        drop(first);
        room(&mut second).await;
    }

    #[tokio::test]
    async fn a_pool_full_of_whole_requests_lets_nothing_more_arrive() {
        let pool = Pool::new(LIMIT);
        let unanswered = pool.charge(LIMIT);
        let mut arrival = arrived(&pool, 1);
        assert!(must_wait(&mut arrival).await);
        drop(unanswered);
        room(&mut arrival).await;
        drop(arrival);
        assert_eq!(pool.used(), 0);
    }
}
