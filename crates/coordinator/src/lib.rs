//! The coordinator service: consumer groups, their offsets, and transactions. It keeps no file; its state is in
//! `__consumer_offsets` and `__transaction_state`, on the brokers.
//!
//! `shard` is the state machine for one partition of the first, `store` its records, and `assignor` the rule for who
//! reads what. `transactions` is the state machine for one partition of the second. None of them does I/O. `shell`
//! drives them from gRPC, the metadata and the clock.

mod assignor;
mod batches;
mod lag_history;
mod limits;
mod model;
mod shard;
mod shell;
mod store;
mod subscription;
mod transactions;

use anabranch_api::internal::Role;
use anabranch_api::{NodeId, Result};
use anabranch_server::{Membership, Registration, Running, serve_internal_port};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

/// The shards without their shell, for the simulator.
pub mod machine {
    pub use crate::batches::{Backlog, Replayed, claim, replay_batches};
    pub use crate::model::{PartitionOffsets, Settings, StreamId, Time};
    pub use crate::shard::{Errand, Joiner, Notice, Replay, RuleCheck, Shard, Show, Survey};
    pub use crate::store::Record;
    pub use crate::transactions::{Delivery, TransactionReplay, Transactions};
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

/// Joins the cluster, for as long as that takes, and serves on `listener` until `shutdown`.
pub async fn start(config: Config, listener: TcpListener, shutdown: CancellationToken) -> Result<Running> {
    let mut running = Running::new(shutdown.clone());
    let Config { id, metadata, internal_address, initial_rebalance_delay_ms } = config;
    let registration =
        Registration { role: Role::Coordinator, id, internal_address, ..Registration::default() };
    let clock = registration.clock.clone();
    let membership = Membership::join(&metadata, registration, &mut running).await?;
    let settings = model::Settings { initial_rebalance_delay_ms: initial_rebalance_delay_ms.into() };
    let supervisor = shell::Supervisor::new(membership.id(), settings, clock, membership.metadata().clone());
    shell::guard_metrics(&membership, &mut running);
    running.spawn(serve_internal_port(listener, supervisor.routes(), shutdown));
    running.spawn_until_shutdown(supervisor.follow(membership));
    Ok(running)
}
