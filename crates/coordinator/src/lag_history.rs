//! The recent lag of each group, for charts. It is in memory only, so a group that changes coordinator starts afresh.

use std::collections::{BTreeMap, HashMap, VecDeque};

use anabranch_api::v1::{DescribeGroupResponse, LagHistory, LagSample};

const KEPT_MS: i64 = 600_000;
/// Each takes about 1 KiB. Past this, further groups and topics have no history.
const MAX_SERIES: usize = 10_000;

/// When each sample was taken, and the lag then. Oldest first.
type Series = VecDeque<(i64, i64)>;

/// By group and topic. Times are those of any one clock that never goes back.
#[derive(Debug, Default)]
pub(crate) struct LagHistories {
    groups: HashMap<String, BTreeMap<String, Series>>,
    series: usize,
}

impl LagHistories {
    pub(crate) fn record(&mut self, group: &DescribeGroupResponse, now_ms: i64) {
        // A partition whose leader is down would look as if it had drained.
        if group.partitions.iter().any(|lag| lag.error.is_some()) {
            return;
        }
        let sums = Vec::from_iter(group.partitions.chunk_by(|a, b| a.topic == b.topic).filter_map(|rows| {
            let sum = rows.iter().filter_map(|lag| lag.lag_records).reduce(i64::saturating_add)?;
            Some((&rows[0].topic, sum))
        }));
        let known = self.groups.get(&group.group);
        let new =
            sums.iter().filter(|(topic, _)| known.is_none_or(|known| !known.contains_key(*topic))).count();
        if sums.is_empty() || self.series + new > MAX_SERIES {
            return;
        }
        self.series += new;
        let topics = self.groups.entry(group.group.clone()).or_default();
        for (topic, sum) in sums {
            topics.entry(topic.clone()).or_default().push_back((now_ms, sum));
        }
    }

    pub(crate) fn expire(&mut self, now_ms: i64) {
        self.groups.retain(|_, topics| {
            topics.retain(|_, samples| {
                samples.retain(|(at_ms, _)| now_ms - at_ms <= KEPT_MS);
                !samples.is_empty()
            });
            !topics.is_empty()
        });
        self.series = self.groups.values().map(BTreeMap::len).sum();
    }

    pub(crate) fn forget(&mut self, group: &str) {
        self.series -= self.groups.remove(group).map_or(0, |topics| topics.len());
    }

    /// For how long every sample of the topic has had lag.
    pub(crate) fn lagging_for_ms(&self, group: &str, topic: &str, now_ms: i64) -> Option<i64> {
        let samples = self.groups.get(group)?.get(topic)?;
        let (since_ms, _) = samples.iter().rev().take_while(|(_, lag)| *lag > 0).last()?;
        Some(now_ms - since_ms)
    }

    pub(crate) fn of(&self, group: &str, now_ms: i64) -> Vec<LagHistory> {
        let sample = |&(at_ms, lag_records): &(i64, i64)| LagSample { age_ms: now_ms - at_ms, lag_records };
        let history = |(topic, samples): (&String, &Series)| LagHistory {
            topic: topic.clone(),
            samples: samples.iter().map(sample).collect(),
        };
        self.groups.get(group).into_iter().flatten().map(history).collect()
    }
}

#[cfg(test)]
mod tests {
    use anabranch_api::v1::PartitionLag;

    use super::*;

    fn group(name: &str, lags: &[(&str, Option<i64>)]) -> DescribeGroupResponse {
        let row = |&(topic, lag_records): &(&str, _)| PartitionLag {
            topic: topic.into(),
            lag_records,
            ..PartitionLag::default()
        };
        DescribeGroupResponse {
            group: name.into(),
            partitions: lags.iter().map(row).collect(),
            ..Default::default()
        }
    }

    fn samples(histories: &LagHistories, name: &str, now_ms: i64) -> Vec<(i64, i64)> {
        let all = histories.of(name, now_ms).into_iter().flat_map(|topic| topic.samples);
        all.map(|sample| (sample.age_ms, sample.lag_records)).collect()
    }

    #[test]
    fn a_sample_is_the_sum_of_a_topic_and_is_left_out_while_a_leader_is_down() {
        let mut histories = LagHistories::default();
        let mut described = group("g", &[("a", Some(3)), ("a", Some(4)), ("b", None), ("c", Some(0))]);
        histories.record(&described, 0);
        described.partitions[0].error = Some(Default::default());
        histories.record(&described, 10);
        assert_eq!(samples(&histories, "g", 25), [(25, 7), (25, 0)]);
    }

    #[test]
    fn a_topic_has_lagged_since_the_first_sample_after_it_last_caught_up() {
        let mut histories = LagHistories::default();
        for (at_ms, lag, expected) in [(0, 5, Some(0)), (10, 0, None), (20, 1, Some(0)), (30, 9, Some(10))] {
            histories.record(&group("g", &[("a", Some(lag))]), at_ms);
            assert_eq!(histories.lagging_for_ms("g", "a", at_ms), expected);
        }
    }

    #[test]
    fn history_is_bounded_in_time_and_in_series() {
        let mut histories = LagHistories::default();
        for number in 0..=MAX_SERIES {
            histories.record(&group(&number.to_string(), &[("a", Some(1))]), 0);
        }
        histories.record(&group("0", &[("a", Some(2))]), KEPT_MS);
        assert_eq!(samples(&histories, &MAX_SERIES.to_string(), 0), []);
        histories.expire(KEPT_MS + 1);
        assert_eq!(samples(&histories, "0", KEPT_MS + 1), [(1, 2)]);
        assert_eq!(histories.series, 1);
    }
}
