//! What clients may ask, in the broker's process.
//!
//! `ops` has each operation once, with its caller, served here or forwarded to the service that owns it.
//! `grpc` is the public gRPC API over them. [`start`] runs a whole broker process.

mod grpc;
mod ops;

use std::collections::BTreeMap;
use std::sync::Arc;

use anabranch_api::Result;
use anabranch_broker::{Broker, Storage};
use anabranch_service::{Port, Running, serve_grpc};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use self::ops::{Gateway, Network};

/// One named way for clients to reach a broker.
#[derive(Debug)]
pub struct Listener {
    pub name: String,
    /// The HOST:PORT that this listener's clients are told to use for this broker.
    pub advertised: String,
    pub sockets: Vec<TcpListener>,
}

#[derive(Debug)]
pub struct Config {
    /// The addresses of the metadata nodes.
    pub metadata: Vec<String>,
    pub internal_socket: TcpListener,
    /// Where other services reach `internal_socket`.
    pub internal_address: String,
    pub listeners: Vec<Listener>,
}

/// Starts a broker with its listeners, and returns once it has joined the cluster and serves.
pub async fn start(storage: Storage, config: Config, shutdown: CancellationToken) -> Result<Running> {
    let Config { metadata, internal_socket, internal_address, listeners } = config;
    let advertised: BTreeMap<_, _> =
        listeners.iter().map(|listener| (listener.name.clone(), listener.advertised.clone())).collect();
    let config = anabranch_broker::Config {
        metadata: metadata.clone(),
        internal_address: internal_address.clone(),
        listeners: advertised,
    };
    let mut running = Running::new(shutdown.clone());
    let broker = Broker::start(storage, config, &mut running).await?;
    let gateway = Arc::new(Gateway::new(broker.clone(), &metadata, &internal_address)?);

    // Other brokers reach the public services here when they act for their own clients.
    let routes = grpc::routes(&gateway, Network::Internal).add_service(broker.partition_service());
    running.spawn(serve_grpc(internal_socket, Port::Internal, routes, shutdown.clone()));
    let cluster_id: Arc<str> = broker.image().cluster_id().into();
    for Listener { name, sockets, .. } in listeners {
        let routes = grpc::routes(&gateway, Network::Listener(name));
        for socket in sockets {
            running.spawn(serve_grpc(
                socket,
                Port::Client { cluster_id: cluster_id.clone() },
                routes.clone(),
                shutdown.clone(),
            ));
        }
    }
    Ok(running)
}
