//! Truncates a follower's log where it diverges from its leader's.
//!
//! The shorter log is checkpointed first, and its files are cut after. A crash in between brings back some of what
//! was cut, which is a state that the log has been in before.

use std::sync::Arc;

use anabranch_record::Offset;

use crate::error::Result;
use crate::log::flush;
use crate::segment::Segment;
use crate::store::set_aside::Tail;
use crate::{Log, Store, StoreError};

/// A log that is shorter in memory than in its files.
struct TruncatedLog {
    log: Arc<Log>,
    /// Its new last segment.
    last: Arc<Segment>,
    /// The segments that came after that one.
    later: Vec<Arc<Segment>>,
    tails: Vec<Tail>,
}

/// Implements [`Store::truncate`].
pub(crate) fn truncate(store: &Store, targets: &[(Arc<Log>, Offset)]) {
    let checkpoint = &mut *store.checkpoint.lock();
    targets.iter().for_each(|(log, _)| flush::start_flush(log));
    let mut truncated = Vec::new();
    for (log, offset) in targets.iter().filter(|(log, offset)| *offset < log.log_end_offset()) {
        match truncate_in_memory(store, log, *offset) {
            Ok(one) => truncated.push(one),
            Err(error) => {
                log.take_offline(&error);
            }
        }
    }
    store.env.overlap(&truncated, |TruncatedLog { log, tails, .. }| {
        match store.env.set_aside.copy_tails(log, tails) {
            // A full disk is tolerated: a new leader has replaced these records, and going offline to keep them
            // would cost a whole replica.
            Err(error) if !error.is_disk_full() => {
                log.take_offline(&error);
            }
            _ => {}
        }
    });
    let logs: Vec<_> = truncated.iter().map(|one| one.log.clone()).collect();
    let saved = checkpoint.write_logs(store, &logs, &mut Vec::new());
    for TruncatedLog { log, last, later, .. } in truncated {
        let truncate_files = || {
            saved.clone().and(log.check_online())?;
            later.iter().try_for_each(|segment| segment.remove())?;
            if !later.is_empty() {
                flush::sync_dir(&log)?;
            }
            last.truncate_files()
        };
        if let Err(error) = truncate_files() {
            log.take_offline(&error);
        }
    }
}

/// Truncates the log in memory, and leaves its files as they are.
fn truncate_in_memory(store: &Store, log: &Arc<Log>, offset: Offset) -> Result<TruncatedLog> {
    flush::flush(log)?;
    let holder = log.segments.read().iter().rfind(|segment| segment.id.base <= offset).cloned();
    let holder = holder.filter(|segment| segment.id.generation == 0);
    let shorter = holder.map(|segment| segment.truncated(&log.env.pool, log.dir(), offset)).transpose()?;
    let Some(last) = shorter.filter(|last| last.end().offset >= log.high_watermark()) else {
        let detail =
            format!("it differs from its leader's from offset {offset}, which it took for committed");
        return Err(StoreError::damaged(log.dir(), detail));
    };
    let end = last.end().offset;
    assert!(end <= offset, "{log:?} would keep records beyond {offset}");

    let _no_sync = store.syncing.write();
    let mut writer = log.writer.lock();
    let _no_flush = log.dir.lock_flush();
    // The journal may hold what is being cut, at positions that are about to be used again.
    log.checkpoint.set_journal_from(store.journal.lock().roll());
    let mut removed = log.segments.truncate_to(&last);
    store.env.sync_marks.forget(log.serial);
    log.offsets.truncate_to(end);
    log.checkpoint.truncate_to(last.id.base);
    log.leader_epochs.write().truncate_from_end(end);
    writer.producers_mut().truncate_from_end(end);
    log.transactions.write().truncate_from_end(end);
    log.mark_dirty();

    let tail = |segment: &Arc<Segment>| {
        let kept = if segment.id == last.id { last.size() } else { 0 };
        Tail { segment: segment.id, bytes: kept..segment.size(), base: segment.id.base.max(end) }
    };
    let tails = removed.iter().map(tail).collect();
    Ok(TruncatedLog { log: log.clone(), last, later: removed.split_off(1), tails })
}
