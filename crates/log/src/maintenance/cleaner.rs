//! The log cleaner: rewrites sealed segments without the records that a later one with the same key replaces.
//!
//! Only completed transactions are compacted. Aborted records are removed at once, and replace nothing. A marker
//! stays while its transaction has a record, and from then on is kept as a tombstone is.
//!
//! The new segments are new files. They take effect on disk with the log's next checkpoint, and only then
//! are the old ones removed, so a crash leaves one set or the other.

use std::collections::{HashMap, HashSet};
use std::io;
use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use anabranch_record::{
    BatchBuilder, BatchError, BatchHeader, Offset, ProducerId, RecordRef, Records, batches,
};
use bytes::Bytes;

use crate::error::{Context, Result};
use crate::layout::SegmentId;
use crate::log::{flush, transaction_index};
use crate::segment::Segment;
use crate::store::CLOSED;
use crate::{AbortedTransactions, Log, LogConfig, StoreError};

const CHUNK_BYTES: usize = 1 << 20;
/// How soon to look again at a tombstone that has expired, and that a replica lacks.
const UNREPLICATED_TOMBSTONE_RETRY_MS: i64 = 600_000;
/// What a key costs beyond its bytes: its slot in a table that may be half empty, and its allocation.
const KEY_OVERHEAD_BYTES: usize = 72;

/// The leading segments that may be compacted, if it is time to.
pub(crate) fn cleanable_segments(log: &Log, config: &LogConfig, now_ms: i64) -> Option<Vec<Arc<Segment>>> {
    let progress = log.cleaner.progress();
    if !config.compact || now_ms < progress.retry_at_ms {
        return None;
    }
    let age = |time: Option<i64>| now_ms.saturating_sub(time.unwrap_or(now_ms)).max(0);
    let last_stable = log.last_stable_offset(log.high_watermark());
    let segments = log.segments.read();
    let mut count = 0;
    let mut total = 0;
    let mut dirty = 0;
    let mut overdue = false;
    for segment in &segments[..segments.len() - 1] {
        let state = segment.state.read();
        if state.end.offset > progress.first_dirty_offset {
            if state.end.offset > last_stable || age(state.newest_ms()) < config.min_compaction_lag_ms {
                break;
            }
            dirty += state.end.position;
            overdue |= age(state.first_append_ms) >= config.max_compaction_lag_ms;
        }
        total += state.end.position;
        count += 1;
    }
    let due = overdue
        || (dirty > 0 && dirty as f64 >= config.min_cleanable_dirty_ratio * total as f64)
        || (count > 0 && progress.next_delete_horizon_ms.is_some_and(|horizon| horizon <= now_ms));
    due.then(|| segments[..count].to_vec())
}

/// Compacts as much of `segments` as the offset map allows, and returns those that were replaced.
pub(crate) fn clean(
    log: &Log,
    mut segments: Vec<Arc<Segment>>,
    config: &LogConfig,
    now_ms: i64,
) -> Result<Vec<Arc<Segment>>> {
    // Recovery needs the old segments whole until a checkpoint names the new ones.
    flush::flush(log)?;
    let first_dirty_offset = log.cleaner.progress().first_dirty_offset;
    let mut pass = CleanerPass {
        log,
        config,
        now_ms,
        start: log.log_start_offset(),
        last_visible: log.high_watermark() - 1,
        replicated: log.cleaner.replicated_offset(),
        offset_map: HashMap::new(),
        mapped_before: first_dirty_offset.max(log.log_start_offset()),
        next_delete_horizon_ms: None,
        producers_with_records: HashSet::new(),
        written: Vec::new(),
    };
    pass.build_offset_map(&segments)?;
    segments.retain(|segment| segment.id.base < pass.mapped_before);
    if let Err(error) = pass.rewrite(&segments) {
        // Recovery removes any that are left.
        for segment in &pass.written {
            let _ = segment.remove();
        }
        return Err(error);
    }

    log.segments.count_replacement(&segments, &pass.written);
    // Retention leaves the log alone during a pass, so these are still the first.
    let mut transactions = log.transactions.write();
    log.segments.replace_oldest(segments.len(), pass.written);
    transactions
        .aborted_mut()
        .truncate_from_start(segments.last().map_or(Offset::ZERO, |last| last.end().offset));
    drop(transactions);
    log.cleaner.finish_pass(pass.mapped_before, pass.next_delete_horizon_ms);
    log.mark_dirty();
    Ok(segments)
}

