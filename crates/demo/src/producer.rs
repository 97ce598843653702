//! Sends a counter at a steady rate.

use std::time::Duration;

use anabranch_client::{Client, OffsetSpec, Result};
use anabranch_producer::{Delivery, Producer, Record};
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, interval};

use crate::log;

const MAX_UNACKNOWLEDGED: usize = 10_000;

#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct Settings {
    /// Records a second
    #[arg(long, env = "RATE", value_name = "RATE", default_value_t = 1.0, value_parser = parse_rate)]
    rate: f64,

    /// How many keys the records take turns at. With 0 they have none, and go round the partitions
    #[arg(long, env = "KEYS", value_name = "KEYS", default_value_t = 0)]
    keys: u32,
}

fn parse_rate(text: &str) -> Result<f64, &'static str> {
    let rate = text.parse().ok().filter(|rate| (0.001..=100_000.0).contains(rate));
    rate.ok_or("expected a number from 0.001 to 100000")
}

pub(crate) async fn run(client: &Client, topic: &str, settings: Settings, stop: impl Future) -> Result<()> {
    // After a restart the counter goes on from the number of records that were ever written.
    let ends = client.list_offsets(topic, &[], OffsetSpec::Latest).await?;
    let first: i64 = ends.iter().filter_map(|end| end.offset).sum();

    let producer = Producer::builder(client).build()?;
    let (sent, deliveries) = mpsc::channel(MAX_UNACKNOWLEDGED);
    let send = async move {
        tokio::select! {
            outcome = count(&producer, topic, settings, first, sent) => outcome?,
            _ = stop => {}
        }
        // This waits for what is still on its way.
        producer.close().await
    };
    tokio::try_join!(send, report(deliveries)).map(drop)
}

async fn count(
    producer: &Producer,
    topic: &str,
    Settings { rate, keys }: Settings,
    first: i64,
    sent: mpsc::Sender<(i64, Delivery)>,
) -> Result<()> {
    let mut ticks = interval(Duration::from_secs_f64(1.0 / rate));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    for number in first.. {
        ticks.tick().await;
        let Ok(place) = sent.reserve().await else { break };
        let key = (keys > 0).then(|| format!("key-{}", number % i64::from(keys)));
        let value = number.to_string();
        let mut record = Record::new(topic).value(&value);
        if let Some(key) = &key {
            record = record.key(key);
        }
        // `send` only queues the record, so a slow acknowledgement does not slow the counter.
        place.send((number, producer.send(record).await?));
    }
    Ok(())
}

/// The SDK retries through a failover by itself, so an error here is final.
async fn report(mut deliveries: mpsc::Receiver<(i64, Delivery)>) -> Result<()> {
    while let Some((number, delivery)) = deliveries.recv().await {
        let stored = delivery.await?;
        log(format_args!("sent {number} to partition {}", stored.partition));
    }
    Ok(())
}
