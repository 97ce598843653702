//! Starting and stopping a broker, and the handle through which its process uses it.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use anabranch_api::internal::Role;
use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_log::{Cut, RealDisk, Store, StoreOptions};
use anabranch_service::{DataDir, Image, Membership, Registration, Reserve, Running};
use parking_lot::RwLock;
use rustix::process::{Resource, getrlimit};
use tokio::sync::watch;

use crate::errors::{self, blocking};
use crate::partition::{Partition, PartitionId};
use crate::roles::Roles;
use crate::space::Space;
use crate::threads::Threads;
use crate::{Appender, Reader};

/// The free space below which clients' writes are refused, unless the operator says otherwise.
pub const DEFAULT_MIN_FREE_BYTES: u64 = 64 << 20;
const MAX_OPEN_FILES: u64 = 16_384;

#[derive(Clone, Debug)]
pub struct Config {
    /// The addresses of the metadata nodes.
    pub metadata: Vec<String>,
    /// Where other services reach this broker.
    pub internal_address: String,
    /// Each client listener's name and advertised address.
    pub listeners: BTreeMap<String, String>,
}

/// A broker's data directory, locked and recovered.
#[derive(Debug)]
pub struct Storage {
    id: NodeId,
    dir: DataDir,
    store: Arc<Store>,
    space: Arc<Space>,
}

impl Storage {
    pub async fn open(id: NodeId, path: PathBuf, min_free_bytes: u64) -> Result<Self> {
        blocking(move || {
            let dir = DataDir::open(&path, "broker", id)?;
            let reserve = Reserve::open(&path).map_err(|error| {
                Error::new(
                    ErrorCode::StorageFailed,
                    format!("cannot keep a disk reserve in {}: {error}", path.display()),
                )
            })?;
            // Connections get the other half of the descriptors.
            let files = (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2).min(MAX_OPEN_FILES);
            let options =
                StoreOptions { max_open_files: files as usize, min_free_bytes, ..StoreOptions::default() };
            let logs = path.join("logs");
            // The store is made before the broker first joins, so here it was lost, and is not merely new.
            if dir.cluster_id().is_some()
                && !logs.read_dir().is_ok_and(|mut entries| entries.next().is_some())
            {
                let message = format!(
                    "{} is missing or empty, and held this broker's records; restore it",
                    logs.display()
                );
                return Err(Error::new(ErrorCode::StorageFailed, message));
            }
            let store = Store::open(Arc::new(RealDisk), logs, options).map_err(errors::from_store)?;
            for Cut { path, end_offset, bytes } in store.cuts() {
                tracing::warn!(
                    "cut a torn tail of {bytes} bytes from {}, at offset {end_offset}",
                    path.display()
                );
            }
            let space = Arc::new(Space::new(store.clone(), reserve, id, min_free_bytes));
            Ok(Self { id, dir, store, space })
        })
        .await?
    }
}

/// A running broker. Clones are cheap.
#[derive(Clone, Debug)]
pub struct Broker {
    pub(crate) inner: Arc<Inner>,
}

#[derive(Debug)]
pub(crate) struct Inner {
    id: NodeId,
    images: watch::Receiver<Arc<Image>>,
    pub(crate) partitions: RwLock<HashMap<PartitionId, Arc<Partition>>>,
    pub(crate) store: Arc<Store>,
    pub(crate) space: Arc<Space>,
    pub(crate) threads: Threads,
}

impl Broker {
    /// Joins the cluster, for as long as that takes, and returns once the broker has taken its roles.
    pub async fn start(storage: Storage, config: Config, running: &mut Running) -> Result<Self> {
        let Storage { id, mut dir, store, space } = storage;
        let registration = Registration {
            role: Role::Broker,
            id: Some(id),
            cluster_id: dir.cluster_id().map(str::to_owned),
            directory_id: dir.directory_id().to_owned(),
            internal_address: config.internal_address,
            listeners: config.listeners,
        };
        let membership = Membership::join(&config.metadata, registration, running).await?;
        let cluster_id = membership.cluster_id().to_owned();
        let dir = blocking(move || dir.set_cluster_id(&cluster_id).map(|()| dir)).await??;

        let (applied, images) = watch::channel(Arc::default());
        let threads = Threads::start(&store, &space)?;
        let broker = Self {
            inner: Arc::new(Inner { id, images, partitions: RwLock::default(), store, space, threads }),
        };
        let image = membership.images().borrow().clone();
        let roles = Arc::new(Roles { broker: broker.clone(), membership, applied });
        roles.clone().catch_up(image).await?;

        let (shutdown, stopping) = (running.shutdown().clone(), broker.clone());
        running.spawn(async move {
            let followed = shutdown.run_until_cancelled(roles.follow()).await.unwrap_or(Ok(()));
            blocking(move || stopping.stop(dir)).await?.and(followed)
        });
        Ok(broker)
    }

    /// The directory stays locked until the last write is done.
    fn stop(&self, _locked: DataDir) -> Result<()> {
        self.inner.store.stop_compacting();
        self.inner.threads.stop();
        let partitions = std::mem::take(&mut *self.inner.partitions.write());
        partitions.values().for_each(|partition| partition.set_role(None, None));
        self.inner.space.make_room();
        self.inner.store.close().map_err(errors::from_store)
    }

    pub fn id(&self) -> NodeId {
        self.inner.id
    }

    /// The metadata that this broker has acted on.
    pub fn image(&self) -> Arc<Image> {
        self.inner.images.borrow().clone()
    }

    /// Waits until this broker has acted on `version` of the metadata.
    pub async fn image_at(&self, version: u64) -> Result<Arc<Image>> {
        self.image_where(|image| image.version >= version).await
    }

    /// Waits until the metadata that this broker has acted on meets a condition.
    pub async fn image_where(&self, condition: impl Fn(&Image) -> bool) -> Result<Arc<Image>> {
        let mut images = self.inner.images.clone();
        let image = images.wait_for(|image| condition(image)).await;
        image.map(|image| image.clone()).map_err(|_| errors::stopping())
    }

    pub fn appender(&self) -> Appender {
        Appender::new(self.clone())
    }

    pub fn reader(&self) -> Reader {
        Reader::new(self.clone())
    }

    pub(crate) fn partition(&self, id: PartitionId) -> Result<Arc<Partition>> {
        if let Some(partition) = self.inner.partitions.read().get(&id) {
            return Ok(partition.clone());
        }
        // The client's metadata may be newer than ours, so a topic that we do not know is no final answer.
        let image = self.image();
        let name = image
            .topics
            .get(&id.topic)
            .map_or_else(|| format!("the topic with id {}", id.topic), |topic| topic.name.clone());
        Err(Error::new(
            ErrorCode::NotLeader,
            format!("broker {} does not hold partition {} of {name}", self.id(), id.index),
        ))
    }
}
