//! Recovers one log from its snapshot, the journal and its segment files. Kafka's `LogLoader`.

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::path::Path;
use std::sync::Arc;

use anabranch_record::Offset;

use crate::disk::pool::PooledFile;
use crate::durability::checkpoint::Checkpoint;
use crate::durability::journal::Entry;
use crate::error::Result;
use crate::layout::{LogFile, SYNC_MARKS, SegmentId, Serial, parse_log_dir_name};
use crate::log::flush;
use crate::log::parts::epoch_files::EpochFiles;
use crate::log::snapshot::LogSnapshot;
use crate::maintenance::retention;
use crate::recovery::rewrite::Rewriter;
use crate::store::env::StoreEnv;
use crate::store::set_aside::Tail;
use crate::{Log, StoreError, TruncatedTail};

/// A segment's base, and a position in it.
type LogPosition = (Offset, u64);

/// A log that starts from its snapshot, and is being brought up to its state at the crash.
pub(crate) struct LogLoader {
    log: Arc<Log>,
    /// Where the snapshot ends.
    checkpointed: LogPosition,
    /// How far the journal says that the log was synced, and the file that says so.
    journaled: Option<(LogPosition, Arc<Path>)>,
    /// The segment that the journal last wrote to.
    replaying: Option<(Offset, PooledFile)>,
    replay_error: Option<StoreError>,
}

impl LogLoader {
    pub(crate) fn new(
        env: &Arc<StoreEnv>,
        checkpoint: &Checkpoint,
        serial: Serial,
        dir_name: &str,
    ) -> Result<Self> {
        let snapshot = match checkpoint.entries().get(&serial) {
            Some(saved) => LogSnapshot::decode(&saved.snapshot),
            None => Some(LogSnapshot::empty()),
        };
        let Some(((id, _), snapshot)) = parse_log_dir_name(dir_name).zip(snapshot) else {
            return Err(StoreError::damaged(
                &env.dir,
                format!("the checkpoint of {dir_name} cannot be read"),
            ));
        };
        let last = snapshot.last_segment();
        let checkpointed = (last.id.base, last.end.position);
        let log = Arc::new(Log::new(env, id, serial, dir_name, snapshot));
        log.writer.lock().set_has_dir();
        Ok(Self { log, checkpointed, journaled: None, replaying: None, replay_error: None })
    }

    pub(crate) fn replay(&mut self, entry: &Entry<'_>, journal: &Arc<Path>) {
        let end = (entry.base, entry.position.saturating_add(entry.bytes.len() as u64));
        // The segments that the checkpoint covers may since have been compacted or removed.
        if end <= self.checkpointed {
            return;
        }
        if self.journaled.as_ref().is_none_or(|(place, _)| *place < end) {
            self.journaled = Some((end, journal.clone()));
        }
        self.replaying.take_if(|(base, _)| *base != entry.base);
        let (_, file) = self.replaying.get_or_insert_with(|| {
            let name = LogFile::Segment(SegmentId::appended(entry.base)).name();
            (entry.base, self.log.env.pool.file(self.log.dir().join(name)))
        });
        // Bytes that already look right are written too: after a failed sync they are only in the cache.
        let written = if entry.intact {
            file.write(entry.position, &mut [IoSlice::new(entry.bytes)])
        } else {
            Err(StoreError::damaged(journal, format!("an entry for {} is wrong", file.path().display())))
        };
        // This matters only if the segment turns out to lack the bytes.
        self.replay_error = self.replay_error.take().or(written.err());
    }

