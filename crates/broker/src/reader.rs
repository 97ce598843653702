//! One consumer connection's cursors. They take turns at reading, and one at the end of its partition sleeps
//! until the high watermark moves.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::task::{Context, Poll};

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::PartitionId;
use anabranch_record::{LeaderEpoch, Offset};
use bytes::Bytes;

use crate::inbox::Inbox;
use crate::lanes::{Effort, Ends, Readable, Rest};
use crate::partition::{Leading, next_watcher_id};
use crate::{Isolation, Replicas, errors};

const MAX_CURSORS: usize = 250_000;
/// The most chunks that one read returns.
const MAX_CHUNKS: usize = 1024;
/// How much of the log one read may decode for its lanes.
const LANE_EFFORT_BYTES: usize = 16 << 20;

/// Where to start reading.
#[derive(Clone, Copy, Debug)]
pub struct Cursor {
    pub id: u64,
    pub partition: PartitionId,
    pub offset: Offset,
    /// The leader epoch that the client knows of.
    pub leader_epoch: Option<LeaderEpoch>,
    pub isolation: Isolation,
}

/// What one cursor read. An error ends the cursor.
#[derive(Debug)]
pub struct Chunk {
    pub cursor: u64,
    pub result: Result<Fetched>,
}

#[derive(Debug)]
pub struct Fetched {
    /// Whole batches. The first may begin before the cursor's offset.
    pub batches: Bytes,
    pub next_offset: Offset,
    pub high_watermark: Offset,
    pub stable_offset: Offset,
    pub log_start_offset: Offset,
    /// The cursor has read all that it may for now.
    is_caught_up: bool,
}

#[derive(Clone, Debug)]
struct Open {
    source: Readable,
    offset: Offset,
}

#[derive(Debug)]
pub struct Reader {
    replicas: Arc<Replicas>,
    id: u64,
    cursors: HashMap<u64, Open>,
    /// Cursors that may have something to read, in the order of their turns.
    ready: VecDeque<u64>,
    /// Cursors that have just caught up with their lanes.
    resting: Vec<u64>,
    rest: Rest,
    /// Chunks with no batches, which go out whether or not there is credit.
    news: Vec<Chunk>,
    woken: Arc<Inbox<u64>>,
}

impl Reader {
    pub(crate) fn new(replicas: Arc<Replicas>) -> Self {
        Self {
            replicas,
            id: next_watcher_id(),
            cursors: HashMap::new(),
            ready: VecDeque::new(),
            resting: Vec::new(),
            rest: Rest::default(),
            news: Vec::new(),
            woken: Arc::default(),
        }
    }

    /// Whether this broker takes itself for the leader, and its log ends before the cursor's offset.
    pub fn is_past_end(&self, cursor: &Cursor) -> bool {
        let source = self.replicas.readable(cursor.partition, cursor.isolation);
        source.is_ok_and(|Readable { partition, .. }| {
            cursor.offset > partition.log.log_end_offset() && partition.leading().is_ok()
        })
    }

    /// Opens a cursor, whose first chunk tells of the partition or of why it cannot be read.
    pub fn open(&mut self, cursor: Cursor) -> Result<()> {
        let invalid = |message| Err(Error::new(ErrorCode::InvalidRequest, message));
        if self.cursors.contains_key(&cursor.id) {
            return invalid(format!("cursor {} is already open", cursor.id));
        }
        if self.cursors.len() + self.news.len() >= 2 * MAX_CURSORS || self.cursors.len() >= MAX_CURSORS {
            return invalid(format!("one stream may have at most {MAX_CURSORS} cursors"));
        }
        let result = self.replicas.readable(cursor.partition, cursor.isolation).and_then(|source| {
            let partition = &source.partition;
            let Leading { epoch, settled, in_sync, min_in_sync, .. } = partition.leading()?;
            // A reader that stops at the end would stop short. Below the minimum there is no telling how long
            // this lasts, and what is known to be committed is better than nothing.
            if !settled && in_sync >= min_in_sync {
                return Err(errors::unsettled(partition));
            }
            if cursor.leader_epoch.is_some_and(|known| known > epoch) {
                return Err(Error::new(
                    ErrorCode::NotLeader,
                    format!("{partition} has a newer leader than this broker knows"),
                ));
            }
            let open = Open { source, offset: cursor.offset };
            let fetched = open.read(0, &mut Effort::quick())?;
            self.cursors.insert(cursor.id, open);
            self.schedule(cursor.id);
            Ok(fetched)
        });
        self.news.push(Chunk { cursor: cursor.id, result });
        Ok(())
    }

    pub fn close(&mut self, cursors: &[u64]) {
        for id in cursors {
            if let Some(open) = self.cursors.remove(id) {
                open.source.partition.unwatch((self.id, *id));
            }
        }
        if !cursors.is_empty() {
            self.ready.retain(|id| self.cursors.contains_key(id));
            self.resting.retain(|id| self.cursors.contains_key(id));
        }
    }

    fn schedule(&mut self, id: u64) {
        let Open { source, offset } = &self.cursors[&id];
        if !source.watch((self.id, id), *offset, &self.woken) {
            self.ready.push_back(id);
        }
    }

