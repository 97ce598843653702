//! A second cluster, which suffers no fault. Each mirrors the other, so that the faults strike both ends of a mirror.

use anabranch_client::{Client, NewTopic, OffsetSpec};
use anabranch_producer::{Producer, Record};
use anabranch_testkit::Cluster;
use tokio::time::sleep;

use super::ledger::PARTITIONS;
use super::load::{POLL_INTERVAL, SYNCED};
use super::rig::Rig;
use super::transactions;
use crate::mirrors::{MIRROR, is_copied, mirror, offsets};
use crate::support::cluster;

/// The topic that the rig copies.
pub(super) const INCOMING: &str = "incoming";
const TOPICS: [&str; 3] = [INCOMING, SYNCED, transactions::TOPICS[0]];

pub(super) struct OtherSite {
    _cluster: Cluster,
    client: Client,
}

impl OtherSite {
    pub(super) async fn start(rig: &mut Rig) -> Self {
        let cluster = cluster().keep_evidence().start().await;
        let client = cluster.client().await;
        let topic = NewTopic::new(INCOMING).partitions(PARTITIONS).config("segment.bytes", "16384");
        client.create_topic(topic).await.unwrap();
        rig.tasks.spawn(write(client.clone()));
        mirror(&rig.admins[0], cluster.bootstrap(), INCOMING).await;
        mirror(&client, rig.cluster.site_bootstrap(1), &TOPICS[1..].join("|")).await;
        Self { _cluster: cluster, client }
    }

    /// The topic's source, and its copy.
    fn sides<'a>(&'a self, rig: &'a Client, topic: &str) -> (&'a Client, &'a Client) {
        if topic == INCOMING { (&self.client, rig) } else { (rig, &self.client) }
    }

    /// How far each of [`TOPICS`] could be copied now.
    pub(super) async fn ends(&self, rig: &Client) -> Vec<Vec<i64>> {
        let mut ends = Vec::new();
        for topic in TOPICS {
            let stable = async || offsets(self.sides(rig, topic).0, topic, OffsetSpec::Stable).await;
            ends.extend(anabranch_testkit::eventually("a source's ends", stable, Option::is_some).await);
        }
        ends
    }

    /// The topics whose copies have yet to reach `ends`, each with what its mirror says.
    pub(super) async fn behind(&self, rig: &Client, ends: &[Vec<i64>]) -> Vec<String> {
        let mut behind = Vec::new();
        for (topic, ends) in TOPICS.into_iter().zip(ends) {
            let copy = self.sides(rig, topic).1;
            let copied = offsets(copy, topic, OffsetSpec::Latest).await;
            if copied.is_none_or(|copied| copied.iter().zip(ends).any(|(copied, end)| copied < end)) {
                let problems = copy.mirror_status(MIRROR).await.map(|status| status.problems);
                behind.push(format!("the copy of {topic} {problems:?}"));
            }
        }
        behind
    }

    /// Once nothing writes, checks that each copy reads as its source does. Returns how many offsets they have.
    pub(super) async fn check(&self, rig: &Client) -> i64 {
        // This aborts what the writer left open.
        Producer::builder(&self.client).transactional(INCOMING).await.unwrap();
        for topic in TOPICS {
            let (source, copy) = self.sides(rig, topic);
            is_copied(source, copy, topic).await;
        }
        self.ends(rig).await.into_iter().flatten().sum()
    }
}

async fn write(client: Client) {
    let mut producer = Producer::builder(&client).transactional(INCOMING).await.unwrap();
    for number in 0_u32.. {
        let transaction = producer.begin().await.unwrap();
        let value = format!("{number:0200}");
        for partition in 0..PARTITIONS {
            transaction.send(Record::new(INCOMING).partition(partition).value(&value)).await.unwrap();
        }
        sleep(POLL_INTERVAL).await;
        if number % 4 == 3 { transaction.abort().await } else { transaction.commit().await }.unwrap();
    }
}
