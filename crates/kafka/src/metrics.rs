//! How long Kafka's requests take.

use std::sync::{Arc, LazyLock};
use std::time::Instant;

use anabranch_server::metrics::{self, Collecting, Collector, Latency, Scrape};
use kafka_protocol::messages::ApiKey;

use crate::apis;

/// By API key.
struct Requests(Vec<Latency>);

static REQUESTS: LazyLock<Arc<Requests>> = LazyLock::new(|| {
    let highest = apis::all().map(|api| api.key as usize).max().unwrap_or(0);
    let requests = Arc::new(Requests((0..=highest).map(|_| Latency::new()).collect()));
    metrics::include(&requests);
    requests
});

/// Counts its request when it is dropped.
pub(crate) struct Timer(ApiKey, Instant);

/// Writes overlap, and the broker times them for both protocols.
pub(crate) fn time(key: ApiKey) -> Option<Timer> {
    (key != ApiKey::Produce).then(|| Timer(key, Instant::now()))
}

impl Drop for Timer {
    fn drop(&mut self) {
        REQUESTS.0[self.0 as usize].observe(self.1.elapsed());
    }
}

impl Collector for Requests {
    fn collect<'a>(&'a self, scrape: &'a Scrape) -> Collecting<'a> {
        let requests = scrape.histogram("kafka_request_seconds", "Time until a Kafka request is answered");
        for api in apis::all().filter(|api| !self.0[api.key as usize].is_empty()) {
            requests.set_latency(&[("api", &format!("{:?}", api.key))], &self.0[api.key as usize]);
        }
        Box::pin(std::future::ready(()))
    }
}
