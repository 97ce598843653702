//! Decides what a leader does next for its partition's copy.

use std::ops::Range;
use std::sync::Arc;

use anabranch_api::internal::{RemoteCopy, Span};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::image::RemoteLog;
use anabranch_record::{LeaderEpoch, Offset};

use super::Sizes;
use super::tails::Tails;
use crate::partition::{Leading, Partition};

/// As on the disk, a record stays this long after it arrives, however old its timestamp is.
const MIN_RETENTION_MS: i64 = 5 * 60_000;

/// What a leader remembers of its uploads, for one epoch.
#[derive(Debug, Default)]
pub(super) struct Uploads {
    epoch: Option<LeaderEpoch>,
    /// The copy was begun after the tombstones before this offset had done their work, so it needs none of them.
    compacted_before: Offset,
    /// An object may have been written for the change after this one.
    tried_after: Option<u64>,
    /// Since when the log has had records that are in no object of its own, by the steady clock.
    behind_since_ms: Option<i64>,
    /// The copy's end and the log's size when the difference was last measured, and that difference.
    measured: Option<(Offset, u64, u64)>,
    /// The last step was to expire.
    is_expiring: bool,
    pub(super) tails: Tails,
}

impl Uploads {
    /// Whether the log has dropped a tombstone from `offset` on, whose key the bucket may still have.
    pub(super) fn may_miss_tombstones(&self, partition: &Partition, offset: Offset) -> bool {
        !partition.remote.has_history()
            && partition.log.tombstones_removed_before() > offset.max(self.compacted_before)
    }

    /// About how much the log has from `from` on. Unless it must be `exact`, the disk is seldom asked.
    fn backlog(&mut self, partition: &Partition, from: Offset, exact: bool, sizes: Sizes) -> u64 {
        let size = partition.log.size_bytes();
        let is_near = |(at, old_size, _): &(Offset, u64, u64)| {
            !exact && *at == from && old_size.abs_diff(size) < sizes.object_bytes / 8
        };
        let measured =
            self.measured.filter(is_near).unwrap_or_else(|| (from, size, partition.log.size_from(from)));
        self.measured.insert(measured).2
    }
}

/// What holds for all partitions at one moment.
#[derive(Clone, Copy, Debug)]
pub(super) struct Conditions {
    pub(super) sizes: Sizes,
    pub(super) steady_ms: i64,
    /// Absent if the clock may be wrong.
    pub(super) trusted_now_ms: Option<i64>,
    /// A machine that boots with a wrong clock has usually set it right within minutes.
    pub(super) running_ms: i64,
    pub(super) applies_retention: bool,
    pub(super) is_disk_filling: bool,
}

/// Which of a copy's spans have had their time.
#[derive(Clone, Copy, Debug)]
pub(super) struct Expiry {
    pub(super) start: Offset,
    /// A span may go if its newest record is older than the first, and it was uploaded by the second.
    by_age: Option<(i64, i64)>,
    /// A span may go if it ends within this many of the bytes that the copy has been given.
    by_size: Option<u64>,
}

impl Expiry {
    pub(super) fn covers(&self, span: &Span) -> bool {
        let newest_ms = if span.max_timestamp < 0 { span.uploaded_ms } else { span.max_timestamp };
        span.end_offset <= self.start.0
            || self.by_age.is_some_and(|(older_than, uploaded_by)| {
                newest_ms < older_than && span.uploaded_ms <= uploaded_by
            })
            || self.by_size.is_some_and(|bytes| span.bytes_before + span.bytes <= bytes)
    }
}

#[derive(Debug)]
pub(super) enum Step {
    /// Commit this copy, which has no new object.
    Replace(RemoteCopy, Offset),
    /// Move the start past what has expired.
    Expire(Expiry),
    /// Upload the start of these offsets as the next object.
    Upload(Range<Offset>),
}

/// A partition's copy as its leader sees it at one moment.
#[derive(Debug)]
pub(super) struct Plan {
    pub(super) partition: Arc<Partition>,
    pub(super) epoch: LeaderEpoch,
    pub(super) remote: Arc<RemoteLog>,
    /// The records before this are deleted.
    pub(super) start: Offset,
    /// Whether the copy has a record from there on. If not, the next object begins it afresh.
    pub(super) has_copy: bool,
    pub(super) is_backed_up: bool,
    pub(super) step: Option<Step>,
    /// No restore point can be made of the copy until the step is done.
    pub(super) is_urgent: bool,
}

impl Plan {
    /// It may wait for the disk.
    pub(super) fn new(partition: &Arc<Partition>, leading: &Leading, conditions: Conditions) -> Result<Self> {
        // In this order, so that a cut that comes in between is at or above the last stable offset.
        let stable = partition.log.last_stable_offset(leading.high_watermark);
        let cut_stable = *partition.remote.cut_stable.lock();
        let local_start = partition.log.log_start_offset();
        let remote = partition.remote.log().unwrap_or_default();
        let is_sound = remote.manifest().is_none() || partition.continues(&remote);
        if remote.has_history() && (!is_sound || local_start > remote.end()) {
            let message = format!(
                "the history of {partition} ends at offset {}, and its log does not go on from there; the metadata is \
                 older than the brokers",
                remote.end()
            );
            return Err(Error::new(ErrorCode::StorageFailed, message));
        }
        let start = match remote.manifest() {
            Some(_) if remote.has_history() => remote.start,
            Some(_) if is_sound => remote.start.max(local_start),
            _ => local_start,
        };
        let mut plan = Self {
            partition: partition.clone(),
            epoch: leading.epoch,
            has_copy: remote.manifest().is_some() && start < remote.end(),
            is_backed_up: leading.config.is_backed_up,
            remote,
            start,
            step: None,
            is_urgent: false,
        };
        let uploads = &mut *partition.remote.uploads.lock();
        if uploads.epoch != Some(leading.epoch) {
            *uploads = Uploads { epoch: Some(leading.epoch), ..Uploads::default() };
        }
        if plan.must_begin_afresh(uploads, leading, is_sound, conditions.sizes) {
            plan.step = Some(Step::Replace(plan.emptied(), local_start));
            plan.is_urgent = true;
            return Ok(plan);
        }
        plan.choose_step(
            uploads,
            leading,
            cut_stable.map_or(stable, |cut| cut.min(stable)),
            cut_stable,
            conditions,
        );
        Ok(plan)
    }

