//! Schedules the reads of one stream. Its cursors take turns, and one that has caught up sleeps until the high
//! watermark moves.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::task::{Context, Poll};

use anabranch_api::{Error, ErrorCode, NodeId, Result, TopicId};
use anabranch_cluster::{Image, PartitionId};
use anabranch_record::{LeaderEpoch, Offset};
use bytes::Bytes;

use super::{
    AbortedBatches, Effort, FetchLinger, Isolation, Locality, LogOffsets, ReadParams, ReadSource, ReadStop,
};
use crate::inbox::Inbox;
use crate::watchers::next_watcher_id;
use crate::{Replicas, errors};

const MAX_CURSORS: usize = 250_000;
/// The most chunks that one read returns.
const MAX_CHUNKS: usize = 1024;
/// How much of the log one read may decode for its lanes.
const LANE_EFFORT_BYTES: usize = 16 << 20;

/// Where to start reading.
#[derive(Clone, Debug)]
pub struct Cursor {
    pub id: u64,
    pub partition: PartitionId,
    pub offset: Offset,
    /// The leader epoch that the client knows of.
    pub leader_epoch: Option<LeaderEpoch>,
    pub isolation: Isolation,
    pub locality: Locality,
    /// A leader does not send it to a follower.
    pub leader_only: bool,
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
    pub offsets: LogOffsets,
    /// The cursor has ended, and its client is to go on at this follower.
    pub preferred_read_replica: Option<NodeId>,
    stop: ReadStop,
}

#[derive(Clone, Debug)]
struct OpenCursor {
    /// As the client named it, so a lane topic and not its source.
    topic: TopicId,
    source: ReadSource,
    offset: Offset,
    leader_only: bool,
}

#[derive(Debug)]
pub struct CursorReader {
    replicas: Arc<Replicas>,
    id: u64,
    cursors: HashMap<u64, OpenCursor>,
    /// Cursors that may have something to read, in the order of their turns.
    ready: VecDeque<u64>,
    /// Cursors that have just caught up with their lanes.
    lingering: Vec<u64>,
    linger: FetchLinger,
    /// Chunks with no batches, which go out whether or not there is credit.
    notices: Vec<Chunk>,
    woken: Arc<Inbox<u64>>,
}

impl CursorReader {
    pub(crate) fn new(replicas: Arc<Replicas>) -> Self {
        Self {
            replicas,
            id: next_watcher_id(),
            cursors: HashMap::new(),
            ready: VecDeque::new(),
            lingering: Vec::new(),
            linger: FetchLinger::default(),
            notices: Vec::new(),
            woken: Arc::default(),
        }
    }

    /// Whether this broker takes itself for the leader, and its log ends before the cursor's offset.
    pub fn is_past_end(&self, cursor: &Cursor) -> bool {
        let source = ReadSource::open(&self.replicas, cursor.partition, cursor.isolation);
        source.is_ok_and(|ReadSource { partition, .. }| {
            cursor.offset > partition.log.log_end_offset() && partition.leading().is_ok()
        })
    }

    /// Opens a cursor, whose first chunk tells of the partition or of why it cannot be read.
    pub fn open(&mut self, cursor: Cursor) -> Result<()> {
        let invalid = |message| Err(Error::new(ErrorCode::InvalidRequest, message));
        if self.cursors.contains_key(&cursor.id) {
            return invalid(format!("cursor {} is already open", cursor.id));
        }
        if self.cursors.len() + self.notices.len() >= 2 * MAX_CURSORS || self.cursors.len() >= MAX_CURSORS {
            return invalid(format!("one stream may have at most {MAX_CURSORS} cursors"));
        }
        let result =
            ReadSource::open(&self.replicas, cursor.partition, cursor.isolation).and_then(|source| {
                let source = source.with_locality(cursor.locality.clone());
                source.check_can_begin(cursor.leader_epoch)?;
                let Cursor { partition, offset, leader_only, .. } = cursor;
                let open = OpenCursor { topic: partition.topic, source, offset, leader_only };
                let fetched = open.read(&self.replicas.image(), 0, &mut Effort::quick())?;
                if fetched.preferred_read_replica.is_none() {
                    self.cursors.insert(cursor.id, open);
                    self.schedule(cursor.id);
                }
                Ok(fetched)
            });
        self.notices.push(Chunk { cursor: cursor.id, result });
        Ok(())
    }

    pub fn close(&mut self, cursors: &[u64]) {
        for id in cursors {
            if let Some(open) = self.cursors.remove(id) {
                open.source.unwatch((self.id, *id));
            }
        }
        if !cursors.is_empty() {
            self.ready.retain(|id| self.cursors.contains_key(id));
            self.lingering.retain(|id| self.cursors.contains_key(id));
        }
    }

