//! Admission's metrics.

use std::sync::Arc;

use anabranch_api::NodeId;
use anabranch_server::metrics::{Collecting, Collector, Guard, Scrape};

use super::Admission;

/// A broker's admission, for `/metrics`.
#[derive(Debug)]
pub struct AdmissionCollector(pub NodeId, pub Arc<Admission>);

impl Collector for AdmissionCollector {
    fn collect<'a>(&'a self, scrape: &'a Scrape) -> Collecting<'a> {
        let Self(broker, admission) = self;
        let (open, refused, evicted) = {
            let connections = admission.connections.lock();
            (connections.open.len(), connections.refused, connections.evicted)
        };
        scrape.gauge("client_connections", "Those that are open").set(&[("broker", broker)], open as f64);
        for (cause, count) in [("limit", refused), ("stalled", evicted)] {
            let series =
                scrape.counter("client_connections_dropped", "Those that the broker closed at a limit");
            series.set(&[("broker", broker), ("cause", &cause)], count as f64);
        }
        for (kind, pool) in [("requests", &admission.requests), ("responses", &admission.responses)] {
            let series = scrape.gauge("in_flight_bytes", "What counts against --max-in-flight-bytes");
            series.set(&[("broker", broker), ("kind", &kind)], pool.used() as f64);
        }
        let failures = admission.authenticator.as_ref().map_or(0, |authenticator| authenticator.failures());
        let series = scrape.counter("authentication_failures", "Logins that were refused");
        series.set(&[("broker", broker)], failures as f64);
        Box::pin(std::future::ready(()))
    }

    fn guard(&self) -> Option<Guard> {
        self.1.authenticator.clone().map(Guard::With)
    }
}
