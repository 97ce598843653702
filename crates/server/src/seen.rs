//! The latest metadata that a node has seen. It shows when the metadata service has gone back, and it is what a
//! restore goes by. A broker keeps it on disk.

use std::path::PathBuf;
use std::sync::Arc;

use anabranch_api::internal::{Backup, Delta, ImagePosition};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::Image;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use crate::image_copy::CopyFile;
use crate::{Running, now_ms};

/// With more than this waiting for the disk, the whole image is written instead.
const MAX_UNSTORED_DELTAS: usize = 256;

#[derive(Debug)]
pub(crate) struct Seen {
    state: Mutex<State>,
    has_disk: bool,
    changed: Notify,
    /// The last version that was stored, or that failed to be.
    stored: watch::Sender<u64>,
}

#[derive(Debug)]
struct State {
    position: ImagePosition,
    /// The last image that was not being restored. A restored one has a high version, and may have old contents.
    copy: Arc<Image>,
    /// The deltas that led to `copy`, since it was last stored or arrived whole.
    unstored: Vec<Delta>,
}

impl Seen {
    /// Reads the copy in `data_dir`, if the node has one, and keeps it up to date until shutdown.
    pub(crate) async fn start(data_dir: Option<PathBuf>, running: &mut Running) -> Result<Arc<Self>> {
        let Some(file) = data_dir.map(CopyFile::new) else {
            return Ok(Self::new(Image::default(), false));
        };
        let (copy, file) = spawn_blocking(move || (file.read(), file)).await.map_err(stopped)?;
        let seen = Self::new(copy?, true);
        running.spawn(seen.clone().keep_storing(file, running.shutdown().clone()));
        Ok(seen)
    }

    fn new(copy: Image, has_disk: bool) -> Arc<Self> {
        let state = State { position: copy.position(), copy: Arc::new(copy), unstored: Vec::new() };
        Arc::new(Self {
            state: Mutex::new(state),
            has_disk,
            changed: Notify::new(),
            stored: watch::Sender::new(0),
        })
    }

    pub(crate) fn position(&self) -> ImagePosition {
        self.state.lock().position.clone()
    }

    /// The version of the copy that this node can offer to a restore, or 0.
    pub(crate) fn copy_version(&self) -> u64 {
        if self.has_disk { self.state.lock().copy.version } else { 0 }
    }

    pub(crate) async fn copy(&self) -> Result<Backup> {
        let copy = self.state.lock().copy.clone();
        let encode =
            move || Backup { taken_ms: now_ms(), version: copy.version, changes: copy.snapshot().collect() };
        spawn_blocking(encode).await.map_err(stopped)
    }

    /// Whether `image` is of a restore that has yet to take this node's copy, and so would bring back what is undone.
    pub(crate) fn is_newer_than_restore(&self, image: &Image) -> bool {
        let state = self.state.lock();
        self.has_disk && image.is_restoring_older_than(state.copy.cluster_id(), state.copy.version)
    }

    /// Takes the next image, with the delta that led to it unless it arrived whole.
    pub(crate) fn advance(&self, image: &Arc<Image>, delta: Option<Delta>) {
        let mut state = self.state.lock();
        assert!(!image.has_forgotten(&state.position), "a node's image never goes back");
        state.position = image.position();
        if !self.has_disk {
            self.stored.send_replace(image.version);
            return;
        }
        if !image.is_restoring() {
            match delta.filter(|_| state.unstored.len() < MAX_UNSTORED_DELTAS) {
                Some(delta) => state.unstored.push(delta),
                None => state.unstored.clear(),
            }
            state.copy = image.clone();
        }
        self.changed.notify_one();
    }

    /// Waits until a restart would not forget `version`. A disk that fails holds nothing up, or no topic could be
    /// deleted from a full one.
    pub(crate) async fn stored(&self, version: u64) {
        let _ = self.stored.subscribe().wait_for(|stored| *stored >= version).await;
    }

    /// Passes on each version that the node has applied, once it is stored too.
    pub(crate) async fn relay_reports(
        self: Arc<Self>,
        mut applied: watch::Receiver<u64>,
        reports: watch::Sender<u64>,
    ) -> Result<()> {
        while applied.changed().await.is_ok() {
            let version = *applied.borrow_and_update();
            self.stored(version).await;
            reports.send_replace(version);
        }
        Ok(())
    }

    async fn keep_storing(self: Arc<Self>, mut file: CopyFile, shutdown: CancellationToken) -> Result<()> {
        let mut is_failing = false;
        loop {
            tokio::select! {
                biased;
                () = self.changed.notified() => {}
                () = shutdown.cancelled() => return Ok(()),
            }
            let seen = self.clone();
            let outcome;
            (outcome, file) = spawn_blocking(move || (seen.store(&mut file), file)).await.map_err(stopped)?;
            if let Err(error) = &outcome
                && !is_failing
            {
                tracing::warn!("cannot keep {} up to date: {error}", file.path().display());
            }
            is_failing = outcome.is_err();
        }
    }

    fn store(&self, file: &mut CopyFile) -> std::io::Result<()> {
        let mut state = self.state.lock();
        let version = state.position.version;
        let copy = state.copy.clone();
        let deltas = std::mem::take(&mut state.unstored);
        drop(state);
        let outcome = if copy.version > 0 { file.store(&copy, deltas) } else { Ok(()) };
        self.stored.send_replace(version);
        outcome
    }
}

fn stopped(_: tokio::task::JoinError) -> Error {
    Error::new(ErrorCode::Unavailable, "stopped while handling the copy of the metadata")
}
