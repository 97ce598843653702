//! Asks the peers for confirmations while the metadata service is silent, and tells when this broker is cut off.

use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::partition_service_client::PartitionServiceClient;
use anabranch_api::internal::{ConfirmLeadershipRequest, ConfirmLeadershipResponse, Role};
use anabranch_api::{NodeId, Result};
use anabranch_server::Peers;
use anabranch_transport::sized;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::Replicas;
use crate::errors::blocking;
use crate::replication::ticks;

const TICKS_PER_ROUND: u64 = 2;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// A process that was paused hears from nobody for a moment, and is not cut off.
const CUT_OFF_TICKS: u32 = 10;

/// Runs for good, and shows in `is_cut_off` whether clients are to be sent away.
pub(crate) async fn watch_peers(replicas: Arc<Replicas>, is_cut_off: watch::Sender<bool>) -> Result<()> {
    let channels = Peers::default();
    let mut calls = JoinSet::new();
    let mut ticks = ticks();
    let mut isolated_ticks = 0;
    for tick in 0_u64.. {
        ticks.tick().await;
        while calls.try_join_next().is_some() {}
        if tick.is_multiple_of(TICKS_PER_ROUND) && replicas.leader_lease.needs_confirmations() {
            let asking = replicas.clone();
            if let Some((request, peers)) = blocking(move || asking.confirmations_to_ask()).await? {
                for peer in peers {
                    calls.spawn(ask(replicas.clone(), channels.clone(), peer, request.clone()));
                }
            }
        }

        let Some(cause) = replicas.cut_off_cause() else {
            isolated_ticks = 0;
            if is_cut_off.send_if_modified(std::mem::take) {
                tracing::info!("broker {} is no longer cut off, and takes clients again", replicas.id());
            }
            continue;
        };
        isolated_ticks = u32::saturating_add(isolated_ticks, 1);
        if isolated_ticks == CUT_OFF_TICKS {
            tracing::error!("broker {} {cause}, so it closes its clients' connections", replicas.id());
            is_cut_off.send_replace(true);
        }
    }
    Ok(())
}

async fn ask(replicas: Arc<Replicas>, channels: Peers, peer: NodeId, request: ConfirmLeadershipRequest) {
    let image = replicas.image();
    let details = image.live_node(Role::Broker, peer);
    let Some(channel) = details.and_then(|details| channels.channel(&details.internal_address).ok()) else {
        return;
    };
    let sent_ms = replicas.clock.steady_ms();
    let mut stub = sized!(PartitionServiceClient::new(channel));
    let response = match timeout(ANSWER_TIMEOUT, stub.confirm_leadership(request)).await {
        Ok(Ok(response)) => response.into_inner(),
        // During an upgrade, a broker of the first release can show only that it is within reach.
        Ok(Err(status)) if status.code() == tonic::Code::Unimplemented => {
            ConfirmLeadershipResponse::default()
        }
        Ok(Err(_)) | Err(_) => return,
    };
    replicas.record_confirmation(peer, sent_ms, response);
}
