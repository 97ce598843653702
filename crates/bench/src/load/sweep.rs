//! One record for each partition of many topics, which are named `TOPIC-0`, `TOPIC-1` and so on.
//!
//! | Verb | Further words |
//! |---|---|
//! | `touch` | topics, partitions of each; it waits for the server to come up, and the detail is the sum of the records' offsets |
//! | `spread` | the same, and a config; it creates the topics first |

use std::time::Instant;

use anabranch_client::Client;
use anabranch_producer::{Producer, Record};
use tokio::task::JoinSet;

use super::new_topic;
use crate::Result;
use crate::driver::Answer;
use crate::payloads::TOUCH;

pub(super) async fn spread(
    client: &Client,
    stem: &str,
    topics: u32,
    partitions: i32,
    config: &str,
) -> Result<Answer> {
    let start = Instant::now();
    let mut creating = JoinSet::new();
    for number in 0..topics {
        let client = client.clone();
        let topic = new_topic(&format!("{stem}-{number}"), partitions, &[config])?;
        creating.spawn(async move { client.create_topic(topic).await.map(drop) });
    }
    creating.join_all().await.into_iter().collect::<Result<(), _>>()?;
    let touched = touch(client, stem, topics, partitions).await?;
    Ok(Answer { elapsed: start.elapsed(), ..touched })
}

pub(super) async fn touch(client: &Client, stem: &str, topics: u32, partitions: i32) -> Result<Answer> {
    let producer = Producer::builder(client).create_topics(false).build()?;
    let start = Instant::now();
    let mut deliveries = Vec::new();
    let mut answer = Answer::default();
    for topic in (0..topics).map(|number| format!("{stem}-{number}")) {
        for partition in 0..partitions {
            deliveries.push(producer.send(Record::new(&topic).partition(partition).value(&TOUCH)).await?);
        }
    }
    for delivery in deliveries {
        answer.detail += u64::try_from(delivery.await?.offset.ok_or("a record has no offset")?)?;
        answer.count += 1;
    }
    Ok(Answer { elapsed: start.elapsed(), ..answer })
}
