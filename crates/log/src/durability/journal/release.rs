//! Gives up journal files once their entries are in the logs' own files.

use std::collections::BTreeSet;

use parking_lot::MutexGuard;

use super::JournalFile;
use crate::error::Result;
use crate::layout::SPARE_JOURNAL;
use crate::log::flush;
use crate::{Log, Store, StoreError};

/// Implements [`Store::trim_journal`].
pub(crate) fn trim(store: &Store) -> Vec<StoreError> {
    // A checkpoint that is under way does the same.
    let Some(_no_checkpoint) = store.checkpoint.try_lock() else { return Vec::new() };
    if !store.is_journal_due_for_trim() {
        return Vec::new();
    }
    let files = seal(store);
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
    errors.extend(release(store, &files, logs.iter().map(|log| &**log), Occasion::Trim).err());
    errors
}

/// Sends later frames to a new file, and returns the files so far. If the journal is in use, that file is made here, so
/// that no sync waits for the directory. The caller must keep truncations out, since they go by the files' numbers.
pub(crate) fn seal(store: &Store) -> Vec<JournalFile> {
    let is_closed = store.registry.read().is_closed();
    let mut journal = store.journal.lock();
    if is_closed || journal.open.is_none() || !journal.files.last().is_some_and(JournalFile::is_reusable) {
        return journal.seal();
    }
    let next = journal.reserve_file();
    let next_number = journal.next_number;
    let (file, open) = MutexGuard::unlocked(&mut journal, || next.create(&store.env));
    let sealed = journal.seal();
    journal.files.extend(file);
    // A sync that failed meanwhile has gone on to a later file.
    journal.open = open.filter(|_| journal.next_number == next_number);
    sealed
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Occasion {
    Trim,
    /// The spare then keeps only the blocks of its last use, so that no deleted record lingers in it.
    Checkpoint,
}

/// Removes sealed files, once every one of `logs` that is online has been flushed. The largest replaces the spare.
pub(crate) fn release<'a>(
    store: &Store,
    files: &[JournalFile],
    logs: impl Iterator<Item = &'a Log>,
    occasion: Occasion,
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
        if spare.is_some_and(|spare| spare.path == file.path)
            && rename_to_spare(store, file, occasion).is_ok()
        {
            store.journal.lock().has_spare = true;
        } else if !is_needed {
            store.env.remove_file(&file.path)?;
        }
        store.journal.lock().release(&file.path, !is_needed);
    }
    store.journal.lock().awaits_checkpoint &= occasion == Occasion::Trim;
    Ok(())
}

fn rename_to_spare(store: &Store, file: &JournalFile, occasion: Occasion) -> std::io::Result<()> {
    let disk = &store.env.disk;
    if occasion == Occasion::Checkpoint {
        disk.open(&file.path)?.truncate(file.size)?;
    }
    disk.rename(&file.path, &store.env.dir.join(SPARE_JOURNAL))
}
