//! Writes the checkpoint, which holds a snapshot of every log, and removes what it makes unnecessary.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anabranch_record::Offset;
use bytes::BufMut;

use crate::codec::{Decoder, put_bytes};
use crate::durability::checkpoint_files::CheckpointFiles;
use crate::durability::journal::{self, Occasion};
use crate::durability::sync_marks::CheckpointId;
use crate::error::{Context, Result};
use crate::layout::Serial;
use crate::log::snapshot::EncodedSnapshot;
use crate::log::{flush, snapshot, transaction_index};
use crate::segment::Segment;
use crate::store::env::StoreEnv;
use crate::{Log, Store, StoreError};

/// How many logs have their writes started together before each is waited for.
pub(crate) const FLUSH_GROUP: usize = 256;

#[derive(Debug)]
pub(crate) struct Checkpoint {
    files: CheckpointFiles,
    /// Every log's latest snapshot, so that a checkpoint visits only the logs that changed.
    entries: BTreeMap<Serial, CheckpointEntry>,
    unwritten: BTreeMap<Serial, PendingSnapshot>,
    /// Segments that compaction replaced, and that their log's latest snapshot still names.
    replaced: BTreeMap<Serial, Vec<Arc<Segment>>>,
}

/// One log's outcome in [`Checkpoint::refresh`].
struct SaveAttempt {
    requests: u64,
    end: Offset,
    saved: Result<Option<EncodedSnapshot>>,
}

/// A snapshot that is not on disk yet, and the cleanup to do once it is.
#[derive(Debug)]
struct PendingSnapshot {
    log: Arc<Log>,
    /// The base of the snapshot's last segment.
    active: Offset,
    /// The snapshot reaches at least this far.
    end: Offset,
    /// The log's requests for a checkpoint that the snapshot meets.
    requests: u64,
    /// Segments that only older snapshots name.
    replaced: Vec<Arc<Segment>>,
    obsolete_pages: Vec<Offset>,
}

#[derive(Debug)]
pub(crate) struct CheckpointEntry {
    pub(crate) dir_name: String,
    pub(crate) snapshot: Vec<u8>,
}

impl Checkpoint {
    /// Reads the checkpoint and the next serial. Only a store that `is_empty` may have none, and gets one.
    pub(crate) fn open(env: &Arc<StoreEnv>, is_empty: bool) -> Result<(Self, Serial)> {
        let (files, body) = CheckpointFiles::open(env)?;
        let path = files.path(0);
        let mut checkpoint =
            Self { files, entries: BTreeMap::new(), unwritten: BTreeMap::new(), replaced: BTreeMap::new() };
        if body.is_none() && is_empty {
            checkpoint.write(0)?;
            return Ok((checkpoint, 0));
        }
        let next_serial = body.and_then(|body| checkpoint.decode(&body));
        let detail = "neither it nor its copy can be read. Restore this broker from its peers or a backup";
        Ok((checkpoint, next_serial.ok_or_else(|| StoreError::damaged(&path, detail))?))
    }

    pub(crate) fn id(&self) -> CheckpointId {
        self.files.id()
    }

