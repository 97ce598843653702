//! The transactional load and its checks. One producer writes numbered transactions to every partition, and commits or
//! aborts them. Two members of a group copy what committed to a second topic, exactly once, while the group
//! keeps changing its width in lanes. A reader tails both.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anabranch_client::{Client, ConfigChange, ConfigScope, NewTopic, OffsetSpec};
use anabranch_consumer::{Consumer, StartFrom, TopicPartition};
use anabranch_producer::{Outcome, Producer, Record, Remedy, TransactionError, TransactionalProducer};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::ledger::PARTITIONS;
use super::load::POLL_INTERVAL;
use crate::support::{from_start, number, read_all};

const WRITTEN: &str = "transacted";
const COPIED: &str = "transacted-copies";
pub(super) const TOPICS: [&str; 2] = [WRITTEN, COPIED];
/// Short enough for a fault to outlast.
const TIMEOUT: Duration = Duration::from_secs(3);

const GROUP: &str = "copiers";
/// A record's key is the remainder of its transaction's number by this.
const KEYS: i32 = 5;
const SWITCH_INTERVAL: Duration = Duration::from_millis(1500);

/// A record: its topic's place in [`TOPICS`], its partition, and its transaction's number.
type Seen = (usize, i32, i32);

#[derive(Default)]
pub(super) struct Book {
    /// What the producer was told of each transaction, in order.
    outcomes: Mutex<Vec<Outcome>>,
    /// What the tailing reader got, in order.
    seen: Mutex<Vec<Seen>>,
    /// Each width that the copiers were seen to take, in order.
    widths: Mutex<Vec<i32>>,
    ends: AtomicBool,
    has_ended: AtomicBool,
}

pub(super) async fn start(
    book: &Arc<Book>,
    tasks: &mut JoinSet<()>,
    [writer, reader, one, two]: [Client; 4],
) {
    for name in TOPICS {
        let topic =
            NewTopic::new(name).partitions(PARTITIONS).replication_factor(3).config("segment.bytes", "16384");
        writer.create_topic(topic).await.unwrap();
    }
    tasks.spawn(write(book.clone(), transactional(&writer, "writer").await));
    tasks.spawn(switch_widths(book.clone(), reader.clone()));
    tasks.spawn(tail(book.clone(), reader));
    for (client, name) in [(one, "copier 1"), (two, "copier 2")] {
        tasks.spawn(copy(transactional(&client, name).await, client));
    }
}

async fn transactional(client: &Client, id: &str) -> TransactionalProducer {
    Producer::builder(client).transaction_timeout(TIMEOUT).transactional(id).await.unwrap()
}

/// What became of a transaction. Nothing here may make a producer stop.
async fn outcome_of(
    producer: &mut TransactionalProducer,
    mut ended: Result<Outcome, TransactionError>,
) -> Outcome {
    loop {
        match ended {
            Ok(outcome) => return outcome,
            Err(error) if error.remedy() == Remedy::Resolve => ended = producer.resolve().await,
            Err(error) if error.remedy() == Remedy::Stop => panic!("{error}"),
            Err(_) => return Outcome::Aborted,
        }
    }
}

async fn write(book: Arc<Book>, mut producer: TransactionalProducer) {
    for number in (0..).take_while(|_| !book.ends.load(Relaxed)) {
        let ended = async {
            let transaction = producer.begin().await?;
            let value = i32::to_string(&number);
            let key = (number % KEYS).to_string();
            for partition in 0..PARTITIONS {
                transaction.send(Record::new(WRITTEN).partition(partition).key(&key).value(&value)).await?;
                // So that faults find it open, and partly written.
                sleep(POLL_INTERVAL / 5).await;
            }
            match number % 4 {
                3 => transaction.abort().await.map(|()| Outcome::Aborted),
                _ => transaction.commit().await.map(|()| Outcome::Committed),
            }
        };
        let ended = ended.await;
        let outcome = outcome_of(&mut producer, ended).await;
        book.outcomes.lock().push(outcome);
    }
    book.has_ended.store(true, Relaxed);
}

async fn copy(mut producer: TransactionalProducer, client: Client) {
    let builder = from_start(&client, GROUP).auto_commit(false).session_timeout(TIMEOUT / 2);
    let mut consumer = builder.subscribe([WRITTEN]).await.unwrap();
    for round in 1.. {
        let records = consumer.recv_batch(1000).await.unwrap();
        let ended = async {
            let mut transaction = producer.begin().await?;
            for record in &records {
                transaction
                    .send(
                        Record::new(COPIED)
                            .partition(record.partition() % PARTITIONS)
                            .value(record.value().unwrap()),
                    )
                    .await?;
            }
            sleep(POLL_INTERVAL / 2).await;
            transaction.add_offsets(consumer.offsets()?).await?;
            sleep(POLL_INTERVAL / 2).await;
            match round % 7 {
                0 => Ok(Outcome::Aborted),
                _ => transaction.commit().await.map(|()| Outcome::Committed),
            }
        };
        let ended = ended.await;
        if outcome_of(&mut producer, ended).await == Outcome::Aborted {
            while let Err(error) = consumer.rewind().await {
                assert!(error.is_retriable(), "{error}");
            }
        }
    }
}

