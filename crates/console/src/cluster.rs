//! The cluster's services and health, and the partitions that lack replicas.

use std::sync::Arc;

use anabranch_client::{
    AilingPartition, AutomaticMoves, BrokerStatus, ClusterStatus, MetadataNodeState, MetadataNodeStatus,
    MoveReason,
};
use askama::Template;
use axum::Extension;
use axum::extract::State;

use crate::lists::Pager;
use crate::page::{Answer, Badge, Page, Section, Tone};
use crate::params::{Link, Params};
use crate::sessions::Visitor;
use crate::{Console, format};

/// As many as the cluster lists at a time.
const PAGE: (&str, usize) = ("partitions", 100);

#[derive(Template)]
#[template(path = "cluster.html")]
struct Cluster<'a> {
    status: &'a ClusterStatus,
    console: &'a Console,
    /// Those of the users' topics first, and of those the worst.
    ailing: Vec<(Badge, &'a AilingPartition)>,
    /// How many are offline, below their minimum and under-replicated.
    counts: [i32; 3],
    pager: Pager,
}

pub(crate) async fn show(
    State(console): State<Arc<Console>>,
    Extension(visitor): Extension<Visitor>,
    params: Params,
) -> Answer {
    let pager_for = |total| Pager::new(total, PAGE, (&params, "page"), &Link::to("/cluster"));
    let skipped = pager_for(i32::MAX as usize)?.places.start;
    let mut status = visitor.client.cluster_status_from(skipped as u32).await?;
    let mut pager = pager_for(counts(&status).iter().sum::<i32>() as usize)?;
    // The page that was asked for is gone once enough partitions have recovered.
    if pager.places.start != skipped {
        status = visitor.client.cluster_status_from(pager.places.start as u32).await?;
        pager = pager_for(counts(&status).iter().sum::<i32>() as usize)?;
    }
    let kinds = [
        (&status.offline, Tone::Bad, "Offline"),
        (&status.below_minimum, Tone::Bad, "Below minimum"),
        (&status.under_replicated, Tone::Warn, "Under-replicated"),
    ];
    let mut ailing = Vec::from_iter(kinds.into_iter().flat_map(|(kind, tone, text)| {
        kind.iter().flat_map(|kind| &kind.first).map(move |partition| (Badge::new(tone, text), partition))
    }));
    ailing.sort_by_key(|(_, partition)| partition.internal);
    let body = Cluster { status: &status, console: &console, ailing, counts: counts(&status), pager };
    Page::new("Cluster", Section::Cluster, &body).live().answer()
}

fn counts(status: &ClusterStatus) -> [i32; 3] {
    [&status.offline, &status.below_minimum, &status.under_replicated]
        .map(|kind| kind.as_ref().map_or(0, |kind| kind.count))
}

impl Cluster<'_> {
    fn live_brokers(&self) -> usize {
        self.status.brokers.iter().filter(|broker| broker.live).count()
    }

    fn backup_age(&self) -> String {
        format::known(self.status.bucket.as_ref().and_then(|bucket| bucket.backup_age_ms), format::duration)
    }

    fn address(&self, broker: &BrokerStatus) -> String {
        self.console.public_addresses.get(&broker.address).unwrap_or(&broker.address).clone()
    }

    fn broker_state(&self, broker: &BrokerStatus) -> Badge {
        match (broker.live, broker.draining) {
            (false, true) if broker.replicas == 0 => Badge::new(Tone::Plain, "Down, drained"),
            (false, _) => Badge::new(Tone::Bad, "Down"),
            (true, true) => Badge::new(Tone::Warn, "Draining"),
            (true, false) => Badge::new(Tone::Good, "Live"),
        }
    }

    fn purpose(&self, moves: &AutomaticMoves) -> &'static str {
        match moves.reason() {
            MoveReason::Balance => "A share for new brokers",
            MoveReason::Rebuild => "Rebuilding a broker that is down",
            _ => format::UNKNOWN,
        }
    }

    fn progress(&self, moves: &AutomaticMoves) -> String {
        match moves.starts_in_ms {
            _ if !moves.waits_for.is_empty() => format!("Waits for {}", moves.waits_for),
            Some(ms) => format!("Starts in {}", format::duration(ms)),
            None => "Under way".to_owned(),
        }
    }

    fn node_state(&self, node: &MetadataNodeStatus) -> Badge {
        match node.state() {
            MetadataNodeState::Leader => Badge::new(Tone::Good, "Leader"),
            MetadataNodeState::Follower => Badge::new(Tone::Good, "Follower"),
            MetadataNodeState::CatchingUp => Badge::new(Tone::Warn, "Catching up"),
            MetadataNodeState::Empty => Badge::new(Tone::Warn, "Empty"),
            MetadataNodeState::NonMember => Badge::new(Tone::Warn, "Not a member"),
            MetadataNodeState::Unreachable => Badge::new(Tone::Bad, "Unreachable"),
            _ => Badge::new(Tone::Plain, "Unknown"),
        }
    }
}
