//! A broker with one partition, for tests.

use std::sync::Arc;

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{Change, Delta, Node, PartitionInfo, Role, TopicInfo};
use anabranch_api::{NodeId, TopicId};
use anabranch_cluster::{Image, PartitionId};
use anabranch_log::{AppendContext, MemoryDisk, Store, StoreOptions};
use anabranch_record::{BatchBuilder, Compression, LeaderEpoch, Limits, validate};

use super::{Replicas, Setup};

pub(super) const ID: PartitionId = PartitionId::new(TopicId([1; 16]), 0);

/// Broker 1, with one record in its replica of [`ID`].
pub(super) fn broker_with_a_record(disk: &MemoryDisk, partition: PartitionInfo) -> Replicas {
    let store = Store::open(Arc::new(disk.clone()), "/logs", StoreOptions::default()).unwrap();
    let setup = Setup {
        writers: 1,
        clock: Arc::default(),
        min_free_bytes: 0,
        reserve: None,
        stored_version: None,
        journal_salt: 0,
    };
    let replicas = Replicas::new(NodeId(1), store, setup);
    replicas.set_session(Some(1));
    let node = Node { role: Role::Broker.into(), id: 1, epoch: 1, live: true, ..Node::default() };
    let topic = TopicInfo { id: ID.topic.to_bytes(), name: "orders".into(), ..TopicInfo::default() };
    apply(&replicas, vec![Kind::Node(node), Kind::Topic(topic), Kind::Partition(partition)]);

    let mut builder = BatchBuilder::with_capacity(0);
    builder.push(0, None, Some(b"perhaps the last copy"), &[]);
    let batch = validate(builder.finish(Compression::None, None), &Limits::default()).unwrap();
    let context = AppendContext { leader_epoch: LeaderEpoch(0), now_ms: 0, writer_epoch: None };
    replicas.get(ID).unwrap().log.append(&[batch], context).remove(0).unwrap();
    replicas
}

/// [`ID`], with broker 1 as its only replica.
pub(super) fn sole_replica() -> PartitionInfo {
    PartitionInfo {
        topic_id: ID.topic.to_bytes(),
        replicas: vec![1],
        in_sync_replicas: vec![1],
        leader: Some(1),
        ..PartitionInfo::default()
    }
}

pub(super) fn apply(replicas: &Replicas, kinds: Vec<Kind>) {
    let mut image = Image::clone(&replicas.image());
    let changes = kinds.into_iter().map(|kind| Change { change: Some(kind) }).collect();
    image.apply(&Delta { version: image.version + 1, changes }).unwrap();
    replicas.apply(Arc::new(image));
    replicas.delete_data().unwrap();
}
