//! Syncs one log's files in place, as opposed to through the journal.

use anabranch_record::Offset;

use crate::Log;
use crate::error::Result;

/// Starts the writes that [`flush`] waits for.
pub(crate) fn start_flush(log: &Log) {
    log.segments.take_dirty_bytes();
    log.segments.unflushed().iter().for_each(|(segment, _)| segment.file.start_sync());
}

/// Makes the segment files durable, so that nothing appended so far depends on the journal.
pub(crate) fn flush(log: &Log) -> Result<()> {
    let _flush_guard = log.dir.lock_flush();
    log.check_online()?;
    let dirty_bytes = log.segments.take_dirty_bytes();
    let segments = log.segments.unflushed();
    let has_unsynced_epochs = log.dir.take_unsynced_epoch_files();
    let sync = || {
        segments.iter().try_for_each(|(segment, _)| segment.file.sync())?;
        if has_unsynced_epochs || segments.iter().any(|(segment, _)| segment.state.read().flushed == 0) {
            log.env.sync_dir(log.dir())?;
            log.dir.sync_creation(&log.env)?;
        }
        Ok(())
    };
    sync().map_err(|error| {
        log.segments.add_dirty_bytes(dirty_bytes);
        log.dir.restore_unsynced_epoch_files(has_unsynced_epochs);
        log.fail(error)
    })?;
    if let Some((_, end)) = segments.last() {
        record_sync_mark(log, end.offset);
        log.unsynced.take_before(end.offset);
    }
    for (segment, end) in segments {
        assert!(end.offset <= log.log_end_offset(), "{log:?} was synced past its end");
        // The synced offset advances first, so a thread that finds nothing left to sync also sees the new offset.
        log.offsets.advance_synced(end.offset);
        segment.state.write().set_flushed(end);
        log.mark_changed();
    }
    Ok(())
}

/// Notes that the log is durable before `offset`, unless recovery could not yet read that far.
pub(crate) fn record_sync_mark(log: &Log, offset: Offset) {
    if !log.awaits_checkpoint() {
        log.env.sync_marks.record([(log.serial, offset)]);
    }
}

/// Makes a change to the log's directory durable.
pub(crate) fn sync_dir(log: &Log) -> Result<()> {
    let _flush_guard = log.dir.lock_flush();
    log.check_online()?;
    log.env.sync_dir(log.dir()).map_err(|error| log.fail(error))
}
