//! What one broker does for followers' consumers, and for a replica that has moved away.

use std::task::{Context, Waker};

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{
    BrokerSession, FollowerReport, FollowerSubscription, PartitionInfo, ReplicateRequest,
};
use anabranch_log::MemoryDisk;

use super::testing::{ID, apply, broker_with_a_record, sole_replica};
use super::*;
use crate::{Feed, log_id};

/// The high watermark in the last of the shipments that a request leads to, with no tick.
fn answer(feed: &mut Feed, request: ReplicateRequest) -> Option<i64> {
    feed.receive(request).unwrap();
    let mut shipments = Vec::new();
    while feed.poll_ready(&Context::from_waker(Waker::noop())).is_ready() {
        shipments.extend(feed.ship().into_iter().flat_map(|response| response.shipments));
    }
    shipments.last().map(|last| last.high_watermark)
}

#[test]
fn a_new_high_watermark_is_shipped_at_once_only_if_a_follower_has_consumers() {
    for has_consumers in [false, true] {
        let partition =
            PartitionInfo { replicas: vec![1, 2], in_sync_replicas: vec![1, 2], ..sole_replica() };
        let replicas = Arc::new(broker_with_a_record(&MemoryDisk::new(), partition));
        replicas.queue_syncs(replicas.all());
        assert!(SyncKind::ALL.into_iter().all(|kind| replicas.sync_queued(kind, drop)));
        let mut feed = Feed::new(replicas, BrokerSession { id: 2, epoch: 1 });
        let subscriptions = vec![FollowerSubscription { partition: Some(ID.into()), ..Default::default() }];
        assert_eq!(answer(&mut feed, ReplicateRequest { subscriptions, ..Default::default() }), Some(0));

        let report = |synced_offset| {
            let report =
                FollowerReport { received_offset: 1, synced_offset, has_consumers, ..Default::default() };
            ReplicateRequest { reports: vec![report], ..Default::default() }
        };
        assert_eq!(answer(&mut feed, report(0)), None);
        assert_eq!(answer(&mut feed, report(1)), has_consumers.then_some(1));
    }
}

#[test]
fn a_former_replica_keeps_its_log_until_the_partition_has_a_leader() {
    let replicas = broker_with_a_record(&MemoryDisk::new(), sole_replica());
    let offline = PartitionInfo {
        topic_id: ID.topic.to_bytes(),
        replicas: vec![2],
        former_replicas: vec![1],
        ..Default::default()
    };
    apply(&replicas, vec![Kind::Partition(offline.clone())]);
    assert!(replicas.store.get(log_id(ID)).is_some());
    let online = PartitionInfo { leader: Some(2), in_sync_replicas: vec![2], ..offline };
    apply(&replicas, vec![Kind::Partition(online)]);
    assert!(replicas.store.get(log_id(ID)).is_none());
}
