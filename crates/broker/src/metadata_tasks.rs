//! A broker's dealings with the metadata service: acting on its images, and bringing it the partitions' proposals.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::Result;
use anabranch_api::internal::ProposeRequest;
use anabranch_cluster::Image;
use anabranch_server::{Membership, MetadataClient, StoredVersion};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::Replicas;
use crate::errors::blocking;
use crate::replication::ticks;

const DELETE_RETRY_PAUSE: Duration = Duration::from_secs(5);
const PROPOSE_TIMEOUT: Duration = Duration::from_secs(3);
/// Further proposals are left for a later tick.
const MAX_PROPOSE_CALLS: usize = 4;

pub(crate) struct Roles {
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) membership: Membership,
    /// The last image that was applied. The gateway reads it from here, so it never shows a client a role that
    /// the broker has yet to take.
    pub(crate) applied: watch::Sender<Arc<Image>>,
}

impl Roles {
    pub(crate) async fn follow(self: Arc<Self>) -> Result<()> {
        let mut images = self.membership.images();
        let mut sessions = self.membership.sessions();
        loop {
            let image = images.borrow_and_update().clone();
            let all_done = self.clone().catch_up(image).await?;
            tokio::select! {
                changed = images.changed() => if changed.is_err() {
                    return Ok(());
                },
                // The image that shows a session may come before the answer that grants it.
                Ok(()) = sessions.changed() => {}
                () = tokio::time::sleep(DELETE_RETRY_PAUSE), if !all_done => {}
            }
        }
    }

    /// Acts on an image, and says whether all of it was done.
    pub(crate) async fn catch_up(self: Arc<Self>, image: Arc<Image>) -> Result<bool> {
        blocking(move || {
            self.replicas.apply(image.clone());
            self.applied.send_replace(image.clone());
            // A deletion stays in the metadata until we report its version, so a failed one holds the report back.
            let deleted = self.replicas.delete_data();
            self.membership.report_applied(deleted.err().unwrap_or(image.version));
            deleted.is_ok()
        })
        .await
    }
}

/// Ticks the partitions, and sends their proposals. One that is lost is made again at the next tick.
pub(crate) async fn propose(replicas: Arc<Replicas>, metadata: MetadataClient) -> Result<()> {
    let mut ticks = ticks();
    let mut calls = JoinSet::new();
    loop {
        let reviewed = replicas.clone();
        let request = tokio::select! {
            _ = ticks.tick() => blocking(move || reviewed.tick()).await?,
            partitions = poll_fn(|cx| replicas.poll_reviews(cx)), if calls.is_empty() => {
                blocking(move || reviewed.review(&partitions)).await?
            }
            Some(_) = calls.join_next() => None,
        };
        if let Some(request) = request.filter(|_| calls.len() < MAX_PROPOSE_CALLS) {
            calls.spawn(send(metadata.clone(), request));
        }
    }
}

/// Records in the data directory each version of the metadata that has been applied, or the latest of several.
pub(crate) async fn store_versions(
    replicas: Arc<Replicas>,
    metadata: MetadataClient,
    mut images: watch::Receiver<Arc<Image>>,
    mut file: StoredVersion,
) -> Result<()> {
    let mut calls = JoinSet::new();
    loop {
        // During a restore the broker may have to register again, and must still show how old its directory is.
        let Ok(version) = images.wait_for(|image| !image.is_restoring()).await.map(|image| image.version)
        else {
            return Ok(());
        };
        let storing = replicas.clone();
        let store = move || {
            let written = file.write(version).or_else(|_| {
                storing.make_room();
                file.write(version)
            });
            if let Err(error) = &written {
                tracing::warn!("{error}");
            }
            let request = storing.note_stored_version(version, written.is_ok());
            (file, request)
        };
        let request;
        (file, request) = blocking(store).await?;
        while calls.try_join_next().is_some() {}
        if let Some(request) = request.filter(|_| calls.is_empty()) {
            calls.spawn(send(metadata.clone(), request));
        }
        if images.changed().await.is_err() {
            return Ok(());
        }
    }
}

async fn send(metadata: MetadataClient, request: ProposeRequest) {
    let request = &request;
    let sent = metadata.call_once(PROPOSE_TIMEOUT, async |mut stub| stub.propose(request.clone()).await);
    if let Err(error) = sent.await {
        tracing::debug!("a proposal failed: {error}");
    }
}
