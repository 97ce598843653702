//! Lane topics, with every client. Kafka has no lanes, so these never run against it.

use std::collections::{BTreeSet, HashMap};

use anabranch_client::GroupState;
use anabranch_testkit::{Node, eventually};
use tokio::sync::Semaphore;

use super::driver::{EARLIEST, Handle, Seen, received};
use super::libraries::Client;
use super::stage::Stage;
use super::tools::{kafka_tool, run};
use crate::lanes::{LANES, Traffic, caught_up, create_lanes, key_in, send_keyed};
use crate::support::{TOPIC, Target, topic};

cases! {
    twelve_members_share_three_partitions_with_every_key_in_order:
        kafka_python_old kafka_python kafkajs confluent confluent_kip848 kcat java3 java4_cooperative java4_kip848
        spring franz_go_cooperative sarama;
    gaps_and_retention_trouble_no_client:
        kafka_python_old kafka_python kafkajs confluent kcat java3 java4 java4_kip848 spring franz_go sarama;
}

/// Some clients queue their commits, so a dozen that each commit five times a second can outrun a busy machine.
const CALM: [&str; 2] = [EARLIEST, "auto.commit.interval.ms=2000"];

async fn with_lanes(brokers: u32, partitions: i32, lanes: i32) -> (Stage, anabranch_client::Client) {
    let stage = Stage { topic: LANES.to_owned(), ..Stage::on(Target::anabranch(brokers).await) };
    let admin = stage.target.cluster().unwrap().client().await;
    admin.create_topic(topic(partitions)).await.unwrap();
    create_lanes(&admin, LANES, lanes).await;
    (stage, admin)
}

/// A key's numbers come one after another. Only a rebalance lets a member go back, or past those that another got.
fn check_order(member: &Handle) {
    let seen = member.peek(Seen::clone);
    let mut last = HashMap::new();
    for (place, (_, record)) in seen.records.iter().enumerate() {
        let number = record.number();
        if let Some((earlier_place, earlier)) = last.insert(number % Traffic::KEYS, (place, number)) {
            let has_rebalanced = seen.rebalances.iter().any(|at| (earlier_place + 1..=place).contains(at));
            assert!(
                number == earlier + Traffic::KEYS || has_rebalanced,
                "{} got {number} after {earlier}",
                member.id
            );
        }
    }
}

async fn have_all(members: &[&[Handle]], sent: i32) {
    let numbers = |seen: &Seen| Vec::from_iter(seen.records.iter().map(|(_, record)| record.number()));
    let missing = async || {
        let got = BTreeSet::from_iter(members.iter().copied().flatten().flat_map(|each| each.peek(numbers)));
        Vec::from_iter((0..sent).filter(|number| !got.contains(number)).take(20))
    };
    eventually("every record", missing, Vec::is_empty).await;
}

