//! How far behind a group is, and which way it is going.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anabranch_client::{GroupDescription, PartitionLag};
use anabranch_tasks::lag::deleted_unread;

use crate::format;
use crate::page::{Badge, Tone};
use crate::sessions::Visitor;
use crate::trends::{Figure, Plot, Trend, Trends};

/// Kafka's consumers commit every 5 seconds, so records this young may well have been handled.
pub(super) const FRESH_MS: i64 = 6000;
/// Members' commits make lag a sawtooth, whose slope says nothing until it spans a few of them.
const MEASURING_TIME: Duration = Duration::from_secs(15);
/// Records a second.
const LEAST_SLOPE: f64 = 0.05;

/// The lag of some partitions together.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Lag {
    /// Absent if it is known for none of them.
    pub(super) records: Option<i64>,
    pub(super) age_ms: Option<i64>,
    is_estimate: bool,
    /// Some record waits whose timestamp does not say for how long.
    has_unknown_age: bool,
}

impl Lag {
    pub(super) fn of<'a>(partitions: impl IntoIterator<Item = &'a PartitionLag>) -> Self {
        partitions.into_iter().fold(Self::default(), |sum, lag| Self {
            records: sum.records.into_iter().chain(lag.lag_records).reduce(i64::saturating_add),
            // A record that is delayed on purpose does not put a share group behind.
            age_ms: sum.age_ms.max(lag.queue.as_ref().and_then(|queue| queue.backlog_ms).or(lag.lag_ms)),
            is_estimate: sum.is_estimate || lag.lag_records_estimated,
            has_unknown_age: sum.has_unknown_age || lag.lag_records > Some(0) && lag.lag_ms.is_none(),
        })
    }

    pub(super) fn shown_records(&self) -> String {
        let about = if self.is_estimate { "~" } else { "" };
        format::known(self.records, |records| format!("{about}{}", format::count(records)))
    }

    pub(super) fn shown_age(&self) -> String {
        format::known(self.age_ms.filter(|_| !self.has_unknown_age), format::duration)
    }

    pub(super) fn is_behind(&self) -> bool {
        self.records > Some(0) && (self.has_unknown_age || self.age_ms >= Some(FRESH_MS))
    }
}

/// A member has the partition and there are records in it, but no commit says how many of them wait.
pub(super) fn is_uncounted(lag: &PartitionLag) -> bool {
    !lag.member_id.is_empty() && lag.committed_offset.is_none() && lag.log_end_offset > lag.log_start_offset
}

#[derive(Debug)]
pub(super) struct LagStatus {
    pub(super) lag: Lag,
    pub(super) outlook: Badge,
    /// The change in the lag each second.
    pub(super) slope: Option<f64>,
    pub(super) plot: Option<Plot>,
}

impl LagStatus {
    pub(super) fn observe(trends: &Trends, visitor: &Visitor, group: &GroupDescription) -> Self {
        let lag = Lag::of(&group.partitions);
        // A partition whose leader is down would look as if it had drained.
        if group.partitions.iter().any(|lag| lag.error.is_some()) {
            return Self { lag, outlook: Badge::new(Tone::Warn, "Partly unknown"), slope: None, plot: None };
        }
        let shape = group.partitions.iter().filter(|lag| lag.lag_records.is_some()).count();
        let figure = Figure::Lag { user: visitor.user.clone(), group: group.group.clone(), shape };
        let now = Instant::now();
        let trend = lag.records.map(|records| trends.observe(figure, records, now));
        let plot = trend.as_ref().and_then(|trend| trend.after(&history(group, now)).plot());
        let trend = trend.filter(|trend| group.members.is_empty() || trend.span() >= MEASURING_TIME);
        let slope = trend.as_ref().and_then(Trend::slope_of_sawtooth);
        Self { lag, outlook: outlook(group, slope), slope, plot }
    }

    /// Groups that are not behind are equal, so that they keep their places from one refresh to the next.
    pub(super) fn rank(&self) -> Option<(i64, Option<i64>)> {
        self.lag.is_behind().then(|| (self.lag.age_ms.unwrap_or(0) / 1000, self.lag.records))
    }

    pub(super) fn shown_slope(&self) -> String {
        match self.slope {
            // The slope of such lag is only the rhythm of the commits.
            _ if self.lag.records.is_some() && !self.lag.is_behind() && self.outlook.tone == Tone::Good => {
                "No record waits for long".to_owned()
            }
            Some(slope) if slope >= LEAST_SLOPE => format!("Lag grows by {}", format::rate(slope)),
            Some(slope) if slope <= -LEAST_SLOPE => format!("Lag shrinks by {}", format::rate(-slope)),
            Some(_) => "Lag is level".to_owned(),
            None => "No trend yet".to_owned(),
        }
    }
}

