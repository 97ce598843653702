//! Each broker reports on the mirrored partitions that it leads, and the supervisor on the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;

use anabranch_api::v1::MirrorState;
use anabranch_cluster::PartitionId;
use anabranch_server::metrics::{Collecting, Collector, Labels, Scrape};

use crate::Mirrors;
use crate::status::{lag_records, losses, state_of};

impl Collector for Mirrors {
    fn collect<'a>(&'a self, scrape: &'a Scrape) -> Collecting<'a> {
        Box::pin(async move { self.survey(scrape) })
    }
}

impl Mirrors {
    fn survey(&self, scrape: &Scrape) {
        let records = scrape
            .gauge("mirror_lag_records", "Offsets that the source has, and that are not committed here");
        let seconds =
            scrape.gauge("mirror_lag_seconds", "How long ago the copy last had all that the source had");
        let copied = scrape.counter("mirror_copied_bytes", "What has been fetched from the source");
        let problems =
            scrape.gauge("mirror_problems", "How many things this broker finds wrong with a mirror");
        let paused = scrape.gauge("mirror_paused", "1 while a mirror is paused");
        let late = scrape
            .gauge("mirror_late_records", "Offsets that a promoted topic has at the source and not here");

        let image = self.cluster.image();
        let broker = self.cluster.broker.id();
        for (name, mirror) in &image.mirrors {
            let link = self.link_of(mirror);
            let mut lags = BTreeMap::<_, (i64, i64)>::new();
            let mut wrong = BTreeSet::new();
            for progress in link.local_progress(&image, false) {
                let Ok(id) = PartitionId::try_from(progress.partition.clone()) else { continue };
                let (records, ms) = lags.entry(&image.topics[&id.topic].name).or_default();
                *records += lag_records(&progress).unwrap_or(0);
                *ms = progress.lag_ms.max(*ms);
                wrong.extend(Some(progress.problem).filter(|problem| !problem.is_empty()));
            }
            for (topic, (lag_records, lag_ms)) in lags {
                let labels: Labels<'_> = &[("broker", &broker), ("mirror", name), ("topic", topic)];
                records.set(labels, lag_records as f64);
                seconds.set(labels, lag_ms as f64 / 1000.0);
            }
            if image.supervisor() == Some(broker) {
                let report = link.findings.lock().report();
                let [recent_losses, _] = losses(&image, name, self.cluster.broker.now_ms());
                wrong.extend(report.problems.into_iter().chain(recent_losses));
                let stopped = image
                    .topics_of_mirror(name)
                    .filter(|topic| state_of(mirror, topic) == MirrorState::Stopped);
                wrong.extend(stopped.filter_map(|topic| Some(topic.mirrored()?.stopped.clone())));
                paused.set(&[("mirror", name)], f64::from(u8::from(mirror.info.paused)));
                for (topic, count) in &report.late_records {
                    late.set(&[("mirror", name), ("topic", topic)], *count as f64);
                }
            }
            let labels: Labels<'_> = &[("broker", &broker), ("mirror", name)];
            problems.set(labels, wrong.len() as f64);
            copied.set(labels, link.copied_bytes.load(Ordering::Relaxed) as f64);
        }
    }
}
