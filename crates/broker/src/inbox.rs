//! Where the broker's threads leave things for one async task. Its owner bounds how many can be outstanding.

use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

#[derive(Debug)]
pub(crate) struct Inbox<T>(Mutex<(Vec<T>, Option<Waker>)>);

impl<T> Default for Inbox<T> {
    fn default() -> Self {
        Self(Mutex::new((Vec::new(), None)))
    }
}

impl<T> Inbox<T> {
    /// Leaves an item, and adds the owner to `wakers` if it is waiting.
    pub(crate) fn put(&self, item: T, wakers: &mut Wakers) {
        let (items, waker) = &mut *self.0.lock();
        items.push(item);
        wakers.0.extend(waker.take());
    }

    /// Everything in it, once there is something.
    pub(crate) fn poll_take(&self, cx: &Context<'_>) -> Poll<Vec<T>> {
        let (items, waker) = &mut *self.0.lock();
        if items.is_empty() {
            *waker = Some(cx.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(std::mem::take(items))
    }
}

/// Tasks to wake when this is dropped: after locks are released, and once for a whole round of work.
#[derive(Debug, Default)]
pub(crate) struct Wakers(Vec<Waker>);

impl Drop for Wakers {
    fn drop(&mut self) {
        self.0.drain(..).for_each(Waker::wake);
    }
}
