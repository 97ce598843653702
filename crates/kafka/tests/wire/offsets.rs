//! ListOffsets, OffsetForLeaderEpoch and DeleteRecords.

use anabranch_record::{BatchBuilder, Compression};
use anabranch_testkit::Wire;
use anabranch_testkit::wire::requests::*;
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{DeleteRecordsRequest, OffsetForLeaderEpochRequest};

use crate::cluster::{Target, start};

/// The error code, the epoch and its end.
async fn end_of_epoch(wire: &mut Wire, topic: &Topic, epoch: i32, current: i32) -> (i16, i32, i64) {
    let asked =
        OffsetForLeaderPartition::default().with_leader_epoch(epoch).with_current_leader_epoch(current);
    let asked = OffsetForLeaderTopic::default().with_topic(topic.name.clone()).with_partitions(vec![asked]);
    let request =
        OffsetForLeaderEpochRequest::default().with_replica_id((-1).into()).with_topics(vec![asked]);
    let end = wire.call(4, &request).await.topics.remove(0).partitions.remove(0);
    (end.error_code, end.leader_epoch, end.end_offset)
}

/// The error code and the new start.
async fn delete_before(wire: &mut Wire, topic: &Topic, offset: i64) -> (i16, i64) {
    let partitions = vec![DeleteRecordsPartition::default().with_offset(offset)];
    let asked = DeleteRecordsTopic::default().with_name(topic.name.clone()).with_partitions(partitions);
    let request = DeleteRecordsRequest::default().with_topics(vec![asked]).with_timeout_ms(30_000);
    let result = wire.call(2, &request).await.topics.remove(0).partitions.remove(0);
    (result.error_code, result.low_watermark)
}

#[tokio::test]
async fn a_lookup_by_time_searches_inside_batches_and_no_match_is_no_error() {
    let (_target, mut wire, topic) = start(1, &[("retention.ms", "-1")]).await;
    let empty = topic.offset(&mut wire, 0, -3).await;
    assert_eq!((empty.error_code, empty.offset), (0, -1));
    for (times, codec) in [([100, 200, 300], Compression::None), ([400, 900, 500], Compression::Gzip)] {
        let mut builder = BatchBuilder::with_capacity(0);
        times.iter().for_each(|time| builder.push(*time, None, Some(&[0; 100]), &[]));
        topic.write(&mut wire, 0, builder.finish(codec, None)).await;
    }
    for (asked, offset, timestamp, epoch) in [
        (0, 0, 100, 0),
        (150, 1, 200, 0),
        (450, 4, 900, 0),
        (901, -1, -1, -1),
        (-1, 6, -1, 0),
        (-2, 0, -1, 0),
        (-3, 4, 900, 0),
        (-4, 0, -1, 0),
        (-5, -1, -1, -1),
    ] {
        let found = topic.offset(&mut wire, 0, asked).await;
        let seen = (found.error_code, found.offset, found.timestamp, found.leader_epoch);
        assert_eq!(seen, (0, offset, timestamp, epoch), "for {asked}");
    }
}

#[tokio::test]
async fn a_leader_epoch_is_checked_unless_it_is_minus_one() {
    let (_target, mut wire, topic) = start(1, &[]).await;
    topic.write(&mut wire, 0, batch(&["a", "b"])).await;
    for (epoch, code) in [(-1, 0), (0, 0), (1, 75)] {
        let mut request = topic.list_offsets(0, -1);
        request.topics[0].partitions[0].current_leader_epoch = epoch;
        assert_eq!(wire.call(7, &request).await.topics[0].partitions[0].error_code, code);
    }
    assert_eq!(end_of_epoch(&mut wire, &topic, 0, 0).await, (0, 0, 2));
    assert_eq!(end_of_epoch(&mut wire, &topic, 1, -1).await, (0, -1, -1));
    assert_eq!(end_of_epoch(&mut wire, &topic, 0, 1).await, (75, -1, -1));
}

#[tokio::test]
async fn after_a_restart_the_old_epoch_is_fenced_and_its_end_is_known() {
    let mut target = Target::anabranch(1).await;
    let topic = Topic::create(&target, creatable("epochs", 1, &[])).await;
    topic.write(&mut target.wire().await, 0, batch(&["a", "b"])).await;
    target.cluster_mut().unwrap().restart().await;
    let mut wire = target.wire().await;
    let epoch = topic.offset(&mut wire, 0, -1).await.leader_epoch;
    topic.write(&mut wire, 0, batch(&["c"])).await;

    assert_eq!(end_of_epoch(&mut wire, &topic, 0, epoch).await, (0, 0, 2));
    assert_eq!(end_of_epoch(&mut wire, &topic, epoch, epoch).await, (0, epoch, 3));
    assert_eq!(end_of_epoch(&mut wire, &topic, 0, 0).await.0, 74);

    let mut request = topic.fetch(&[(0, 3)]);
    request.topics[0].partitions[0].last_fetched_epoch = 0;
    let diverging = fetched(wire.call(12, &request).await).remove(0).diverging_epoch;
    assert_eq!((diverging.epoch, diverging.end_offset), (0, 2));
}

#[tokio::test]
async fn deleting_records_moves_the_start() {
    let (target, mut wire, topic) = start(1, &[]).await;
    topic.write(&mut wire, 0, batch(&["a", "b", "c"])).await;
    assert_eq!(delete_before(&mut wire, &topic, 4).await, (1, -1));
    assert_eq!(delete_before(&mut wire, &topic, 2).await, (0, 2));
    assert_eq!(topic.offset(&mut wire, 0, -2).await.offset, 2);
    assert_eq!(topic.read(&mut wire, 0, 1).await.error_code, 1);
    assert_eq!(topic.read(&mut wire, 0, 2).await.log_start_offset, 2);
    assert_eq!(delete_before(&mut wire, &topic, -1).await, (0, 3));

    let table =
        Topic::create(&target, creatable(&target.name("table"), 1, &[("cleanup.policy", "compact")])).await;
    assert_eq!(delete_before(&mut wire, &table, -1).await, (44, -1));
}
