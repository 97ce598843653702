//! A broker's or coordinator's place in the cluster: its registration, heartbeats and view of the metadata.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::{
    HeartbeatRequest, HeartbeatResponse, ImagePosition, LogReport, NodeDetails, NodeKey, OidcSettings,
    RegisterRequest, RegisterResponse, Role, WatchRequest,
};
use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_cluster::{Image, MAX_CLUSTER_VERSION, MIN_CLUSTER_VERSION};
use anabranch_transport::Backoff;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::clock::Clock;
use crate::seen::Seen;
use crate::{MetadataClient, Running, follower, metadata_nodes};

const REGISTER_TIMEOUT: Duration = Duration::from_secs(5);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(1);
const FIRST_WARNING: Duration = Duration::from_secs(1);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// How long a broker waits for the session of another process with its id to end. That is two session timeouts.
const RIVAL_TIMEOUT: Duration = Duration::from_secs(6);

/// A broker's part in its session with the metadata service: it reports on its logs, and hears the answers.
pub trait SessionListener: std::fmt::Debug + Send + Sync {
    /// Gives up every role, so that no log changes until the next session, and says where each ends. It may block.
    fn end_session(&self) -> Vec<LogReport>;
    /// It may block.
    fn begin_session(&self, granted: &RegisterResponse);
    /// The highest version of the image that the data directory has recorded, if that is known.
    fn stored_version(&self) -> Option<u64>;
    /// Adds the state of the disk to a heartbeat.
    fn describe(&self, request: &mut HeartbeatRequest);
    /// Takes the answer to a heartbeat that was sent at this time, by the steady clock.
    fn hear(&self, sent_ms: i64, response: &HeartbeatResponse);
}

/// What a node tells the metadata service about itself.
#[derive(Clone, Debug, Default)]
pub struct Registration {
    pub role: Role,
    /// A coordinator may leave it to the cluster.
    pub id: Option<NodeId>,
    pub cluster_id: Option<String>,
    pub directory_id: String,
    /// Where a broker keeps its copy of the metadata.
    pub data_dir: Option<PathBuf>,
    pub internal_address: String,
    pub listeners: BTreeMap<String, String>,
    /// Absent if a broker could not find it out.
    pub rack: Option<String>,
    /// The epoch of the session that a broker ended with all its logs synced, or 0.
    pub intact_since_epoch: u64,
    /// Whether a broker runs with `--auth`, if the cluster has a say in that.
    pub authenticates: Option<bool>,
    /// A broker's `--oidc-*` flags.
    pub oidc: Option<OidcSettings>,
    pub session_listener: Option<Arc<dyn SessionListener>>,
    /// The heartbeats compare it with the other nodes' clocks.
    pub clock: Arc<Clock>,
}

/// A registered node. Clones share one session.
#[derive(Clone, Debug)]
pub struct Membership {
    role: Role,
    id: NodeId,
    cluster_id: String,
    incarnation: String,
    images: watch::Receiver<Arc<Image>>,
    seen: Arc<Seen>,
    applied: watch::Sender<u64>,
    leaving: CancellationToken,
    sessions: watch::Receiver<()>,
    metadata: MetadataClient,
}

