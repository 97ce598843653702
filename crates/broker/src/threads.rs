//! The threads that do the broker's writing: the writers, those that sync, maintenance, and the log cleaner.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_log::StoreError;
use parking_lot::Mutex;

use crate::job_queue::JobQueue;
use crate::queue::Queue;
use crate::{Replicas, SyncKind};

const MAX_WRITERS: usize = 8;
const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(500);
const SYNC_RETRY_PAUSE: Duration = Duration::from_millis(50);

pub(crate) fn writer_count() -> usize {
    thread::available_parallelism().map_or(1, usize::from).min(MAX_WRITERS)
}

#[derive(Debug)]
pub(crate) struct Threads {
    replicas: Arc<Replicas>,
    maintenance: Arc<Queue<()>>,
    /// The writers, then the sync threads in the order of their kinds, then the rest.
    handles: Mutex<Vec<JoinHandle<()>>>,
}

impl Threads {
    pub(crate) fn start(replicas: &Arc<Replicas>) -> Result<Self> {
        let threads =
            Self { replicas: replicas.clone(), maintenance: Arc::default(), handles: Mutex::default() };
        for writer in 0..replicas.jobs.len() {
            threads.spawn("writer", move |replicas| {
                while replicas.jobs[writer].wait() {
                    replicas.write_queued(writer);
                }
            })?;
        }
        for (kind, name) in SyncKind::ALL.into_iter().zip(["sync", "sync-in-place", "write-behind"]) {
            threads.spawn(name, move |replicas| {
                while replicas.syncs[kind as usize].wait() {
                    if !replicas.sync_queued(kind, thread::sleep) {
                        thread::sleep(SYNC_RETRY_PAUSE);
                    }
                }
            })?;
        }
        let open = threads.maintenance.clone();
        threads.spawn("maintenance", move |replicas| repeat(&open, || replicas.maintain()))?;
        let open = threads.maintenance.clone();
        threads.spawn("log-cleaner", move |replicas| repeat(&open, || replicas.clean()))?;
        Ok(threads)
    }

    fn spawn(&self, name: &str, work: impl FnOnce(&Replicas) + Send + 'static) -> Result<()> {
        let replicas = self.replicas.clone();
        let spawned = thread::Builder::new().name(name.to_owned()).spawn(move || work(&replicas));
        let failed =
            |error| Error::new(ErrorCode::Internal, format!("cannot start the {name} thread: {error}"));
        self.handles.lock().push(spawned.map_err(failed)?);
        Ok(())
    }

    /// Finishes the work that was queued, and blocks until every thread has ended.
    pub(crate) fn stop(&self) {
        let mut handles = std::mem::take(&mut *self.handles.lock()).into_iter();
        self.maintenance.close();
        self.replicas.jobs.iter().for_each(JobQueue::close);
        handles.by_ref().take(self.replicas.jobs.len()).for_each(|writer| drop(writer.join()));
        for (queue, thread) in self.replicas.syncs.iter().zip(handles.by_ref()) {
            queue.close();
            drop(thread.join());
        }
        handles.for_each(|thread| drop(thread.join()));
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.replicas.jobs.iter().for_each(JobQueue::close);
        self.replicas.syncs.iter().for_each(Queue::close);
        self.maintenance.close();
    }
}

fn repeat(open: &Queue<()>, work: impl Fn() -> Vec<StoreError>) {
    let mut last_errors = Vec::new();
    while open.stays_open_for(MAINTENANCE_INTERVAL) {
        let errors: Vec<_> = work().iter().map(StoreError::to_string).collect();
        if !open.stays_open_for(Duration::ZERO) {
            return;
        }
        // Failed work is tried again at every round, and one line about it is enough.
        errors
            .iter()
            .filter(|error| !last_errors.contains(*error))
            .for_each(|error| tracing::error!("{error}"));
        last_errors = errors;
    }
}
