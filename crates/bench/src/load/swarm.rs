//! Many producers, each with its own connection and one record in flight.
//!
//! | Verb | Further words |
//! |---|---|
//! | `swarm` | partitions, producers, milliseconds; the count is of timed records, and the detail of all that are stored |

use std::time::{Duration, Instant};

use anabranch_producer::{Producer, Record};
use tokio::task::JoinSet;

use super::{connect, stored_records};
use crate::Result;
use crate::driver::Answer;

const VALUE: [u8; 100] = [b'.'; 100];

/// Each producer's first record, which connects, is not timed.
pub(super) async fn run(
    address: &str,
    topic: &str,
    partitions: i32,
    producers: i32,
    time: Duration,
) -> Result<Answer> {
    let mut ready = Vec::new();
    for partition in (0..producers).map(|number| number % partitions) {
        let producer = Producer::builder(&connect(address).await?).linger(Duration::ZERO).build()?;
        producer.send(Record::new(topic).partition(partition).value(&VALUE)).await?.await?;
        ready.push((producer, partition));
    }
    let start = Instant::now();
    let mut running = JoinSet::<Result<u64>>::new();
    for (producer, partition) in ready {
        let topic = topic.to_owned();
        running.spawn(async move {
            let mut count = 0;
            while start.elapsed() < time {
                producer.send(Record::new(&topic).partition(partition).value(&VALUE)).await?.await?;
                count += 1;
            }
            Ok(count)
        });
    }
    let count = running.join_all().await.into_iter().sum::<Result<u64>>()?;
    let elapsed = start.elapsed();
    Ok(Answer { elapsed, count, detail: stored_records(&connect(address).await?, topic).await? })
}
