//! A coordinator has no `--auth` of its own, so the cluster says whether its scrapers must log in.

use std::sync::Arc;

use anabranch_api::internal::Authentication;
use anabranch_cluster::Image;
use anabranch_cluster::security::ADMIN;
use anabranch_server::audit::AuditTrail;
use anabranch_server::authentication::Authenticator;
use anabranch_server::metrics::{self, Collecting, Collector, Guard, Scrape};
use anabranch_server::{Membership, Running};
use tokio::sync::watch;

struct MetricsGuard {
    images: watch::Receiver<Arc<Image>>,
    authenticator: Arc<Authenticator>,
}

pub(crate) fn guard_metrics(membership: &Membership, running: &mut Running) {
    let images = membership.images();
    let audit_trail = Arc::<AuditTrail>::default();
    running.spawn_until_shutdown(audit_trail.clone().keep_summarizing());
    let authenticator = Arc::new(Authenticator::new(move || images.borrow().clone(), audit_trail));
    running.spawn_until_shutdown(authenticator.clone().keep_keys_fresh());
    metrics::include_while(MetricsGuard { images: membership.images(), authenticator }, running);
}

impl Collector for MetricsGuard {
    fn collect<'a>(&'a self, _: &'a Scrape) -> Collecting<'a> {
        Box::pin(std::future::ready(()))
    }

    fn guard(&self) -> Option<Guard> {
        authenticates(&self.images.borrow()).then(|| Guard::With(self.authenticator.clone()))
    }
}

/// Version 1 does not store that. There the sign is the administrator, whom the first broker with `--auth` creates.
fn authenticates(image: &Image) -> bool {
    match &image.cluster {
        Some(cluster) if cluster.cluster_version >= 2 => cluster.authentication() == Authentication::Required,
        _ => image.security.users.contains_key(ADMIN),
    }
}
