//! Consumers that read from the replica in their own zone (KIP-392). Broker N and the clients at site N are in zone N,
//! and the proxies between them count the bytes.

use std::ops::Range;

use anabranch_api::v1::consume_request::Start;
use anabranch_client::{Client, ConfigChange, ConfigScope, NewTopic};
use anabranch_consumer::{Consumer, StartFrom};
use anabranch_producer::Record;
use anabranch_testkit::wire::requests::{Topic, fetched, text, values};
use anabranch_testkit::{Cluster, Cut, Held, Node, Party, Wire, eventually};
use kafka_protocol::messages::fetch_response::PartitionData;

use crate::lanes::{LANES, create_lanes};
use crate::monitoring::total;
use crate::operating::cli;
use crate::plain_api::Reader;
use crate::support::*;

pub(crate) const ZONES: [&str; 3] = ["east", "west", "north"];
const PADDING: [u8; 4096] = [b'.'; 4096];
const BROKERS: [Node; 3] = [Node::Broker(1), Node::Broker(2), Node::Broker(3)];

pub(crate) async fn three_zones(topic: NewTopic) -> (Cluster, Client) {
    let builder = cluster().brokers(3).racks(&ZONES).proxied(3).serving_http();
    let builder = builder.coordinator_flags(&["--initial-rebalance-delay-ms", "0"]);
    let (cluster, client) = start_with(builder, topic).await;
    let settings = ConfigChange::new(ConfigScope::Cluster)
        .set("replica.lag.time.max.ms", "2000")
        .set("group.consumer.heartbeat.interval.ms", "500");
    client.alter_configs(settings).await.unwrap();
    (cluster, client)
}

/// Writes each number as text, in a record of 4 KiB, to the partition that is its remainder by `partitions`.
pub(crate) async fn send_padded(client: &Client, numbers: Range<i32>, partitions: i32) {
    let producer = producer(client);
    for number in numbers {
        let text = number.to_string();
        let record = Record::new(TOPIC).key(&text).value(&text).header("padding", PADDING);
        producer.send(record.partition(number % partitions)).await.unwrap();
    }
    producer.close().await.unwrap();
}

/// The share of all that brokers have sent to clients since the last call that went to another zone.
pub(crate) fn take_crossing_share(cluster: &Cluster) -> f64 {
    let mut all = 0;
    let mut crossing = 0;
    for (site, broker) in (1..=3).flat_map(|site| (1..=3).map(move |broker| (site, broker))) {
        let bytes = cluster.network().take_downloaded_bytes(site, broker);
        all += bytes;
        crossing += if site == broker { 0 } else { bytes };
    }
    crossing as f64 / all as f64
}

pub(crate) fn expect_little_crossing(cluster: &Cluster, what: &str) {
    let share = take_crossing_share(cluster);
    println!("{what}: {:.2}% of the bytes crossed a zone", 100.0 * share);
    assert!(share < 0.05, "{what}: {share} of the bytes crossed a zone");
}

/// Keeps broker 2 from broker 1, which leads.
pub(crate) fn cut_follower_off(cluster: &Cluster) {
    cluster.network().cut(Cut::both_ways(Party::Node(BROKERS[0]), Party::Node(BROKERS[1])));
}

/// Writes until broker 2 serves the clients at its site again, and returns the next number. `has_read` says how many
/// records they have had.
pub(crate) async fn write_until_follower_serves(
    cluster: &Cluster,
    client: &Client,
    mut next: i32,
    has_read: impl Fn() -> usize,
) -> i32 {
    let from_follower = async || {
        take_crossing_share(cluster);
        send_padded(client, next..next + 10, 1).await;
        next += 10;
        eventually("the records", async || has_read(), |count| *count >= next as usize).await;
        cluster.network().take_downloaded_bytes(2, 2)
    };
    eventually("the follower to serve", from_follower, |bytes| *bytes >= 10 * PADDING.len() as u64).await;
    next
}

async fn client_at(cluster: &Cluster, site: u32) -> Client {
    Client::connect(cluster.site_bootstrap(site)).await.unwrap()
}

