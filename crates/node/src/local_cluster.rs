//! A whole cluster in one process, as `anabranch dev` runs it. The services still talk over gRPC.

use std::path::{Path, PathBuf};

use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_broker::Storage;
use anabranch_client::Client;
use anabranch_cluster::{Caller, MAX_CLUSTER_VERSION};
use anabranch_server::{GrpcCaller, bind};
use futures_util::future::try_join_all;
use tokio::net::TcpListener;

use crate::{Access, BrokerConfig, Listener, Services, start_broker};

/// A fixed id lets a restarted coordinator replace the old one at once.
const ONLY_NODE: NodeId = NodeId(1);

/// One metadata node, one coordinator, and one or more brokers.
#[derive(Debug)]
pub struct LocalCluster<'a> {
    /// Each node's data directory is in this one.
    pub dir: &'a Path,
    /// The listeners of each broker, from broker 1 on.
    pub listeners: Vec<Vec<Listener>>,
    pub access: Access,
    pub min_free_bytes: u64,
}

impl LocalCluster<'_> {
    pub fn broker_dir(dir: &Path, id: i32) -> PathBuf {
        dir.join(format!("broker-{id}"))
    }

    /// The metadata node's id and data directory.
    pub fn metadata_node(dir: &Path) -> (NodeId, PathBuf) {
        (ONLY_NODE, dir.join("metadata"))
    }

    /// Returns once every service is ready, with a client of the internal ports.
    pub async fn start(self, services: &mut Services) -> Result<Client> {
        let (socket, address) = internal_socket().await?;
        let metadata = vec![address.clone()];
        let peers = [(ONLY_NODE, address)].into();
        let (id, data_dir) = Self::metadata_node(self.dir);
        let mut config = anabranch_metadata::Config::new(id, data_dir, peers);
        config.min_brokers = self.listeners.len();
        let open = |id| Storage::open(NodeId(id), Self::broker_dir(self.dir, id), self.min_free_bytes);
        let (started, storages) = tokio::join!(
            services.start(|shutdown| anabranch_metadata::start(config, socket, shutdown)),
            try_join_all((1..=self.listeners.len() as i32).map(open)),
        );
        let storages = started.and(storages)?;

        // The coordinator goes first, since a change to the cluster waits for the one that the last run left.
        let (socket, internal_address) = internal_socket().await?;
        let config = anabranch_coordinator::Config {
            id: Some(ONLY_NODE),
            metadata: metadata.clone(),
            internal_address,
            initial_rebalance_delay_ms: 0,
        };
        services.start(|shutdown| anabranch_coordinator::start(config, socket, shutdown)).await?;

        let mut internal_addresses = Vec::new();
        for (storage, listeners) in storages.into_iter().zip(self.listeners) {
            let (internal_socket, internal_address) = internal_socket().await?;
            internal_addresses.push(internal_address.clone());
            let config = BrokerConfig {
                metadata: metadata.clone(),
                internal_socket,
                internal_address,
                listeners,
                rack: Some(String::new()),
                access: self.access.clone(),
            };
            services.start(|shutdown| start_broker(storage, config, shutdown)).await?;
        }
        let client = Client::builder(&internal_addresses[0]).between_services().build_unconnected()?;
        // The audit trail must not take its changes for a stranger's.
        let own = Caller {
            principal: "Broker:1".into(),
            ..Caller::anonymous([127, 0, 0, 1].into(), b"anabranch-dev")
        };
        let client = client.on_behalf_of(&own.client_id, own.metadata());
        // Every node is in this process, so none can be of an older release.
        client.raise_cluster_version(MAX_CLUSTER_VERSION).await?;
        Ok(client)
    }
}

async fn internal_socket() -> Result<(TcpListener, String)> {
    let socket = bind("127.0.0.1:0", "loopback address").await?;
    let address = socket
        .local_addr()
        .map_err(|error| Error::new(ErrorCode::Internal, format!("a socket has no address: {error}")))?;
    Ok((socket, address.to_string()))
}
