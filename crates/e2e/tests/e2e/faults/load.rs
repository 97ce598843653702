//! The load from our SDKs. It records what happens and checks nothing, but an error that an application could not
//! carry on from fails the test. It is throttled, since the servers share its cores.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anabranch_client::{Client, OffsetSpec};
use anabranch_consumer::{Consumer, ConsumerBuilder, Handle, RebalanceHooks, StartFrom, TopicPartition};
use anabranch_producer::{Producer, Record};
use anabranch_testkit::history::{Event, Partition, Reader, RecordId};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout_at};

use super::ledger::{Duty, Ledger, PARTITIONS, decode, encode};
use super::rig::{RACKS, Rig};
use crate::support::from_start;

pub(super) const SYNCED: &str = "synced";
pub(super) const CACHED: &str = "cached";
const TOPICS: [&str; 2] = [SYNCED, CACHED];
pub(super) const GROUP: &str = "members";

pub(super) const WRITE_INTERVAL: Duration = Duration::from_millis(75);
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Short enough for a fault to outlast, so that a member is put out while it still means to commit.
const SHORT_SESSION: Duration = Duration::from_secs(2);
const VISIT: Duration = Duration::from_secs(4);

const COMMITS: Duty = Duty { name: "the group's commits", site: None };

/// Each task has a client of its own, as it would in a process of its own.
pub(super) async fn start(rig: &mut Rig) {
    rig.create_topic(SYNCED, false).await;
    rig.create_topic(CACHED, true).await;
    for (site, name) in [(1, "writer 1"), (2, "writer 2")] {
        let duty = Duty { name, site: Some(site) };
        rig.spawn(duty, &TOPICS, write(rig.ledger.clone(), rig.client_at(site).await, duty, site));
    }
    let members = [(1, None, None), (2, Some(SHORT_SESSION), None), (1, Some(SHORT_SESSION), Some(VISIT))];
    for (number, (site, session, stay)) in (1..).zip(members) {
        let member = Member { ledger: rig.ledger.clone(), number, session, stay, turns: Turns::default() };
        rig.spawn(COMMITS, &TOPICS, member.run(rig.client_at(site).await));
    }
    let duty = |name| Duty { name, site: Some(1) };
    let reads = duty("the lone reader");
    let ends = duty("end lookups");
    let commits = duty("commit lookups");
    rig.spawn(reads, &TOPICS, read_alone(rig.ledger.clone(), rig.client_at(1).await, reads));
    rig.spawn(commits, &TOPICS, watch_commits(rig.ledger.clone(), rig.client_at(1).await, commits));
    for topic in TOPICS {
        rig.spawn(ends, &[topic], watch_ends(rig.ledger.clone(), rig.client_at(1).await, ends, topic));
    }
}

fn partition_named(topic: &str, index: i32) -> Partition {
    Partition { topic: TOPICS.into_iter().find(|known| *known == topic).unwrap(), index }
}

/// Never waits for an answer, so that faults find batches in flight.
async fn write(ledger: Arc<Ledger>, client: Client, duty: Duty, writer: u32) {
    ledger.begin_writes(duty);
    let producer = Producer::builder(&client).batch_bytes(500).build().unwrap();
    let mut ticks = interval(WRITE_INTERVAL);
    let mut deliveries = FuturesUnordered::new();
    let mut sequence = 0;
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut indexes = (0..PARTITIONS).cycle();
    while !ledger.writes_have_ended() || !deliveries.is_empty() {
        tokio::select! {
            _ = ticks.tick(), if !ledger.writes_have_ended() => {
                let index = indexes.next().unwrap();
                for topic in [SYNCED, CACHED, SYNCED, CACHED] {
                    let partition = Partition { topic, index };
                    let id = RecordId { writer, sequence };
                    sequence += 1;
                    ledger.add(partition, Event::Sent(id));
                    let value = encode(id);
                    let delivery = producer.send(Record::new(topic).partition(index).value(&value)).await.unwrap();
                    deliveries.push(async move { (partition, id, delivery.await) });
                }
            }
            Some((partition, id, delivered)) = deliveries.next() => {
                let offset = delivered.unwrap().offset;
                ledger.add(partition, Event::Acknowledged { id, offset });
                ledger.advance(duty, partition, offset.unwrap() + 1);
            }
            else => {}
        }
    }
    ledger.retire(duty);
}

/// Numbers a member's assignments, and knows each partition's latest.
#[derive(Clone, Default)]
struct Turns {
    count: Arc<AtomicU32>,
    latest: Arc<Mutex<BTreeMap<TopicPartition, u32>>>,
}

