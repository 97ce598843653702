//! What clients may ask, in the broker's process.
//!
//! `ops` has each operation once, with its caller, served here or forwarded to the service that owns it.
//! `grpc` is the public gRPC API over them. [`start`] runs a whole broker process.

mod grpc;
mod ops;

use std::collections::BTreeMap;
use std::sync::Arc;

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_broker::{Broker, ReplicationServer, Storage};
use anabranch_service::admission::{Admission, AdmissionSurvey, Authenticator, Limits};
use anabranch_service::tls::Tls;
use anabranch_service::{OtherProtocol, Port, Running, serve_grpc};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

pub use self::ops::*;

/// One named way for clients to reach a broker.
#[derive(Debug)]
pub struct Listener {
    pub name: String,
    /// The HOST:PORT that this listener's clients are told to use for this broker.
    pub advertised: String,
    pub sockets: Vec<TcpListener>,
    /// It is plaintext even if the others have TLS, for a client in this process. Passwords and ACLs still apply.
    pub skips_tls: bool,
}

/// What the client listeners ask of their clients.
#[derive(Clone, Debug)]
pub struct Access {
    pub tls: Option<Arc<Tls>>,
    /// Absent if anybody may do anything.
    pub authentication: Option<AdminPassword>,
    /// As in `dev`: the cluster neither refuses it for lack of authentication, nor comes to require that.
    pub follows_own_flag: bool,
    pub limits: Limits,
}

impl Access {
    fn check(&self, listeners: &[Listener]) -> Result<()> {
        let refused = |message| Err(Error::new(ErrorCode::InvalidRequest, message));
        if self.authentication.is_some() && !Tls::is_used_between_services() {
            return refused(
                "--auth needs mutual TLS between the services, or anybody could go round it; give every service \
                 --internal-tls-cert, --internal-tls-key and --internal-tls-ca",
            );
        }
        if self.tls.as_ref().is_some_and(|tls| tls.shares_an_authority_with_services()) {
            return refused(
                "--tls-client-ca and --internal-tls-ca share an authority, so clients could pass for services",
            );
        }
        let danger = match (&self.authentication, &self.tls) {
            (None, _) => {
                "without authentication, so whoever reaches it may read, write and delete anything; see --auth"
            }
            (Some(_), None) => {
                "without TLS, so passwords and records cross the network as they are; see --tls-cert"
            }
            (Some(_), Some(_)) => return Ok(()),
        };
        let addresses =
            listeners.iter().flat_map(|listener| &listener.sockets).flat_map(TcpListener::local_addr);
        for address in addresses.filter(|address| !address.ip().to_canonical().is_loopback()) {
            tracing::warn!("listening beyond loopback on {address} {danger}");
        }
        Ok(())
    }
}

#[derive(Debug)]
pub struct Config {
    /// The addresses of the metadata nodes.
    pub metadata: Vec<String>,
    pub internal_socket: TcpListener,
    /// Where other services reach `internal_socket`.
    pub internal_address: String,
    pub listeners: Vec<Listener>,
    /// Empty if the broker has none.
    pub rack: String,
    pub access: Access,
    /// Makes what serves a listener's clients that do not speak gRPC.
    pub other_protocol: fn(Arc<Gateway>, Network) -> Arc<dyn OtherProtocol>,
}

/// Starts a broker with its listeners, and returns once it has joined the cluster and serves.
pub async fn start(storage: Storage, config: Config, shutdown: CancellationToken) -> Result<Running> {
    let Config { metadata, internal_socket, internal_address, listeners, rack, access, other_protocol } =
        config;
    access.check(&listeners)?;
    let advertised: BTreeMap<_, _> =
        listeners.iter().map(|listener| (listener.name.clone(), listener.advertised.clone())).collect();
    let config = anabranch_broker::Config {
        metadata: metadata.clone(),
        internal_address: internal_address.clone(),
        listeners: advertised,
        rack,
        authenticates: (!access.follows_own_flag).then_some(access.authentication.is_some()),
    };
    // The broker hands its partitions over first, and only then do its parts stop.
    let stop = CancellationToken::new();
    let mut running = Running::new(stop.clone());
    let broker = Broker::start(storage, config, &mut running).await?;
    let images = broker.clone();
    let authenticator = access.authentication.is_some().then(|| Authenticator::new(move || images.image()));
    let admission = Admission::new(access.limits, access.tls, authenticator);
    admission.limit_decompression();
    let gateway = Arc::new(Gateway::new(
        broker.clone(),
        admission.clone(),
        &metadata,
        &internal_address,
        access.follows_own_flag,
    )?);
    running.spawn_until_shutdown(admission.clone().evict_stalled());
    anabranch_service::metrics::include_while(AdmissionSurvey(broker.id(), admission.clone()), &mut running);

    // Other brokers reach the public services here when they act for their own clients.
    let routes = grpc::routes(&gateway, Network::Internal)
        .add_service(broker.partition_service())
        .add_service(ReplicationServer(broker.clone()));
    running.spawn(serve_grpc(internal_socket, Port::Internal, routes, stop.clone()));
    if let Some(password) = access.authentication
        && let Err(error) = gateway.establish_admin(password).await
    {
        stop.cancel();
        return running.wait().await.and(Err(error));
    }
    let cluster_id: Arc<str> = broker.image().cluster_id().into();
    for Listener { name, sockets, skips_tls, .. } in listeners {
        let network = Network::Listener(name);
        let other = other_protocol(gateway.clone(), network.clone());
        let (port, routes) = (
            Port::Client {
                cluster_id: cluster_id.clone(),
                other,
                admission: admission.clone(),
                skips_tls,
                is_cut_off: broker.is_cut_off(),
            },
            grpc::routes(&gateway, network),
        );
        for socket in sockets {
            running.spawn(serve_grpc(socket, port.clone(), routes.clone(), stop.clone()));
        }
    }
    running.spawn_until_shutdown(gateway.keep_producer_ids());

    let mut whole = Running::new(shutdown.clone());
    whole.spawn(async move {
        if stop.run_until_cancelled(shutdown.cancelled()).await.is_some() {
            broker.hand_over().await;
        }
        stop.cancel();
        running.wait().await
    });
    Ok(whole)
}
