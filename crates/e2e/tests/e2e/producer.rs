//! The producer SDK's own promises.

use std::time::Duration;

use anabranch_client::{ConfigChange, ConfigScope, NewTopic};
use anabranch_producer::{Acks, Compression, Delivery, ErrorCode, Partitioner, Producer, Record};
use anabranch_testkit::{Cluster, Node, within_deadline};
use futures_util::FutureExt;
use rustix::process::Signal;

use crate::support::*;

#[tokio::test]
async fn every_field_comes_back_unchanged_under_every_codec() {
    let (_cluster, client) = with_topic(1).await;
    let codecs =
        [Compression::None, Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd];
    for codec in codecs {
        let producer = Producer::builder(&client).compression(codec).build().unwrap();
        let full = Record::new(TOPIC)
            .key("k")
            .value(&[0, 255])
            .timestamp_ms(7)
            .header("h", "1")
            .null_header("h")
            .header("", "");
        for record in [full, Record::new(TOPIC), Record::new(TOPIC).key("").value("")] {
            producer.send(record).await.unwrap();
        }
        producer.close().await.unwrap();
    }
    let records = read_all(&client, TOPIC).await;
    assert_eq!(records.len(), 3 * codecs.len());
    for three in records.chunks(3) {
        let fields: Vec<_> = three.iter().map(|record| (record.key(), record.value())).collect();
        assert_eq!(
            fields,
            [(Some(&b"k"[..]), Some(&[0, 255][..])), (None, None), (Some(&b""[..]), Some(&b""[..]))]
        );
        let headers: Vec<_> = three[0].headers().map(|header| (header.name, header.value)).collect();
        assert_eq!(headers, [(&b"h"[..], Some(&b"1"[..])), (b"h", None), (b"", Some(b""))]);
        assert_eq!(three[0].timestamp_ms(), 7);
    }
}

