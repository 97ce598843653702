//! The load process's commands for keyed records, and for a group that checks their order as it handles them.
//!
//! | Verb | Further words |
//! |---|---|
//! | `feed` | records, their size, records a second |
//! | `auto` | the group that is to have `lanes=auto`; only Java's process has this verb |
//! | `join` | the group, and how many members it has; it is stable when this is answered |
//! | `work` | records in all, milliseconds of sleep for each, and a limit in milliseconds on waiting for them |
//! | `leave` | |
//! | `handle` | as `work`, then the group and the concurrency; one consumer does it all, with the handler API |
//!
//! A Java group reads nothing until its first `work`. Ours does not wait for that, and never sleeps.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anabranch_client::{Client, GroupState};
use anabranch_consumer::{Consumer, HandlerError, Record, StartFrom};
use anabranch_producer::Producer;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::Result;
use crate::driver::Answer;

const KEYS: u64 = 10_000;
const PAUSE: Duration = Duration::from_millis(2);

/// What has been handled.
struct Tally {
    of_key: Vec<AtomicU64>,
    total: AtomicU64,
}

impl Tally {
    fn new() -> Arc<Self> {
        Arc::new(Self { of_key: (0..KEYS).map(|_| AtomicU64::new(0)).collect(), total: AtomicU64::new(0) })
    }

    fn add(&self, record: &Record) -> Result<()> {
        let number =
            u64::from_be_bytes(*record.value().and_then(<[u8]>::first_chunk).ok_or("a record is too short")?);
        if self.of_key[(number % KEYS) as usize].fetch_add(1, Relaxed) != number / KEYS {
            return Err(format!("record {number} came out of its key's order").into());
        }
        self.total.fetch_add(1, Relaxed);
        Ok(())
    }

    async fn reach(&self, records: u64, limit: Duration) -> Answer {
        let start = Instant::now();
        while self.total.load(Relaxed) < records && start.elapsed() < limit {
            sleep(PAUSE).await;
        }
        Answer { elapsed: start.elapsed(), count: self.total.load(Relaxed), detail: 0 }
    }
}

pub(crate) struct Crowd {
    tally: Arc<Tally>,
    members: JoinSet<Result<()>>,
}

pub(crate) async fn subscribe(client: &Client, topic: &str, group: &str) -> Result<Consumer> {
    Ok(Consumer::builder(client).group(group).start_from(StartFrom::Earliest).subscribe([topic]).await?)
}

impl Crowd {
    pub(crate) async fn join(address: &str, topic: &str, group: &str, size: usize) -> Result<Self> {
        let mut crowd = Self { tally: Tally::new(), members: JoinSet::new() };
        for _ in 0..size {
            // Each has connections of its own, as it would in a process of its own.
            let mut consumer = subscribe(&Client::connect(address).await?, topic, group).await?;
            let tally = crowd.tally.clone();
            crowd.members.spawn(async move {
                loop {
                    consumer.recv_batch(500).await?.iter().try_for_each(|record| tally.add(record))?;
                }
            });
        }
        let client = Client::connect(address).await?;
        while client.describe_group(group).await?.state() != GroupState::Stable {
            sleep(PAUSE).await;
        }
        Ok(crowd)
    }

    pub(crate) async fn work(&mut self, records: u64, limit: Duration) -> Result<Answer> {
        tokio::select! {
            answer = self.tally.reach(records, limit) => Ok(answer),
            Some(ended) = self.members.join_next() => ended?.map(|()| Answer::default()),
        }
    }
}

/// Starts the clock once the consumer has joined.
pub(crate) async fn handle(
    consumer: Consumer,
    records: u64,
    time: Duration,
    limit: Duration,
    concurrency: usize,
) -> Result<Answer> {
    let tally = Tally::new();
    let (answered, answer) = oneshot::channel();
    let watched = tally.clone();
    let run = consumer.run(move |record| {
        let tally = tally.clone();
        async move {
            sleep(time).await;
            tally.add(&record).map_err(HandlerError::permanent)
        }
    });
    run.concurrency(concurrency)
        .until(async move { answered.send(watched.reach(records, limit).await) })
        .await?;
    Ok(answer.await?)
}

pub(crate) async fn feed(
    client: &Client,
    topic: &str,
    count: u64,
    size: usize,
    per_second: u64,
) -> Result<Answer> {
    let producer =
        Producer::builder(client).batch_bytes(256 << 10).linger(Duration::from_millis(5)).build()?;
    let start = Instant::now();
    let mut value = vec![0; size.max(8)];
    for number in 0..count {
        if Duration::from_nanos(number * 1_000_000_000 / per_second) > start.elapsed() {
            sleep(Duration::from_millis(1)).await;
        }
        value[..8].copy_from_slice(&number.to_be_bytes());
        producer
            .send(anabranch_producer::Record::new(topic).key(&(number % KEYS).to_string()).value(&value))
            .await?;
    }
    producer.close().await?;
    Ok(Answer { elapsed: start.elapsed(), count, detail: 0 })
}
