//! Topics: creating, placing, configuring, trimming and deleting them.

use std::process::Command;

use anabranch_client::{Client, ConfigChange, ConfigScope, ConfigSource, ErrorCode, NewTopic, OffsetSpec};
use anabranch_producer::Record;
use anabranch_testkit::{Node, Process, eventually};

use crate::support::*;

async fn start_offset(client: &Client) -> i64 {
    client.list_offsets(TOPIC, &[0], OffsetSpec::Earliest).await.unwrap()[0].offset.unwrap()
}

#[tokio::test]
async fn a_bad_request_for_a_topic_is_refused_with_its_cause() {
    let (_cluster, client) = with_topic(2).await;
    for (topic, code, cause) in [
        (NewTopic::new(TOPIC), ErrorCode::TopicExists, "orders"),
        (NewTopic::new("a/b"), ErrorCode::InvalidTopic, "'/'"),
        (NewTopic::new("t").partitions(0), ErrorCode::InvalidPartitions, "0"),
        (NewTopic::new("t").partitions(i32::MAX), ErrorCode::InvalidPartitions, "100000"),
        (NewTopic::new("t").config("retention.ms", "soon"), ErrorCode::InvalidConfig, "whole number"),
        (NewTopic::new("t").replication_factor(2), ErrorCode::InvalidReplicationFactor, "number of brokers"),
    ] {
        let error = client.create_topic(topic).await.unwrap_err();
        assert!(error.code() == code && error.message().contains(cause), "{error:?}");
    }
    assert_eq!(client.add_partitions(TOPIC, 1).await.unwrap_err().code(), ErrorCode::InvalidPartitions);
    assert_eq!(client.delete_topic("t").await.unwrap_err().code(), ErrorCode::UnknownTopic);
    assert_eq!(client.delete_topic("__consumer_offsets").await.unwrap_err().code(), ErrorCode::NotAllowed);
    let strict =
        ConfigChange::new(ConfigScope::Topic("__consumer_offsets".into())).set("min.insync.replicas", "2");
    assert_eq!(client.alter_configs(strict).await.unwrap_err().code(), ErrorCode::NotAllowed);
    assert_eq!(client.delete_records(TOPIC, 0, 1).await.unwrap_err().code(), ErrorCode::OffsetOutOfRange);
    assert_eq!(
        client.list_offsets(TOPIC, &[2], OffsetSpec::Latest).await.unwrap_err().code(),
        ErrorCode::UnknownPartition
    );
    let names: Vec<_> = client.list_topics().await.unwrap().into_iter().map(|topic| topic.name).collect();
    assert_eq!(names, [TOPIC]);
}

#[tokio::test]
async fn partitions_are_spread_evenly_and_every_broker_shows_them_at_once() {
    let (cluster, _) = start_with(cluster().brokers(3), NewTopic::new(TOPIC).partitions(12)).await;
    for id in 1..=3 {
        let topic =
            Client::connect(cluster.broker_address(id)).await.unwrap().describe_topic(TOPIC).await.unwrap();
        assert_eq!(
            topic.partitions.iter().filter(|partition| partition.leader == Some(id as i32)).count(),
            4
        );
    }
}

#[tokio::test]
async fn a_topic_that_is_deleted_and_created_again_is_a_new_one() {
    let (cluster, client) = with_topic(1).await;
    let old = client.describe_topic(TOPIC).await.unwrap();
    let producer = producer(&client);
    let member = Member::join(in_group(&client, "g")).await;
    producer.send(Record::new(TOPIC).value("1")).await.unwrap();
    eventually("a commit", async || committed(&client, "g").await, |offsets| offsets == &[1]).await;

    client.delete_topic(TOPIC).await.unwrap();
    let logs = std::fs::read_dir(cluster.data_dir(Node::Broker(1)).join("logs")).unwrap().flatten();
    let mut ours = logs.filter(|entry| entry.file_name().to_string_lossy().contains(TOPIC));
    assert!(ours.all(|entry| std::fs::read_dir(entry.path()).map_or(0, Iterator::count) == 0));
    assert_ne!(client.create_topic(NewTopic::new(TOPIC)).await.unwrap().id, old.id);
    assert_eq!(producer.send(Record::new(TOPIC).value("2")).await.unwrap().await.unwrap().offset, Some(0));
    assert_eq!(sorted_numbers(&received(&[&member], 2).await), [1, 2]);
}

