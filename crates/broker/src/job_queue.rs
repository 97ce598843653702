//! The appends that wait for one writer thread.
//!
//! A small append that nobody can see before its sync gains nothing from a writer. It is left for the sync thread, which
//! appends such jobs between its rounds. That saves two wake-ups, and brings a partition's batches together.

use parking_lot::{Condvar, Mutex};

#[derive(Debug)]
pub(crate) struct JobQueue<Job> {
    state: Mutex<State<Job>>,
    changed: Condvar,
    /// Held from taking jobs until they are appended, which keeps their order.
    turn: Mutex<()>,
    /// More than this is not left for the sync thread.
    max_left_bytes: usize,
}

#[derive(Debug)]
struct State<Job> {
    jobs: Vec<Job>,
    bytes: usize,
    /// The writer has been asked to take them.
    is_for_writer: bool,
    is_closed: bool,
}

/// Who is to append the jobs in a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Taker {
    Writer,
    SyncThread,
}

impl<Job> JobQueue<Job> {
    pub(crate) fn new(max_left_bytes: usize) -> Self {
        let state = State { jobs: Vec::new(), bytes: 0, is_for_writer: false, is_closed: false };
        Self { state: Mutex::new(state), changed: Condvar::new(), turn: Mutex::new(()), max_left_bytes }
    }

    /// Takes the jobs out of `jobs`, unless the queue is closed. If the answer is the sync thread, the caller must wake it.
    pub(crate) fn push(&self, jobs: &mut Vec<Job>, bytes: usize, preferred: Taker) -> Taker {
        let mut state = self.state.lock();
        if !state.is_closed {
            state.bytes += bytes;
            state.jobs.append(jobs);
        }
        if preferred == Taker::SyncThread && !state.is_for_writer && state.bytes <= self.max_left_bytes {
            return Taker::SyncThread;
        }
        state.is_for_writer = true;
        drop(state);
        self.changed.notify_one();
        Taker::Writer
    }

    /// Waits for the writer's work. Returns false once the queue is closed and empty.
    pub(crate) fn wait(&self) -> bool {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| !state.is_for_writer && !state.is_closed);
        // The sync thread may still be appending, and must queue its syncs before their queue is closed.
        !state.is_closed || !state.jobs.is_empty() || self.turn.is_locked()
    }

    /// Has `append` write all the jobs.
    pub(crate) fn take(&self, append: impl FnOnce(Vec<Job>)) {
        let _turn = self.turn.lock();
        let jobs = self.state.lock().take();
        append(jobs);
    }

    /// Has `append` write the jobs that were left for the sync thread. If the writer is at work, they go to it.
    pub(crate) fn take_left(&self, append: impl FnOnce(Vec<Job>)) {
        let mut state = self.state.lock();
        if state.is_for_writer || state.jobs.is_empty() {
            return;
        }
        let Some(_turn) = self.turn.try_lock() else {
            state.is_for_writer = true;
            self.changed.notify_one();
            return;
        };
        let jobs = state.take();
        drop(state);
        append(jobs);
    }

    pub(crate) fn close(&self) {
        self.state.lock().is_closed = true;
        self.changed.notify_all();
    }
}

impl<Job> State<Job> {
    fn take(&mut self) -> Vec<Job> {
        self.bytes = 0;
        self.is_for_writer = false;
        std::mem::take(&mut self.jobs)
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::queue::Queue;

    fn left_in(queue: &JobQueue<u32>) -> Vec<u32> {
        let mut left = Vec::new();
        queue.take_left(|jobs| left = jobs);
        left
    }

    #[test]
    fn the_sync_thread_gets_no_more_than_its_limit_and_overtakes_no_job() {
        let queue = JobQueue::new(10);
        assert_eq!(queue.push(&mut vec![1], 10, Taker::SyncThread), Taker::SyncThread);
        assert_eq!(left_in(&queue), [1]);
        assert_eq!(queue.push(&mut vec![2], 10, Taker::SyncThread), Taker::SyncThread);
        assert_eq!(queue.push(&mut vec![3], 1, Taker::SyncThread), Taker::Writer);
        assert_eq!(queue.push(&mut vec![4], 0, Taker::SyncThread), Taker::Writer);
        assert!(left_in(&queue).is_empty());
        queue.take(|jobs| {
            assert_eq!(jobs, [2, 3, 4]);
            assert_eq!(queue.push(&mut vec![5], 1, Taker::SyncThread), Taker::SyncThread);
            assert!(left_in(&queue).is_empty());
        });
        assert!(queue.wait());
        queue.take(|jobs| assert_eq!(jobs, [5]));
    }

    #[test]
    fn two_threads_append_every_job_once_and_in_order() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let queue = JobQueue::new(100);
            let syncs = Queue::<()>::default();
            let appended = Mutex::new(Vec::new());
            let append = |jobs: Vec<u32>| jobs.into_iter().for_each(|job| appended.lock().push(job));
            thread::scope(|scope| {
                let writer = scope.spawn(|| {
                    while queue.wait() {
                        queue.take(append);
                    }
                });
                scope.spawn(|| {
                    while syncs.wait() {
                        queue.take_left(append);
                    }
                });
                for job in 0..2000 {
                    let preferred = if random.u8(..10) == 0 { Taker::Writer } else { Taker::SyncThread };
                    if queue.push(&mut vec![job], random.usize(..20), preferred) == Taker::SyncThread {
                        syncs.wake();
                    }
                    // A lost wake-up would hang here.
                    if random.u8(..50) == 0 {
                        while appended.lock().last() != Some(&job) {
                            thread::yield_now();
                        }
                    }
                }
                queue.close();
                writer.join().unwrap();
                let at_stop = appended.lock().clone();
                syncs.close();
                assert!(at_stop.into_iter().eq(0..2000), "seed {seed}");
            });
        }
    }
}
