//! Rebuilds the store at start-up: the checkpoint, then the journal, then each log's tail.

mod log_loader;
mod rewrite;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anabranch_record::Offset;

use crate::durability::checkpoint::{Checkpoint, FLUSH_GROUP};
use crate::durability::journal;
use crate::durability::journal::Journal;
use crate::error::{Context, Result};
use crate::layout::{
    CUT_MARKER, DELETED_SUFFIX, SPARE_JOURNAL, Serial, parse_journal_name, parse_log_dir_name,
    parse_set_aside_name,
};
use crate::log::flush;
use crate::recovery::log_loader::LogLoader;
use crate::store::env::StoreEnv;
use crate::store::registry::Registry;
use crate::{Log, LogId, StoreError};

/// A tail that recovery removed. It is not known to have been synced, so it is taken for a write that never finished.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TruncatedTail {
    pub log: LogId,
    /// The segment in which the log now ends.
    pub path: PathBuf,
    pub end_offset: Offset,
    pub bytes: u64,
    /// The directory that has a copy of it.
    pub set_aside: PathBuf,
}

/// What recovery found in the store's directory, for the [`Registry`].
#[derive(Debug, Default)]
pub(crate) struct RecoveredLogs {
    pub(crate) logs: BTreeMap<LogId, Arc<Log>>,
    pub(crate) next_serial: Serial,
    pub(crate) deleted: BTreeMap<Serial, PathBuf>,
    pub(crate) truncated_tails: Vec<TruncatedTail>,
    pub(crate) any_may_be_truncated: bool,
}

pub(crate) fn recover(env: &Arc<StoreEnv>) -> Result<(Registry, Journal, Checkpoint)> {
    env.disk.create_dir(&env.dir).context("create", &env.dir)?;
    if let Some(parent) = env.dir.parent() {
        env.sync_dir(if parent.as_os_str().is_empty() { Path::new(".") } else { parent })?;
    }
    // After a kill the directory may show changes that are not durable, and what follows acts on them.
    env.sync()?;

    let mut found = RecoveredLogs::default();
    let mut dirs = BTreeMap::new();
    let mut journals = BTreeMap::new();
    let mut set_aside_serials = Vec::new();
    let mut has_spare_journal = false;
    for entry in env.list(&env.dir)? {
        let path = env.dir.join(&entry.name);
        found.any_may_be_truncated |= entry.name == CUT_MARKER;
        has_spare_journal |= entry.name == SPARE_JOURNAL;
        if let Some(number) = parse_journal_name(&entry.name) {
            journals.insert(number, path);
        } else if let Some((_, serial)) = entry.name.strip_suffix(DELETED_SUFFIX).and_then(parse_log_dir_name)
        {
            found.deleted.insert(serial, path);
        } else if let Some((_, serial)) = parse_log_dir_name(&entry.name) {
            dirs.insert(serial, entry.name);
        } else if let Some((id, serial, number)) = parse_set_aside_name(&entry.name) {
            env.set_aside.recover(env, id, number, path);
            set_aside_serials.push(serial);
        }
    }
    let (checkpoint, next_serial) = Checkpoint::open(env, dirs.is_empty())?;
    for (serial, saved) in checkpoint.entries() {
        if !found.deleted.contains_key(serial) {
            dirs.entry(*serial).or_insert_with(|| saved.dir_name.clone());
        }
    }
    env.sync_marks.load(checkpoint.id(), |serial| dirs.contains_key(&serial))?;
    let last_serial = dirs.keys().chain(found.deleted.keys()).chain(&set_aside_serials).max();
    found.next_serial = next_serial.max(last_serial.map_or(0, |last| last.saturating_add(1)));

    let mut logs = BTreeMap::new();
    for (serial, name) in dirs {
        let loader = LogLoader::new(env, &checkpoint, serial, &name)?;
        if let Some(other) = found.logs.insert(loader.log().id(), loader.log().clone()) {
            let detail =
                format!("{} is for the same partition. Move one of them away", other.dir().display());
            return Err(StoreError::damaged(loader.log().dir(), detail));
        }
        logs.insert(serial, loader);
    }
    let journal = replay_journal(env, journals, &mut logs)?;
    if journal.was_torn() {
        found.any_may_be_truncated = true;
        write_cut_marker(env);
    }

    for group in logs.into_values().collect::<Vec<_>>().chunks_mut(FLUSH_GROUP) {
        for loader in &mut *group {
            match loader.load(journal.was_torn()) {
                Ok(tail) => {
                    found.truncated_tails.extend(tail);
                    flush::start_flush(loader.log());
                }
                Err(error) => {
                    loader.log().take_offline(&error);
                }
            }
        }
        env.overlap(group, |loader| {
            if let Err(error) = flush::flush(loader.log()) {
                loader.log().take_offline(&error);
            }
        });
    }

    if has_spare_journal {
        // The numbers of journal files may start again, and its frames could then pass for new ones. So it is never used.
        let _ = env.remove_file(&env.dir.join(SPARE_JOURNAL));
    }
    for dir in found.deleted.values() {
        // This frees the space early. The next checkpoint tries again, and reports a failure.
        let _ = env.empty_dir(dir);
    }
    Ok((Registry::new(found), journal, checkpoint))
}

/// Records that a log may have been truncated, since the next recovery would find no sign of it. A failure, as on a
/// full disk, must not stop this recovery.
pub(crate) fn write_cut_marker(env: &StoreEnv) {
    if env.disk.create(&env.dir.join(CUT_MARKER)).is_ok() {
        let _ = env.sync();
    }
}

fn replay_journal(
    env: &Arc<StoreEnv>,
    paths: BTreeMap<u64, PathBuf>,
    logs: &mut BTreeMap<Serial, LogLoader>,
) -> Result<Journal> {
    let journal_from = |loader: &LogLoader| loader.log().checkpoint.journal_from();
    let after_last = paths.keys().last().map_or(0, |last| last.saturating_add(1));
    let next_number = logs.values().map(journal_from).fold(after_last, u64::max);
    let mut files = Vec::new();
    for (number, path) in paths {
        let shared_path = Arc::from(&*path);
        files.push(journal::read(env, number, path, |entry| {
            if let Some(log) = logs.get_mut(&entry.serial).filter(|log| number >= journal_from(log)) {
                log.replay(&entry, &shared_path);
            }
        })?);
    }
    Ok(Journal::new(env.clone(), next_number, files))
}
