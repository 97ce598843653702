//! Producers that commit small transactions as fast as they can.

use std::time::{Duration, Instant};

use anabranch_client::Client;
use anabranch_consumer::{Consumer, StartFrom};
use anabranch_producer::{Producer, Record};
use tokio::task::JoinSet;

use crate::Result;
use crate::driver::Answer;

/// A transaction writes one record to each.
pub(crate) const PARTITIONS: i32 = 4;
const VALUE: [u8; 100] = [b'.'; 100];

/// Each producer has its own connections, and commits one transaction after another.
pub(super) async fn transact(address: &str, topic: &str, producers: usize, time: Duration) -> Result<Answer> {
    let mut ready = Vec::new();
    for number in 0..producers {
        let builder = Producer::builder(&Client::connect(address).await?).linger(Duration::from_millis(5));
        ready.push(builder.transactional(&format!("{topic}-{number}")).await?);
    }
    let start = Instant::now();
    let mut running = JoinSet::<Result<u64>>::new();
    for mut producer in ready {
        let topic = topic.to_owned();
        running.spawn(async move {
            let mut commits = 0;
            while start.elapsed() < time {
                let transaction = producer.begin().await?;
                for partition in 0..PARTITIONS {
                    transaction.send(Record::new(&topic).partition(partition).value(&VALUE)).await?;
                }
                transaction.commit().await?;
                commits += 1;
            }
            Ok(commits)
        });
    }
    let count = running.join_all().await.into_iter().sum::<Result<u64>>()?;
    let elapsed = start.elapsed();

    let builder =
        Consumer::builder(&Client::connect(address).await?).group(topic).start_from(StartFrom::Earliest);
    let mut consumer = builder.subscribe([topic]).await?;
    let mut found = 0;
    while found < count * PARTITIONS as u64 {
        found +=
            tokio::time::timeout(anabranch_testkit::DEADLINE, consumer.recv_batch(1000)).await??.len() as u64;
    }
    consumer.close().await?;
    Ok(Answer { elapsed, count, detail: found })
}
