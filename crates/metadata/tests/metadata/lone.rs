//! One metadata node.

use std::fs;
use std::time::Duration;

use anabranch_api::internal::Role;
use anabranch_api::{ErrorCode, NodeId};
use anabranch_metadata::Config;
use anabranch_server::DataDir;
use tempfile::TempDir;

use crate::harness::*;

fn frequent_snapshots(config: &mut Config) {
    config.snapshot_interval = 8;
}

#[tokio::test]
async fn a_lone_node_leads_without_an_election_timeout_and_a_restart_keeps_everything() {
    let dir = TempDir::new().unwrap();
    let never = |config: &mut Config| config.election_timeout = Duration::from_secs(3600);
    let node = Lone::start(dir.path(), never).await.unwrap();
    let broker = Follower::join(&node.addresses, Role::Broker, 1).await;
    let coordinator = Follower::join(&node.addresses, Role::Coordinator, 1).await;
    create(&node.addresses, "orders", 3).await.unwrap();
    assert!(broker.image().topic("orders").is_some() && coordinator.image().topic("orders").is_some());
    let before = image(&node.addresses[0]).await;
    drop(broker);
    drop(coordinator);
    stop(node.running).await;

    let node = Lone::start(dir.path(), never).await.unwrap();
    assert_eq!(image(&node.addresses[0]).await, before);
    let stamp = fs::read_to_string(dir.path().join("node.properties")).unwrap();
    assert!(stamp.contains(&before.cluster.unwrap().cluster_id));
}

#[tokio::test]
async fn a_restart_needs_the_snapshot_once_the_log_is_purged_and_keeps_everything() {
    let dir = TempDir::new().unwrap();
    let node = Lone::start(dir.path(), frequent_snapshots).await.unwrap();
    let broker = Follower::join(&node.addresses, Role::Broker, 1).await;
    create(&node.addresses, "wide", 20_000).await.unwrap();
    stop(broker.running).await;
    churn(&node.addresses, 30).await;
    let (before, parts, _) = watch(&node.addresses[0]).await.unwrap();
    assert!(parts > 1);
    stop(node.running).await;

    let path = dir.path().join("snapshot");
    let whole = fs::read(&path).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 4;
    fs::write(&path, flipped).unwrap();
    let damaged = format!("{} is damaged", path.display());
    assert!(Lone::refusal(dir.path(), |_| {}).await.starts_with(&damaged));
    fs::remove_file(&path).unwrap();
    assert!(Lone::refusal(dir.path(), |_| {}).await.starts_with(&format!("{damaged}: it is missing")));

    fs::write(&path, whole).unwrap();
    let node = Lone::start(dir.path(), |_| {}).await.unwrap();
    assert!(image(&node.addresses[0]).await == before);
}

#[tokio::test]
async fn a_change_is_answered_only_once_every_live_node_has_applied_it() {
    let dir = TempDir::new().unwrap();
    let node = Lone::start(dir.path(), |_| {}).await.unwrap();
    let broker = Follower::idle(&node.addresses, Role::Broker, 1).await;
    let addresses = node.addresses.clone();
    let creation = tokio::spawn(async move { create(&addresses, "orders", 1).await });
    broker.sees(|image| image.topic("orders").is_some()).await;
    let version = broker.image().version;
    // Later changes are not held up meanwhile.
    churn(&node.addresses, 3).await;
    assert!(!creation.is_finished());
    broker.membership.report_applied(version);
    assert_eq!(within(creation).await.unwrap(), Ok(version));
}

#[tokio::test]
async fn a_dead_broker_is_fenced_and_stops_holding_up_a_change() {
    let dir = TempDir::new().unwrap();
    let node =
        Lone::start(dir.path(), |config| config.session_timeout = Duration::from_secs(1)).await.unwrap();
    let survivor = Follower::join(&node.addresses, Role::Broker, 1).await;
    drop(Follower::join(&node.addresses, Role::Broker, 2).await);
    create(&node.addresses, "orders", 2).await.unwrap();
    survivor.sees(|image| !image.brokers[&NodeId(2)].live).await;
    assert_eq!(create(&node.addresses, "orders", 2).await.unwrap_err().code(), ErrorCode::TopicExists);
}

#[tokio::test]
async fn a_directory_that_is_in_use_or_of_another_node_and_an_even_quorum_are_refused() {
    let dir = TempDir::new().unwrap();
    let node = Lone::start(dir.path(), |_| {}).await.unwrap();
    assert!(Lone::refusal(dir.path(), |_| {}).await.contains("is in use"));
    stop(node.running).await;

    let other_id = |config: &mut Config| {
        config.id = NodeId(2);
        config.peers = [(NodeId(2), config.peers[&NodeId(1)].clone())].into();
    };
    assert!(Lone::refusal(dir.path(), other_id).await.contains("belongs to metadata 1"));
    let peers = |count| {
        move |config: &mut Config| {
            config.peers = (1..=count).map(|id| (NodeId(id), config.peers[&NodeId(1)].clone())).collect();
        }
    };
    assert!(Lone::refusal(dir.path(), peers(2)).await.contains("1, 3 or 5"));
}

#[tokio::test]
async fn a_node_that_stops_while_it_stamps_its_directory_leaves_it_unlocked() {
    for _ in 0..20 {
        let dir = TempDir::new().unwrap();
        stop(Lone::start(dir.path(), |_| {}).await.unwrap().running).await;
        DataDir::open(dir.path(), "metadata", NodeId(1)).unwrap();
    }
}

#[tokio::test]
async fn a_node_that_lost_its_log_does_not_found_a_second_cluster() {
    let dir = TempDir::new().unwrap();
    let node = Lone::start(dir.path(), |_| {}).await.unwrap();
    let stamp = dir.path().join("node.properties");
    eventually(async || fs::read_to_string(&stamp).unwrap().contains("cluster.id").then_some(())).await;
    stop(node.running).await;

    fs::remove_dir_all(dir.path().join("log")).unwrap();
    assert!(Lone::refusal(dir.path(), |_| {}).await.contains("log/db is damaged"));
    fs::remove_file(dir.path().join("log.synced")).unwrap();
    let refusal = Lone::refusal(dir.path(), |_| {}).await;
    assert!(refusal.contains("log is damaged: it is empty"), "{refusal}");
}

#[tokio::test]
async fn an_older_copy_stops_serving_once_a_restarted_broker_calls_even_if_its_version_has_caught_up() {
    let root = TempDir::new().unwrap();
    let dir = root.path().join("metadata");
    let older = root.path().join("older");
    let broker_dir = TempDir::new().unwrap();
    let node = Lone::start(&dir, |_| {}).await.unwrap();
    stop(node.running).await;
    copy_dir(&dir, &older);

    let node = Lone::start(&dir, |_| {}).await.unwrap();
    let broker = Follower::idle_in(Some(broker_dir.path()), &node.addresses, Role::Broker, 1).await;
    within(broker.membership.stored(broker.image().version)).await;
    stop(broker.running).await;
    stop(node.running).await;

    copy_dir(&older, &dir);
    for _ in 0..2 {
        let node = Lone::start(&dir, |_| {}).await.unwrap();
        churn(&node.addresses, 5).await;
        tokio::select! {
            _ = Follower::idle_in(Some(broker_dir.path()), &node.addresses, Role::Broker, 1) => {
                panic!("the broker was let in")
            }
            () = refuses_with(&node.addresses[0], "has gone back: broker 1 has seen") => {}
        }
        stop(node.running).await;
    }
}
