//! Starting and stopping a broker, and the handle through which its process uses it.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::{Inspected, Inspection, Role};
use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_cluster::Image;
use anabranch_log::{RealDisk, Store, StoreOptions, TruncatedTail};
use anabranch_server::{
    DataDir, Membership, MetadataClient, Registration, Reserve, Running, SessionListener, StoredVersion,
};
use rustix::process::{Resource, getrlimit};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::errors::{self, blocking};
use crate::metadata_tasks::{self, Roles};
use crate::threads::{self, Threads};
use crate::{
    Appender, CursorReader, Locality, LogDirUsage, LongPoll, PartitionFetch, Replicas, Setup, cut_off,
    replication,
};

/// The free space below which clients' writes are refused, unless the operator says otherwise.
pub const DEFAULT_MIN_FREE_BYTES: u64 = 64 << 20;
/// The most descriptors that logs keep open.
pub const MAX_OPEN_FILES: u64 = 16_384;
/// Holds the epoch of the last session that ended with every log synced. The next registration outdates it, and
/// anything else in it counts as a crash.
const CLEAN_STOP_FILE: &str = "clean-stop";
/// How long each step of handing over may take.
const CONTROLLED_SHUTDOWN_STEP_TIMEOUT: Duration = Duration::from_secs(2);
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Clone, Debug)]
pub struct Config {
    /// The addresses of the metadata nodes.
    pub metadata: Vec<String>,
    /// Where other services reach this broker.
    pub internal_address: String,
    /// Each client listener's name and advertised address.
    pub listeners: BTreeMap<String, String>,
    /// Empty if it has none. Absent if that could not be found out, and it then keeps the one that it had.
    pub rack: Option<String>,
    /// Whether its clients must authenticate, if the cluster has a say in that.
    pub authenticates: Option<bool>,
    /// Its `--oidc-*` flags.
    pub oidc: Option<anabranch_api::internal::OidcSettings>,
}

/// A broker's data directory, locked and recovered.
#[derive(Debug)]
pub struct Storage {
    dir: DataDir,
    replicas: Arc<Replicas>,
    intact_since_epoch: u64,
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
                    "{} is missing or empty, and held this broker's records; restore it, or empty the whole data \
                     directory to have the broker rebuild from its peers",
                    logs.display()
                );
                return Err(Error::new(ErrorCode::StorageFailed, message));
            }
            let store = Store::open(Arc::new(RealDisk), logs, options).map_err(errors::from_store)?;
            for TruncatedTail { path, end_offset, bytes, set_aside, .. } in store.truncated_tails() {
                tracing::warn!(
                    "cut a torn tail of {bytes} bytes from {}, at offset {end_offset}; it is set aside in {}",
                    path.display(),
                    set_aside.display()
                );
            }
            let setup = Setup {
                writers: threads::writer_count(),
                clock: Arc::default(),
                min_free_bytes,
                reserve: Some(reserve),
                stored_version: StoredVersion::new(&path).read()?,
                journal_salt: RandomState::new().hash_one(id),
            };
            let replicas = Replicas::new(id, store, setup);
            Ok(Self { dir, replicas: Arc::new(replicas), intact_since_epoch: read_clean_stop(&path).unwrap_or(0) })
        })
        .await?
    }
}

fn read_clean_stop(dir: &Path) -> Option<u64> {
    let file = std::fs::File::open(dir.join(CLEAN_STOP_FILE)).ok()?;
    std::io::read_to_string(std::io::Read::take(file, 64)).ok()?.strip_suffix('\n')?.parse().ok()
}

/// A running broker. Clones are cheap.
#[derive(Clone, Debug)]
pub struct Broker {
    pub(crate) inner: Arc<Inner>,
}

#[derive(Debug)]
pub(crate) struct Inner {
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) images: watch::Receiver<Arc<Image>>,
    is_cut_off: watch::Receiver<bool>,
    membership: Membership,
    pub(crate) metadata: MetadataClient,
    threads: Threads,
}

