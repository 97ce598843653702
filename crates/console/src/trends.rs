//! How figures have moved. A figure is sampled whenever a page shows it, and a chart adds what the cluster knows of its past.

use std::collections::{HashMap, VecDeque};
use std::fmt::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub(crate) const KEPT: Duration = Duration::from_secs(600);
const MIN_INTERVAL: Duration = Duration::from_secs(1);
/// A hidden tab asks about once a minute. After longer than this, nobody was looking.
const MAX_GAP: Duration = Duration::from_secs(90);
/// Several times the 5 seconds between the commits of Kafka's consumers, which make lag a sawtooth.
const SLOPE_WINDOW: Duration = Duration::from_secs(30);
const LONG_SLOPE_WINDOW: Duration = Duration::from_secs(300);
const MIN_SLOPE_WINDOW: Duration = Duration::from_millis(1500);
const MAX_SERIES: usize = 2048;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Figure {
    /// Users may see different parts of a group. `shape` changes with the partitions that the lag is the sum of.
    Lag { user: Option<Arc<str>>, group: String, shape: usize },
    /// The sum of a topic's end offsets, by its id.
    Written(Vec<u8>),
    /// The same before the samples began, going by the records' timestamps.
    Stamped(Vec<u8>),
}

#[derive(Debug, Default)]
pub(crate) struct Trends(Mutex<HashMap<Figure, Trend>>);

impl Trends {
    /// Adds a sample, and returns the trend up to it.
    pub(crate) fn observe(&self, figure: Figure, value: i64, now: Instant) -> Trend {
        let mut trends = self.0.lock();
        make_room_for(&figure, &mut trends);
        let Trend(samples) = trends.entry(figure).or_default();
        match samples.back().map(|(at, _)| now - *at) {
            Some(gap) if gap < MIN_INTERVAL => {
                return Trend(samples.iter().copied().chain([(now, value)]).collect());
            }
            Some(gap) if gap > MAX_GAP => samples.clear(),
            _ => samples.retain(|(at, _)| now - *at <= KEPT),
        }
        samples.push_back((now, value));
        Trend(samples.clone())
    }

    pub(crate) fn get(&self, figure: &Figure) -> Option<Trend> {
        self.0.lock().get(figure).cloned()
    }

    pub(crate) fn put(&self, figure: Figure, trend: Trend) {
        let mut trends = self.0.lock();
        make_room_for(&figure, &mut trends);
        trends.insert(figure, trend);
    }

    /// A jump that no consumer made would pass for a trend.
    pub(crate) fn forget_group(&self, name: &str) {
        self.0.lock().retain(|figure, _| !matches!(figure, Figure::Lag { group, .. } if group == name));
    }
}

fn make_room_for(figure: &Figure, trends: &mut HashMap<Figure, Trend>) {
    if trends.len() >= MAX_SERIES && !trends.contains_key(figure) {
        let oldest = trends.iter().min_by_key(|(_, trend)| trend.end()).map(|(figure, _)| figure.clone());
        trends.retain(|figure, _| Some(figure) != oldest.as_ref());
    }
}

/// Samples, oldest first.
#[derive(Clone, Debug, Default)]
pub(crate) struct Trend(VecDeque<(Instant, i64)>);

/// A line through recent samples, by least squares.
struct Fit {
    slope: f64,
    seconds: f64,
    /// From the sample that is furthest below the line to the one that is furthest above.
    swing: f64,
    has_risen: bool,
}

/// A trend in a box 100 wide and 100 high, with 0 at the bottom.
#[derive(Debug)]
pub(crate) struct Plot {
    pub(crate) points: String,
    pub(crate) highest: i64,
    pub(crate) span_ms: i64,
}

impl Trend {
    /// From values with their ages, oldest first.
    pub(crate) fn from_ages(samples: impl IntoIterator<Item = (Duration, i64)>, now: Instant) -> Self {
        Self(samples.into_iter().filter_map(|(age, value)| Some((now.checked_sub(age)?, value))).collect())
    }

    pub(crate) fn start(&self) -> Option<Instant> {
        self.0.front().map(|(at, _)| *at)
    }

    pub(crate) fn end(&self) -> Option<Instant> {
        self.0.back().map(|(at, _)| *at)
    }

    /// These samples, and before them the earlier ones of `past` that are not too old.
    pub(crate) fn after(&self, past: &Self) -> Self {
        let Some((start, end)) = self.start().zip(self.end()) else { return Self::default() };
        let earlier = past.0.iter().filter(|(at, _)| *at < start && end - *at <= KEPT);
        Self(earlier.chain(&self.0).copied().collect())
    }

    /// Of a figure that counts up: its rise in a minute, over steps of at least `step` back from the newest sample.
    pub(crate) fn per_minute(&self, step: Duration) -> Self {
        let mut rates = VecDeque::new();
        let mut samples = self.0.iter().rev();
        let mut later = samples.next();
        while let Some(&(end, high)) = later {
            later = samples.find(|(at, _)| end - *at >= step);
            if let Some(&(start, low)) = later {
                let rate = 60.0 * high.saturating_sub(low).max(0) as f64 / (end - start).as_secs_f64();
                rates.push_front((end, rate.round() as i64));
                rates.push_front((start, rate.round() as i64));
            }
        }
        Self(rates)
    }

    pub(crate) fn span(&self) -> Duration {
        self.0.front().zip(self.0.back()).map_or(Duration::ZERO, |(first, last)| last.0 - first.0)
    }

    /// The recent change in a second. `None` until there are samples enough.
    pub(crate) fn slope(&self) -> Option<f64> {
        self.fit(SLOPE_WINDOW).map(|fit| fit.slope)
    }