    /// Checks the files against the snapshot, applies the batches after it, and removes the rest.
    pub(crate) fn load(&mut self, journal_was_torn: bool) -> Result<Option<TruncatedTail>> {
        self.replaying = None;
        let log = self.log.clone();
        let entries = log.env.list(log.dir())?;
        let parsed = entries.iter().filter_map(|entry| Some((LogFile::parse(&entry.name)?, entry.size?)));
        let mut files: BTreeMap<LogFile, u64> = parsed.collect();

        // The order of `LogFile` puts the highest start last.
        if let Some((&LogFile::Start(start), _)) = files.last_key_value() {
            files.pop_last();
            log.start_file.set_exists();
            if log.offsets.advance_log_start(start) {
                log.mark_dirty();
                flush::sync_dir(&log)?;
            }
        }
        retention::detach_before_start(&log);
        for segment in log.segments.read().iter() {
            let found = files.get(&LogFile::Segment(segment.id));
            let expected = segment.size();
            if found.copied().unwrap_or(0) < expected {
                let found = found.map_or("it is missing".to_owned(), |size| format!("it has {size} bytes"));
                return Err(segment.file.damaged(format!("{found}, and {expected} bytes were synced")));
            }
        }
        let pages: Vec<_> = log.transactions.read().aborted().page_names().map(LogFile::Aborted).collect();
        if let Some(missing) = pages.into_iter().find(|page| files.remove(page).is_none()) {
            return Err(StoreError::damaged(&log.dir().join(missing.name()), "it is missing"));
        }

        let epoch_files = EpochFiles::among(files.keys());
        let file_count = files.len();
        files.retain(|file, _| !matches!(file, LogFile::Epoch(..)));
        if files.len() < file_count {
            // The next checkpoint removes the leader epoch files.
            log.mark_dirty();
        }
        // A process that was killed may have created or removed leader epoch files without syncing the directory.
        let has_tail = files
            .keys()
            .any(|file| matches!(file, LogFile::Segment(id) if id.base > log.segments.active().id.base))
            || files.get(&LogFile::Segment(log.segments.active().id)) > Some(&log.segments.active().size());
        log.dir.set_unsynced_epoch_files(has_tail);
        log.writer.lock().set_epoch_files(epoch_files);
        let sync_mark = log.env.sync_marks.get(log.serial);
        // What was synced through the journal is on disk only if the journal has given it back.
        let journal_is_whole = !journal_was_torn && self.replay_error.is_none();
        let proven = if journal_is_whole { sync_mark } else { Offset::ZERO };
        let torn = scan_tail(&log, &files, self.journaled.as_ref().map(|(end, _)| *end), proven)?;
        let active = log.segments.active();
        if let Some((_, journal)) =
            self.journaled.take().filter(|(end, _)| *end > (active.id.base, active.size()))
        {
            let detail = format!("it ends at byte {}, and {} shows more", active.size(), journal.display());
            return Err(self.replay_error.take().unwrap_or_else(|| active.file.damaged(detail)));
        }
        if log.log_end_offset() < sync_mark {
            return Err(active.file.damaged(format!(
                "at byte {}, offset {} cannot be read, and the log was synced up to offset {sync_mark}. If no other \
                 replica has the records, restore the file, or give them up by removing {} while the broker is stopped",
                active.size(),
                log.log_end_offset(),
                log.env.dir.join(SYNC_MARKS).display()
            )));
        }
        if log.log_start_offset() > log.log_end_offset() {
            return Err(active
                .file
                .damaged(format!("it ends before the log's start, {}", log.log_start_offset())));
        }
        log.set_high_watermark(log.log_start_offset());
        log.recent.expire_before(log.log_end_offset());

        let cut = set_tail_aside(&log, &files)?;
        // What is cut must stay cut, or it could reappear behind records that are appended from now on.
        if torn {
            active.file.truncate(active.size())?;
            active.file.sync()?;
        }
        for segment in log.segments.read().iter() {
            files.remove(&LogFile::Segment(segment.id));
            files.remove(&LogFile::Index(segment.id));
        }
        files.keys().try_for_each(|file| log.env.remove_file(&log.dir().join(file.name())))?;
        if !files.is_empty() {
            flush::sync_dir(&log)?;
        }
        Ok(cut)
    }

    pub(crate) fn log(&self) -> &Arc<Log> {
        &self.log
    }
}

/// Copies what the segment files hold beyond the log's end, if they hold anything. Without a copy nothing is cut.
fn set_tail_aside(log: &Log, files: &BTreeMap<LogFile, u64>) -> Result<Option<TruncatedTail>> {
    let active = log.segments.active();
    let tail = |(file, &size): (&LogFile, &u64)| match *file {
        LogFile::Segment(id) if id == active.id => {
            Some(Tail { segment: id, bytes: active.size()..size, base: log.log_end_offset() })
        }
        LogFile::Segment(id) if id.generation == 0 && id.base > active.id.base => {
            Some(Tail { segment: id, bytes: 0..size, base: id.base })
        }
        _ => None,
    };
    let tails: Vec<_> = files.iter().filter_map(tail).filter(|tail| !tail.bytes.is_empty()).collect();
    if tails.is_empty() {
        return Ok(None);
    }
    let set_aside = log.env.set_aside.copy_tails(log, &tails).map_err(|error| {
        let detail =
            format!("its torn tail cannot be set aside: {error}. Put that right, and restart the broker");
        active.file.damaged(detail)
    })?;
    super::write_cut_marker(&log.env);
    Ok(Some(TruncatedTail {
        log: log.id(),
        path: active.file.path().to_owned(),
        end_offset: log.log_end_offset(),
        bytes: tails.iter().map(|tail| tail.bytes.end - tail.bytes.start).sum(),
        set_aside,
    }))
}

/// Applies the whole batches that follow the snapshot without a gap, and writes those from `proven` on again.
/// Returns whether the active segment's file has bytes after them.
fn scan_tail(
    log: &Log,
    files: &BTreeMap<LogFile, u64>,
    journaled: Option<LogPosition>,
    proven: Offset,
) -> Result<bool> {
    let size_of = |base| files.get(&LogFile::Segment(SegmentId::appended(base))).copied();
    let mut writer = log.writer.lock();
    let mut segment = log.segments.active();
    loop {
        let size = size_of(segment.id.base).unwrap_or(0);
        let has_successor =
            || segment.size() > 0 && size_of(log.log_end_offset()).is_some_and(|size| size > 0);
        let mut rewriter = Rewriter::new(&segment.file);
        segment.scan(segment.size(), size, |batch, body| {
            // The journal's checksums cover the epoch, and a sync through it leaves the directory alone.
            let has_own_epoch = Some((segment.id.base, segment.size())) < journaled
                || writer.epoch_files().confirm_epoch(batch, log.latest_epoch());
            let follows = batch.base_offset == log.log_end_offset()
                && log.latest_epoch() <= Some(batch.leader_epoch)
                && has_own_epoch;
            // A failed write may have left a batch here whose offsets then went to the next segment.
            let accepted = follows && !has_successor();
            if accepted {
                if batch.next_offset() > proven {
                    rewriter.push(segment.size(), batch, body);
                }
                writer.publish(log, &segment, &[*batch], &[body], None);
            }
            accepted
        })?;
        rewriter.finish()?;
        if !has_successor() {
            return Ok(size > segment.size());
        }
        segment = writer.roll(log);
    }
}
