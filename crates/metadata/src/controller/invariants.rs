//! What must hold of every change that the controller makes, whichever handler makes it.

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{ClusterInfo, Node, PartitionInfo, Role, Shard};
use anabranch_api::{NodeId, TopicId};
use anabranch_cluster::{Image, PartitionId};

use super::Member;

/// Panics if `change` must not follow `image`.
pub(super) fn check(image: &Image, change: &Kind) {
    match change {
        Kind::Cluster(cluster) => check_cluster(image, cluster),
        Kind::Node(node) => check_node(image, node),
        Kind::Partition(partition) => check_partition(image, partition),
        Kind::Shard(shard) => check_shard(image, shard),
        Kind::Topic(topic) => {
            let namesake = image.topic(&topic.name).map(|namesake| namesake.id.to_bytes());
            assert!(namesake.is_none_or(|id| id == topic.id), "two topics are named {:?}", topic.name);
        }
        Kind::NextProducerId(next) => {
            assert!(*next >= image.next_producer_id, "producer ids from {next} on would be given out twice");
        }
        Kind::NextCoordinatorId(next) => {
            assert!(
                *next >= image.next_coordinator_id,
                "coordinator ids from {next} on would be given out twice"
            );
        }
        _ => {}
    }
}

fn check_cluster(image: &Image, cluster: &ClusterInfo) {
    let Some(old) = &image.cluster else { return };
    assert_eq!(cluster.cluster_id, old.cluster_id, "a cluster keeps its id");
    assert!(cluster.cluster_version >= old.cluster_version, "the cluster's version never goes back");
    assert!(
        [0, old.restoring_since].contains(&cluster.restoring_since),
        "a restore begins only as a cluster is founded"
    );
}

fn check_node(image: &Image, node: &Node) {
    let member = Member::of(node);
    let old = member.find(image);
    let continues_session = old.is_some_and(|old| old.live && old.epoch == node.epoch);
    let begins_session = node.epoch == image.version + 1;
    assert!(!node.live || continues_session || begins_session, "an ended session of {member} would be live");
}

fn check_partition(image: &Image, new: &PartitionInfo) {
    assert!(!new.replicas.is_empty(), "a partition has a replica: {new:?}");
    let topic = TopicId::try_from(&new.topic_id).ok().and_then(|id| image.topics.get(&id));
    let Some(old) = topic.and_then(|topic| topic.partitions.get(new.index as usize)) else { return };
    assert!(new.leader_epoch >= old.leader_epoch, "the leader epoch goes back from {old:?} to {new:?}");
    assert!(
        new.partition_epoch >= old.partition_epoch,
        "the partition epoch goes back from {old:?} to {new:?}"
    );
}

fn check_shard(image: &Image, new: &Shard) {
    let is_live = |id| image.live_node(Role::Coordinator, NodeId(id)).is_some();
    assert!(new.coordinator.is_none_or(is_live), "a shard goes to a live coordinator: {new:?}");
    let old = TopicId::try_from(&new.topic_id)
        .ok()
        .and_then(|id| image.shards.get(&PartitionId::new(id, new.partition)));
    assert!(old.is_none_or(|old| new.epoch > old.epoch), "a shard changes only in a new epoch: {new:?}");
}
