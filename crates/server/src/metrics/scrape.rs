//! What one scrape has gathered. Several services of one process may report the same metric, which is written once.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use prometheus_client::encoding::{EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use super::Latency;

pub type Labels<'a> = &'a [(&'static str, &'a (dyn fmt::Display + Sync))];

/// Names are given without `anabranch_`, and a counter's without `_total`.
#[derive(Debug, Default)]
pub struct Scrape(Mutex<BTreeMap<&'static str, (&'static str, Series)>>);

/// One metric's values, by their labels.
#[derive(Clone, Debug)]
pub struct Series {
    kind: MetricType,
    rows: Arc<Mutex<BTreeMap<OwnedLabels, Value>>>,
}

type OwnedLabels = Vec<(&'static str, String)>;

#[derive(Debug)]
struct Value {
    /// A histogram's is its sum.
    number: f64,
    buckets: Vec<(f64, u64)>,
}

impl Scrape {
    pub fn gauge(&self, name: &'static str, help: &'static str) -> Series {
        self.series(name, help, MetricType::Gauge)
    }

    pub fn counter(&self, name: &'static str, help: &'static str) -> Series {
        self.series(name, help, MetricType::Counter)
    }

    pub fn histogram(&self, name: &'static str, help: &'static str) -> Series {
        self.series(name, help, MetricType::Histogram)
    }

    fn series(&self, name: &'static str, help: &'static str, kind: MetricType) -> Series {
        self.0.lock().entry(name).or_insert_with(|| (help, Series { kind, rows: Arc::default() })).1.clone()
    }

    pub(super) fn drop_rows_with(&self, labels: &[&str]) {
        for (_, series) in self.0.lock().values() {
            series.rows.lock().retain(|own, _| !own.iter().any(|(name, _)| labels.contains(name)));
        }
    }

    pub(super) fn encode(self) -> String {
        let mut registry = Registry::with_prefix("anabranch");
        for (name, (help, series)) in self.0.into_inner() {
            registry.register(name, help, series);
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry)
            .expect("writing to a String cannot fail");
        text
    }
}

impl Series {
    pub fn set(&self, labels: Labels<'_>, number: f64) {
        self.put(labels, Value { number, buckets: Vec::new() });
    }

    pub fn set_latency(&self, labels: Labels<'_>, latency: &Latency) {
        let (number, buckets) = latency.read();
        self.put(labels, Value { number, buckets });
    }

    fn put(&self, labels: Labels<'_>, value: Value) {
        self.rows.lock().insert(labels.iter().map(|(name, text)| (*name, text.to_string())).collect(), value);
    }

    fn encode_one(&self, Value { number, buckets }: &Value, encoder: &mut MetricEncoder<'_>) -> fmt::Result {
        match self.kind {
            MetricType::Counter => encoder.encode_counter::<NoLabelSet, _, u64>(&(*number as u64), None),
            MetricType::Histogram => {
                let count = buckets.iter().map(|(_, count)| count).sum();
                encoder.encode_histogram::<NoLabelSet>(*number, count, buckets, None)
            }
            _ => encoder.encode_gauge(number),
        }
    }
}

impl EncodeMetric for Series {
    fn encode(&self, mut encoder: MetricEncoder<'_>) -> fmt::Result {
        self.rows.lock().iter().try_for_each(|(labels, value)| {
            if labels.is_empty() {
                self.encode_one(value, &mut encoder)
            } else {
                self.encode_one(value, &mut encoder.encode_family(labels)?)
            }
        })
    }

    fn metric_type(&self) -> MetricType {
        self.kind
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_metric_that_two_services_report_is_written_once_and_its_labels_stay_text() {
        let scrape = Scrape::default();
        scrape.gauge("lag", "Help").set(&[("group", &r#"a"} 1\"#)], 1.0);
        scrape.gauge("lag", "Help").set(&[("group", &"b")], 2.0);
        let text = scrape.encode();
        assert_eq!(text.matches("# TYPE anabranch_lag gauge").count(), 1, "{text}");
        assert!(text.contains(r#"anabranch_lag{group="a\"} 1\\"} 1.0"#), "{text}");
        assert!(text.contains(r#"anabranch_lag{group="b"} 2.0"#), "{text}");
    }

    #[test]
    fn a_bucket_holds_its_own_bound_and_all_below() {
        let scrape = Scrape::default();
        let latency = Latency::new();
        [1, 2, 60_000].into_iter().for_each(|ms| latency.observe(Duration::from_millis(ms)));
        scrape.histogram("wait_seconds", "Help").set_latency(&[], &latency);
        let text = scrape.encode();
        for line in [r#"{le="0.001"} 1"#, r#"{le="15.0"} 2"#, r#"{le="+Inf"} 3"#, "_sum 60.003", "_count 3"] {
            assert!(text.contains(line), "{text}");
        }
    }
}
