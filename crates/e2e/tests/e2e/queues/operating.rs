//! What a share-partition's leader does when something around it is missing or changes, and what an operator sees.

use anabranch_client::{
    Client, ConfigScope, ErrorCode, NewTopic, OffsetReset, QueueState, ResetTarget, Selection,
};
use anabranch_producer::Record;
use anabranch_record::DELIVER_AT_HEADER;
use anabranch_testkit::{Node, eventually};
use tempfile::TempDir;

use super::{GROUP, LONG_LOCK, attempt, configure, is_drained, join, next};
use crate::bucket::{set, tiered, until_offloaded};
use crate::console::console;
use crate::operating::cli;
use crate::security::audit::until_recorded;
use crate::support::*;

const DEAD_LETTERS: &str = "dlq.orders";
const COPIES: [(&str, &str); 2] = [
    ("errors.deadletterqueue.topic.name", DEAD_LETTERS),
    ("errors.deadletterqueue.copy.record.enable", "true"),
];
const FAR_FUTURE_MS: &str = "9000000000000";

async fn until_state(client: &Client, what: &str, test: impl Fn(&QueueState) -> bool) -> QueueState {
    let state = async || client.describe_group(GROUP).await.ok()?.partitions.first()?.queue.clone();
    eventually(what, state, |state| state.as_ref().is_some_and(&test)).await.unwrap()
}

async fn send_all(client: &Client, records: impl IntoIterator<Item = Record<'_>>) {
    let producer = producer(client);
    for record in records {
        producer.send(record).await.unwrap();
    }
    producer.close().await.unwrap();
}

fn delayed(value: &str) -> Record<'_> {
    Record::new(TOPIC).value(value).header(DELIVER_AT_HEADER, FAR_FUTURE_MS)
}

#[tokio::test]
async fn a_dead_letter_waits_for_its_topic_and_holds_up_its_key() {
    let (cluster, client) = with_topic(1).await;
    configure(&client, &[LONG_LOCK, ("share.order", "key"), COPIES[0], COPIES[1]]).await;
    send_all(&client, ["0", "1"].map(|value| Record::new(TOPIC).key("k").value(value))).await;
    let mut consumer = join(&client).await;
    next(&mut consumer).await.reject().await.unwrap();
    let state =
        until_state(&client, "an error", |state| state.dead_letter_error.contains("does not exist")).await;
    assert_eq!([state.dead_letters_pending, state.blocked], [1, 1]);

    client.create_topic(NewTopic::new(DEAD_LETTERS)).await.unwrap();
    until_state(&client, "another error", |state| state.dead_letter_error.contains("takes no dead letters"))
        .await;
    let (_console, visitor) = console(&cluster, &[]).await;
    visitor.get("/groups").await.says(200, "Dead letters wait");
    visitor.get("/group?name=workers").await.says(200, "1 record cannot be dead-lettered");

    let scope = ConfigScope::Topic(DEAD_LETTERS.into());
    set(&client, scope, "errors.deadletterqueue.group.enable", "true").await.unwrap();
    let second = next(&mut consumer).await;
    assert_eq!(attempt(&second), (1, 1));
    assert_eq!(sorted_numbers(&read_all(&client, DEAD_LETTERS).await), [0]);
    let described = cli(&cluster, "groups --describe --group workers").await.unwrap();
    assert!(
        described.starts_with("Total: 0 waiting, 1 in flight, 0 retried, 1 dead-lettered, oldest "),
        "{described}"
    );
    let row: Vec<_> = described.lines().last().unwrap().split_whitespace().take(9).collect();
    assert_eq!(row, [GROUP, TOPIC, "0", "1", "1", "0", "1", "0", "1"]);
    assert_eq!(cli(&cluster, "groups --list --type share").await.unwrap().lines().count(), 2);
}

#[tokio::test]
async fn the_cluster_creates_a_dead_letter_topic_in_its_own_name() {
    let (_cluster, client) = with_topic(1).await;
    set(&client, ConfigScope::Cluster, "errors.deadletterqueue.auto.create.topics.enable", "true")
        .await
        .unwrap();
    configure(&client, &COPIES).await;
    send(&client, 0..1, 1).await;
    let mut consumer = join(&client).await;
    next(&mut consumer).await.reject().await.unwrap();
    until_state(&client, "the letter", |state| state.dead_lettered == 1).await;
    assert_eq!(sorted_numbers(&read_all(&client, DEAD_LETTERS).await), [0]);
    until_recorded(&client, &[format!("succeeded Cluster CreateTopic Topic:{DEAD_LETTERS}")]).await;
}

