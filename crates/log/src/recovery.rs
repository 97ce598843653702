//! Rebuilds the store at start-up: the checkpoint, then the journal, then each log's tail.

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use anabranch_record::Offset;

use crate::checkpoint::{Checkpoint, FLUSH_GROUP};
use crate::epoch_files::EpochFiles;
use crate::error::{Context, Result, StoreError};
use crate::journal::{self, Entry, Journal};
use crate::layout::{
    CUT_MARKER, DELETED_SUFFIX, LogFile, SYNC_MARKS, SegmentId, Serial, parse_journal_name,
    parse_log_dir_name, parse_set_aside_name,
};
use crate::pool::PooledFile;
use crate::rewrite::Rewriter;
use crate::root::Root;
use crate::set_aside::Tail;
use crate::snapshot::Snapshot;
use crate::store::Registry;
use crate::{Log, LogId};

/// A segment's base, and a position in it.
type Place = (Offset, u64);

/// A log as its snapshot has it, on the way to what it was at the crash.
struct Recovering {
    log: Arc<Log>,
    /// Where the snapshot ends.
    checkpointed: Place,
    /// How far the journal says that the log was synced, and the file that says so.
    journaled: Option<(Place, Arc<Path>)>,
    /// The segment that the journal last wrote to.
    replaying: Option<(Offset, PooledFile)>,
    replay_error: Option<StoreError>,
}

/// A tail that recovery removed. It is not known to have been synced, so it is taken for a write that never finished.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cut {
    pub log: LogId,
    /// The segment in which the log now ends.
    pub path: PathBuf,
    pub end_offset: Offset,
    pub bytes: u64,
    /// The directory that has a copy of it.
    pub set_aside: PathBuf,
}

pub(crate) fn recover(root: &Arc<Root>) -> Result<(Registry, Journal, Checkpoint)> {
    root.disk.create_dir(&root.dir).context("create", &root.dir)?;
    if let Some(parent) = root.dir.parent() {
        root.sync_dir(if parent.as_os_str().is_empty() { Path::new(".") } else { parent })?;
    }
    // After a kill the directory may show changes that are not durable, and what follows acts on them.
    root.sync()?;

    let mut registry = Registry::default();
    let (mut dirs, mut journals) = (BTreeMap::new(), BTreeMap::new());
    let mut set_aside_serials = Vec::new();
    for entry in root.list(&root.dir)? {
        let path = root.dir.join(&entry.name);
        registry.all_in_doubt |= entry.name == CUT_MARKER;
        if let Some(number) = parse_journal_name(&entry.name) {
            journals.insert(number, path);
        } else if let Some((_, serial)) = entry.name.strip_suffix(DELETED_SUFFIX).and_then(parse_log_dir_name)
        {
            registry.deleted.insert(serial, path);
        } else if let Some((_, serial)) = parse_log_dir_name(&entry.name) {
            dirs.insert(serial, entry.name);
        } else if let Some((id, serial, number)) = parse_set_aside_name(&entry.name) {
            root.set_aside.recover(root, id, number, path);
            set_aside_serials.push(serial);
        }
    }
    let (checkpoint, next_serial) = Checkpoint::open(root, dirs.is_empty())?;
    for (serial, saved) in &checkpoint.entries {
        if !registry.deleted.contains_key(serial) {
            dirs.entry(*serial).or_insert_with(|| saved.dir_name.clone());
        }
    }
    root.sync_marks.load(checkpoint.id(), |serial| dirs.contains_key(&serial))?;
    let last_serial = dirs.keys().chain(registry.deleted.keys()).chain(&set_aside_serials).max();
    registry.next_serial = next_serial.max(last_serial.map_or(0, |last| last.saturating_add(1)));

    let mut logs = BTreeMap::new();
    for (serial, name) in dirs {
        let recovering = Recovering::new(root, &checkpoint, serial, &name)?;
        if let Some(other) = registry.logs.insert(recovering.log.id(), recovering.log.clone()) {
            let detail =
                format!("{} is for the same partition. Move one of them away", other.dir().display());
            return Err(StoreError::damaged(recovering.log.dir(), detail));
        }
        logs.insert(serial, recovering);
    }
    let journal = replay_journal(root, journals, &mut logs)?;
    if journal.was_torn() {
        registry.all_in_doubt = true;
        mark_cut(root);
    }

    for group in logs.into_values().collect::<Vec<_>>().chunks_mut(FLUSH_GROUP) {
        for recovering in &mut *group {
            match recovering.catch_up(journal.was_torn()) {
                Ok(cut) => {
                    registry.cuts.extend(cut);
                    recovering.log.start_flush();
                }
                Err(error) => drop(recovering.log.take_offline(&error)),
            }
        }
        root.overlap(group, |Recovering { log, .. }| log.flush().map_err(|error| log.take_offline(&error)));
    }
    registry.cuts.sort_by_key(|cut| cut.log);
    for dir in registry.deleted.values() {
        // This frees the space early. The next checkpoint tries again, and reports a failure.
        let _ = root.empty_dir(dir);
    }
    Ok((registry, journal, checkpoint))
}

