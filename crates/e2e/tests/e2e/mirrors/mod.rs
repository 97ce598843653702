//! Mirrors of another Anabranch. `compat::mirrors` has those of Kafka.

pub(crate) mod command;
mod copying;
mod groups;
mod promoting;
mod queues;
mod secured;

use std::ops::Range;

use anabranch_client::{
    Client, ErrorCode, MirrorSettings, MirrorSource, MirrorState, MirrorStatus, NewTopic, OffsetSpec,
    Promotion, PromotionStep,
};
use anabranch_consumer::{Consumer, Isolation, StartFrom};
use anabranch_producer::{Producer, Record, Transaction, TransactionalProducer};
use anabranch_testkit::{Cluster, ClusterBuilder, Node, eventually};

use crate::security::fails;
use crate::support::*;

pub(crate) const MIRROR: &str = "old";

/// A source that has [`TOPIC`], and another cluster.
pub(crate) struct Sites {
    pub(crate) source: Cluster,
    pub(crate) there: Client,
    pub(crate) cluster: Cluster,
    pub(crate) here: Client,
}

fn site() -> ClusterBuilder {
    cluster().coordinator_flags(&["--initial-rebalance-delay-ms", "0"]).serving_http()
}

impl Sites {
    pub(crate) async fn start(topic: NewTopic) -> Self {
        Self::of(site(), topic).await
    }

    async fn of(ours: ClusterBuilder, topic: NewTopic) -> Self {
        let ((source, there), cluster) = tokio::join!(start_with(site(), topic), ours.start());
        Self { source, there, here: cluster.client().await, cluster }
    }

    pub(crate) async fn mirror(&self) {
        mirror(&self.here, self.source.bootstrap(), "orders.*").await;
    }

    pub(crate) async fn is_copied(&self, topic: &str) {
        is_copied(&self.there, &self.here, topic).await;
    }
}

pub(crate) async fn mirror(client: &Client, from: String, topics: &str) {
    client
        .create_mirror(MIRROR, MirrorSource::new(from), MirrorSettings::new().topics(topics))
        .await
        .unwrap();
}

pub(crate) async fn promote(client: &Client, promotion: Promotion) -> PromotionStep {
    let step = async || client.promote_mirror(promotion.clone()).await.unwrap();
    eventually("the promotion", step, |step| step.waits_for.is_empty()).await
}

pub(crate) async fn status_until(client: &Client, wanted: impl Fn(&MirrorStatus) -> bool) -> MirrorStatus {
    eventually("the mirror's status", async || client.mirror_status(MIRROR).await.unwrap(), wanted).await
}

async fn has_problem(client: &Client, cause: &str) -> MirrorStatus {
    status_until(client, |status| status.problems.iter().any(|problem| problem.contains(cause))).await
}

/// Absent while the topic or a leader is.
pub(crate) async fn offsets(client: &Client, topic: &str, spec: OffsetSpec) -> Option<Vec<i64>> {
    client.list_offsets(topic, &[], spec).await.ok()?.iter().map(|found| found.offset).collect()
}

/// Waits until both sides have the same offsets, and checks that they read the same in both isolation levels.
pub(crate) async fn is_copied(there: &Client, here: &Client, topic: &str) {
    for spec in [OffsetSpec::Latest, OffsetSpec::Earliest] {
        let both = async || (offsets(there, topic, spec).await, offsets(here, topic, spec).await);
        eventually("the copy", both, |(theirs, ours)| theirs.is_some() && theirs == ours).await;
    }
    for isolation in [Isolation::ReadUncommitted, Isolation::ReadCommitted] {
        let theirs = read(there, topic, isolation).await;
        let ours = read(here, topic, isolation).await;
        let differs = (0..theirs.len().max(ours.len())).find(|place| theirs.get(*place) != ours.get(*place));
        assert_eq!(differs.map(|place| (theirs.get(place), ours.get(place))), None, "{topic}, {isolation:?}");
    }
}

/// Each record's partition, offset, timestamp, key and value.
type Contents = Vec<(i32, i64, i64, Option<bytes::Bytes>, Option<bytes::Bytes>)>;

async fn read(client: &Client, topic: &str, isolation: Isolation) -> Contents {
    let builder = Consumer::builder(client).start_from(StartFrom::Earliest).stop_at_end(true);
    let records = drain(builder.isolation(isolation).assign_topic(topic).await.unwrap()).await;
    let parts = records
        .iter()
        .map(|one| (one.partition(), one.offset(), one.timestamp_ms(), one.key_bytes(), one.value_bytes()));
    let mut contents = Vec::from_iter(parts);
    contents.sort();
    contents
}

async fn transactional(client: &Client) -> TransactionalProducer {
    Producer::builder(client).transactional("writer").await.unwrap()
}

/// Returns once the numbers are stored in partition 0.
async fn begin_with(producer: &mut TransactionalProducer, numbers: Range<i32>) -> Transaction<'_> {
    let transaction = producer.begin().await.unwrap();
    for number in numbers {
        let value = number.to_string();
        transaction.send(Record::new(TOPIC).value(&value).partition(0)).await.unwrap().await.unwrap();
    }
    transaction
}