/// One run of the cleaner over one log.
struct CleanerPass<'a> {
    log: &'a Log,
    config: &'a LogConfig,
    now_ms: i64,
    start: Offset,
    /// This record stays even as an expired tombstone: Kafka's clients move only by the batches that they
    /// get, and would never reach the end.
    last_visible: Offset,
    /// Tombstones from here on stay, for a replica that still has the records that they delete.
    replicated: Offset,
    /// Each key's last offset in the part that was not clean. Whole keys, so that none can collide.
    offset_map: HashMap<Box<[u8]>, Offset>,
    /// The offset map covers the records before this offset.
    mapped_before: Offset,
    next_delete_horizon_ms: Option<i64>,
    /// The producers whose transaction, at the place that the rewrite has reached, keeps a record.
    producers_with_records: HashSet<ProducerId>,
    written: Vec<Arc<Segment>>,
}

/// Whole batches of a segment.
struct Chunk {
    bytes: Bytes,
    /// The aborted transactions among them.
    aborted: AbortedTransactions,
    next_offset: Offset,
}

impl CleanerPass<'_> {
    /// Reads and verifies about [`CHUNK_BYTES`] of batches, from `from` on.
    fn read(&self, segment: &Arc<Segment>, from: Offset) -> Result<Chunk> {
        self.log.check_online()?;
        if self.log.env.cleaner_stopped.load(SeqCst) {
            return Err(StoreError::Offline(CLOSED.into()));
        }
        let span = segment.locate(from, Offset::MAX, CHUNK_BYTES).map_err(|error| self.log.fail(error))?;
        let bytes = span.read().map_err(|error| self.log.fail(error))?;
        let aborted = transaction_index::collect_aborted(self.log, from..span.end.offset)
            .map_err(|error| self.log.fail(error))?;
        Ok(Chunk { bytes, aborted, next_offset: span.end.offset })
    }

    fn decode(&self, batch: Bytes) -> Result<Records, BatchError> {
        Records::decode(batch, self.log.env.options.max_expanded_bytes)
    }

    /// Maps whole batches until the map is full, and so always at least one.
    fn build_offset_map(&mut self, segments: &[Arc<Segment>]) -> Result<()> {
        let mut map_bytes = 0;
        for segment in segments {
            while self.mapped_before < segment.end().offset {
                let Chunk { bytes: chunk, aborted, .. } = self.read(segment, self.mapped_before)?;
                for batch in batches(&chunk).flatten() {
                    if batch.header().last_offset() < self.mapped_before {
                        continue;
                    }
                    if !batch.header().is_control() && !aborted.covers(batch.header()) {
                        let mapped = self.map_batch(chunk.slice_ref(batch.as_bytes()));
                        map_bytes += mapped.map_err(|error| segment.file.damaged(error.to_string()))?;
                    }
                    self.mapped_before = batch.header().next_offset();
                    if map_bytes >= self.log.env.options.compaction_map_bytes {
                        return Ok(());
                    }
                }
            }
        }
        Ok(())
    }

    /// Returns by how much the map grew.
    fn map_batch(&mut self, batch: Bytes) -> Result<usize, BatchError> {
        let mut grown = 0;
        for record in self.decode(batch)?.iter() {
            let RecordRef { key: Some(key), offset, .. } = record? else { continue };
            if let Some(latest) = self.offset_map.get_mut(key) {
                *latest = offset;
            } else {
                self.offset_map.insert(key.into(), offset);
                grown += key.len() + KEY_OVERHEAD_BYTES;
            }
        }
        Ok(grown)
    }

    /// Writes the survivors to new, durable segments, merging neighbours that fit into one.
    fn rewrite(&mut self, segments: &[Arc<Segment>]) -> Result<()> {
        for source in segments {
            let mut target = self.written.last().cloned();
            target.take_if(|target| target.size() + source.size() > self.config.segment_bytes);
            let mut from = source.id.base;
            while from < source.end().offset {
                let Chunk { bytes: chunk, aborted, next_offset } = self.read(source, from)?;
                let kept = batches(&chunk)
                    .flatten()
                    .filter(|batch| !aborted.covers(batch.header()))
                    .map(|batch| self.filter(chunk.slice_ref(batch.as_bytes())));
                let kept = kept.filter_map(Result::transpose).collect::<Result<Vec<_>, _>>();
                let kept = kept.map_err(|error| source.file.damaged(error.to_string()))?;
                if !kept.is_empty() {
                    self.check_room(chunk.len())?;
                    let target = target.get_or_insert_with(|| self.start_segment(source));
                    write(target, source, &kept)?;
                    // In steps, since one sync of a whole segment would hold up those of other logs.
                    let flushed = target.state.read().flushed;
                    if target.size() - flushed >= self.log.env.options.write_behind_bytes {
                        sync(target)?;
                    }
                }
                from = next_offset;
            }
        }
        self.written.iter().try_for_each(|segment| sync(segment))?;
        flush::sync_dir(self.log)
    }

    fn check_room(&self, bytes: usize) -> Result<()> {
        let env = &self.log.env;
        let free = env.disk.available_bytes(&env.dir).context("measure", &env.dir)?;
        if free.saturating_sub(bytes as u64) < env.options.min_free_bytes {
            return Err(io::Error::from(io::ErrorKind::StorageFull)).context("compact", self.log.dir());
        }
        Ok(())
    }

    fn start_segment(&mut self, source: &Segment) -> Arc<Segment> {
        let id = SegmentId { base: source.id.base, generation: source.id.generation.wrapping_add(1).max(1) };
        let segment = self.log.new_segment(id);
        self.written.push(segment.clone());
        segment
    }

    /// What is left of a batch, if anything.
    fn filter(&mut self, batch: Bytes) -> Result<Option<(BatchHeader, Bytes)>, BatchError> {
        let header = BatchHeader::parse(&batch)?;
        let ends_kept_records =
            header.is_control() && self.producers_with_records.remove(&header.producer_id);
        let stays_whole = ends_kept_records || header.base_offset >= self.mapped_before;
        let kept = if stays_whole { Some((header, batch)) } else { self.filter_records(batch)? };
        if kept.is_some() && header.is_transactional() && !header.is_control() {
            self.producers_with_records.insert(header.producer_id);
        }
        Ok(kept)
    }

    fn filter_records(&mut self, batch: Bytes) -> Result<Option<(BatchHeader, Bytes)>, BatchError> {
        let records = self.decode(batch.clone())?;
        let mut header = *records.header();
        let is_marker = records.header().is_control();
        let expired = header.delete_horizon().is_some_and(|horizon| horizon <= self.now_ms);
        let is_tombstone =
            |record: &RecordRef<'_>| is_marker || record.key.is_some() && record.value.is_none();
        let keep = |record: &RecordRef<'_>| {
            // A record without a key dates from before the topic was compacted, and nothing replaces it.
            let replaced = record
                .key
                .filter(|_| !is_marker)
                .and_then(|key| self.offset_map.get(key))
                .is_some_and(|&at| at > record.offset);
            let is_removable = expired
                && is_tombstone(record)
                && record.offset != self.last_visible
                && record.offset < self.replicated;
            record.offset >= self.start && !replaced && !is_removable
        };
        let mut kept = 0;
        let mut has_tombstone = false;
        for record in records.iter() {
            let record = record?;
            if keep(&record) {
                kept += 1;
                has_tombstone |= is_tombstone(&record);
            } else if expired && is_tombstone(&record) {
                self.log.cleaner.note_removed_before(record.offset + 1);
            }
        }
        if kept == 0 {
            return Ok(None);
        }
        if has_tombstone && header.delete_horizon().is_none() {
            header.attributes |= BatchHeader::DELETE_HORIZON;
            header.base_timestamp = self.now_ms.saturating_add(self.config.delete_retention_ms);
        }
        let batch = if kept == header.record_count && header == *records.header() {
            batch
        } else {
            let mut builder = BatchBuilder::rewriting(&header, records.bytes().len());
            records.iter().flatten().filter(keep).for_each(|record| builder.push_record(&record));
            builder.finish(header.compression()?, None)
        };
        let is_unreplicated = header.last_offset() >= self.replicated;
        if let Some(horizon) =
            header.delete_horizon().filter(|_| has_tombstone && (!expired || is_unreplicated))
        {
            let horizon =
                if expired { self.now_ms.saturating_add(UNREPLICATED_TOMBSTONE_RETRY_MS) } else { horizon };
            self.next_delete_horizon_ms =
                Some(self.next_delete_horizon_ms.map_or(horizon, |next| next.min(horizon)));
        }
        Ok(Some((BatchHeader::parse(&batch)?, batch)))
    }
}

fn write(target: &Segment, source: &Segment, batches: &[(BatchHeader, Bytes)]) -> Result<()> {
    let mut parts: Vec<_> = batches.iter().map(|(_, bytes)| IoSlice::new(bytes)).collect();
    target.file.write(target.size(), &mut parts)?;
    let mut state = target.state.write();
    let source = source.state.read();
    batches.iter().for_each(|(header, _)| state.push(header));
    state.first_append_ms = state.first_append_ms.or(source.first_append_ms);
    state.last_append_ms = source.last_append_ms;
    Ok(())
}

fn sync(target: &Segment) -> Result<()> {
    target.file.sync()?;
    let end = target.end();
    target.state.write().set_flushed(end);
    Ok(())
}
