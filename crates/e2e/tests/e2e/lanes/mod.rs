//! Lanes through our SDKs. The `kafka` crate's wire tests have their form in Kafka's protocol,
//! and `compat::lanes` its clients.

mod admin;
pub(crate) mod crowd;
mod groups;
mod reading;
mod switching;

pub(crate) use anabranch_testkit::wire::requests::key_in;
use std::sync::Arc;
use std::time::Duration;

use anabranch_client::{Client, NewTopic, OffsetSpec};
use anabranch_producer::Record;
use anabranch_record::{Lanes, Offset};
use anabranch_testkit::{eventually, within_deadline};
use tokio::sync::Mutex;
use tokio::task::JoinHandle;

use crate::support::*;

pub(crate) const LANES: &str = "lanes.orders";

pub(crate) async fn create_lanes(client: &Client, name: &str, lanes: i32) {
    client.create_topic(NewTopic::new(name).lanes_of(TOPIC, lanes)).await.unwrap();
}

/// Writes each number as text, under the key that is made of it.
pub(crate) async fn send_keyed(client: &Client, numbers: std::ops::Range<i32>, key: impl Fn(i32) -> String) {
    let producer = producer(client);
    for number in numbers {
        producer.send(Record::new(TOPIC).key(&key(number)).value(&number.to_string())).await.unwrap();
    }
    producer.close().await.unwrap();
}

pub(crate) async fn ends(client: &Client, topic: &str) -> Vec<i64> {
    let found = client.list_offsets(topic, &[], OffsetSpec::Latest).await.unwrap();
    found.iter().map(|end| end.offset.unwrap()).collect()
}

/// Waits until the group shows no lag of any kind, in so many partitions.
pub(crate) async fn caught_up(client: &Client, group: &str, partitions: usize) {
    let lags = async || {
        let rows = client.describe_group(group).await.unwrap().partitions;
        Vec::from_iter(rows.iter().map(|row| [row.lag, row.lag_records, row.lag_ms]))
    };
    eventually("no lag", lags, |lags| *lags == vec![[Some(0); 3]; partitions]).await;
}

/// Counts from 0 until it is stopped. A number's key is its remainder by [`KEYS`](Self::KEYS).
pub(crate) struct Traffic {
    /// The task runs for as long as this has two owners.
    sent: Arc<Mutex<i32>>,
    task: JoinHandle<i32>,
}

impl Traffic {
    pub(crate) const KEYS: i32 = 300;

    pub(crate) fn start(client: &Client) -> Self {
        Self::paced(client, |_| true)
    }

    /// The pause between bursts begins only once `is_handled` holds for the number sent. A group narrows only in a
    /// lull, which consumers that are slower than the traffic would never see.
    pub(crate) fn paced(client: &Client, is_handled: impl Fn(i32) -> bool + Send + 'static) -> Self {
        let sent = Arc::new(Mutex::new(0));
        let producer = producer(client);
        let shared = sent.clone();
        let task = tokio::spawn(async move {
            let mut pace = tokio::time::interval(Duration::from_millis(400));
            while Arc::strong_count(&shared) > 1 {
                let so_far = *shared.lock().await;
                while !is_handled(so_far) {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                    pace.reset();
                }
                pace.tick().await;
                let mut sent = shared.lock().await;
                for number in *sent..*sent + 100 {
                    let key = (number % Self::KEYS).to_string();
                    let value = number.to_string();
                    producer.send(Record::new(TOPIC).key(&key).value(&value)).await.unwrap();
                }
                *sent += 100;
            }
            producer.close().await.unwrap();
            *shared.lock().await
        });
        Self { sent, task }
    }

    /// How many have been sent. No more are while the guard lives.
    pub(crate) async fn pause(&self) -> tokio::sync::MutexGuard<'_, i32> {
        self.sent.lock().await
    }

    /// How many were written.
    pub(crate) async fn stop(self) -> i32 {
        drop(self.sent);
        within_deadline("the last write", self.task).await.unwrap()
    }
}
