//! The watch stream: an image in parts, then every delta after it.

use std::sync::Arc;

use anabranch_api::internal::watch_response::Update;
use anabranch_api::internal::{Delta, SnapshotPart};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::Image;
use prost::Message;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{broadcast, mpsc};

const PART_BYTES: usize = 256 << 10;

/// The image, cut into messages of about [`PART_BYTES`].
pub(crate) fn snapshot_parts(image: &Image) -> impl Iterator<Item = SnapshotPart> {
    let mut remaining = image.snapshot().peekable();
    let mut last = false;
    std::iter::from_fn(move || {
        if last {
            return None;
        }
        let mut changes = Vec::new();
        let mut bytes = 0;
        while let Some(change) = remaining.next_if(|_| bytes < PART_BYTES) {
            bytes += change.encoded_len();
            changes.push(change);
        }
        last = remaining.peek().is_none();
        Some(SnapshotPart { version: image.version, changes, last })
    })
}

/// Feeds one watcher until it leaves, or fails because it has fallen too far behind.
pub(crate) async fn feed(
    image: Arc<Image>,
    mut deltas: broadcast::Receiver<Arc<Delta>>,
    watcher: &mpsc::Sender<Result<Update>>,
) -> Result<()> {
    for part in snapshot_parts(&image) {
        if watcher.send(Ok(Update::Snapshot(part))).await.is_err() {
            return Ok(());
        }
    }
    let version = image.version;
    drop(image);
    loop {
        let delta = tokio::select! {
            delta = deltas.recv() => delta,
            () = watcher.closed() => return Ok(()),
        };
        match delta {
            Ok(delta) if delta.version <= version => {}
            Ok(delta) => drop(watcher.send(Ok(Update::Delta(Arc::unwrap_or_clone(delta)))).await),
            Err(RecvError::Closed) => return Ok(()),
            Err(RecvError::Lagged(_)) => {
                return Err(Error::new(
                    ErrorCode::Unavailable,
                    "this watch fell too far behind; watch again",
                ));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::raft::Applied;

    #[tokio::test]
    async fn a_watcher_that_falls_behind_is_dropped_and_never_sees_a_gap() {
        let applied = Applied::new(Image::default());
        let (image, deltas) = applied.subscribe();
        for version in 1..=1000 {
            assert!(applied.apply(Delta { version, changes: vec![] }).unwrap());
        }
        let (watcher, mut updates) = mpsc::channel(8);
        let error = feed(image, deltas, &watcher).await.unwrap_err();
        assert!(error.is_retriable() && error.message().contains("behind"));
        assert!(matches!(updates.try_recv(), Ok(Ok(Update::Snapshot(_)))));
        assert!(updates.is_empty());
    }
}