/// The next recovery would find nothing to cut. A disk too full for the marker must not stop this one.
fn mark_cut(root: &Root) {
    if root.disk.create(&root.dir.join(CUT_MARKER)).is_ok() {
        let _ = root.sync();
    }
}

fn replay_journal(
    root: &Arc<Root>,
    paths: BTreeMap<u64, PathBuf>,
    logs: &mut BTreeMap<Serial, Recovering>,
) -> Result<Journal> {
    let journal_from = |recovering: &Recovering| recovering.log.journal_from.load(SeqCst);
    let after_last = paths.keys().last().map_or(0, |last| last.saturating_add(1));
    let next_number = logs.values().map(journal_from).fold(after_last, u64::max);
    let mut files = Vec::new();
    for (number, path) in paths {
        let shared_path = Arc::from(&*path);
        files.push(journal::read(root, path, |entry| {
            if let Some(log) = logs.get_mut(&entry.serial).filter(|log| number >= journal_from(log)) {
                log.replay(&entry, &shared_path);
            }
        })?);
    }
    Ok(Journal::new(root.clone(), next_number, files))
}

impl Recovering {
    fn new(root: &Arc<Root>, checkpoint: &Checkpoint, serial: Serial, dir_name: &str) -> Result<Self> {
        let snapshot = match checkpoint.entries.get(&serial) {
            Some(saved) => Snapshot::decode(&saved.snapshot),
            None => Some(Snapshot::empty()),
        };
        let Some(((id, _), snapshot)) = parse_log_dir_name(dir_name).zip(snapshot) else {
            return Err(StoreError::damaged(
                &root.dir,
                format!("the checkpoint of {dir_name} cannot be read"),
            ));
        };
        let last = snapshot.last_segment();
        let checkpointed = (last.id.base, last.end.position);
        let log = Arc::new(Log::new(root, id, serial, dir_name, snapshot));
        log.writer.lock().has_dir = true;
        Ok(Self { log, checkpointed, journaled: None, replaying: None, replay_error: None })
    }

