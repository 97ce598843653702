//! Backups of the metadata, and cold copies of a whole cluster.

use std::fs;

use anabranch_client::NewTopic;
use anabranch_producer::Record;
use anabranch_testkit::{Cluster, Node, eventually, in_repository};

use crate::operating::{cli, expect_numbers, json, refused, stores};
use crate::support::*;

async fn restore(cluster: &Cluster, id: u32) {
    cli(cluster, &format!("cluster restore saved --id {id} --data-dir metadata-{id}")).await.unwrap();
}

#[tokio::test]
async fn a_restore_under_running_brokers_keeps_all_that_happened_after_the_backup() {
    let placed = NewTopic::new(TOPIC).partition_on(&[1]).partition_on(&[2]);
    let (mut cluster, client) = start_with(cluster().metadata_nodes(3).brokers(3), placed).await;
    let member = Member::join(from_start(&client, "g")).await;
    send(&client, 0..60, 2).await;
    assert_eq!(json(&cluster, "cluster backup saved").await["topics"], 1);

    cli(&cluster, "cluster move --topic orders --partition 0 --replicas 3").await.unwrap();
    client.add_partitions(TOPIC, 3).await.unwrap();
    client.create_topic(NewTopic::new("later").partition_on(&[1])).await.unwrap();
    let survivor = producer(&client);
    survivor.send(Record::new("later").value("kept")).await.unwrap().await.unwrap();
    send(&client, 60..120, 3).await;
    received(&[&member], 120).await;

    (1..=3).for_each(|id| cluster.kill(Node::Metadata(id)));
    refused(&cluster, "cluster restore saved --id 1 --data-dir metadata-1", "has been used").await;
    (1..=3).for_each(|id| fs::remove_dir_all(cluster.data_dir(Node::Metadata(id))).unwrap());
    restore(&cluster, 1).await;
    restore(&cluster, 2).await;
    (1..=3).for_each(|id| cluster.spawn(Node::Metadata(id)));
    cluster.process(Node::Metadata(1)).wait_for_line("differ in what they restore").await;
    cluster.kill(Node::Metadata(3));
    fs::remove_dir_all(cluster.data_dir(Node::Metadata(3))).unwrap();
    restore(&cluster, 3).await;
    cluster.spawn(Node::Metadata(3));

    let status = async || client.cluster_status().await.unwrap();
    let status = eventually("the brokers", status, |status| {
        status.restoring && status.brokers.iter().all(|one| one.live)
    })
    .await;
    assert_eq!(status.offline.unwrap().count, status.partitions);
    // A broker answers from its old image until its watch brings the restored one, which may be after it registers.
    let describe = async || cli(&cluster, "topics --describe --topic orders --request-timeout-ms 2000").await;
    let refusal = eventually("the restored image", describe, Result::is_err).await.unwrap_err();
    assert!(refusal.contains("finish-restore"), "{refusal}");
    assert_eq!(json(&cluster, "cluster finish-restore").await["count"], 0);
    cli(&cluster, "cluster wait").await.unwrap();

    survivor.send(Record::new(TOPIC).value("120").partition(0)).await.unwrap().await.unwrap();
    send(&client, 121..150, 3).await;
    expect_numbers(&client, 0..150).await;
    let distinct = async || {
        sorted_numbers(&member.records()).into_iter().collect::<std::collections::BTreeSet<_>>().len()
    };
    eventually("the group to go on", distinct, |count| *count == 150).await;
    member.leave().await;
    assert_eq!(committed(&client, "g").await, [60, 60, 30]);

    assert_eq!(read_all(&client, "later").await.len(), 1);
    assert!(!cluster.data_dir(Node::Metadata(1)).join("restore").exists());
    cluster.start_all().await;
    expect_numbers(&client, 0..150).await;
    assert!(stores(&cluster, 1, "later-0"));
}

#[tokio::test]
async fn a_lone_metadata_node_that_went_back_is_refused_and_restored_from_a_brokers_copy() {
    let (mut cluster, client) = with_topic(1).await;
    let dir = cluster.data_dir(Node::Metadata(1));
    let older = cluster.dir().join("older");
    cluster.kill(Node::Metadata(1));
    assert!(std::process::Command::new("cp").arg("-R").args([&dir, &older]).status().unwrap().success());
    cluster.start_all().await;
    cli(&cluster, "configs --alter --topic orders --add-config retention.ms=-1").await.unwrap();
    send(&client, 0..10, 1).await;
    client.add_partitions(TOPIC, 8).await.unwrap();

    cluster.nodes().into_iter().for_each(|node| cluster.kill(node));
    fs::remove_dir_all(&dir).unwrap();
    fs::rename(&older, &dir).unwrap();
    cluster.nodes().into_iter().for_each(|node| cluster.spawn(node));
    cluster.process(Node::Broker(1)).wait_for_line("the metadata service has gone back").await;

    cluster.kill(Node::Metadata(1));
    fs::remove_dir_all(&dir).unwrap();
    fs::copy(cluster.data_dir(Node::Broker(1)).join("metadata-copy"), cluster.dir().join("saved")).unwrap();
    restore(&cluster, 1).await;
    cluster.restart(Node::Metadata(1)).await;
    cluster.process(Node::Broker(1)).wait_for_line(" is ready").await;
    cli(&cluster, "cluster finish-restore").await.unwrap();
    let topic = client.describe_topic(TOPIC).await.unwrap();
    assert_eq!((topic.partitions.len(), &*topic.configs["retention.ms"]), (8, "-1"));
    send(&client, 10..20, 1).await;
    expect_numbers(&client, 0..20).await;
}

