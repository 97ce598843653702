//! How an acquisition lock ends, and how it is renewed.

use std::time::{Duration, Instant};

use super::member::{Kind, Member};
use super::{Queue, attempts};
use crate::compat::libraries::Client;

const LOCK: Duration = Duration::from_secs(5);

fn short_lock() -> String {
    format!("share.record.lock.duration.ms={}", LOCK.as_millis())
}

async fn an_expired_lock_passes_the_record_on(client: Client) {
    let queue = Queue::start(client, &[&short_lock()]).await;
    queue.send_numbers([0]).await;
    let slow = queue.join_without_prefetch().await;
    let expired = slow.take().await;

    let other = queue.join_without_prefetch().await;
    let held = other.take().await;
    assert_eq!(attempts(&held), [(0, 2)]);
    let refusal = slow.try_acknowledge(&expired, |_| Kind::Accept).await.unwrap_err();
    assert!(refusal.replace('_', "").to_lowercase().contains("invalidrecordstate"), "{refusal}");
    other.acknowledge(&held, Kind::Accept).await;
    queue.is_drained(&[&slow, &other]).await;
}

/// KIP-1222.
async fn a_renewed_lock_outlasts_its_duration(client: Client) {
    let queue = Queue::start(client, &[&short_lock()]).await;
    queue.send_numbers([0]).await;
    let slow = queue.join_without_prefetch().await;
    let held = slow.take().await;
    let acquired = Instant::now();

    let other = queue.join_without_prefetch().await;
    while acquired.elapsed() < LOCK + LOCK / 2 {
        slow.acknowledge(&held, Kind::Renew).await;
        assert_eq!(attempts(&other.poll().await), []);
    }
    slow.acknowledge(&held, Kind::Accept).await;
    queue.is_drained(&[&slow, &other]).await;
}

/// Its lock outlasts the test's deadline.
async fn held_by_one_member(client: Client) -> (Queue, Member) {
    let queue = Queue::start(client, &["share.record.lock.duration.ms=600000"]).await;
    queue.send_numbers([0]).await;
    let member = queue.join_without_prefetch().await;
    member.take().await;
    (queue, member)
}

async fn closing_releases_what_is_held(client: Client) {
    let (queue, member) = held_by_one_member(client).await;
    member.close().await;
    assert_eq!(attempts(&queue.join().await.take().await), [(0, 2)]);
}

async fn a_lost_connection_releases_what_is_held(client: Client) {
    let (mut queue, _member) = held_by_one_member(client).await;
    queue.driver.kill();
    queue.driver = queue.stage.driver(client);
    assert_eq!(attempts(&queue.join().await.take().await), [(0, 2)]);
}

// librdkafka's preview cannot renew.
cases! {
    an_expired_lock_passes_the_record_on: java4 spring franz_go confluent;
    a_renewed_lock_outlasts_its_duration: java4 spring franz_go;
    closing_releases_what_is_held: java4 spring franz_go confluent;
    a_lost_connection_releases_what_is_held: java4 franz_go confluent;
}
