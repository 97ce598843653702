//! openraft's log storage: one thread owns the disk, and takes reads and writes in order.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::path::PathBuf;
use std::sync::Arc;

use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogIdOptionExt, LogState, RaftLogReader};
use tokio::sync::{mpsc, oneshot};

use super::disk::Disk;
use super::progress::Progress;
use super::space::Space;
use super::types::{Entry, LogId, Store, Types, Vote};

const QUEUED_JOBS: usize = 64;
/// The most that one AppendEntries carries, unless a single entry is larger.
const REPLICATION_BYTES: usize = 1 << 20;

enum Job {
    Run(Box<dyn FnOnce(&mut Disk) + Send>),
    Close(oneshot::Sender<()>),
}

/// A handle to the log's thread.
#[derive(Clone)]
pub(crate) struct LogStore {
    jobs: mpsc::Sender<Job>,
    space: Space,
    store: Store,
    pub(super) progress: Arc<Progress>,
}

impl LogStore {
    pub(crate) async fn open(data_dir: PathBuf, space: Space) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel(QUEUED_JOBS);
        let (opened, outcome) = oneshot::channel();
        let room = space.clone();
        std::thread::Builder::new().name("metadata-log".into()).spawn(move || {
            room.try_make_room();
            match Disk::open(&data_dir) {
                Ok(disk) => {
                    let _ = opened.send(Ok((disk.store(), disk.progress.clone())));
                    run_jobs(disk, queue);
                }
                Err(error) => drop(opened.send(Err(error))),
            }
        })?;
        let (store, progress) = outcome.await.map_err(closed)??;
        Ok(Self { jobs, space, store, progress })
    }

    pub(crate) fn store(&self) -> Store {
        self.store
    }

    /// Finishes the queued writes and lets go of the files, whichever other handles remain.
    pub(crate) async fn close(&self) {
        // Without it there is only less to check the peers against.
        let _ = self.write(Disk::save_progress).await;
        let (done, closed) = oneshot::channel();
        if self.jobs.send(Job::Close(done)).await.is_ok() {
            let _ = closed.await;
        }
    }

    async fn submit(&self, job: impl FnOnce(&mut Disk) + Send + 'static) -> io::Result<()> {
        self.jobs.send(Job::Run(Box::new(job))).await.map_err(closed)
    }

    async fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Disk) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (reply, outcome) = oneshot::channel();
        self.submit(move |disk| drop(reply.send(job(disk)))).await?;
        outcome.await.map_err(closed)?
    }

    async fn write(&self, job: impl FnOnce(&mut Disk) -> io::Result<()> + Send + 'static) -> io::Result<()> {
        let space = self.space.clone();
        self.call(move |disk| {
            space.try_make_room();
            job(disk)
        })
        .await
    }
}

fn run_jobs(mut disk: Disk, mut queue: mpsc::Receiver<Job>) {
    while let Some(job) = queue.blocking_recv() {
        match job {
            Job::Run(job) => job(&mut disk),
            Job::Close(done) => {
                drop(disk);
                let _ = done.send(());
                return;
            }
        }
    }
}

fn closed<E>(_: E) -> io::Error {
    io::Error::other("the metadata log is closed")
}

impl RaftLogReader<Types> for LogStore {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => u64::MAX,
        };
        self.call(move |disk| disk.read(start..end, usize::MAX)).await
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.call(move |disk| disk.read(start..end, REPLICATION_BYTES)).await
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        self.call(|disk| Ok(disk.vote())).await
    }
}

// The commit index is not saved: only a leader reads the image, and only after it has committed an
// entry of its own term, so the image that it serves never goes back in time.
impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        self.call(|disk| Ok(LogState { last_purged_log_id: disk.purged(), last_log_id: disk.last_log_id()? }))
            .await
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, &vote: &Vote) -> io::Result<()> {
        self.write(move |disk| disk.save_vote(vote)).await
    }

    // Later reads queue behind the write, which is what makes the entries readable on return.
    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
        I::IntoIter: Send,
    {
        let entries = entries.into_iter().collect();
        let space = self.space.clone();
        self.submit(move |disk| {
            space.try_make_room();
            flushed.io_completed(disk.append(entries));
        })
        .await
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        self.write(move |disk| disk.truncate(last.next_index())).await
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        self.write(move |disk| disk.purge(last)).await
    }
}
