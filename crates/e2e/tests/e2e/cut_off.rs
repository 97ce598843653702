//! Leaders that lose the metadata service, with or without their peers, while clients still reach them.

use std::io::ErrorKind;

use anabranch_client::{Client, NewTopic};
use anabranch_testkit::wire::requests::{Topic, batch, text, written};
use anabranch_testkit::{Cluster, Cut, Held, Node, Party, Wire, eventually, within_deadline};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::monitoring::{becomes_ready, readiness};
use crate::operating::{cli, expect_numbers};
use crate::support::*;

const LEADER: Node = Node::Broker(1);
const NOT_LEADER_OR_FOLLOWER: i16 = 6;

async fn start() -> (Cluster, Client, Wire) {
    let builder = cluster().brokers(3).proxied(1).serving_http();
    let (cluster, client) = start_with(builder, NewTopic::new(TOPIC).partition_on(&[1, 2, 3])).await;
    send(&client, 0..10, 1).await;
    let wire = Wire::connect(&cluster.broker_address(1)).await;
    (cluster, client, wire)
}

fn kafka_topic(name: &str) -> Topic {
    Topic { name: text(name).into(), id: uuid::Uuid::nil() }
}

fn cut(cluster: &Cluster, others: &[Node]) {
    let cuts = others.iter().flat_map(|other| Cut::both_ways(Party::Node(LEADER), Party::Node(*other)));
    cluster.network().cut(cuts);
}

async fn until_it_stops_serving(wire: &mut Wire) {
    let topic = kafka_topic(TOPIC);
    let error = async || topic.offset(wire, 0, -1).await.error_code;
    eventually("the leader to stop serving", error, |code| *code == NOT_LEADER_OR_FOLLOWER).await;
}

async fn write_with_acks_1(wire: &mut Wire, topic: &str) -> i16 {
    written(wire.call(12, &kafka_topic(topic).produce(0, batch(&["-1"])).with_acks(1)).await).error_code
}

async fn sends_its_clients_away(cut_from: &[Node], cause: &str) {
    let (cluster, client, mut wire) = start().await;
    cut(&cluster, cut_from);
    assert!(wire.is_closed().await);
    let newcomer = async { TcpStream::connect(cluster.broker_address(1)).await?.read(&mut [0]).await };
    assert_eq!(within_deadline("a reset", newcomer).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert!(readiness(&cluster, LEADER).await.contains(cause));
    send(&client, 10..20, 1).await;

    cluster.network().heal(Held::AreLost);
    becomes_ready(&cluster, LEADER).await;
    cli(&cluster, "cluster wait").await.unwrap();
    expect_numbers(&client, 0..20).await;
}

#[tokio::test]
async fn a_broker_that_reaches_no_peer_is_not_ready_and_closes_its_clients_connections() {
    let all = [Node::Metadata(1), Node::Broker(2), Node::Broker(3), Node::Coordinator(1)];
    sends_its_clients_away(&all, "reaches neither the metadata service nor any other broker").await;
}

#[tokio::test]
async fn so_does_one_whose_peers_say_that_it_has_been_replaced() {
    sends_its_clients_away(&[Node::Metadata(1)], "has ended its session").await;
}

#[tokio::test]
async fn without_the_metadata_service_a_leader_serves_only_what_its_followers_confirm() {
    let (mut cluster, client, mut wire) = start().await;
    client.create_topic(NewTopic::new("pair").partition_on(&[1, 2])).await.unwrap();
    client.create_topic(NewTopic::new("sole").partition_on(&[1])).await.unwrap();
    cluster.kill(Node::Metadata(1));
    cut(&cluster, &[Node::Broker(3)]);

    until_it_stops_serving(&mut wire).await;
    assert_eq!(write_with_acks_1(&mut wire, TOPIC).await, NOT_LEADER_OR_FOLLOWER);
    assert_eq!(kafka_topic(TOPIC).read(&mut wire, 0, 1000).await.error_code, NOT_LEADER_OR_FOLLOWER);
    assert_eq!(
        (write_with_acks_1(&mut wire, "pair").await, write_with_acks_1(&mut wire, "sole").await),
        (0, 0)
    );
    for broker in 1..=3 {
        assert_eq!(readiness(&cluster, Node::Broker(broker)).await, "ready");
    }

    cluster.network().heal(Held::ArriveLate);
    send(&client, 10..20, 1).await;
    expect_numbers(&client, 0..20).await;
}
