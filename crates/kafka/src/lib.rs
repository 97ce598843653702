//! Kafka's wire protocol, on a broker's client port. It only translates: what a request means is in the gateway
//! and the services behind it. `docs/use/kafka-clients.md` lists what is served.
//!
//! `connection` reads requests and writes responses, `apis` is the table of what may be asked, and `shape` checks a
//! request before it is decoded. The other modules each hold some rows of that table.

mod acls;
mod apis;
mod call;
mod cluster;
mod configs;
mod connection;
mod encoder;
mod errors;
mod features;
mod fetch;
mod frames;
mod groups;
mod log_dirs;
mod metrics;
mod offsets;
mod output;
mod produce;
mod quorum;
mod quotas;
mod replicas;
mod sasl;
mod shape;
mod share;
mod topics;
mod transactions;
mod users;

use std::sync::Arc;

use anabranch_gateway::{Gateway, LoggedIn, Network, OtherConnection, OtherProtocol};
use futures_util::future::BoxFuture;

#[derive(Debug)]
struct Kafka {
    gateway: Arc<Gateway>,
    network: Network,
    share_sessions: Arc<share::Sessions>,
}

/// What serves Kafka's clients on one listener.
pub fn protocol(gateway: Arc<Gateway>, network: Network) -> Arc<dyn OtherProtocol> {
    Arc::new(Kafka { gateway, network, share_sessions: Arc::default() })
}

impl OtherProtocol for Kafka {
    fn serve(&self, connection: OtherConnection) -> BoxFuture<'static, Option<LoggedIn>> {
        Box::pin(connection::serve(
            self.gateway.clone(),
            self.network.clone(),
            self.share_sessions.clone(),
            connection,
        ))
    }
}
