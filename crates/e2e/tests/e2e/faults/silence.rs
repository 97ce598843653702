//! A node that falls silent closes no connection. Clients must move on once it is replaced, and not wait for pings.

use anabranch_client::Client;
use anabranch_consumer::{Consumer, StartFrom, TopicPartition};
use anabranch_producer::{Producer, Record};
use anabranch_testkit::{Cluster, Cut, Node, Party, eventually};
use rustix::process::Signal;

use super::nemesis::LONGEST_FAILOVER;
use super::rig::{OFFSETS_TOPIC, leads_metadata};
use crate::support::*;

/// A producer and a member, whose every call goes to the leader of their partition.
struct Stage {
    cluster: Cluster,
    leader: Node,
    client: Client,
    producer: Producer,
    member: Consumer,
}

impl Stage {
    async fn start() -> Self {
        let builder = cluster().metadata_nodes(3).brokers(3).coordinators(2).proxied(1);
        let (cluster, client) = start_with(builder, topic(1)).await;
        let offsets = async || client.describe_topic(OFFSETS_TOPIC).await.unwrap().partitions;
        eventually("replicas", offsets, |all| all.iter().all(|one| one.in_sync_replicas.len() == 3)).await;
        let leader = client.describe_topic(TOPIC).await.unwrap().partitions[0].leader.unwrap() as u32;
        let address = cluster.site_bootstrap(1).split(',').nth(leader as usize - 1).unwrap().to_owned();
        let connect = async || Client::connect(&address).await.unwrap();
        let producer = producer(&connect().await);
        let member = from_start(&connect().await, "g").subscribe([TOPIC]).await.unwrap();
        let mut stage = Self { cluster, leader: Node::Broker(leader), client, producer, member };
        stage.pass_a_record().await;
        stage
    }

    async fn pass_a_record(&mut self) {
        let delivered = self.producer.send(Record::new(TOPIC)).await.unwrap().await.unwrap();
        let record = take(&mut self.member, 1).await.remove(0);
        assert_eq!(Some(record.offset()), delivered.offset);
        self.member.commit_record(&record).await.unwrap();
    }

    async fn expect_failover(mut self) {
        tokio::time::timeout(LONGEST_FAILOVER, self.pass_a_record()).await.expect("the clients stood still");
    }
}

#[tokio::test]
async fn clients_leave_a_frozen_broker() {
    let mut stage = Stage::start().await;
    stage.cluster.process(stage.leader).signal(Signal::STOP);
    stage.expect_failover().await;
}

#[tokio::test]
async fn clients_leave_a_broker_that_only_they_can_reach() {
    let stage = Stage::start().await;
    let cuts = |other| Cut::both_ways(Party::Node(stage.leader), Party::Node(other));
    stage.cluster.network().cut(stage.cluster.nodes().into_iter().flat_map(cuts));
    stage.expect_failover().await;
}

#[tokio::test]
async fn clients_stop_asking_a_broker_that_is_cut_off_where_the_leaders_are() {
    let builder = cluster().brokers(3).proxied(1);
    let (cluster, client) = start_with(builder, topic(1).replication_factor(3)).await;
    let replicas = client.describe_topic(TOPIC).await.unwrap().partitions.remove(0).replicas;
    let [old, new, stranded] = replicas[..] else { panic!("{replicas:?}") };
    let address = cluster.site_bootstrap(1).split(',').nth(stranded as usize - 1).unwrap().to_owned();
    let connect = async || Client::connect(&address).await.unwrap();
    let producer = producer(&connect().await);
    let reader = Consumer::builder(&connect().await).start_from(StartFrom::Earliest);
    let mut reader = reader.assign([TopicPartition::new(TOPIC, 0)]).await.unwrap();
    let mut pass_a_record = async || {
        let delivered = producer.send(Record::new(TOPIC)).await.unwrap().await.unwrap();
        assert_eq!(Some(take(&mut reader, 1).await[0].offset()), delivered.offset);
    };
    pass_a_record().await;

    let cuts = |other| Cut::both_ways(Party::Node(Node::Broker(stranded as u32)), Party::Node(other));
    cluster.network().cut(cluster.nodes().into_iter().flat_map(cuts));
    let admin = Client::connect(cluster.broker_address(new as u32)).await.unwrap();
    admin.move_replicas(TOPIC, 0, &[new, old, stranded]).await.unwrap();
    let leader = async || admin.describe_topic(TOPIC).await.unwrap().partitions[0].leader;
    eventually("the handover", leader, |leader| *leader == Some(new)).await;
    tokio::time::timeout(LONGEST_FAILOVER, pass_a_record()).await.expect("the clients stood still");
}

#[tokio::test]
async fn a_commit_does_not_wait_for_a_frozen_coordinator_that_has_been_replaced() {
    let mut stage = Stage::start().await;
    let coordinator = stage.client.describe_group("g").await.unwrap().coordinator_id;
    stage.cluster.process(Node::Coordinator(coordinator as u32)).signal(Signal::STOP);
    stage.expect_failover().await;
}

#[tokio::test]
async fn brokers_hear_of_a_failover_from_the_successor_of_a_frozen_metadata_leader() {
    let mut stage = Stage::start().await;
    let frozen = (1..=3).map(Node::Metadata).find(|node| leads_metadata(&mut stage.cluster, *node)).unwrap();
    stage.cluster.process(frozen).signal(Signal::STOP);
    stage.cluster.kill(stage.leader);
    stage.expect_failover().await;
}