/// One in each zone.
async fn members(cluster: &Cluster, group: &str, topic: &str) -> Vec<Member> {
    let mut members = Vec::new();
    for (site, zone) in (1..).zip(ZONES) {
        let builder = from_start(&client_at(cluster, site).await, group).rack(zone);
        members.push(Member::run(builder.subscribe([topic]).await.unwrap()));
    }
    members
}

#[tokio::test]
async fn under_a_twentieth_of_what_groups_read_crosses_a_zone_with_or_without_lanes() {
    // Broker 1 leads them all, so two thirds would cross if only leaders served.
    let topic = (0..6).fold(NewTopic::new(TOPIC), |topic, _| topic.partition_on(&[1, 2, 3]));
    let (cluster, client) = three_zones(topic).await;
    create_lanes(&client, LANES, 4).await;
    let lanes = ConfigChange::new(ConfigScope::Group("in-lanes".into())).set("lanes", "4");
    client.alter_configs(lanes).await.unwrap();
    send_padded(&client, 0..600, 6).await;

    let mut written = 600;
    for (group, topic, each) in [("plain", TOPIC, 2), ("of-lane-topic", LANES, 8), ("in-lanes", TOPIC, 8)] {
        take_crossing_share(&cluster);
        let members = members(&cluster, group, topic).await;
        let shares = async || Vec::from_iter(members.iter().map(|member| member.partitions().len()));
        eventually("even shares", shares, |shares| *shares == [each; 3]).await;
        send_padded(&client, written..written + 600, 6).await;
        written += 600;
        let records = received(&Vec::from_iter(&members), written as usize).await;
        assert_eq!(sorted_numbers(&records), Vec::from_iter(0..written));
        expect_little_crossing(&cluster, group);
        for member in members {
            member.leave().await;
        }
    }

    let served = async || {
        let series = format!("consumed_bytes_total{{topic=\"{TOPIC}\"}}");
        total(&cluster, &BROKERS[..2], &series).await
    };
    let before = served().await;
    assert!(before > 0.0);
    let line = "consume --topic orders --from-beginning --exit-at-end --command-property client.rack=north";
    assert_eq!(cli(&cluster, line).await.unwrap().lines().count(), written as usize);
    let start = Start { max_unacknowledged: written, ..Start::default() };
    Reader::start_at(&cluster.broker_address(3), start).await.records(written as usize).await;
    assert_eq!(served().await, before, "the command and the plain call read only from broker 3");
}

#[tokio::test]
async fn a_consumer_goes_to_the_leader_while_its_follower_lags_and_once_that_replica_is_removed() {
    let (cluster, client) = three_zones(NewTopic::new(TOPIC).partition_on(&[1, 2, 3])).await;
    let builder = Consumer::builder(&client_at(&cluster, 2).await).start_from(StartFrom::Earliest);
    let reader = Member::run(builder.rack(ZONES[1]).assign_topic(TOPIC).await.unwrap());
    let has_read = || reader.records().len();
    let mut next = write_until_follower_serves(&cluster, &client, 0, has_read).await;

    cut_follower_off(&cluster);
    send_padded(&client, next..next + 10, 1).await;
    received(&[&reader], next as usize + 10).await;
    cluster.network().heal(Held::AreLost);
    next = write_until_follower_serves(&cluster, &client, next + 10, has_read).await;
    let crossed = format!("cross_rack_consumed_bytes_total{{topic=\"{TOPIC}\"}}");
    assert!(total(&cluster, &BROKERS, &crossed).await >= 10.0 * PADDING.len() as f64);

    cli(&cluster, "cluster move --topic orders --partition 0 --replicas 1,3").await.unwrap();
    send_padded(&client, next..next + 10, 1).await;
    let records = received(&[&reader], next as usize + 10).await;
    assert!(records.iter().map(number).eq(0..next + 10));
}

async fn fetch(wire: &mut Wire, rack: &str, offset: i64, max_wait_ms: i32) -> PartitionData {
    let topic = Topic { name: text(TOPIC).into(), id: uuid::Uuid::nil() };
    let request = topic.fetch(&[(0, offset)]).with_rack_id(text(rack)).with_min_bytes(1);
    fetched(wire.call(12, &request.with_max_wait_ms(max_wait_ms)).await).remove(0)
}

