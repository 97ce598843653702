//! Drives Anabranch with its SDKs, in a process of its own. `kafka/Load.java` takes the same commands.
//!
//! Each line of standard input is `VERB ADDRESS TOPIC ...`, and is answered with `NANOSECONDS COUNT DETAIL`.
//!
//! | Verb | Further words |
//! |---|---|
//! | `create` | partitions, and configs as `NAME=VALUE` |
//! | `configure` | one config as `NAME=VALUE` |
//! | `delete` | |
//! | `first-ack` | (it waits for the server to come up, and writes one record) |
//! | `produce` | records, their size, batch size, linger in milliseconds, and milliseconds after which to send no more |
//! | `consume` | records, the group; the detail is their checksum |
//! | `transact` | producers, milliseconds; the count is of commits, and the detail of the records read back |
//! | `leader` | (the count is the broker that leads partition 0) |
//! | `pulse` | milliseconds for which to write one record at a time; the time is the longest that one took |
//!
//! Each module here has more. Java's driver also has `count`, `queue`, `send-lines`, `latency-at-defaults`, and
//! `latency-of-copy`, whose last word is the address to read from.

mod crowd;
mod group;
mod latency;
mod schemas;
mod swarm;
mod sweep;
pub(crate) mod transactions;

use std::time::{Duration, Instant};

use anabranch_client::{Client, ConfigChange, ConfigScope, NewTopic, OffsetSpec, Tls};
use anabranch_consumer::{Consumer, StartFrom};
use anabranch_producer::{Producer, Record};
use anabranch_record::crc32c;

use self::crowd::Crowd;
use self::group::Group;
use crate::Result;
use crate::driver::Answer;
use crate::payloads::payloads;

const RECORDS_PER_POLL: usize = 1000;
const RECONNECT_PAUSE: Duration = Duration::from_millis(10);
/// A producer looks at the clock once in this many records.
const RECORDS_PER_LOOK: usize = 1024;

/// What goes on between commands.
#[derive(Default)]
struct Running {
    crowd: Option<Crowd>,
    group: Option<Group>,
}

pub(crate) fn run() -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let mut running = Running::default();
    for line in std::io::stdin().lines() {
        let line = line?;
        let obeyed = runtime.spawn(async move { (obey(line, &mut running).await, running) });
        let answer;
        (answer, running) = runtime.block_on(obeyed)?;
        let Answer { elapsed, count, detail } = answer?;
        println!("{} {count} {detail}", elapsed.as_nanos());
    }
    Ok(())
}

