//! Work for one thread. What goes in is bounded by each connection's window, or by the number of partitions.

use std::time::Duration;

use parking_lot::{Condvar, Mutex};

#[derive(Debug)]
pub(crate) struct Queue<T> {
    /// The items, and whether it is closed.
    state: Mutex<(Vec<T>, bool)>,
    changed: Condvar,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { state: Mutex::new((Vec::new(), false)), changed: Condvar::new() }
    }
}

impl<T> Queue<T> {
    /// Takes the items out of `items`, unless the queue is closed.
    pub(crate) fn push(&self, items: &mut Vec<T>) {
        let mut state = self.state.lock();
        if !state.1 && !items.is_empty() {
            state.0.append(items);
            drop(state);
            self.changed.notify_one();
        }
    }

    /// Waits for work. Returns false once the queue is closed and empty.
    pub(crate) fn wait(&self) -> bool {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |(items, closed)| items.is_empty() && !*closed);
        !state.0.is_empty()
    }

    pub(crate) fn take(&self) -> Vec<T> {
        std::mem::take(&mut self.state.lock().0)
    }

    /// Waits for `time`, and says whether the queue is still open.
    pub(crate) fn stays_open_for(&self, time: Duration) -> bool {
        let mut state = self.state.lock();
        self.changed.wait_while_for(&mut state, |(_, closed)| !*closed, time);
        !state.1
    }

    pub(crate) fn close(&self) {
        self.state.lock().1 = true;
        self.changed.notify_all();
    }
}
