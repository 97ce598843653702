//! Writes to the schemas topic, so that any number of registries agree with no leader among them.
//!
//! A write names the offset that it must get, which is the end of what its writer had read. So it is appended only if
//! its decision was made on the whole log. A writer that loses reads on, and decides again.

use std::sync::Arc;
use std::time::Duration;

use anabranch_api::{Error, Result};
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, sleep, timeout_at};
use uuid::Uuid;

use crate::rules::{Decision, Outcome};
use crate::{Catalog, Code, Log, Refusal, Replica, Snapshot, StoredEntry};

/// Below the 30 seconds after which most clients give up.
const WRITE_TIMEOUT: Duration = Duration::from_secs(25);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// How many schemas are parsed at once, which bounds the memory that they take.
const PARSERS: usize = 4;

/// Entries that are appended together or not at all.
#[derive(Clone, Debug)]
pub struct Change {
    pub expected_offset: i64,
    pub entries: Vec<String>,
    /// Who asked the registry for it.
    pub principal: String,
}

pub trait WritableLog: Log {
    /// One try. After a retriable error the change may have been appended, or may yet be.
    fn append(&self, change: &Change) -> impl Future<Output = Result<()>> + Send;
}

#[derive(Debug)]
pub struct Store<L> {
    log: L,
    replica: Replica,
    /// One process's writes take turns, rather than race.
    writing: Mutex<()>,
    parsers: Arc<Semaphore>,
}

impl<L: WritableLog> Store<L> {
    pub fn new(log: L) -> Self {
        Self {
            log,
            replica: Replica::default(),
            writing: Mutex::new(()),
            parsers: Arc::new(Semaphore::new(PARSERS)),
        }
    }

    /// As [`Replica::current`].
    pub fn current(&self) -> Option<Arc<Snapshot>> {
        self.replica.current()
    }

    /// As [`Replica::refresh`].
    pub async fn refresh(&self) -> Result<Arc<Snapshot>, Refusal> {
        self.replica.refresh(&self.log).await.map_err(|error| failed("read", &error))
    }

    /// Runs work that parses schemas, on a thread that may block.
    pub async fn compute<T: Send + 'static>(
        &self,
        snapshot: &Arc<Snapshot>,
        work: impl FnOnce(&Catalog) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let turn = self.parsers.clone().acquire_owned().await;
        let snapshot = snapshot.clone();
        let outcome = tokio::task::spawn_blocking(move || (work(&snapshot.catalog), turn).0).await;
        outcome
            .map_err(|error| Code::StoreFailed.because(format!("The schema could not be checked: {error}")))?
    }

    /// Decides on the latest catalog, and writes what was decided.
    pub async fn change<T: Send + 'static>(
        &self,
        principal: &str,
        decide: impl Fn(&Catalog) -> Outcome<T> + Send + Sync + 'static,
    ) -> Result<T, Refusal> {
        let deadline = Instant::now() + WRITE_TIMEOUT;
        let mut last_error = None;
        let outcome =
            timeout_at(deadline, self.decide_and_write(principal, Arc::new(decide), &mut last_error)).await;
        outcome.unwrap_or_else(|_| {
            let cause =
                last_error.map_or_else(|| "the registry is busy".to_owned(), |error| error.to_string());
            Err(Code::TimedOut
                .because(format!("The change timed out, and may or may not have been made: {cause}")))
        })
    }

    async fn decide_and_write<T: Send + 'static>(
        &self,
        principal: &str,
        decide: Arc<impl Fn(&Catalog) -> Outcome<T> + Send + Sync + 'static>,
        last_error: &mut Option<Error>,
    ) -> Result<T, Refusal> {
        let mut turn = None;
        loop {
            let snapshot = self.refresh().await?;
            let decide = decide.clone();
            let Decision { entries, answer } =
                self.compute(&snapshot, move |catalog| decide(catalog)).await?;
            // Most registrations find their schema, and so wait for nobody.
            if entries.is_empty() {
                return Ok(answer);
            }
            if turn.is_none() {
                turn = Some(self.writing.lock().await);
                if self.refresh().await?.end_offset != snapshot.end_offset {
                    continue;
                }
            }
            let id = Uuid::new_v4();
            let change = Change {
                expected_offset: snapshot.end_offset,
                entries: entries.into_iter().map(|entry| entry.encode(id)).collect(),
                principal: principal.to_owned(),
            };
            if self.write(&change, id, last_error).await? {
                return Ok(answer);
            }
        }
    }

    /// Returns once the change's offset is taken, and says whether by this change.
    async fn write(
        &self,
        change: &Change,
        id: Uuid,
        last_error: &mut Option<Error>,
    ) -> Result<bool, Refusal> {
        loop {
            match self.log.append(change).await {
                Ok(()) => return Ok(true),
                Err(error) if error.is_retriable() => *last_error = Some(error),
                Err(error) => return Err(failed("written", &error)),
            }
            match self.log.read(change.expected_offset).await {
                Ok(chunk) if chunk.end_offset < change.expected_offset => return Ok(false),
                Ok(chunk) => {
                    if let Some(first) = chunk.entries.first() {
                        return Ok(StoredEntry::decode(&first.json).is_ok_and(|stored| stored.change == id));
                    }
                }
                Err(error) => *last_error = Some(error),
            }
            sleep(RETRY_INTERVAL).await;
        }
    }
}

fn failed(action: &str, error: &Error) -> Refusal {
    Code::StoreFailed.because(format!("The registry's topic cannot be {action}: {error}"))
}
