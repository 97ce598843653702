//! A cluster with a topic and a group's name, and a view of them that depends on no client under test.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anabranch_testkit::{Wire, eventually};
use bytes::Buf;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerProtocolAssignment, CreateTopicsRequest, DeleteTopicsRequest,
    DescribeGroupsRequest, FetchRequest, FindCoordinatorRequest, MetadataRequest, OffsetFetchRequest,
};
use kafka_protocol::protocol::{Decodable, StrBytes};

use super::driver::{Driver, Handle};
use super::libraries::Client;
use crate::support::Target;

/// Partitions by client id.
type Owners = BTreeMap<String, BTreeSet<i32>>;

pub(super) struct Stage {
    pub(super) target: Target,
    pub(super) topic: String,
    pub(super) group: String,
}

pub(super) fn name<T: From<StrBytes>>(text: &str) -> T {
    StrBytes::from(text.to_owned()).into()
}

impl Stage {
    /// One broker, and the topic.
    pub(super) async fn with_topic(partitions: i32) -> Self {
        Self::on(Target::start(1).await).create_topic(partitions).await
    }

    /// The topic does not exist yet.
    pub(super) fn on(target: Target) -> Self {
        Self { topic: target.name("topic"), group: target.name("group"), target }
    }

    pub(super) async fn create_topic(self, partitions: i32) -> Self {
        self.create(&self.topic, partitions, 1).await;
        self
    }

    pub(super) async fn create(&self, named: &str, partitions: i32, replicas: i16) {
        let topic = CreatableTopic::default().with_name(name(named));
        let topic = topic.with_num_partitions(partitions).with_replication_factor(replicas);
        let request = CreateTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(60_000);
        assert_eq!(self.target.wire().await.call(5, &request).await.topics[0].error_code, 0);
        self.shows(named, partitions as usize).await;
    }

    pub(super) async fn delete_topic(&self) {
        let request = DeleteTopicsRequest::default().with_topic_names(vec![name(&self.topic)]);
        let deleted = self.target.wire().await.call(4, &request.with_timeout_ms(60_000)).await;
        assert_eq!(deleted.responses[0].error_code, 0);
        self.has_partitions(0).await;
    }

    pub(super) fn driver(&self, client: Client) -> Arc<Driver> {
        Driver::start(client, self.target.bootstrap(), client.library.command())
    }

    /// Waits until every broker shows the topic so, since Kafka answers before they do. With 0 it does not exist.
    pub(super) async fn has_partitions(&self, count: usize) {
        self.shows(&self.topic, count).await;
    }

    async fn shows(&self, topic: &str, count: usize) {
        let topic = MetadataRequestTopic::default().with_name(Some(name(topic)));
        let request =
            MetadataRequest::default().with_topics(Some(vec![topic])).with_allow_auto_topic_creation(false);
        for address in self.target.bootstrap().split(',') {
            let mut wire = Wire::connect(address).await;
            let found = async || wire.call(9, &request).await.topics[0].partitions.len();
            eventually("the topic's partitions", found, |found| *found == count).await;
        }
    }

    async fn coordinator(&self, group: &str) -> Wire {
        let request = FindCoordinatorRequest::default().with_key(name(group));
        let found = self.target.wire().await.call(2, &request).await;
        assert_eq!(found.error_code, 0);
        Wire::connect(&self.target.broker_address(found.node_id.0 as u32)).await
    }

    /// The group's offsets, by partition.
    pub(super) async fn committed(&self) -> BTreeMap<i32, i64> {
        let request = OffsetFetchRequest::default().with_group_id(name(&self.group)).with_topics(None);
        let response = self.coordinator(&self.group).await.call(5, &request).await;
        let partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
        partitions.map(|partition| (partition.partition_index, partition.committed_offset)).collect()
    }

    /// Waits until the group has these offsets, in order of partition.
    pub(super) async fn has_committed(&self, offsets: &[i64]) {
        eventually("commits", async || self.committed().await, |found| found.values().eq(offsets)).await;
    }

    /// Waits until the server calls the group stable with just these members, they agree with it on who owns what,
    /// and they own `shares` partitions each, most first.
    pub(super) async fn stable(&self, group: &str, members: &[&Handle], assigned_counts: &[usize]) {
        let mut wire = self.coordinator(group).await;
        let both_views = async || {
            let reported: Owners =
                members.iter().map(|member| (member.id.clone(), member.seen().partitions)).collect();
            (describe(&mut wire, group).await, reported)
        };
        let (_, owners) = eventually("a stable group", both_views, |((state, described), reported)| {
            let mut found: Vec<_> = reported.values().map(BTreeSet::len).collect();
            found.sort_unstable_by(|a, b| b.cmp(a));
            state == "Stable" && described == reported && found == assigned_counts
        })
        .await;
        let owned: BTreeSet<_> = owners.values().flatten().collect();
        assert_eq!(
            owned.len(),
            assigned_counts.iter().sum::<usize>(),
            "a partition has two owners: {owners:?}"
        );
    }

    /// The codec of each batch in partition 0, as its number in Kafka's format.
    pub(super) async fn stored_codecs(&self) -> Vec<u8> {
        const AFTER_LENGTH: usize = 12;
        const CODEC_AT: usize = 22;
        let partition = FetchPartition::default().with_partition_max_bytes(16 << 20);
        let topic = FetchTopic::default().with_topic(name(&self.topic)).with_partitions(vec![partition]);
        let mut response =
            self.target.wire().await.call(11, &FetchRequest::default().with_topics(vec![topic])).await;
        let mut batches = response.responses[0].partitions[0].records.take().unwrap();
        let mut codecs = Vec::new();
        while !batches.is_empty() {
            codecs.push(batches[CODEC_AT] & 7);
            batches.advance(AFTER_LENGTH + (&batches[AFTER_LENGTH - 4..]).get_u32() as usize);
        }
        codecs
    }
}

/// A group's state and members, whichever protocol they use.
async fn describe(wire: &mut Wire, group: &str) -> (String, Owners) {
    let request = ConsumerGroupDescribeRequest::default().with_group_ids(vec![name(group)]);
    let found = wire.call(0, &request).await.groups.remove(0);
    if found.error_code == 0 {
        let members = found.members.into_iter().map(|member| {
            let topics = member.assignment.topic_partitions.into_iter();
            (member.client_id.to_string(), topics.flat_map(|topic| topic.partitions).collect())
        });
        return (found.group_state.to_string(), members.collect());
    }
    let found =
        wire.call(5, &DescribeGroupsRequest::default().with_groups(vec![name(group)])).await.groups.remove(0);
    let members = found.members.into_iter().map(|member| {
        let mut bytes = member.member_assignment;
        let topics = match bytes.try_get_i16() {
            Ok(version) => {
                ConsumerProtocolAssignment::decode(&mut bytes, version).unwrap().assigned_partitions
            }
            Err(_) => Vec::new(),
        };
        (member.client_id.to_string(), topics.into_iter().flat_map(|topic| topic.partitions).collect())
    });
    (found.group_state.to_string(), members.collect())
}
