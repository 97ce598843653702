//! Records sent on a fixed schedule, and timed from when each was due until a consumer has it, or it is acknowledged.
//!
//! | Verb | Further words |
//! |---|---|
//! | `latency` | records a second, their size, milliseconds that are not counted, and those that are; the time is the 99th percentile, and the detail the median in nanoseconds |
//! | `produce-latency` | the same, with no consumer |

use std::time::{Duration, Instant};

use anabranch_consumer::{Consumer, StartFrom};
use anabranch_producer::{Delivery, Producer, Record};
use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, TryFutureExt};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::{RECORDS_PER_POLL, connect};
use crate::Result;
use crate::driver::Answer;
use crate::payloads::payloads;

const LINGER: Duration = Duration::from_millis(1);
/// A sender that is ahead sleeps this long. It has a thread, since tokio's timers are coarser.
const NAP: Duration = Duration::from_micros(200);

pub(super) async fn measure(
    address: &str,
    topic: &str,
    per_second: u64,
    size: usize,
    [warm_up, time]: [Duration; 2],
) -> Result<Answer> {
    let records = (warm_up + time).as_millis() as u64 * per_second / 1000;
    let builder = Consumer::builder(&connect(address).await?).start_from(StartFrom::Earliest);
    let mut consumer = builder.assign_topic(topic).await?;
    let (start, sender) = send_on_schedule(address, topic, records, per_second, size, |_, _| ()).await?;

    let mut delays = Vec::with_capacity(records as usize);
    let mut count = 0;
    while count < records {
        let batch = tokio::time::timeout(anabranch_testkit::DEADLINE, consumer.recv_batch(RECORDS_PER_POLL))
            .await??;
        let now = start.elapsed();
        for record in &batch {
            let stamp = record.value().and_then(<[u8]>::first_chunk).ok_or("a record is too short")?;
            let due = Duration::from_nanos(u64::from_be_bytes(*stamp));
            delays.extend((due >= warm_up).then(|| now.saturating_sub(due)));
        }
        count += batch.len() as u64;
    }
    sender.await??;
    consumer.close().await?;
    summarise(delays, count)
}

pub(super) async fn measure_acknowledgements(
    address: &str,
    topic: &str,
    per_second: u64,
    size: usize,
    [warm_up, time]: [Duration; 2],
) -> Result<Answer> {
    let records = (warm_up + time).as_millis() as u64 * per_second / 1000;
    let (sent, mut unanswered) = mpsc::channel(records as usize);
    let keep = move |due, delivery| sent.try_send((due, delivery)).expect("there is room for every record");
    let (start, sender) = send_on_schedule(address, topic, records, per_second, size, keep).await?;
    let mut deliveries = FuturesUnordered::new();
    let mut delays = Vec::with_capacity(records as usize);
    loop {
        tokio::select! {
            Some((due, delivery)) = unanswered.recv() => deliveries.push(delivery.map_ok(move |_| due)),
            Some(due) = deliveries.next() => delays.extend(Some(due?).filter(|due| *due >= warm_up).map(|due| start.elapsed() - due)),
            else => break,
        }
    }
    sender.await??;
    summarise(delays, records)
}

/// Returns when the schedule began, and the task that sends. Each value begins with when it was due.
async fn send_on_schedule(
    address: &str,
    topic: &str,
    records: u64,
    per_second: u64,
    size: usize,
    keep: impl Fn(Duration, Delivery) + Send + 'static,
) -> Result<(Instant, JoinHandle<anabranch_client::Result<()>>)> {
    let producer =
        Producer::builder(&connect(address).await?).batch_bytes(256 << 10).linger(LINGER).build()?;
    let mut payloads = payloads(size);
    let topic = topic.to_owned();
    let runtime = Handle::current();
    let start = Instant::now();
    let send = async move {
        for number in 0..records {
            let due_ns = number * 1_000_000_000 / per_second;
            let due = Duration::from_nanos(due_ns);
            while start.elapsed() < due {
                std::thread::sleep(NAP);
            }
            let place = number as usize % payloads.len();
            payloads[place][..8].copy_from_slice(&due_ns.to_be_bytes());
            let delivery = producer.send(Record::new(&topic).value(&payloads[place])).await?;
            keep(due, delivery);
        }
        producer.close().await
    };
    Ok((start, tokio::task::spawn_blocking(move || runtime.block_on(send))))
}

fn summarise(mut delays: Vec<Duration>, count: u64) -> Result<Answer> {
    delays.sort_unstable();
    let percentile =
        |share: usize| delays.get(delays.len() * share / 100).copied().ok_or("no record was timed");
    Ok(Answer { elapsed: percentile(99)?, count, detail: percentile(50)?.as_nanos() as u64 })
}
