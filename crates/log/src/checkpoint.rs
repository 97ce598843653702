//! Writes the checkpoint, which holds a snapshot of every log, and removes what it makes unnecessary.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use anabranch_record::Offset;
use bytes::BufMut;

use crate::codec::{Decoder, put_bytes};
use crate::error::{Context, Result, StoreError};
use crate::layout::Serial;
use crate::mirror::Mirror;
use crate::root::Root;
use crate::segment::Segment;
use crate::snapshot::Saved;
use crate::sync_marks::CheckpointId;
use crate::{Log, Store};

/// How many logs have their writes started together before each is waited for.
pub(crate) const FLUSH_GROUP: usize = 256;

#[derive(Debug)]
pub(crate) struct Checkpoint {
    mirror: Mirror,
    /// Every log's latest snapshot, so that a checkpoint visits only the logs that changed.
    pub(crate) entries: BTreeMap<Serial, SavedLog>,
    unwritten: BTreeMap<Serial, Unwritten>,
    /// Segments that compaction replaced, and that their log's latest snapshot still names.
    pub(crate) replaced: BTreeMap<Serial, Vec<Arc<Segment>>>,
}

/// What follows once a log's latest snapshot is on disk.
#[derive(Debug)]
struct Unwritten {
    log: Arc<Log>,
    /// The base of the snapshot's last segment.
    active: Offset,
    /// The snapshot reaches at least this far.
    end: Offset,
    /// The log's requests for a checkpoint that the snapshot meets.
    asked: u64,
    /// Segments that only older snapshots name.
    replaced: Vec<Arc<Segment>>,
    spent_pages: Vec<Offset>,
}

#[derive(Debug)]
pub(crate) struct SavedLog {
    pub(crate) dir_name: String,
    pub(crate) snapshot: Vec<u8>,
}

impl Checkpoint {
    /// Reads the checkpoint and the next serial. Only a store that `is_empty` may have none, and gets one.
    pub(crate) fn open(root: &Arc<Root>, is_empty: bool) -> Result<(Self, Serial)> {
        let (mirror, body) = Mirror::open(root)?;
        let path = mirror.path(0);
        let mut checkpoint =
            Self { mirror, entries: BTreeMap::new(), unwritten: BTreeMap::new(), replaced: BTreeMap::new() };
        if body.is_none() && is_empty {
            checkpoint.write(0)?;
            return Ok((checkpoint, 0));
        }
        let next_serial = body.and_then(|body| checkpoint.decode(&body));
        let detail = "neither it nor its copy can be read. Restore this broker from its peers or a backup";
        Ok((checkpoint, next_serial.ok_or_else(|| StoreError::damaged(&path, detail))?))
    }

    pub(crate) fn id(&self) -> CheckpointId {
        self.mirror.id
    }

    fn decode(&mut self, body: &[u8]) -> Option<Serial> {
        let mut from = Decoder(body);
        let next_serial = from.u64()?;
        self.entries = from.list(|from| {
            let (serial, dir_name) = (from.u64()?, str::from_utf8(from.bytes()?).ok()?.to_owned());
            Some((serial, SavedLog { dir_name, snapshot: from.bytes()?.to_vec() }))
        })?;
        Some(next_serial)
    }

    fn write(&mut self, next_serial: Serial) -> Result<()> {
        let mut body = Vec::new();
        body.put_u64(next_serial);
        body.put_u32(self.entries.len() as u32);
        for (serial, log) in &self.entries {
            body.put_u64(*serial);
            put_bytes(&mut body, log.dir_name.as_bytes());
            put_bytes(&mut body, &log.snapshot);
        }
        self.mirror.write(&body)
    }

