//! What a lane holds, and the lag of a group that reads it.

use anabranch_client::{ErrorCode, OffsetReset, ResetTarget, Selection};
use anabranch_consumer::{StartFrom, TopicPartition};
use anabranch_producer::{Compression, Producer};
use anabranch_testkit::Node;

use super::*;

type Contents = (i32, i64, i64, Option<Vec<u8>>, Option<Vec<u8>>, String);

/// Every record of a topic with the source's partition, in the source's order.
async fn contents(client: &Client, topic: &str, lanes: usize) -> Vec<Contents> {
    let describe = |record: &anabranch_consumer::Record| {
        let slice = Lanes::new(lanes).unwrap().slice_of(record.key(), Offset(record.offset()));
        assert_eq!(record.partition() as usize % lanes, usize::from(slice));
        let key = record.key().map(Vec::from);
        let value = record.value().map(Vec::from);
        let headers = format!("{:?}", Vec::from_iter(record.headers()));
        (record.partition() / lanes as i32, record.offset(), record.timestamp_ms(), key, value, headers)
    };
    let mut records = Vec::from_iter(read_all(client, topic).await.iter().map(describe));
    records.sort();
    records
}

#[tokio::test]
async fn every_record_is_in_one_lane_unchanged_whatever_its_codec() {
    let (_cluster, client) = with_topic(2).await;
    for codec in
        [Compression::None, Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd]
    {
        let producer = Producer::builder(&client).compression(codec).build().unwrap();
        for number in 0..200 {
            let key = format!("key-{}", number % 40);
            let value = number.to_string();
            let record = Record::new(TOPIC).timestamp_ms(1000 - number).header("a", &value).null_header("a");
            let record = if number % 7 == 0 { record } else { record.key(&key) };
            producer.send(if number % 5 == 0 { record } else { record.value(&value) }).await.unwrap();
        }
        producer.close().await.unwrap();
    }
    let source = contents(&client, TOPIC, 1).await;
    assert_eq!(source.len(), 1000);
    for lanes in [1, 5, 256] {
        let name = format!("lanes.{lanes}");
        create_lanes(&client, &name, lanes).await;
        assert!(contents(&client, &name, lanes as usize).await == source, "{lanes} lanes");
    }
}

#[tokio::test]
async fn the_lanes_of_a_compacted_source_have_what_it_kept() {
    let compacted = topic(1).config("cleanup.policy", "compact").config("segment.ms", "50");
    let (_cluster, client) = start_with(cluster(), compacted.config("min.cleanable.dirty.ratio", "0")).await;
    create_lanes(&client, LANES, 4).await;
    for round in 0..3 {
        send_keyed(&client, 100 * round..100 * round + 100, |number| (number % (30 - 7 * round)).to_string())
            .await;
    }
    let source =
        eventually("compaction", async || contents(&client, TOPIC, 1).await, |kept| kept.len() == 30).await;
    assert_eq!(contents(&client, LANES, 4).await, source);
}

#[tokio::test]
async fn lag_counts_a_lanes_own_records_and_is_zero_once_they_are_read() {
    let (cluster, client) = start_with(cluster().serving_http(), topic(1)).await;
    create_lanes(&client, LANES, 4).await;
    let group = "a \"quoted\" group";
    let read =
        async || drain(from_start(&client, group).stop_at_end(true).subscribe([LANES]).await.unwrap()).await;
    read().await;
    let rare = key_in(1, 4);
    let busy = key_in(2, 4);
    send_keyed(&client, 0..1000, |number| if number % 100 == 10 { rare.clone() } else { busy.clone() }).await;

    let rows = client.describe_group(group).await.unwrap().partitions;
    let lags =
        rows.iter().map(|row| (row.committed_offset.unwrap(), row.lag.unwrap(), row.lag_records.unwrap()));
    assert_eq!(Vec::from_iter(lags), [(1000, 0, 0), (10, 990, 10), (0, 1000, 990), (1000, 0, 0)]);
    assert_eq!(committed(&client, group).await, [1000, 10, 0, 1000]);
    let metrics = cluster.metrics(Node::Coordinator(1)).await;
    let labels = r#"{group="a \"quoted\" group",topic="lanes.orders",partition="1"}"#;
    for line in ["offsets{} 990", "records{} 10", "seconds{} "] {
        assert!(
            metrics.contains(&format!("anabranch_group_lag_{}", line.replace("{}", labels))),
            "{metrics}"
        );
    }
    assert_eq!(read().await.len(), 1000);
    caught_up(&client, group, 4).await;
    // A commit past a gap does not claim the epoch of the record before the gap.
    let commits = client.committed_offsets(group).await.unwrap();
    assert_eq!(Vec::from_iter(commits.iter().map(|commit| commit.leader_epoch)), [None, None, Some(0), None]);

    let producer = producer(&client);
    let value = [0; 1000];
    for number in 0..20_000 {
        producer
            .send(Record::new(TOPIC).key(if number % 10 == 0 { &rare } else { &busy }).value(&value))
            .await
            .unwrap();
    }
    producer.close().await.unwrap();
    let row = client.describe_group(group).await.unwrap().partitions.remove(1);
    assert!(row.lag_records_estimated && (1900..2100).contains(&row.lag_records.unwrap()), "{row:?}");
}

