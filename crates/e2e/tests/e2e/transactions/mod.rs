//! Transactions through the SDKs and the plain API.

mod pipelines;
mod plain;
mod stored;

use std::time::Duration;

use anabranch_api::v1::{CommitOffsetsRequest, CommittedOffset};
use anabranch_client::{Client, ErrorCode, GroupOffsets, NewTopic, OffsetSpec, TransactionState};
use anabranch_consumer::{Consumer, Isolation, StartFrom};
use anabranch_producer::{Outcome, Producer, Record, Remedy, Transaction, TransactionalProducer};
use anabranch_testkit::{Node, eventually};
use rustix::process::Signal;

use crate::support::*;

const ID: &str = "payments";
const LANES: &str = "lanes.orders";

async fn transactional(client: &Client) -> TransactionalProducer {
    Producer::builder(client).transactional(ID).await.unwrap()
}

/// Begins a transaction, and waits until each number is stored in the partition that is its remainder by 2.
async fn begin_with(producer: &mut TransactionalProducer, numbers: std::ops::Range<i32>) -> Transaction<'_> {
    let transaction = producer.begin().await.unwrap();
    for number in numbers {
        let text = number.to_string();
        let record = Record::new(TOPIC).key(&text).value(&text).partition(number % 2);
        transaction.send(record).await.unwrap().await.unwrap();
    }
    transaction
}

async fn visible(client: &Client, topic: &str, isolation: Isolation) -> Vec<i32> {
    let builder = Consumer::builder(client).start_from(StartFrom::Earliest).stop_at_end(true);
    sorted_numbers(&drain(builder.isolation(isolation).assign_topic(topic).await.unwrap()).await)
}

async fn until_state(client: &Client, state: TransactionState) {
    let described = async || client.describe_transaction(ID).await.map(|described| described.state());
    eventually("the transaction's state", described, |found| *found == Ok(state)).await.unwrap();
}

#[tokio::test]
async fn a_topic_and_its_lanes_show_what_committed_and_wait_at_what_is_open() {
    let (_cluster, client) = with_topic(2).await;
    client.create_topic(NewTopic::new(LANES).lanes_of(TOPIC, 4)).await.unwrap();
    let mut producer = transactional(&client).await;
    begin_with(&mut producer, 0..4).await.commit().await.unwrap();
    begin_with(&mut producer, 4..8).await.abort().await.unwrap();
    let open = begin_with(&mut producer, 8..12).await;
    send(&client, 12..14, 2).await;
    let mut waiting = Vec::new();
    for topic in [TOPIC, LANES] {
        assert_eq!(visible(&client, topic, Isolation::ReadCommitted).await, [0, 1, 2, 3]);
        assert_eq!(visible(&client, topic, Isolation::ReadUncommitted).await, Vec::from_iter(0..14));
        // The end, for this one, is where the open transaction begins.
        waiting.push(Consumer::builder(&client).assign_topic(topic).await.unwrap());
    }
    open.commit().await.unwrap();
    for consumer in &mut waiting {
        assert_eq!(sorted_numbers(&take(consumer, 6).await), Vec::from_iter(8..14));
    }
    for topic in [TOPIC, LANES] {
        assert_eq!(
            visible(&client, topic, Isolation::ReadCommitted).await,
            [0, 1, 2, 3, 8, 9, 10, 11, 12, 13]
        );
    }
}

#[tokio::test]
async fn a_transaction_that_is_dropped_leaked_or_has_lost_a_record_aborts() {
    let (_cluster, client) = with_topic(2).await;
    client.create_topic(NewTopic::new("table").config("cleanup.policy", "compact")).await.unwrap();
    let mut producer = transactional(&client).await;
    drop(begin_with(&mut producer, 0..2).await);
    until_state(&client, TransactionState::CompleteAbort).await;
    std::mem::forget(begin_with(&mut producer, 2..4).await);

    // The application looks at neither failure.
    let too_large = vec![0; 2 << 20];
    let bad_records = [
        (Record::new("table").value("no key"), ErrorCode::InvalidRecord),
        (Record::new(TOPIC).value(&too_large), ErrorCode::RecordTooLarge),
    ];
    for (record, code) in bad_records {
        let transaction = begin_with(&mut producer, 4..6).await;
        let _ = transaction.send(record).await;
        let error = transaction.commit().await.unwrap_err();
        assert_eq!((error.remedy(), error.cause().code()), (Remedy::Abort, code));
    }
    producer.begin().await.unwrap().commit().await.unwrap();
    begin_with(&mut producer, 6..8).await.commit().await.unwrap();
    assert_eq!(visible(&client, TOPIC, Isolation::ReadCommitted).await, [6, 7]);
}

