//! Gives up journal files once their entries are in the logs' own files.

use std::collections::BTreeSet;

use super::JournalFile;
use crate::error::Result;
use crate::layout::SPARE_JOURNAL;
use crate::log::flush;
use crate::{Log, Store, StoreError};

/// Implements [`Store::trim_journal`].
pub(crate) fn trim(store: &Store) -> Vec<StoreError> {
    // A checkpoint that is under way does the same.
    let Some(_no_checkpoint) = store.checkpoint.try_lock() else { return Vec::new() };
    let mut journal = store.journal.lock();
    if !journal.is_due_for_trim() {
        return Vec::new();
    }
    let files = journal.seal();
    drop(journal);
    let serials: BTreeSet<_> = files.iter().flat_map(|file| &file.serials).collect();
    let mut logs = store.logs();
    logs.retain(|log| serials.contains(&log.serial));
    let mut errors = Vec::new();
    let online: Vec<_> = logs.iter().filter(|log| log.offline_reason().is_none()).collect();
    for flushed in store.env.overlap(&online, |log| flush::flush(log)) {
        match flushed {
            Ok(()) => {}
            Err(error @ StoreError::Offline(_)) => errors.push(error),
            Err(error) => return vec![error],
        }
    }
    errors.extend(release(store, &files, logs.iter().map(|log| &**log), Spare::Whole).err());
    errors
}

/// How much of a released file to keep for the next one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Spare {
    Whole,
    /// Only the blocks of its last use, so that no deleted record lingers in it.
    LastUsed,
}

/// Removes sealed files, once every one of `logs` that is online has been flushed. The largest replaces the spare.
pub(crate) fn release<'a>(
    store: &Store,
    files: &[JournalFile],
    logs: impl Iterator<Item = &'a Log>,
    keep: Spare,
) -> Result<()> {
    // An offline log was not flushed, so a restart needs its entries.
    let offline: Vec<_> = logs.filter(|log| log.offline_reason().is_some()).collect();
    let is_needed = |file: &JournalFile| offline.iter().any(|log| file.serials.contains(&log.serial));
    if store.journal.lock().take_spare() {
        store.env.remove_file(&store.env.dir.join(SPARE_JOURNAL))?;
    }
    let spare =
        files.iter().filter(|file| file.is_reusable() && !is_needed(file)).max_by_key(|file| file.size);
    let spare = spare.filter(|_| !store.registry.read().is_closed() && !store.is_short_of_space());
    for file in files {
        let is_needed = is_needed(file);
        if spare.is_some_and(|spare| spare.path == file.path) && rename_to_spare(store, file, keep).is_ok() {
            store.journal.lock().has_spare = true;
        } else if !is_needed {
            store.env.remove_file(&file.path)?;
        }
        store.journal.lock().release(&file.path, !is_needed);
    }
    Ok(())
}

fn rename_to_spare(store: &Store, file: &JournalFile, keep: Spare) -> std::io::Result<()> {
    let disk = &store.env.disk;
    if keep == Spare::LastUsed {
        disk.open(&file.path)?.truncate(file.size)?;
    }
    disk.rename(&file.path, &store.env.dir.join(SPARE_JOURNAL))
}
