//! Follows the metadata service's watch stream, and publishes each new image.

use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::WatchRequest;
use anabranch_api::internal::watch_response::Update;
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::Image;
use anabranch_transport::Backoff;
use tokio::sync::watch;

use crate::MetadataClient;
use crate::seen::Seen;

const OPEN_TIMEOUT: Duration = Duration::from_secs(2);

/// Runs for good. While the metadata service is away, the last image stands.
pub(crate) async fn follow(
    metadata: MetadataClient,
    cluster_id: String,
    request: WatchRequest,
    seen: Arc<Seen>,
    images: watch::Sender<Arc<Image>>,
) -> Result<()> {
    let mut backoff = Backoff::default();
    loop {
        let request = WatchRequest { seen: Some(seen.position()), ..request.clone() };
        match watch_once(&metadata, &cluster_id, &request, &seen, &images, &mut backoff).await {
            Err(error) if !error.is_retriable() => return Err(error),
            Err(error) => tracing::debug!("the metadata watch broke: {error}"),
            Ok(()) => {}
        }
        backoff.wait().await;
    }
}

async fn watch_once(
    metadata: &MetadataClient,
    cluster_id: &str,
    request: &WatchRequest,
    seen: &Seen,
    images: &watch::Sender<Arc<Image>>,
    backoff: &mut Backoff,
) -> Result<()> {
    let mut updates =
        metadata.call_once(OPEN_TIMEOUT, async |mut stub| stub.watch(request.clone()).await).await?;
    let mut image = Image::default();
    // A leader that is frozen or cut off cannot end its watches, but the heartbeats find its successor.
    let mut replaced = std::pin::pin!(metadata.leader_changed());
    loop {
        let response = tokio::select! {
            response = updates.message() => response?,
            () = &mut replaced => None,
        };
        let Some(response) = response else { return Ok(()) };
        let delta = match response.update {
            Some(Update::Snapshot(part)) => {
                image.load(part.version, &part.changes)?;
                if !part.last {
                    continue;
                }
                check_cluster(&image, cluster_id)?;
                None
            }
            Some(Update::Delta(delta)) => {
                image.apply(&delta)?;
                Some(delta)
            }
            None => continue,
        };
        check_history(&image, seen)?;
        backoff.reset();
        if !seen.is_newer_than_restore(&image) {
            let image = Arc::new(image.clone());
            seen.advance(&image, delta);
            images.send_replace(image);
        }
    }
}

/// A metadata node of the first release does not check this for itself.
fn check_history(image: &Image, seen: &Seen) -> Result<()> {
    let position = seen.position();
    if image.has_forgotten(&position) {
        let message = format!(
            "the metadata service has gone back, and lacks version {}; see `anabranch cluster restore`",
            position.version
        );
        tracing::error!("{message}");
        return Err(Error::new(ErrorCode::Unavailable, message));
    }
    Ok(())
}

fn check_cluster(image: &Image, own: &str) -> Result<()> {
    match &image.cluster {
        Some(cluster) if cluster.cluster_id == own => Ok(()),
        Some(cluster) => {
            let message =
                format!("the metadata service now serves cluster {}, not {own}", cluster.cluster_id);
            Err(Error::new(ErrorCode::NodeRefused, message))
        }
        None => Err(Error::new(ErrorCode::Unavailable, "the metadata service has no cluster yet")),
    }
}