    /// Where the next object, or the tail, begins.
    pub(super) fn copied_end(&self) -> Offset {
        if self.has_copy { self.remote.end() } else { self.start }
    }

    pub(super) fn next_sequence(&self) -> u64 {
        self.remote.copy.sequence + 1
    }

    /// The next change, if it begins the copy afresh.
    pub(super) fn emptied(&self) -> RemoteCopy {
        RemoteCopy {
            sequence: self.next_sequence(),
            first_sequence: self.next_sequence(),
            ..RemoteCopy::default()
        }
    }

    /// The next change, if it goes on with the copy.
    pub(super) fn continued(&self) -> RemoteCopy {
        RemoteCopy { sequence: self.next_sequence(), ..self.remote.copy.clone() }
    }

    fn must_begin_afresh(
        &self,
        uploads: &mut Uploads,
        leading: &Leading,
        is_sound: bool,
        sizes: Sizes,
    ) -> bool {
        let Self { partition, remote, .. } = self;
        if remote.has_history() {
            return false;
        }
        let misses_tombstones = uploads.may_miss_tombstones(partition, self.copied_end());
        if remote.manifest().is_some() {
            let has_outgrown_log = leading.config.compact
                && remote.bytes() > 2 * partition.log.size_bytes() + sizes.min_object_bytes;
            return !self.has_copy
                || !self.is_backed_up
                || !is_sound
                || misses_tombstones
                || has_outgrown_log;
        }
        if misses_tombstones {
            // An object whose commit is in doubt could still become the copy's first.
            if uploads.tried_after == Some(remote.copy.sequence) {
                return true;
            }
            uploads.compacted_before = partition.log.tombstones_removed_before();
            uploads.tails = Tails::default();
        }
        false
    }

    fn choose_step(
        &mut self,
        uploads: &mut Uploads,
        leading: &Leading,
        stable: Offset,
        cut_stable: Option<Offset>,
        conditions: Conditions,
    ) {
        let Conditions { sizes, steady_ms, .. } = conditions;
        let log = &self.partition.log;
        let from = self.copied_end();
        let is_behind = self.is_backed_up && from < stable;
        let backlog =
            if is_behind { uploads.backlog(&self.partition, from, cut_stable.is_some(), sizes) } else { 0 };
        let stable_backlog = || backlog.saturating_sub(log.size_from(stable));
        uploads.behind_since_ms = is_behind.then(|| uploads.behind_since_ms.unwrap_or(steady_ms));
        // Only a later change lets the sweep remove what a failed upload has left.
        let has_tried = uploads.tried_after == Some(self.remote.copy.sequence);
        let must_leave_disk = leading.config.offloads()
            && (self.partition.remote.wanted_start() > from
                || conditions.is_disk_filling && backlog >= sizes.min_object_bytes);

        self.is_urgent = is_behind && cut_stable.is_some() && stable_backlog() >= sizes.min_object_bytes;
        let is_due = self.is_urgent
            || has_tried
            || must_leave_disk
            || uploads.behind_since_ms.is_some_and(|since_ms| steady_ms - since_ms >= sizes.max_tail_age_ms)
            || backlog >= sizes.object_bytes && stable_backlog() >= sizes.object_bytes;
        let expiry = self.expiry(leading, conditions);
        let first = self.remote.copy.first.as_ref().filter(|_| self.has_copy);
        let must_upload = is_behind && is_due;
        // They take turns, since either may go on for long.
        uploads.is_expiring =
            first.is_some_and(|first| expiry.covers(first)) && !(must_upload && uploads.is_expiring);
        self.step = if uploads.is_expiring {
            Some(Step::Expire(expiry))
        } else if must_upload {
            uploads.tried_after = Some(self.remote.copy.sequence);
            uploads.behind_since_ms = None;
            Some(Step::Upload(from..stable))
        } else {
            has_tried.then(|| {
                Step::Replace(if self.has_copy { self.continued() } else { self.emptied() }, self.start)
            })
        };
    }

    /// Retention is applied here only to records that may be nowhere else. Otherwise the copy follows the log's start.
    fn expiry(&self, leading: &Leading, conditions: Conditions) -> Expiry {
        let config = &leading.config;
        let mut expiry = Expiry { start: self.start, by_age: None, by_size: None };
        let governs = config.offloads() || self.remote.has_history();
        if !(governs && self.has_copy && config.delete && conditions.applies_retention) {
            return expiry;
        }
        if let Some((retention_ms, now_ms)) = config.retention_ms.zip(conditions.trusted_now_ms) {
            let minimum_ms = retention_ms.min(MIN_RETENTION_MS);
            expiry.by_age =
                (conditions.running_ms >= minimum_ms).then(|| (now_ms - retention_ms, now_ms - minimum_ms));
        }
        if let Some(limit) = config.retention_bytes {
            let total = self.remote.copy.bytes + self.partition.log.size_from(self.remote.end());
            expiry.by_size = total.checked_sub(limit);
        }
        expiry
    }
}
