//! The coordinator service: consumer groups and their offsets. It keeps no file; its state is in
//! `__consumer_offsets`, on the brokers.
//!
//! `shard` is the state machine for one partition of that topic, `store` its records, and `assignor` the rule
//! for who reads what. None of them does I/O. `shell` drives them from gRPC, the metadata and the clock.

mod assignor;
mod batches;
mod limits;
mod model;
mod shard;
mod shell;
mod store;
mod subscription;

use anabranch_api::internal::Role;
use anabranch_api::{NodeId, Result};
use anabranch_service::{Membership, Port, Registration, Running, serve_grpc};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

/// One shard without its shell, for the simulator.
pub mod machine {
    pub use crate::batches::{Backlog, claim, replay_batches};
    pub use crate::model::{Settings, StreamId, Time};
    pub use crate::shard::{Joiner, Notice, Replay, Shard};
    pub use crate::store::Record;
}

#[derive(Clone, Debug)]
pub struct Config {
    /// Without one, the cluster chooses.
    pub id: Option<NodeId>,
    /// The addresses of the metadata nodes.
    pub metadata: Vec<String>,
    /// Where brokers reach the listener.
    pub internal_address: String,
    /// How long an empty classic group waits for more members before its first rebalance.
    pub initial_rebalance_delay_ms: u32,
}

/// Joins the cluster, for as long as that takes, and serves groups on `listener` until `shutdown`.
pub async fn start(config: Config, listener: TcpListener, shutdown: CancellationToken) -> Result<Running> {
    let mut running = Running::new(shutdown.clone());
    let Config { id, metadata, internal_address, initial_rebalance_delay_ms } = config;
    let registration =
        Registration { role: Role::Coordinator, id, internal_address, ..Registration::default() };
    let membership = Membership::join(&metadata, registration, &mut running).await?;
    let settings = model::Settings { initial_rebalance_delay_ms: initial_rebalance_delay_ms.into() };
    let supervisor = shell::Supervisor::new(membership.id(), settings);
    running.spawn(serve_grpc(listener, Port::Internal, supervisor.routes(), shutdown));
    running.spawn_until_shutdown(supervisor.follow(membership));
    Ok(running)
}
