//! The cluster's services and health, and the partitions that lack replicas.

use std::sync::Arc;

use anabranch_client::{AilingPartition, BrokerStatus, ClusterStatus, MetadataNodeState, MetadataNodeStatus};
use askama::Template;
use axum::Extension;
use axum::extract::State;

use crate::page::{Answer, Badge, Page, Section, Tone};
use crate::params::Link;
use crate::sessions::Visitor;
use crate::{Console, format};

#[derive(Template)]
#[template(path = "cluster.html")]
struct Cluster<'a> {
    status: &'a ClusterStatus,
    console: &'a Console,
    /// The first of each kind, worst first.
    ailing: Vec<(Badge, &'a AilingPartition)>,
    /// How many are offline, below their minimum and under-replicated.
    counts: [i32; 3],
}

pub(crate) async fn show(
    State(console): State<Arc<Console>>,
    Extension(visitor): Extension<Visitor>,
) -> Answer {
    let status = &visitor.client.cluster_status().await?;
    let kinds = [
        (&status.offline, Tone::Bad, "Offline"),
        (&status.below_minimum, Tone::Bad, "Below minimum"),
        (&status.under_replicated, Tone::Warn, "Under-replicated"),
    ];
    let ailing = kinds.into_iter().flat_map(|(kind, tone, text)| {
        kind.iter().flat_map(|kind| &kind.first).map(move |partition| (Badge::new(tone, text), partition))
    });
    let counts = kinds.map(|(kind, ..)| kind.as_ref().map_or(0, |kind| kind.count));
    Page::new(
        "Cluster",
        Section::Cluster,
        &Cluster { status, console: &console, ailing: ailing.collect(), counts },
    )
    .live()
    .answer()
}

impl Cluster<'_> {
    fn live_brokers(&self) -> usize {
        self.status.brokers.iter().filter(|broker| broker.live).count()
    }

    fn address(&self, broker: &BrokerStatus) -> String {
        self.console.public_addresses.get(&broker.address).unwrap_or(&broker.address).clone()
    }

    fn unlisted(&self) -> usize {
        (self.counts.iter().sum::<i32>() as usize).saturating_sub(self.ailing.len())
    }

    fn broker_state(&self, broker: &BrokerStatus) -> Badge {
        match (broker.live, broker.draining) {
            (false, _) => Badge::new(Tone::Bad, "Down"),
            (true, true) => Badge::new(Tone::Warn, "Draining"),
            (true, false) => Badge::new(Tone::Good, "Live"),
        }
    }

    fn node_state(&self, node: &MetadataNodeStatus) -> Badge {
        match node.state() {
            MetadataNodeState::Leader => Badge::new(Tone::Good, "Leader"),
            MetadataNodeState::Follower => Badge::new(Tone::Good, "Follower"),
            MetadataNodeState::CatchingUp => Badge::new(Tone::Warn, "Catching up"),
            MetadataNodeState::Empty => Badge::new(Tone::Warn, "Empty"),
            MetadataNodeState::Unreachable => Badge::new(Tone::Bad, "Unreachable"),
            _ => Badge::new(Tone::Plain, "Unknown"),
        }
    }
}
