//! Three replicas, and what becomes of them when brokers stop, die, or lose their data.

use std::path::PathBuf;

use anabranch_api::v1;
use anabranch_client::{Client, ErrorCode, NewTopic, OffsetSpec};
use anabranch_producer::{Producer, Record};
use anabranch_testkit::{Cluster, Node, eventually};

use crate::support::*;

async fn three_brokers(topic: NewTopic) -> (Cluster, Client) {
    start_with(cluster().brokers(3), topic).await
}

/// Waits until every partition of a topic is as `wanted`, and returns the first.
async fn until(client: &Client, topic: &str, wanted: impl Fn(&v1::Partition) -> bool) -> v1::Partition {
    let described = async || client.describe_topic(topic).await.unwrap().partitions;
    eventually("the partitions", described, |partitions| partitions.iter().all(&wanted)).await.remove(0)
}

async fn in_sync(client: &Client, count: usize) -> v1::Partition {
    until(client, TOPIC, |partition| partition.in_sync_replicas.len() == count).await
}

fn broker(id: i32) -> Node {
    Node::Broker(id as u32)
}

/// The segments of the topic's partition 0 on one broker, in order.
fn segments(cluster: &Cluster, id: i32) -> Vec<PathBuf> {
    let entries = |dir| std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let dirs = entries(cluster.data_dir(broker(id)).join("logs"))
        .filter(|dir| dir.to_string_lossy().contains("orders-0"));
    let mut files: Vec<_> =
        dirs.flat_map(entries).filter(|file| file.extension().is_some_and(|kind| kind == "log")).collect();
    files.sort();
    files
}

async fn expect_same_bytes(cluster: &Cluster) {
    let stored = |id| {
        segments(cluster, id)
            .iter()
            .flat_map(|file| std::fs::read(file).unwrap_or_default())
            .collect::<Vec<_>>()
    };
    let same = async || !stored(1).is_empty() && stored(1) == stored(2) && stored(2) == stored(3);
    eventually("the replicas to be the same", same, |same| *same).await;
}

/// Stops the other two, so that what is read comes from this broker.
async fn numbers_on(cluster: &mut Cluster, client: &Client, id: i32) -> Vec<i32> {
    until(client, "__consumer_offsets", |partition| partition.in_sync_replicas.len() == 3).await;
    for other in (1..=3).filter(|other| *other != id) {
        assert!(cluster.process(broker(other)).terminate().await.success());
        // A new leader learns what is committed while it still has a follower.
        client.list_offsets(TOPIC, &[], OffsetSpec::Latest).await.ok();
    }
    cluster.restart(broker(id % 3 + 1)).await;
    assert_eq!(in_sync(client, 2).await.leader, Some(id));
    sorted_numbers(&read_all(client, TOPIC).await)
}

#[tokio::test]
async fn a_killed_leaders_records_are_read_from_its_successor_and_it_leads_again_once_it_is_back() {
    let (mut cluster, client) = three_brokers(topic(1)).await;
    send(&client, 0..100, 1).await;
    let first = in_sync(&client, 3).await.leader.unwrap();
    cluster.kill(broker(first));
    send(&client, 100..200, 1).await;
    assert_eq!(sorted_numbers(&read_all(&client, TOPIC).await), Vec::from_iter(0..200));

    cluster.restart(broker(first)).await;
    until(&client, TOPIC, |partition| partition.leader == Some(first)).await;
    expect_same_bytes(&cluster).await;
}

#[tokio::test]
async fn below_the_minimum_acks_all_is_refused_and_what_only_the_leader_had_is_cut_when_another_leads() {
    let (mut cluster, client) = three_brokers(topic(1)).await;
    send(&client, 0..10, 1).await;
    let [leader, second, third] = in_sync(&client, 3).await.replicas[..] else { unreachable!() };
    cluster.kill(broker(third));
    in_sync(&client, 2).await;
    assert!(cluster.process(broker(second)).terminate().await.success());
    in_sync(&client, 1).await;

    let impatient =
        Producer::builder(&client).delivery_timeout(std::time::Duration::from_secs(1)).build().unwrap();
    let error = impatient.send(Record::new(TOPIC).value("-1")).await.unwrap().await.unwrap_err();
    assert!(error.message().contains("min.insync.replicas is 2, and only 1 in sync"), "{error}");
    let hasty = Producer::builder(&client).acks(anabranch_producer::Acks::Leader).build().unwrap();
    assert_eq!(hasty.send(Record::new(TOPIC).value("-2")).await.unwrap().await.unwrap().offset, Some(10));
    assert_eq!(read_all(&client, TOPIC).await.len(), 10);

    // The third left while commits could still go on, so it may not lead.
    cluster.kill(broker(leader));
    cluster.restart(broker(third)).await;
    in_sync(&client, 0).await;
    let error = client
        .list_offsets_once(TOPIC, &[], OffsetSpec::Latest, anabranch_testkit::DEADLINE)
        .await
        .unwrap()
        .remove(0)
        .unwrap_err();
    assert_eq!(error.code(), ErrorCode::LeaderNotAvailable);
    assert!(error.message().ends_with(&format!("it waits for broker {second} or {leader}")), "{error}");

    cluster.restart(broker(second)).await;
    send(&client, 10..20, 1).await;
    cluster.restart(broker(leader)).await;
    expect_same_bytes(&cluster).await;
    assert_eq!(sorted_numbers(&read_all(&client, TOPIC).await), Vec::from_iter(0..20));
}

