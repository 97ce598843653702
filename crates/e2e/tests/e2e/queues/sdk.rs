//! The Rust `ShareConsumer`.

use std::collections::BTreeSet;
use std::time::Instant;

use anabranch_client::{ErrorCode, NewTopic};
use anabranch_consumer::DeadLetter;
use anabranch_testkit::{Node, eventually};

use super::*;
use crate::support::{cluster, read_all, start_with, topic, with_topic};

#[tokio::test]
async fn members_share_a_backlog_and_each_record_is_accepted_once() {
    let (_cluster, client) = start_with(cluster().brokers(3), topic(6)).await;
    configure(&client, &[]).await;
    send(&client, 0..3000, 6).await;
    let mut members = [join(&client).await, join(&client).await];
    let mut accepted = Vec::new();
    while accepted.len() < 3000 {
        let [first, second] = &mut members;
        let either = async {
            tokio::select! {
                record = first.recv() => record,
                record = second.recv() => record,
            }
        };
        let record = within_deadline("a record", either).await.unwrap();
        accepted.push(number(&record));
        record.accept();
    }
    for member in members {
        member.close().await.unwrap();
    }
    accepted.sort_unstable();
    assert_eq!(accepted, Vec::from_iter(0..3000));
    assert!(client.describe_group(GROUP).await.unwrap().members.is_empty());
    is_drained(&client).await;
}

#[tokio::test]
async fn released_and_dropped_records_return_and_the_rest_become_dead_letters() {
    let (_cluster, client) = with_topic(1).await;
    let dead =
        NewTopic::new("dlq.orders").partitions(1).config("errors.deadletterqueue.group.enable", "true");
    client.create_topic(dead).await.unwrap();
    let limit = ("share.delivery.count.limit", "3");
    configure(&client, &[LONG_LOCK, limit, ("errors.deadletterqueue.topic.name", "dlq.orders")]).await;
    let mut consumer = join(&client).await;

    send(&client, 0..1, 1).await;
    next(&mut consumer).await.release().await.unwrap();
    drop(next(&mut consumer).await);
    let last_try = next(&mut consumer).await;
    assert_eq!(attempt(&last_try), (0, 3));
    last_try.release().await.unwrap();
    send(&client, 1..2, 1).await;
    next(&mut consumer).await.reject().await.unwrap();
    consumer.close().await.unwrap();

    let letters =
        eventually("letters", async || read_all(&client, "dlq.orders").await, |all| all.len() == 2).await;
    let parsed = letters.iter().map(|letter| DeadLetter::parse(letter).unwrap());
    let found: BTreeSet<_> =
        parsed.map(|letter| (letter.origin_offset(), letter.attempts(), letter.group())).collect();
    assert_eq!(found, [(0, Some(3), Some(GROUP)), (1, Some(1), Some(GROUP))].into());
    is_drained(&client).await;
}

#[tokio::test]
async fn a_member_takes_only_what_it_asks_for_and_closing_releases_that() {
    let (_cluster, client) = with_topic(1).await;
    configure(&client, &[LONG_LOCK]).await;
    send(&client, 0..10, 1).await;
    let mut slow = join(&client).await;
    let held = within_deadline("a record", slow.recv()).await.unwrap();

    let mut other = join(&client).await;
    for expected in 1..10 {
        let record = next(&mut other).await;
        assert_eq!(attempt(&record), (expected, 1));
        record.accept();
    }
    slow.close().await.unwrap();
    assert_eq!(attempt(&next(&mut other).await), (0, 2));
    assert_eq!(held.accept().await.unwrap_err().code(), ErrorCode::InvalidRecordState);
}

#[tokio::test]
async fn a_renewed_lock_holds_while_another_expires_and_only_that_one_fails() {
    let (_cluster, client) = with_topic(1).await;
    configure(&client, &[SHORT_LOCK]).await;
    send(&client, 0..2, 1).await;
    let mut slow = join(&client).await;
    let renewed = next(&mut slow).await;
    let expired = next(&mut slow).await;

    let mut other = join(&client).await;
    let renewing = eventually("a failure", async || renewed.renew().await, Result::is_err);
    let taken = tokio::select! {
        taken = next(&mut other) => taken,
        outcome = renewing => panic!("{outcome:?}"),
    };
    assert_eq!(attempt(&taken), (1, 2));
    let outcomes = tokio::join!(renewed.accept(), expired.accept());
    assert_eq!(outcomes.0, Ok(()));
    assert_eq!(outcomes.1.unwrap_err().code(), ErrorCode::InvalidRecordState);
    assert_eq!(slow.flush().await.unwrap_err().code(), ErrorCode::InvalidRecordState);
    assert_eq!(slow.close().await, Ok(()));
}

#[tokio::test]
async fn a_record_that_waits_for_a_busy_application_keeps_its_lock() {
    let (_cluster, client) = with_topic(1).await;
    configure(&client, &[SHORT_LOCK]).await;
    send(&client, 0..100, 1).await;
    let mut consumer = join(&client).await;
    // Quick at first, so that it reads ahead.
    for _ in 0..20 {
        within_deadline("a record", consumer.recv()).await.unwrap().accept();
    }
    let long = within_deadline("a record", consumer.recv()).await.unwrap();
    let began = Instant::now();
    let work = async || long.renew().await.map(|()| began.elapsed()).unwrap();
    eventually("the end of a first lock", work, |taken| *taken > long.lock_duration() * 3 / 2).await;
    long.accept();

    for expected in 21..100 {
        let record = next(&mut consumer).await;
        assert_eq!(attempt(&record), (expected, 1));
        record.accept();
    }
    consumer.close().await.unwrap();
}

#[tokio::test]
async fn a_member_follows_a_new_leader_and_what_was_confirmed_stays_accepted() {
    let (mut cluster, client) = start_with(cluster().brokers(3), topic(1).replication_factor(3)).await;
    configure(&client, &[LONG_LOCK]).await;
    send(&client, 0..6, 1).await;
    let mut consumer = join(&client).await;
    let held = next(&mut consumer).await;
    for _ in 1..4 {
        next(&mut consumer).await.accept().await.unwrap();
    }

    let leader = client.describe_topic(TOPIC).await.unwrap().partitions[0].leader.unwrap();
    cluster.kill(Node::Broker(leader as u32));
    assert!(held.accept().await.is_err());
    let mut rest = Vec::new();
    for _ in 0..3 {
        let record = next(&mut consumer).await;
        rest.push(number(&record));
        record.accept().await.unwrap();
    }
    rest.sort_unstable();
    assert_eq!(rest, [0, 4, 5]);
}

#[tokio::test]
async fn a_member_waits_for_its_topic_and_follows_it_when_it_is_made_again() {
    let cluster = cluster().start().await;
    let client = cluster.client().await;
    configure(&client, &[]).await;
    let mut consumer = join(&client).await;
    for round in 0..2 {
        client.create_topic(topic(1)).await.unwrap();
        send(&client, round..round + 1, 1).await;
        let record = next(&mut consumer).await;
        assert_eq!(attempt(&record), (round, 1));
        record.accept().await.unwrap();
        client.delete_topic(TOPIC).await.unwrap();
    }
}
