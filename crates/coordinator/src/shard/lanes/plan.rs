//! What only this coordinator knows of a group's lanes in one topic. Times are on the steady clock.

use std::collections::BTreeSet;

use anabranch_api::internal::RecordCount;
use anabranch_record::Lanes;

use super::{Survey, View};
use crate::model::MemberId;

/// How long the number of readers must stay the same before a switch that no idle member calls for.
const SETTLING_MS: i64 = 60_000;
/// An attempt to narrow that comes to nothing costs the group a pause, so each waits twice as long as the last.
const NARROWING_BACKOFF_MS: std::ops::RangeInclusive<i64> = 2000..=600_000;

#[derive(Debug, Default)]
pub(in crate::shard) struct Plan {
    readers: usize,
    readers_changed_ms: i64,

    /// The width that every live broker is known to show to this group.
    pub(super) shown: Lanes,
    pub(super) is_showing: bool,
    /// Why the last attempt to have a width shown failed, and when.
    pub(super) show_failure: Option<(String, i64)>,

    pub(super) is_surveying: bool,
    pub(super) surveyed_ms: Option<i64>,
    /// Absent if the last survey failed.
    pub(super) findings: Option<Findings>,

    pub(super) switch: Option<Switch>,
    /// An operator accepts the repeats of narrowing.
    pub(in crate::shard) is_forced: bool,

    /// These three are for `DescribeGroup`.
    pub(in crate::shard) wanted: Lanes,
    pub(in crate::shard) obstacle: String,
    pub(in crate::shard) unmatched: BTreeSet<MemberId>,
}

/// The leaders' answers to a survey.
#[derive(Debug)]
pub(super) struct Findings {
    pub(super) survey: Survey,
    /// By stored partition, and then by lane.
    pub(super) new_offsets: Vec<Vec<i64>>,
    pub(super) repeats: RecordCount,
}

impl Findings {
    pub(super) fn repeats_nothing(&self) -> bool {
        self.repeats == RecordCount::default()
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Switch {
    pub(super) to: View,
    pub(super) stage: Stage,
    /// How long it waited after its last attempt, and until when.
    pub(super) backoff_ms: i64,
    pub(super) next_attempt_ms: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// It cannot begin yet.
    Waiting,
    /// KIP-848 members are told to send heartbeats often, so that none pauses for another's whole interval.
    Announcing,
    Revoking,
}

impl Switch {
    pub(super) fn new(to: View) -> Self {
        Self { to, stage: Stage::Waiting, backoff_ms: 0, next_attempt_ms: i64::MIN }
    }

    pub(super) fn back_off(&mut self, now_ms: i64) {
        self.backoff_ms =
            (2 * self.backoff_ms).clamp(*NARROWING_BACKOFF_MS.start(), *NARROWING_BACKOFF_MS.end());
        self.next_attempt_ms = now_ms + self.backoff_ms;
        self.stage = Stage::Waiting;
    }
}

impl Plan {
    pub(in crate::shard) fn new(shown: Lanes, now_ms: i64) -> Self {
        Self { shown, readers_changed_ms: now_ms, ..Self::default() }
    }

    pub(super) fn count_readers(&mut self, readers: usize, now_ms: i64) {
        if std::mem::replace(&mut self.readers, readers) != readers {
            self.readers_changed_ms = now_ms;
        }
    }

    pub(super) fn settles_at_ms(&self) -> i64 {
        self.readers_changed_ms + SETTLING_MS
    }

    pub(super) fn stage(&self) -> Stage {
        self.switch.map_or(Stage::Waiting, |switch| switch.stage)
    }

    pub(in crate::shard) fn is_switching(&self) -> bool {
        self.stage() != Stage::Waiting
    }

    /// The group's configs or the topic have changed, so what failed may now succeed.
    pub(in crate::shard) fn reconsider(&mut self) {
        self.show_failure = None;
    }

    pub(super) fn has_errand(&self) -> bool {
        self.is_showing || self.is_surveying
    }
}
