//! One look at every partition: what is moving, and whether anything is wrong besides brokers that are down.

use anabranch_api::NodeId;
use anabranch_api::v1::MoveReason;
use anabranch_cluster::{Image, PartitionId};

use crate::controller::operations::partition_at;
use crate::controller::reports::Reports;
use crate::controller::{Draft, moves};

#[derive(Clone, Debug)]
pub(super) struct Survey {
    /// What automatic moves must wait for, if anything.
    pub(super) trouble: Option<String>,
    moving: Vec<(PartitionId, MoveReason)>,
}

impl Survey {
    pub(super) fn of(image: &Image, reports: &Reports, silent_metadata_node: Option<NodeId>) -> Self {
        let mut trouble = if image.is_restoring() || image.bucket_restore().is_some() {
            Some("the restore to be finished".to_owned())
        } else if let Some(id) = silent_metadata_node {
            Some(format!("metadata node {id}, which does not answer"))
        } else if image.coordinators.is_empty() {
            Some("a coordinator to run".to_owned())
        } else {
            reports.problems().next().map(|problem| format!("the end of a problem of {problem}"))
        };
        // A replica on such a broker may be in any zone, so a move could put a second one there.
        let has_racks = image.brokers.keys().any(|id| !image.rack_of(*id).is_empty());
        let lacks_rack = |id: &&NodeId| {
            has_racks
                && image.rack_of(**id).is_empty()
                && image.brokers.get(*id).is_some_and(|broker| broker.live)
        };
        let mut moving = Vec::new();
        for topic in image.topics.values() {
            for (index, partition) in topic.indexed() {
                if partition.is_moving() {
                    moving.push((PartitionId::new(topic.id, index), partition.move_reason));
                }
                if trouble.is_none()
                    && let Some(id) = partition.replicas.iter().find(lacks_rack)
                {
                    trouble = Some(format!("broker {id} to be given a rack, as others have"));
                }
                let lags = |id: &&NodeId| {
                    !partition.in_sync_replicas.contains(id)
                        && !partition.adding_replicas.contains(id)
                        && image.brokers.get(*id).is_some_and(|broker| broker.live)
                };
                if trouble.is_none()
                    && let Some(id) = partition.replicas.iter().find(lags)
                {
                    // Whoever may describe the cluster is shown the names of its ailing partitions anyway.
                    trouble = Some(format!("broker {id} to be in sync on {}-{index}", topic.name));
                }
            }
        }
        Self { trouble, moving }
    }

    pub(super) fn count(&self, reason: MoveReason) -> usize {
        self.moving.iter().filter(|(_, other)| *other == reason).count()
    }

    /// What balancing waits for, so that it plans on a placement that stands still.
    pub(super) fn other_moves(&self) -> Option<String> {
        (self.count(MoveReason::Balance) < self.moving.len()).then(|| "the other moves to finish".to_owned())
    }

    /// Cancels the automatic moves that bring a replica to a broker which cannot take it.
    pub(super) fn withdraw_moves_to(&self, draft: &mut Draft, broker: NodeId) {
        for (id, _) in self.moving.iter().filter(|(_, reason)| *reason != MoveReason::Unspecified) {
            if partition_at(draft.image(), *id).adding_replicas.contains(&broker) {
                moves::cancel(draft, *id).expect("a partition can go back to the replicas that it has");
            }
        }
    }
}
