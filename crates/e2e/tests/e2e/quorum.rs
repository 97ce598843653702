//! The metadata quorum grows and shrinks, on real processes.

use std::fs;
use std::ops::RangeInclusive;
use std::process::Command;

use anabranch_client::{Client, MetadataNodeState as State, NewTopic};
use anabranch_producer::Record;
use anabranch_testkit::{Cluster, Node, eventually};
use futures_util::FutureExt;
use serde_json::json;

use crate::operating::{cli, json, refused};
use crate::support::*;

const FIRST: Node = Node::Metadata(1);

/// A cluster with one metadata node, of which alone its nodes are told. Four more have ports.
async fn start_with_one(brokers: u32) -> (Cluster, Client) {
    let mut cluster = cluster().metadata_nodes(5).brokers(brokers).prepare();
    for node in cluster.nodes() {
        if node == FIRST || !matches!(node, Node::Metadata(_)) {
            cluster.set_metadata_nodes(node, [1]);
            cluster.restart(node).await;
        }
    }
    let client = cluster.client().await;
    client.create_topic(topic(3)).await.unwrap();
    (cluster, client)
}

/// Starts these metadata nodes with a `--peers` of them all, one after another and the newest first.
async fn roll(cluster: &mut Cluster, ids: RangeInclusive<u32>) {
    for id in ids.clone().rev() {
        cluster.set_metadata_nodes(Node::Metadata(id), ids.clone());
        cluster.restart(Node::Metadata(id)).await;
        cli(cluster, "cluster wait").await.unwrap();
    }
}

async fn nodes_that_are(client: &Client, state: State) -> Vec<u32> {
    let nodes = client.cluster_status().await.unwrap().metadata_nodes;
    nodes.iter().filter(|node| node.state() == state).map(|node| node.id.unwrap() as u32).collect()
}

async fn resize(cluster: &Cluster, command: &str, voters: &[u32]) {
    assert_eq!(json(cluster, &format!("cluster {command}")).await, json!({ "voters": voters }));
    cli(cluster, "cluster wait").await.unwrap();
}

async fn change_metadata(client: &Client, topic: &str) {
    client.create_topic(NewTopic::new(topic)).await.unwrap();
}

async fn grow_and_shrink(cluster: &mut Cluster, client: &Client) {
    roll(cluster, 1..=3).await;
    assert_eq!(nodes_that_are(client, State::NonMember).await, [2, 3]);
    resize(cluster, "add-metadata 2 3", &[1, 2, 3]).await;

    // The broker and the coordinator are told only of node 1. It is gone for the one, and no leader for the other.
    cluster.kill(FIRST);
    change_metadata(client, "without-the-first").await;
    assert!(cluster.process(Node::Broker(1)).terminate().await.success());
    cluster.restart(Node::Broker(1)).await;
    cluster.restart(FIRST).await;
    cluster.restart(Node::Coordinator(1)).await;
    cli(cluster, "cluster wait").await.unwrap();

    roll(cluster, 1..=5).await;
    resize(cluster, "add-metadata 4,5", &[1, 2, 3, 4, 5]).await;
    cluster.kill(Node::Metadata(1));
    cluster.kill(Node::Metadata(2));
    change_metadata(client, "without-two-of-five").await;
    refused(cluster, "cluster remove-metadata 4 5", "every node of the new quorum must be running").await;
    resize(cluster, "remove-metadata 1 2", &[3, 4, 5]).await;

    // The leader is among those that go.
    let leader = nodes_that_are(client, State::Leader).await[0];
    let last = if leader == 5 { 4 } else { 5 };
    let leaving = [3, 9 - last];
    resize(cluster, &format!("remove-metadata {} {}", leaving[0], leaving[1]), &[last]).await;
    assert_eq!(nodes_that_are(client, State::NonMember).await, leaving);
    for id in leaving {
        cluster.process(Node::Metadata(id)).wait_for_line("is not in the quorum").await;
        cluster.kill(Node::Metadata(id));
    }
    cluster.set_metadata_nodes(Node::Metadata(last), [last]);
    cluster.restart(Node::Metadata(last)).await;
    assert!(cluster.process(Node::Broker(2)).terminate().await.success());
    cluster.restart(Node::Broker(2)).await;
    change_metadata(client, "with-one-again").await;
    cli(cluster, "cluster wait").await.unwrap();
}

