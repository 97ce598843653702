//! Produce, and idempotent producers.

use anabranch_record::{BatchBuilder, BatchHeader, Compression, HEADER_LEN, Header, LeaderEpoch};
use anabranch_testkit::wire::requests::*;
use anabranch_testkit::{Wire, eventually};
use bytes::Bytes;
use kafka_protocol::messages::InitProducerIdRequest;

use crate::cluster::{Target, start};

async fn producer_id(wire: &mut Wire) -> i64 {
    let request = InitProducerIdRequest::default().with_transactional_id(None);
    let given =
        eventually("an id", async || wire.call(4, &request).await, |given| given.error_code == 0).await;
    assert_eq!(given.producer_epoch, 0);
    given.producer_id.0
}

/// The batch with another header, and the checksum to go with it.
fn forged(batch: &[u8], change: impl FnOnce(&mut BatchHeader)) -> Bytes {
    let mut header = BatchHeader::parse(batch).unwrap();
    change(&mut header);
    header.update_crc(&batch[HEADER_LEN..]);
    [&header.encode(), &batch[HEADER_LEN..]].concat().into()
}

#[tokio::test]
async fn the_offset_returned_is_the_batchs_first() {
    let (_target, mut wire, topic) = start(1, &[]).await;
    assert_eq!(topic.write(&mut wire, 0, batch(&["a", "b", "c"])).await.base_offset, 0);
    let second = topic.write(&mut wire, 0, batch(&["d", "e"])).await;
    assert_eq!((second.base_offset, second.log_start_offset), (3, 0));
}

#[tokio::test]
async fn acks_0_gets_no_response_and_an_error_closes_the_connection() {
    let (_target, mut wire, topic) = start(1, &[]).await;
    wire.send(9, &topic.produce(0, batch(&["quiet"])).with_acks(0)).await;
    // `Wire` fails if the next response is not this one's.
    assert_eq!(topic.write(&mut wire, 0, batch(&["loud"])).await.base_offset, 1);

    wire.send(9, &topic.produce(7, batch(&["lost"])).with_acks(0)).await;
    assert!(wire.is_closed().await);
}

#[tokio::test]
async fn writes_with_acks_0_are_kept_when_the_client_closes_at_once() {
    let (target, mut wire, topic) = start(1, &[]).await;
    for _ in 0..50 {
        wire.send(9, &topic.produce(0, batch(&["x"])).with_acks(0)).await;
    }
    drop(wire);
    let mut wire = target.wire().await;
    eventually("the writes", async || topic.offset(&mut wire, 0, -1).await.offset, |end| *end == 50).await;
}

#[tokio::test]
async fn a_batchs_leader_epoch_and_maximum_timestamp_are_not_trusted() {
    let (_target, mut wire, topic) = start(1, &[]).await;
    let honest = batch(&["a"]);
    let timestamp = BatchHeader::parse(&honest).unwrap().max_timestamp;
    let lying = forged(&honest, |header| (header.leader_epoch, header.max_timestamp) = (LeaderEpoch(99), 5));
    assert_eq!(topic.write(&mut wire, 0, lying).await.error_code, 0);

    let stored = *decoded(&topic.read(&mut wire, 0, 0).await)[0].header();
    assert_eq!((stored.leader_epoch, stored.max_timestamp), (LeaderEpoch(0), timestamp));
}

#[tokio::test]
async fn a_retry_of_any_of_the_last_five_batches_gets_its_first_offset_and_a_stale_epoch_is_fenced() {
    let (_target, mut wire, topic) = start(1, &[]).await;
    let id = producer_id(&mut wire).await;
    for _attempt in 0..2 {
        for number in 0..5 {
            let result = topic.write(&mut wire, 0, sequenced(&["a", "b"], id, 0, 2 * number)).await;
            assert_eq!((result.error_code, result.base_offset), (0, i64::from(2 * number)));
        }
    }
    assert_eq!(topic.write(&mut wire, 0, sequenced(&["gap"], id, 0, 11)).await.error_code, 45);
    assert_eq!(topic.write(&mut wire, 0, sequenced(&["new"], id, 1, 0)).await.base_offset, 10);
    let stale = topic.write(&mut wire, 0, sequenced(&["old"], id, 0, 10)).await;
    assert_eq!((stale.error_code, stale.base_offset), (47, -1));
}

#[tokio::test]
async fn an_unknown_producer_starts_at_any_sequence() {
    let (_target, mut wire, topic) = start(1, &[]).await;
    let first = producer_id(&mut wire).await;
    let second = producer_id(&mut wire).await;
    assert_ne!(first, second);
    assert_eq!(topic.write(&mut wire, 0, sequenced(&["first"], first, 0, 7)).await.base_offset, 0);
    assert_eq!(topic.write(&mut wire, 0, sequenced(&["late"], second, 0, 42)).await.base_offset, 1);
}