#[tokio::test]
async fn a_fenced_producer_is_told_to_stop_and_its_transaction_is_aborted() {
    let (_cluster, client) = with_topic(2).await;
    for writes_again in [false, true] {
        let mut old = transactional(&client).await;
        let transaction = begin_with(&mut old, 0..2).await;
        let mut new = transactional(&client).await;
        if writes_again {
            transaction.send(Record::new(TOPIC).value("9")).await.unwrap();
        }
        let error = transaction.commit().await.unwrap_err();
        assert_eq!((error.remedy(), error.cause().code()), (Remedy::Stop, ErrorCode::ProducerFenced));
        assert!(!error.is_outcome_unknown());
        assert_eq!(old.begin().await.unwrap_err().remedy(), Remedy::Stop);
        begin_with(&mut new, 2..3).await.commit().await.unwrap();
    }
    assert_eq!(visible(&client, TOPIC, Isolation::ReadCommitted).await, [2, 2]);
}

#[tokio::test]
async fn after_a_timeout_or_an_operators_abort_the_producer_is_told_why_and_goes_on() {
    let (_cluster, client) = with_topic(2).await;
    let too_long =
        Producer::builder(&client).transaction_timeout(Duration::from_secs(901)).transactional(ID).await;
    assert!(too_long.unwrap_err().message().contains("transaction.max.timeout.ms"));
    for (timeout_secs, cause) in [(3, "its timeout of 3000 ms"), (600, "an operator aborted it")] {
        let builder = Producer::builder(&client).transaction_timeout(Duration::from_secs(timeout_secs));
        let mut producer = builder.transactional(ID).await.unwrap();
        let transaction = begin_with(&mut producer, 0..1).await;
        if timeout_secs > 3 {
            client.abort_transaction(ID).await.unwrap();
        }
        until_state(&client, TransactionState::CompleteAbort).await;
        let error = transaction.commit().await.unwrap_err();
        assert!(error.remedy() == Remedy::Abort && error.to_string().contains(cause), "{error}");
        begin_with(&mut producer, 1..2).await.commit().await.unwrap();
    }
    assert_eq!(visible(&client, TOPIC, Isolation::ReadCommitted).await, [1, 1]);
}

#[tokio::test]
async fn a_commit_that_gets_no_answer_is_reported_as_unknown_until_it_is_resolved() {
    let (mut cluster, client) = with_topic(2).await;
    let hasty =
        Client::builder(cluster.bootstrap()).request_timeout(Duration::from_secs(2)).connect().await.unwrap();
    client.list_transactions().await.unwrap();
    let mut producer = transactional(&hasty).await;
    let transaction = begin_with(&mut producer, 0..2).await;
    cluster.process(Node::Coordinator(1)).signal(Signal::STOP);
    let error = transaction.commit().await.unwrap_err();
    assert!(error.remedy() == Remedy::Resolve && error.is_outcome_unknown(), "{error}");
    assert_eq!(producer.begin().await.unwrap_err().remedy(), Remedy::Resolve);

    cluster.process(Node::Coordinator(1)).signal(Signal::CONT);
    let resolved = eventually("an outcome", async || producer.resolve().await, Result::is_ok).await;
    assert_eq!(resolved, Ok(Outcome::Committed));
    until_state(&client, TransactionState::CompleteCommit).await;
    assert_eq!(visible(&client, TOPIC, Isolation::ReadCommitted).await, [0, 1]);
}

#[tokio::test]
async fn a_record_whose_topic_could_not_be_looked_up_keeps_its_transaction_from_committing() {
    let (mut cluster, client) = with_topic(2).await;
    let hasty =
        Client::builder(cluster.bootstrap()).request_timeout(Duration::from_secs(2)).connect().await.unwrap();
    client.list_transactions().await.unwrap();
    let mut producer = transactional(&hasty).await;
    let transaction = begin_with(&mut producer, 0..2).await;
    cluster.process(Node::Broker(1)).signal(Signal::STOP);
    let error = transaction.send(Record::new("another")).await.unwrap_err();
    assert!(error.remedy() == Remedy::Abort && error.cause().is_retriable(), "{error}");
    cluster.process(Node::Broker(1)).signal(Signal::CONT);
    assert_eq!(transaction.commit().await.unwrap_err().remedy(), Remedy::Abort);
    until_state(&client, TransactionState::CompleteAbort).await;
}