#[tokio::test]
async fn a_lane_topic_takes_no_dead_letters() {
    let (_cluster, client) = with_topic(1).await;
    set(&client, ConfigScope::Cluster, "errors.deadletterqueue.group.enable", "true").await.unwrap();
    client.create_topic(NewTopic::new(DEAD_LETTERS).lanes_of(TOPIC, 2)).await.unwrap();
    configure(&client, &COPIES).await;
    send(&client, 0..1, 1).await;
    let mut consumer = join(&client).await;
    next(&mut consumer).await.reject().await.unwrap();
    until_state(&client, "an error", |state| state.dead_letter_error.contains("is a lane topic")).await;
}

#[tokio::test]
async fn a_letter_that_is_refused_does_not_have_earlier_ones_written_again() {
    let (_cluster, client) = with_topic(1).await;
    configure(&client, &COPIES).await;
    let large = "x".repeat(700);
    send_all(&client, [Record::new(TOPIC).key("k").value(&large), Record::new(TOPIC).value(&large)]).await;
    let mut consumer = join(&client).await;
    for _ in 0..2 {
        next(&mut consumer).await.reject().await.unwrap();
    }
    let topic = NewTopic::new(DEAD_LETTERS).config("errors.deadletterqueue.group.enable", "true");
    client
        .create_topic(topic.config("max.message.bytes", "1200").config("cleanup.policy", "compact"))
        .await
        .unwrap();
    let state =
        until_state(&client, "a refusal", |state| state.dead_letter_error.contains("has no key")).await;
    assert_eq!([state.dead_lettered, state.dead_letters_pending], [1, 1]);
}

#[tokio::test]
async fn a_letter_is_not_redriven_from_a_newer_record_at_its_offset() {
    let (cluster, client) = with_topic(1).await;
    let letters = NewTopic::new(DEAD_LETTERS).config("errors.deadletterqueue.group.enable", "true");
    client.create_topic(letters).await.unwrap();
    configure(&client, &COPIES[..1]).await;
    send(&client, 0..1, 1).await;
    let mut consumer = join(&client).await;
    next(&mut consumer).await.reject().await.unwrap();
    until_state(&client, "a letter", |state| state.dead_lettered == 1).await;
    consumer.close().await.unwrap();
    let written_ms = read_all(&client, DEAD_LETTERS).await[0].timestamp_ms();
    client.delete_topic(TOPIC).await.unwrap();
    client.create_topic(topic(1)).await.unwrap();
    send_all(&client, [Record::new(TOPIC).value("1").timestamp_ms(written_ms + 120_000)]).await;
    let refusal = cli(&cluster, "redrive --topic dlq.orders").await.unwrap_err();
    assert!(refusal.contains("no longer has offset 0"), "{refusal}");
}

#[tokio::test]
async fn records_that_the_application_never_got_use_no_attempt() {
    let (_cluster, client) = with_topic(1).await;
    configure(&client, &[LONG_LOCK]).await;
    send(&client, 0..200, 1).await;
    let mut quick = join(&client).await;
    for _ in 0..100 {
        quick.recv().await.unwrap().accept();
    }
    quick.close().await.unwrap();
    let mut consumer = join(&client).await;
    next(&mut consumer).await.give_back().await.unwrap();
    assert_eq!(attempt(&next(&mut consumer).await), (100, 1));
}

#[tokio::test]
async fn a_record_too_large_for_its_dead_letter_topic_gets_a_letter_without_a_copy() {
    let (_cluster, client) = with_topic(1).await;
    let topic = NewTopic::new(DEAD_LETTERS).config("errors.deadletterqueue.group.enable", "true");
    client.create_topic(topic.config("max.message.bytes", "1000")).await.unwrap();
    configure(&client, &COPIES).await;
    let large = "x".repeat(2000);
    send_all(&client, [&*large, "small"].map(|value| Record::new(TOPIC).value(value))).await;
    let mut consumer = join(&client).await;
    for _ in 0..2 {
        next(&mut consumer).await.reject().await.unwrap();
    }
    until_state(&client, "two letters", |state| state.dead_lettered == 2).await;
    let letters = read_all(&client, DEAD_LETTERS).await;
    assert_eq!(letters.iter().map(|letter| letter.value()).collect::<Vec<_>>(), [None, Some(&b"small"[..])]);
}