#[tokio::test]
async fn no_batch_overtakes_one_that_was_refused_before_its_topic_existed() {
    let target = Target::start(1).await;
    // Kafka 4.4 lets it, after which the first batch can never be written (KAFKA-15591).
    if target.is_kafka() {
        return;
    }
    let mut wire = target.wire().await;
    let id = producer_id(&mut wire).await;
    let name = target.name("late");
    let missing = Topic { name: text(&name).into(), id: uuid::Uuid::nil() };
    let refused = wire.call(12, &missing.produce(0, sequenced(&["first"], id, 0, 5))).await;
    assert_eq!(written(refused).error_code, 3);

    let topic = Topic::create(&target, creatable(&name, 1, &[])).await;
    assert_eq!(topic.write(&mut wire, 0, sequenced(&["second"], id, 0, 6)).await.error_code, 45);
    assert_eq!(topic.write(&mut wire, 0, sequenced(&["first"], id, 0, 5)).await.base_offset, 0);
    assert_eq!(topic.write(&mut wire, 0, sequenced(&["second"], id, 0, 6)).await.base_offset, 1);
}

#[tokio::test]
async fn no_batch_overtakes_one_that_the_broker_refused_until_that_is_refused_for_good() {
    let (target, mut wire, topic) = start(1, &[("max.message.bytes", "200")]).await;
    if target.is_kafka() {
        return;
    }
    let id = producer_id(&mut wire).await;
    assert_eq!(topic.write(&mut wire, 0, batch(&["older"])).await.base_offset, 0);
    let mut damaged = sequenced(&["first"], id, 0, 0).to_vec();
    *damaged.last_mut().unwrap() ^= 1;
    assert_eq!(topic.write(&mut wire, 0, damaged.into()).await.error_code, 2);
    assert_eq!(topic.write(&mut wire, 0, sequenced(&["second"], id, 0, 1)).await.error_code, 45);

    assert_eq!(topic.write(&mut wire, 0, sequenced(&[&"x".repeat(200)], id, 0, 0)).await.error_code, 10);
    assert_eq!(topic.write(&mut wire, 0, sequenced(&["second"], id, 0, 1)).await.base_offset, 1);
}

#[tokio::test]
async fn a_broker_that_does_not_lead_says_so_and_names_the_leader() {
    let target = Target::start(2).await;
    let topic = Topic::create(&target, creatable(&target.name("moved"), 1, &[])).await;
    let leader = target.wire().await.call(12, &topic.metadata()).await.topics[0].partitions[0].leader_id;
    let mut other = Wire::connect(&target.broker_address(3 - leader.0 as u32)).await;
    let described = async || other.call(12, &topic.metadata()).await.topics[0].error_code;
    eventually("the topic on the other broker", described, |code| *code == 0).await;
    let address = target.broker_address(leader.0 as u32);

    let response = other.call(12, &topic.produce(0, batch(&["a"]))).await;
    let endpoint = &response.node_endpoints[0];
    assert_eq!(format!("{}:{}", endpoint.host, endpoint.port), address);
    let result = written(response);
    assert_eq!((result.error_code, result.current_leader.leader_id), (6, leader));
    assert_eq!(written(other.call(7, &topic.produce(0, batch(&["a"]))).await).error_code, 6);

    let response = other.call(16, &topic.fetch(&[(0, 0)])).await;
    let endpoint = &response.node_endpoints[0];
    assert_eq!(format!("{}:{}", endpoint.host, endpoint.port), address);
    let partition = fetched(response).remove(0);
    assert_eq!((partition.error_code, partition.current_leader.leader_id), (6, leader));
    assert_eq!(topic.offset(&mut other, 0, -1).await.error_code, 6);
}

