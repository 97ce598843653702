//! What a leader knows of its partition at the mirror's source.

use anabranch_api::internal::{MirrorProgress, SourceLoss, SourcePosition};
use anabranch_record::{LeaderEpoch, Offset};

use super::sealing::Sealed;
use crate::partition::{Leading, Partition};

/// A source that has been silent for longer may have grown.
const FRESH_MS: i64 = 2000;

#[derive(Debug, Default)]
pub(crate) struct SourceView {
    /// The leader epoch that all this is of.
    epoch: Option<LeaderEpoch>,
    position: Option<SourcePosition>,
    /// All that the source had at this time is committed here. It is an estimate if no leader has stored one.
    caught_up_ms: i64,
    /// Lag does not count from before this, so that an estimate is never shown.
    lag_from_ms: i64,
    /// A high watermark of the source's that ours has yet to reach, and when it was heard.
    catching_up_to: Option<(Offset, i64)>,
    /// A reader waits for this offset, which is beyond the source's end as that was last heard.
    doubted: Option<Offset>,
    /// The source has since said that it ends before this offset.
    refuted: Option<Offset>,
    /// The copy has reached a transaction that is open at the source, and begins here.
    pub(super) held_at: Option<Offset>,
    pub(super) loss: Option<SourceLoss>,
    pub(super) sealed: Option<Sealed>,
    pub(super) is_verified: bool,
    pub(super) problem: String,
    pub(super) note: String,
}

impl SourceView {
    /// Starts afresh in a new leader epoch, from what an earlier leader left in the metadata.
    pub(super) fn begin(&mut self, partition: &Partition, leading: &Leading, now_ms: i64) {
        if self.epoch == Some(leading.epoch) {
            return;
        }
        let log = &partition.log;
        let remembered =
            leading.config.mirror.as_ref().and_then(|link| link.last_seen.get(&partition.id.index)).copied();
        let known = || remembered.into_iter().chain(self.position());
        let latest = known().max_by_key(|position| position.heard_ms);
        // One that the log has outgrown says nothing of where the source ends.
        let position = latest.filter(|position| position.high_watermark >= log.log_end_offset().0);
        let caught_up_ms = known().map(|position| position.caught_up_ms).max();
        *self = Self {
            epoch: Some(leading.epoch),
            position,
            caught_up_ms: caught_up_ms.or(log.last_append_ms()).unwrap_or(now_ms),
            lag_from_ms: if position.is_some() { 0 } else { now_ms },
            loss: known().filter_map(|position| position.loss).max_by_key(|loss| loss.end_offset),
            note: std::mem::take(&mut self.note),
            ..Self::default()
        };
    }

    /// Takes the source's start and high watermark.
    pub(super) fn hear(&mut self, start: Offset, end: Offset, high_watermark: Offset, now_ms: i64) {
        self.catch_up(high_watermark);
        self.position = Some(SourcePosition {
            log_start_offset: start.0,
            high_watermark: end.0,
            heard_ms: now_ms,
            ..SourcePosition::default()
        });
        self.catching_up_to.get_or_insert((end, now_ms));
        self.catch_up(high_watermark);
    }

    fn catch_up(&mut self, high_watermark: Offset) {
        if let Some((_, heard_ms)) = self.catching_up_to.take_if(|(end, _)| *end <= high_watermark) {
            self.caught_up_ms = heard_ms;
        }
        if let Some(position) = self.position.filter(|position| position.high_watermark <= high_watermark.0) {
            self.caught_up_ms = self.caught_up_ms.max(position.heard_ms);
        }
    }

    pub(super) fn caught_up_ms(&self) -> i64 {
        self.caught_up_ms
    }

    /// Whether the source may have records up to `offset`. If it is not known to, the copier asks it.
    pub(super) fn may_have(&mut self, offset: Offset) -> bool {
        if self.position.is_some_and(|position| offset.0 <= position.high_watermark) {
            return true;
        }
        if self.refuted.take_if(|refuted| *refuted == offset).is_some() {
            return false;
        }
        self.doubted = Some(offset);
        true
    }

    pub(super) fn take_doubted(&mut self) -> Option<Offset> {
        self.doubted.take()
    }

    /// The source was asked after a reader came for this offset, and ends before it.
    pub(super) fn refute(&mut self, offset: Offset) {
        self.refuted = Some(offset);
    }

    fn position(&self) -> Option<SourcePosition> {
        self.position.map(|position| SourcePosition {
            caught_up_ms: self.caught_up_ms,
            loss: self.loss,
            ..position
        })
    }

    pub(super) fn progress(
        &mut self,
        partition: &Partition,
        leading: &Leading,
        now_ms: i64,
    ) -> MirrorProgress {
        self.catch_up(leading.high_watermark);
        let is_level = self.position.is_some_and(|position| {
            position.high_watermark <= leading.high_watermark.0 && now_ms - position.heard_ms < FRESH_MS
        });
        let lag_ms = if is_level { 0 } else { (now_ms - self.caught_up_ms.max(self.lag_from_ms)).max(0) };
        let held = self.held_at.filter(|_| lag_ms > FRESH_MS).map(|offset| {
            format!("the copy waits for a transaction that is open at the source, from offset {offset} of {partition}")
        });
        MirrorProgress {
            leader_epoch: leading.epoch.0,
            high_watermark: leading.high_watermark.0,
            source: self.position(),
            lag_ms,
            problem: self.problem.clone(),
            note: held.unwrap_or_else(|| self.note.clone()),
            verified: self.is_verified,
            ..MirrorProgress::default()
        }
    }
}
