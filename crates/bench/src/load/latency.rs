//! Records sent on a fixed schedule, and timed from when each was due until a consumer has it.
//!
//! | Verb | Further words |
//! |---|---|
//! | `latency` | records a second, their size, milliseconds that are not counted, and those that are; the time is the 99th percentile, and the detail the median in nanoseconds |

use std::time::{Duration, Instant};

use anabranch_consumer::{Consumer, StartFrom};
use anabranch_producer::{Producer, Record};
use tokio::runtime::Handle;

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
    let producer =
        Producer::builder(&connect(address).await?).batch_bytes(256 << 10).linger(LINGER).build()?;
    let mut payloads = payloads(size);
    let topic = topic.to_owned();
    let runtime = Handle::current();
    let start = Instant::now();
    let send = async move {
        for number in 0..records {
            let due_ns = number * 1_000_000_000 / per_second;
            while start.elapsed() < Duration::from_nanos(due_ns) {
                std::thread::sleep(NAP);
            }
            let place = number as usize % payloads.len();
            payloads[place][..8].copy_from_slice(&due_ns.to_be_bytes());
            producer.send(Record::new(&topic).value(&payloads[place])).await?;
        }
        producer.close().await
    };
    let sender = tokio::task::spawn_blocking(move || runtime.block_on(send));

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
    delays.sort_unstable();
    let percentile =
        |share: usize| delays.get(delays.len() * share / 100).copied().ok_or("no record was timed");
    Ok(Answer { elapsed: percentile(99)?, count, detail: percentile(50)?.as_nanos() as u64 })
}