#[tokio::test]
async fn a_cold_copy_of_every_directory_runs_under_new_addresses() {
    let shape = || cluster().metadata_nodes(3).brokers(3);
    let (mut original, client) = start_with(shape(), topic(3)).await;
    send(&client, 0..90, 3).await;
    let member = Member::join(from_start(&client, "g")).await;
    received(&[&member], 90).await;
    member.leave().await;
    let cluster_id = client.describe_cluster().await.unwrap().cluster_id;

    let mut copy = shape().start().await;
    for node in original.nodes().into_iter().rev() {
        assert!(original.process(node).terminate().await.success());
        copy.kill(node);
    }
    for node in original.nodes().into_iter().filter(|node| !matches!(node, Node::Coordinator(_))) {
        fs::remove_dir_all(copy.data_dir(node)).unwrap();
        let copied = std::process::Command::new("cp")
            .arg("-R")
            .arg(original.data_dir(node))
            .arg(copy.data_dir(node))
            .status();
        assert!(copied.unwrap().success());
    }
    copy.start_all().await;
    cli(&copy, "cluster wait").await.unwrap();
    let client = copy.client().await;
    assert_eq!(client.describe_cluster().await.unwrap().cluster_id, cluster_id);
    send(&client, 90..120, 3).await;
    expect_numbers(&client, 0..120).await;
    assert_eq!(committed(&client, "g").await, [30, 30, 30]);
}

#[tokio::test]
async fn a_backup_of_format_1_is_restored_and_a_damaged_one_is_refused() {
    let sample = fs::read(in_repository("crates/metadata/tests/data/backup-1")).unwrap();
    let mut cluster = cluster().start().await;
    for node in cluster.nodes() {
        cluster.kill(node);
    }
    for node in [Node::Metadata(1), Node::Broker(1)] {
        fs::remove_dir_all(cluster.data_dir(node)).unwrap();
    }
    let mut flipped = sample.clone();
    flipped[100] ^= 1;
    for (content, cause) in [
        (&flipped[..], "fails its checksum"),
        (&sample[..sample.len() - 1], "fails its checksum"),
        (b"", "is not a backup"),
    ] {
        fs::write(cluster.dir().join("saved"), content).unwrap();
        refused(&cluster, "cluster restore saved --id 1 --data-dir metadata-1", cause).await;
    }
    assert!(!cluster.data_dir(Node::Metadata(1)).exists());

    // The sample's one broker had the only replica of everything, so an empty one cannot take its id unasked.
    fs::write(cluster.dir().join("saved"), sample).unwrap();
    restore(&cluster, 1).await;
    cluster.restart(Node::Metadata(1)).await;
    cluster.spawn(Node::Broker(1));
    cluster.process(Node::Broker(1)).wait_for_line("has the only whole replica").await;
    let mut other = cluster.command(Node::Broker(1)).get_args().map(ToOwned::to_owned).collect::<Vec<_>>();
    let id = other.iter().position(|word| word == "--id").unwrap() + 1;
    other[id] = "2".into();
    cluster.kill(Node::Broker(1));
    fs::remove_dir_all(cluster.data_dir(Node::Broker(1))).unwrap();
    let mut command = std::process::Command::new(crate::support::binary());
    let mut broker =
        anabranch_testkit::Process::spawn(command.args(other), &cluster.dir().join("broker-2.log"));
    broker.wait_for_line(" is ready").await;

    refused(&cluster, "cluster finish-restore", "broker 1 has not registered").await;
    cli(&cluster, "cluster accept-disk-loss 1").await.unwrap();
    assert_eq!(json(&cluster, "cluster finish-restore").await["count"], 3);
    cli(&cluster, "cluster drain 1 --no-wait").await.unwrap();
    cli(&cluster, "cluster accept-disk-loss 1").await.unwrap();
    cli(&cluster, "cluster remove 1").await.unwrap();
    let client = cluster.client().await;
    assert_eq!(client.describe_topic(TOPIC).await.unwrap().configs["retention.ms"], "-1");
    send(&client, 0..9, 3).await;
    expect_numbers(&client, 0..9).await;
}
