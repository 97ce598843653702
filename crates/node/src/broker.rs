//! A broker's process: the broker service, its gateway, and both protocols on its listeners.

use std::sync::Arc;

use anabranch_api::internal::OidcSettings;
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_broker::{Broker, ReplicationServer, Storage};
use anabranch_cluster::Image;
use anabranch_gateway::admission::Limits;
use anabranch_gateway::{AdminPassword, ClientPort, Gateway, GatewayConfig, Network};
use anabranch_server::metrics::{self, Guard};
use anabranch_server::tls::Tls;
use anabranch_server::{Running, serve_internal_port};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::Published;

/// One named way for clients to reach a broker.
#[derive(Debug)]
pub struct Listener {
    pub name: String,
    /// The HOST:PORT that this listener's clients are told to use for this broker.
    pub advertised: String,
    pub sockets: Vec<TcpListener>,
    /// It is plaintext even if the others have TLS, for a client in this process. Passwords and ACLs still apply.
    pub skips_tls: bool,
    /// With it, `GET /advertise` on these sockets replaces `advertised`.
    pub published: Option<Published>,
}

/// What the client listeners ask of their clients.
#[derive(Clone, Debug)]
pub struct Access {
    pub tls: Option<Arc<Tls>>,
    /// Absent if anybody may do anything.
    pub authentication: Option<AdminPassword>,
    /// The provider that this broker asks the cluster to use.
    pub oidc: Option<OidcSettings>,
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
pub struct BrokerConfig {
    /// The addresses of the metadata nodes.
    pub metadata: Vec<String>,
    pub internal_socket: TcpListener,
    /// Where other services reach `internal_socket`.
    pub internal_address: String,
    pub listeners: Vec<Listener>,
    /// Empty if the broker has none.
    pub rack: Option<String>,
    pub access: Access,
}

/// Starts a broker with its listeners, and returns once it has joined the cluster and serves.
pub async fn start_broker(
    storage: Storage,
    config: BrokerConfig,
    shutdown: CancellationToken,
) -> Result<Running> {
    let BrokerConfig { metadata, internal_socket, internal_address, listeners, rack, access } = config;
    access.check(&listeners)?;
    let advertised = listeners.iter().map(|listener| (listener.name.clone(), listener.advertised.clone()));
    let config = anabranch_broker::Config {
        metadata,
        internal_address: internal_address.clone(),
        listeners: advertised.collect(),
        rack,
        authenticates: (!access.follows_own_flag).then_some(access.authentication.is_some()),
        oidc: access.oidc.clone(),
    };
    // The broker hands its partitions over first, and only then do its parts stop.
    let stop = CancellationToken::new();
    let mut running = Running::new(stop.clone());
    if access.authentication.is_some() {
        metrics::include_while(Guard::Starting, &mut running);
    }
    let broker = Broker::start(storage, config, &mut running).await?;
    if !access.follows_own_flag {
        explain_pending_provider(&broker.image(), access.oidc.as_ref());
    }
    let config = GatewayConfig {
        internal_address,
        limits: access.limits,
        tls: access.tls,
        authenticates: access.authentication.is_some(),
        follows_own_flag: access.follows_own_flag,
    };
    let gateway = Gateway::start(broker.clone(), config, &mut running)?;

    // Other brokers reach the public services here when they act for their own clients.
    let routes = anabranch_gateway::routes(&gateway, Network::Internal)
        .add_service(gateway.internal_service())
        .add_service(gateway.mirror_peer_service())
        .add_service(broker.partition_service())
        .add_service(broker.bucket_peer_service())
        .add_service(ReplicationServer(broker.clone()));
    running.spawn(serve_internal_port(internal_socket, routes, stop.clone()));
    if let Some(password) = access.authentication
        && let Err(error) = gateway.establish_admin(password).await
    {
        stop.cancel();
        return running.wait().await.and(Err(error));
    }
    for Listener { name, advertised, sockets, skips_tls, published } in listeners {
        let mapped = published.as_ref().map(Published::addresses).unwrap_or_default();
        let network = Network::Listener(name, mapped);
        let mut other = anabranch_kafka::protocol(gateway.clone(), network.clone());
        if let Some(published) = published {
            other = published.in_front_of(other, advertised);
        }
        let port = ClientPort::new(&gateway, network, other, skips_tls);
        for socket in sockets {
            running.spawn(port.clone().serve(socket, stop.clone()));
        }
    }
    running.spawn_until_shutdown(gateway.clone().keep_producer_ids());

    let mut whole = Running::new(shutdown.clone());
    whole.spawn(async move {
        if stop.run_until_cancelled(shutdown.cancelled()).await.is_some() {
            gateway.flush_audit_trail().await;
            broker.hand_over().await;
        }
        stop.cancel();
        running.wait().await
    });
    Ok(whole)
}

fn explain_pending_provider(image: &Image, own: Option<&OidcSettings>) {
    if image.security.oidc.as_deref() == own {
        return;
    }
    if image.cluster_version() < 2 {
        tracing::warn!("single sign-on needs cluster version 2; run `anabranch cluster raise-version 2`");
    } else {
        let present = image.security.oidc.as_ref().map_or("no provider", |settings| &settings.issuer);
        tracing::warn!(
            "this broker's --oidc-* flags count once every broker has the same; until then the cluster has {present}"
        );
    }
}
