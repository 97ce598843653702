//! A whole cluster's worth of topics and programs moves, while brokers are killed on both sides.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

use anabranch_client::{MirrorStatus, OffsetSpec, Promotion};
use anabranch_testkit::wire::requests::{Topic, creatable, text};
use anabranch_testkit::{Node, ReplicatedKafka, Wire, eventually};
use kafka_protocol::messages::DeleteRecordsRequest;
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use tempfile::TempDir;

use super::also_on;
use crate::compat::driver::{COMMITTED, Driver, EARLIEST, Handle, UNCOMMITTED, received};
use crate::compat::libraries::Client;
use crate::compat::record::Record;
use crate::compat::stage::Stage;
use crate::compat::streams::{Flow, word_count};
use crate::compat::tools::tool;
use crate::mirrors::{MIRROR, mirror, offsets, promote, status_until};
use crate::support::Target;

const PARTITIONS: i32 = 2;
const PER_ROUND: i32 = 100;
const CODECS: [&str; 4] = ["gzip", "snappy", "lz4", "zstd"];
const LAST: i32 = 1_000_000_000;

/// Compaction ends before the mirror begins, so that both sides must keep the very same records.
const COMPACTED: &str = "compacted";
/// Each side compacts this one in its own time.
const COMPACTING: &str = "compacting";
const TOPICS: [&str; 6] = ["plain", "compressed", COMPACTED, COMPACTING, "trimmed", "transactional"];

/// Kafka's Java producers, which write to each of [`TOPICS`] in every round.
struct Load {
    plain: Handle,
    compressing: Vec<Handle>,
    transactional: [Handle; 2],
    rounds: Cell<i32>,
}

impl Load {
    async fn on(driver: &Arc<Driver>) -> Self {
        let mut compressing = Vec::new();
        for codec in CODECS {
            compressing.push(driver.producer(&[&format!("compression.type={codec}")]).await);
        }
        let transactional = [
            driver.producer(&["transactional.id=one"]).await,
            driver.producer(&["transactional.id=two"]).await,
        ];
        Self { plain: driver.producer(&[]).await, compressing, transactional, rounds: Cell::new(0) }
    }

    fn sent(&self) -> i32 {
        self.rounds.get() * PER_ROUND
    }

    async fn round(&self) {
        let round = self.rounds.get();
        let mut records = Record::numbered(self.sent()..self.sent() + PER_ROUND, PARTITIONS);
        for record in &mut records {
            // Most keys come again, and some never do.
            let key = if record.number() % 17 == 0 { record.number() } else { record.number() % 30 };
            record.key = Some(key.to_string().into());
            record.headers.push(("round".to_owned(), Some(round.to_string().into())));
        }
        for topic in ["plain", COMPACTED, COMPACTING, "trimmed"] {
            self.plain.send(topic, &records).await;
        }
        self.compressing[round as usize % CODECS.len()].send("compressed", &records).await;
        let [one, two] = &self.transactional;
        one.begin_with("transactional", &records[..50]).await;
        two.begin_with("transactional", &records[50..]).await;
        one.call(if round % 3 == 0 { "abort" } else { "commit" }, &[]).await;
        two.call(if round % 4 == 0 { "abort" } else { "commit" }, &[]).await;
        self.rounds.set(round + 1);
    }

    async fn rounds(&self, count: usize) {
        for _ in 0..count {
            self.round().await;
        }
    }

    /// Keeps writing while `work` runs.
    async fn during(&self, work: impl Future<Output = ()>) {
        let is_done = Cell::new(false);
        let write = async {
            while !is_done.get() {
                self.round().await;
            }
        };
        tokio::join!(write, async {
            work.await;
            is_done.set(true);
        });
    }

    async fn has_gone_on(&self) {
        let wanted = self.rounds.get() + 3;
        eventually("more rounds", async || self.rounds.get(), |rounds| *rounds >= wanted).await;
    }
}

fn named(name: &str) -> Topic {
    Topic { name: text(name).into(), id: uuid::Uuid::nil() }
}

async fn leader(target: &Target, topic: &Topic, partition: i32) -> Wire {
    let described = target.wire().await.call(12, &topic.metadata()).await.topics.remove(0).partitions;
    let leader = described.iter().find(|one| one.partition_index == partition).unwrap().leader_id;
    Wire::connect(&target.broker_address(leader.0 as u32)).await
}

async fn trim(kafka: &Target, partition: i32, offset: i64) {
    let topic = named("trimmed");
    let before = DeleteRecordsPartition::default().with_partition_index(partition).with_offset(offset);
    let asked = DeleteRecordsTopic::default().with_name(topic.name.clone()).with_partitions(vec![before]);
    let request = DeleteRecordsRequest::default().with_topics(vec![asked]).with_timeout_ms(60_000);
    let answer = leader(kafka, &topic, partition).await.call(2, &request).await;
    assert_eq!(answer.topics[0].partitions[0].error_code, 0);
}

/// Waits until every broker is back in sync.
async fn is_whole(target: &Target) {
    let mut wire = target.wire().await;
    let request = kafka_protocol::messages::MetadataRequest::default().with_topics(None);
    let smallest = async || {
        let topics = wire.call(12, &request).await.topics;
        topics.iter().flat_map(|topic| &topic.partitions).map(|partition| partition.isr_nodes.len()).min()
    };
    eventually("every replica", smallest, |in_sync| *in_sync == Some(3)).await;
}

/// Reads a partition with Kafka's Java consumer, up to the record that has [`LAST`].
async fn read(driver: &Arc<Driver>, topic: &str, partition: i32, properties: &[&str]) -> Vec<(i64, Record)> {
    let reader = driver.assign(topic, partition, properties).await;
    let last = async || reader.peek(|seen| seen.records.last().map(|(_, record)| record.number()));
    eventually(&format!("the end of {topic}-{partition}"), last, |last| *last >= Some(LAST)).await;
    reader.close().await;
    reader.seen().records
}

