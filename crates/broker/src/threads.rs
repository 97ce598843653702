//! The threads that do the broker's writing: the writers, the one that syncs, and the one that maintains.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_log::{AppendContext, LogId, Store, StoreError};
use anabranch_service::now_ms;
use parking_lot::{Condvar, Mutex};

use crate::appender::Job;
use crate::errors;
use crate::inbox::Wakers;
use crate::partition::Partition;
use crate::space::Space;

const MAX_WRITERS: usize = 8;
const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(500);
const SYNC_RETRY_PAUSE: Duration = Duration::from_millis(50);

/// Work for one thread. What goes in is bounded by each connection's window, or by the number of partitions.
#[derive(Debug)]
struct Queue<T> {
    state: Mutex<(Vec<T>, bool)>,
    changed: Condvar,
}

impl<T> Queue<T> {
    fn new() -> Arc<Self> {
        Arc::new(Self { state: Mutex::new((Vec::new(), false)), changed: Condvar::new() })
    }

    /// Takes the items out of `items`, unless the queue is closed.
    fn push(&self, items: &mut Vec<T>) {
        let mut state = self.state.lock();
        if !state.1 && !items.is_empty() {
            state.0.append(items);
            drop(state);
            self.changed.notify_one();
        }
    }

    /// Waits for work, and takes all of it. `None` once the queue is closed and empty.
    fn take(&self) -> Option<Vec<T>> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |(items, closed)| items.is_empty() && !*closed);
        Some(std::mem::take(&mut state.0)).filter(|items| !items.is_empty())
    }

    /// Waits for `time`, and says whether the queue is still open.
    fn stays_open_for(&self, time: Duration) -> bool {
        let mut state = self.state.lock();
        self.changed.wait_while_for(&mut state, |(_, closed)| !*closed, time);
        !state.1
    }

    fn close(&self) {
        self.state.lock().1 = true;
        self.changed.notify_all();
    }
}

#[derive(Debug)]
pub(crate) struct Threads {
    writers: Vec<Arc<Queue<Job>>>,
    syncs: Arc<Queue<Arc<Partition>>>,
    maintenance: Arc<Queue<()>>,
    /// The writers, then the sync thread, then the maintenance thread.
    handles: Mutex<Vec<JoinHandle<()>>>,
}

impl Threads {
    pub(crate) fn start(store: &Arc<Store>, space: &Arc<Space>) -> Result<Self> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let writers = (0..cores.min(MAX_WRITERS)).map(|_| Queue::new()).collect();
        let threads =
            Self { writers, syncs: Queue::new(), maintenance: Queue::new(), handles: Mutex::default() };
        for jobs in &threads.writers {
            let (jobs, syncs, space) = (jobs.clone(), threads.syncs.clone(), space.clone());
            threads.spawn("writer", move || write(&jobs, &syncs, &space))?;
        }
        let (syncs, synced) = (threads.syncs.clone(), store.clone());
        threads.spawn("sync", move || sync(&syncs, &synced))?;
        let (open, store, space) = (threads.maintenance.clone(), store.clone(), space.clone());
        threads.spawn("maintenance", move || maintain(&open, &store, &space))?;
        Ok(threads)
    }

    fn spawn(&self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let spawned = thread::Builder::new().name(name.to_owned()).spawn(work);
        let failed =
            |error| Error::new(ErrorCode::Internal, format!("cannot start the {name} thread: {error}"));
        self.handles.lock().push(spawned.map_err(failed)?);
        Ok(())
    }

    /// One partition's jobs always go to the same writer, which keeps their order.
    pub(crate) fn write(&self, mut jobs: Vec<Job>) {
        let writer_of = |job: &Job| {
            (usize::from(job.partition.id.topic.0[15]) + job.partition.id.index as usize) % self.writers.len()
        };
        let mut wakers = Wakers::default();
        while let Some(writer) = jobs.first().map(writer_of) {
            let mut share: Vec<_> = jobs.extract_if(.., |job| writer_of(job) == writer).collect();
            self.writers[writer].push(&mut share);
            share.into_iter().for_each(|job| job.reply.send(Err(errors::stopping()), &mut wakers));
        }
    }

    /// Finishes the work that was queued, and blocks until every thread has ended.
    pub(crate) fn stop(&self) {
        let mut handles = std::mem::take(&mut *self.handles.lock()).into_iter();
        self.maintenance.close();
        self.writers.iter().for_each(|jobs| jobs.close());
        handles.by_ref().take(self.writers.len()).for_each(|writer| drop(writer.join()));
        self.syncs.close();
        handles.for_each(|thread| drop(thread.join()));
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.writers.iter().for_each(|jobs| jobs.close());
        self.syncs.close();
        self.maintenance.close();
    }
}

