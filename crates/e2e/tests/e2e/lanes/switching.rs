//! A running group that changes its width, and is moved, under its topic's own name.

use anabranch_api::v1::consume_request::{Ack, Request, Start};
use anabranch_api::v1::record_service_client::RecordServiceClient;
use anabranch_api::v1::{ConsumeRequest, StartFrom, Subscription};
use anabranch_client::routing::outbox;
use anabranch_client::{OffsetReset, ResetTarget, Selection};
use anabranch_consumer::{Consumer, Isolation};
use anabranch_producer::Producer;
use anabranch_testkit::Node;
use tokio::sync::oneshot;

use super::crowd::{Crowd, Deliveries, configure, grow_shrink_and_rewind, member, repeats, settled};
use super::*;
use crate::plain_api::channel_to;

type Running = (oneshot::Sender<()>, JoinHandle<()>);

struct Members {
    client: Client,
    /// A broker, for members that use the plain API and no SDK.
    plain_at: Option<String>,
    running: Vec<Running>,
    deliveries: Deliveries,
}

impl Members {
    fn new(client: &Client) -> Self {
        Self {
            client: client.clone(),
            plain_at: None,
            running: Vec::new(),
            deliveries: Deliveries::default(),
        }
    }
}

impl Crowd for Members {
    async fn resize(&mut self, members: usize) {
        for id in self.running.len()..members {
            self.running.push(match &self.plain_at {
                Some(address) => plain_member(address, id, &self.deliveries).await,
                None => member(&self.client, TOPIC, id, &self.deliveries).await,
            });
        }
        for (stop, task) in self.running.split_off(members) {
            stop.send(()).unwrap();
            task.await.unwrap();
        }
    }

    fn deliveries(&self) -> Vec<(usize, i32)> {
        self.deliveries.lock().clone()
    }
}

async fn plain_member(address: &str, id: usize, deliveries: &Deliveries) -> Running {
    let subscription = Some(Subscription { topics: vec![TOPIC.into()], pattern: String::new() });
    let start =
        Start { group: "g".into(), subscription, start_from: StartFrom::Earliest.into(), ..Start::default() };
    let (requests, outbox) = outbox(100);
    requests.send(ConsumeRequest { request: Some(Request::Start(start)) }).await.unwrap();
    let mut responses =
        RecordServiceClient::new(channel_to(address)).consume(outbox).await.unwrap().into_inner();
    let (stop, mut stopped) = oneshot::channel();
    let deliveries = deliveries.clone();
    let task = tokio::spawn(async move {
        loop {
            let response = tokio::select! {
                response = responses.message() => response.unwrap().unwrap(),
                _ = &mut stopped => break,
            };
            for record in response.records {
                deliveries
                    .lock()
                    .push((id, str::from_utf8(&record.value.unwrap()).unwrap().parse().unwrap()));
                let ack = Ack { topic: record.topic, partition: record.partition, offset: record.offset };
                requests.send(ConsumeRequest { request: Some(Request::Ack(ack)) }).await.unwrap();
            }
        }
        drop(requests);
        while responses.message().await.is_ok_and(|response| response.is_some()) {}
    });
    (stop, task)
}

#[tokio::test]
async fn a_group_of_our_sdk_grows_shrinks_and_is_rewound() {
    let (_cluster, client) = start_with(cluster().brokers(3), topic(3)).await;
    grow_shrink_and_rewind(&client, &mut Members::new(&client)).await;
}

#[tokio::test]
async fn a_group_of_plain_grpc_clients_grows_shrinks_and_is_rewound() {
    let (cluster, client) = with_topic(3).await;
    let mut members = Members { plain_at: Some(cluster.broker_address(1)), ..Members::new(&client) };
    grow_shrink_and_rewind(&client, &mut members).await;
}

#[tokio::test]
async fn a_paused_group_reads_nothing_and_stays_paused_with_a_new_coordinator() {
    let (mut cluster, client) = with_topic(3).await;
    configure(&client, "lanes", "4").await;
    let mut members = Members::new(&client);
    members.resize(2).await;
    settled(&client, 2, 12).await;
    let keyed = |number: i32| (number % Traffic::KEYS).to_string();
    send_keyed(&client, 0..600, keyed).await;
    members.has_each_once(0, 600).await;

    client.pause_group("g").await.unwrap();
    stable(&client, "g", &[0, 0]).await;
    send_keyed(&client, 600..900, keyed).await;
    cluster.kill(Node::Coordinator(1));
    cluster.restart(Node::Coordinator(1)).await;
    let group = stable(&client, "g", &[0, 0]).await;
    assert!(group.paused);
    assert_eq!(group.partitions.iter().map(|row| row.lag_records.unwrap()).sum::<i64>(), 300);
    assert_eq!(members.deliveries().len(), 600);

    client.resume_group("g").await.unwrap();
    members.has_each_once(0, 900).await;
}

