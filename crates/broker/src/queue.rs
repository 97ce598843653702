//! Work for one thread. What goes in is bounded by each connection's window, or by the number of partitions.

use std::time::Duration;

use parking_lot::{Condvar, Mutex};

#[derive(Debug)]
pub(crate) struct Queue<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
}

#[derive(Debug)]
struct State<T> {
    items: Vec<T>,
    /// The thread has work that is not in `items`.
    is_woken: bool,
    is_closed: bool,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        let state = State { items: Vec::new(), is_woken: false, is_closed: false };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }
}

impl<T> Queue<T> {
    /// Takes the items out of `items`, unless the queue is closed.
    pub(crate) fn push(&self, items: &mut Vec<T>) {
        let mut state = self.state.lock();
        if !state.is_closed && !items.is_empty() {
            state.items.append(items);
            drop(state);
            self.changed.notify_one();
        }
    }

    /// Ends the thread's wait, or its next one.
    pub(crate) fn wake(&self) {
        self.state.lock().is_woken = true;
        self.changed.notify_one();
    }

    /// Waits for work. Returns false once the queue is closed and empty.
    pub(crate) fn wait(&self) -> bool {
        let mut state = self.state.lock();
        self.changed
            .wait_while(&mut state, |state| state.items.is_empty() && !state.is_woken && !state.is_closed);
        std::mem::take(&mut state.is_woken) || !state.items.is_empty()
    }

    pub(crate) fn take(&self) -> Vec<T> {
        std::mem::take(&mut self.state.lock().items)
    }

    /// Waits for `time`, and says whether the queue is still open.
    pub(crate) fn stays_open_for(&self, time: Duration) -> bool {
        let mut state = self.state.lock();
        self.changed.wait_while_for(&mut state, |state| !state.is_closed, time);
        !state.is_closed
    }

    pub(crate) fn close(&self) {
        self.state.lock().is_closed = true;
        self.changed.notify_all();
    }
}