async fn reads_the_same(theirs: &Arc<Driver>, ours: &Arc<Driver>, topic: &str, partition: i32) {
    for isolation in [COMMITTED, UNCOMMITTED] {
        let (mut theirs, mut ours) = tokio::join!(
            read(theirs, topic, partition, &isolation),
            read(ours, topic, partition, &isolation)
        );
        if topic == COMPACTING {
            let by_offset = BTreeMap::from_iter(theirs.iter().cloned());
            assert!(
                ours.iter().all(|(offset, record)| by_offset.get(offset).is_none_or(|same| same == record))
            );
            for records in [&mut theirs, &mut ours] {
                let latest = BTreeMap::from_iter(records.drain(..).map(|one| (one.1.key.clone(), one)));
                records.extend(latest.into_values());
            }
        }
        let differs = (0..theirs.len().max(ours.len())).find(|place| theirs.get(*place) != ours.get(*place));
        let differs = differs.map(|place| (theirs.get(place), ours.get(place)));
        assert_eq!(differs, None, "{topic}-{partition}, {isolation:?}");
        if topic == COMPACTED {
            assert!(
                theirs.windows(2).filter(|pair| pair[1].0 > pair[0].0 + 1).count() > 10,
                "it has few gaps"
            );
        }
    }
}

#[tokio::test]
#[ignore = "`make test-compat` runs it afterwards, alone"]
async fn topics_a_half_read_group_and_streams_move_through_kills_on_both_sides() {
    let (mut brokers, ours) = tokio::join!(ReplicatedKafka::start(), Target::anabranch(3));
    let kafka = Stage::on(Target::of_kafka(&brokers));
    let mut ours = also_on(&kafka, ours);
    let admin = ours.target.client().await;
    let compact = [("cleanup.policy", "compact"), ("segment.ms", "500"), ("min.cleanable.dirty.ratio", "0")];
    for name in TOPICS {
        let configs = if name.starts_with("compact") { &compact[..] } else { &[] };
        Topic::create(&kafka.target, creatable(name, PARTITIONS, configs).with_replication_factor(3)).await;
    }
    let driver = kafka.driver(Client::java4());
    let load = Load::on(&driver).await;
    load.rounds(10).await;
    for partition in 0..PARTITIONS {
        let topic = named(COMPACTED);
        let mut wire = leader(&kafka.target, &topic, partition).await;
        let batches = async || {
            load.round().await;
            let batches =
                anabranch_testkit::wire::requests::decoded(&topic.read(&mut wire, partition, 0).await);
            batches.iter().take(10).map(|batch| batch.iter().count()).sum::<usize>()
        };
        eventually("compaction", batches, |kept| *kept < 100).await;
    }
    let freeze = "--add-config min.cleanable.dirty.ratio=1,segment.ms=86400000";
    tool(&kafka, &format!("configs --alter --topic {COMPACTED} {freeze}")).await;
    // Inside a batch.
    trim(&kafka.target, 0, 77).await;

    let by_hand = [EARLIEST, "enable.auto.commit=false"];
    let half_read = load.sent();
    let member = driver.subscribe("plain", "half-read", &by_hand).await;
    received(&[&member], half_read as usize).await;
    member.call("commit", &[]).await;
    member.close().await;
    let dir = TempDir::new().unwrap();
    let mut flow = Flow::create(&kafka, "counts").await;
    let mut application = word_count(&kafka, "counts", dir.path())();
    flow.run_into_a_transaction().await;

    mirror(&admin, kafka.target.bootstrap(), ".*").await;
    let cluster = ours.target.cluster_mut().unwrap();
    for (theirs, our) in [(2, 1), (3, 2), (2, 3)] {
        load.during(async {
            load.has_gone_on().await;
            brokers.kill(theirs);
            cluster.kill(Node::Broker(our));
            load.has_gone_on().await;
            flow.feed().await;
            tokio::join!(brokers.restart(theirs), cluster.restart(Node::Broker(our)));
            is_whole(&kafka.target).await;
            eventually("health", async || admin.cluster_status().await.unwrap().problems, Vec::is_empty)
                .await;
        })
        .await;
    }
    trim(&kafka.target, 1, 333).await;
    flow.run_into_a_transaction().await;
    application.kill();
    flow.feed().await;
    let mut last = Record::numbered(LAST..LAST + PARTITIONS, PARTITIONS);
    last.iter_mut().for_each(|record| record.key = Some(b"last".into()));
    for topic in TOPICS {
        load.plain.send(topic, &last).await;
    }

    let is_sound = |status: &MirrorStatus| status.problems.is_empty();
    assert_eq!(status_until(&admin, is_sound).await.notes, [""; 0]);
    promote(&admin, Promotion::of(MIRROR)).await;
    assert_eq!(offsets(&admin, "trimmed", OffsetSpec::Earliest).await, Some(vec![77, 333]));
    let our_driver = ours.driver(Client::java4());
    for topic in TOPICS {
        for partition in 0..PARTITIONS {
            reads_the_same(&driver, &our_driver, topic, partition).await;
        }
    }
    println!("compared {} records of each topic", load.sent());
    drop(brokers);

    let unread = Vec::from_iter((half_read..load.sent()).chain(LAST..LAST + PARTITIONS));
    let member = our_driver.subscribe("plain", "half-read", &by_hand).await;
    assert_eq!(received(&[&member], unread.len()).await, unread);
    let mut flow = flow.move_to(&ours, "counts").await;
    let _application = word_count(&ours, "counts", dir.path())();
    flow.run_into_a_transaction().await;
    flow.has_exact_counts().await;
}