impl Membership {
    /// Registers, for as long as that takes, and returns once the image shows it. Tasks in `running` then
    /// follow the metadata and keep the session alive, and end it at shutdown.
    pub async fn join(
        metadata: &[String],
        registration: Registration,
        running: &mut Running,
    ) -> Result<Self> {
        let Registration {
            role,
            id,
            cluster_id,
            directory_id,
            data_dir,
            internal_address,
            listeners,
            rack,
            intact_since_epoch,
            authenticates,
            oidc,
            session_listener,
            clock,
        } = registration;
        let incarnation = crate::unique_id();
        let details = NodeDetails {
            incarnation: incarnation.clone(),
            directory_id,
            internal_address,
            listeners,
            rack: rack.clone().unwrap_or_default(),
            min_version: MIN_CLUSTER_VERSION,
            max_version: MAX_CLUSTER_VERSION,
            oidc,
        };
        let mut request = RegisterRequest {
            role: role.into(),
            id: id.map(|id| id.0),
            cluster_id: cluster_id.unwrap_or_default(),
            details: Some(details),
            intact_since_epoch,
            authenticates,
            keeps_rack: role == Role::Broker && rack.is_none(),
            ..RegisterRequest::default()
        };
        // Heartbeats get connections of their own, so that a large snapshot never delays one.
        let control = MetadataClient::new(metadata)?;
        if let Some(dir) = data_dir.clone() {
            metadata_nodes::remember(&control.nodes, dir, running).await;
        }
        let metadata = control.with_new_connections()?;
        let seen = Seen::start(data_dir, running).await?;
        let granted = register(&control, &request, &seen, session_listener.clone()).await?;
        request.id = Some(granted.id);
        request.cluster_id = granted.cluster_id.clone();

        let (publisher, mut images) = watch::channel(Arc::default());
        let (applied, unstored_reports) = watch::channel(0);
        let (stored_reports, reports) = watch::channel(0);
        running.spawn_until_shutdown(seen.clone().relay_reports(unstored_reports, stored_reports));
        let id = NodeId(granted.id);
        let cluster_id = granted.cluster_id.clone();
        let epoch = granted.epoch;
        running.spawn_until_shutdown(follower::follow(
            control.with_new_connections()?,
            cluster_id.clone(),
            WatchRequest {
                node: Some(NodeKey { role: role.into(), id: id.0 }),
                incarnation: incarnation.clone(),
                seen: None,
            },
            seen.clone(),
            publisher,
        ));
        let (renewed, sessions) = watch::channel(());
        let session = Session {
            control,
            request,
            granted,
            incarnation: incarnation.clone(),
            seen: seen.clone(),
            reports,
            session_listener,
            clock,
            renewed,
        };
        let leaving = running.shutdown().child_token();
        // Thousands of busy clients could otherwise keep a heartbeat waiting until the node is fenced.
        let heartbeats = session.keep_alive(leaving.clone());
        running.spawn_apart("heartbeat", || heartbeats);

        if images.wait_for(|image: &Arc<Image>| image.version >= epoch).await.is_err() {
            running.wait().await?;
            return Err(Error::new(ErrorCode::Unavailable, "stopped while starting"));
        }
        Ok(Self { role, id, cluster_id, incarnation, images, seen, applied, leaving, sessions, metadata })
    }

    pub fn id(&self) -> NodeId {
        self.id
    }

    pub fn cluster_id(&self) -> &str {
        &self.cluster_id
    }

    /// A client of the metadata service that follows its quorum as that changes.
    pub fn metadata(&self) -> &MetadataClient {
        &self.metadata
    }

    /// The latest image, and word of each new one.
    pub fn images(&self) -> watch::Receiver<Arc<Image>> {
        self.images.clone()
    }

    /// The latest image that this node has seen, in this process or an earlier one.
    pub fn position(&self) -> ImagePosition {
        self.seen.position()
    }

    /// Waits until this node has seen `version`, and would remember that after a restart.
    pub async fn stored(&self, version: u64) {
        self.seen.stored(version).await;
    }

    /// Changes whenever the node has registered again.
    pub fn sessions(&self) -> watch::Receiver<()> {
        self.sessions.clone()
    }

    /// Whether `image` shows this very process as live. Only then are the roles that it gives our id ours.
    pub fn is_live_in(&self, image: &Image) -> bool {
        image.live_node(self.role, self.id).is_some_and(|details| details.incarnation == self.incarnation)
    }

    /// Ends the session ahead of the shutdown, so that the node can go on serving while others take its roles.
    pub fn leave(&self) {
        self.leaving.cancel();
    }

    /// Tells the metadata service that this node shows `version` and has acted on it, once it is stored too.
    /// Admin calls wait for this.
    pub fn report_applied(&self, version: u64) {
        self.applied.send_if_modified(|applied| std::mem::replace(applied, version) != version);
    }
}

