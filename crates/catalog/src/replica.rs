//! A copy of the catalog, which catches up with the schemas topic when it is asked to.

use std::sync::Arc;

use anabranch_api::v1::ReadSchemaEntriesResponse;
use anabranch_api::{Error, ErrorCode, Result, SCHEMAS_TOPIC};
use tokio::time::Instant;

use crate::{Catalog, StoredEntry};

/// Entries from some offset on.
pub type Chunk = ReadSchemaEntriesResponse;

/// The schemas topic.
pub trait Log: Send + Sync {
    /// Its end offset is at least that of every write that was answered before the call.
    fn read(&self, offset: i64) -> impl Future<Output = Result<Chunk>> + Send;
}

/// The catalog as it was at one point of the log.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub catalog: Catalog,
    /// The offset of the first entry that it has not applied.
    pub end_offset: i64,
    pub(crate) generation: String,
}

#[derive(Debug, Default)]
pub struct Replica {
    /// The last that reached the log's end.
    current: parking_lot::Mutex<Option<Arc<Snapshot>>>,
    /// Held during a refresh.
    reading: tokio::sync::Mutex<Reading>,
}

#[derive(Debug, Default)]
struct Reading {
    /// A refresh that fails or is cancelled leaves what it has read here.
    progress: Snapshot,
    /// When the last refresh began, and how it came out.
    last: Option<(Instant, Result<Arc<Snapshot>>)>,
}

impl Replica {
    /// It may be of any age, and is absent until a refresh has succeeded.
    pub fn current(&self) -> Option<Arc<Snapshot>> {
        self.current.lock().clone()
    }

    /// A snapshot with every write that was answered before this call. Callers share the next read to begin.
    pub async fn refresh(&self, log: &impl Log) -> Result<Arc<Snapshot>> {
        let asked = Instant::now();
        let mut reading = self.reading.lock().await;
        if let Some((_, outcome)) = reading.last.as_ref().filter(|(began, _)| *began > asked) {
            return outcome.clone();
        }
        let began = Instant::now();
        let outcome = catch_up(&mut reading.progress, log).await.map(|()| self.publish(&reading.progress));
        reading.last = Some((began, outcome.clone()));
        outcome
    }

    /// While nothing is written, it gives the same `Arc`.
    fn publish(&self, progress: &Snapshot) -> Arc<Snapshot> {
        let mut current = self.current.lock();
        current.take_if(|old| old.end_offset != progress.end_offset || old.generation != progress.generation);
        current.get_or_insert_with(|| Arc::new(progress.clone())).clone()
    }
}

async fn catch_up(snapshot: &mut Snapshot, log: &impl Log) -> Result<()> {
    loop {
        let chunk = log.read(snapshot.end_offset).await?;
        if chunk.generation.is_empty() && !snapshot.generation.is_empty() {
            let message = format!("the broker knows of no topic {SCHEMAS_TOPIC}, which was there before");
            return Err(Error::new(ErrorCode::Unavailable, message));
        }
        // After a restore or a forced election, the log may hold other entries at the same offsets.
        if chunk.generation != snapshot.generation || chunk.end_offset < snapshot.end_offset {
            let had_begun = snapshot.end_offset > 0;
            *snapshot = Snapshot { generation: chunk.generation, ..Snapshot::default() };
            if had_begun {
                continue;
            }
        }
        for entry in chunk.entries {
            let unreadable = |fault| {
                Error::new(
                    ErrorCode::InvalidRecord,
                    format!("offset {} of {SCHEMAS_TOPIC}: {fault}", entry.offset),
                )
            };
            snapshot.catalog.apply(StoredEntry::decode(&entry.json).map_err(unreadable)?.entry);
            snapshot.end_offset = entry.offset + 1;
        }
        snapshot.end_offset = snapshot.end_offset.max(chunk.next_offset);
        if snapshot.end_offset >= chunk.end_offset {
            return Ok(());
        }
    }
}
