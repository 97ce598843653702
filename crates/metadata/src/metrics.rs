//! Whether a metadata node is ready, and the cluster as its leader sees it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anabranch_api::v1::{AutomaticMoves, MoveReason};
use anabranch_cluster::Image;
use anabranch_server::Running;
use anabranch_server::metrics::{self, Collecting, Collector, Scrape};
use tokio::sync::watch;

use crate::Config;
use crate::leader::Leadership;
use crate::raft::Node;

type Current = watch::Receiver<Option<Arc<Leadership>>>;

pub(crate) fn include(node: Node, current: Current, config: &Config, running: &mut Running) {
    let config = config.clone();
    metrics::include_while(Watched { node, current, config, caught_up: AtomicBool::new(false) }, running);
}

struct Watched {
    node: Node,
    current: Current,
    config: Config,
    /// From then on it stays ready: during an election every node would otherwise be unready at once.
    caught_up: AtomicBool,
}

impl Collector for Watched {
    fn collect<'a>(&'a self, scrape: &'a Scrape) -> Collecting<'a> {
        Box::pin(async move {
            let leads = self.current.borrow().is_some();
            let image = self.node.applied().image();
            scrape.gauge("metadata_leader", "1 on the node that leads").set(&[], f64::from(u8::from(leads)));
            scrape
                .gauge("metadata_version", "The last change that it applied")
                .set(&[], image.version as f64);
            if !self.node.is_non_member() {
                let nodes = self.node.expected_nodes().count();
                scrape.gauge("metadata_nodes", "How many the quorum has").set(&[], nodes as f64);
            }
            if leads {
                collect_cluster(scrape, &image);
            }
            if let Some(leadership) = self.current.borrow().as_ref() {
                collect_automatic_moves(scrape, &leadership.automatic_moves());
            }
            metrics::collect_disk(
                scrape,
                &[("node", &format!("metadata-{}", self.config.id))],
                &self.config.data_dir,
            )
            .await;
        })
    }

    fn not_ready_reason(&self) -> Option<String> {
        // No quorum misses it, so it must not hold up the restarts that come before it is added.
        if self.node.is_non_member() {
            return None;
        }
        let shortfall = if self.caught_up.load(Relaxed) { None } else { self.node.shortfall() };
        self.caught_up.fetch_or(shortfall.is_none(), Relaxed);
        shortfall.map(str::to_owned)
    }
}

fn collect_automatic_moves(scrape: &Scrape, all: &[AutomaticMoves]) {
    let gauge = |name, help, measure: fn(&AutomaticMoves) -> i64| {
        let series = scrape.gauge(name, help);
        for (label, reason) in [("balance", MoveReason::Balance), ("rebuild", MoveReason::Rebuild)] {
            let total: i64 = all.iter().filter(|moves| moves.reason() == reason).map(measure).sum();
            series.set(&[("reason", &label)], total as f64);
        }
    };
    gauge("automatic_moves", "Partitions that the cluster is moving by itself", |moves| {
        moves.moving_count.into()
    });
    gauge("automatic_moves_planned", "Those that have yet to start", |moves| moves.planned_count.into());
    gauge("automatic_moves_planned_bytes", "What those will copy", |moves| moves.planned_bytes);
    gauge("automatic_moves_waiting_brokers", "Brokers whose moves wait for more than the delay", |moves| {
        if moves.waits_for.is_empty() { 0 } else { moves.brokers.len() as i64 }
    });
}

fn collect_cluster(scrape: &Scrape, image: &Image) {
    let partitions = || image.topics.values().flat_map(|topic| topic.partitions.iter());
    let brokers = || image.brokers.values();
    for (name, help, count) in [
        ("partitions", "Partitions in the cluster, without lanes", partitions().count()),
        (
            "offline_partitions",
            "Those with no leader",
            partitions().filter(|one| one.leader.is_none()).count(),
        ),
        ("live_brokers", "Brokers with a session", brokers().filter(|one| one.live).count()),
        (
            "down_brokers",
            "Those without, unless drained",
            brokers().filter(|one| !one.live && !one.draining).count(),
        ),
        (
            "live_coordinators",
            "Coordinators with a session",
            image.coordinators.values().filter(|one| one.live).count(),
        ),
    ] {
        scrape.gauge(name, help).set(&[], count as f64);
    }
}