/// What the coordinator has sampled, for all of the group's topics together.
fn history(group: &GroupDescription, now: Instant) -> Trend {
    let mut by_age = BTreeMap::<_, i64>::new();
    for sample in group.lag_history.iter().flat_map(|topic| &topic.samples) {
        let sum = by_age.entry(Reverse(Duration::from_millis(sample.age_ms.max(0) as u64))).or_default();
        *sum = sum.saturating_add(sample.lag_records);
    }
    Trend::from_ages(by_age.into_iter().map(|(Reverse(age), sum)| (age, sum)), now)
}

fn outlook(group: &GroupDescription, slope: Option<f64>) -> Badge {
    let lag = Lag::of(&group.partitions);
    let has_members = !group.members.is_empty();
    let any = |test: fn(&PartitionLag) -> bool| group.partitions.iter().chain(&group.lanes).any(test);
    match (lag.records, slope) {
        _ if group.paused => Badge::new(Tone::Warn, "Paused"),
        _ if any(|lag| lag.stuck) => Badge::new(Tone::Bad, "Stuck"),
        _ if any(|lag| lag.queue.as_ref().is_some_and(|queue| !queue.dead_letter_error.is_empty())) => {
            Badge::new(Tone::Bad, "Dead letters wait")
        }
        _ if any(|lag| lag.queue.as_ref().is_some_and(|queue| queue.is_full)) => {
            Badge::new(Tone::Bad, "Delivering late")
        }
        _ if any(|lag| deleted_unread([lag]) > 0) => Badge::new(Tone::Bad, "Missed records"),
        _ if group.has_hidden_partitions => Badge::new(Tone::Warn, "Partly hidden"),
        (None, _) if any(is_uncounted) => Badge::new(Tone::Warn, "No commits yet"),
        (None, _) => Badge::new(Tone::Plain, "No commits yet"),
        _ if any(is_uncounted) => Badge::new(Tone::Warn, "Partly uncommitted"),
        (Some(..=0), _) => Badge::new(Tone::Good, "Caught up"),
        _ if has_members && !lag.is_behind() => Badge::new(Tone::Good, "Keeping up"),
        (_, Some(LEAST_SLOPE..)) => Badge::new(Tone::Bad, "Falling behind"),
        _ if !has_members => Badge::new(Tone::Warn, "No members"),
        (Some(records), Some(slope)) if slope <= -LEAST_SLOPE => {
            let ms = 1000.0 * records as f64 / -slope;
            Badge::new(Tone::Good, format!("Drains in {}", format::duration(ms as i64)))
        }
        (_, Some(_)) => Badge::new(Tone::Warn, "Not draining"),
        (_, None) => Badge::new(Tone::Plain, "Measuring"),
    }
}

#[cfg(test)]
#[allow(clippy::field_reassign_with_default, reason = "outside the servers these are non-exhaustive")]
mod tests {
    use anabranch_client::GroupMember;

    use super::*;

    fn group(records: i64, age_ms: i64, members: usize) -> GroupDescription {
        let mut lag = PartitionLag::default();
        lag.lag_records = Some(records);
        lag.lag_ms = Some(age_ms);
        let mut group = GroupDescription::default();
        group.partitions.push(lag);
        group.members.resize(members, GroupMember::default());
        group
    }

    #[test]
    fn the_outlook_follows_the_lag_its_age_and_its_slope() {
        for (records, age_ms, members, slope, expected) in [
            (0, 0, 0, None, "Caught up"),
            (900, 4000, 1, Some(50.0), "Keeping up"),
            (900, 4000, 0, None, "No members"),
            (900, 9000, 0, Some(-10.0), "No members"),
            (900, 9000, 1, None, "Measuring"),
            (900, 9000, 1, Some(2.0), "Falling behind"),
            (900, 9000, 1, Some(0.0), "Not draining"),
            (900, 9000, 1, Some(-10.0), "Drains in 1 min 30 s"),
        ] {
            assert_eq!(outlook(&group(records, age_ms, members), slope).text, expected);
        }
    }

    #[test]
    fn one_partition_in_trouble_keeps_the_outlook_from_being_good() {
        let with = |change: fn(&mut PartitionLag)| {
            let mut group = group(0, 0, 1);
            group.partitions.push(PartitionLag::default());
            change(&mut group.partitions[1]);
            outlook(&group, Some(0.0)).text
        };
        assert_eq!(with(|lag| lag.stuck = true), "Stuck");
        assert_eq!(with(|lag| lag.lag_records = Some(4976)), "Not draining");
        let hang_at_the_start = |lag: &mut PartitionLag| {
            lag.member_id = "m".into();
            lag.log_start_offset = Some(0);
            lag.log_end_offset = Some(9);
        };
        assert_eq!(with(hang_at_the_start), "Partly uncommitted");
        let lose_all = |lag: &mut PartitionLag| {
            lag.committed_offset = Some(3);
            lag.log_start_offset = Some(9);
            lag.log_end_offset = Some(9);
        };
        assert_eq!(with(lose_all), "Missed records");
    }
}
