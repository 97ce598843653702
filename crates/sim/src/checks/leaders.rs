//! The leaders: one whose session has ended stops serving soon after its successor begins, even if it never hears.

use std::collections::BTreeMap;

use anabranch_api::NodeId;
use anabranch_api::internal::Inspection;
use anabranch_api::internal::inspection::Query;
use anabranch_cluster::PartitionId;

use crate::broker::Broker;
use crate::cases::Case;
use crate::metadata::Metadata;
use crate::net::Net;

/// The session timeout.
const MAX_OVERLAP_MS: u64 = 3000;

#[derive(Debug, Default)]
pub(crate) struct Leaders {
    /// When each leader epoch of each partition was first seen serving, and on which broker.
    began: BTreeMap<(PartitionId, i32), (u64, NodeId)>,
    /// When each session was first seen to have ended.
    ended_ms: BTreeMap<u64, u64>,
    last_quorum_ms: u64,
}

impl Leaders {
    /// Looks at a broker that has just had a tick.
    pub(crate) fn observe(
        &mut self,
        net: &mut Net,
        broker: &Broker,
        metadata: &Metadata,
        partitions: &[PartitionId],
    ) {
        if metadata.has_quorum() {
            self.last_quorum_ms = net.now_ms;
        }
        let Some(process) = &broker.process else { return };
        let own_id = process.replicas.id();
        let session = process.session.epoch;
        if !metadata.image.is_current(own_id, session) {
            self.ended_ms.entry(session).or_insert(net.now_ms);
        }
        let now_ms = net.now_ms;
        let is_long_ago = |at_ms: u64| now_ms > at_ms + MAX_OVERLAP_MS;
        for &id in partitions {
            let Some(state) = process.led(id) else { continue };
            let inspection =
                Inspection { lane: None, partition: Some(id.into()), query: Some(Query::Earliest(true)) };
            let serves = process.replicas.inspect(inspection).is_ok();
            let mut later = self.began.range((id, state.leader_epoch + 1)..=(id, i32::MAX));
            let is_replaced = later
                .any(|(_, (began_ms, leader))| *leader != own_id && is_long_ago(*began_ms))
                && self.ended_ms.get(&session).is_some_and(|at_ms| is_long_ago(*at_ms));
            if is_replaced {
                assert!(!serves, "broker {own_id} still serves {id:?} in epoch {}", state.leader_epoch);
                net.reach(Case::ReplacedLeaderStopped);
            }
            if serves {
                self.began.entry((id, state.leader_epoch)).or_insert((now_ms, own_id));
            }
            if serves && is_long_ago(self.last_quorum_ms) && state.in_sync_replicas.len() > 1 {
                net.reach(Case::LeaderConfirmedByPeers);
            }
            if serves && broker.clock.error_ms() > 0 {
                net.reach(Case::LeaderClockAhead);
            }
            let present = &metadata.image.topics[&id.topic].partitions[id.index as usize];
            if broker.has_full_disk
                && state.replicas[0] == own_id
                && present.leader != state.leader
                && present.in_sync_replicas.contains(&own_id)
            {
                net.reach(Case::FullLeaderHandedOver);
            }
        }
    }
}
