//! Kafka's `kafka-reassign-partitions` and `kafka-leader-election`.

use anabranch_client::{Client, ConfigChange, ConfigScope, NewTopic, PartitionScope};
use anabranch_testkit::{Cluster, eventually, in_repository, within_deadline};
use serde_json::json;

use crate::operating::expect_numbers;
use crate::support::*;

async fn tool(cluster: &Cluster, class: &str, flags: &str) -> String {
    let mut java = tokio::process::Command::new("java");
    java.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]);
    java.env("CLASSPATH", in_repository("target/kafka/libs/*"))
        .arg(format!("org.apache.kafka.tools.{class}"));
    java.args(flags.split_whitespace()).args(["--bootstrap-server", &cluster.bootstrap()]);
    let output =
        within_deadline(class, java.current_dir(cluster.dir()).kill_on_drop(true).output()).await.unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success() && !text.contains("Exception"), "{flags}:\n{text}");
    text
}

async fn throttle(client: &Client) -> String {
    let settings = client.describe_configs(ConfigScope::Broker(1)).await.unwrap();
    settings.into_iter().find(|one| one.name == "leader.replication.throttled.rate").unwrap().value
}

#[tokio::test]
async fn kafkas_tools_reassign_with_a_throttle_verify_and_elect() {
    let (cluster, client) =
        start_with(cluster().brokers(3), NewTopic::new(TOPIC).partition_on(&[1, 2])).await;
    client
        .alter_configs(ConfigChange::new(ConfigScope::Cluster).set("auto.leader.rebalance.enable", "false"))
        .await
        .unwrap();
    send(&client, 0..100, 1).await;
    let plan = json!({ "version": 1, "partitions": [
        { "topic": TOPIC, "partition": 0, "replicas": [3, 1] },
        { "topic": "__consumer_offsets", "partition": 0, "replicas": [3, 2, 1] },
    ]});
    std::fs::write(cluster.dir().join("plan.json"), plan.to_string()).unwrap();
    let reassign = async |flags| tool(&cluster, "reassign.ReassignPartitionsCommand", flags).await;

    let default = throttle(&client).await;
    let started = reassign("--execute --reassignment-json-file plan.json --throttle 5000000").await;
    assert!(started.contains("Successfully started partition reassignments"), "{started}");
    assert_eq!(throttle(&client).await, "5000000");
    eventually(
        "the moves",
        async || client.list_moves(PartitionScope::All).await.unwrap().count,
        |count| *count == 0,
    )
    .await;
    let verified = reassign("--verify --reassignment-json-file plan.json").await;
    assert!(verified.contains("Reassignment of partition orders-0 is completed"), "{verified}");
    assert_eq!(throttle(&client).await, default);

    let elected =
        tool(&cluster, "LeaderElectionCommand", "--election-type preferred --all-topic-partitions").await;
    assert!(
        elected.contains("Successfully completed leader election") && elected.contains("orders-0"),
        "{elected}"
    );
    assert_eq!(client.describe_topic(TOPIC).await.unwrap().partitions[0].leader, Some(3));
    expect_numbers(&client, 0..100).await;
}
