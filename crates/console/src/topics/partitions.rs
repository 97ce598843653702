//! A topic's partitions, with their leaders and in-sync sets.

use std::sync::Arc;

use anabranch_client::{Partition, Topic};
use askama::Template;
use axum::extract::State;

use super::{LogRange, Subject, Totals, ranges, rates};
use crate::lists::{Column, Key, Pager, Sorting};
use crate::page::{Answer, Badge, Tone};
use crate::params::{Link, Params};
use crate::trends::Plot;
use crate::{Console, format};

type Row<'a> = (&'a Partition, Option<LogRange>);

#[derive(Template)]
#[template(path = "topic/partitions.html")]
struct Partitions<'a> {
    topic: &'a Topic,
    /// Absent for a lane topic, which stores nothing.
    totals: Option<[String; 3]>,
    /// Absent unless the cluster has a bucket.
    remote_bytes: Option<String>,
    plot: Option<Plot>,
    rows: Vec<Row<'a>>,
    sorting: Sorting,
    pager: Pager,
}

pub(crate) async fn show(State(console): State<Arc<Console>>, subject: Subject, params: Params) -> Answer {
    let topic = &subject.topic;
    let ranges = ranges(&subject.client, &topic.name).await?;
    let totals = topic.lanes.is_none().then(|| Totals::observe(&console.trends, &topic.id, &ranges));
    let plot = match totals.as_ref().and_then(|totals| totals.written.as_ref()) {
        Some(written) => rates::plot(&console.trends, &subject, &ranges, written).await,
        None => None,
    };
    let remote_bytes =
        ranges.iter().map(|range| range.as_ref()?.remote_bytes).sum::<Option<i64>>().map(format::bytes);
    let mut rows = Vec::from_iter(topic.partitions.iter().zip(ranges));
    let columns: [Column<Row<'_>>; 4] = [
        ("partition", |(partition, _)| Key::Name(String::new(), partition.index)),
        ("leader", |(partition, _)| Key::Name(String::new(), partition.leader.unwrap_or(-1))),
        ("end", |(_, range)| Key::figure(range.map(|range| range.end))),
        ("size", |(_, range)| Key::figure(range.map(|range| range.bytes))),
    ];
    let sorting = Sorting::apply(&mut rows, &columns, &params, &subject.link())?;
    let pager = Pager::cut(&mut rows, ("partitions", 50), (&params, "page"), &sorting.link())?;
    let body = Partitions {
        topic,
        totals: totals.as_ref().map(Totals::shown),
        remote_bytes,
        plot,
        rows,
        sorting,
        pager,
    };
    subject.page("Partitions", &body).live().after(&params).answer()
}

impl Partitions<'_> {
    fn health(&self, partition: &Partition) -> Badge {
        let is_in_order =
            |id| partition.in_sync_replicas.contains(id) || partition.adding_replicas.contains(id);
        if partition.leader.is_none() {
            Badge::new(Tone::Bad, "Offline")
        } else if !partition.replicas.iter().all(is_in_order) {
            Badge::new(Tone::Warn, "Under-replicated")
        } else if !partition.adding_replicas.is_empty() || !partition.removing_replicas.is_empty() {
            Badge::new(Tone::Plain, "Moving")
        } else {
            Badge::new(Tone::Good, "In sync")
        }
    }
}