fn write(queue: &Queue<Job>, syncs: &Queue<Arc<Partition>>, space: &Space) {
    while let Some(mut jobs) = queue.take() {
        // The sort is stable, and brings a partition's batches together for one write.
        jobs.sort_by_key(|job| job.partition.id);
        let (mut jobs, mut wakers, mut unsynced) =
            (jobs.into_iter().peekable(), Wakers::default(), Vec::new());
        while let Some(first) = jobs.next() {
            let (partition, writer_epoch) = (first.partition.clone(), first.writer_epoch);
            // A job that expects an offset begins a run, so that the log's end is where it would go.
            let belongs = |job: &Job| {
                Arc::ptr_eq(&job.partition, &partition)
                    && job.writer_epoch == writer_epoch
                    && job.expected_offset.is_none()
            };
            let run = std::iter::once(first).chain(std::iter::from_fn(|| jobs.next_if(belongs))).collect();
            if write_run(&partition, run, space, &mut wakers)
                && !partition.sync_queued.swap(true, Ordering::AcqRel)
            {
                unsynced.push(partition);
            }
        }
        syncs.push(&mut unsynced);
    }
}

/// Appends one partition's jobs, and says whether its log now needs a sync.
fn write_run(partition: &Partition, mut jobs: Vec<Job>, space: &Space, wakers: &mut Wakers) -> bool {
    let mut refuse = |job: Job, error| {
        job.turn.refuse();
        job.reply.send(Err(error), wakers);
    };
    for job in jobs.extract_if(.., |job| job.turn.check().is_err()).collect::<Vec<_>>() {
        let error = job.turn.check().expect_err("a refusal is never taken back");
        refuse(job, error);
    }
    if let Some(expected) = jobs.first().and_then(|job| job.expected_offset)
        && expected != partition.log.end_offset()
    {
        let message = format!("{partition} ends at offset {}, not {expected}", partition.log.end_offset());
        refuse(jobs.remove(0), Error::new(ErrorCode::Unavailable, message));
    }
    let Some(writer_epoch) = jobs.first().map(|job| job.writer_epoch) else { return false };
    let room = if partition.internal {
        space.make_room();
        Ok(())
    } else {
        space.admit(jobs.iter().map(|job| job.batch.bytes().len() as u64).sum())
    };
    let epoch = match room.and_then(|()| partition.leading()) {
        Ok(leading) => leading.leadership.epoch,
        Err(error) => {
            jobs.into_iter().for_each(|job| refuse(job, error.clone()));
            return false;
        }
    };
    let batches: Vec<_> = jobs.iter().map(|job| job.batch.clone()).collect();
    let results =
        partition.log.append(&batches, AppendContext { leader_epoch: epoch, now_ms: now_ms(), writer_epoch });
    let mut appended = Vec::with_capacity(jobs.len());
    for (job, result) in jobs.into_iter().zip(results) {
        match result {
            Ok(place) => appended.push((job.reply, job.acks, place)),
            Err(error) => refuse(job, partition.explain(errors::from_append(error))),
        }
    }
    !appended.is_empty() && partition.appended(epoch, appended.into_iter(), wakers)
}

/// Each round syncs whatever was written during the one before, so the busier the broker, the larger the groups.
fn sync(queue: &Queue<Arc<Partition>>, store: &Store) {
    while let Some(partitions) = queue.take() {
        // Cleared first, so that a write which this round misses asks for another.
        for partition in &partitions {
            partition.sync_queued.swap(false, Ordering::AcqRel);
        }
        let logs: Vec<_> = partitions.iter().map(|partition| partition.log.clone()).collect();
        let failures = store.sync(&logs);
        let (mut wakers, mut again) = (Wakers::default(), Vec::new());
        for partition in partitions {
            match failures
                .iter()
                .find(|failure| failure.log == LogId::from(partition.id))
                .map(|failure| &failure.error)
            {
                None => partition.synced(&mut wakers),
                Some(error @ StoreError::Offline(_)) => {
                    if partition.leading().is_ok() {
                        tracing::error!("{partition}: {error}");
                    }
                    partition.failed(error, &mut wakers);
                }
                // The disk was never reached, so this is no failed sync that is being retried.
                Some(error) => {
                    tracing::warn!("{partition} waits for its sync: {error}");
                    again.push(partition);
                }
            }
        }
        drop(wakers);
        if !again.is_empty() {
            thread::sleep(SYNC_RETRY_PAUSE);
            again.retain(|partition| !partition.sync_queued.swap(true, Ordering::AcqRel));
            queue.push(&mut again);
        }
    }
}

fn maintain(open: &Queue<()>, store: &Store, space: &Space) {
    let mut last_errors = Vec::new();
    while open.stays_open_for(MAINTENANCE_INTERVAL) {
        space.review();
        let errors: Vec<_> = store.maintain(now_ms()).iter().map(StoreError::to_string).collect();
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