async fn twelve_members_share_three_partitions_with_every_key_in_order(client: Client) {
    // Each has five servers and a dozen clients, and more of them at once would starve one another.
    static TURNS: Semaphore = Semaphore::const_new(2);
    let _turn = TURNS.acquire().await;
    let (mut stage, admin) = with_lanes(3, 3, 16).await;
    let driver = stage.driver(client);
    let doomed = stage.driver(client);
    let group = stage.group.clone();
    let all_work = async |members: &[Handle]| {
        let state =
            async || admin.describe_group(&group).await.map(|group| (group.state(), group.members.len()));
        eventually("a stable group", state, |state| state == &Ok((GroupState::Stable, members.len())))
            .await
            .unwrap();
        let counts = || Vec::from_iter(members.iter().map(|member| member.peek(|seen| seen.records.len())));
        let before = counts();
        eventually(
            "work for all",
            async || counts(),
            |now| now.iter().zip(&before).all(|(now, then)| now > then),
        )
        .await;
    };
    let traffic = Traffic::start(&admin);
    // librdkafka may commit a record that the program has yet to handle, and kcat drops one that arrives just after
    // SIGTERM. So these stop only while no record is on its way.
    let lull = async |members: &[&[Handle]]| {
        let sent = if client.library.is_librdkafka() { traffic.pause().await } else { return None };
        have_all(members, *sent).await;
        Some(sent)
    };
    let mut members =
        vec![doomed.subscribe(LANES, &group, &[&CALM[..], client.short_session()].concat()).await];
    for _ in 1..12 {
        members.push(driver.subscribe(LANES, &group, &CALM).await);
    }
    all_work(&members).await;

    members.push(driver.subscribe(LANES, &group, &CALM).await);
    let quiet = lull(&[&members]).await;
    let mut gone = vec![members.remove(1)];
    gone[0].close().await;
    drop(quiet);
    all_work(&members).await;

    members.iter().for_each(|member| drop(member.seen()));
    let leader = admin.describe_topic(LANES).await.unwrap().partitions[0].leader.unwrap();
    let quiet = lull(&[&members, &gone]).await;
    stage.target.cluster_mut().unwrap().kill(Node::Broker(leader as u32));
    doomed.kill();
    drop(quiet);
    gone.push(members.remove(0));
    all_work(&members).await;

    let sent = traffic.stop().await;
    members.extend(gone);
    caught_up(&admin, &group, 48).await;
    have_all(&[&members], sent).await;
    members.iter().for_each(check_order);
}

/// Of four lanes one is busy, one has a record now and then, and two have none until the end.
async fn gaps_and_retention_trouble_no_client(client: Client) {
    let (stage, admin) = with_lanes(1, 1, 4).await;
    let driver = stage.driver(client);
    let keys = [0, 1, 2, 3].map(|slice| key_in(slice, 4));
    let sparse = |number: i32| keys[usize::from(number % 100 == 0)].clone();
    send_keyed(&admin, 0..4, |number| keys[number as usize].clone()).await;
    send_keyed(&admin, 4..250, sparse).await;
    let first = driver.subscribe(LANES, &stage.group, &[EARLIEST]).await;
    assert_eq!(received(&[&first], 250).await, Vec::from_iter(0..250));
    send_keyed(&admin, 250..450, sparse).await;
    stage.has_committed(&[450; 4]).await;
    first.close().await;
    assert_eq!(received(&[&first], 450).await, Vec::from_iter(0..450));

    // Every position is now below the start. Only the first lane has missed records, so only it goes to the end.
    send_keyed(&admin, 450..550, |_| keys[0].clone()).await;
    admin.delete_records(TOPIC, 0, 550).await.unwrap();
    send_keyed(&admin, 550..554, |number| keys[number as usize - 550].clone()).await;
    let second = driver.subscribe(LANES, &stage.group, &["auto.offset.reset=latest"]).await;
    assert_eq!(received(&[&second], 3).await, [551, 552, 553]);
    let is_at_end = async || {
        send_keyed(&admin, 554..555, |_| keys[0].clone()).await;
        second.numbers().contains(&554)
    };
    eventually("the first lane to be read from its end", is_at_end, |is_at_end| *is_at_end).await;
    assert!(!second.numbers().contains(&550));
}

#[tokio::test]
async fn kafkas_tools_read_lanes_and_show_no_lag() {
    let (stage, admin) = with_lanes(1, 2, 8).await;
    let tool = async |line: &str| run(kafka_tool(&stage, line), "").await;
    let described = tool("topics --describe --topic lanes.orders").await;
    assert!(described.contains("PartitionCount: 16") && described.contains("lanes.of=orders"), "{described}");
    send_keyed(&admin, 0..100, |number| (number % 5).to_string()).await;

    let read = tool("consume --topic lanes.orders --group g --from-beginning --max-messages 100").await;
    assert_eq!(
        BTreeSet::from_iter(read.lines().filter_map(|line| line.parse().ok())),
        BTreeSet::from_iter(0..100)
    );
    let described = tool("groups --describe --group g").await;
    let rows = described.lines().filter(|line| line.starts_with("g "));
    assert_eq!(
        Vec::from_iter(rows.map(|row| row.split_whitespace().nth(5).unwrap())),
        ["0"; 16],
        "{described}"
    );
}