fn outcome(answer: &PartitionData) -> (i16, i32, usize) {
    (answer.error_code, answer.preferred_read_replica.0, values(answer).len())
}

#[tokio::test]
async fn a_follower_serves_kafkas_fetch_only_what_is_committed_and_leaves_every_error_to_the_leader() {
    const OFFSET_OUT_OF_RANGE: i16 = 1;
    const NOT_LEADER_OR_FOLLOWER: i16 = 6;
    let (cluster, client) = three_zones(NewTopic::new(TOPIC).partition_on(&[1, 2, 3])).await;
    let lag = ConfigChange::new(ConfigScope::Cluster).set("replica.lag.time.max.ms", "600000");
    client.alter_configs(lag).await.unwrap();
    send(&client, 0..5, 1).await;
    client.delete_records(TOPIC, 0, 2).await.unwrap();
    let mut leader = Wire::connect(&cluster.broker_address(1)).await;
    let mut follower = Wire::connect(&cluster.broker_address(2)).await;

    let redirect = fetch(&mut leader, "west", 5, 600_000).await;
    assert_eq!((outcome(&redirect), redirect.high_watermark), ((0, 2, 0), 5));
    for rack in ["", "east", "nowhere"] {
        assert_eq!(fetch(&mut leader, rack, 4, 0).await.preferred_read_replica.0, -1);
        assert_eq!(fetch(&mut follower, rack, 4, 0).await.error_code, NOT_LEADER_OR_FOLLOWER);
    }
    for offset in [1, 6] {
        assert_eq!(outcome(&fetch(&mut follower, "west", offset, 600_000).await), (0, 1, 0));
        assert_eq!(outcome(&fetch(&mut leader, "west", offset, 0).await), (OFFSET_OUT_OF_RANGE, -1, 0));
    }

    // Without broker 3 nothing is committed. Offset 6 is in range on the follower once it has the record.
    cluster.network().cut(Cut::both_ways(Party::Node(BROKERS[0]), Party::Node(BROKERS[2])));
    let writing = tokio::spawn(async move { send(&client, 5..6, 1).await });
    let past_it = async || outcome(&fetch(&mut follower, "west", 6, 0).await);
    eventually("the follower to have the record", past_it, |outcome| *outcome == (0, -1, 0)).await;
    let uncommitted = fetch(&mut follower, "west", 5, 0).await;
    assert_eq!((outcome(&uncommitted), uncommitted.high_watermark), ((0, -1, 0), 5));
    cluster.network().heal(Held::ArriveLate);
    assert_eq!(values(&fetch(&mut follower, "west", 5, 600_000).await), ["5"]);
    writing.await.unwrap();
}

#[tokio::test]
async fn records_that_arrive_damaged_from_a_follower_are_read_again_from_the_leader() {
    let (cluster, client) = three_zones(NewTopic::new(TOPIC).partition_on(&[1, 2, 3])).await;
    let builder = Consumer::builder(&client_at(&cluster, 2).await).start_from(StartFrom::Earliest);
    let reader = Member::run(builder.rack(ZONES[1]).assign_topic(TOPIC).await.unwrap());
    let next = write_until_follower_serves(&cluster, &client, 0, || reader.records().len()).await;

    // Held back like this, the damaged chunk and those after it arrive together.
    cluster.network().cut([Cut::Bytes(Party::Node(BROKERS[1]), Party::Clients(2))]);
    let served =
        async || total(&cluster, &BROKERS[1..2], &format!("consumed_bytes_total{{topic=\"{TOPIC}\"}}")).await;
    for number in next..next + 3 {
        let before = served().await;
        send_padded(&client, number..number + 1, 1).await;
        eventually("the follower to send it", served, |bytes| *bytes > before).await;
    }
    cluster.network().damage_once(&PADDING[..16]);
    cluster.network().heal(Held::ArriveLate);

    let has_last = async || reader.records().last().map(number);
    eventually("the last record", has_last, |last| *last == Some(next + 2)).await;
    assert!(cluster.network().has_damaged());
    assert_eq!(Vec::from_iter(reader.records().iter().map(number)), Vec::from_iter(0..next + 3));
}