impl Broker {
    /// Joins the cluster, for as long as that takes, and returns once the broker has taken its roles.
    pub async fn start(storage: Storage, config: Config, running: &mut Running) -> Result<Self> {
        let Storage { mut dir, replicas, intact_since_epoch } = storage;
        let registration = Registration {
            role: Role::Broker,
            id: Some(replicas.id()),
            cluster_id: dir.cluster_id().map(str::to_owned),
            directory_id: dir.directory_id().to_owned(),
            data_dir: Some(dir.path().to_owned()),
            internal_address: config.internal_address,
            listeners: config.listeners,
            rack: config.rack,
            authenticates: config.authenticates,
            oidc: config.oidc,
            intact_since_epoch,
            session_listener: Some(replicas.clone()),
            clock: replicas.clock.clone(),
        };
        let membership = Membership::join(&config.metadata, registration, running).await?;
        let cluster_id = membership.cluster_id().to_owned();
        let dir = blocking(move || dir.set_cluster_id(&cluster_id).map(|()| dir)).await??;

        let (applied, images) = watch::channel(Arc::default());
        let threads = Threads::start(&replicas)?;
        let image = membership.images().borrow().clone();
        let roles = Arc::new(Roles { replicas: replicas.clone(), membership: membership.clone(), applied });
        let (set_cut_off, is_cut_off) = watch::channel(false);
        let metadata = membership.metadata().clone();
        let inner = Inner {
            replicas: replicas.clone(),
            images: images.clone(),
            is_cut_off,
            membership,
            metadata: metadata.clone(),
            threads,
        };
        let broker = Self { inner: Arc::new(inner) };
        roles.clone().catch_up(image).await?;

        let stored = StoredVersion::new(dir.path());
        running.spawn_until_shutdown(metadata_tasks::store_versions(
            replicas.clone(),
            metadata.clone(),
            images,
            stored,
        ));
        running.spawn_until_shutdown(metadata_tasks::propose(replicas.clone(), metadata));
        running.spawn_until_shutdown(cut_off::watch_peers(replicas, set_cut_off));
        running.spawn_until_shutdown(replication::follow_leaders(broker.clone()));
        crate::remote::start(&broker, running);
        crate::metrics::include(&broker, running);
        let shutdown = running.shutdown().clone();
        let stopping = broker.clone();
        running.spawn(async move {
            let followed = shutdown.run_until_cancelled(roles.follow()).await.unwrap_or(Ok(()));
            blocking(move || stopping.stop(dir)).await?.and(followed)
        });
        Ok(broker)
    }

    /// Has other replicas take over what this broker leads, once they have all that it has. It goes on answering
    /// meanwhile, so that its clients hear where to go.
    pub async fn hand_over(&self) {
        let drain = async || {
            let replicas = self.inner.replicas.clone();
            blocking(move || replicas.drain()).await.unwrap_or(true)
        };
        let _ = timeout(CONTROLLED_SHUTDOWN_STEP_TIMEOUT, async {
            while !drain().await {
                sleep(DRAIN_POLL_INTERVAL).await;
            }
        })
        .await;
        let has_successors =
            self.inner.replicas.all().iter().any(|one| one.leading().is_ok_and(|one| one.in_sync > 1));
        self.inner.membership.leave();
        if has_successors {
            let _ = timeout(
                CONTROLLED_SHUTDOWN_STEP_TIMEOUT,
                self.image_where(|image| !self.inner.membership.is_live_in(image)),
            )
            .await;
        }
    }

    /// The directory stays locked until the last write is done.
    fn stop(&self, dir: DataDir) -> Result<()> {
        let replicas = &self.inner.replicas;
        replicas.store.stop_cleaner();
        self.inner.threads.stop();
        replicas.end_session();
        replicas.make_room();
        replicas.store.close().map_err(errors::from_store)?;
        // Without it the next start counts as one after a crash, which is safe.
        let _ = std::fs::write(dir.path().join(CLEAN_STOP_FILE), format!("{}\n", replicas.last_epoch()));
        Ok(())
    }

    pub fn metadata(&self) -> &MetadataClient {
        &self.inner.metadata
    }

    pub fn id(&self) -> NodeId {
        self.inner.replicas.id()
    }

    /// The time to stamp records with. If this machine's clock is wrong, it is the other nodes' time.
    pub fn now_ms(&self) -> i64 {
        self.inner.replicas.clock.now_ms()
    }

    /// True while this broker may have been replaced and cannot learn by whom. Its clients must ask another.
    pub fn is_cut_off(&self) -> watch::Receiver<bool> {
        self.inner.is_cut_off.clone()
    }

    /// The metadata that this broker has acted on.
    pub fn image(&self) -> Arc<Image> {
        self.inner.images.borrow().clone()
    }

    pub fn membership(&self) -> &Membership {
        &self.inner.membership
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
        Appender::new(self.inner.replicas.clone())
    }

    pub fn cursor_reader(&self) -> CursorReader {
        CursorReader::new(self.inner.replicas.clone())
    }

    pub fn long_poll(
        &self,
        partitions: impl IntoIterator<Item = PartitionFetch>,
        max_bytes: usize,
        locality: &Locality,
    ) -> LongPoll {
        LongPoll::new(&self.inner.replicas, partitions, max_bytes, locality)
    }

    /// One result for each inspection, in order.
    pub async fn inspect(&self, inspections: Vec<Inspection>) -> Result<Vec<Inspected>> {
        self.inner.replicas.clone().inspect_all(inspections).await
    }

    pub async fn log_dir_usage(&self) -> Result<LogDirUsage> {
        let replicas = self.inner.replicas.clone();
        blocking(move || LogDirUsage::measure(&replicas)).await
    }

    /// The absolute path of the one directory that holds its logs.
    pub fn log_dir(&self) -> PathBuf {
        self.inner.replicas.log_dir()
    }
}