#[tokio::test]
async fn past_its_limit_a_partition_is_late_and_says_so_and_so_does_one_that_retention_overtakes() {
    let (cluster, client) = with_topic(1).await;
    set(&client, ConfigScope::Cluster, "group.share.partition.max.waiting.records", "100").await.unwrap();
    configure(&client, &[]).await;
    send_all(&client, std::iter::repeat_with(|| delayed("0")).take(101)).await;
    send(&client, 1..2, 1).await;
    let mut consumer = join(&client).await;
    let receiving = tokio::spawn(async move { attempt(&next(&mut consumer).await) });
    assert_eq!(until_state(&client, "a full partition", |state| state.is_full).await.delayed, 101);
    assert!(!receiving.is_finished());

    client.delete_records(TOPIC, 0, 3).await.unwrap();
    assert_eq!(receiving.await.unwrap(), (1, 1));
    assert_eq!(until_state(&client, "room", |state| !state.is_full).await.expired, 3);
    let (_console, visitor) = console(&cluster, &[]).await;
    visitor.get("/group?name=workers").await.says(200, "deleted 3 records that the group had not finished");
}

#[tokio::test]
async fn a_delay_that_cannot_be_read_is_refused() {
    let (_cluster, client) = with_topic(1).await;
    for value in [&b"tomorrow"[..], b"", b"1.5", &1_800_000_000_000_i64.to_be_bytes()] {
        let record = Record::new(TOPIC).value("0").header(DELIVER_AT_HEADER, value);
        let error = producer(&client).send(record).await.unwrap().await.unwrap_err();
        assert_eq!(error.code(), ErrorCode::InvalidRecord);
        assert!(error.message().contains("anabranch.deliver-at must hold milliseconds"), "{error}");
    }
    assert!(read_all(&client, TOPIC).await.is_empty());
}

#[tokio::test]
async fn a_lock_outlasts_the_coordinator() {
    let (mut cluster, client) = with_topic(1).await;
    configure(&client, &[LONG_LOCK]).await;
    send(&client, 0..1, 1).await;
    let mut consumer = join(&client).await;
    let record = next(&mut consumer).await;
    cluster.kill(Node::Coordinator(1));
    cluster.restart(Node::Coordinator(1)).await;
    until_state(&client, "the coordinator", |state| state.in_flight == 1).await;
    record.accept().await.unwrap();
    consumer.close().await.unwrap();
    is_drained(&client).await;
}

#[tokio::test]
async fn a_leader_that_has_nothing_to_deliver_still_notices_a_reset() {
    let (_cluster, client) = with_topic(1).await;
    configure(&client, &[]).await;
    send(&client, 0..1, 1).await;
    for _ in 0..3 {
        let mut consumer = join(&client).await;
        let record = next(&mut consumer).await;
        assert_eq!(attempt(&record), (0, 1));
        record.accept();
        consumer.close().await.unwrap();
        let reset = OffsetReset::new(GROUP).select(Selection::topic(TOPIC), ResetTarget::Earliest);
        client.reset_offsets(reset).await.unwrap();
    }
}

#[tokio::test]
async fn records_that_are_only_in_the_bucket_are_delivered() {
    let cluster = cluster().start().await;
    let client = cluster.client().await;
    let bucket = TempDir::new().unwrap();
    let url = format!("file://{}/live", bucket.path().display());
    set(&client, ConfigScope::Cluster, "remote.storage.url", &url).await.unwrap();
    client.create_topic(tiered(topic(1))).await.unwrap();
    configure(&client, &[LONG_LOCK]).await;
    send(&client, 0..20, 1).await;
    until_offloaded(&client, TOPIC).await;
    let mut consumer = join(&client).await;
    for number in 0..20 {
        let record = next(&mut consumer).await;
        assert_eq!(attempt(&record), (number, 1));
        record.accept();
    }
}