    /// Each open cursor's id and topic.
    pub fn open_cursors(&self) -> impl Iterator<Item = (u64, TopicId)> {
        self.cursors.iter().map(|(id, open)| (*id, open.topic))
    }

    fn schedule(&mut self, id: u64) {
        let OpenCursor { source, offset, .. } = &self.cursors[&id];
        if !source.watch((self.id, id), *offset, &self.woken) {
            self.ready.push_back(id);
        }
    }

    /// Ready when [`read`](Self::read) has something to do.
    pub fn poll_ready(&mut self, cx: &mut Context<'_>, has_credit: bool) -> Poll<()> {
        if self.linger.poll_over(cx).is_ready() {
            std::mem::take(&mut self.lingering).into_iter().for_each(|id| self.schedule(id));
        }
        while let Poll::Ready(woken) = self.woken.poll_take(cx) {
            self.ready.extend(woken.into_iter().filter(|id| self.cursors.contains_key(id)));
        }
        if !self.notices.is_empty() || has_credit && !self.ready.is_empty() {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    /// Reads up to `max_bytes`, which one batch may overdraw. If it is cancelled, the reader must be dropped.
    pub async fn read(&mut self, max_bytes: usize) -> Result<Vec<Chunk>> {
        if !self.notices.is_empty() {
            return Ok(self.notices.drain(..self.notices.len().min(MAX_CHUNKS)).collect());
        }
        let image = self.replicas.image();
        let turns = || self.ready.iter().take(MAX_CHUNKS).map(|id| (*id, self.cursors[id].clone()));
        // For what is in memory, the hop to another thread and back would cost more than the read.
        let mut chunks = read_in_turn(&image, turns(), max_bytes, Effort::quick());
        if chunks.is_empty() {
            let turns = Vec::from_iter(turns());
            let effort = Effort::blocking(LANE_EFFORT_BYTES);
            chunks = errors::blocking(move || read_in_turn(&image, turns, max_bytes, effort)).await?;
        }
        self.ready.drain(..chunks.len());
        chunks.retain(|Chunk { cursor, result }| {
            let goes_on = result.as_ref().ok().filter(|fetched| fetched.preferred_read_replica.is_none());
            let (Some(fetched), Some(open)) = (goes_on, self.cursors.get_mut(cursor)) else {
                self.close(&[*cursor]);
                return true;
            };
            let moved = std::mem::replace(&mut open.offset, fetched.next_offset) != fetched.next_offset;
            let caught_up = open.source.lane.as_ref().filter(|_| fetched.stop == ReadStop::CaughtUp);
            if caught_up.is_some_and(|lane| self.linger.start(lane)) {
                self.lingering.push(*cursor);
            } else if let ReadStop::Downloading(seen) = fetched.stop {
                if !open.source.watch_downloads((self.id, *cursor), seen, &self.woken) {
                    self.ready.push_back(*cursor);
                }
            } else {
                self.schedule(*cursor);
            }
            moved
        });
        Ok(chunks)
    }
}

impl Drop for CursorReader {
    fn drop(&mut self) {
        self.cursors.iter().for_each(|(id, open)| open.source.unwatch((self.id, *id)));
    }
}

/// One chunk for each cursor that had its turn before the bytes or the effort ran out.
fn read_in_turn(
    image: &Image,
    turns: impl IntoIterator<Item = (u64, OpenCursor)>,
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
        let result = open.read(image, bytes_left, &mut effort);
        let is_stuck = |fetched: &Fetched| {
            fetched.next_offset == open.offset && fetched.preferred_read_replica.is_none()
        };
        if !effort.may_block() && result.as_ref().is_ok_and(is_stuck) {
            break;
        }
        bytes_left = bytes_left.saturating_sub(result.as_ref().map_or(0, |fetched| fetched.batches.len()));
        chunks.push(Chunk { cursor, result });
    }
    chunks
}

impl OpenCursor {
    /// With `max_bytes` of 0 it only checks the offset.
    fn read(&self, image: &Image, max_bytes: usize, effort: &mut Effort) -> Result<Fetched> {
        if !self.leader_only
            && let Some((replica, offsets)) = self.source.preferred_read_replica(image, self.offset)
        {
            return Ok(Fetched {
                batches: Bytes::new(),
                next_offset: self.offset,
                offsets,
                preferred_read_replica: Some(replica),
                stop: ReadStop::MaxBytes,
            });
        }
        let params = ReadParams {
            offset: self.offset,
            max_bytes,
            min_one_batch: max_bytes > 0,
            aborted_batches: AbortedBatches::Removed,
            zero_copy: false,
        };
        let result = self.source.read(params, effort)?;
        Ok(Fetched {
            batches: result.batches.expect_memory(),
            next_offset: result.next_offset,
            offsets: result.offsets,
            preferred_read_replica: None,
            stop: result.stop,
        })
    }
}
