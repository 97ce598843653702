//! openraft's state machine: the image in memory, and its snapshot on disk.

use std::io;
use std::path::Path;
use std::sync::Arc;

use anabranch_api::internal::{Delta, SnapshotPart};
use anabranch_cluster::Image;
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftLogStorage, RaftStateMachine};
use openraft::{EntryPayload, RaftSnapshotBuilder};
use prost::Message;
use tokio::sync::{broadcast, watch};

use super::frame::{Unreadable, damaged};
use super::log_store::LogStore;
use super::snapshot::{self, SnapshotFile};
use super::types::{LogId, Snapshot, SnapshotMeta, StoredMembership, Types};
use super::{Space, blocking};
use crate::watch::snapshot_parts;

/// How many deltas a watcher may fall behind.
const BACKLOG_DELTAS: usize = 256;

/// What the state machine publishes.
#[derive(Clone)]
pub(crate) struct Applied {
    image: watch::Sender<Arc<Image>>,
    deltas: broadcast::Sender<Arc<Delta>>,
}

impl Applied {
    pub(crate) fn new(image: Image) -> Self {
        Self { image: watch::Sender::new(Arc::new(image)), deltas: broadcast::Sender::new(BACKLOG_DELTAS) }
    }

    pub(crate) fn image(&self) -> Arc<Image> {
        self.image.borrow().clone()
    }

    pub(crate) fn images(&self) -> watch::Receiver<Arc<Image>> {
        self.image.subscribe()
    }

    /// The image, and every delta after it. The first deltas may be in the image already.
    pub(crate) fn subscribe(&self) -> (Arc<Image>, broadcast::Receiver<Arc<Delta>>) {
        let deltas = self.deltas.subscribe();
        (self.image(), deltas)
    }

    /// Applies and publishes `delta`, unless it was computed from an image that is no longer the latest.
    pub(crate) fn apply(&self, delta: Delta) -> io::Result<bool> {
        let mut image = Image::clone(&self.image());
        // A cluster that is restored from a backup begins at a later version than 1.
        if delta.version != image.version + 1 && (image.version > 0 || delta.version == 0) {
            return Ok(false);
        }
        image.apply(&delta).map_err(io::Error::other)?;
        self.image.send_replace(Arc::new(image));
        let _ = self.deltas.send(Arc::new(delta));
        Ok(true)
    }
}

pub(super) struct Machine {
    meta: SnapshotMeta,
    applied: Applied,
    file: SnapshotFile,
    space: Space,
}

impl Machine {
    /// Starts from the snapshot in `data_dir`, if there is one.
    pub(super) async fn open(data_dir: &Path, space: Space) -> io::Result<Self> {
        let file = SnapshotFile::new(data_dir);
        blocking(move || {
            let (meta, image) = match file.read()? {
                Some(content) => {
                    file.sync()?;
                    load(&file, &content)?
                }
                None => Default::default(),
            };
            Ok(Self { meta, applied: Applied::new(image), file, space })
        })
        .await
    }

    pub(super) fn applied(&self) -> Applied {
        self.applied.clone()
    }

    /// Checks that the snapshot holds all that the log has dropped.
    pub(super) async fn check_covers(&self, log: &mut LogStore) -> io::Result<()> {
        if self.meta.last_log_id < log.get_log_state().await?.last_purged_log_id {
            return Err(damaged(&self.file.path(), "it is missing, or older than the start of the log"));
        }
        Ok(())
    }

    async fn write_snapshot(&self) -> io::Result<Snapshot> {
        let meta = self.meta.clone();
        let image = self.applied.image();
        let snapshot = blocking(move || {
            let parts = snapshot_parts(&image).map(|part| part.encode_to_vec().into()).collect();
            Ok(Snapshot { snapshot: snapshot::encode(&meta, parts), meta })
        })
        .await?;
        self.space.require(snapshot.snapshot.len()).await.map_err(io::Error::other)?;
        let file = self.file.clone();
        blocking(move || file.replace(&snapshot.snapshot).map(|()| snapshot)).await
    }
}

fn load(file: &SnapshotFile, content: &[u8]) -> io::Result<(SnapshotMeta, Image)> {
    let unreadable = |error: Unreadable| error.at(&file.path(), "the snapshot");
    let (meta, parts) = snapshot::decode(content).map_err(unreadable)?;
    let mut image = Image::default();
    for part in parts {
        let part = SnapshotPart::decode(part).map_err(|_| unreadable(Unreadable::Encoding))?;
        let loaded = image.load(part.version, &part.changes);
        loaded.map_err(|error| io::Error::other(error.context(file.path().display())))?;
    }
    Ok((meta, image))
}

/// A snapshot that has been written already, or has failed to be.
pub(super) struct Written(Option<io::Result<Snapshot>>);

impl RaftSnapshotBuilder<Types> for Written {
    type SnapshotData = Bytes;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        self.0.take().unwrap_or_else(|| Err(io::Error::other("a snapshot was built twice")))
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Bytes;
    type SnapshotBuilder = Written;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        Ok((self.meta.last_log_id, self.meta.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            assert!(Some(entry.log_id) > self.meta.last_log_id, "entries are applied in order, and once");
            let applied = match entry.payload {
                EntryPayload::Blank => true,
                EntryPayload::Normal(proposal) => self.applied.apply(Delta::decode(proposal.0)?)?,
                EntryPayload::Membership(membership) => {
                    self.meta.last_membership = StoredMembership::new(Some(entry.log_id), membership);
                    true
                }
            };
            self.meta.last_log_id = Some(entry.log_id);
            if let Some(responder) = responder {
                responder.send(applied);
            }
        }
        Ok(())
    }

    // The file is written here and not by the builder, whose failure would stop Raft: without a new
    // snapshot the log merely stays longer. It also keeps a build from overwriting a later install.
    async fn try_create_snapshot_builder(&mut self, force: bool) -> Option<Written> {
        match self.write_snapshot().await {
            Err(error) if !force => {
                tracing::warn!("cannot write a snapshot of the metadata: {error}");
                None
            }
            outcome => Some(Written(Some(outcome))),
        }
    }

    async fn get_snapshot_builder(&mut self) -> Written {
        Written(Some(self.write_snapshot().await))
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, content: Bytes) -> io::Result<()> {
        let file = self.file.clone();
        let image = blocking(move || {
            let (_, image) = load(&file, &content)?;
            file.replace(&content).map(|()| image)
        });
        self.applied.image.send_replace(Arc::new(image.await?));
        self.meta = meta.clone();
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        let file = self.file.clone();
        blocking(move || {
            let Some(content) = file.read()? else { return Ok(None) };
            let (meta, _) =
                snapshot::decode(&content).map_err(|error| error.at(&file.path(), "the snapshot"))?;
            Ok(Some(Snapshot { meta, snapshot: content }))
        })
        .await
    }
}
