//! Which replica serves a consumer that names its rack (KIP-392).

use std::sync::Arc;

use anabranch_api::NodeId;
use anabranch_cluster::Image;
use anabranch_record::{LeaderEpoch, Offset};

use super::{LogOffsets, ReadSource};
use crate::inbox::Wakers;
use crate::partition::Leader;

/// `--rack` takes no longer name.
const MAX_RACK_BYTES: usize = 255;

/// Where a consumer is, as one broker sees it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Locality {
    /// Only a leader serves it.
    #[default]
    Unknown,
    /// This broker serves it as a follower too.
    SameRack,
    /// A leader sends it to a follower in this rack, if there is one.
    OtherRack(Arc<str>),
}

impl Locality {
    /// Below cluster version 2 a follower may be of a release that serves no consumer.
    pub fn of(image: &Image, broker: NodeId, rack: &str) -> Self {
        let own_rack = image.rack_of(broker);
        if rack.is_empty()
            || rack.len() > MAX_RACK_BYTES
            || own_rack.is_empty()
            || image.cluster_version() < 2
        {
            Self::Unknown
        } else if rack == own_rack {
            Self::SameRack
        } else {
            Self::OtherRack(rack.into())
        }
    }
}

impl ReadSource {
    /// The follower from which this leader's consumer should read at `offset`, and the leader's own offsets. An offset
    /// that is out of range, or not committed, stays with the leader.
    pub fn preferred_read_replica(&self, image: &Image, offset: Offset) -> Option<(NodeId, LogOffsets)> {
        let Locality::OtherRack(rack) = &self.locality else { return None };
        let choose = |leader: &Leader| {
            let is_leaving = |id: &NodeId| leader.leader_and_isr().partition.removing_replicas.contains(id);
            leader.read_replicas().filter(|id| image.rack_of(*id) == &**rack).min_by_key(is_leaving)
        };
        let replica = self.partition.as_leader(choose)??;
        let leading = self.serving().ok()?;
        let offsets = self.offsets(leading.high_watermark);
        let is_committed = (offsets.log_start_offset..=offsets.high_watermark).contains(&offset);
        if !is_committed || !leading.has_current_high_watermark || leading.config.mirrored().is_some() {
            return None;
        }
        self.partition.note_consumers_on_followers(&mut Wakers::default());
        Some((replica, offsets))
    }

    /// Whether this replica's log has `epoch` up to `offset`, so that a client which read it there has not diverged.
    pub fn has_epoch_until(&self, epoch: LeaderEpoch, offset: Offset) -> bool {
        self.partition
            .log
            .end_offset_for_epoch(epoch)
            .is_some_and(|(found, end)| found == epoch && end >= offset)
    }
}