#[tokio::test]
async fn the_clusters_settings_are_the_defaults_for_topics() {
    let (_cluster, client) = start_with(cluster(), NewTopic::new(TOPIC)).await;
    let settings = || ConfigChange::new(ConfigScope::Cluster);
    client
        .alter_configs(settings().set("num.partitions", "4").set("log.retention.ms", "99000"))
        .await
        .unwrap();
    producer(&client).send(Record::new("made-on-use")).await.unwrap();
    assert_eq!(client.describe_topic("made-on-use").await.unwrap().partitions.len(), 4);
    let configs = client.describe_configs(ConfigScope::Topic(TOPIC.into())).await.unwrap();
    let retention = configs.iter().find(|entry| entry.name == "retention.ms").unwrap();
    assert_eq!((retention.value.as_str(), retention.source()), ("99000", ConfigSource::Cluster));

    client.alter_configs(settings().set("auto.create.topics.enable", "false")).await.unwrap();
    assert_eq!(
        producer(&client).send(Record::new("other")).await.unwrap_err().code(),
        ErrorCode::UnknownTopic
    );
}

#[tokio::test]
async fn retention_removes_old_records_by_size_and_then_by_time() {
    let topic = NewTopic::new(TOPIC).config("segment.bytes", "1024").config("retention.bytes", "3000");
    let (_cluster, client) = start_with(cluster(), topic).await;
    let producer = producer(&client);
    for _ in 0..10 {
        producer.send(Record::new(TOPIC).value(&[0; 950])).await.unwrap().await.unwrap();
    }
    eventually("retention by size", async || start_offset(&client).await, |start| *start == 7).await;
    assert_eq!(read_all(&client, TOPIC).await.len(), 3);

    client
        .alter_configs(ConfigChange::new(ConfigScope::Topic(TOPIC.into())).set("retention.ms", "1"))
        .await
        .unwrap();
    eventually("retention by time", async || start_offset(&client).await, |start| *start == 10).await;
    assert_eq!(producer.send(Record::new(TOPIC)).await.unwrap().await.unwrap().offset, Some(10));
}

#[tokio::test]
async fn compaction_keeps_each_keys_last_value_and_then_drops_tombstones() {
    let configs = [
        ("cleanup.policy", "compact"),
        ("segment.ms", "50"),
        ("delete.retention.ms", "1"),
        ("min.cleanable.dirty.ratio", "0"),
    ];
    let topic =
        configs.into_iter().fold(NewTopic::new(TOPIC), |topic, (name, value)| topic.config(name, value));
    let (_cluster, client) = start_with(cluster(), topic).await;
    let producer = producer(&client);
    for (key, value) in [("a", Some("0")), ("b", Some("1")), ("a", Some("2")), ("b", None), ("c", Some("4"))]
    {
        producer
            .send(value.into_iter().fold(Record::new(TOPIC).key(key), Record::value))
            .await
            .unwrap()
            .await
            .unwrap();
    }
    let offsets =
        async || read_all(&client, TOPIC).await.iter().map(|record| record.offset()).collect::<Vec<_>>();
    eventually("compaction", offsets, |offsets| offsets == &[2, 4]).await;

    // The gaps are no lag.
    drain(from_start(&client, "g").stop_at_end(true).subscribe([TOPIC]).await.unwrap()).await;
    assert_eq!(committed(&client, "g").await, [5]);
}

#[tokio::test]
async fn a_broker_serves_more_partitions_than_it_may_open_files() {
    let (mut cluster, client) = with_topic(600).await;
    cluster.kill(Node::Broker(1));
    let broker = cluster.command(Node::Broker(1));
    let mut limited = Command::new("sh");
    limited
        .args(["-c", "ulimit -n 128 && exec \"$@\"", "sh"])
        .arg(broker.get_program())
        .args(broker.get_args());
    let mut process = Process::spawn(&mut limited, &cluster.dir().join("limited.log"));
    process.wait_for_line("is ready").await;

    send(&client, 0..1200, 600).await;
    assert_eq!(sorted_numbers(&read_all(&client, TOPIC).await), Vec::from_iter(0..1200));
}
