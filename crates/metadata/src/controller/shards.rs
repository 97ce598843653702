//! Gives each partition of the topics of groups and transactions to one live coordinator, under rising epochs.

use anabranch_api::NodeId;
use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{self, Role};
use anabranch_cluster::{Image, PartitionId, names};

use super::sessions::live_ids;
use super::{Draft, placement};

/// Spreads each of the two over the live coordinators, moving as little as it can.
pub(super) fn reassign(draft: &mut Draft) {
    let live = live_ids(draft.image(), Role::Coordinator);
    for name in [names::OFFSETS_TOPIC, names::TRANSACTIONS_TOPIC] {
        let Some(topic) = draft.image().topic(name).cloned() else { continue };
        let owners: Vec<_> = topic
            .indexed()
            .map(|(index, _)| owner(draft.image(), PartitionId::new(topic.id, index)))
            .collect();
        for (index, next) in (0..).zip(placement::spread(&owners, &live)) {
            if owner(draft.image(), PartitionId::new(topic.id, index)) != next {
                assign(draft, PartitionId::new(topic.id, index), next);
            }
        }
    }
}

/// Gives a coordinator that registered again new epochs, which fence its predecessor.
pub(super) fn renew(draft: &mut Draft, coordinator: NodeId) {
    let held = draft.image().shards.iter().filter(|(_, shard)| shard.coordinator == Some(coordinator));
    for shard in held.map(|(&shard, _)| shard).collect::<Vec<_>>() {
        assign(draft, shard, Some(coordinator));
    }
}

fn owner(image: &Image, shard: PartitionId) -> Option<NodeId> {
    image.shards.get(&shard)?.coordinator
}

fn assign(draft: &mut Draft, id: PartitionId, coordinator: Option<NodeId>) {
    let epoch = draft.image().shards.get(&id).map_or(0, |shard| shard.epoch) + 1;
    let coordinator = coordinator.map(|id| id.0);
    draft.push(Kind::Shard(internal::Shard {
        topic_id: id.topic.to_bytes(),
        partition: id.index,
        coordinator,
        epoch,
    }));
}
