//! Whether this broker can still be sure of what it leads.
//!
//! An answered heartbeat shows that its session lasts for a while yet. Without one, it may have been replaced, and
//! serves a partition only while every replica that could have taken over confirms that none has.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use anabranch_api::NodeId;
use anabranch_api::internal::ConfirmLeadershipResponse;
use anabranch_cluster::PartitionId;
use anabranch_record::LeaderEpoch;
use anabranch_server::clock::Clock;
use parking_lot::RwLock;

/// A session ends after six heartbeats are missed, so an answer counts for less than that.
const LEASE_HEARTBEATS: i64 = 5;
/// Peers are asked before the lease ends, so that a healthy partition never stops.
const SPARE_HEARTBEATS: i64 = 3;

#[derive(Debug)]
pub(crate) struct LeaderLease {
    clock: Arc<Clock>,
    heartbeat_interval_ms: AtomicI64,
    /// By the steady clock.
    lease_until_ms: AtomicI64,
    peers: RwLock<BTreeMap<NodeId, Confirmation>>,
}

/// A peer's last answer.
#[derive(Debug)]
struct Confirmation {
    until_ms: i64,
    session_has_ended: bool,
    /// The leader epochs in which it follows this broker. Absent if it knows of no change at all.
    followed: Option<BTreeMap<PartitionId, i32>>,
}

impl LeaderLease {
    pub(crate) fn new(clock: Arc<Clock>) -> Self {
        Self {
            clock,
            heartbeat_interval_ms: AtomicI64::new(0),
            lease_until_ms: AtomicI64::new(0),
            peers: RwLock::default(),
        }
    }

    pub(crate) fn begin_session(&self, heartbeat_interval_ms: u32) {
        self.heartbeat_interval_ms.store(heartbeat_interval_ms.into(), Relaxed);
        self.peers.write().clear();
        self.renew(self.clock.steady_ms());
    }

    fn heartbeats_ms(&self, count: i64) -> i64 {
        count * self.heartbeat_interval_ms.load(Relaxed)
    }

    /// The metadata service has answered a heartbeat that was sent at this time.
    pub(crate) fn renew(&self, sent_ms: i64) {
        self.lease_until_ms.fetch_max(sent_ms + self.heartbeats_ms(LEASE_HEARTBEATS), Relaxed);
    }

    /// A peer has answered a question that was sent at this time.
    pub(crate) fn record_confirmation(
        &self,
        peer: NodeId,
        sent_ms: i64,
        response: ConfirmLeadershipResponse,
    ) {
        let until_ms = sent_ms + self.heartbeats_ms(LEASE_HEARTBEATS);
        let session_has_ended = response.newer.as_ref().is_some_and(|newer| newer.session_has_ended);
        let followed = response.newer.map(|newer| {
            let followed = newer.followed.into_iter();
            followed.filter_map(|one| Some((one.partition.try_into().ok()?, one.leader_epoch))).collect()
        });
        let mut peers = self.peers.write();
        if peers.get(&peer).is_none_or(|earlier| earlier.until_ms <= until_ms) {
            peers.insert(peer, Confirmation { until_ms, session_has_ended, followed });
        }
    }

    pub(crate) fn reaches_metadata(&self) -> bool {
        self.clock.steady_ms() < self.lease_until_ms.load(Relaxed)
    }

    pub(crate) fn needs_confirmations(&self) -> bool {
        self.clock.steady_ms() + self.heartbeats_ms(SPARE_HEARTBEATS) >= self.lease_until_ms.load(Relaxed)
    }

    /// The first of a leader's possible successors that may have taken over, for all that this broker knows.
    pub(crate) fn first_unconfirmed(
        &self,
        id: PartitionId,
        epoch: LeaderEpoch,
        mut successors: impl Iterator<Item = NodeId>,
    ) -> Option<NodeId> {
        if self.reaches_metadata() {
            return None;
        }
        let now_ms = self.clock.steady_ms();
        let confirms = |answer: &Confirmation| {
            let follows = |followed: &BTreeMap<_, _>| followed.get(&id) == Some(&epoch.0);
            now_ms < answer.until_ms && answer.followed.as_ref().is_none_or(follows)
        };
        let peers = self.peers.read();
        successors.find(|successor| !peers.get(successor).is_some_and(confirms))
    }

    /// Why the metadata that this broker has would mislead its clients, if it has peers and that is so.
    pub(crate) fn cut_off_cause(&self) -> Option<&'static str> {
        if self.reaches_metadata() {
            return None;
        }
        let now_ms = self.clock.steady_ms();
        let peers = self.peers.read();
        let mut recent = peers.values().filter(|answer| now_ms < answer.until_ms).peekable();
        if recent.peek().is_none() {
            Some("reaches neither the metadata service nor any other broker")
        } else if recent.any(|answer| answer.session_has_ended) {
            Some("cannot reach the metadata service, which has ended its session")
        } else {
            None
        }
    }
}