    /// As [`slope`](Self::slope), for a figure that rises steadily and drops at each commit. One drop looks like a
    /// fall, so a fall counts only if it is larger than such a swing can make it.
    pub(crate) fn slope_of_sawtooth(&self) -> Option<f64> {
        let recent = self.fit(SLOPE_WINDOW)?;
        if recent.slope >= 0.0 {
            return Some(recent.slope);
        }
        let is_clear =
            |fit: &Fit| fit.slope < 0.0 && (!fit.has_risen || -fit.slope * fit.seconds > 2.0 * fit.swing);
        Some(
            [recent]
                .into_iter()
                .chain(self.fit(LONG_SLOPE_WINDOW))
                .find(is_clear)
                .map_or(0.0, |fit| fit.slope),
        )
    }

    fn fit(&self, window: Duration) -> Option<Fit> {
        let &(now, last) = self.0.back()?;
        let recent = self.0.iter().filter(|(at, _)| now - *at <= window).count().max(2);
        let recent = self.0.iter().rev().take(recent);
        let points = Vec::from_iter(
            recent.map(|(at, value)| (-(now - *at).as_secs_f64(), value.saturating_sub(last) as f64)),
        );
        let seconds = -points.last()?.0;
        if seconds < MIN_SLOPE_WINDOW.as_secs_f64() {
            return None;
        }
        let middle = points.iter().map(|(time, _)| time).sum::<f64>() / points.len() as f64;
        let spread: f64 = points.iter().map(|(time, _)| (time - middle).powi(2)).sum();
        let slope = points.iter().map(|(time, value)| (time - middle) * value).sum::<f64>() / spread;
        let residuals = || points.iter().map(|(time, value)| value - slope * time);
        let swing = residuals().reduce(f64::max)? - residuals().reduce(f64::min)?;
        let has_risen = points.windows(2).any(|newest_first| newest_first[0].1 > newest_first[1].1);
        Some(Fit { slope, seconds, swing, has_risen })
    }

    pub(crate) fn plot(&self) -> Option<Plot> {
        let start = self.0.front()?.0;
        let end = self.0.back()?.0;
        let span = Some(end - start).filter(|span| *span >= MIN_INTERVAL)?;
        let highest = self.0.iter().map(|(_, value)| *value).max()?;
        let mut points = String::new();
        for (at, value) in &self.0 {
            let x = (*at - start).div_duration_f64(span);
            let y = *value as f64 / highest.max(1) as f64;
            let _ = write!(points, "{:.2},{:.1} ", 100.0 * x, 100.0 - 100.0 * y);
        }
        Some(Plot { points, highest, span_ms: span.as_millis() as i64 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn observed(samples: impl IntoIterator<Item = (u64, i64)>) -> Trend {
        let trends = Trends::default();
        let start = Instant::now();
        let observe = |(second, value)| {
            trends.observe(Figure::Written(Vec::new()), value, start + Duration::from_secs(second))
        };
        samples.into_iter().map(observe).fold(Trend::default(), |_, trend| trend)
    }

    #[test]
    fn the_slope_is_of_recent_samples_alone() {
        let rise_then_fall = (0..100).map(|second| (second, 500 - 10 * (second as i64 - 50).abs()));
        assert_eq!(observed(rise_then_fall).slope().map(f64::round), Some(-10.0));
        assert_eq!(observed([(0, 0), (60, 120)]).slope(), Some(2.0));
    }

    #[test]
    fn a_sawtooth_falls_only_if_more_is_committed_than_is_written() {
        let slopes = |period: u64, read_per_second: u64, seconds: std::ops::Range<u64>| {
            let lag = move |second: u64| {
                9000 + 20 * second as i64 - (second / period * period * read_per_second) as i64
            };
            let slope_at = move |end| {
                observed((0..end).step_by(2).map(|second| (second, lag(second)))).slope_of_sawtooth()
            };
            seconds.map(move |end| slope_at(end).unwrap())
        };
        for period in [5, 13, 30, 60] {
            assert!(slopes(period, 19, 16..200).all(|slope| slope >= 0.0), "{period}");
        }
        assert!(slopes(5, 40, 30..200).all(|slope| slope < -15.0));
    }

    #[test]
    fn there_is_no_slope_from_one_moment_or_across_a_time_when_nobody_looked() {
        assert_eq!(observed([(0, 0), (0, 50)]).slope(), None);
        assert_eq!(observed([(0, 0), (5, 50), (500, 60)]).slope(), None);
    }

    #[test]
    fn a_chart_has_the_past_only_up_to_the_first_sample_and_rates_in_steps() {
        let now = Instant::now() + KEPT * 2;
        let aged = |samples: &[(u64, i64)]| {
            Trend::from_ages(
                samples.iter().map(|&(seconds, value)| (Duration::from_secs(seconds), value)),
                now,
            )
        };
        let whole = aged(&[(30, 60), (10, 70), (0, 90)]).after(&aged(&[(900, 0), (60, 0), (20, 5)]));
        assert_eq!(whole.0, aged(&[(60, 0), (30, 60), (10, 70), (0, 90)]).0);
        assert_eq!(
            whole.per_minute(Duration::from_secs(30)).0,
            aged(&[(60, 120), (30, 120), (30, 60), (0, 60)]).0
        );
    }

    #[test]
    fn history_is_bounded() {
        assert_eq!(observed((0..2000).map(|second| (second, 1))).0.len(), 601);
        let trends = Trends::default();
        for id in 0..MAX_SERIES + 5 {
            trends.observe(Figure::Written(id.to_be_bytes().into()), 0, Instant::now());
        }
        assert_eq!(trends.0.lock().len(), MAX_SERIES);
    }
}