#[tokio::test]
async fn a_broker_with_a_wiped_disk_rebuilds_from_where_its_leader_starts() {
    let (mut cluster, client) = three_brokers(topic(1).config("segment.bytes", "1024")).await;
    for step in 0..10 {
        send(&client, step * 50..(step + 1) * 50, 1).await;
    }
    client.delete_records(TOPIC, 0, 125).await.unwrap();
    let victim = in_sync(&client, 3).await.leader.unwrap();
    cluster.kill(broker(victim));
    std::fs::remove_dir_all(cluster.data_dir(broker(victim))).unwrap();
    cluster.restart(broker(victim)).await;
    in_sync(&client, 3).await;
    assert_eq!(numbers_on(&mut cluster, &client, victim).await, Vec::from_iter(125..500));
}

#[tokio::test]
async fn a_damaged_segment_is_rebuilt_from_a_peer_and_no_reader_hears_of_it() {
    let (mut cluster, client) = three_brokers(topic(1)).await;
    send(&client, 0..100, 1).await;
    let victim = in_sync(&client, 3).await.leader.unwrap();
    expect_same_bytes(&cluster).await;
    let segment = segments(&cluster, victim).remove(0);
    let mut bytes = std::fs::read(&segment).unwrap();
    bytes[70] ^= 1;
    std::fs::write(&segment, bytes).unwrap();

    assert_eq!(sorted_numbers(&read_all(&client, TOPIC).await), Vec::from_iter(0..100));
    cluster.process(broker(victim)).wait_for_line(&segment.to_string_lossy()).await;
    expect_same_bytes(&cluster).await;
    in_sync(&client, 3).await;
}

#[tokio::test]
async fn in_a_rolling_restart_no_error_reaches_an_application_and_acks_1_loses_nothing() {
    let (mut cluster, client) =
        start_with(cluster().brokers(3).coordinators(2).metadata_nodes(3), topic(3)).await;
    let member = Member::join(from_start(&client, "g")).await;
    let producer = Producer::builder(&client).acks(anabranch_producer::Acks::Leader).build().unwrap();
    let mut sent = 0;
    for node in cluster.nodes() {
        let restart = async {
            assert!(cluster.process(node).terminate().await.success());
            cluster.restart(node).await;
            in_sync(&client, 3).await;
            until(&client, "__consumer_offsets", |partition| partition.in_sync_replicas.len() == 3).await;
        };
        let mut restart = std::pin::pin!(restart);
        while futures_util::FutureExt::now_or_never(restart.as_mut()).is_none() {
            let value = sent.to_string();
            producer.send(Record::new(TOPIC).value(&value).partition(sent % 3)).await.unwrap().await.unwrap();
            sent += 1;
        }
    }
    // With acks=1 the last writes are answered before the high watermark passes them.
    let read = async || sorted_numbers(&read_all(&client, TOPIC).await);
    let missing = async || {
        let stored = read().await;
        Vec::from_iter((0..sent).filter(|number| stored.binary_search(number).is_err()))
    };
    eventually("every acknowledged record", missing, Vec::is_empty).await;
    // Without idempotence a write whose answer was lost is made twice.
    let stored = read().await;
    assert_eq!(sorted_numbers(&received(&[&member], stored.len()).await), stored);
}

#[tokio::test]
async fn while_the_metadata_service_is_down_new_producers_write_and_groups_read() {
    let (mut cluster, client) = three_brokers(topic(3)).await;
    send(&client, 0..30, 3).await;
    cluster.kill(Node::Metadata(1));
    let client = cluster.client().await;
    send(&client, 30..60, 3).await;
    let member = Member::join(from_start(&client, "g")).await;
    assert_eq!(sorted_numbers(&received(&[&member], 60).await), Vec::from_iter(0..60));
    member.leave().await;
    assert_eq!(committed(&client, "g").await, [20, 20, 20]);
}

#[tokio::test]
async fn with_unclean_elections_enabled_a_stale_replica_leads_and_the_others_follow_it() {
    let (mut cluster, client) =
        three_brokers(topic(1).config("unclean.leader.election.enable", "true")).await;
    send(&client, 0..10, 1).await;
    let [leader, second, stale] = in_sync(&client, 3).await.replicas[..] else { unreachable!() };
    cluster.kill(broker(stale));
    in_sync(&client, 2).await;
    send(&client, 100..110, 1).await;
    cluster.kill(broker(second));
    in_sync(&client, 1).await;
    cluster.kill(broker(leader));
    cluster.restart(broker(stale)).await;
    until(&client, TOPIC, |partition| partition.leader == Some(stale)).await;

    cluster.restart(broker(second)).await;
    cluster.restart(broker(leader)).await;
    send(&client, 10..20, 1).await;
    expect_same_bytes(&cluster).await;
    assert_eq!(sorted_numbers(&read_all(&client, TOPIC).await), Vec::from_iter(0..20));
}
