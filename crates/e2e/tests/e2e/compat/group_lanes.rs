//! A group of Kafka's clients that outgrows its topic's partitions. Kafka has no lanes, so these never run against it.

use std::collections::BTreeSet;
use std::sync::Arc;

use anabranch_client::{ConfigChange, ConfigScope};
use anabranch_testkit::{Node, eventually};
use tokio::sync::Semaphore;

use super::driver::{COMMITTED, Driver, EARLIEST, Handle, received};
use super::libraries::{Client, Library, Rebalance};
use super::record::Record;
use super::stage::Stage;
use crate::lanes::crowd::{Crowd, configure, grow_shrink_and_rewind, settled};
use crate::lanes::{caught_up, send_keyed};
use crate::support::{TOPIC, Target, from_start, stable, topic};

cases! {
    only_the_groups_own_clients_get_its_lanes: confluent java4;
    grows_shrinks_and_is_rewound:
        kafka_python kafka_python_cooperative kafkajs confluent confluent_cooperative confluent_kip848
        java3 java4 java4_cooperative java4_kip848 spring spring_kip848
        franz_go franz_go_cooperative franz_go_kip848 sarama sarama_cooperative;
    a_lane_that_began_at_the_end_skips_nothing_later:
        kafka_python kafkajs confluent confluent_kip848 java4 franz_go sarama;
    a_transaction_that_spans_a_switch_is_exactly_once: java4 java4_cooperative java4_kip848 confluent_cooperative;
}

fn is_java(client: Client) -> bool {
    matches!(client.library, Library::Java3 | Library::Java4 | Library::Spring)
}

struct Members {
    driver: Arc<Driver>,
    client: Client,
    /// Those that have left come last.
    members: Vec<Handle>,
    running: usize,
}

impl Crowd for Members {
    async fn resize(&mut self, members: usize) {
        for id in self.running..members {
            let client_id =
                format!("client.id={}{id}", if is_java(self.client) { "consumer-g-" } else { "billing-" });
            // Some clients queue their commits, so dozens that commit often can outrun a busy machine.
            let mut properties = vec![EARLIEST, &client_id, "auto.commit.interval.ms=1000"];
            // Java's cooperative assignor reads on after its last automatic commit, and so repeats records in any rebalance.
            if is_java(self.client) && self.client.rebalance == Rebalance::Cooperative {
                properties.push("commit.on.revoke=true");
            }
            self.members.push(self.driver.subscribe(TOPIC, "g", &properties).await);
        }
        for leaver in self.members.iter().take(self.running).skip(members) {
            leaver.close().await;
        }
        self.running = members;
    }

    fn leaves_only_in_a_lull(&self) -> bool {
        is_java(self.client) && self.client.rebalance == Rebalance::Cooperative
    }

    fn deliveries(&self) -> Vec<(usize, i32)> {
        let mut all = Vec::new();
        for (id, member) in self.members.iter().enumerate() {
            let seen = member.seen();
            all.extend(
                seen.arrivals
                    .iter()
                    .zip(&seen.records)
                    .map(|(turn, (_, record))| (*turn, id, record.number())),
            );
        }
        all.sort_unstable();
        // Members are looked at one after another, so the last few records may have gaps between them.
        let unbroken = all.iter().zip(0..).take_while(|((turn, ..), place)| turn == place);
        unbroken.map(|((_, id, number), _)| (*id, *number)).collect()
    }
}

async fn grows_shrinks_and_is_rewound(client: Client) {
    // Each has 48 clients, and more of them at once would starve one another.
    static TURNS: Semaphore = Semaphore::const_new(2);
    let _turn = TURNS.acquire().await;
    let stage = Stage::on(Target::anabranch(1).await);
    let admin = stage.target.cluster().unwrap().client().await;
    admin.create_topic(topic(3)).await.unwrap();
    if !is_java(client) {
        configure(&admin, "lanes.client.ids", "billing-*").await;
    }
    let mut members = Members { driver: stage.driver(client), client, members: Vec::new(), running: 0 };
    grow_shrink_and_rewind(&admin, &mut members).await;
}

async fn a_lane_that_began_at_the_end_skips_nothing_later(client: Client) {
    let mut stage = Stage::on(Target::anabranch(1).await);
    let admin = stage.target.cluster().unwrap().client().await;
    admin.create_topic(topic(1)).await.unwrap();
    send_keyed(&admin, 0..50, |number| number.to_string()).await;
    configure(&admin, "lanes.client.ids", "billing").await;
    configure(&admin, "lanes", "4").await;
    // The member matches this group's rule too, which must not make that skip anything.
    let other = ConfigChange::new(ConfigScope::Group("other".into()));
    admin.alter_configs(other.set("lanes.client.ids", "billing").set("lanes", "4")).await.unwrap();
    let _idle = from_start(&admin, "other").subscribe([TOPIC]).await.unwrap();
    let lanes_of_other = async || admin.describe_group("other").await.map_or(Vec::new(), |group| group.lanes);
    eventually("the other group's lanes", lanes_of_other, |lanes| lanes.len() == 4).await;
    let member =
        stage.driver(client).subscribe(TOPIC, "g", &["client.id=billing", "auto.offset.reset=latest"]).await;
    settled(&admin, 1, 4).await;
    let offsets = async || {
        Vec::from_iter(
            admin.describe_group("g").await.unwrap().lanes.iter().map(|lane| lane.committed_offset),
        )
    };
    eventually("a start for each lane", offsets, |offsets| *offsets == [Some(50); 4]).await;

    let cluster = stage.target.cluster_mut().unwrap();
    cluster.kill(Node::Coordinator(1));
    cluster.restart(Node::Coordinator(1)).await;
    admin.pause_group("g").await.unwrap();
    stable(&admin, "g", &[0]).await;
    send_keyed(&admin, 50..100, |number| number.to_string()).await;
    admin.resume_group("g").await.unwrap();
    caught_up(&admin, "g", 1).await;
    assert_eq!(received(&[&member], 50).await, Vec::from_iter(50..100));
    assert!(lanes_of_other().await.iter().all(|lane| lane.committed_offset.is_none_or(|offset| offset < 50)));
}

