//! Share groups through our own API.

mod batches;
mod operating;
mod plain;
mod sdk;

use anabranch_client::{Client, ConfigChange, ConfigScope};
use anabranch_consumer::{ShareConsumer, ShareRecord};
use anabranch_testkit::within_deadline;

use crate::support::{TOPIC, number, send};

pub(crate) const GROUP: &str = "workers";
const SHORT_LOCK: (&str, &str) = ("share.record.lock.duration.ms", "3000");
/// No lock runs out before a test's deadline.
const LONG_LOCK: (&str, &str) = ("share.record.lock.duration.ms", "600000");
const LAST: i32 = 1_000_000;

pub(crate) async fn widen_timer_bounds(client: &Client) {
    let change = ConfigChange::new(ConfigScope::Cluster)
        .set("group.share.min.heartbeat.interval.ms", "100")
        .set("group.share.min.record.lock.duration.ms", "1000")
        .set("group.share.max.record.lock.duration.ms", "600000");
    client.alter_configs(change).await.unwrap();
}

/// Has [`GROUP`] start at the earliest offset, with these configs.
pub(crate) async fn configure(client: &Client, configs: &[(&str, &str)]) {
    widen_timer_bounds(client).await;
    let usual = [("share.auto.offset.reset", "earliest"), ("share.heartbeat.interval.ms", "300")];
    let change = ConfigChange::new(ConfigScope::Group(GROUP.to_owned()));
    let change = usual.iter().chain(configs).fold(change, |change, (name, value)| change.set(*name, *value));
    client.alter_configs(change).await.unwrap();
}

pub(crate) async fn join(client: &Client) -> ShareConsumer {
    ShareConsumer::subscribe(client, GROUP, [TOPIC]).await.unwrap()
}

pub(crate) async fn next(consumer: &mut ShareConsumer) -> ShareRecord {
    within_deadline("a record", consumer.recv_batch(1)).await.unwrap().remove(0)
}

/// The record's number and delivery count.
fn attempt(record: &ShareRecord) -> (i32, u32) {
    (number(record), record.delivery_count())
}

/// Checks that partition 0 has nothing left to deliver: a new record is the first that a new member gets.
pub(crate) async fn is_drained(client: &Client) {
    send(client, LAST..LAST + 1, 1).await;
    let mut consumer = join(client).await;
    let record = next(&mut consumer).await;
    assert_eq!(attempt(&record), (LAST, 1));
    record.accept();
    consumer.close().await.unwrap();
}
