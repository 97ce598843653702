//! Drives Anabranch with its SDKs, in a process of its own. `kafka/Load.java` takes the same commands.
//!
//! Each line of standard input is `VERB ADDRESS TOPIC ...`, and is answered with `NANOSECONDS COUNT CHECKSUM`.
//!
//! | Verb | Further words |
//! |---|---|
//! | `create` | partitions, and one config as `NAME=VALUE` |
//! | `configure` | one config as `NAME=VALUE` (only Kafka needs it) |
//! | `delete` | |
//! | `first-ack` | (it waits for the server to come up, and writes one record) |
//! | `produce` | records, their size, batch size, linger in milliseconds |
//! | `consume` | records |
//! | `transact` | producers, milliseconds; the count is of commits, and the checksum of the records read back |
//! | `leader` | (the count is the broker that leads partition 0) |
//! | `pulse` | milliseconds for which to write one record at a time; the time is the longest that one took |
//!
//! `crowd` has the rest.

use std::time::{Duration, Instant};

use anabranch_client::{Client, NewTopic, OffsetSpec, Tls};
use anabranch_consumer::{Consumer, StartFrom};
use anabranch_producer::{Producer, Record};
use anabranch_record::crc32c;

use crate::Result;
use crate::crowd::{self, Crowd};
use crate::payloads::payloads;
use crate::subject::Answer;

const RECORDS_PER_POLL: usize = 1000;
const RECONNECT_PAUSE: Duration = Duration::from_millis(10);

pub(crate) fn run() -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let mut crowd = None;
    for line in std::io::stdin().lines() {
        let line = line?;
        let obeyed = runtime.spawn(async move { (obey(line, &mut crowd).await, crowd) });
        let answer;
        (answer, crowd) = runtime.block_on(obeyed)?;
        let Answer { elapsed, count, checksum } = answer?;
        println!("{} {count} {checksum}", elapsed.as_nanos());
    }
    Ok(())
}

async fn obey(line: String, crowd: &mut Option<Crowd>) -> Result<Answer> {
    let words: Vec<_> = line.split(' ').collect();
    let [verb, address, topic, rest @ ..] = words.as_slice() else {
        return Err(format!("bad command: {line}").into());
    };
    if *verb == "first-ack" {
        return first_ack(address, topic).await;
    }
    let client = connect(address).await?;
    match (*verb, rest) {
        ("create", [partitions, config]) => {
            let (name, value) = config.split_once('=').ok_or("a config is NAME=VALUE")?;
            client
                .create_topic(NewTopic::new(*topic).partitions(partitions.parse()?).config(name, value))
                .await?;
            Ok(Answer::default())
        }
        ("delete", []) => Ok(client.delete_topic(topic).await.map(|()| Answer::default())?),
        ("produce", [records, size, batch_bytes, linger_ms]) => {
            let linger = Duration::from_millis(linger_ms.parse()?);
            let producer =
                Producer::builder(&client).batch_bytes(batch_bytes.parse()?).linger(linger).build()?;
            produce(producer, topic, records.parse()?, size.parse()?).await
        }
        ("leader", []) => {
            let leader = client.describe_topic(topic).await?.partitions[0].leader.unwrap_or(0);
            Ok(Answer { count: leader.try_into()?, ..Answer::default() })
        }
        ("pulse", [time_ms]) => pulse(&client, topic, Duration::from_millis(time_ms.parse()?)).await,
        ("consume", [records]) => consume(&client, topic, records.parse()?).await,
        ("transact", [producers, time_ms]) => {
            let time = Duration::from_millis(time_ms.parse()?);
            crate::transactions::transact(address, topic, producers.parse()?, time).await
        }
        ("feed", [records, size, rate]) => {
            crowd::feed(&client, topic, records.parse()?, size.parse()?, rate.parse()?).await
        }
        ("join", [group, size]) => {
            *crowd = Some(Crowd::join(address, topic, group, size.parse()?).await?);
            Ok(Answer::default())
        }
        ("work", [records, "0", limit_ms]) => {
            let crowd = crowd.as_mut().ok_or("no group has joined")?;
            crowd.work(records.parse()?, Duration::from_millis(limit_ms.parse()?)).await
        }
        ("handle", [records, time_ms, limit_ms, group, concurrency]) => {
            let (time, limit) =
                (Duration::from_millis(time_ms.parse()?), Duration::from_millis(limit_ms.parse()?));
            let consumer = crowd::subscribe(&client, topic, group).await?;
            crowd::handle(consumer, records.parse()?, time, limit, concurrency.parse()?).await
        }
        ("leave", []) => {
            *crowd = None;
            Ok(Answer::default())
        }
        _ => Err(format!("bad command: {line}").into()),
    }
}

async fn first_ack(address: &str, topic: &str) -> Result<Answer> {
    let start = Instant::now();
    for broker in address.split('#').take(1).flat_map(|servers| servers.split(',')) {
        while tokio::net::TcpStream::connect(broker).await.is_err()
            && start.elapsed() < anabranch_testkit::DEADLINE
        {
            tokio::time::sleep(RECONNECT_PAUSE).await;
        }
    }
    let producer = Producer::builder(&connect(address).await?).build()?;
    producer.send(Record::new(topic).value(&[0])).await?.await?;
    Ok(Answer { elapsed: start.elapsed(), count: 1, checksum: 0 })
}

async fn pulse(client: &Client, topic: &str, time: Duration) -> Result<Answer> {
    let producer = Producer::builder(client).linger(Duration::ZERO).build()?;
    let (start, mut answer) = (Instant::now(), Answer::default());
    while start.elapsed() < time {
        let sent = Instant::now();
        producer.send(Record::new(topic).value(&[0])).await?.await?;
        // The first write connects.
        answer.elapsed = answer.elapsed.max(if answer.count == 0 { Duration::ZERO } else { sent.elapsed() });
        answer.count += 1;
    }
    Ok(answer)
}

async fn produce(producer: Producer, topic: &str, count: u64, size: usize) -> Result<Answer> {
    let payloads = payloads(size);
    let start = Instant::now();
    for payload in payloads.iter().cycle().take(count as usize) {
        producer.send(Record::new(topic).value(payload)).await?;
    }
    producer.close().await?;
    Ok(Answer { elapsed: start.elapsed(), count, checksum: 0 })
}

async fn consume(client: &Client, topic: &str, records: u64) -> Result<Answer> {
    let start = Instant::now();
    let builder = Consumer::builder(client).group(topic).start_from(StartFrom::Earliest).stop_at_end(true);
    let mut consumer = builder.subscribe([topic]).await?;
    let (mut count, mut checksum) = (0, 0);
    while count < records {
        let batch = consumer.recv_batch(RECORDS_PER_POLL).await?;
        if batch.is_empty() {
            break;
        }
        count += batch.len() as u64;
        checksum +=
            batch.iter().map(|record| u64::from(crc32c(record.value().unwrap_or_default()))).sum::<u64>();
    }
    let elapsed = start.elapsed();
    consumer.close().await?;
    let ends = client.list_offsets(topic, &[], OffsetSpec::Latest).await?;
    let stored: i64 = ends.iter().filter_map(|end| end.offset).sum();
    Ok(Answer { elapsed, count: count.max(stored as u64), checksum })
}

/// With `#` and an authority's file after the addresses, it connects over TLS.
async fn connect(address: &str) -> Result<Client> {
    let builder = match address.split_once('#') {
        Some((servers, authority)) => {
            Client::builder(servers).tls(Tls::new().trust_pem(std::fs::read(authority)?))
        }
        None => Client::builder(address),
    };
    Ok(builder.connect().await?)
}
