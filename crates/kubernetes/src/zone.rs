//! The zone of a Kubernetes node, which a pod can learn only from the API.

use std::time::Duration;

use anabranch_api::Result;
use anabranch_transport::Backoff;
use tokio::time::Instant;

use crate::api::Api;

const LABEL: &str = "topology.kubernetes.io/zone";
/// How long an API that does not answer is tried.
const RETRY_TIMEOUT: Duration = Duration::from_secs(30);

/// The node's `topology.kubernetes.io/zone` label, if it has one.
pub async fn zone_of(node: &str) -> Result<Option<String>> {
    let api = Api::in_pod().await?;
    let deadline = Instant::now() + RETRY_TIMEOUT;
    let mut backoff = Backoff::default();
    loop {
        match api.get(&format!("/api/v1/nodes/{node}")).await {
            Err(error) if error.is_retriable() && Instant::now() < deadline => backoff.wait().await,
            answer => return Ok(answer?["metadata"]["labels"][LABEL].as_str().map(str::to_owned)),
        }
    }
}
