//! Cuts off the end of a log, where it differs from its leader's.
//!
//! The shorter log is checkpointed first, and its files are cut after. A crash in between brings back some of what
//! was cut, which is a state that the log has been in before.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use anabranch_record::Offset;

use crate::error::{Result, StoreError};
use crate::segment::Segment;
use crate::{Log, Store};

impl Store {
    /// Removes each log's batches that end after its offset, durably. The caller keeps appends away meanwhile.
    /// A log that cannot be cut there, as below its high watermark, goes offline.
    pub fn truncate(&self, cuts: &[(Arc<Log>, Offset)]) {
        let checkpoint = &mut *self.checkpoint.lock();
        cuts.iter().for_each(|(log, _)| log.start_flush());
        let mut shortened = Vec::new();
        for (log, offset) in cuts.iter().filter(|(log, offset)| *offset < log.end_offset()) {
            match self.shorten(log, *offset) {
                Ok(left_over) => shortened.push((log.clone(), left_over)),
                Err(error) => drop(log.take_offline(&error)),
            }
        }
        let logs: Vec<_> = shortened.iter().map(|(log, _)| log.clone()).collect();
        let saved = self.checkpoint_logs(checkpoint, &logs, &mut Vec::new());
        for (log, (last, later)) in shortened {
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

    /// Shortens the log in memory. Returns its new last segment, and those that came after.
    fn shorten(&self, log: &Log, offset: Offset) -> Result<(Arc<Segment>, Vec<Arc<Segment>>)> {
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
        log.synced.set(end);
        log.end.set(end);
        log.checkpointed.set(log.checkpointed.get().min(last.id.base));
        log.epochs.write().forget_from(end);
        writer.producers.forget_from(end);
        log.transactions.write().forget_from(end);
        log.mark_dirty();
        Ok((last, removed.split_off(1)))
    }
}
