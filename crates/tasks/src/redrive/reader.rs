//! Reads a range of one partition of dead letters, as much at a time as one commit can mark.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use anabranch_client::{Client, Error, ErrorCode, Result};
use anabranch_consumer::{Consumer, DeadLetter, Record, Seek, StartFrom, TopicPartition};

use super::TIMEOUT;
use super::letter::Content;
use super::originals::Originals;
use super::progress::{MAX_MARKED_OFFSETS, Progress};

/// A window takes no more letters once it holds this much.
const WINDOW_BYTES: usize = 8 << 20;

/// Letters that are not finished. A later run's first window holds all of them that are still unfinished then.
#[derive(Debug)]
pub(super) struct Window {
    pub(super) records: Vec<Record>,
    /// What was found at the origin of each letter that has no copy, by the letter's offset.
    pub(super) originals: HashMap<i64, Result<Option<Content>>>,
    /// Where the next window begins.
    pub(super) end: i64,
}

pub(super) struct Reader {
    consumer: Consumer,
    arrived: VecDeque<Record>,
    originals: Originals,
    end: i64,
}

impl Reader {
    pub(super) async fn open(client: &Client, partition: TopicPartition, range: Range<i64>) -> Result<Self> {
        let builder = Consumer::builder(client).start_from(StartFrom::Earliest).stop_at_end(true);
        let consumer = builder.assign_at([(partition, Seek::Offset(range.start))]).await?;
        Ok(Self {
            consumer,
            arrived: VecDeque::new(),
            originals: Originals::new(client.clone()),
            end: range.end,
        })
    }

    pub(super) async fn next_window(&mut self, progress: &Progress) -> Result<Window> {
        let mut records = Vec::<Record>::new();
        let mut originals = HashMap::new();
        let mut bytes = 0;
        while let Some(record) = self.next_record().await? {
            let offset = record.offset();
            if progress.is_finished(offset) {
                continue;
            }
            let is_too_far =
                records.first().is_some_and(|first| offset - first.offset() >= MAX_MARKED_OFFSETS);
            if is_too_far || bytes >= WINDOW_BYTES {
                self.arrived.push_front(record);
                return Ok(Window { records, originals, end: offset });
            }
            bytes += size_of_fields(&record);
            if let Some(letter) = DeadLetter::parse(&record).ok().filter(|letter| !letter.has_copy()) {
                let original = self.originals.read(letter.origin(), letter.origin_offset()).await;
                let original = original.map(|found| found.filter(|found| found.may_precede(&record)));
                bytes += original.iter().flatten().map(Content::size_bytes).sum::<usize>();
                originals.insert(offset, original);
            }
            records.push(record);
        }
        Ok(Window { records, originals, end: self.end })
    }

    async fn next_record(&mut self) -> Result<Option<Record>> {
        if self.arrived.is_empty() {
            let silent = |_| {
                let message =
                    format!("no dead letter could be read for {TIMEOUT:?}; run it again for the rest");
                Error::new(ErrorCode::TimedOut, message)
            };
            let batch = self.consumer.recv_batch(MAX_MARKED_OFFSETS as usize);
            self.arrived = tokio::time::timeout(TIMEOUT, batch).await.map_err(silent)??.into();
        }
        Ok(self.arrived.pop_front().filter(|record| record.offset() < self.end))
    }
}

fn size_of_fields(record: &Record) -> usize {
    let headers = record.headers().flat_map(|header| [Some(header.name), header.value]);
    headers.chain([record.key(), record.value()]).flatten().map(<[u8]>::len).sum()
}
