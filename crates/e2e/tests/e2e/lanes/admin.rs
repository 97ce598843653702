//! Creating and deleting lane topics, and what cannot be done to them.

use anabranch_client::{ConfigChange, ConfigScope, ConfigSource, ErrorCode, PartitionScope, Result};
use anabranch_testkit::Node;

use super::*;

#[track_caller]
fn refused<T: std::fmt::Debug>(outcome: Result<T>, code: ErrorCode, remedy: &str) {
    let error = outcome.unwrap_err();
    assert!(error.code() == code && error.message().contains(remedy), "{:?}: {error}", error.code());
}

#[tokio::test]
async fn a_lane_topic_shows_its_sources_partitions_and_grows_with_them() {
    let (mut cluster, client) = start_with(cluster().brokers(2), topic(2).replication_factor(1)).await;
    create_lanes(&client, LANES, 4).await;
    client.create_topic(NewTopic::new("wide").config("lanes.of", TOPIC).partitions(512)).await.unwrap();
    client.add_partitions(TOPIC, 3).await.unwrap();
    cluster.nodes().into_iter().for_each(|node| cluster.kill(node));
    cluster.start_all().await;

    let listed = client.list_topics().await.unwrap();
    let listed = listed
        .iter()
        .map(|one| (&*one.name, one.partitions, one.lanes.as_ref().map(|view| view.lanes_per_partition)));
    assert_eq!(Vec::from_iter(listed), [(LANES, 12, Some(4)), (TOPIC, 3, None), ("wide", 768, Some(256))]);
    let source = client.describe_topic(TOPIC).await.unwrap();
    let lanes = client.describe_topic(LANES).await.unwrap();
    assert!(
        lanes
            .partitions
            .iter()
            .all(|lane| lane.replicas == source.partitions[lane.index as usize / 4].replicas)
    );
    let configs = client.describe_configs(ConfigScope::Topic(LANES.into())).await.unwrap();
    let config =
        |name| configs.iter().find(|entry| entry.name == name).map(|entry| (&*entry.value, entry.source()));
    assert_eq!(config("lanes.of"), Some((TOPIC, ConfigSource::Topic)));
    assert_eq!(config("retention.ms"), Some(("-1", ConfigSource::Default)));
    let stored = std::fs::read_dir(cluster.data_dir(Node::Broker(1)).join("logs")).unwrap().flatten();
    assert!(!stored.into_iter().any(|entry| entry.file_name().to_string_lossy().starts_with("lanes")));
}

#[tokio::test]
async fn what_would_change_a_lane_topic_is_refused_with_the_remedy() {
    let (_cluster, client) = with_topic(3).await;
    create_lanes(&client, LANES, 4).await;
    let source = "its source, \"orders\"";
    let not_allowed = ErrorCode::NotAllowed;

    let sent = async { producer(&client).send(Record::new(LANES).value("x")).await?.await };
    refused(sent.await, not_allowed, "write to its source, \"orders\"");
    refused(client.delete_records(LANES, 5, 0).await, not_allowed, source);
    refused(client.add_partitions(LANES, 24).await, not_allowed, source);
    let change = |topic: &str| ConfigChange::new(ConfigScope::Topic(topic.into()));
    refused(client.alter_configs(change(LANES).set("retention.ms", "1")).await, not_allowed, source);
    refused(client.alter_configs(change(LANES).unset("lanes.of")).await, not_allowed, source);
    refused(
        client.alter_configs(change(TOPIC).set("lanes.of", LANES)).await,
        ErrorCode::InvalidConfig,
        "create",
    );
    client.alter_configs(change(LANES).set("lanes.of", TOPIC)).await.unwrap();
    refused(client.move_replicas(LANES, 0, &[1]).await, not_allowed, source);
    let elected = client.elect_preferred_leaders(PartitionScope::Topic(LANES.into())).await.unwrap();
    assert!(elected.refused[0].error.as_ref().unwrap().message.contains(source), "{elected:?}");
    refused(client.delete_topic(TOPIC).await, not_allowed, "delete them first: lanes.orders");
    refused(client.add_partitions(TOPIC, 30_000).await, ErrorCode::InvalidPartitions, "120000 partitions");

    let new = || NewTopic::new("lanes.new");
    for (topic, code, remedy) in [
        (new().lanes_of(LANES, 2), not_allowed, source),
        (new().lanes_of("__consumer_offsets", 2), not_allowed, "own state"),
        (new().lanes_of("typo", 2), ErrorCode::UnknownTopic, "typo"),
        (new().lanes_of(TOPIC, 257), ErrorCode::InvalidPartitions, "1 to 256"),
        (new().lanes_of(TOPIC, 0), ErrorCode::InvalidPartitions, "1 to 256"),
        (new().lanes_of(TOPIC, 2).partitions(6), ErrorCode::InvalidRequest, "either"),
        (new().config("lanes.of", TOPIC).partitions(7), ErrorCode::InvalidPartitions, "such as 48"),
        (new().config("lanes.of", TOPIC), ErrorCode::InvalidPartitions, "such as 48"),
        (new().lanes_of(TOPIC, 2).config("retention.ms", "1"), ErrorCode::InvalidConfig, source),
        (new().lanes_of(TOPIC, 2).replication_factor(2), ErrorCode::InvalidReplicationFactor, "the 1 of"),
        (new().lanes_of(TOPIC, 2).partition_on(&[1]), ErrorCode::InvalidPlacement, source),
        (NewTopic::new(LANES).lanes_of(TOPIC, 2), ErrorCode::TopicExists, LANES),
    ] {
        refused(client.create_topic(topic).await, code, remedy);
    }
}

#[tokio::test]
async fn deleting_a_lane_topic_leaves_the_records_and_its_name_is_not_taken_on_first_use() {
    let (_cluster, client) = with_topic(2).await;
    send(&client, 0..10, 2).await;
    create_lanes(&client, LANES, 2).await;
    assert_eq!(
        drain(from_start(&client, "g").stop_at_end(true).subscribe([LANES]).await.unwrap()).await.len(),
        10
    );
    client.delete_topic(LANES).await.unwrap();

    assert_eq!(sorted_numbers(&read_all(&client, TOPIC).await), Vec::from_iter(0..10));
    eventually("its offsets to go", async || committed(&client, "g").await, Vec::is_empty).await;
    refused(client.route_once(LANES, true).await.map(drop), ErrorCode::UnknownTopic, LANES);
    client.delete_topic(TOPIC).await.unwrap();
}