#[tokio::test]
async fn a_topic_grows_under_a_group_that_reads_it_in_lanes() {
    let (_cluster, client) = with_topic(3).await;
    configure(&client, "lanes", "4").await;
    let mut members = Members::new(&client);
    members.resize(4).await;
    settled(&client, 4, 12).await;
    let traffic = Traffic::start(&client);
    members.all_work(4).await;
    client.add_partitions(TOPIC, 5).await.unwrap();
    settled(&client, 4, 20).await;
    members.all_work(4).await;
    let sent = traffic.stop().await;
    caught_up(&client, "g", 5).await;
    // Keys have moved, so their order is not checked.
    let mut numbers = Vec::from_iter(members.deliveries().iter().map(|(_, number)| *number));
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..sent));
}

#[tokio::test]
async fn narrowing_waits_for_a_lane_that_is_behind_until_it_is_forced() {
    let (_cluster, client) = with_topic(1).await;
    configure(&client, "lanes", "2").await;
    let mut members = Members::new(&client);
    members.resize(1).await;
    settled(&client, 1, 2).await;
    let keys = [key_in(0, 2), key_in(1, 2)];
    send_keyed(&client, 0..100, |number| keys[number as usize % 2].clone()).await;
    caught_up(&client, "g", 1).await;
    members.resize(0).await;
    let back = OffsetReset::new("g").select(Selection::partition(TOPIC, 1), ResetTarget::Offset(60));
    client.reset_offsets(back).await.unwrap();
    client.pause_group("g").await.unwrap();
    members.resize(1).await;
    configure(&client, "lanes", "off").await;

    let repeated = async || {
        Vec::from_iter(
            client.narrow_group("g", true).await.unwrap().iter().map(|topic| topic.repeated_records),
        )
    };
    eventually("the cost of narrowing", repeated, |repeated| *repeated == [Some(20)]).await;
    assert_eq!(client.describe_group("g").await.unwrap().lanes.len(), 2);
    client.narrow_group("g", false).await.unwrap();
    let width = async || {
        let topic = client.describe_group("g").await.unwrap().widths.remove(0);
        (topic.width, topic.repeated_records)
    };
    eventually("width 1", width, |width| *width == (1, Some(20))).await;
    client.resume_group("g").await.unwrap();
    let again = async || Vec::from_iter(members.deliveries()[100..].iter().map(|(_, number)| *number));
    eventually("the rest", again, |again| *again == Vec::from_iter(60..100)).await;
}

#[tokio::test]
async fn a_member_with_manual_commits_skips_nothing_in_a_lane_that_began_at_the_end() {
    let (_cluster, client) = with_topic(1).await;
    send(&client, 0..10, 1).await;
    configure(&client, "lanes", "4").await;
    let member = Member::join(in_group(&client, "g").auto_commit(false)).await;
    settled(&client, 1, 4).await;
    ready(&[&member], 4).await;
    let offsets = async || {
        Vec::from_iter(
            client.describe_group("g").await.unwrap().lanes.iter().map(|lane| lane.committed_offset),
        )
    };
    eventually("a start for each lane", offsets, |offsets| *offsets == [Some(10); 4]).await;
    member.leave().await;
    send(&client, 10..20, 1).await;
    let next = Member::join(in_group(&client, "g").auto_commit(false)).await;
    assert_eq!(sorted_numbers(&received(&[&next], 10).await), Vec::from_iter(10..20));
}

/// Copies each record to `copies`, a batch to a transaction.
async fn copier(client: Client, id: usize) {
    let mut producer = Producer::builder(&client).transactional(&format!("copier-{id}")).await.unwrap();
    let mut consumer = from_start(&client, "g").auto_commit(false).subscribe([TOPIC]).await.unwrap();
    loop {
        let batch = consumer.recv_batch(50).await.unwrap();
        let mut transaction = producer.begin().await.unwrap();
        for record in &batch {
            let copy = Record::new("copies").key(record.key().unwrap()).value(record.value().unwrap());
            transaction.send(copy).await.unwrap();
        }
        transaction.add_offsets(consumer.offsets().unwrap()).await.unwrap();
        transaction.commit().await.unwrap();
    }
}

#[tokio::test]
async fn a_transaction_that_reads_and_writes_stays_exactly_once_through_switches() {
    let (_cluster, client) = with_topic(3).await;
    client.create_topic(NewTopic::new("copies").partitions(1)).await.unwrap();
    let mut copiers = tokio::task::JoinSet::new();
    (0..3).for_each(|id| drop(copiers.spawn(copier(client.clone(), id))));
    let builder = Consumer::builder(&client).start_from(anabranch_consumer::StartFrom::Earliest);
    let copies =
        Member::run(builder.isolation(Isolation::ReadCommitted).assign_topic("copies").await.unwrap());
    let copies = std::sync::Arc::new(copies);
    let copied = copies.clone();
    let traffic = Traffic::paced(&client, move |sent| copied.records().len() >= sent as usize);
    for (width, lanes) in [("4", 12), ("16", 48), ("2", 6), ("off", 0)] {
        configure(&client, "lanes", width).await;
        settled(&client, 3, lanes).await;
        received(&[&copies], copies.records().len() + 200).await;
    }
    let sent = traffic.stop().await;
    caught_up(&client, "g", 3).await;
    received(&[&copies], sent as usize).await;
    let copied = Vec::from_iter(copies.records().iter().map(|record| (0, number(record))));
    assert_eq!((copied.len(), repeats(&copied)), (sent as usize, 0));
    assert!(copiers.try_join_next().is_none(), "a copier failed");
}