async fn register(
    control: &MetadataClient,
    request: &RegisterRequest,
    seen: &Seen,
    session_listener: Option<Arc<dyn SessionListener>>,
) -> Result<RegisterResponse> {
    let stopped = |_| Error::new(ErrorCode::Unavailable, "stopped while registering");
    let mut request = request.clone();
    if let Some(session_listener) = session_listener.clone() {
        request.stored_version = session_listener.stored_version();
        request.log_reports =
            tokio::task::spawn_blocking(move || session_listener.end_session()).await.map_err(stopped)?;
    }
    let mut backoff = Backoff::default();
    let mut rival_since = None;
    let mut next_warning = Instant::now() + FIRST_WARNING;
    let granted = loop {
        request.seen = Some(seen.position());
        request.copy_version = seen.copy_version();
        let sent = &request;
        match control.call_once(REGISTER_TIMEOUT, async |mut stub| stub.register(sent.clone()).await).await {
            Ok(response) if response.wants_copy => request.copy = Some(seen.copy().await?),
            Err(error) if error.code() == ErrorCode::NodeFenced => {
                if rival_since.get_or_insert_with(Instant::now).elapsed() >= RIVAL_TIMEOUT {
                    return Err(Error::new(ErrorCode::NodeRefused, error.message()));
                }
            }
            Err(error) if error.is_retriable() => {
                if Instant::now() >= next_warning {
                    tracing::warn!("waiting to register: {error}");
                    next_warning = Instant::now() + WARNING_INTERVAL;
                }
            }
            outcome => break outcome?,
        }
        backoff.wait().await;
    };
    if let Some(session_listener) = session_listener {
        let granted = granted.clone();
        tokio::task::spawn_blocking(move || session_listener.begin_session(&granted))
            .await
            .map_err(stopped)?;
    }
    Ok(granted)
}

struct Session {
    control: MetadataClient,
    request: RegisterRequest,
    granted: RegisterResponse,
    incarnation: String,
    seen: Arc<Seen>,
    reports: watch::Receiver<u64>,
    session_listener: Option<Arc<dyn SessionListener>>,
    clock: Arc<Clock>,
    renewed: watch::Sender<()>,
}

impl Session {
    async fn keep_alive(mut self, shutdown: CancellationToken) -> Result<()> {
        // A connection is served by the runtime that made it.
        self.control = self.control.with_new_connections()?;
        if let Some(failure) = shutdown.run_until_cancelled(self.beat_until_refused()).await {
            return Err(failure);
        }
        if let Err(error) = self.beat(true).await {
            tracing::debug!("could not say goodbye: {error}");
        }
        Ok(())
    }

    async fn beat_until_refused(&mut self) -> Error {
        let mut reachable = true;
        loop {
            let outcome = self.beat(false).await;
            match &outcome {
                Ok(()) if !reachable => tracing::info!("reached the metadata service again"),
                Err(error) if error.code() == ErrorCode::NodeRefused => return error.clone(),
                Err(error) if error.code() == ErrorCode::NodeFenced => {
                    tracing::warn!("registering again: {error}");
                    self.request.intact_since_epoch = self.granted.epoch;
                    match register(&self.control, &self.request, &self.seen, self.session_listener.clone())
                        .await
                    {
                        Ok(granted) => self.granted = granted,
                        Err(error) => return error,
                    }
                    self.renewed.send_replace(());
                    continue;
                }
                Err(error) if reachable => tracing::warn!("a heartbeat failed: {error}"),
                _ => {}
            }
            reachable = outcome.is_ok();
            tokio::select! {
                () = sleep(Duration::from_millis(self.granted.heartbeat_interval_ms.into())) => {}
                Ok(()) = self.reports.changed() => {}
            }
        }
    }

    async fn beat(&mut self, stopping: bool) -> Result<()> {
        let mut request = HeartbeatRequest {
            node: Some(NodeKey { role: self.request.role, id: self.granted.id }),
            epoch: self.granted.epoch,
            applied_version: *self.reports.borrow_and_update(),
            seen: Some(self.seen.position()),
            stopping,
            authenticates: self.request.authenticates,
            incarnation: self.incarnation.clone(),
            ..HeartbeatRequest::default()
        };
        let sent = self.clock.describe(&mut request);
        if let Some(session_listener) = &self.session_listener {
            session_listener.describe(&mut request);
        }
        let request = &request;
        let beat =
            self.control.call_once(HEARTBEAT_TIMEOUT, async |mut stub| stub.heartbeat(request.clone()).await);
        let response = beat.await?;
        if !stopping {
            self.clock.hear(sent, &response);
            self.control.nodes.send_if_modified(|nodes| nodes.learn(&response.metadata_addresses));
            if let Some(session_listener) = &self.session_listener {
                session_listener.hear(sent.steady_ms, &response);
            }
        }
        Ok(())
    }
}
