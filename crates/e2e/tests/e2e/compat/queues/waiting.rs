//! Order by key, backoff and delays. Kafka has none of them, so these ignore `TEST_AGAINST`.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anabranch_consumer::ShareConsumer;

use super::member::{Delivery, Kind};
use super::{Queue, attempts, first_attempts, rounds, work};
use crate::compat::libraries::Client;
use crate::compat::record::Record;
use crate::compat::stage::Stage;
use crate::support::Target;

const KEYS: i32 = 5;

async fn start(client: Client, configs: &[&str]) -> Queue {
    Queue::on(Target::anabranch(1).await, client, configs).await
}

/// Each has its remainder by [`KEYS`] as its key.
fn keyed(numbers: impl IntoIterator<Item = i32>) -> Vec<Record> {
    let with_key = |record: Record| Record { key: Some(vec![(record.number() % KEYS) as u8]), ..record };
    Record::numbered(numbers, 1).into_iter().map(with_key).collect()
}

fn assert_one_of_each_key_at_a_time(rounds: &[Vec<Delivery>]) {
    for round in rounds {
        let keys: BTreeSet<_> = round.iter().map(|delivery| &delivery.record.key).collect();
        assert_eq!(keys.len(), round.len(), "a key was held twice: {:?}", attempts(round));
    }
    for key in 0..KEYS {
        let numbers = rounds.iter().flatten().map(Delivery::number).filter(|number| number % KEYS == key);
        assert!(numbers.is_sorted(), "key {key} came out of order");
    }
}

async fn a_failing_record_holds_up_only_its_key(client: Client) {
    let queue = start(client, &["share.order=key", "share.record.lock.duration.ms=600000"]).await;
    queue.send(&keyed([0])).await;
    // Ours fetches only when it is asked to, so it cannot take the other keys' first records too.
    let Stage { target, topic, group } = &queue.stage;
    let mut failing = ShareConsumer::subscribe(&target.client().await, group, [topic]).await.unwrap();
    let held = crate::queues::next(&mut failing).await;

    // One batch, of which each fetch acquires scattered offsets.
    queue.send(&keyed(1..25)).await;
    let others = [&queue.join().await, &queue.join().await];
    let passed = rounds(&others, 20, |_| Kind::Accept).await;
    assert_eq!(attempts(&passed.concat()), first_attempts((1..25).filter(|number| number % KEYS != 0)));
    assert_one_of_each_key_at_a_time(&passed);

    held.release().await.unwrap();
    failing.close().await.unwrap();
    let decide = |delivery: &Delivery| match (delivery.number(), delivery.count) {
        (0, 2) => Kind::Release,
        (0, _) => Kind::Reject,
        _ => Kind::Accept,
    };
    let rest = rounds(&others, 6, decide).await;
    assert_eq!(attempts(&rest.concat()), [(0, 2), (0, 3), (5, 1), (10, 1), (15, 1), (20, 1)]);
    assert_one_of_each_key_at_a_time(&rest);
    queue.is_drained(&others).await;
}

async fn a_released_record_waits_longer_each_time(client: Client) {
    let queue = start(client, &["share.retry.backoff.ms=1000"]).await;
    queue.send_numbers([0]).await;
    let member = queue.join().await;
    let mut held = member.take().await;
    for (count, backoff) in [(2, Duration::from_secs(1)), (3, Duration::from_secs(2))] {
        let released = Instant::now();
        member.acknowledge(&held, Kind::Release).await;
        held = member.take().await;
        assert_eq!(attempts(&held), [(0, count)]);
        assert!(released.elapsed() >= backoff, "delivery {count} came after {:?}", released.elapsed());
    }
}

async fn a_delayed_record_is_never_early_and_holds_up_no_other(client: Client) {
    let now_ms = || Record::new(None, None).timestamp_ms;
    let queue = start(client, &[]).await;
    let member = queue.join().await;
    queue.is_drained(&[&member]).await;

    let soon_ms = now_ms() + 3_000;
    let next_week_ms = now_ms() + 7 * 86_400_000;
    let mut records = keyed(0..4);
    for (record, time_ms) in records.iter_mut().zip([next_week_ms, soon_ms]) {
        record.headers.push(("anabranch.deliver-at".to_owned(), Some(time_ms.to_string().into_bytes())));
    }
    queue.send(&records).await;
    let accept_unless_early = |delivery: &Delivery| {
        assert!(delivery.number() != 1 || now_ms() >= soon_ms, "it came {} ms early", soon_ms - now_ms());
        Kind::Accept
    };
    assert_eq!(attempts(&work(&[&member], 3, accept_unless_early).await), first_attempts(1..4));
    queue.is_drained(&[&member]).await;
}

cases! {
    a_failing_record_holds_up_only_its_key: java4 spring franz_go confluent;
    a_released_record_waits_longer_each_time: java4 franz_go;
    a_delayed_record_is_never_early_and_holds_up_no_other: java4 confluent;
}
