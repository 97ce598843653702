//! Kafka Streams with `exactly_once_v2`, while it and the servers are killed.

use std::collections::BTreeMap;
use std::path::Path;

use anabranch_testkit::{Node, Process, eventually};
use tempfile::TempDir;

use super::driver::{COMMITTED, Handle, Seen, UNCOMMITTED};
use super::libraries::Client;
use super::program;
use super::record::Record;
use super::stage::Stage;
use crate::support::Target;

const WORDS: usize = 13;

/// Writes lines, and watches the counts that come of them.
pub(super) struct Flow {
    topic: String,
    producer: Handle,
    committed: Handle,
    uncommitted: Handle,
    sent: BTreeMap<String, i32>,
    lines: usize,
}

impl Flow {
    /// Creates the topics, of which the stage's has the lines.
    pub(super) async fn create(stage: &Stage, counts: &str) -> Self {
        stage.create(&stage.topic, 3, 3).await;
        stage.create(counts, 1, 3).await;
        Self::on(stage, counts, BTreeMap::new(), 0).await
    }

    /// Goes on in another cluster, and reads all the counts again there.
    pub(super) async fn move_to(self, stage: &Stage, counts: &str) -> Self {
        Self::on(stage, counts, self.sent, self.lines).await
    }

    async fn on(stage: &Stage, counts: &str, sent: BTreeMap<String, i32>, lines: usize) -> Self {
        let driver = stage.driver(Client::franz_go());
        Self {
            topic: stage.topic.clone(),
            producer: driver.producer(&["always.retry.eof=true"]).await,
            committed: driver.assign(counts, 0, &COMMITTED).await,
            uncommitted: driver.assign(counts, 0, &UNCOMMITTED).await,
            sent,
            lines,
        }
    }

    pub(super) async fn feed(&mut self) {
        let line = |number: usize| {
            let words = [number, number * number].map(|each| format!("word{}", each % WORDS));
            words.iter().for_each(|word| *self.sent.entry(word.clone()).or_default() += 1);
            Record {
                partition: Some(number as i32 % 3),
                ..Record::new(None, Some(words.join(" ").as_bytes()))
            }
        };
        let records = Vec::from_iter((self.lines..self.lines + 3).map(line));
        self.lines += records.len();
        self.producer.send(&self.topic, &records).await;
    }

    /// Keeps writing until as much is counted as had been written, and a later transaction has counts that it has not
    /// committed. What is killed next is thus in the middle of one.
    pub(super) async fn run_into_a_transaction(&mut self) {
        let written = self.lines * 2;
        let last = |seen: &Seen| seen.records.last().map(|(offset, _)| *offset);
        let progress = async || {
            self.feed().await;
            let counted = self.committed.peek(|seen| seen.records.len());
            (counted, self.committed.peek(last), self.uncommitted.peek(last))
        };
        eventually("counts", progress, |(counted, stable, end)| *counted > written && stable < end).await;
    }

    /// Waits until every word is counted, and checks that each count is one more than the last.
    pub(super) async fn has_exact_counts(&self) {
        let counted = async || self.committed.peek(|seen| seen.records.len());
        eventually("every count", counted, |counted| *counted >= self.lines * 2).await;
        let mut found = BTreeMap::<String, i32>::new();
        for (offset, record) in self.committed.peek(|seen| seen.records.clone()) {
            let count = found.entry(String::from_utf8(record.key.clone().unwrap()).unwrap()).or_default();
            *count += 1;
            assert_eq!(record.number(), *count, "the count at offset {offset}");
        }
        assert_eq!(found, self.sent);
    }
}

/// What starts the application, which has the name of the stage's group.
pub(super) fn word_count(stage: &Stage, counts: &str, dir: &Path) -> impl Fn() -> Process + use<> {
    // With no cache, every word gives a count.
    let properties = format!(
        "bootstrap.servers={}
        application.id={}
        state.dir={}/state
        processing.guarantee=exactly_once_v2
        replication.factor=3
        statestore.cache.max.bytes=0
        commit.interval.ms=300
        session.timeout.ms=6000
        heartbeat.interval.ms=500",
        stage.target.bootstrap(),
        stage.group,
        dir.display(),
    );
    let lines = stage.topic.clone();
    let counts = counts.to_owned();
    let dir = dir.to_owned();
    move || program::start("streams", "WordCount", &dir, "streams", &properties, &[&lines, &counts])
}

/// Against Kafka, whose brokers are shared, only the application is killed.
#[tokio::test]
#[ignore = "`make test-compat` runs it afterwards, alone"]
async fn counts_are_exact_through_kills() {
    let mut stage = Stage::on(Target::start(3).await);
    let dir = TempDir::new().unwrap();
    let counts = stage.target.name("counts");
    let mut flow = Flow::create(&stage, &counts).await;
    let start = word_count(&stage, &counts, dir.path());

    let mut application = start();
    flow.run_into_a_transaction().await;
    application.kill();
    application = start();
    flow.run_into_a_transaction().await;

    if let Some(cluster) = stage.target.cluster_mut() {
        let described = cluster.client().await.describe_topic(&counts).await.unwrap();
        let leader = Node::Broker(described.partitions[0].leader.unwrap() as u32);
        flow.run_into_a_transaction().await;
        cluster.kill(leader);
        flow.run_into_a_transaction().await;
        cluster.restart(leader).await;
        flow.run_into_a_transaction().await;
        cluster.kill(Node::Coordinator(1));
    }
    // This time the store comes back from its changelog alone, and the transactional id is a new one.
    application.kill();
    std::fs::remove_dir_all(dir.path().join("state")).unwrap();
    if let Some(cluster) = stage.target.cluster_mut() {
        cluster.restart(Node::Coordinator(1)).await;
    }
    let _application = start();
    flow.run_into_a_transaction().await;

    flow.has_exact_counts().await;
}
