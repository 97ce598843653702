//! Brokers whose data directories are put back from older copies.

use std::path::PathBuf;
use std::process::Command;

use anabranch_client::{Client, NewTopic};
use anabranch_testkit::{Cluster, Node, eventually};
use rustix::process::Signal;

use crate::operating::{cli, expect_numbers, until_down};
use crate::support::*;

const FIRST: Node = Node::Broker(1);

async fn on_brokers(brokers: u32, replicas: &[i32]) -> (Cluster, Client) {
    start_with(cluster().brokers(brokers), NewTopic::new(TOPIC).partition_on(replicas)).await
}

async fn stop(cluster: &mut Cluster, node: Node) {
    assert!(cluster.process(node).terminate().await.success());
}

async fn until_healthy(cluster: &Cluster) {
    cli(cluster, "cluster wait").await.unwrap();
}

fn copy_first(cluster: &Cluster) -> PathBuf {
    let copy = cluster.dir().join("copy");
    assert!(Command::new("cp").arg("-R").arg(cluster.data_dir(FIRST)).arg(&copy).status().unwrap().success());
    copy
}

async fn cold_copy(cluster: &mut Cluster) -> PathBuf {
    stop(cluster, FIRST).await;
    let copy = copy_first(cluster);
    cluster.restart(FIRST).await;
    until_healthy(cluster).await;
    copy
}

fn snapshot(cluster: &mut Cluster) -> PathBuf {
    cluster.process(FIRST).signal(Signal::STOP);
    let copy = copy_first(cluster);
    cluster.process(FIRST).signal(Signal::CONT);
    copy
}

fn put_back(cluster: &Cluster, copy: PathBuf) {
    std::fs::remove_dir_all(cluster.data_dir(FIRST)).unwrap();
    std::fs::rename(copy, cluster.data_dir(FIRST)).unwrap();
}

async fn until_an_operator_is_needed(client: &Client) {
    let reason = async || {
        let offline = client.cluster_status().await.unwrap().offline.unwrap().first;
        offline.into_iter().find(|one| one.topic == TOPIC).map(|one| one.waits_for).unwrap_or_default()
    };
    let names_the_remedy =
        |reason: &String| reason.contains("broker 1 came back without") && reason.contains("elect --unclean");
    eventually("the partition to stop", reason, names_the_remedy).await;
}

/// The last broker to stop is put back from a copy, and is the first to start.
async fn loses_nothing(replicas: &[i32], is_cold_copy: bool) {
    let brokers = replicas.len() as u32;
    let (mut cluster, client) = on_brokers(brokers, replicas).await;
    send(&client, 0..10, 1).await;
    let copy = if is_cold_copy { cold_copy(&mut cluster).await } else { snapshot(&mut cluster) };
    send(&client, 10..100, 1).await;
    until_healthy(&cluster).await;
    let preferred = async || client.describe_topic(TOPIC).await.unwrap().partitions[0].leader;
    eventually("broker 1 to lead", preferred, |leader| *leader == Some(1)).await;
    for id in (1..=brokers).rev() {
        if is_cold_copy { stop(&mut cluster, Node::Broker(id)).await } else { cluster.kill(Node::Broker(id)) }
    }
    put_back(&cluster, copy);
    for id in 1..=brokers {
        cluster.restart(Node::Broker(id)).await;
    }
    until_healthy(&cluster).await;
    send(&client, 100..110, 1).await;
    expect_numbers(&client, 0..110).await;
}

#[tokio::test]
async fn a_cold_copy_of_one_of_three_replicas_is_repaired_from_the_others() {
    loses_nothing(&[1, 2, 3], true).await;
}

#[tokio::test]
async fn a_snapshot_of_one_of_three_running_replicas_is_repaired_from_the_others() {
    loses_nothing(&[1, 2, 3], false).await;
}

#[tokio::test]
async fn a_cold_copy_of_one_of_two_replicas_is_repaired_from_the_other() {
    loses_nothing(&[1, 2], true).await;
}

#[tokio::test]
async fn a_snapshot_of_one_of_two_running_replicas_is_repaired_from_the_other() {
    loses_nothing(&[1, 2], false).await;
}

#[tokio::test]
async fn a_copy_from_before_a_replica_went_on_alone_waits_for_an_operator_who_gets_the_longest_log() {
    let (mut cluster, client) = on_brokers(3, &[1, 2]).await;
    send(&client, 0..10, 1).await;
    let copy = snapshot(&mut cluster);
    send(&client, 10..20, 1).await;
    cluster.kill(Node::Broker(2));
    send(&client, 20..30, 1).await;
    cluster.kill(FIRST);
    put_back(&cluster, copy);
    cluster.restart(FIRST).await;
    cluster.restart(Node::Broker(2)).await;
    until_an_operator_is_needed(&client).await;

    cli(&cluster, "cluster elect --unclean --topic orders").await.unwrap();
    until_healthy(&cluster).await;
    expect_numbers(&client, 0..20).await;
}

/// A copy that is made file by file can show a recent version of the metadata beside older logs.
#[tokio::test]
async fn a_follower_keeps_the_committed_records_that_its_leader_lacks_and_stops_the_partition() {
    let (mut cluster, client) = on_brokers(3, &[1, 2]).await;
    send(&client, 0..10, 1).await;
    let copy = snapshot(&mut cluster);
    send(&client, 10..20, 1).await;
    // With this batch the follower hears that those before it are committed.
    send(&client, 20..21, 1).await;
    stop(&mut cluster, Node::Broker(2)).await;
    send(&client, 21..30, 1).await;
    cluster.kill(FIRST);
    std::fs::copy(cluster.data_dir(FIRST).join("metadata-version"), copy.join("metadata-version")).unwrap();
    put_back(&cluster, copy);
    cluster.restart(FIRST).await;
    cluster.restart(Node::Broker(2)).await;
    until_an_operator_is_needed(&client).await;

    stop(&mut cluster, FIRST).await;
    until_down(&client, 1).await;
    cli(&cluster, "cluster accept-disk-loss 1").await.unwrap();
    cluster.restart(FIRST).await;
    until_healthy(&cluster).await;
    expect_numbers(&client, 0..21).await;
}

#[tokio::test]
async fn a_lone_broker_that_is_put_back_uses_no_offset_again_until_an_operator_says_so() {
    let (mut cluster, client) = on_brokers(1, &[1]).await;
    send(&client, 0..10, 1).await;
    let copy = cold_copy(&mut cluster).await;
    send(&client, 10..20, 1).await;
    stop(&mut cluster, FIRST).await;
    put_back(&cluster, copy);
    cluster.restart(FIRST).await;
    until_an_operator_is_needed(&client).await;

    cli(&cluster, "cluster elect --unclean --all").await.unwrap();
    until_healthy(&cluster).await;
    expect_numbers(&client, 0..10).await;
}