async fn a_transaction_that_spans_a_switch_is_exactly_once(client: Client) {
    let stage = Stage::on(Target::anabranch(1).await);
    let admin = stage.target.cluster().unwrap().client().await;
    admin.create_topic(topic(1)).await.unwrap();
    stage.create("output", 1, 1).await;
    configure(&admin, "lanes.client.ids", "billing").await;
    let driver = stage.driver(client);
    let member =
        driver.subscribe(TOPIC, "g", &[EARLIEST, "client.id=billing", "enable.auto.commit=false"]).await;
    let producer = driver.producer(&["transactional.id=copier"]).await;
    let mut sent = 0;
    for (from, numbers, width, end) in
        [(0, 0..40, 2, "commit"), (40, 40..80, 4, "abort"), (80, 40..80, 8, "commit")]
    {
        send_keyed(&admin, sent..numbers.end, |number| number.to_string()).await;
        sent = numbers.end;
        member.records(from + 40).await;
        assert_eq!(BTreeSet::from_iter(member.numbers().split_off(from)), numbers.clone().collect());
        producer.begin_with("output", &Record::numbered(numbers, 1)).await;
        producer.call("add-offsets", &[&member.id]).await;
        configure(&admin, "lanes", &width.to_string()).await;
        eventually("a revocation", async || member.seen().partitions, BTreeSet::is_empty).await;
        producer.call(end, &[]).await;
        eventually("the new lanes", async || member.seen().partitions.len(), |lanes| *lanes == width).await;
    }
    send_keyed(&admin, 80..120, |number| number.to_string()).await;
    member.records(160).await;
    assert_eq!(BTreeSet::from_iter(member.numbers().split_off(120)), (80..120).collect());
    let reader = driver.subscribe("output", "reader", &COMMITTED).await;
    assert_eq!(received(&[&reader], 80).await, Vec::from_iter(0..80));
}

async fn only_the_groups_own_clients_get_its_lanes(client: Client) {
    let stage = Stage::on(Target::anabranch(1).await);
    let admin = stage.target.cluster().unwrap().client().await;
    admin.create_topic(topic(1)).await.unwrap();
    let driver = stage.driver(client);
    let producer = driver.producer(&["client.id=shop"]).await;
    producer.send(TOPIC, &Record::numbered(0..10, 1)).await;
    let member = driver.subscribe(TOPIC, "g", &[EARLIEST, "client.id=billing-1"]).await;
    received(&[&member], 10).await;
    configure(&admin, "lanes", "4").await;
    let widths = async || {
        let widths = admin.describe_group("g").await.unwrap().widths;
        Vec::from_iter(widths.iter().map(|topic| (topic.width, topic.unmatched_members.len())))
    };
    eventually("a member that does not match", widths, |widths| *widths == [(1, 1)]).await;
    let too_wide = ConfigChange::new(ConfigScope::Group("g".into())).set("lanes.client.ids", "*");
    let refusal = admin.alter_configs(too_wide).await.unwrap_err();
    assert!(refusal.message().contains("client id \"shop\""), "{refusal}");
    configure(&admin, "lanes.client.ids", "billing-*").await;
    settled(&admin, 1, 4).await;

    let stranger = driver.subscribe(TOPIC, "other", &[EARLIEST, "client.id=billing-2"]).await;
    assert_eq!(received(&[&stranger], 10).await, Vec::from_iter(0..10));
    assert_eq!(stranger.seen().partitions, [0].into());
    let writer = driver.producer(&["client.id=billing-3"]).await;
    let to_lane = Record::numbered([3], 4)[0].encode();
    writer.try_call("send", &[TOPIC, &to_lane]).await.unwrap_err();

    let late = driver.subscribe(TOPIC, "g", &[EARLIEST, "client.id=late"]).await;
    settled(&admin, 2, 4).await;
    assert_eq!((widths().await, late.seen().partitions), (vec![(4, 1)], [].into()));
    member.close().await;
    settled(&admin, 1, 0).await;
    producer.send(TOPIC, &Record::numbered(10..20, 1)).await;
    assert_eq!(received(&[&late], 10).await, Vec::from_iter(10..20));
}
