//! Kafka clients with `client.rack` (KIP-392).

use anabranch_client::NewTopic;
use anabranch_testkit::{Cluster, Held, eventually};

use super::driver::{Driver, EARLIEST, Handle, received};
use super::libraries::{Client, Library};
use crate::lanes::{LANES, create_lanes};
use crate::support::TOPIC;
use crate::zones::{
    ZONES, cut_follower_off, expect_little_crossing, send_padded, take_crossing_share, three_zones,
    write_until_follower_serves,
};

cases! {
    a_group_reads_in_its_members_own_zones:
        java3 java4 java4_kip848 confluent confluent_kip848 franz_go franz_go_kip848 sarama kafkajs kafka_python;
    a_consumer_leaves_a_follower_that_lags_and_comes_back: java3 java4 confluent kcat franz_go sarama kafkajs kafka_python;
}

/// The properties of a consumer at a site, besides `others`.
fn in_zone(cluster: &Cluster, site: u32, others: &[&str]) -> Vec<String> {
    let place = [
        format!("bootstrap.servers={}", cluster.site_bootstrap(site)),
        format!("client.rack={}", ZONES[site as usize - 1]),
    ];
    others.iter().map(ToString::to_string).chain(place).collect()
}

fn borrowed(properties: &[String]) -> Vec<&str> {
    properties.iter().map(String::as_str).collect()
}

async fn a_group_reads_in_its_members_own_zones(client: Client) {
    const RECORDS: i32 = 1200;
    // Broker 1 leads them all, so two thirds would cross if only leaders served.
    let topic = (0..6).fold(NewTopic::new(TOPIC), |topic, _| topic.partition_on(&[1, 2, 3]));
    let (cluster, admin) = three_zones(topic).await;
    create_lanes(&admin, LANES, 2).await;
    let driver = Driver::start(client, cluster.bootstrap(), client.library.command());
    let mut groups = Vec::new();
    for (topic, each) in [(TOPIC, 2), (LANES, 4)] {
        let mut members = Vec::new();
        for site in 1..=3 {
            members
                .push(driver.subscribe(topic, topic, &borrowed(&in_zone(&cluster, site, &[EARLIEST]))).await);
        }
        let shares =
            async || Vec::from_iter(members.iter().map(|member: &Handle| member.seen().partitions.len()));
        eventually("even shares", shares, |shares| *shares == [each; 3]).await;
        groups.push(members);
    }

    take_crossing_share(&cluster);
    send_padded(&admin, 0..RECORDS, 6).await;
    for members in &groups {
        assert_eq!(received(&Vec::from_iter(members), RECORDS as usize).await, Vec::from_iter(0..RECORDS));
    }
    expect_little_crossing(&cluster, &format!("{client:?}"));
}

async fn a_consumer_leaves_a_follower_that_lags_and_comes_back(client: Client) {
    let (cluster, admin) = three_zones(NewTopic::new(TOPIC).partition_on(&[1, 2, 3])).await;
    let driver = Driver::start(client, cluster.bootstrap(), client.library.command());
    let properties = in_zone(&cluster, 2, &[EARLIEST]);
    let consumer = match client.library {
        Library::KafkaJs => driver.subscribe(TOPIC, "group", &borrowed(&properties)).await,
        _ => driver.assign(TOPIC, 0, &borrowed(&properties)).await,
    };
    let has_read = || consumer.seen().records.len();
    let next = write_until_follower_serves(&cluster, &admin, 0, has_read).await;

    cut_follower_off(&cluster);
    send_padded(&admin, next..next + 10, 1).await;
    consumer.records(next as usize + 10).await;
    cluster.network().heal(Held::AreLost);
    let end = write_until_follower_serves(&cluster, &admin, next + 10, has_read).await;
    assert_eq!(consumer.numbers(), Vec::from_iter(0..end));
}
