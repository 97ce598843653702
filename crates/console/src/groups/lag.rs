//! How far behind a group is, and which way it is going.

use std::time::Instant;

use anabranch_client::{GroupDescription, PartitionLag};

use crate::format;
use crate::page::{Badge, Tone};
use crate::sessions::Visitor;
use crate::trends::{Figure, Plot, Trends};

/// Kafka's consumers commit every 5 seconds, so records this young may well have been handled.
pub(super) const FRESH_MS: i64 = 6000;
/// Records a second.
const LEAST_SLOPE: f64 = 0.05;

/// The lag of some partitions together.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Lag {
    /// Absent if it is known for none of them.
    pub(super) records: Option<i64>,
    pub(super) age_ms: Option<i64>,
    is_estimate: bool,
}

impl Lag {
    pub(super) fn of<'a>(partitions: impl IntoIterator<Item = &'a PartitionLag>) -> Self {
        partitions.into_iter().fold(Self::default(), |sum, lag| Self {
            records: sum.records.into_iter().chain(lag.lag_records).reduce(i64::saturating_add),
            age_ms: sum.age_ms.max(lag.lag_ms),
            is_estimate: sum.is_estimate || lag.lag_records_estimated,
        })
    }

    pub(super) fn shown_records(&self) -> String {
        let about = if self.is_estimate { "~" } else { "" };
        format::known(self.records, |records| format!("{about}{}", format::count(records)))
    }

    pub(super) fn shown_age(&self) -> String {
        format::known(self.age_ms, format::duration)
    }

    pub(super) fn is_behind(&self) -> bool {
        self.records > Some(0) && self.age_ms.is_none_or(|age| age >= FRESH_MS)
    }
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
        let trend = lag.records.map(|records| trends.observe(figure, records, Instant::now()));
        let (slope, plot) = trend.map_or((None, None), |trend| (trend.slope(), trend.plot()));
        Self { lag, outlook: outlook(lag, !group.members.is_empty(), slope), slope, plot }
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

fn outlook(lag: Lag, has_members: bool, slope: Option<f64>) -> Badge {
    match (lag.records, slope) {
        (None, _) => Badge::new(Tone::Plain, "No commits yet"),
        (Some(..=0), _) => Badge::new(Tone::Good, "Caught up"),
        _ if has_members && !lag.is_behind() => Badge::new(Tone::Good, "Keeping up"),
        (_, Some(LEAST_SLOPE..)) => Badge::new(Tone::Bad, "Falling behind"),
        // A consumer that assigns itself partitions is no member, and drains all the same.
        (Some(records), Some(slope)) if slope <= -LEAST_SLOPE => {
            let ms = 1000.0 * records as f64 / -slope;
            Badge::new(Tone::Good, format!("Drains in {}", format::duration(ms as i64)))
        }
        _ if !has_members => Badge::new(Tone::Warn, "Stopped"),
        (_, Some(_)) => Badge::new(Tone::Warn, "Not draining"),
        (_, None) => Badge::new(Tone::Plain, "Measuring"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_outlook_follows_the_lag_its_age_and_its_slope() {
        for (records, age_ms, has_members, slope, expected) in [
            (0, 0, false, None, "Caught up"),
            (900, 4000, true, Some(50.0), "Keeping up"),
            (900, 4000, false, None, "Stopped"),
            (900, 9000, true, None, "Measuring"),
            (900, 9000, true, Some(2.0), "Falling behind"),
            (900, 9000, true, Some(0.0), "Not draining"),
            (900, 9000, true, Some(-10.0), "Drains in 1 min 30 s"),
        ] {
            let lag = Lag { records: Some(records), age_ms: Some(age_ms), is_estimate: false };
            assert_eq!(outlook(lag, has_members, slope).text, expected);
        }
    }
}
