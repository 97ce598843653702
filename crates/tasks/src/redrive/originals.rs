//! Reads the records that dead letters only point to, as a share group's do unless it copies them.

use std::collections::HashMap;

use anabranch_client::{Client, Error, ErrorCode, Result};
use anabranch_consumer::{Consumer, Isolation, Record, Seek, StartFrom, TopicPartition};

use super::TIMEOUT;
use super::letter::Content;

const MAX_PARTITIONS: usize = 16;
const PREFETCH_BYTES: usize = 256 << 10;
/// A cursor reads on to an offset that is at most this far ahead. For any other, a new one is opened.
const MAX_SKIPPED_OFFSETS: i64 = 2000;

struct Cursor {
    consumer: Consumer,
    /// The offset that was last asked for.
    offset: i64,
    /// The first record at or after that.
    record: Option<Record>,
}

impl Cursor {
    async fn open(client: &Client, partition: &TopicPartition, offset: i64) -> Result<Self> {
        let builder = Consumer::builder(client)
            .start_from(StartFrom::Earliest)
            .isolation(Isolation::ReadUncommitted)
            .prefetch_bytes(PREFETCH_BYTES)
            .stop_at_end(true);
        let mut consumer = builder.assign_at([(partition.clone(), Seek::Offset(offset))]).await?;
        let record = consumer.recv().await?;
        Ok(Self { consumer, offset, record })
    }

    fn can_reach(&self, offset: i64) -> bool {
        (0..=MAX_SKIPPED_OFFSETS).contains(&(offset - self.offset))
    }

    async fn read(&mut self, offset: i64) -> Result<Option<Content>> {
        self.offset = offset;
        while self.record.as_ref().is_some_and(|record| record.offset() < offset) {
            self.record = self.consumer.recv().await?;
        }
        Ok(self.record.as_ref().filter(|record| record.offset() == offset).map(Content::of_original))
    }
}

pub(super) struct Originals {
    client: Client,
    cursors: HashMap<TopicPartition, Cursor>,
    /// The last partition that could not be read. It is not waited for again.
    failed: Option<(TopicPartition, Error)>,
}

impl Originals {
    pub(super) fn new(client: Client) -> Self {
        Self { client, cursors: HashMap::new(), failed: None }
    }

    /// `None` if the partition no longer has the record.
    pub(super) async fn read(&mut self, partition: &TopicPartition, offset: i64) -> Result<Option<Content>> {
        if let Some((_, error)) = self.failed.as_ref().filter(|(failed, _)| failed == partition) {
            return Err(error.clone());
        }
        let silent = |_| Err(Error::new(ErrorCode::TimedOut, format!("no answer within {TIMEOUT:?}")));
        let outcome =
            tokio::time::timeout(TIMEOUT, self.try_read(partition, offset)).await.unwrap_or_else(silent);
        outcome.inspect_err(|error| self.failed = Some((partition.clone(), error.clone())))
    }

    async fn try_read(&mut self, partition: &TopicPartition, offset: i64) -> Result<Option<Content>> {
        let mut cursor = match self.cursors.remove(partition).filter(|cursor| cursor.can_reach(offset)) {
            Some(cursor) => cursor,
            None => match Cursor::open(&self.client, partition, offset).await {
                Err(error) if error.code() == ErrorCode::OffsetOutOfRange => return Ok(None),
                opened => opened?,
            },
        };
        let content = cursor.read(offset).await?;
        if self.cursors.len() == MAX_PARTITIONS {
            self.cursors.clear();
        }
        self.cursors.insert(partition.clone(), cursor);
        Ok(content)
    }
}