async fn switch_widths(book: Arc<Book>, client: Client) {
    book.widths.lock().push(1);
    for lanes in ["2", "8", "4", "off"].into_iter().cycle() {
        let change = ConfigChange::new(ConfigScope::Group(GROUP.into())).set("lanes", lanes);
        // A fault may be in the way, and the first release has no such config.
        let _ = client.alter_configs(change).await;
        sleep(SWITCH_INTERVAL).await;
        if let Ok(group) = client.describe_group(GROUP).await {
            let mut widths = book.widths.lock();
            widths.push(group.widths.first().map_or(1, |topic| topic.width));
            widths.dedup();
        }
    }
}

fn seen_of(record: &anabranch_consumer::Record) -> Seen {
    (usize::from(record.topic() == COPIED), record.partition(), number(record))
}

async fn tail(book: Arc<Book>, client: Client) {
    let all =
        TOPICS.iter().flat_map(|topic| (0..PARTITIONS).map(move |index| TopicPartition::new(topic, index)));
    let mut consumer =
        Consumer::builder(&client).start_from(StartFrom::Earliest).assign(Vec::from_iter(all)).await.unwrap();
    loop {
        let records = consumer.recv_batch(1000).await.unwrap();
        book.seen.lock().extend(records.iter().map(seen_of));
    }
}

impl Book {
    /// The number of the next transaction to begin, or of the one after.
    pub(super) fn next_number(&self) -> i32 {
        self.outcomes.lock().len() as i32 + 1
    }

    /// The partitions in which no copy of this transaction, or of a later one, has been read.
    pub(super) fn behind(&self, number: i32) -> Vec<String> {
        let seen = self.seen.lock();
        let reached: BTreeSet<_> = seen
            .iter()
            .rev()
            .take(1000)
            .filter(|one| one.0 == 1 && one.2 >= number)
            .map(|one| one.1)
            .collect();
        (0..PARTITIONS)
            .filter(|index| !reached.contains(index))
            .map(|index| format!("transactions in {COPIED}-{index}"))
            .collect()
    }

    /// Ends the writes, and says what has yet to happen before the check.
    pub(super) fn wind_down(&self) -> Vec<String> {
        self.ends.store(true, Relaxed);
        if !self.has_ended.load(Relaxed) {
            return vec!["the last transaction".to_owned()];
        }
        let copies = self.seen.lock().iter().filter(|one| one.0 == 1).count();
        let lacking = (self.committed().len() * PARTITIONS as usize).saturating_sub(copies);
        Vec::from_iter((lacking > 0).then(|| format!("{lacking} copies")))
    }

    pub(super) fn switches(&self) -> usize {
        self.widths.lock().len().saturating_sub(1)
    }

    fn committed(&self) -> Vec<i32> {
        (0..)
            .zip(&*self.outcomes.lock())
            .filter(|(_, outcome)| **outcome == Outcome::Committed)
            .map(|(number, _)| number)
            .collect()
    }

    /// Each partition of both topics must hold exactly the transactions that committed, in order, and the tailing
    /// reader must have got a start of that. Returns how many committed and aborted.
    pub(super) async fn check(&self, client: &Client) -> (usize, usize) {
        let committed = self.committed();
        let tailed = self.seen.lock().clone();
        let stored = [read_all(client, WRITTEN).await, read_all(client, COPIED).await].concat();
        for (is_whole, seen) in [(true, stored.iter().map(seen_of).collect()), (false, tailed)] {
            let mut by_partition: BTreeMap<_, Vec<i32>> = (0..TOPICS.len())
                .flat_map(|topic| (0..PARTITIONS).map(move |index| ((topic, index), Vec::new())))
                .collect();
            seen.into_iter().for_each(|(topic, index, number)| {
                by_partition.entry((topic, index)).or_default().push(number)
            });
            let sequences = by_partition.iter().flat_map(|(&(topic, index), numbers)| {
                // Lanes keep only each key's records in order.
                let keys = if TOPICS[topic] == COPIED { KEYS } else { 1 };
                let committed = &committed;
                (0..keys).map(move |key| {
                    let of_key = |all: &[i32]| {
                        Vec::from_iter(all.iter().copied().filter(|number| number % keys == key))
                    };
                    (topic, index, of_key(numbers), of_key(committed))
                })
            });
            for (topic, index, numbers, committed) in sequences {
                let differs = (0..numbers.len()).find(|place| committed.get(*place) != numbers.get(*place));
                let differs =
                    differs.or((is_whole && numbers.len() < committed.len()).then_some(numbers.len()));
                if let Some(place) = differs {
                    let name = TOPICS[topic];
                    let found = numbers.get(place);
                    let expected = committed.get(place);
                    panic!(
                        "record {place} of {name}-{index} is of transaction {found:?}, and {expected:?} committed next"
                    );
                }
            }
        }
        (committed.len(), self.outcomes.lock().len() - committed.len())
    }
}

/// The partitions whose last stable offset is short of their end.
pub(super) async fn unstable(client: &Client) -> Vec<String> {
    let mut found = Vec::new();
    for topic in TOPICS {
        let stable = client.list_offsets(topic, &[], OffsetSpec::Stable).await.unwrap();
        let ends = client.list_offsets(topic, &[], OffsetSpec::Latest).await.unwrap();
        let short = stable.iter().zip(ends).filter(|(stable, end)| stable.offset != end.offset);
        found.extend(
            short.map(|(stable, _)| format!("the last stable offset of {topic}-{}", stable.partition)),
        );
    }
    found
}