#[tokio::test]
async fn keys_go_where_kafkas_java_client_sends_them_unless_told_otherwise() {
    struct ByLength;
    impl Partitioner for ByLength {
        fn partition(&self, _: &str, key: Option<&[u8]>, _: Option<&[u8]>, partitions: i32) -> Option<i32> {
            key.map(|key| key.len() as i32 % partitions)
        }
    }
    let (_cluster, client) = with_topic(2).await;
    let place =
        async |producer: &Producer, record| producer.send(record).await.unwrap().await.unwrap().partition;
    let usual = producer(&client);
    let custom = Producer::builder(&client).partitioner(ByLength).build().unwrap();
    assert_eq!(place(&usual, Record::new(TOPIC).key(r#"{"id": 0}"#)).await, 0);
    assert_eq!(place(&usual, Record::new(TOPIC).key(r#"{"id": 1}"#)).await, 1);
    assert_eq!(place(&usual, Record::new(TOPIC).key(r#"{"id": 1}"#).partition(0)).await, 0);
    assert_eq!(place(&custom, Record::new(TOPIC).key(r#"{"id": 0}"#)).await, 1);
    // A slow sender of keyless records goes round the partitions.
    assert_ne!(place(&usual, Record::new(TOPIC)).await, place(&usual, Record::new(TOPIC)).await);
}

#[tokio::test]
async fn each_level_of_acks_delivers() {
    let (_cluster, client) = with_topic(1).await;
    for (acks, offset) in [(Acks::None, None), (Acks::Leader, Some(1)), (Acks::All, Some(2))] {
        let producer = Producer::builder(&client).acks(acks).build().unwrap();
        assert_eq!(producer.send(Record::new(TOPIC)).await.unwrap().await.unwrap().offset, offset);
        producer.close().await.unwrap();
    }
    assert_eq!(read_all(&client, TOPIC).await.len(), 3);
}

#[tokio::test]
async fn a_flush_does_not_linger_and_a_closed_producer_takes_nothing() {
    let (_cluster, client) = with_topic(1).await;
    let producer = Producer::builder(&client).linger(Duration::from_secs(100)).build().unwrap();
    let delivery = producer.send(Record::new(TOPIC)).await.unwrap();
    assert!(!delivery.is_finished());
    within_deadline("the flush", producer.flush()).await.unwrap();
    assert!(delivery.is_finished());
    producer.clone().close().await.unwrap();
    assert_eq!(producer.send(Record::new(TOPIC)).await.unwrap_err().code(), ErrorCode::Closed);
}

#[tokio::test]
async fn a_record_over_the_limit_fails_alone_and_the_limit_can_be_raised() {
    let (_cluster, client) = with_topic(1).await;
    let producer = producer(&client);
    let large = vec![1; 5 << 20];
    let error = producer.send(Record::new(TOPIC).value(&large)).await.unwrap_err();
    assert!(
        error.code() == ErrorCode::RecordTooLarge && error.message().contains("max.message.bytes (1048588)"),
        "{error}"
    );
    producer.send(Record::new(TOPIC).value(&large[..1_000_000])).await.unwrap();

    client
        .alter_configs(
            ConfigChange::new(ConfigScope::Topic(TOPIC.into())).set("max.message.bytes", "6000000"),
        )
        .await
        .unwrap();
    producer.send(Record::new(TOPIC).value(&large)).await.unwrap();
    producer.close().await.unwrap();
    let sizes: Vec<_> =
        read_all(&client, TOPIC).await.iter().map(|record| record.value().unwrap().len()).collect();
    assert_eq!(sizes, [1_000_000, 5 << 20]);
}

#[tokio::test]
async fn a_refused_batch_leaves_those_around_it_in_order() {
    let (_cluster, client) =
        start_with(cluster(), NewTopic::new(TOPIC).config("cleanup.policy", "compact")).await;
    let producer = Producer::builder(&client).batch_bytes(1).build().unwrap();
    let mut deliveries = Vec::new();
    for number in 0..20 {
        let value = number.to_string();
        let record = Record::new(TOPIC).value(&value);
        deliveries
            .push(producer.send(if number % 7 == 0 { record } else { record.key(&value) }).await.unwrap());
    }
    assert!(producer.flush().await.unwrap_err().message().contains("has no key"));
    for (number, delivery) in deliveries.into_iter().enumerate() {
        assert_eq!(
            delivery.await.err().map(|error| error.code()),
            (number % 7 == 0).then_some(ErrorCode::InvalidRecord)
        );
    }
    let stored: Vec<_> = read_all(&client, TOPIC).await.iter().map(number).collect();
    assert_eq!(stored, Vec::from_iter((0..20).filter(|number| number % 7 != 0)));
    producer.close().await.unwrap();
}

#[tokio::test]
async fn a_full_buffer_makes_send_wait_until_the_broker_answers() {
    let (mut cluster, client) = with_topic(1).await;
    let producer = Producer::builder(&client).batch_bytes(2000).buffer_bytes(20_000).build().unwrap();
    let record = || Record::new(TOPIC).value(&[0; 1900]);
    producer.send(record()).await.unwrap();
    producer.flush().await.unwrap();

    cluster.process(Node::Broker(1)).signal(Signal::STOP);
    let taken = std::iter::from_fn(|| producer.send(record()).now_or_never()).take(100).count();
    assert!((9..=10).contains(&taken), "{taken}");
    cluster.process(Node::Broker(1)).signal(Signal::CONT);
    within_deadline("room", producer.send(record())).await.unwrap();
    producer.close().await.unwrap();
    assert_eq!(read_all(&client, TOPIC).await.len(), taken + 2);
}

/// More than a stream's credit, in batches that do not fill up. Nothing is flushed, so they go only by lingering.
async fn overrun_a_stopped_broker(cluster: &mut Cluster, producer: &Producer) -> Vec<Delivery> {
    cluster.process(Node::Broker(1)).signal(Signal::STOP);
    let mut deliveries = Vec::new();
    for number in 0..400 {
        let record = Record::new(TOPIC).partition(number % 200).value(&[0; 30_000]);
        deliveries.push(producer.send(record).await.unwrap());
        tokio::task::yield_now().await;
    }
    deliveries
}

#[tokio::test]
async fn batches_that_lingered_without_credit_go_in_order_once_there_is_some() {
    let (mut cluster, client) = with_topic(200).await;
    let producer = producer(&client);
    producer.send(Record::new(TOPIC).partition(0)).await.unwrap().await.unwrap();
    let deliveries = overrun_a_stopped_broker(&mut cluster, &producer).await;
    cluster.process(Node::Broker(1)).signal(Signal::CONT);
    for (delivery, number) in deliveries.into_iter().zip(0..) {
        let offset = within_deadline("a delivery", delivery).await.unwrap().offset;
        assert_eq!(offset, Some(number / 200 + i64::from(number % 200 == 0)), "record {number}");
    }
}

#[tokio::test]
async fn batches_that_lingered_without_credit_time_out_if_none_comes() {
    let (mut cluster, client) = with_topic(200).await;
    let producer = Producer::builder(&client).delivery_timeout(Duration::from_secs(2)).build().unwrap();
    // This only opens the stream.
    let _ = producer.send(Record::new(TOPIC)).await.unwrap().await;
    for delivery in overrun_a_stopped_broker(&mut cluster, &producer).await {
        let error = within_deadline("a failure", delivery).await.unwrap_err();
        assert!(error.message().contains("not delivered within 2s"), "{error}");
    }
}

#[tokio::test]
async fn an_advertised_address_that_cannot_be_reached_is_named_or_relayed_around() {
    let nowhere = anabranch_testkit::Port::free().to_string();
    let builder = cluster().brokers(2).broker_flags(&["--advertise", &nowhere]);
    let (cluster, client) = start_with(builder, NewTopic::new(TOPIC).partitions(2)).await;
    let producer = Producer::builder(&client).delivery_timeout(Duration::from_secs(3)).build().unwrap();
    let error = producer.send(Record::new(TOPIC)).await.unwrap().await.unwrap_err();
    assert!(error.message().contains(&format!("its advertised address {nowhere}")), "{error}");

    let forwarded = anabranch_client::Client::builder(cluster.broker_address(1)).relay_when_unreachable(true);
    let forwarded = forwarded.connect().await.unwrap();
    send(&forwarded, 0..10, 2).await;
    assert_eq!(sorted_numbers(&read_all(&forwarded, TOPIC).await), Vec::from_iter(0..10));
}
