//! A topic's partitions, with their leaders and in-sync sets.

use std::sync::Arc;

use anabranch_client::{Partition, Topic};
use askama::Template;
use axum::extract::State;

use super::{LogRange, Subject, Totals, ranges};
use crate::page::{Answer, Badge, Pager, Tone};
use crate::params::{Link, Params};
use crate::{Console, format};

#[derive(Template)]
#[template(path = "topic/partitions.html")]
struct Partitions<'a> {
    topic: &'a Topic,
    /// Absent for a lane topic, which stores nothing.
    totals: Option<[String; 3]>,
    rows: Vec<(&'a Partition, Option<LogRange>)>,
    pager: Pager,
}

pub(crate) async fn show(State(console): State<Arc<Console>>, subject: Subject, params: Params) -> Answer {
    let topic = &subject.topic;
    let ranges = ranges(&subject.client, &topic.name).await?;
    let totals = topic.lanes.is_none().then(|| Totals::observe(&console.trends, &topic.id, &ranges).shown());
    let mut rows = Vec::from_iter(topic.partitions.iter().zip(ranges));
    let pager = Pager::cut(&mut rows, ("partitions", 50), (&params, "page"), &subject.link())?;
    subject.page("Partitions", &Partitions { topic, totals, rows, pager }).live().after(&params).answer()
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
