//! One group tries lanes on a copy of its topic, and goes back.

use std::ops::Range;

use anabranch_client::{ConfigChange, ConfigScope};
use anabranch_testkit::eventually;

use super::also_on;
use crate::compat::driver::{EARLIEST, Handle};
use crate::compat::libraries::Client;
use crate::compat::record::Record;
use crate::compat::stage::Stage;
use crate::lanes::Traffic;
use crate::lanes::crowd::repeats;
use crate::operating::cli;
use crate::support::Target;

fn keyed(numbers: Range<i32>) -> Vec<Record> {
    let record = |number: i32| {
        Record::new(
            Some((number % Traffic::KEYS).to_string().as_bytes()),
            Some(number.to_string().as_bytes()),
        )
    };
    numbers.map(record).collect()
}

/// Which member got which number, in the order in which their one driver handed them out.
fn deliveries(members: &[Handle]) -> Vec<(usize, i32)> {
    let mut all = Vec::new();
    for (id, seen) in members.iter().map(Handle::seen).enumerate() {
        all.extend(
            seen.arrivals.iter().zip(&seen.records).map(|(turn, (_, record))| (*turn, id, record.number())),
        );
    }
    all.sort_unstable();
    all.into_iter().map(|(_, id, number)| (id, number)).collect()
}

#[tokio::test]
async fn twelve_consumers_share_three_partitions_of_kafkas_and_go_back() {
    let (kafka, ours) = tokio::join!(Target::kafka(1), Target::anabranch(1));
    let kafka = Stage::on(kafka).create_topic(3).await;
    let ours = also_on(&kafka, ours);
    let Stage { topic, group, .. } = &kafka;
    let driver = kafka.driver(Client::java4());
    let producer = driver.producer(&[]).await;
    let mut members = Vec::new();
    let mut sent = 0;
    let mut write_and_read = async |members: &[Handle]| {
        producer.send(topic, &keyed(sent..sent + 600)).await;
        sent += 600;
        eventually("the records", async || deliveries(members).len(), |count| *count >= sent as usize).await;
    };
    members.push(driver.subscribe(topic, group, &[EARLIEST]).await);
    write_and_read(&members).await;

    let cluster = ours.target.cluster().unwrap();
    let admin = ours.target.client().await;
    let from = kafka.target.bootstrap();
    cli(cluster, &format!("mirror create old --from {from} --topics {topic} --groups {group}"))
        .await
        .unwrap();
    write_and_read(&members).await;
    members[0].close().await;
    admin
        .alter_configs(ConfigChange::new(ConfigScope::Group(group.clone())).set("lanes", "auto"))
        .await
        .unwrap();
    let servers = format!("bootstrap.servers={}", ours.target.bootstrap());
    for id in 1..=12 {
        // As Java names a consumer that is given no id.
        let client_id = format!("client.id=consumer-{group}-{id}");
        members.push(driver.subscribe(topic, group, &[EARLIEST, &servers, &client_id]).await);
    }
    let working = async || {
        write_and_read(&members).await;
        members[1..].iter().filter(|member| !member.seen().records.is_empty()).count()
    };
    eventually("all twelve to get work", working, |working| *working == 12).await;

    for member in &members[1..] {
        member.close().await;
    }
    cli(cluster, &format!("mirror return old --group {group}")).await.unwrap();
    members.push(driver.subscribe(topic, group, &[EARLIEST]).await);
    write_and_read(&members).await;
    let deliveries = deliveries(&members);
    assert_eq!((deliveries.len(), repeats(&deliveries)), (sent as usize, 0));
}