    fn replay(&mut self, entry: &Entry<'_>, journal: &Arc<Path>) {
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
            (entry.base, self.log.root.pool.file(self.log.dir().join(name)))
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

    /// Checks the files against the snapshot, takes in the batches after it, and removes the rest.
    fn catch_up(&mut self, journal_was_torn: bool) -> Result<Option<Cut>> {
        self.replaying = None;
        let log = self.log.clone();
        let entries = log.root.list(log.dir())?;
        let parsed = entries.iter().filter_map(|entry| Some((LogFile::parse(&entry.name)?, entry.size?)));
        let mut files: BTreeMap<LogFile, u64> = parsed.collect();

        // The order of `LogFile` puts the highest start last.
        if let Some((&LogFile::Start(start), _)) = files.last_key_value() {
            files.pop_last();
            *log.has_start_file.lock() = true;
            if log.start.raise(start) {
                log.mark_dirty();
                log.sync_dir()?;
            }
        }
        log.detach_before_start();
        for segment in log.segments.read().iter() {
            let (found, expected) = (files.get(&LogFile::Segment(segment.id)), segment.size());
            if found.copied().unwrap_or(0) < expected {
                let found = found.map_or("it is missing".to_owned(), |size| format!("it has {size} bytes"));
                return Err(segment.file.damaged(format!("{found}, and {expected} bytes were synced")));
            }
        }
        let pages: Vec<_> = log.transactions.read().aborted.page_names().map(LogFile::Aborted).collect();
        if let Some(missing) = pages.into_iter().find(|page| files.remove(page).is_none()) {
            return Err(StoreError::damaged(&log.dir().join(missing.name()), "it is missing"));
        }

        let epoch_files = EpochFiles::among(files.keys());
        let file_count = files.len();
        files.retain(|file, _| !matches!(file, LogFile::Epoch(..)));
        if files.len() < file_count {
            // So that a checkpoint removes them.
            log.mark_dirty();
        }
        // A process that was killed may have left their coming or going unsynced.
        let has_tail =
            files.keys().any(|file| matches!(file, LogFile::Segment(id) if id.base > log.active().id.base))
                || files.get(&LogFile::Segment(log.active().id)) > Some(&log.active().size());
        log.has_unsynced_epochs.store(has_tail, SeqCst);
        log.writer.lock().epoch_files = epoch_files;
        let sync_mark = log.root.sync_marks.get(log.serial);
        // What was synced through the journal is on disk only if the journal has given it back.
        let journal_is_whole = !journal_was_torn && self.replay_error.is_none();
        let proven = if journal_is_whole { sync_mark } else { Offset::ZERO };
        let torn = scan_tail(&log, &files, self.journaled.as_ref().map(|(end, _)| *end), proven)?;
        let active = log.active();
        if let Some((_, journal)) =
            self.journaled.take().filter(|(end, _)| *end > (active.id.base, active.size()))
        {
            let detail = format!("it ends at byte {}, and {} shows more", active.size(), journal.display());
            return Err(self.replay_error.take().unwrap_or_else(|| active.file.damaged(detail)));
        }
        if log.end_offset() < sync_mark {
            return Err(active.file.damaged(format!(
                "at byte {}, offset {} cannot be read, and the log was synced up to offset {sync_mark}. If no other \
                 replica has the records, restore the file, or give them up by removing {} while the broker is stopped",
                active.size(),
                log.end_offset(),
                log.root.dir.join(SYNC_MARKS).display()
            )));
        }
        if log.start_offset() > log.end_offset() {
            return Err(active
                .file
                .damaged(format!("it ends before the log's start, {}", log.start_offset())));
        }
        log.set_high_watermark(log.start_offset());
        log.fresh_from.raise(log.end_offset());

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
        files.keys().try_for_each(|file| log.root.remove_file(&log.dir().join(file.name())))?;
        if !files.is_empty() {
            log.sync_dir()?;
        }
        Ok(cut)
    }
}

/// Copies what the segment files hold beyond the log's end, if they hold anything. Without a copy nothing is cut.
fn set_tail_aside(log: &Log, files: &BTreeMap<LogFile, u64>) -> Result<Option<Cut>> {
    let active = log.active();
    let tail = |(file, &size): (&LogFile, &u64)| match *file {
        LogFile::Segment(id) if id == active.id => {
            Some(Tail { segment: id, bytes: active.size()..size, base: log.end_offset() })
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
    let set_aside = log.root.set_aside.copy_tails(log, &tails).map_err(|error| {
        let detail =
            format!("its torn tail cannot be set aside: {error}. Put that right, and restart the broker");
        active.file.damaged(detail)
    })?;
    mark_cut(&log.root);
    Ok(Some(Cut {
        log: log.id(),
        path: active.file.path().to_owned(),
        end_offset: log.end_offset(),
        bytes: tails.iter().map(|tail| tail.bytes.end - tail.bytes.start).sum(),
        set_aside,
    }))
}

/// Takes in the whole batches that follow the snapshot without a gap, and writes those from `proven` on again. Says
/// whether the active segment's file has bytes after them.
fn scan_tail(
    log: &Log,
    files: &BTreeMap<LogFile, u64>,
    journaled: Option<Place>,
    proven: Offset,
) -> Result<bool> {
    let size_of = |base| files.get(&LogFile::Segment(SegmentId::appended(base))).copied();
    let mut writer = log.writer.lock();
    let mut segment = log.active();
    loop {
        let size = size_of(segment.id.base).unwrap_or(0);
        let has_successor = || segment.size() > 0 && size_of(log.end_offset()).is_some_and(|size| size > 0);
        let mut rewriter = Rewriter::new(&segment.file);
        segment.scan(segment.size(), size, |batch, body| {
            // The journal's checksums cover the epoch, and a sync through it leaves the directory alone.
            let has_own_epoch = Some((segment.id.base, segment.size())) < journaled
                || writer.epoch_files.vouch_for(batch, log.latest_epoch());
            let follows = batch.base_offset == log.end_offset()
                && log.latest_epoch() <= Some(batch.leader_epoch)
                && has_own_epoch;
            // A failed write may have left a batch here whose offsets then went to the next segment.
            let accepted = follows && !has_successor();
            if accepted {
                if batch.next_offset() > proven {
                    rewriter.push(segment.size(), batch, body);
                }
                log.publish(&mut writer, &segment, &[*batch], &[body], None);
            }
            accepted
        })?;
        rewriter.finish()?;
        if !has_successor() {
            return Ok(size > segment.size());
        }
        segment = log.roll(&mut writer);
    }
}