async fn obey(line: String, Running { crowd, group }: &mut Running) -> Result<Answer> {
    let words: Vec<_> = line.split(' ').collect();
    let [verb, address, topic, rest @ ..] = words.as_slice() else {
        return Err(format!("bad command: {line}").into());
    };
    if ["first-ack", "touch"].contains(verb) {
        await_servers(address).await;
    }
    let client = connect(address).await?;
    match (*verb, rest) {
        ("first-ack", []) => {
            Producer::builder(&client).build()?.send(Record::new(topic).value(&[0])).await?.await?;
            Ok(Answer::default())
        }
        ("create", [partitions, configs @ ..]) => {
            client.create_topic(new_topic(topic, partitions.parse()?, configs)?).await?;
            Ok(Answer::default())
        }
        ("configure", [config]) => {
            let (name, value) = config.split_once('=').ok_or("a config is NAME=VALUE")?;
            client
                .alter_configs(ConfigChange::new(ConfigScope::Topic((*topic).to_owned())).set(name, value))
                .await?;
            Ok(Answer::default())
        }
        ("delete", []) => Ok(client.delete_topic(topic).await.map(|()| Answer::default())?),
        ("produce", [records, size, batch_bytes, linger_ms, limit_ms]) => {
            let linger = milliseconds(linger_ms)?;
            let producer =
                Producer::builder(&client).batch_bytes(batch_bytes.parse()?).linger(linger).build()?;
            produce(producer, topic, records.parse()?, &payloads(size.parse()?), milliseconds(limit_ms)?)
                .await
        }
        ("produce-orders", [format, codec, limit_ms]) => {
            schemas::produce_orders(&client, topic, format, codec, milliseconds(limit_ms)?).await
        }
        ("leader", []) => {
            let leader = client.describe_topic(topic).await?.partitions[0].leader.unwrap_or(0);
            Ok(Answer { count: leader.try_into()?, ..Answer::default() })
        }
        ("pulse", [time_ms]) => pulse(&client, topic, milliseconds(time_ms)?).await,
        ("consume", [records, group]) => consume(&client, topic, group, records.parse()?).await,
        ("latency", [rate, size, warm_up_ms, time_ms]) => {
            let times = [milliseconds(warm_up_ms)?, milliseconds(time_ms)?];
            latency::measure(address, topic, rate.parse()?, size.parse()?, times).await
        }
        ("produce-latency", [rate, size, warm_up_ms, time_ms]) => {
            let times = [milliseconds(warm_up_ms)?, milliseconds(time_ms)?];
            latency::measure_acknowledgements(address, topic, rate.parse()?, size.parse()?, times).await
        }
        ("swarm", [partitions, producers, time_ms]) => {
            swarm::run(address, topic, partitions.parse()?, producers.parse()?, milliseconds(time_ms)?).await
        }
        ("spread", [topics, partitions, config]) => {
            sweep::spread(&client, topic, topics.parse()?, partitions.parse()?, config).await
        }
        ("touch", [topics, partitions]) => {
            sweep::touch(&client, topic, topics.parse()?, partitions.parse()?).await
        }
        ("gather", [partitions, members, rate, _protocol]) => {
            group
                .insert(Group::new(address, topic, partitions.parse()?))
                .gather(members.parse()?, rate.parse()?)
                .await
        }
        ("admit", []) => group.as_mut().ok_or("no group has gathered")?.admit().await,
        ("widen", [width]) => group.as_mut().ok_or("no group has gathered")?.widen(width.parse()?).await,
        ("disperse", []) => group.take().ok_or("no group has gathered")?.disperse().await,
        ("transact", [producers, time_ms]) => {
            let time = milliseconds(time_ms)?;
            transactions::transact(address, topic, producers.parse()?, time).await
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
            crowd.work(records.parse()?, milliseconds(limit_ms)?).await
        }
        ("handle", [records, time_ms, limit_ms, group, concurrency]) => {
            let time = milliseconds(time_ms)?;
            let limit = milliseconds(limit_ms)?;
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

fn milliseconds(word: &str) -> Result<Duration> {
    Ok(Duration::from_millis(word.parse()?))
}

fn new_topic(name: &str, partitions: i32, configs: &[&str]) -> Result<NewTopic> {
    configs.iter().try_fold(NewTopic::new(name).partitions(partitions), |topic, config| {
        let (name, value) = config.split_once('=').ok_or("a config is NAME=VALUE")?;
        Ok(topic.config(name, value))
    })
}

async fn await_servers(address: &str) {
    let start = Instant::now();
    for broker in address.split('#').take(1).flat_map(|servers| servers.split(',')) {
        while tokio::net::TcpStream::connect(broker).await.is_err()
            && start.elapsed() < anabranch_testkit::DEADLINE
        {
            tokio::time::sleep(RECONNECT_PAUSE).await;
        }
    }
}

async fn stored_records(client: &Client, topic: &str) -> Result<u64> {
    let ends = client.list_offsets(topic, &[], OffsetSpec::Latest).await?;
    Ok(ends.iter().filter_map(|end| end.offset).sum::<i64>().try_into()?)
}

async fn pulse(client: &Client, topic: &str, time: Duration) -> Result<Answer> {
    let producer = Producer::builder(client).linger(Duration::ZERO).build()?;
    let start = Instant::now();
    let mut answer = Answer::default();
    while start.elapsed() < time {
        let sent = Instant::now();
        producer.send(Record::new(topic).value(&[0])).await?.await?;
        // The first write connects.
        answer.elapsed = answer.elapsed.max(if answer.count == 0 { Duration::ZERO } else { sent.elapsed() });
        answer.count += 1;
    }
    Ok(answer)
}

async fn produce(
    producer: Producer,
    topic: &str,
    records: usize,
    payloads: &[Vec<u8>],
    limit: Duration,
) -> Result<Answer> {
    let start = Instant::now();
    let mut count = 0;
    for (index, payload) in payloads.iter().cycle().take(records).enumerate() {
        if index % RECORDS_PER_LOOK == 0 && start.elapsed() > limit {
            break;
        }
        producer.send(Record::new(topic).value(payload)).await?;
        count += 1;
    }
    producer.close().await?;
    Ok(Answer { elapsed: start.elapsed(), count, detail: 0 })
}

async fn consume(client: &Client, topic: &str, group: &str, records: u64) -> Result<Answer> {
    let start = Instant::now();
    let builder = Consumer::builder(client).group(group).start_from(StartFrom::Earliest).stop_at_end(true);
    let mut consumer = builder.subscribe([topic]).await?;
    let mut count = 0;
    let mut checksum = 0;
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
    Ok(Answer { elapsed, count: count.max(stored_records(client, topic).await?), detail: checksum })
}

/// With `#` and an authority's file after the addresses, it connects over TLS.
async fn connect(address: &str) -> Result<Client> {
    let builder = match address.split_once('#') {
        Some((servers, authority)) => {
            Client::builder(servers).tls(Tls::new().trust_pem(std::fs::read(authority)?))
        }
        None => Client::builder(address),
    };
    Ok(builder.connect_timeout(anabranch_testkit::DEADLINE).connect().await?)
}
