//! Deletes a log so that a crash leaves it whole or gone.

use std::path::PathBuf;

use crate::error::{Context, Result};
use crate::layout::DELETED_SUFFIX;
use crate::store::CLOSED;
use crate::{Log, LogId, Store, StoreError};

/// Deletes a log, if it exists. `save_files` is called once nothing writes to its files any more.
pub(super) fn delete_log(
    store: &Store,
    id: LogId,
    save_files: impl FnOnce(&Log) -> Result<()>,
) -> Result<()> {
    let _deletion_guard = store.deleting.lock();
    let Some(log) = store.get(id) else { return Ok(()) };
    if store.registry.read().is_closed() {
        return Err(StoreError::Offline(CLOSED.into()));
    }
    let writer = log.writer.lock();
    log.take_offline(&"it was deleted");
    let has_dir = writer.has_dir();
    drop(writer);
    save_files(&log)?;
    log.segments.read().clone().iter().for_each(|segment| segment.retire());

    let deleted_dir = has_dir.then(|| mark_dir_deleted(store, &log)).transpose()?;
    store.registry.write().remove(&log, deleted_dir.clone());
    store.env.sync_marks.forget(log.serial);
    match deleted_dir.map(|deleted_dir| store.env.empty_dir(&deleted_dir)) {
        // A checkpoint may have removed the directory already.
        Some(Err(error)) if !error.is_not_found() => Err(error),
        _ => Ok(()),
    }
}

/// Durably renames a log's directory to mark it as deleted.
fn mark_dir_deleted(store: &Store, log: &Log) -> Result<PathBuf> {
    let mut deleted_dir = log.dir().as_os_str().to_owned();
    deleted_dir.push(DELETED_SUFFIX);
    let deleted_dir = PathBuf::from(deleted_dir);
    let rename = || store.env.disk.rename(log.dir(), &deleted_dir).context("rename", log.dir());
    match rename() {
        // The longer name needed a new block. A crash now leaves the log offline, to be deleted again.
        Err(error) if error.is_disk_full() => store.env.empty_dir(log.dir()).and_then(|()| rename())?,
        Err(error) if error.is_not_found() => {
            store.env.disk.create_dir(&deleted_dir).context("create", &deleted_dir)?
        }
        renamed => renamed?,
    }
    store.env.sync()?;
    Ok(deleted_dir)
}
