//! `anabranch cluster` on real processes: health, moves, drains, elections and lost disks.

use anabranch_client::{Client, ConfigChange, ConfigScope, NewTopic, PartitionScope};
use anabranch_producer::{Acks, Producer, Record};
use anabranch_testkit::{Cluster, Cut, Held, Node, Party, eventually, within_deadline};
use serde_json::{Value, json};

use crate::support::binary;
use crate::support::*;

/// Runs a line of the CLI. It returns standard output, or standard error if the command failed.
pub(crate) async fn cli(cluster: &Cluster, line: &str) -> Result<String, String> {
    let mut command = tokio::process::Command::new(binary());
    command.args(line.split_whitespace()).env("ANABRANCH_BOOTSTRAP_SERVER", cluster.bootstrap());
    let output =
        within_deadline(line, command.current_dir(cluster.dir()).kill_on_drop(true).output()).await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

pub(crate) async fn refused(cluster: &Cluster, line: &str, cause: &str) {
    let message = cli(cluster, line).await.unwrap_err();
    assert!(message.contains(cause), "{line}: {message}");
}

pub(crate) async fn json(cluster: &Cluster, line: &str) -> Value {
    serde_json::from_str(&cli(cluster, &format!("{line} --output json")).await.unwrap()).unwrap()
}

pub(crate) async fn until_down(client: &Client, id: i32) {
    let brokers = async || client.cluster_status().await.unwrap().brokers;
    eventually("a broker to be fenced", brokers, |all| all.iter().any(|one| one.id == id && !one.live)).await;
}

pub(crate) async fn expect_numbers(client: &Client, numbers: impl IntoIterator<Item = i32>) {
    assert_eq!(sorted_numbers(&read_all(client, TOPIC).await), Vec::from_iter(numbers));
}

/// Whether a broker's disk has a log whose name starts with this.
pub(crate) fn stores(cluster: &Cluster, broker: u32, prefix: &str) -> bool {
    let logs = std::fs::read_dir(cluster.data_dir(Node::Broker(broker)).join("logs")).unwrap();
    logs.flatten().any(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
}

fn column(status: &Value, list: &str, field: &str) -> Vec<Value> {
    status[list].as_array().unwrap().iter().map(|one| one[field].clone()).collect()
}

#[tokio::test]
async fn status_names_what_is_wrong_even_while_the_metadata_service_is_down() {
    let (mut cluster, client) =
        start_with(cluster().brokers(3), NewTopic::new(TOPIC).partition_on(&[3])).await;
    cli(&cluster, "cluster wait").await.unwrap();
    let status = json(&cluster, "cluster").await;
    assert_eq!(column(&status, "brokers", "replicas"), [33, 33, 34]);
    assert_eq!(column(&status, "metadata_nodes", "versions"), [json!({ "min": 1, "max": 2 })]);
    assert_eq!(column(&status, "coordinators", "shards"), [32]);
    cli(&cluster, "cluster raise-version 2").await.unwrap();
    refused(&cluster, "cluster raise-version 3", "metadata node 1 runs at versions 1 to 2").await;

    cluster.kill(Node::Broker(3));
    until_down(&client, 3).await;
    refused(&cluster, "cluster wait --timeout-ms 3000", "broker 3 is down; 1 partition is offline").await;
    let unavailable = cli(&cluster, "topics --describe --unavailable-partitions").await.unwrap();
    assert_eq!(
        unavailable,
        "\tTopic: orders\tPartition: 0\tLeader: none\tReplicas: 3\tIsr: \tElr: 3\tLastKnownElr: \n"
    );

    cluster.kill(Node::Metadata(1));
    let status = json(&cluster, "cluster status").await;
    assert_eq!(column(&status, "metadata_nodes", "state"), ["unreachable"]);
    assert_eq!(column(&status["offline"], "partitions", "waits_for"), ["broker 3"]);
    let text = cli(&cluster, "cluster").await.unwrap();
    assert!(
        text.contains("the metadata service has no leader") && text.contains("... and 13 more"),
        "{text}"
    );

    cluster.spawn(Node::Broker(3));
    cluster.spawn(Node::Metadata(1));
    assert_eq!(json(&cluster, "cluster wait").await["healthy"], true);
}

#[tokio::test]
async fn a_broker_is_drained_and_removed_and_balancing_fills_a_new_one() {
    let (mut cluster, client) = start_with(cluster().brokers(4), topic(7)).await;
    // With the internal topics there are 40 partitions.
    send(&client, 0..400, 7).await;
    assert_eq!(json(&cluster, "cluster drain 4").await["count"], 30);
    eventually("the copies to be deleted", async || stores(&cluster, 4, TOPIC), |stores| !stores).await;
    refused(&cluster, "cluster drain 3", "has a replication factor of 3").await;
    refused(&cluster, "cluster move --topic orders --partition 0 --replicas 4", "broker 4 is drained").await;
    refused(&cluster, "cluster remove 4", "broker 4 is running").await;
    assert!(cluster.process(Node::Broker(4)).terminate().await.success());
    cli(&cluster, "cluster wait").await.unwrap();
    cli(&cluster, "cluster remove 4").await.unwrap();
    refused(&cluster, "cluster drain 4 --undo", "there is no broker 4").await;

    cluster.restart(Node::Broker(4)).await;
    let planned = json(&cluster, "cluster balance --dry-run").await;
    assert_eq!(column(&json(&cluster, "cluster").await, "brokers", "replicas"), [40, 40, 40, 0]);
    assert_eq!(json(&cluster, "cluster balance").await["count"], planned["count"]);
    cli(&cluster, "cluster wait").await.unwrap();
    cli(&cluster, "cluster elect --all").await.unwrap();
    let status = json(&cluster, "cluster").await;
    assert_eq!(column(&status, "brokers", "replicas"), [30; 4]);
    assert_eq!(column(&status, "brokers", "leaderships"), [10; 4]);
    assert_eq!(json(&cluster, "cluster balance").await["count"], 0);

    cluster.kill(Node::Broker(1));
    until_down(&client, 1).await;
    cli(&cluster, "cluster remove 1").await.unwrap();
    cli(&cluster, "cluster wait").await.unwrap();
    expect_numbers(&client, 0..400).await;
}

#[tokio::test]
async fn a_throttled_move_shows_its_progress_and_can_be_cancelled() {
    let cluster = cluster().brokers(3).start().await;
    let client = cluster.client().await;
    cli(&cluster, "topics --create --topic orders --replica-assignment 1:2").await.unwrap();
    let producer = producer(&client);
    let value = vec![7; 100_000];
    for _ in 0..100 {
        producer.send(Record::new(TOPIC).value(&value)).await.unwrap();
    }
    producer.close().await.unwrap();
    let settings = || ConfigChange::new(ConfigScope::Cluster);
    let throttle = "leader.replication.throttled.rate";
    client.alter_configs(settings().set(throttle, "1000")).await.unwrap();

    cli(&cluster, "cluster move --topic orders --partition 0 --replicas 1,3 --no-wait").await.unwrap();
    let progress = async || client.list_moves(PartitionScope::All).await.unwrap().moves.remove(0);
    let progress = eventually("some progress", progress, |progress| progress.copied_bytes > 0).await;
    assert!(
        progress.total_bytes > 10_000_000 && progress.copied_bytes < progress.total_bytes,
        "{progress:?}"
    );
    let described = cli(&cluster, "topics --describe --topic orders").await.unwrap();
    assert!(
        described.contains("Replicas: 1,3,2\tIsr: 1,2\tAdding Replicas: 3\tRemoving Replicas: 2\t"),
        "{described}"
    );
    assert_eq!(
        cli(&cluster, "topics --describe --topic orders --under-replicated-partitions").await.unwrap(),
        ""
    );

    assert_eq!(json(&cluster, "cluster cancel --all").await["partitions"][0]["replicas"], json!([1, 2]));
    refused(&cluster, "cluster cancel --topic orders --partition 0", "orders-0: it is not moving").await;
    client.alter_configs(settings().unset(throttle)).await.unwrap();
    let moved = cli(&cluster, "cluster move --topic orders --partition 0 --replicas 3").await;
    assert_eq!(moved.unwrap(), "orders-0 is on 3.\n");
    assert_eq!(read_all(&client, TOPIC).await.len(), 100);
}

#[tokio::test]
async fn an_unclean_election_loses_what_its_leader_lacks_and_the_old_leader_follows() {
    let (mut cluster, client) =
        start_with(cluster().brokers(3), NewTopic::new(TOPIC).partition_on(&[1, 2])).await;
    send(&client, 0..10, 1).await;
    cluster.kill(Node::Broker(2));
    send(&client, 10..20, 1).await;
    cluster.kill(Node::Broker(1));
    until_down(&client, 1).await;
    cluster.restart(Node::Broker(2)).await;
    refused(&cluster, "cluster elect --topic orders", "is not in sync").await;
    assert_eq!(json(&cluster, "cluster elect --topic orders --unclean").await["partitions"][0]["leader"], 2);
    send(&client, 20..25, 1).await;

    cluster.restart(Node::Broker(1)).await;
    cli(&cluster, "cluster wait").await.unwrap();
    cli(&cluster, "cluster elect --topic orders --partition 0").await.unwrap();
    assert_eq!(client.describe_topic(TOPIC).await.unwrap().partitions[0].leader, Some(1));
    expect_numbers(&client, (0..10).chain(20..25)).await;
}

#[tokio::test]
async fn a_preferred_election_hands_over_only_once_the_new_leader_has_every_acks_1_write() {
    let builder = cluster().brokers(3).proxied(1);
    let (mut cluster, client) = start_with(builder, NewTopic::new(TOPIC).partition_on(&[1, 2, 3])).await;
    let settings = ConfigChange::new(ConfigScope::Cluster)
        .set("auto.leader.rebalance.enable", "false")
        .set("replica.lag.time.max.ms", "600000");
    client.alter_configs(settings).await.unwrap();
    cluster.restart(Node::Broker(1)).await;
    cli(&cluster, "cluster wait").await.unwrap();

    cluster.network().cut([Cut::Calls(Party::Node(Node::Broker(1)), Party::Node(Node::Broker(2)))]);
    let hasty = Producer::builder(&client).acks(Acks::Leader).build().unwrap();
    hasty.send(Record::new(TOPIC).value("0")).await.unwrap().await.unwrap();
    refused(&cluster, "cluster elect --topic orders", "has yet to hand over to broker 1").await;

    cluster.network().heal(Held::AreLost);
    let leader = async || client.describe_topic(TOPIC).await.unwrap().partitions[0].leader;
    eventually("the handover", leader, |leader| *leader == Some(1)).await;
    expect_numbers(&client, [0]).await;
}

#[tokio::test]
async fn a_broker_that_lost_the_only_replica_is_let_in_once_the_loss_is_accepted() {
    let (mut cluster, client) =
        start_with(cluster().brokers(3), NewTopic::new(TOPIC).partition_on(&[3])).await;
    send(&client, 0..10, 1).await;
    cluster.kill(Node::Broker(3));
    until_down(&client, 3).await;
    std::fs::remove_dir_all(cluster.data_dir(Node::Broker(3))).unwrap();
    assert_eq!(json(&cluster, "cluster accept-disk-loss 3 --dry-run").await["count"], 1);
    cluster.spawn(Node::Broker(3));
    cluster.process(Node::Broker(3)).wait_for_line("`anabranch cluster accept-disk-loss 3`").await;

    assert_eq!(column(&json(&cluster, "cluster accept-disk-loss 3").await, "partitions", "topic"), [TOPIC]);
    cluster.restart(Node::Broker(3)).await;
    cli(&cluster, "cluster wait").await.unwrap();
    send(&client, 10..20, 1).await;
    expect_numbers(&client, 10..20).await;
}

#[tokio::test]
async fn each_metadata_node_in_turn_loses_its_disk_and_is_replaced() {
    let (mut cluster, client) = start_with(cluster().metadata_nodes(3), topic(1)).await;
    for id in 1..=3 {
        let log = cluster.process(Node::Metadata(id)).output();
        assert!(!log.contains("lost its data directory"), "{log}");
    }
    refused(&cluster, "cluster replace-metadata 4", "there is no metadata node 4").await;
    for id in 1..=3 {
        let node = Node::Metadata(id);
        let replace = format!("cluster replace-metadata {id}");
        cluster.kill(node);
        std::fs::remove_dir_all(cluster.data_dir(node)).unwrap();
        client.create_topic(NewTopic::new(format!("without-{id}"))).await.unwrap();
        refused(&cluster, &replace, "start it with an empty data directory").await;
        cluster.spawn(node);
        cluster.process(node).wait_for_line(&replace).await;
        assert_eq!(json(&cluster, "cluster").await["metadata_nodes"][id as usize - 1]["state"], "empty");
        cli(&cluster, &replace).await.unwrap();
        cli(&cluster, &replace).await.unwrap();
        cli(&cluster, "cluster wait").await.unwrap();
    }
    cluster.start_all().await;
    assert_eq!(client.list_topics().await.unwrap().len(), 4);
}
