//! Finding out that a silent broker has been fenced. A frozen or cut-off broker closes no connection, and pings take
//! far longer to fail than the cluster takes to replace it, so another broker is asked.

use std::time::Duration;

use anabranch_api::v1::DescribeClusterRequest;
use anabranch_api::v1::admin_service_client::AdminServiceClient;
use anabranch_api::{Error, ErrorCode, message};
use tokio::time::{Instant, sleep, timeout};

use crate::Client;

/// How long a broker may be silent before another is asked about it, and how long that one gets to answer.
const SILENCE: Duration = Duration::from_secs(1);
const MAX_WITNESSES: usize = 3;

impl Client {
    /// Resolves, with an error worth a retry, once the broker at `address` is fenced. Wait for it beside an answer.
    #[doc(hidden)]
    pub async fn until_fenced(&self, address: &str) -> Error {
        loop {
            sleep(SILENCE).await;
            if self.leave_if_fenced(address).await {
                return Error::new(
                    ErrorCode::Unavailable,
                    "it is silent, and no longer among the live brokers",
                );
            }
        }
    }

    /// Call it when the current broker's word has led nowhere. One that is cut off from its cluster goes on naming
    /// the leaders that it knew, so another is asked about it, in the background and at most once a second.
    #[doc(hidden)]
    pub fn doubt_current(&self) {
        let addresses = &mut *self.shared.addresses.lock();
        if addresses.advertised.len() < 2 || addresses.doubted_at.is_some_and(|at| at.elapsed() < SILENCE) {
            return;
        }
        addresses.doubted_at = Some(Instant::now());
        let client = self.clone();
        let address = addresses.current.clone();
        tokio::spawn(async move { client.leave_if_fenced(&address).await });
    }

    /// Whether another broker says that this one is fenced. If so, calls that went to it go to that other one.
    async fn leave_if_fenced(&self, address: &str) -> bool {
        for witness in self.witnesses(address) {
            let Ok(channel) = self.channel(&witness, false) else { continue };
            let request = self.request(message!(DescribeClusterRequest {}));
            let mut stub = AdminServiceClient::new(channel);
            let Ok(Ok(answer)) = timeout(SILENCE, stub.describe_cluster(request)).await else { continue };
            let is_fenced = answer.get_ref().brokers.iter().all(|broker| broker.address != address);
            let current = &mut self.shared.addresses.lock().current;
            if is_fenced && current == address {
                *current = witness;
            }
            return is_fenced;
        }
        false
    }

    /// Whom to ask. Nobody knows a bootstrap server that is only an alias or a load balancer.
    fn witnesses(&self, suspect: &str) -> Vec<String> {
        let addresses = self.shared.addresses.lock();
        let is_seed = self.shared.settings.seeds.iter().any(|seed| seed == suspect);
        if is_seed && !addresses.advertised_seeds.contains(suspect) {
            return Vec::new();
        }
        let others = addresses.advertised.iter().filter(|address| **address != addresses.current);
        let reachable = others.filter(|address| !addresses.relayed.contains(*address));
        let all = std::iter::once(&addresses.current).chain(reachable);
        all.filter(|address| *address != suspect).take(MAX_WITNESSES).cloned().collect()
    }
}