    /// Takes new snapshots of those `logs` that changed. A log that is offline keeps its old one.
    fn refresh(&mut self, logs: &[Arc<Log>], errors: &mut Vec<StoreError>) -> Result<()> {
        let changed = |log: &&Arc<Log>| {
            (log.dirty.load(SeqCst) || log.awaits_checkpoint()) && log.offline_reason().is_none()
        };
        for group in logs.iter().filter(changed).collect::<Vec<_>>().chunks(FLUSH_GROUP) {
            group.iter().for_each(|log| log.start_flush());
            let save = |log: &&Arc<Log>| (log.checkpoints_asked.load(SeqCst), log.end_offset(), log.save());
            let mut outcome = Ok(());
            // Those that were saved are no longer dirty, so a failure must not keep any from being noted.
            for (&log, (asked, end, saved)) in group.iter().zip(group[0].root.overlap(group, save)) {
                match saved {
                    Ok(Some(Saved { encoded: snapshot, active, spent_pages })) => {
                        let dir_name =
                            log.dir().file_name().unwrap_or_default().to_string_lossy().into_owned();
                        self.entries.insert(log.serial, SavedLog { dir_name, snapshot });
                        let mut replaced = self.replaced.remove(&log.serial).unwrap_or_default();
                        replaced.extend(
                            self.unwritten.remove(&log.serial).into_iter().flat_map(|old| old.replaced),
                        );
                        self.unwritten.insert(
                            log.serial,
                            Unwritten { log: log.clone(), active, end, asked, replaced, spent_pages },
                        );
                    }
                    Ok(None) => {}
                    Err(error @ StoreError::Offline(_)) => errors.push(error),
                    Err(error) => outcome = outcome.and(Err(error)),
                }
            }
            outcome?;
        }
        Ok(())
    }
}

impl Store {
    /// Checkpoints `logs`, and keeps the older snapshots of the others. Logs that go offline are added
    /// to `errors`.
    pub(crate) fn checkpoint_logs(
        &self,
        checkpoint: &mut Checkpoint,
        logs: &[Arc<Log>],
        errors: &mut Vec<StoreError>,
    ) -> Result<()> {
        checkpoint.refresh(logs, errors)?;
        if !checkpoint.unwritten.is_empty() || !checkpoint.mirror.in_step {
            let next_serial = self.registry.read().next_serial;
            checkpoint.write(next_serial)?;
        }
        for Unwritten { log, active, end, asked, replaced, spent_pages } in
            std::mem::take(&mut checkpoint.unwritten).into_values()
        {
            log.checkpointed.raise(active);
            if log.checkpoints_given.fetch_max(asked, SeqCst) < asked {
                // Its syncs left no mark while it waited.
                log.record_sync_mark(log.synced_offset());
            }
            errors.extend(replaced.iter().filter_map(|segment| segment.remove().err()));
            errors.extend(log.remove_pages(&spent_pages).err());
            errors.extend(
                log.remove_epoch_files(&mut log.writer.lock().epoch_files, |start| start < end).err(),
            );
        }
        Ok(())
    }

    /// Checkpoints every log, after which the journal so far and deleted logs' directories can go.
    pub(crate) fn checkpoint_all(
        &self,
        checkpoint: &mut Checkpoint,
        errors: &mut Vec<StoreError>,
    ) -> Result<()> {
        let deleted = self.registry.read().deleted.clone();
        let journal_files = self.journal.lock().seal();
        self.root.appended_bytes.store(0, Relaxed);
        for serial in deleted.keys() {
            checkpoint.entries.remove(serial);
            checkpoint.replaced.remove(serial);
            // Even if it had no entry, the next serial must be on disk before the last trace of a log goes.
            checkpoint.mirror.in_step = false;
        }

        let logs = self.logs();
        self.checkpoint_logs(checkpoint, &logs, errors)?;

        // An offline log was not flushed, so a restart needs its entries.
        let offline: Vec<_> = logs.iter().filter(|log| log.offline_reason().is_some()).collect();
        for file in journal_files {
            let needed = offline.iter().any(|log| file.serials.contains(&log.serial));
            if !needed {
                self.root.remove_file(&file.path)?;
            }
            self.journal.lock().release(&file.path, !needed);
        }
        for (serial, dir) in deleted {
            let removed = self
                .root
                .empty_dir(&dir)
                .and_then(|()| self.root.disk.remove_dir(&dir).context("remove", &dir));
            match removed {
                Err(error) if !error.is_not_found() => errors.push(error),
                _ => drop(self.registry.write().deleted.remove(&serial)),
            }
        }
        Ok(())
    }
}
