//! Moves a partition's replicas. The new ones are added first, and the old ones go once those are in sync.

use anabranch_api::v1::MoveReason;
use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_cluster::PartitionId;
use anabranch_cluster::image::Partition;

use super::leaders::{change_partition, remove_replica};
use super::operations::partition_at;
use super::placement::{self, ReplicaPlacer};
use super::topics::{INTERNAL_REPLICAS, INTERNAL_TOPICS};
use super::{Controller, Draft, auto_moves};

/// Who chose where a move goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// The controller, for a command such as `drain`.
    Controller,
    Operator,
    Automatic(MoveReason),
}

/// Starts a move to `target`, whose first broker is to lead, in place of any move in progress.
pub(super) fn start(draft: &mut Draft, key: PartitionId, target: &[NodeId]) -> Result<()> {
    start_as(draft, key, target, Origin::Controller)
}

/// As [`start`], for a partition that exists.
pub(super) fn start_as(draft: &mut Draft, key: PartitionId, target: &[NodeId], origin: Origin) -> Result<()> {
    placement::check_replicas(draft.image(), target)?;
    let pins = origin == Origin::Operator && draft.image().cluster_version() >= 2;
    if pins {
        let partition = partition_at(draft.image(), key).clone();
        auto_moves::yield_to_operator(draft, &partition, target);
    }
    change_partition(draft, key, |partition| {
        partition.is_pinned |= pins && !partition.target_replicas().eq(target.iter().copied());
        partition.move_reason =
            if let Origin::Automatic(reason) = origin { reason } else { MoveReason::Unspecified };
        let is_original =
            |id: &NodeId| partition.replicas.contains(id) && !partition.adding_replicas.contains(id);
        let adding: Vec<_> = target.iter().copied().filter(|id| !is_original(id)).collect();
        let mut removing: Vec<_> =
            partition.replicas.iter().copied().filter(|id| !target.contains(id)).collect();
        // A replica that an earlier move brought goes at once, unless records may depend on it.
        let is_spare = |id: &mut NodeId| {
            !is_original(id) && !partition.leader_candidates().any(|candidate| candidate == *id)
        };
        let spare: Vec<_> = removing.extract_if(.., is_spare).collect();
        spare.into_iter().for_each(|id| remove_replica(partition, id));
        // One that comes back may have deleted its log, or be about to, while the leader still has its reports.
        if partition.former_replicas.extract_if(.., |id| target.contains(id)).count() > 0 {
            partition.leader_epoch += 1;
        }
        partition.replicas = [target, &removing].concat();
        partition.adding_replicas = adding;
        partition.removing_replicas = removing;
        false
    });
    Ok(())
}

/// Turns a move in progress into one back to the replicas that the partition had before.
pub(super) fn cancel(draft: &mut Draft, key: PartitionId) -> Result<()> {
    cancel_as(draft, key, Origin::Controller)
}

pub(super) fn cancel_as(draft: &mut Draft, key: PartitionId, origin: Origin) -> Result<()> {
    let unknown = || Error::new(ErrorCode::UnknownTopic, "the topic no longer exists");
    let partition: &Partition =
        draft.image().topics.get(&key.topic).ok_or_else(unknown)?.partition(key.index)?;
    let original = partition.replicas.iter().copied().filter(|id| !partition.adding_replicas.contains(id));
    start_as(draft, key, &original.collect::<Vec<_>>(), origin)
}

impl Controller {
    /// Gives the internal topics more replicas as brokers arrive, up to three.
    pub(super) fn replicate_internal_topics(&self, draft: &mut Draft) {
        let wanted =
            draft.image().brokers.values().filter(|broker| !broker.draining).count().min(INTERNAL_REPLICAS);
        for name in INTERNAL_TOPICS {
            let Some(topic) = draft.image().topic(name).filter(|topic| topic.internal).cloned() else {
                continue;
            };
            let mut placer = None;
            for (index, partition) in
                topic.indexed().filter(|(_, one)| one.target_replicas().count() < wanted)
            {
                let placer = placer
                    .get_or_insert_with(|| ReplicaPlacer::new(draft, &self.replica_index, &topic.partitions));
                let target = placer.complete(partition.target_replicas().collect(), wanted);
                start(draft, PartitionId::new(topic.id, index), &target)
                    .expect("the placer chooses known brokers, each once");
            }
        }
    }
}