    fn decode(&mut self, body: &[u8]) -> Option<Serial> {
        let mut from = Decoder(body);
        let next_serial = from.u64()?;
        self.entries = from.list(|from| {
            let serial = from.u64()?;
            let dir_name = str::from_utf8(from.bytes()?).ok()?.to_owned();
            Some((serial, CheckpointEntry { dir_name, snapshot: from.bytes()?.to_vec() }))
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
        self.files.write(&body)
    }

    /// Takes new snapshots of those `logs` that changed. A log that is offline keeps its old one.
    fn refresh(&mut self, logs: &[Arc<Log>], errors: &mut Vec<StoreError>) -> Result<()> {
        let changed = |log: &&Arc<Log>| log.checkpoint.needs_snapshot() && log.offline_reason().is_none();
        for group in logs.iter().filter(changed).collect::<Vec<_>>().chunks(FLUSH_GROUP) {
            group.iter().for_each(|log| flush::start_flush(log));
            let save = |log: &&Arc<Log>| {
                // Both are read first, so that the snapshot covers at least this much.
                let requests = log.checkpoint.requests();
                let end = log.log_end_offset();
                let saved = snapshot::save(log);
                SaveAttempt { requests, end, saved }
            };
            let mut outcome = Ok(());
            // A log that was saved is no longer dirty, so its snapshot must be recorded even if another log failed.
            for (&log, SaveAttempt { requests, end, saved }) in
                group.iter().zip(group[0].env.overlap(group, save))
            {
                match saved {
                    Ok(Some(EncodedSnapshot { encoded: snapshot, active, obsolete_pages })) => {
                        let dir_name =
                            log.dir().file_name().unwrap_or_default().to_string_lossy().into_owned();
                        self.entries.insert(log.serial, CheckpointEntry { dir_name, snapshot });
                        let mut replaced = self.replaced.remove(&log.serial).unwrap_or_default();
                        replaced.extend(
                            self.unwritten.remove(&log.serial).into_iter().flat_map(|old| old.replaced),
                        );
                        self.unwritten.insert(
                            log.serial,
                            PendingSnapshot {
                                log: log.clone(),
                                active,
                                end,
                                requests,
                                replaced,
                                obsolete_pages,
                            },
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

    /// Every log's latest snapshot.
    pub(crate) fn entries(&self) -> &BTreeMap<Serial, CheckpointEntry> {
        &self.entries
    }

    /// Has segments that the cleaner replaced removed, once their log's next snapshot is on disk.
    pub(crate) fn remove_after_write(&mut self, serial: Serial, replaced: Vec<Arc<Segment>>) {
        self.replaced.entry(serial).or_default().extend(replaced);
    }

    /// Checkpoints `logs`, and keeps the older snapshots of the others. Logs that go offline are added
    /// to `errors`.
    pub(crate) fn write_logs(
        &mut self,
        store: &Store,
        logs: &[Arc<Log>],
        errors: &mut Vec<StoreError>,
    ) -> Result<()> {
        self.refresh(logs, errors)?;
        if !self.unwritten.is_empty() || self.files.need_write() {
            let next_serial = store.registry.read().next_serial();
            self.write(next_serial)?;
        }
        for PendingSnapshot { log, active, end, requests, replaced, obsolete_pages } in
            std::mem::take(&mut self.unwritten).into_values()
        {
            if log.checkpoint.complete(active, requests) {
                // No sync mark was recorded for the log while it awaited this checkpoint.
                flush::record_sync_mark(&log, log.synced_offset());
            }
            errors.extend(replaced.iter().filter_map(|segment| segment.remove().err()));
            errors.extend(transaction_index::remove_pages(&log, &obsolete_pages).err());
            errors.extend(log.writer.lock().remove_epoch_files_before(&log, end).err());
        }
        Ok(())
    }

    /// Checkpoints every log, after which the journal so far and deleted logs' directories can go.
    pub(crate) fn write_all(&mut self, store: &Store, errors: &mut Vec<StoreError>) -> Result<()> {
        let deleted = store.registry.read().deleted_dirs().clone();
        let journal_files = journal::seal(store);
        store.env.appended_bytes.store(0, Relaxed);
        for serial in deleted.keys() {
            self.entries.remove(serial);
            self.replaced.remove(serial);
            // Even if it had no entry, the next serial must be on disk before the last trace of a log goes.
            self.files.require_write();
        }

        let logs = store.logs();
        self.write_logs(store, &logs, errors)?;

        journal::release(store, &journal_files, logs.iter().map(Arc::as_ref), Occasion::Checkpoint)?;
        for (serial, dir) in deleted {
            let removed = store
                .env
                .empty_dir(&dir)
                .and_then(|()| store.env.disk.remove_dir(&dir).context("remove", &dir));
            match removed {
                Err(error) if !error.is_not_found() => errors.push(error),
                _ => store.registry.write().remove_deleted_dir(serial),
            }
        }
        Ok(())
    }
}
