//! Chooses the logs that the cleaner compacts next. It works beside maintenance, which finds the logs for it.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{AllowedCleanup, CleanupOwner, cleaner};
use crate::{Log, LogId, Store, StoreError};

const COMPACTION_RETRY_MS: i64 = 30_000;

#[derive(Debug, Default)]
pub(crate) struct Cleaning {
    /// Compaction goes round the logs, so that a busy one cannot starve the rest.
    last_compacted: Option<LogId>,
}

impl Cleaning {
    /// Compacts the logs that are due, up to one call's limit in bytes. They take effect on disk with the next
    /// checkpoint of the logs that this returns.
    pub(crate) fn run(
        &mut self,
        store: &Store,
        now_ms: i64,
        owner: &dyn CleanupOwner,
        errors: &mut Vec<StoreError>,
    ) -> Vec<Arc<Log>> {
        let candidates = std::mem::take(&mut *store.compaction_candidates.lock());
        let (served, waiting): (Vec<_>, Vec<_>) =
            candidates.into_iter().partition(|id| Some(*id) <= self.last_compacted);
        let mut deferred = BTreeSet::new();
        let mut compacted = Vec::new();
        let mut bytes = 0;
        for log in waiting.into_iter().chain(served).filter_map(|id| store.get(id)) {
            if !log.needs_maintenance() {
                continue;
            }
            let _no_removal = log.cleaner.lock_segments();
            let config = log.config();
            let Some(segments) = cleaner::cleanable_segments(&log, &config, now_ms) else { continue };
            // Asked last, so that an owner which forbids it knows that no pass takes in what is appended from then on.
            if owner.allowed_cleanup(&log) == AllowedCleanup::Nothing {
                continue;
            }
            if bytes >= store.env.options.compaction_bytes_per_call {
                deferred.insert(log.id());
                continue;
            }
            self.last_compacted = Some(log.id());
            bytes += segments.iter().map(|segment| segment.size()).sum::<u64>();
            match cleaner::clean(&log, segments, &config, now_ms) {
                Ok(replaced) => {
                    store.checkpoint.lock().remove_after_write(log.serial, replaced);
                    log.mark_dirty();
                    compacted.push(log.clone());
                }
                Err(error) => {
                    log.cleaner.back_off_until(now_ms.saturating_add(COMPACTION_RETRY_MS));
                    errors.push(error);
                }
            }
        }
        store.compaction_candidates.lock().extend(deferred);
        compacted
    }
}
