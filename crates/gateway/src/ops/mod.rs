//! The operations that clients may ask for. Each takes its caller, and none knows which protocol asked.

mod access;
mod ailing;
mod bucket;
mod catch_up;
mod cluster;
mod configs;
mod consume;
mod group_lanes;
mod group_members;
mod group_offsets;
mod groups;
mod groups_kafka;
mod groups_share;
mod handovers;
mod hidden_names;
mod local_partitions;
mod network;
mod offsets;
mod plain_produce;
mod producer_ids;
mod receive;
mod schema_log;
mod schemas;
mod security;
mod share_host;
mod status;
mod topics;
mod transactions;
mod transactions_admin;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use anabranch_api::internal::mirror_peer_service_server::MirrorPeerServiceServer;
use anabranch_api::internal::{WriteShareStateRequest, WriteShareStateResponse};
use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_broker::Broker;
use anabranch_broker::share::SharePartitions;
use anabranch_client::Client;
use anabranch_cluster::security::{Operation, Resource};
use anabranch_cluster::{Caller, Image};
use anabranch_mirror::Mirrors;
use anabranch_server::audit::AuditTrail;
use anabranch_server::authentication::Authenticator;
use anabranch_server::tls::Tls;
use anabranch_server::{CallStreams, GrpcCaller, MetadataClient, Peers, Running, metrics};

use self::catch_up::LastCheck;
pub use self::configs::guarded_by;
pub(crate) use self::hidden_names::{may_describe, refusal_without_name};
pub use self::local_partitions::OffsetSpec;
pub use self::network::{MappedAddresses, Network};
pub(crate) use self::offsets::WRITE_TIMEOUT;
use self::plain_produce::Producers;
use self::producer_ids::ProducerIds;
pub use self::security::AdminPassword;
pub use self::status::Quorum;
use crate::admission::{Admission, AdmissionCollector, Limits};
use crate::lane_starts::ToldEnds;
use crate::produce::schema_check::SchemaCache;
use crate::quota::Buckets;
use crate::recent_clients::RecentClients;

/// How long a call waits for the metadata service. It is below the SDKs' own timeout, so that they hear why.
pub(crate) const METADATA_TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Debug)]
pub struct GatewayConfig {
    /// This broker's internal port.
    pub internal_address: String,
    pub limits: Limits,
    pub tls: Option<Arc<Tls>>,
    /// Whether clients must prove who they are.
    pub authenticates: bool,
    /// It is part of `dev`, whose `--auth` the cluster has no say in.
    pub follows_own_flag: bool,
}

#[derive(Debug)]
pub struct Gateway {
    pub(crate) broker: Broker,
    pub(crate) admission: Arc<Admission>,
    pub(crate) follows_own_flag: bool,
    pub(crate) buckets: Buckets,
    pub(crate) recent_clients: RecentClients,
    pub(crate) told_ends: parking_lot::Mutex<ToldEnds>,
    /// How many produce streams are open.
    pub(crate) producing: AtomicUsize,
    pub(crate) share_partitions: Arc<SharePartitions>,
    mirrors: Arc<Mirrors>,
    pub(crate) metadata: MetadataClient,
    last_check: LastCheck,
    peers: Peers,
    share_writes: CallStreams<WriteShareStateRequest, WriteShareStateResponse>,
    /// Relayed records get connections of their own, so that they hold up no heartbeat.
    bulk_peers: Peers,
    /// The SDKs' way to the cluster, through the internal ports.
    client: Client,
    producer_ids: ProducerIds,
    producers: Producers,
    /// It is read only once a value is validated, or a client asks about a schema.
    pub(crate) schemas: anabranch_catalog::Replica,
    pub(crate) schema_cache: parking_lot::Mutex<SchemaCache>,
}

impl Gateway {
    /// Adds the gateway's background work to `running`.
    pub fn start(broker: Broker, config: GatewayConfig, running: &mut Running) -> Result<Arc<Self>> {
        let GatewayConfig { internal_address, limits, tls, authenticates, follows_own_flag } = config;
        let images = broker.clone();
        let audit_trail = Arc::new(AuditTrail::of_broker(broker.id()));
        let authenticator =
            authenticates.then(|| Arc::new(Authenticator::new(move || images.image(), audit_trail.clone())));
        if let Some(authenticator) = &authenticator {
            running.spawn_until_shutdown(authenticator.clone().keep_keys_fresh());
        }
        let admission = Admission::new(limits, tls, authenticator, audit_trail);
        admission.limit_decompression();
        running.spawn_until_shutdown(admission.clone().evict_stalled());
        metrics::include_while(AdmissionCollector(broker.id(), admission.clone()), running);
        let metadata_client = broker.metadata().with_new_connections()?;
        let gateway = Arc::new(Self {
            mirrors: Mirrors::start(broker.clone(), metadata_client.clone(), running),
            share_partitions: SharePartitions::new(broker.clone(), running.shutdown().clone()),
            follows_own_flag,
            broker,
            admission,
            buckets: Buckets::default(),
            recent_clients: RecentClients::default(),
            told_ends: Default::default(),
            producing: AtomicUsize::new(0),
            metadata: metadata_client,
            last_check: LastCheck::default(),
            peers: Peers::default(),
            share_writes: CallStreams::default(),
            bulk_peers: Peers::default(),
            client: Client::builder(internal_address)
                .between_services()
                .request_timeout(METADATA_TIMEOUT)
                .build_unconnected()?,
            producer_ids: ProducerIds::default(),
            producers: Producers::default(),
            schemas: Default::default(),
            schema_cache: Default::default(),
        });
        running.spawn_until_shutdown(gateway.clone().follow_deleted_schemas());
        gateway.start_auditing(running);
        Ok(gateway)
    }

    /// The broker that this gateway runs in.
    pub fn broker_id(&self) -> NodeId {
        self.broker.id()
    }

    /// The cluster's metadata, as far as this broker has acted on it.
    pub fn image(&self) -> Arc<Image> {
        self.broker.image()
    }

    /// The mirrors, for a caller that has this right on the cluster.
    pub(crate) fn mirrors(&self, caller: &Caller, operation: Operation) -> Result<&Mirrors> {
        self.authorize(caller, operation, Resource::Cluster).map(|()| &*self.mirrors)
    }

    /// The mirrors' service for the internal port.
    pub fn mirror_peer_service(&self) -> MirrorPeerServiceServer<Mirrors> {
        self.mirrors.peer_service()
    }

    /// An SDK client whose calls are made in the caller's name.
    fn client_for(&self, caller: &Caller) -> Client {
        self.client.on_behalf_of(&caller.client_id, caller.metadata())
    }
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::InvalidRequest, message)
}

/// A peer that cannot be reached must not look to the client as if this broker could not be.
fn unreachable_as(code: ErrorCode, peer: impl std::fmt::Display) -> impl Fn(tonic::Status) -> Error {
    move |status| match Error::from(status) {
        error if error.code() == ErrorCode::Unavailable => {
            Error::new(code, format!("cannot reach {peer}: {error}"))
        }
        error => error,
    }
}
