//! Mirrors, as a broker's process runs them. `docs/internals/mirrors.md` has the design.
//!
//! - `source` is a client of the other cluster, in Kafka's protocol.
//! - `copy` drives a [`Copier`](anabranch_broker::Copier) for each mirrored partition that this broker leads.
//! - `supervisor` runs on one broker. It follows the source's `topics`, `groups`, `share_groups` and `acls`.
//! - `admin`, `status` and `promotion` serve an operator's calls, once the gateway has checked the caller.

mod acls;
mod admin;
mod copy;
mod groups;
mod metrics;
mod probe;
mod progress;
mod promotion;
mod share_groups;
mod source;
mod status;
mod supervisor;
mod topics;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use anabranch_api::internal::alter_request::Request;
use anabranch_api::internal::mirror_edit::Edit;
use anabranch_api::internal::{AlterRequest, AuditRecord, MirrorEdit};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_broker::Broker;
use anabranch_cluster::Image;
use anabranch_cluster::image::Mirror;
use anabranch_server::{MetadataClient, Peers, Running};
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::promotion::Observations;
use crate::source::Source;
use crate::supervisor::Findings;

const METADATA_TIMEOUT: Duration = Duration::from_secs(8);

/// One broker's part in all the mirrors.
#[derive(Debug)]
pub struct Mirrors {
    cluster: Arc<Cluster>,
    links: Mutex<BTreeMap<String, Arc<Link>>>,
}

/// The cluster that the broker is in.
#[derive(Debug)]
struct Cluster {
    broker: Broker,
    metadata: MetadataClient,
    peers: Peers,
}

/// One mirror on this broker, for as long as its source is reached in the same way.
#[derive(Debug)]
struct Link {
    name: String,
    cluster: Arc<Cluster>,
    source: Source,
    copied_bytes: AtomicU64,
    findings: Mutex<Findings>,
    observations: Mutex<Observations>,
}

impl Mirrors {
    /// Adds the mirrors' work to `running`.
    pub fn start(broker: Broker, metadata: MetadataClient, running: &mut Running) -> Arc<Self> {
        let cluster = Arc::new(Cluster { broker, metadata, peers: Peers::default() });
        let mirrors = Arc::new(Self { cluster, links: Mutex::default() });
        anabranch_server::metrics::include(&mirrors);
        running.spawn_until_shutdown(mirrors.clone().run());
        mirrors
    }

    /// Keeps the tasks of each mirror running.
    async fn run(self: Arc<Self>) -> Result<()> {
        let mut tasks = BTreeMap::<String, (Arc<Link>, AbortOnDropHandle<()>)>::new();
        let mut image = self.cluster.image();
        loop {
            self.links.lock().retain(|name, _| image.mirrors.contains_key(name));
            tasks.retain(|name, _| image.mirrors.contains_key(name));
            for (name, mirror) in &image.mirrors {
                let link = self.link_of(mirror);
                if tasks.get(name).is_none_or(|(old, _)| !Arc::ptr_eq(old, &link)) {
                    let work =
                        futures_util::future::join(copy::run(link.clone()), supervisor::run(link.clone()));
                    let task = tokio::spawn(async move { _ = work.await });
                    tasks.insert(name.clone(), (link, AbortOnDropHandle::new(task)));
                }
            }
            let Ok(next) = self.cluster.broker.image_at(image.version + 1).await else { return Ok(()) };
            image = next;
        }
    }

    fn link_of(&self, mirror: &Mirror) -> Arc<Link> {
        let mut links = self.links.lock();
        if let Some(link) = links.get(mirror.name()).filter(|link| link.source.is_that_of(mirror)) {
            return link.clone();
        }
        let link = Arc::new(Link {
            name: mirror.name().to_owned(),
            cluster: self.cluster.clone(),
            source: Source::of(mirror),
            copied_bytes: AtomicU64::new(0),
            findings: Mutex::default(),
            observations: Mutex::default(),
        });
        links.insert(link.name.clone(), link.clone());
        link
    }

    fn link(&self, name: &str) -> Result<Arc<Link>> {
        Ok(self.link_of(self.cluster.image().require_mirror(name)?))
    }
}

impl Cluster {
    fn image(&self) -> Arc<Image> {
        self.broker.image()
    }

    /// Has the metadata service change a mirror, and waits until this broker has acted on that.
    async fn edit(&self, edit: MirrorEdit, audit_records: Vec<AuditRecord>) -> Result<()> {
        let request =
            &AlterRequest { request: Some(Request::EditMirror(edit)), is_automatic: false, audit_records };
        let altered =
            self.metadata.call(METADATA_TIMEOUT, |mut stub| async move { stub.alter(request.clone()).await });
        let shown = timeout(METADATA_TIMEOUT, self.broker.image_at(altered.await?.version)).await;
        let behind =
            |_| Error::new(ErrorCode::TimedOut, "the change is made, but this broker has yet to hear of it");
        shown.map_err(behind)?.map(drop)
    }
}

impl Link {
    /// The present metadata, and this mirror in it.
    fn current(&self) -> Result<(Arc<Image>, Arc<Mirror>)> {
        let image = self.cluster.image();
        let mirror = image.require_mirror(&self.name)?.clone();
        Ok((image, mirror))
    }

    /// For a change that follows from the source.
    async fn edit(&self, edit: Edit) -> Result<()> {
        self.edit_for_operator(edit, Vec::new()).await
    }

    async fn edit_for_operator(&self, edit: Edit, audit_records: Vec<AuditRecord>) -> Result<()> {
        let source_cluster_id = self.source.cluster_id().to_owned();
        let edit = MirrorEdit {
            name: self.name.clone(),
            source_cluster_id,
            edit: Some(edit),
            request_id: String::new(),
        };
        self.cluster.edit(edit, audit_records).await
    }
}

/// Runs disk work off the async threads.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(outcome) => outcome,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down.
        Err(Err(_)) => std::future::pending().await,
    }
}
