//! Retention: advances the log start offset by age or size, and deletes the segments before it.

use std::sync::Arc;

use anabranch_record::Offset;

use crate::error::Result;
use crate::segment::{Segment, SegmentState};
use crate::{CleanupOwner, Log, LogConfig, StoreError};

/// However old its timestamps are, a record stays this long after it arrives, unless `retention.ms` is shorter.
const MIN_RETENTION_MS: i64 = 5 * 60_000;

/// The times that retention measures a segment's age against.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RetentionClock {
    pub(crate) now_ms: i64,
    /// When maintenance began. Records that were already there count as appended then. A machine that boots with a
    /// wrong clock has usually set it right within that time.
    pub(crate) started_ms: i64,
}

impl RetentionClock {
    fn has_expired(self, segment: &SegmentState, retention_ms: i64) -> bool {
        // The absolute difference is used, since a clock that was ahead may have been set back.
        let is_past_minimum =
            |since_ms: i64| self.now_ms.abs_diff(since_ms) >= retention_ms.min(MIN_RETENTION_MS) as u64;
        let age_ms = self.now_ms.saturating_sub(segment.newest_ms().unwrap_or(self.now_ms));
        age_ms > retention_ms
            && segment.last_append_ms.is_some_and(is_past_minimum)
            && is_past_minimum(self.started_ms)
    }
}

/// Advances the log start offset past the segments that have expired: by size, and by age if that is known.
pub(crate) fn apply_retention(
    log: &Log,
    config: &LogConfig,
    clock: Option<RetentionClock>,
    owner: &dyn CleanupOwner,
) -> Result<()> {
    let expired = expired_before(log, config, clock);
    if expired > log.log_start_offset() {
        log.delete_records_before(owner.prepare_deletion(log, config, expired).min(expired))?;
    }
    Ok(())
}

/// Rolls a new segment if the active one is old, or lies wholly before the log start offset.
pub(crate) fn roll_if_due(log: &Log, config: &LogConfig, now_ms: i64) {
    let max_age_ms =
        config.segment_ms.min(if config.compact { config.max_compaction_lag_ms } else { i64::MAX });
    let first_append_ms = log.segments.active().state.read().first_append_ms;
    let is_old = first_append_ms.is_some_and(|first| now_ms.saturating_sub(first) >= max_age_ms);
    if is_old || log.log_start_offset() == log.log_end_offset() {
        log.writer.lock().roll(log);
    }
}

/// The offset after the leading segments that retention no longer keeps.
fn expired_before(log: &Log, config: &LogConfig, clock: Option<RetentionClock>) -> Offset {
    let mut offset = log.log_start_offset();
    let mut size = log.size_bytes();
    let last_stable = log.last_stable_offset(log.high_watermark());
    for segment in log.segments.read().iter() {
        let state = segment.state.read();
        size = size.saturating_sub(state.end.position);
        let too_old = |limit| clock.is_some_and(|clock| clock.has_expired(&state, limit));
        let expired = state.end.offset <= offset
            || config.retention_ms.is_some_and(too_old)
            || config.retention_bytes.is_some_and(|limit| size >= limit);
        if !expired || state.end.offset > last_stable {
            break;
        }
        offset = offset.max(state.end.offset);
    }
    offset
}

/// Whether a sealed segment lies wholly before the log start offset, but is kept for lack of a checkpoint.
pub(crate) fn removal_awaits_checkpoint(log: &Log) -> bool {
    let start = log.log_start_offset();
    let recovery_point = log.checkpoint.recovery_point();
    start > recovery_point
        && log.segments.read().iter().any(|s| (recovery_point + 1..=start).contains(&s.id.base))
}

/// Takes the segments that lie wholly before the log start offset out of the log. It leaves those that recovery
/// would still read, since the producers' state must outlive them.
pub(crate) fn detach_before_start(log: &Log) -> Vec<Arc<Segment>> {
    let limit = log.log_start_offset().min(log.checkpoint.recovery_point());
    let Some(detached) = log.segments.detach_before(limit) else { return Vec::new() };
    log.leader_epochs.write().truncate_from_start(limit);
    log.mark_dirty();
    detached
}

/// Deletes the files of the segments that [`detach_before_start`] takes out.
pub(crate) fn remove_before_start(log: &Log, errors: &mut Vec<StoreError>) {
    errors.extend(detach_before_start(log).iter().filter_map(|segment| segment.remove().err()));
}