#[tokio::test]
async fn each_bad_write_gets_kafkas_code_and_leaves_the_next_alone() {
    let configs = [
        ("max.message.bytes", "200"),
        ("max.decompressed.message.bytes", "500"),
        ("cleanup.policy", "compact"),
    ];
    let (_target, mut wire, topic) = start(1, &configs).await;
    let keyed = |timestamp, value: &[u8], codec| {
        let mut builder = BatchBuilder::with_capacity(0);
        builder.push(timestamp, Some(b"k"), Some(value), &[]);
        builder.finish(codec, None)
    };
    let good = keyed(now_ms(), b"v", Compression::None);
    let mut flipped = good.to_vec();
    *flipped.last_mut().unwrap() ^= 1;
    let unknown = text("no-such-topic").into();
    let internal = text("__consumer_offsets").into();
    let elsewhere = |name| Topic { name, id: uuid::Uuid::from_u128(7) }.produce(0, good.clone());
    let cases = [
        ("too large", 12, topic.produce(0, keyed(now_ms(), &[0; 200], Compression::None)), &[10][..]),
        ("too large inside", 12, topic.produce(0, keyed(now_ms(), &[0; 600], Compression::Gzip)), &[87]),
        ("no key", 12, topic.produce(0, batch(&["v"])), &[87]),
        ("a wrong checksum", 12, topic.produce(0, flipped.into()), &[2]),
        ("two batches", 12, topic.produce(0, [&good[..], &good].concat().into()), &[87]),
        ("no batch", 12, topic.produce(0, Bytes::new()), &[87]),
        (
            "a control batch",
            12,
            topic.produce(0, forged(&good, |h| h.attributes |= BatchHeader::CONTROL)),
            &[87],
        ),
        ("next year", 12, topic.produce(0, keyed(now_ms() + 31_536_000_000, b"v", Compression::None)), &[32]),
        ("zstd too early", 6, topic.produce(0, keyed(now_ms(), &[0; 99], Compression::Zstd)), &[76]),
        ("acks=2", 12, topic.produce(0, good.clone()).with_acks(2), &[21]),
        ("no such partition", 12, topic.produce(1, good.clone()), &[3]),
        ("no such topic", 12, elsewhere(unknown), &[3]),
        ("no such id", 13, elsewhere(topic.name.clone()), &[100]),
        // Kafka creates it at the first group's request.
        ("an internal topic", 12, elsewhere(internal), &[17, 3]),
    ];
    for (offset, (what, version, request, codes)) in (0..).zip(cases) {
        let bad = wire.send(version, &request).await;
        let next = wire.send(12, &topic.produce(0, good.clone())).await;
        let refused = written(wire.receive(bad).await);
        assert!(codes.contains(&refused.error_code) && refused.base_offset == -1, "{what}: {refused:?}");
        assert_eq!(written(wire.receive(next).await).base_offset, offset, "after {what}");
    }
}

#[tokio::test]
async fn null_and_empty_stay_distinct_and_header_keys_may_repeat_under_every_codec() {
    let (_target, mut wire, topic) = start(1, &[]).await;
    let header = |value: Option<&'static str>| Header { key: "h".into(), value: value.map(Bytes::from) };
    for (offset, codec) in (0..).step_by(2).zip(Compression::ALL) {
        let mut builder = BatchBuilder::with_capacity(0);
        builder.push(now_ms(), None, Some(b""), &[header(Some("1")), header(None), header(Some(""))]);
        builder.push(now_ms(), Some(b""), None, &[]);
        let sent = builder.finish(codec, None);
        assert_eq!(topic.write(&mut wire, 0, sent.clone()).await.base_offset, offset);

        let stored = topic.read(&mut wire, 0, offset).await.records.unwrap();
        assert_eq!(stored[16..], sent[16..], "{codec:?}: all but the offset and epoch is as it was sent");
    }
}

#[tokio::test]
async fn a_topic_with_log_append_time_says_what_time_it_gave() {
    let (_target, mut wire, topic) = start(1, &[("message.timestamp.type", "LogAppendTime")]).await;
    let mut builder = BatchBuilder::with_capacity(0);
    builder.push(5, None, Some(b"old"), &[]);
    let before = now_ms();
    let given = topic.write(&mut wire, 0, builder.finish(Compression::None, None)).await.log_append_time_ms;
    assert!(given >= before);
    assert_eq!(
        decoded(&topic.read(&mut wire, 0, 0).await)[0].iter().next().unwrap().unwrap().timestamp,
        given
    );
}

#[tokio::test]
async fn min_insync_replicas_asks_for_no_more_replicas_than_there_are() {
    let (_target, mut wire, topic) = start(1, &[("min.insync.replicas", "2")]).await;
    assert_eq!(topic.write(&mut wire, 0, batch(&["a"])).await.error_code, 0);
}

#[tokio::test]
async fn on_one_replica_a_record_is_below_the_end_offset_once_acks_1_is_answered() {
    let (_target, mut wire, topic) = start(1, &[]).await;
    let value = "x".repeat(200_000);
    for count in 1..=50 {
        let write = wire.send(12, &topic.produce(0, batch(&[&value])).with_acks(1)).await;
        let end = wire.send(9, &topic.list_offsets(0, -1)).await;
        assert_eq!(written(wire.receive(write).await).error_code, 0);
        assert_eq!(wire.receive(end).await.topics[0].partitions[0].offset, count);
    }
}