impl RebalanceHooks for Turns {
    async fn assigned(&mut self, _: &Handle, partitions: &[TopicPartition]) {
        let turn = self.count.fetch_add(1, Ordering::Relaxed);
        self.latest.lock().extend(partitions.iter().map(|partition| (partition.clone(), turn)));
    }
}

struct Member {
    ledger: Arc<Ledger>,
    number: u32,
    session: Option<Duration>,
    /// If given, it leaves after this long and joins again, so that faults find rebalances under way.
    stay: Option<Duration>,
    turns: Turns,
}

impl Member {
    fn builder(&self, client: &Client) -> ConsumerBuilder {
        let builder = from_start(client, GROUP).auto_commit(false).hooks(self.turns.clone());
        // The first reads from leaders, and the others from followers where they can.
        let builder = builder.rack(if self.number == 1 { "" } else { RACKS[self.number as usize] });
        match self.session {
            Some(session) => builder.session_timeout(session),
            None => builder,
        }
    }

    async fn run(self, client: Client) {
        loop {
            let mut consumer = self.builder(&client).subscribe(TOPICS).await.unwrap();
            let leave_at = Instant::now() + self.stay.unwrap_or(Duration::from_secs(u32::MAX.into()));
            while let Ok(records) = timeout_at(leave_at, consumer.recv_batch(10_000)).await {
                self.handle(&consumer, records.unwrap()).await;
                consumer.mark_finished();
                sleep(POLL_INTERVAL).await;
                if Instant::now() > leave_at {
                    break;
                }
            }
            consumer.close().await.unwrap();
        }
    }

    async fn handle(&self, consumer: &Handle, records: Vec<anabranch_consumer::Record>) {
        let mut lasts = BTreeMap::new();
        for record in &records {
            let turn = self.turns.latest.lock()[record.topic_partition()];
            let reader = Reader { group: GROUP, member: self.number, turn };
            let partition = partition_named(record.topic(), record.partition());
            self.ledger
                .add(partition, Event::Read { reader, offset: record.offset(), id: decode(record.value()) });
            lasts.insert(partition, (reader, record));
        }
        for (partition, (reader, record)) in lasts {
            let began = self.ledger.now();
            let offset = record.offset() + 1;
            // It is refused if the partition has moved on, and then its new owner commits.
            if consumer.commit_record(record).await.is_ok() {
                self.ledger
                    .add(partition, Event::Committed { reader, offset, during: began..self.ledger.now() });
                self.ledger.advance(COMMITS, partition, offset);
            }
        }
    }
}

/// Stays at the very end of each log, where a record that is not yet safe would show.
async fn read_alone(ledger: Arc<Ledger>, client: Client, duty: Duty) {
    let all =
        TOPICS.iter().flat_map(|topic| (0..PARTITIONS).map(move |index| TopicPartition::new(topic, index)));
    let all: Vec<_> = all.collect();
    let builder = Consumer::builder(&client).rack(RACKS[1]);
    let mut consumer = builder.start_from(StartFrom::Earliest).assign(all).await.unwrap();
    let reader = Reader { group: duty.name, member: 0, turn: 0 };
    loop {
        let record = consumer.recv().await.unwrap().unwrap();
        let partition = partition_named(record.topic(), record.partition());
        let offset = record.offset();
        ledger.add(partition, Event::Read { reader, offset, id: decode(record.value()) });
        ledger.advance(duty, partition, offset + 1);
    }
}

async fn watch_ends(ledger: Arc<Ledger>, client: Client, duty: Duty, topic: &'static str) {
    loop {
        let began = ledger.now();
        let answers =
            client.list_offsets_once(topic, &[], OffsetSpec::Latest, client.request_timeout()).await;
        for found in answers.into_iter().flatten().flatten() {
            let partition = Partition { topic, index: found.partition };
            let offset = found.offset.unwrap();
            ledger.add(partition, Event::SawEnd { offset, during: began..ledger.now() });
            ledger.advance(duty, partition, offset);
        }
        sleep(POLL_INTERVAL).await;
    }
}

async fn watch_commits(ledger: Arc<Ledger>, client: Client, duty: Duty) {
    loop {
        let began = ledger.now();
        if let Ok(stored) = client.committed_offsets(GROUP).await {
            for partition in TOPICS.into_iter().flat_map(super::ledger::partitions) {
                let found =
                    stored.iter().find(|found| partition_named(&found.topic, found.partition) == partition);
                let offset = found.map_or(0, |found| found.offset);
                ledger.add(partition, Event::SawCommit { group: GROUP, offset, during: began..ledger.now() });
                ledger.advance(duty, partition, offset);
            }
        }
        sleep(POLL_INTERVAL).await;
    }
}