#[tokio::test]
async fn a_commit_that_is_cancelled_before_its_records_are_delivered_must_be_resolved() {
    let (mut cluster, client) = with_topic(2).await;
    let mut producer = transactional(&client).await;
    let transaction = begin_with(&mut producer, 0..2).await;
    cluster.process(Node::Broker(1)).signal(Signal::STOP);
    transaction.send(Record::new(TOPIC).value("2")).await.unwrap();
    assert!(futures_util::FutureExt::now_or_never(transaction.commit()).is_none());
    cluster.process(Node::Broker(1)).signal(Signal::CONT);
    assert_eq!(producer.begin().await.unwrap_err().remedy(), Remedy::Resolve);
    assert_eq!(producer.close().await, Ok(Outcome::Aborted));
}

#[tokio::test]
async fn an_abort_that_fails_is_seen_through_and_a_retry_of_other_offsets_mends_nothing() {
    let (mut cluster, client) = with_topic(2).await;
    let hasty =
        Client::builder(cluster.bootstrap()).request_timeout(Duration::from_secs(2)).connect().await.unwrap();
    client.list_transactions().await.unwrap();
    let builder = Producer::builder(&hasty).transaction_timeout(Duration::from_secs(900));
    let mut producer = builder.transactional(ID).await.unwrap();
    let offsets = |partition| {
        let offsets =
            vec![CommittedOffset { topic: TOPIC.into(), partition, offset: 1, ..Default::default() }];
        GroupOffsets(CommitOffsetsRequest { group: "g".into(), offsets, ..Default::default() })
    };
    let mut transaction = begin_with(&mut producer, 0..2).await;
    cluster.kill(Node::Coordinator(1));
    assert_eq!(transaction.add_offsets(offsets(0)).await.unwrap_err().remedy(), Remedy::Retry);
    cluster.restart(Node::Coordinator(1)).await;
    while let Err(error) = transaction.add_offsets(offsets(1)).await {
        assert_eq!(error.remedy(), Remedy::Retry);
    }
    cluster.kill(Node::Coordinator(1));
    let error = transaction.commit().await.unwrap_err();
    assert!(error.remedy() == Remedy::Abort && error.to_string().contains("orders-0"), "{error}");
    cluster.restart(Node::Coordinator(1)).await;
    until_state(&client, TransactionState::CompleteAbort).await;
}

#[tokio::test]
async fn a_transaction_survives_the_loss_of_every_process_at_each_step() {
    let (mut cluster, client) = start_with(cluster().brokers(4), topic(2).replication_factor(1)).await;
    let mut producer = transactional(&client).await;
    let transaction = begin_with(&mut producer, 0..2).await;
    cluster.nodes().into_iter().for_each(|node| cluster.kill(node));
    cluster.start_all().await;
    let healthy = async || client.cluster_status().await.map(|status| status.problems);
    eventually("a healthy cluster", healthy, |problems| problems.as_ref().is_ok_and(Vec::is_empty))
        .await
        .unwrap();

    // The decision is made while one partition cannot hear of it, and its coordinator dies before it does.
    let leader = Node::Broker(client.describe_topic(TOPIC).await.unwrap().partitions[1].replicas[0] as u32);
    cluster.kill(leader);
    transaction.commit().await.unwrap();
    until_state(&client, TransactionState::PrepareCommit).await;
    cluster.kill(Node::Coordinator(1));
    cluster.restart(leader).await;
    cluster.restart(Node::Coordinator(1)).await;
    until_state(&client, TransactionState::CompleteCommit).await;
    assert_eq!(visible(&client, TOPIC, Isolation::ReadCommitted).await, [0, 1]);
}

#[tokio::test]
async fn a_deleted_topic_does_not_keep_a_transaction_from_ending() {
    let (_cluster, client) = with_topic(2).await;
    let mut producer = transactional(&client).await;
    let transaction = begin_with(&mut producer, 0..2).await;
    transaction.send(Record::new("brief").value("0")).await.unwrap().await.unwrap();
    client.delete_topic("brief").await.unwrap();
    transaction.commit().await.unwrap();
    until_state(&client, TransactionState::CompleteCommit).await;
    let ends = client.list_offsets(TOPIC, &[], OffsetSpec::Stable).await.unwrap();
    assert_eq!(ends.iter().map(|end| end.offset).collect::<Vec<_>>(), [Some(2); 2]);
}