#[tokio::test]
async fn the_quorum_grows_to_five_and_shrinks_to_another_node_while_every_record_is_written_and_read() {
    let (mut cluster, client) = start_with_one(3).await;
    let member = Member::join(from_start(&client, "g")).await;
    let producer = producer(&client);
    let mut sent = 0;
    let mut changes = std::pin::pin!(grow_and_shrink(&mut cluster, &client));
    while changes.as_mut().now_or_never().is_none() {
        let value = sent.to_string();
        producer.send(Record::new(TOPIC).value(&value).partition(sent % 3)).await.unwrap().await.unwrap();
        sent += 1;
    }
    assert_eq!(sorted_numbers(&read_all(&client, TOPIC).await), Vec::from_iter(0..sent));
    let unread = async || {
        let read = sorted_numbers(&member.records());
        (0..sent).filter(|number| read.binary_search(number).is_err()).count()
    };
    eventually("the group to read every record", unread, |unread| *unread == 0).await;
    assert_eq!(client.list_topics().await.unwrap().len(), 4);
}

#[tokio::test]
async fn a_change_that_is_not_safe_is_refused_and_a_removed_node_stays_out() {
    let (mut cluster, client) = start_with_one(1).await;
    refused(&cluster, "cluster add-metadata 2", "must have 1, 3 or 5").await;
    refused(&cluster, "cluster remove-metadata 1", "must have 1, 3 or 5").await;
    refused(&cluster, "cluster add-metadata 2 3", "restart metadata node 1 with nodes 1, 2, 3").await;
    roll(&mut cluster, 1..=3).await;
    refused(&cluster, "cluster replace-metadata 2", "is not in the quorum").await;
    cluster.kill(Node::Metadata(3));
    refused(&cluster, "cluster add-metadata 2 3", "must be running").await;
    cluster.restart(Node::Metadata(3)).await;
    for _ in 0..2 {
        resize(&cluster, "add-metadata 2 3", &[1, 2, 3]).await;
    }

    // With its directory lost, the node that was once alone founds no second cluster.
    cluster.kill(FIRST);
    fs::remove_dir_all(cluster.data_dir(FIRST)).unwrap();
    cluster.restart(FIRST).await;
    cluster.process(FIRST).wait_for_line("replace-metadata 1").await;
    refused(&cluster, "cluster remove-metadata 2 3", "has lost its data directory").await;
    cli(&cluster, "cluster replace-metadata 1").await.unwrap();

    // Node 3 never hears that it is removed, and the two would be a majority of the quorum that they knew.
    cluster.kill(Node::Metadata(3));
    resize(&cluster, "remove-metadata 2 3", &[1]).await;
    cluster.kill(FIRST);
    for id in [2, 3] {
        cluster.restart(Node::Metadata(id)).await;
    }
    cluster.restart(FIRST).await;
    change_metadata(&client, "after").await;
    for id in [2, 3] {
        cluster.process(Node::Metadata(id)).wait_for_line("is not in the quorum").await;
        assert!(!cluster.process(Node::Metadata(id)).output().contains("this node leads"));
    }
    assert_eq!(nodes_that_are(&client, State::Leader).await, [1]);
    refused(&cluster, "cluster add-metadata 2 3", "start it with an empty data directory").await;

    for node in [2, 3].map(Node::Metadata) {
        cluster.kill(node);
        fs::remove_dir_all(cluster.data_dir(node)).unwrap();
        cluster.restart(node).await;
    }
    resize(&cluster, "add-metadata 2 3", &[1, 2, 3]).await;
}

#[tokio::test]
async fn a_copy_from_before_the_quorum_grew_does_not_lead_by_itself() {
    let (mut cluster, client) = start_with_one(1).await;
    let [dir, older] = [cluster.data_dir(FIRST), cluster.dir().join("older")];
    cluster.kill(FIRST);
    assert!(Command::new("cp").arg("-R").args([&dir, &older]).status().unwrap().success());
    cluster.restart(FIRST).await;
    roll(&mut cluster, 1..=3).await;
    resize(&cluster, "add-metadata 2 3", &[1, 2, 3]).await;
    for id in 1..=3 {
        cluster.kill(Node::Metadata(id));
    }

    // With its peers away, only the broker and the coordinator know better.
    fs::remove_dir_all(&dir).unwrap();
    fs::rename(&older, &dir).unwrap();
    cluster.restart(FIRST).await;
    assert!(!client.cluster_status().await.unwrap().healthy);
    for id in [2, 3] {
        cluster.restart(Node::Metadata(id)).await;
    }
    change_metadata(&client, "after").await;
    assert!(!cluster.process(FIRST).wait().await.success());
    let log = cluster.process(FIRST).output();
    assert!(log.contains("is an older copy") && !log.contains("this node leads"), "{log}");

    cluster.kill(Node::Metadata(2));
    cluster.set_metadata_nodes(Node::Metadata(2), [2]);
    cluster.spawn(Node::Metadata(2));
    cluster.process(Node::Metadata(2)).wait_for_line("nodes [1, 2, 3], but --peers has [2]").await;
}