    /// Ready when [`read`](Self::read) has something to do.
    pub fn poll_ready(&mut self, cx: &mut Context<'_>, has_credit: bool) -> Poll<()> {
        if self.rest.poll_over(cx).is_ready() {
            std::mem::take(&mut self.resting).into_iter().for_each(|id| self.schedule(id));
        }
        while let Poll::Ready(woken) = self.woken.poll_take(cx) {
            self.ready.extend(woken.into_iter().filter(|id| self.cursors.contains_key(id)));
        }
        if !self.news.is_empty() || has_credit && !self.ready.is_empty() {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    /// Reads up to `max_bytes`, which one batch may overdraw. If it is cancelled, the reader must be dropped.
    pub async fn read(&mut self, max_bytes: usize) -> Result<Vec<Chunk>> {
        if !self.news.is_empty() {
            return Ok(self.news.drain(..self.news.len().min(MAX_CHUNKS)).collect());
        }
        let turns = || self.ready.iter().take(MAX_CHUNKS).map(|id| (*id, self.cursors[id].clone()));
        // For what is in memory, the hop to another thread and back would cost more than the read.
        let quick = turns().take_while(|(_, open)| open.may_be_quick());
        let mut chunks = read_in_turn(quick, max_bytes, Effort::quick());
        if chunks.is_empty() {
            let (turns, effort) = (Vec::from_iter(turns()), Effort::blocking(LANE_EFFORT_BYTES));
            chunks = errors::blocking(move || read_in_turn(turns, max_bytes, effort)).await?;
        }
        self.ready.drain(..chunks.len());
        chunks.retain(|Chunk { cursor, result }| {
            let (Ok(fetched), Some(open)) = (result, self.cursors.get_mut(cursor)) else {
                self.close(&[*cursor]);
                return true;
            };
            let moved = std::mem::replace(&mut open.offset, fetched.next_offset) != fetched.next_offset;
            let caught_up = open.source.lane.as_ref().filter(|_| fetched.is_caught_up);
            if caught_up.is_some_and(|lane| self.rest.begin(lane)) {
                self.resting.push(*cursor);
            } else {
                self.schedule(*cursor);
            }
            moved
        });
        Ok(chunks)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.cursors.iter().for_each(|(id, open)| open.source.partition.unwatch((self.id, *id)));
    }
}

/// One chunk for each cursor that had its turn before the bytes or the effort ran out.
fn read_in_turn(
    turns: impl IntoIterator<Item = (u64, Open)>,
    mut bytes_left: usize,
    mut effort: Effort,
) -> Vec<Chunk> {
    // What is left after a large chunk is not worth a turn.
    let worthwhile = (bytes_left / 2).max(1);
    let mut chunks = Vec::new();
    for (cursor, open) in turns {
        if bytes_left < worthwhile || effort.is_spent() {
            break;
        }
        let result = open.read(bytes_left, &mut effort);
        if !effort.may_block() && result.as_ref().is_ok_and(|fetched| fetched.next_offset == open.offset) {
            break;
        }
        bytes_left = bytes_left.saturating_sub(result.as_ref().map_or(0, |fetched| fetched.batches.len()));
        chunks.push(Chunk { cursor, result });
    }
    chunks
}

impl Open {
    /// A lane's scan stops by itself where it would need the disk.
    fn may_be_quick(&self) -> bool {
        let Readable { partition, lane, isolation } = &self.source;
        let needs_aborted =
            || *isolation == Isolation::Committed && partition.log.has_aborted(self.offset..Offset::MAX);
        lane.is_some() || partition.log.is_in_memory(self.offset) && !needs_aborted()
    }

    /// With `max_bytes` of 0 it only checks the offset, and does not touch the disk.
    fn read(&self, max_bytes: usize, effort: &mut Effort) -> Result<Fetched> {
        let Self { source: source @ Readable { partition, lane, isolation }, offset } = self;
        let (Ends { high_watermark, stable, visible }, log) = (source.ends()?, &partition.log);
        let until = if max_bytes == 0 { *offset } else { visible };
        let (batches, next_offset) = if let Some(lane) = lane {
            lane.read(*offset..until, max_bytes, true, effort).map(|read| (read.batches, read.next_offset))?
        } else {
            let read = match isolation {
                Isolation::Committed if log.has_aborted(*offset..until) => {
                    log.read_committed(*offset, until, max_bytes, true)
                }
                _ => {
                    log.read_uncached(*offset, until, max_bytes, true).map(|read| (read, Default::default()))
                }
            };
            let (mut read, aborted) = read.map_err(|error| partition.explain(errors::from_read(error)))?;
            aborted.drop_from(&mut read.bytes);
            (read.bytes, read.next_offset)
        };
        partition.traffic.read(batches.len());
        let (log_start_offset, is_caught_up) = (log.log_start_offset(), next_offset >= visible);
        Ok(Fetched {
            batches,
            next_offset,
            high_watermark,
            stable_offset: stable,
            log_start_offset,
            is_caught_up,
        })
    }
}
