//! The metadata service: the authority on topics, leaders and live nodes, replicated with Raft.
//!
//! [`controller`] decides, with no I/O of its own. `raft` stores and replicates what it decides,
//! `leader` joins the two, and `service` is the gRPC edge.

mod backup;
mod config;
pub mod controller;
mod departure;
mod leader;
mod metrics;
mod raft;
mod service;
mod watch;

use std::convert::Infallible;
use std::sync::Arc;

use anabranch_api::internal::metadata_service_server::MetadataServiceServer;
use anabranch_api::internal::raft_service_server::RaftServiceServer;
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::MAX_CLUSTER_VERSION;
use anabranch_server::{DataDir, Reserve, Running, serve_internal_port};
use anabranch_transport::sized;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

pub use self::backup::Backup;
pub use self::config::Config;
use self::controller::Settings;
use self::raft::{Node, Space};
use self::service::Service;

/// Starts a metadata node that serves on `listener` until `shutdown`.
///
/// A lone node leads by the time that this returns. One of several returns without waiting for its peers.
pub async fn start(config: Config, listener: TcpListener, shutdown: CancellationToken) -> Result<Running> {
    config.check()?;
    let (dir, reserve, backup) = open_directory(&config).await?;
    let fingerprint = backup.as_ref().map_or(0, |backup| backup.fingerprint);
    let node = Node::start(
        &config,
        Space::new(move |bytes| reserve.make_room_for(bytes)),
        dir.cluster_id(),
        fingerprint,
    )
    .await
    .map_err(storage_failed)?;

    let (publisher, mut current) = tokio::sync::watch::channel(None);
    let service = Service { node: node.clone(), current: current.clone(), addresses: config.peers.clone() };
    let routes = Routes::new(sized!(MetadataServiceServer::new(service)))
        .add_service(sized!(RaftServiceServer::new(node.clone())));
    let settings = Settings { min_brokers: config.min_brokers, session_timeout: config.session_timeout };
    let alone = node.is_alone();
    // The port outlasts `shutdown`, since a successor may need this node's vote.
    let close_port = CancellationToken::new();
    let port_closed = close_port.clone();

    let mut running = Running::new(shutdown.clone());
    metrics::include(node.clone(), current.clone(), &config, &mut running);
    running.spawn(async move {
        let dir = Arc::new(Mutex::new(Some(dir)));
        let take_part = async {
            node.found_or_join().await;
            node.allow_elections().await;
            leader::lead(&node, settings, backup, publisher).await
        };
        let outcome = tokio::select! {
            () = shutdown.cancelled() => Ok(()),
            cause = node.failure() => Err(storage_failed(cause).context("the metadata service has stopped")),
            Err(error) = stamp_cluster_id(&node, dir.clone()) => Err(error),
            cause = node.gone_back(config.data_dir) => Err(storage_failed(cause)),
            error = outdated(&node) => Err(error),
            never = node.watch_quorum() => match never {},
            never = take_part => match never {},
        };
        if outcome.is_ok() {
            node.hand_over().await;
        }
        close_port.cancel();
        node.stop().await;
        // A stamp that is being written outlives its future. The directory is unlocked after it, and before this ends.
        tokio::task::spawn_blocking(move || drop(dir.lock().take())).await.map_err(storage_failed)?;
        outcome
    });

    // Callers wait in the listener's queue meanwhile, which is quicker than being refused and retrying.
    if alone && current.wait_for(Option::is_some).await.is_err() {
        running.wait().await?;
    }
    running.spawn(serve_internal_port(listener, routes, port_closed));
    Ok(running)
}

async fn open_directory(config: &Config) -> Result<(DataDir, Reserve, Option<Backup>)> {
    let path = config.data_dir.clone();
    let id = config.id;
    let open = move || {
        let dir = DataDir::open(&path, "metadata", id)?;
        let reserve = Reserve::open(&path).map_err(|error| {
            storage_failed(error).context(format_args!("cannot reserve space in {}", path.display()))
        })?;
        let backup = if dir.cluster_id().is_none() { Backup::placed_in(&path)? } else { None };
        Ok((dir, reserve, backup))
    };
    tokio::task::spawn_blocking(open).await.map_err(storage_failed)?
}

/// Records the cluster's id in the directory's stamp once it is known, and returns only to fail.
async fn stamp_cluster_id(node: &Node, dir: Arc<Mutex<Option<DataDir>>>) -> Result<Infallible> {
    let mut images = node.applied().images();
    let founded = images.wait_for(|image| image.cluster.is_some()).await.map(|image| image.cluster.clone());
    if let Ok(Some(cluster)) = founded {
        let stamp = move || match &mut *dir.lock() {
            Some(dir) => dir.set_cluster_id(&cluster.cluster_id).map(|()| Backup::discard_from(dir.path())),
            None => Ok(()),
        };
        tokio::task::spawn_blocking(stamp).await.map_err(storage_failed)??;
    }
    std::future::pending().await
}

/// Returns once the cluster is at a version that this build cannot run at, as after a rollback that came too late.
async fn outdated(node: &Node) -> Error {
    let mut images = node.applied().images();
    let too_new = images.wait_for(|image| image.cluster_version() > MAX_CLUSTER_VERSION).await;
    let reached = too_new.map(|image| image.cluster_version());
    let Ok(reached) = reached else { return std::future::pending().await };
    let message = format!(
        "the cluster is at version {reached}, and this node runs at up to {MAX_CLUSTER_VERSION}; use a later release"
    );
    Error::new(ErrorCode::NodeRefused, message)
}

fn storage_failed(cause: impl ToString) -> Error {
    Error::new(ErrorCode::StorageFailed, cause.to_string())
}

/// Creates a file that only its owner may read, since the metadata holds the mirrors' secrets.
fn create_private(path: &std::path::Path) -> std::io::Result<std::fs::File> {
    use std::os::unix::fs::OpenOptionsExt;
    std::fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}
