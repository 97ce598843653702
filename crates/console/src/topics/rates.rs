//! The chart of a topic's write rate. For the time before the console's samples, it goes by the records' timestamps.

use std::time::{Duration, Instant};

use anabranch_client::OffsetSpec;
use futures_util::{StreamExt, stream};

use super::{LogRange, Subject, TIMEOUT};
use crate::trends::{Figure, KEPT, Plot, Trend, Trends};

const STEP: Duration = Duration::from_secs(30);
/// Each step searches every partition's index, so a topic with more has only the samples.
const MAX_PARTITIONS: usize = 1000;
const CALLS_AT_ONCE: usize = 4;
/// A timestamp that is further ahead than this does not say when its record was written.
const MAX_CLOCK_SKEW_MS: i64 = 5_000;

/// In offsets a minute. `written` is the trend of the sum of the end offsets in `ranges`.
pub(super) async fn plot(
    trends: &Trends,
    subject: &Subject,
    ranges: &[Option<LogRange>],
    written: &Trend,
) -> Option<Plot> {
    let figure = Figure::Stamped(subject.topic.id.to_vec());
    // The past is looked up once, and again only after a gap in the samples.
    let is_needed = written.span() + STEP < KEPT;
    let past = match trends.get(&figure).filter(|past| past.end() >= written.start()) {
        None if is_needed => {
            let past = look_back(subject, ranges, written.end()?).await;
            trends.put(figure, past.clone());
            past
        }
        known => known.unwrap_or_default(),
    };
    written.after(&past).per_minute(STEP).plot()
}

/// Where the partitions ended at each step up to `now`. It has only the present if the timestamps cannot tell.
async fn look_back(subject: &Subject, ranges: &[Option<LogRange>], now: Instant) -> Trend {
    let now_ms = jiff::Timestamp::now().as_millisecond() - now.elapsed().as_millis() as i64;
    let ends = Vec::from_iter(ranges.iter().flatten().map(|range| range.end));
    let present = (Duration::ZERO, ends.iter().sum());
    let mut samples = Vec::new();
    if ends.len() <= MAX_PARTITIONS
        && written_by(subject, &ends, now_ms + MAX_CLOCK_SKEW_MS).await == Some(present.1)
    {
        let ends = &ends;
        let sample = |steps: u32| async move {
            let age = STEP * steps;
            Some((age, written_by(subject, ends, now_ms - age.as_millis() as i64).await?))
        };
        let steps = (1..KEPT.div_duration_f64(STEP) as u32).rev();
        let found: Vec<_> = stream::iter(steps).map(sample).buffered(CALLS_AT_ONCE).collect().await;
        samples = Option::from_iter(found).unwrap_or_default();
    }
    Trend::from_ages(samples.into_iter().chain([present]), now)
}

/// The sum of the partitions' first offsets from this time on, or `None` if a leader does not answer.
async fn written_by(subject: &Subject, ends: &[i64], time_ms: i64) -> Option<i64> {
    let spec = OffsetSpec::Timestamp(time_ms);
    let found = subject.client.list_offsets_once(&subject.topic.name, &[], spec, TIMEOUT).await.ok()?;
    found.into_iter().zip(ends).map(|(found, &end)| Some(found.ok()?.offset.unwrap_or(end).min(end))).sum()
}
