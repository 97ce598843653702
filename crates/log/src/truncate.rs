//! Cuts off the end of a log, where it differs from its leader's.
//!
//! The shorter log is checkpointed first, and its files are cut after. A crash in between brings back some of what
//! was cut, which is a state that the log has been in before.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use anabranch_record::Offset;

use crate::error::{Result, StoreError};
use crate::segment::Segment;
use crate::set_aside::Tail;
use crate::{Log, Store};

/// A log that is shorter in memory than in its files.
struct Shortened {
    log: Arc<Log>,
    /// Its new last segment.
    last: Arc<Segment>,
    /// The segments that came after that one.
    later: Vec<Arc<Segment>>,
    tails: Vec<Tail>,
}

impl Store {
    /// Removes each log's batches that end after its offset, durably, and sets them aside if there is room.
    /// The caller keeps appends away meanwhile. A log that cannot be cut there, as below its high watermark, goes offline.
    pub fn truncate(&self, cuts: &[(Arc<Log>, Offset)]) {
        let checkpoint = &mut *self.checkpoint.lock();
        cuts.iter().for_each(|(log, _)| log.start_flush());
        let mut shortened = Vec::new();
        for (log, offset) in cuts.iter().filter(|(log, offset)| *offset < log.end_offset()) {
            match self.shorten(log, *offset) {
                Ok(one) => shortened.push(one),
                Err(error) => drop(log.take_offline(&error)),
            }
        }
        self.root.overlap(&shortened, |Shortened { log, tails, .. }| {
            match self.root.set_aside.copy_tails(log, tails) {
                // An election has replaced these records. Going offline for them would cost a whole replica.
                Err(error) if !error.is_disk_full() => drop(log.take_offline(&error)),
                _ => {}
            }
        });
        let logs: Vec<_> = shortened.iter().map(|one| one.log.clone()).collect();
        let saved = self.checkpoint_logs(checkpoint, &logs, &mut Vec::new());
        for Shortened { log, last, later, .. } in shortened {
            let cut = || {
                saved.clone().and(log.check_online())?;
                later.iter().try_for_each(|segment| segment.remove())?;
                if !later.is_empty() {
                    log.sync_dir()?;
                }
                last.cut_files()
            };
            if let Err(error) = cut() {
                log.take_offline(&error);
            }
        }
    }

    /// Shortens the log in memory.
    fn shorten(&self, log: &Arc<Log>, offset: Offset) -> Result<Shortened> {
        log.flush()?;
        let holder = log.segments.read().iter().rfind(|segment| segment.id.base <= offset).cloned();
        let holder = holder.filter(|segment| segment.id.generation == 0);
        let shorter =
            holder.map(|segment| segment.shortened(&log.root.pool, log.dir(), offset)).transpose()?;
        let Some(last) = shorter.filter(|last| last.end().offset >= log.high_watermark()) else {
            let detail =
                format!("it differs from its leader's from offset {offset}, which it took for committed");
            return Err(StoreError::damaged(log.dir(), detail));
        };
        let end = last.end().offset;
        assert!(end <= offset, "{log:?} would keep records beyond {offset}");

        let _no_sync = self.syncing.lock();
        let (mut writer, _no_flush) = (log.writer.lock(), log.flushing.lock());
        // The journal may hold what is being cut, at positions that are about to be used again.
        log.journal_from.store(self.journal.lock().start_afresh(), SeqCst);
        let mut segments = log.segments.write();
        let place = segments.partition_point(|segment| segment.id.base < last.id.base);
        let mut removed: Vec<_> = segments.splice(place.., [last.clone()]).collect();
        drop(segments);
        removed.iter().for_each(|segment| segment.retire());
        log.size.fetch_sub(removed.iter().map(|segment| segment.size()).sum::<u64>() - last.size(), SeqCst);
        self.root.sync_marks.forget(log.serial);
        log.synced.set(end);
        log.end.set(end);
        log.checkpointed.set(log.checkpointed.get().min(last.id.base));
        log.epochs.write().forget_from(end);
        writer.producers.forget_from(end);
        log.transactions.write().forget_from(end);
        log.mark_dirty();

        let tail = |segment: &Arc<Segment>| {
            let kept = if segment.id == last.id { last.size() } else { 0 };
            Tail { segment: segment.id, bytes: kept..segment.size(), base: segment.id.base.max(end) }
        };
        let tails = removed.iter().map(tail).collect();
        Ok(Shortened { log: log.clone(), last, later: removed.split_off(1), tails })
    }
}
