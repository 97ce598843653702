//! Making sure that this broker's metadata is up to date.

use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::LatestVersionRequest;
use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until, timeout};

use super::Gateway;

const TIMEOUT: Duration = Duration::from_secs(2);
/// Clients set off the checks, and each one costs the metadata service a round with its quorum.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// When the last check began, and how it came out. The lock is held during a check.
#[derive(Debug, Default)]
pub(super) struct LastCheck(Mutex<Option<(Instant, bool)>>);

impl Gateway {
    /// Waits until this broker has acted on all the metadata committed so far, and says whether it got there.
    /// Callers share the next check to begin. It is a task, so that one who stops polling holds up no other.
    pub(crate) fn catch_up(self: Arc<Self>) -> JoinHandle<bool> {
        let asked = Instant::now();
        tokio::spawn(async move {
            let mut last = self.last_check.0.lock().await;
            match *last {
                Some((began, caught_up)) if began > asked => return caught_up,
                Some((began, _)) => sleep_until(began + CHECK_INTERVAL).await,
                None => {}
            }
            last.insert((Instant::now(), self.reaches_latest_version().await)).1
        })
    }

    async fn reaches_latest_version(&self) -> bool {
        let request = LatestVersionRequest {};
        let latest =
            self.metadata.call_once(TIMEOUT, |mut stub| async move { stub.latest_version(request).await });
        let Ok(latest) = latest.await else { return false };
        timeout(TIMEOUT, self.broker.image_at(latest.image_version)).await.is_ok_and(|image| image.is_ok())
    }
}
