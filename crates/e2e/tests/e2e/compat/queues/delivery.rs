//! Which records are delivered, to whom, and how often.

use anabranch_testkit::eventually;

use super::member::{Delivery, Kind};
use super::{Queue, attempts, first_attempts, rounds, work};
use crate::compat::libraries::Client;
use crate::compat::record::Record;

async fn members_hold_records_of_one_partition_at_once(client: Client) {
    let queue = Queue::start(client, &[]).await;
    queue.send_numbers([0]).await;
    let first = queue.join_without_prefetch().await;
    let held = first.take().await;
    assert_eq!(attempts(&held), [(0, 1)]);

    let second = queue.join_without_prefetch().await;
    let mut last = 0;
    let offer = async || {
        last += 1;
        queue.send_numbers([last]).await;
        second.poll().await
    };
    let mut delivered = eventually("a record for the second member", offer, |found| !found.is_empty()).await;
    second.acknowledge(&delivered, Kind::Accept).await;
    first.acknowledge(&held, Kind::Accept).await;
    delivered.extend(work(&[&first, &second], last as usize - delivered.len(), |_| Kind::Accept).await);
    assert_eq!(attempts(&delivered), first_attempts(1..=last));
    queue.is_drained(&[&first, &second]).await;
}

async fn each_record_is_accepted_once(client: Client) {
    let queue = Queue::start(client, &[]).await;
    let properties = ["max.poll.records=20"];
    let members = [&queue.join_with(&properties).await, &queue.join_with(&properties).await];
    for batch in 0..10 {
        queue.send_numbers(batch * 20..(batch + 1) * 20).await;
    }
    assert_eq!(attempts(&work(&members, 200, |_| Kind::Accept).await), first_attempts(0..200));
    for member in members {
        member.close().await;
    }
    queue.is_drained(&[&queue.join().await]).await;
}

async fn released_records_return_until_the_limit(client: Client) {
    let queue = Queue::start(client, &["share.delivery.count.limit=3"]).await;
    queue.send_numbers(0..4).await;
    let member = queue.join().await;
    let decide = |delivery: &Delivery| match (delivery.number(), delivery.count) {
        (0, _) | (1, 2) => Kind::Accept,
        (2, _) => Kind::Reject,
        _ => Kind::Release,
    };
    let deliveries = work(&[&member], 7, decide).await;
    assert_eq!(attempts(&deliveries), [(0, 1), (1, 1), (1, 2), (2, 1), (3, 1), (3, 2), (3, 3)]);
    queue.is_drained(&[&member]).await;
}

/// KIP-1206.
async fn a_record_limit_splits_a_batch(client: Client) {
    let queue = Queue::start(client, &[]).await;
    queue.send_numbers(0..20).await;
    let member = queue.join_with(&["share.acquire.mode=record_limit", "max.poll.records=3"]).await;
    let polls = rounds(&[&member], 20, |_| Kind::Accept).await;
    assert_eq!(polls.iter().map(Vec::len).max(), Some(3));
    assert_eq!(attempts(&polls.concat()), first_attempts(0..20));
}

async fn read_committed_delivers_only_what_commits(client: Client) {
    let queue = Queue::start(client, &["share.isolation.level=read_committed"]).await;
    let topic = &queue.stage.topic;
    let writer = queue.java.producer(&[&format!("transactional.id={topic}")]).await;
    for (numbers, end) in [(0..2, "commit"), (2..4, "abort"), (4..6, "commit")] {
        writer.begin_with(topic, &Record::numbered(numbers, 1)).await;
        writer.call(end, &[]).await;
    }
    writer.begin_with(topic, &Record::numbered(6..8, 1)).await;

    let member = queue.join().await;
    assert_eq!(attempts(&work(&[&member], 4, |_| Kind::Accept).await), first_attempts([0, 1, 4, 5]));
    writer.call("abort", &[]).await;
    queue.is_drained(&[&member]).await;
}

// librdkafka's preview has no record limit.
cases! {
    members_hold_records_of_one_partition_at_once: java4 spring franz_go confluent;
    each_record_is_accepted_once: java4 spring franz_go confluent;
    released_records_return_until_the_limit: java4 spring franz_go confluent;
    a_record_limit_splits_a_batch: java4 spring franz_go;
    read_committed_delivers_only_what_commits: java4 spring franz_go confluent;
}
