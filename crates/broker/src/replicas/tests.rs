//! What one broker does for followers' consumers, and for a replica that has moved away.

use std::task::{Context, Waker};

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{
    BrokerSession, FollowerReport, FollowerSubscription, PartitionInfo, ReplicateRequest, ReplicateResponse,
    Shipment,
};
use anabranch_log::MemoryDisk;
use anabranch_record::{BatchBuilder, BatchHeader, Compression, HEADER_LEN, LeaderEpoch, Offset};

use super::testing::{ID, apply, broker_with_a_record, sole_replica};
use super::*;
use crate::{Feed, Follow, log_id};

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

/// Broker 1 as a follower whose log ends at offset 1, with its leader's end of the stream played by the test.
struct Follower {
    replicas: Arc<Replicas>,
    follow: Follow,
    subscription: u64,
}

impl Follower {
    fn start() -> Self {
        let both = vec![1, 2];
        let led_by_2 = PartitionInfo {
            replicas: both.clone(),
            in_sync_replicas: both,
            leader: Some(2),
            ..sole_replica()
        };
        let replicas = Arc::new(broker_with_a_record(&MemoryDisk::new(), led_by_2));
        let mut follow = Follow::new(replicas.clone(), NodeId(2), 1);
        let subscription = follow.request().unwrap().subscriptions[0].id;
        Self { replicas, follow, subscription }
    }

    /// Ships one record, and returns where the log ends then.
    fn ship(&mut self, offset: i64, from_offset: Option<i64>) -> i64 {
        let mut builder = BatchBuilder::with_capacity(0);
        builder.push(0, None, Some(b"acknowledged"), &[]);
        let batch = builder.finish(Compression::None, None);
        let header = BatchHeader::parse(&batch).unwrap();
        let header = BatchHeader { base_offset: Offset(offset), leader_epoch: LeaderEpoch(0), ..header };
        let batches = [&header.encode()[..], &batch[HEADER_LEN..]].concat().into();
        let shipment =
            Shipment { subscription: self.subscription, from_offset, batches, ..Shipment::default() };
        self.follow.receive(ReplicateResponse { shipments: vec![shipment] });
        self.replicas.get(ID).unwrap().log.log_end_offset().0
    }

    fn subscribes_again_from(&mut self) -> i64 {
        while self.follow.wants_tick() {
            self.follow.tick();
        }
        self.follow.request().unwrap().subscriptions[0].end_offset
    }
}

#[test]
fn a_follower_that_drops_a_shipment_between_two_sessions_appends_no_later_one() {
    let mut follower = Follower::start();
    assert_eq!(follower.ship(1, None), 2);
    follower.replicas.set_session(None);
    assert_eq!(follower.ship(2, None), 2);
    follower.replicas.set_session(Some(1));
    assert_eq!(follower.ship(3, None), 2);
    assert_eq!(follower.subscribes_again_from(), 2);
}

#[test]
fn a_follower_takes_only_a_gap_that_its_leader_has_too() {
    let mut follower = Follower::start();
    assert_eq!(follower.ship(5, Some(1)), 6);
    assert_eq!(follower.ship(7, Some(7)), 6);
    assert_eq!(follower.subscribes_again_from(), 6);
}