#[tokio::test]
async fn a_lane_is_out_of_range_only_if_a_record_of_its_own_was_deleted_unread() {
    let (mut cluster, client) = start_with(cluster().brokers(3), topic(1)).await;
    create_lanes(&client, LANES, 2).await;
    send_keyed(&client, 0..100, |number| key_in(u8::from(number % 40 == 0), 2)).await;
    for (group, offset) in [("missed", 40), ("idle", 41)] {
        let reset =
            OffsetReset::new(group).select(Selection::partition(LANES, 1), ResetTarget::Offset(offset));
        client.reset_offsets(reset).await.unwrap();
    }
    client.delete_records(TOPIC, 0, 50).await.unwrap();

    let first_read = async |group| {
        let builder = in_group(&client, group).start_from(StartFrom::Fail).auto_commit(false);
        let mut consumer = builder.assign([TopicPartition::new(LANES, 1)]).await.unwrap();
        let read = within_deadline("a record", consumer.recv()).await;
        read.map(|record| number(&record.unwrap())).map_err(|error| error.code())
    };
    // The next leader knows it too.
    for has_failed_over in [false, true] {
        if has_failed_over {
            let leader = client.describe_topic(TOPIC).await.unwrap().partitions[0].leader.unwrap();
            cluster.kill(Node::Broker(leader as u32));
        }
        assert_eq!(first_read("idle").await, Ok(80));
        assert_eq!(first_read("missed").await, Err(ErrorCode::OffsetOutOfRange));
    }
}

#[tokio::test]
async fn a_lane_goes_on_from_the_start_and_reports_it_if_records_were_deleted_before_it_was_made() {
    let (cluster, client) = start_with(cluster().serving_http(), topic(1)).await;
    send_keyed(&client, 0..100, |number| key_in(u8::from(number % 40 == 0), 2)).await;
    client.delete_records(TOPIC, 0, 50).await.unwrap();
    create_lanes(&client, LANES, 2).await;

    let lane = TopicPartition::new(LANES, 1);
    let earlier = in_group(&client, "g").auto_commit(false).assign([lane.clone()]).await.unwrap();
    earlier.commit_offsets([(lane.clone(), 1)]).await.unwrap();
    // Its reset policy is to go to the end.
    let mut consumer = in_group(&client, "g").assign([lane]).await.unwrap();
    assert_eq!(number(&take(&mut consumer, 1).await[0]), 80);
    let metrics = cluster.metrics(Node::Broker(1)).await;
    assert!(metrics.contains("anabranch_lane_reads_below_start_total 1\n"), "{metrics}");
}

#[tokio::test]
async fn a_time_finds_the_lanes_own_record() {
    let (_cluster, client) = with_topic(1).await;
    create_lanes(&client, LANES, 3).await;
    let producer = producer(&client);
    for (slice, time) in [(0, 10), (1, 30), (0, 15), (0, 40), (2, 5)] {
        producer.send(Record::new(TOPIC).key(&key_in(slice, 3)).timestamp_ms(time)).await.unwrap();
    }
    producer.close().await.unwrap();
    let found = client.list_offsets(LANES, &[], OffsetSpec::Timestamp(20)).await.unwrap();
    let found = found.iter().map(|found| found.offset.zip(found.timestamp_ms));
    assert_eq!(Vec::from_iter(found), [Some((3, 40)), Some((1, 30)), None]);
}

#[tokio::test]
async fn lanes_keep_the_codec_of_their_source_unless_told_not_to() {
    let (cluster, client) = start_with(cluster().serving_http(), topic(1)).await;
    create_lanes(&client, LANES, 4).await;
    let plain = NewTopic::new("lanes.plain").lanes_of(TOPIC, 4).config("compression.type", "uncompressed");
    client.create_topic(plain).await.unwrap();
    let producer = Producer::builder(&client).compression(Compression::Zstd).build().unwrap();
    for number in 0..1000 {
        producer.send(Record::new(TOPIC).key(&number.to_string()).value(&[b'x'; 1000])).await.unwrap();
    }
    producer.close().await.unwrap();

    let sent = async || crate::monitoring::total(&cluster, &[Node::Broker(1)], "consumed_bytes_total").await;
    assert_eq!(read_all(&client, LANES).await.len(), 1000);
    let compressed = sent().await;
    assert_eq!(read_all(&client, "lanes.plain").await.len(), 1000);
    assert!(compressed < 100_000.0 && sent().await - compressed > 1_000_000.0, "{compressed}");
}
